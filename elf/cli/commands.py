"""The commands. Each function's keyword-only parameters are its flags, and its docstring is its `--help`.

A command may also ask for `overrides`, the `--config.a.b=VALUE` flags in order; for `options`, any flags that it does
not declare; and for the stop `signals`. It imports JAX only once it has checked what it can without it.
"""

import contextlib
import glob
import importlib.util
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from elf import console
from elf.cluster.joining import Rendezvous, has_peers
from elf.cluster.signals import StopSignals
from elf.config import layers
from elf.config.schema import Count, Integer, Natural, natural_or
from elf.config.syntax import parse_yaml
from elf.errors import ConfigError, warn
from elf.redaction import redacted
from elf.rundir import records
from elf.rundir.directory import REPORT_HEAD, RunDir, warning_if_unwritable
from elf.runs import outputs
from elf.storage import access, files, paths

if TYPE_CHECKING:
    from elf.runs.stored import Model

_Overrides = Sequence[tuple[str, str]]
_Step = Annotated[Any, natural_or("best", "a step's number")]


def run_train(
    overrides: _Overrides,
    signals: StopSignals,
    *,
    config: str,
    workdir: str,
    stop_after_step: Count | None = None,
    accept_changes: bool = False,
    coordinator: str | None = None,
    num_processes: Integer | None = None,
    process_id: Integer | None = None,
    check: bool = False,
) -> None:
    """Usage: elf train --config=digits --workdir=runs/a [--config.optimizer.name=muon ...]

    Flags:
      --config           A YAML, JSON or Python file, or a preset's name.
                         --config.a.b=VALUE then sets one key. VALUE is read as YAML.
      --workdir          The run's directory. If it has a checkpoint, the run resumes.
      --stop_after_step  Saves after this step and exits. Schedules stay those of the whole run.
      --accept_changes   Resumes although the task or the data has changed, and keeps that checkpoint.
      --coordinator      HOST:PORT of process 0, where no scheduler tells it.
      --num_processes    How many processes join the coordinator.
      --process_id       Which of them this is, from 0.
      --check            Tries the hosts with a few steps and a save in a scratch folder. It exits with 0 or 1.
    """
    rendezvous = _rendezvous(coordinator, num_processes, process_id)
    if check:
        from elf.cli.check import Request, supervise

        supervise(Request(config, overrides, workdir, rendezvous), signals)
        return
    signals.begin_launch(has_peers=has_peers(rendezvous))
    config_layers = layers.read(config).overridden(overrides)

    from elf.trainer.api import run
    from elf.trainer.inputs import Arguments

    run(config_layers, workdir, Arguments(accept_changes=accept_changes), signals, stop_after_step, rendezvous)


def run_plan(
    overrides: _Overrides,
    *,
    config: str,
    target: str | None = None,
    devices: Count | None = None,
    device_memory: str | None = None,
    workdir: str | None = None,
    out: str | None = None,
) -> None:
    """Usage: elf plan --config=gpt2_small [--target=h100] [--devices=256] [--out=plan.json] [--config.a.b=VALUE ...]

    Flags:
      --config         A YAML, JSON or Python file, or a preset's name.
      --target         Compiles the step for a100, h100, h200, b200, v5e, v5p or v6e. None of them need be here.
      --devices        How many, on all hosts together. By default this machine's, or one of a target.
      --device_memory  One device's, such as 80GB or 95GiB. The plan then gives the accumulation that fits.
      --workdir        Also checks that the config can start or resume there. Nothing is written.
      --out            A JSON file to write one device's figures to.
    """
    rundir = RunDir(paths.parse(workdir)) if workdir else None
    device_bytes = _parse_bytes(device_memory) if device_memory else None
    config_layers = layers.read(config).overridden(overrides)
    if out:
        kind = outputs.json_kind("a plan", ["memory_bytes", "flops", "sent_bytes"])
        outputs.check(paths.parse(out), kind, [rundir] if rundir else [], [config_layers.values])

    from elf.runs.plan import show_plan
    from elf.trainer.inputs import Arguments

    figures = show_plan(config_layers, Arguments(), devices, target, device_bytes, rundir)
    if out:
        outputs.write_json(paths.parse(out), figures)


def run_prepare(overrides: _Overrides, *, config: str, part: str | None = None) -> None:
    """Usage: elf prepare --config=gpt2_small [--part=0/8] [--config.data.cache_dir=gs://bucket/cache ...]

    Flags:
      --config  A YAML, JSON or Python file, or a preset's name.
      --part    I/N prepares every Nth shard, from shard I on. I counts from 0, as in a job array.
    """
    numbers = None if part is None else _parse_part(part)
    config_layers = layers.read(config).overridden(overrides)

    from elf.data import preparing
    from elf.data.cache.catalog import Part
    from elf.data.formats.python import ViewError
    from elf.task import hook
    from elf.trainer.config import checked_config
    from elf.trainer.inputs import Arguments, make_inputs, prepare_part

    with checked_config(config_layers) as checked:
        if numbers:
            for name, count in prepare_part(checked, Part(*numbers)).items():
                console.say(f"{name}: part {part} is ready, with {console.count_text(count, 'shard')}.")
        else:
            try:
                inputs = make_inputs(checked, Arguments())
            except ViewError as error:  # The cache does not depend on the view, and serves other options as well.
                prepare_part(checked, Part(0, 1))
                warn(f"the cache is ready, but a run with this config would be refused: {error}")
                return
            if hook(inputs.task, "prepare") and preparing.declared_key(inputs.task) is None:
                console.say("The task has no `cache_key`, so a run will call its `prepare` again.")
            for name, loader in {"train": inputs.train, **inputs.evals}.items():
                console.say(f"{name}: {console.count_text(len(loader.source), 'example')}.")
    console.say(f"What can be cached is in {checked.data.cache_root}.")


def run_sweep(overrides: _Overrides, signals: StopSignals, *, config: str, sweep: str, workdir: str) -> None:
    """Usage: elf sweep --config=digits --sweep=sweep.yaml --workdir=runs/s [--config.a.b=VALUE ...]

    Flags:
      --config   A YAML, JSON or Python file, or a preset's name.
      --sweep    A YAML file with the metric, its mode, the keys to vary and the number of trials.
      --workdir  The sweep's directory. It resumes there, and workers that share it share the trials.
    """
    if not importlib.util.find_spec("optuna"):
        raise ConfigError("`elf sweep` needs Optuna. In elf's checkout, run: pip install '.[sweep]'")
    config_layers = layers.read(config).overridden(overrides)
    sweep_layers = layers.read_file(Path(sweep).expanduser())

    from elf.cli.sweep import work

    work(sweep_layers, config_layers, paths.parse(workdir), signals)


def run_eval(
    overrides: _Overrides,
    *,
    workdir: str | None = None,
    config: str | None = None,
    weights: str | None = None,
    step: _Step = None,
) -> None:
    """Usage: elf eval --workdir=runs/a [--weights=raw,ema,posthoc:0.07] [--step=best] [--config.data.eval=SOURCE]

    Flags:
      --workdir  The run to evaluate, which may be live. The scores are also put in its evaluations/.
      --config   In place of --workdir: a config, whose starting weights are scored.
      --weights  Any of raw, ema, ema2, ... and posthoc:SIGMA, joined by commas. By default eval.weights.
      --step     A saved step, or best. By default the newest.
    """
    with _open_model(workdir, config, overrides, chooses_weights=bool(weights) or step is not None) as model:
        from elf.cli.printing import score_tables
        from elf.runs.inference import score

        step, metrics = score(model, None, weights, step)
    for text in score_tables(step, metrics, model.config.best):
        console.say(text)
    if model.rundir:
        with warning_if_unwritable("the scores"):
            for image in model.rundir.add_evaluation(step, redacted(model.config.data.eval_sources), metrics):
                console.say(f"Wrote {image}.")


def run_predict(
    overrides: _Overrides, *, workdir: str, data: str, out: str, weights: str | None = None, step: _Step = None
) -> None:
    """Usage: elf predict --workdir=runs/a --data=SOURCE --out=predictions.parquet [--weights=raw] [--step=best]

    Flags:
      --workdir  The run whose weights predict. It may be live.
      --data     Any source that data.eval could name, such as a folder of images.
      --out      The .parquet file to write. It gets a row for each example.
      --weights  raw, ema, ema2, ... or posthoc:0.07. By default ema, or those that made --step=best the best.
      --step     A saved step, or best. By default the newest.
    """
    file = _with_suffix(out, ".parquet")
    with _open_model(workdir, None, overrides) as model:
        from elf.runs.inference import write_predictions

        used, rows = write_predictions(model, data, weights, step, file)
    console.say(f"Wrote {console.count_text(rows, 'row')} to {file}, from the weights {used.name} of step {used.step}.")


def run_sample(
    overrides: _Overrides,
    options: dict[str, str],
    *,
    workdir: str | None = None,
    config: str | None = None,
    prompt: str | None = None,
    num_samples: Count = 4,
    seed: Natural | None = None,
    weights: str | None = None,
    step: _Step = None,
) -> None:
    """Usage: elf sample --workdir=runs/a [--prompt=TEXT] [--num_samples=N] [--OPTION=VALUE ...]

    Any other flag is an option of the task's `sample`, such as --temperature=0.8 or --top_p=0.9.

    Flags:
      --workdir      The run to sample from. The samples are also put in its samples/.
      --config       In place of --workdir: a config, whose init.from or task.pretrained gives the weights.
      --prompt       The text to continue, or the condition.
      --num_samples  How many to make (4).
      --seed         By default the run's.
      --weights      raw, ema, ema2, ... or posthoc:0.07. By default ema, or those that made --step=best the best.
      --step         A saved step, or best. By default the newest.
    """
    values = {name: parse_yaml(text, f"--{name}")[0] for name, text in options.items()}
    with _open_model(workdir, config, overrides, chooses_weights=bool(weights) or step is not None) as model:
        from elf.runs.inference import draw
        from elf.trainer.evaluate import SampleRequest, as_samples

        request = SampleRequest(model.config.seed if seed is None else seed, num_samples, prompt, values)
        used, result = draw(model, request, weights, step)
    samples = as_samples(result)
    name = records.sample_name(used.step, used.name)
    with warning_if_unwritable("the samples"):
        if isinstance(samples, list):
            console.say("\n---\n".join(samples))
            if model.rundir:
                records.write_samples(model.rundir.samples, name, samples)
        elif model.rundir:
            console.say(f"Wrote {records.write_samples(model.rundir.samples, name, samples)}.")
        else:
            console.say(f"Wrote {records.write_samples(Path(), records.free_sample_name(Path(), 'samples'), samples)}.")


def run_export(
    overrides: _Overrides,
    *,
    workdir: str,
    out: str,
    format: str | None = None,
    weights: str | None = None,
    step: _Step = None,
) -> None:
    """Usage: elf export --workdir=runs/a --out=model.safetensors [--weights=posthoc:0.07] [--step=best]

    Flags:
      --workdir  The run to read. Its data is not needed, nor for one file its task's code.
      --out      The .safetensors or .npz file to write, or with --format the folder.
      --format   For an lm: huggingface gives a folder that transformers loads, and peft a LoRA adapter.
      --weights  raw, ema, ema2, ... or posthoc:0.07. By default ema, or those that made --step=best the best.
      --step     A saved step, or best. By default the newest.
    """
    if overrides and not format:
        raise ConfigError(f"without --format no config is read, so --config.{overrides[0][0]} would do nothing.")
    path = paths.parse(out)

    import jax

    from elf.runs.export import export_file, export_folder

    jax.config.update("jax_platforms", "cpu")  # Orbax starts a backend, and a live run may hold the accelerators.
    if format is None:
        name, step, count = export_file(workdir, path, weights, step)
        console.say(f"Wrote {console.count_text(count, 'array')}, the weights {name} of step {step}, to {path}.")
    else:
        name, step = export_folder(workdir, path, format, weights, step, overrides)
        console.say(f"Wrote the weights {name} of step {step} to {path}, in the format {format}.")


def run_replay(overrides: _Overrides, *, workdir: str, step: Count, out: str | None = None) -> None:
    """Usage: elf replay --workdir=runs/a --step=1200 [--out=step.json]

    Flags:
      --workdir  The run to look into. It may be live, and nothing in it is changed.
      --step     The step to make again, counted from 1.
      --out      A JSON file to write all rows and parameters to.
    """
    rundir = RunDir.open(workdir)
    if out:
        kind = outputs.json_kind("a replay", ["step", "rows", "parameters", "not_finite"])
        outputs.check(paths.parse(out), kind, [rundir])

    from elf.cli.printing import replay_lines
    from elf.runs.replay import examine
    from elf.trainer.inputs import Arguments

    found = examine(rundir, step, Arguments(), overrides)
    console.say("\n".join(replay_lines(found, rundir, overrides)))
    if out:
        outputs.write_json(paths.parse(out), found.to_dict())


def run_report(*, workdir: str, out: str | None = None) -> None:
    """Usage: elf report --workdir=runs/a[,runs/b ...] [--out=page.html]

    Flags:
      --workdir  A run or a sweep, or a glob or several runs joined by commas. They may be live.
      --out      The page to write. By default report.html in the first run's directory.
    """
    from elf.report import page
    from elf.rundir.trials import SweepDir

    names = [workdir] if os.path.isdir(workdir) else [name.strip() for name in workdir.strip(", ").split(",")]
    sweep = SweepDir(paths.parse(names[0]))
    is_sweep = len(names) == 1 and files.exists(sweep.definition_file)
    opened = [RunDir(sweep.path)] if is_sweep else [rundir for name in names for rundir in _matching_runs(name)]
    rundirs = list({rundir.path: rundir for rundir in opened}.values())  # A run that is named twice counts once.
    if out:
        file = _with_suffix(out, ".html", ".htm")
        kind = outputs.Kind("a report", lambda earlier: earlier.read(len(REPORT_HEAD)) == REPORT_HEAD.encode())
        outputs.check(file, kind, [] if is_sweep else rundirs)
    else:
        rundirs[0].check_report_place()
        file = rundirs[0].report_file
    if is_sweep:
        page.write_sweep(sweep, file)
    else:
        page.write(rundirs, file)
    console.say(f"Wrote {file}.")


def _rendezvous(coordinator: str | None, num_processes: int | None, process_id: int | None) -> Rendezvous | None:
    """Returns where the processes meet, or None if that is left to a scheduler."""
    if num_processes == 1:  # The process runs alone, even as one of srun's tasks.
        return Rendezvous("localhost:1", 1, process_id or 0)
    if coordinator is None and num_processes is None and process_id is None:
        return None
    if coordinator is None or num_processes is None or process_id is None:
        raise ConfigError("--coordinator, --num_processes and --process_id go together. Give all three.")
    return Rendezvous(coordinator, num_processes, process_id)


def _parse_bytes(text: str) -> int:
    """A bare number is in GB."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i?)b?)?", text.strip().lower(), re.ASCII)
    if not match or not float(match[1]):
        raise ConfigError(f"--device_memory is {text!r}. Write it as in 80GB or 95GiB.")
    number, prefix, is_binary = match.groups()
    base = 1024 if is_binary else 1000
    power = 1 + "kmgt".index(prefix or "g")
    return round(float(number) * base**power)


def _parse_part(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip(), re.ASCII)
    if not match or not int(match[1]) < int(match[2]):
        raise ConfigError(f"--part is {text!r}. Write I/N with I from 0 to N - 1, so that of 8 parts the last is 7/8.")
    return int(match[1]), int(match[2])


def _with_suffix(out: str, *suffixes: str) -> Path:
    path = paths.parse(out)
    if path.suffix.lower() not in suffixes:
        raise ConfigError(f"--out is {out!r}. It must end in {suffixes[0]}.")
    return path


def _open_model(
    workdir: str | None, config: str | None, overrides: _Overrides, *, chooses_weights: bool = False
) -> contextlib.AbstractContextManager["Model"]:
    """Opens the run that --workdir names, or else the config that --config names."""
    if config and (workdir or chooses_weights):
        raise ConfigError("give --workdir, or else --config with init.from, init.weights and init.step.")
    if not (workdir or config):
        raise ConfigError("--workdir must be given, or else --config.")

    from elf.runs import stored

    if workdir:
        return stored.open_run(workdir, overrides=overrides)
    return stored.open_model(layers.read(config).overridden(overrides))


def _matching_runs(name: str) -> list[RunDir]:
    """Returns the run of this name, or else the runs that it matches as a glob, with numbers in their order."""
    path = paths.parse(name)
    if not glob.has_magic(name) or files.exists(path):
        return [RunDir.open(name)]
    root = next(parent for parent in path.parents if not glob.has_magic(str(parent)) or files.exists(parent))
    with access.accessing(root):
        matches = [RunDir(match) for match in root.glob("/".join(path.parts[len(root.parts) :]))]
        found = [rundir for rundir in matches if rundir.config_file.exists()]
    if not found:
        raise ConfigError(f"no run directory matches {name!r}.")
    return sorted(found, key=lambda rundir: (len(str(rundir)), str(rundir)))
