"""`elf plan`."""

import dataclasses
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from elf import console
from elf.cli import outputs
from elf.cli.flags import Flags
from elf.cluster.signals import StopSignals
from elf.config import layers
from elf.errors import ConfigError
from elf.rundir.directory import RunDir
from elf.storage import files, paths

USAGE = "Usage: elf plan --config=gpt2_small [--target=h100] [--devices=256] [--out=plan.json] [--config.a.b=VALUE ...]"
_PLAN = outputs.json_kind("a plan", ["memory_bytes", "flops", "sent_bytes"])


def main(arguments: Sequence[str]) -> None:
    flags = Flags(USAGE)
    flags.config()
    flags.text("target", "Compiles the step for a100, h100, h200, b200, v5e, v5p or v6e. None of them need be here.")
    flags.number("devices", "How many, on all hosts together. By default this machine's, or one of a target.", least=1)
    flags.text("device_memory", "One device's, such as 80GB or 95GiB. The plan then gives the accumulation that fits.")
    flags.text("workdir", "Also checks that the config can start or resume there. Nothing is written.")
    flags.text("out", "A JSON file to write one device's figures to.")
    values = flags.parse(arguments)
    out = paths.parse(values.out) if values.out else None
    device_bytes = _parse_bytes(values.device_memory) if values.device_memory else None
    config_layers = layers.read(values.config).overridden(values.overrides)
    if out:
        runs = [RunDir(paths.parse(values.workdir))] if values.workdir else []
        outputs.check(out, _PLAN, runs, [config_layers.values])

    from elf.cli.plan import costs, summary, targets
    from elf.cluster import mesh
    from elf.diagnostics import overview
    from elf.rundir import ownership
    from elf.trainer.build import build
    from elf.trainer.config import checked_config
    from elf.trainer.inputs import Arguments
    from elf.trainer.restore import read_warm_start

    target = targets.find(values.target) if values.target is not None else None
    if target:
        target.check(values.devices or 1)
    if values.devices or target:
        mesh.simulate(values.devices or 1)
    planned_devices = target.devices(values.devices or 1) if target else None
    with checked_config(config_layers) as config, tempfile.TemporaryDirectory() as empty:
        rundir = RunDir(paths.parse(values.workdir) if values.workdir else Path(empty))
        with files.accessing(rundir.path):
            ownership.is_run(rundir)  # This refuses a directory that a run could not use.
        job = build(config, Arguments(), rundir, StopSignals(), planned_devices=planned_devices, reads_weights=False)
        if not job.is_resume:
            read_warm_start(job)  # This refuses weights that do not fit.
        job.check_reaches(job.expected_step)
    overview.warn_if_ema_is_slow(job.learner.abstract_state._averages, job.timeline.total_steps)
    console.say("\n".join(summary.lines(job)))
    figures = costs.show(job, target, device_bytes or (target.memory_bytes if target else None))
    if out:
        outputs.write_json(out, dataclasses.asdict(figures))


def _parse_bytes(text: str) -> int:
    """A bare number is in GB."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i?)b?)?", text.strip().lower(), re.ASCII)
    if not match or not float(match[1]):
        raise ConfigError(f"--device_memory is {text!r}. Write it as in 80GB or 95GiB.")
    number, prefix, is_binary = match.groups()
    base = 1024 if is_binary else 1000
    power = 1 + "kmgt".index(prefix or "g")
    return round(float(number) * base**power)
