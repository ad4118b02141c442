"""The commands that take a config: `elf train`, `elf plan` and `elf prepare`."""

import re
from collections.abc import Sequence

from elf import console
from elf.cli.flags import Flags
from elf.cluster.joining import Rendezvous, has_peers
from elf.cluster.signals import StopSignals
from elf.config import layers
from elf.errors import ConfigError, warn
from elf.rundir.directory import RunDir
from elf.runs import outputs
from elf.storage import paths

_TRAIN_USAGE = "Usage: elf train --config=digits --workdir=runs/a [--config.optimizer.name=muon ...]"
_PLAN_USAGE = (
    "Usage: elf plan --config=gpt2_small [--target=h100] [--devices=256] [--out=plan.json] [--config.a.b=VALUE ...]"
)
_PREPARE_USAGE = "Usage: elf prepare --config=gpt2_small [--part=0/8] [--config.data.cache_dir=gs://bucket/cache ...]"
_PLAN = outputs.json_kind("a plan", ["memory_bytes", "flops", "sent_bytes"])


def train(words: Sequence[str], signals: StopSignals) -> None:
    flags = Flags(_TRAIN_USAGE)
    flags.config()
    flags.text("workdir", "The run's directory. If it has a checkpoint, the run resumes.", required=True)
    flags.number("stop_after_step", "Saves after this step and exits. Schedules stay those of the whole run.", least=1)
    flags.switch("accept_changes", "Resumes although the task or the data has changed, and keeps that checkpoint.")
    flags.text("coordinator", "HOST:PORT of process 0, where no scheduler tells it.")
    flags.number("num_processes", "How many processes join the coordinator.")
    flags.number("process_id", "Which of them this is, from 0.")
    flags.switch("check", "Tries the hosts with a few steps and a save in a scratch folder. It exits with 0 or 1.")
    values = flags.parse(words)
    rendezvous = _rendezvous(values.coordinator, values.num_processes, values.process_id)
    if values.check:
        from elf.cli import check

        check.check(check.Request(values.config, values.overrides, values.workdir, rendezvous), signals)
        return

    signals.begin_launch(has_peers=has_peers(rendezvous))
    config_layers = layers.read(values.config).overridden(values.overrides)

    from elf.trainer.api import run
    from elf.trainer.inputs import Arguments

    arguments = Arguments(accept_changes=values.accept_changes)
    run(config_layers, values.workdir, arguments, signals, values.stop_after_step, rendezvous)


def _rendezvous(coordinator: str | None, num_processes: int | None, process_id: int | None) -> Rendezvous | None:
    """Returns where the processes meet, or None if that is left to a scheduler."""
    if num_processes == 1:  # The process runs alone, even as one of srun's tasks.
        return Rendezvous("localhost:1", 1, process_id or 0)
    if coordinator is None and num_processes is None and process_id is None:
        return None
    if coordinator is None or num_processes is None or process_id is None:
        raise ConfigError("--coordinator, --num_processes and --process_id go together. Give all three.")
    return Rendezvous(coordinator, num_processes, process_id)


def plan(arguments: Sequence[str]) -> None:
    flags = Flags(_PLAN_USAGE)
    flags.config()
    flags.text("target", "Compiles the step for a100, h100, h200, b200, v5e, v5p or v6e. None of them need be here.")
    flags.number("devices", "How many, on all hosts together. By default this machine's, or one of a target.", least=1)
    flags.text("device_memory", "One device's, such as 80GB or 95GiB. The plan then gives the accumulation that fits.")
    flags.text("workdir", "Also checks that the config can start or resume there. Nothing is written.")
    flags.text("out", "A JSON file to write one device's figures to.")
    values = flags.parse(arguments)
    out = paths.parse(values.out) if values.out else None
    workdir = paths.parse(values.workdir) if values.workdir else None
    device_bytes = _parse_bytes(values.device_memory) if values.device_memory else None
    config = layers.read(values.config).overridden(values.overrides)
    if out:
        outputs.check(out, _PLAN, [RunDir(workdir)] if workdir else [], [config.values])

    from elf.runs.plan import show_plan
    from elf.trainer.inputs import Arguments

    figures = show_plan(config, Arguments(), values.devices, values.target, device_bytes, workdir)
    if out:
        outputs.write_json(out, figures)


def _parse_bytes(text: str) -> int:
    """A bare number is in GB."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i?)b?)?", text.strip().lower(), re.ASCII)
    if not match or not float(match[1]):
        raise ConfigError(f"--device_memory is {text!r}. Write it as in 80GB or 95GiB.")
    number, prefix, is_binary = match.groups()
    base = 1024 if is_binary else 1000
    power = 1 + "kmgt".index(prefix or "g")
    return round(float(number) * base**power)


def prepare(arguments: Sequence[str]) -> None:
    flags = Flags(_PREPARE_USAGE)
    flags.config()
    flags.text("part", "I/N prepares every Nth shard, from shard I on. I counts from 0, as in a job array.")
    values = flags.parse(arguments)
    part = None if values.part is None else _parse_part(values.part)
    config_layers = layers.read(values.config).overridden(values.overrides)

    from elf.data import preparing
    from elf.data.cache.catalog import Part
    from elf.data.wrappers import ViewError
    from elf.task import hook
    from elf.trainer.config import checked_config
    from elf.trainer.inputs import Arguments, make_inputs, prepare_part

    with checked_config(config_layers) as config:
        if part:
            for name, count in prepare_part(config, Part(*part)).items():
                console.say(f"{name}: part {values.part} is ready, with {console.count_text(count, 'shard')}.")
        else:
            try:
                inputs = make_inputs(config, Arguments())
            except ViewError as error:  # The cache does not depend on the view, and serves other options as well.
                prepare_part(config, Part(0, 1))
                warn(f"the cache is ready, but a run with this config would be refused: {error}")
                return
            if hook(inputs.task, "prepare") and preparing.declared_key(inputs.task) is None:
                console.say("The task has no `cache_key`, so a run will call its `prepare` again.")
            for name, loader in {"train": inputs.train, **inputs.evals}.items():
                console.say(f"{name}: {console.count_text(len(loader.source), 'example')}.")
    console.say(f"What can be cached is in {config.data.cache_root}.")


def _parse_part(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip(), re.ASCII)
    if not match or not int(match[1]) < int(match[2]):
        raise ConfigError(f"--part is {text!r}. Write I/N with I from 0 to N - 1, so that of 8 parts the last is 7/8.")
    return int(match[1]), int(match[2])
