"""The commands that use a run's weights: `elf eval`, `elf predict`, `elf sample` and `elf export`.

`elf replay`: what stands out in a step, and the commands that make the run again without it.

`elf report`.
"""

import glob
import json
import linecache
import math
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from elf import console
from elf.cli.flags import Flags
from elf.config import layers
from elf.config.syntax import parse_yaml
from elf.errors import ConfigError
from elf.pictures import Picture
from elf.redaction import redacted
from elf.rundir import records
from elf.rundir.directory import REPORT_HEAD, RunDir, warning_if_unwritable
from elf.rundir.trials import SweepDir
from elf.runs import outputs
from elf.storage import access, files, paths

if TYPE_CHECKING:
    from elf.rundir.best import BestConfig
if TYPE_CHECKING:
    from elf.runs.replay import Examination

_EVAL_USAGE = """\
Usage: elf eval --workdir=runs/a [--weights=raw,ema,posthoc:0.07] [--step=best] [--config.data.eval=SOURCE]
       elf eval --config=sft"""
_PREDICT_USAGE = """\
Usage: elf predict --workdir=runs/a --data=SOURCE --out=predictions.parquet [--weights=raw] [--step=best]"""
_SAMPLE_USAGE = """\
Usage: elf sample --workdir=runs/a [--prompt=TEXT] [--num_samples=N] [--OPTION=VALUE ...]
Any other flag is an option of the task's `sample`, such as --temperature=0.8 or --top_p=0.9."""
_EXPORT_USAGE = """\
Usage: elf export --workdir=runs/a --out=model.safetensors [--weights=posthoc:0.07] [--step=best]
       elf export --workdir=runs/a --format=huggingface --out=FOLDER"""

Rows = Mapping[str, Mapping[str, Any]]
"""The scores on one evaluation set, by the name of the weights."""


def evaluate(arguments: Sequence[str]) -> None:
    flags = Flags(_EVAL_USAGE)
    flags.text("workdir", "The run to evaluate, which may be live. The scores are also put in its evaluations/.")
    flags.text("config", "In place of --workdir: a config, whose starting weights are scored.")
    flags.weights_and_step("Any of raw, ema, ema2, ... and posthoc:SIGMA, joined by commas. By default eval.weights.")
    values = flags.parse(arguments)
    rundir, config = _run_or_config(values)

    from elf.runs import inference, stored

    with stored.open_model(config, rundir) as model:
        step, metrics = inference.score(model, None, values.weights, values.step)
    for text in _tables(step, metrics, model.config.best):
        console.say(text)
    if rundir:
        with warning_if_unwritable("the scores"):
            for image in rundir.add_evaluation(step, redacted(model.config.data.eval_sources), metrics):
                console.say(f"Wrote {image}.")


def predict(arguments: Sequence[str]) -> None:
    flags = Flags(_PREDICT_USAGE)
    flags.text("workdir", "The run whose weights predict. It may be live.", required=True)
    flags.text("data", "Any source that data.eval could name, such as a folder of images.", required=True)
    flags.text("out", "The .parquet file to write. It gets a row for each example.", required=True)
    flags.weights_and_step()
    values = flags.parse(arguments)
    out = paths.parse(values.out)
    if out.suffix.lower() != ".parquet":
        raise ConfigError(f"--out is {values.out!r}. It must end in .parquet.")
    rundir = RunDir.open(values.workdir)

    from elf.runs import inference, stored

    config = stored.stored_config(rundir, values.overrides)
    kind = outputs.Kind("a file of predictions", inference.holds_predictions)
    outputs.check(out, kind, [rundir], [{"--data": values.data}, config.values])
    with (
        stored.open_model(config, rundir) as model,
        inference.predicting(model, values.data, values.weights, values.step) as (batches, weights, class_names),
    ):
        rows = inference.write_parquet(out, batches, class_names)
    (name,) = weights.by_name
    console.say(f"Wrote {console.count_text(rows, 'row')} to {out}, from the weights {name} of step {weights.step}.")


def sample(arguments: Sequence[str]) -> None:
    flags = Flags(_SAMPLE_USAGE)
    flags.text("workdir", "The run to sample from. The samples are also put in its samples/.")
    flags.text("config", "In place of --workdir: a config, whose init.from or task.pretrained gives the weights.")
    flags.text("prompt", "The text to continue, or the condition.")
    flags.number("num_samples", "How many to make (4).", default=4, least=1)
    flags.number("seed", "By default the run's.", least=0)
    flags.weights_and_step()
    values = flags.parse(arguments, takes_others=True)
    options = {name: parse_yaml(text, f"--{name}")[0] for name, text in values.others.items()}
    rundir, config = _run_or_config(values)

    from elf.runs import inference, stored
    from elf.trainer.sample import SampleRequest, as_samples

    with stored.open_model(config, rundir) as model:
        seed = model.config.seed if values.seed is None else values.seed
        request = SampleRequest(seed, values.num_samples, values.prompt, options)
        weights, result = inference.draw(model, request, values.weights, values.step)
    drawn = as_samples(result)
    name = records.sample_name(weights.step, next(iter(weights.by_name)))

    with warning_if_unwritable("the samples"):
        if isinstance(drawn, list):
            console.say("\n---\n".join(drawn))
            if rundir:
                records.write_samples(rundir.samples, name, drawn)
        elif rundir:
            console.say(f"Wrote {records.write_samples(rundir.samples, name, drawn)}.")
        else:
            console.say(f"Wrote {records.write_samples(Path(), records.free_sample_name(Path(), 'samples'), drawn)}.")


def export(arguments: Sequence[str]) -> None:
    flags = Flags(_EXPORT_USAGE)
    flags.text("workdir", "The run to read. Its data is not needed, nor for one file its task's code.", required=True)
    flags.text("out", "The .safetensors or .npz file to write, or with --format the folder.", required=True)
    flags.text("format", "For an lm: huggingface gives a folder that transformers loads, and peft a LoRA adapter.")
    flags.weights_and_step()
    values = flags.parse(arguments)
    if values.overrides and not values.format:
        raise ConfigError(f"without --format no config is read, so --config.{values.overrides[0][0]} would do nothing.")
    out = paths.parse(values.out)

    import jax

    from elf.runs.export import export_file, export_folder

    jax.config.update("jax_platforms", "cpu")  # Orbax starts a backend, and a live run may hold the accelerators.
    if values.format is None:
        name, step, count = export_file(values.workdir, out, values.weights, values.step)
        console.say(f"Wrote {console.count_text(count, 'array')}, the weights {name} of step {step}, to {out}.")
    else:
        name, step = export_folder(values.workdir, out, values.format, values.weights, values.step, values.overrides)
        console.say(f"Wrote the weights {name} of step {step} to {out}, in the format {values.format}.")


def _run_or_config(values: Any) -> tuple[RunDir | None, layers.Layers]:
    """Returns the run that --workdir names, with its config, or else the config that --config names."""
    if not (values.workdir or values.config):
        raise ConfigError("--workdir must be given, or else --config.")
    if values.config and (values.workdir or values.weights or values.step is not None):
        raise ConfigError("give --workdir, or else --config with init.from, init.weights and init.step.")
    if values.config:
        return None, layers.read(values.config).overridden(values.overrides)
    rundir = RunDir.open(values.workdir)

    from elf.runs.stored import stored_config

    return rundir, stored_config(rundir, values.overrides)


def _tables(step: int, metrics: Mapping[str, Any], best_config: "BestConfig | None") -> Iterator[str]:
    """Yields a heading and a table for each evaluation set."""
    by_set: dict[str, dict[str, dict[str, Any]]] = {}
    for key, value in metrics.items():
        if key.count("/") > 1:
            prefix, name, metric = key.split("/", 2)
            by_set.setdefault(prefix, {}).setdefault(name, {})[metric] = value
    for prefix, rows in by_set.items():
        examples = metrics.get(f"{prefix}/examples")
        size = f", on {console.count_text(int(examples), 'example')}" if examples else ""
        yield f"{prefix} at step {step}{size}:"
        yield _table(rows, _mark_best(rows, best_config) if len(rows) > 1 else {})


def _mark_best(rows: Rows, config: "BestConfig | None") -> dict[str, str]:
    """Returns a mark for the best weights. The metric of `checkpoint.best` decides, or else the loss."""
    from elf.rundir.best import BestConfig, score

    criteria = [BestConfig(metric="loss", mode="min")]
    if config:
        criteria.insert(0, BestConfig(metric=config.metric.split("/", 2)[-1], mode=config.mode))
    for criterion in criteria:
        scores = {name: value for name, row in rows.items() if (value := score(row, criterion)) is not None}
        if scores:
            return {max(scores, key=scores.__getitem__): f"<- best {criterion.metric}"}
    return {}


def _table(rows: Rows, marks: Mapping[str, str]) -> str:
    """Returns the numbers in columns, followed by any scores that are text or images."""
    columns: list[str] = []
    texts = []
    for name, row in rows.items():
        for metric, value in row.items():
            if isinstance(value, str):
                texts.append(f"\n{name} {metric}:\n{value}")
            elif isinstance(value, Picture):
                texts.append(f"{name} {metric} is an image of {value.width} x {value.height} pixels.")
            elif metric not in columns:
                columns.append(metric)
    lines = []
    for name, row in rows.items():
        numbers = [f"{row.get(column, math.nan):.6g}" for column in columns]
        lines.append([name, *numbers, marks.get(name, "")])
    return "\n".join([console.table(["weights", *columns, ""], lines), *texts])


_REPLAY_USAGE = "Usage: elf replay --workdir=runs/a --step=1200 [--out=step.json]"
_REPLAY = outputs.json_kind("a replay", ["step", "rows", "parameters", "not_finite"])
_SHOWN = 5
_SHOWN_CHARACTERS = 200


def replay(arguments: Sequence[str]) -> None:
    flags = Flags(_REPLAY_USAGE)
    flags.text("workdir", "The run to look into. It may be live, and nothing in it is changed.", required=True)
    flags.number("step", "The step to make again, counted from 1.", least=1)
    flags.text("out", "A JSON file to write all rows and parameters to.")
    values = flags.parse(arguments)
    if values.step is None:
        raise ConfigError(f"--step must be given. {_REPLAY_USAGE}")
    out = paths.parse(values.out) if values.out else None
    rundir = RunDir.open(values.workdir)
    if out:
        outputs.check(out, _REPLAY, [rundir])

    from elf.runs.replay import examine
    from elf.trainer.inputs import Arguments

    found = examine(rundir, values.step, Arguments(), values.overrides)
    console.say("\n".join(_lines(found, rundir, values.overrides)))
    if out:
        outputs.write_json(out, found.to_dict())


def _lines(found: "Examination", rundir: RunDir, overrides: Sequence[tuple[str, str]]) -> Iterator[str]:
    yield f"\nStep {found.step} has a loss of {found.loss:.8g}."
    if found.skip_reason:
        yield f"It is skipped: {found.skip_reason}."
    yield from _row_lines(found)
    yield from _parameter_lines(found)
    if origin := found.not_finite:
        yield f"\n{origin}"
        if code := linecache.getline(origin.file or "", origin.line or 0).strip():
            yield f"    {code}"
    yield from _fork_lines(found, rundir, overrides)


def _row_lines(found: "Examination") -> Iterator[str]:
    median = found.rows[len(found.rows) // 2].loss
    phase = f" in the phase {found.phase}" if found.phase else ""
    yield f"\nThe worst of its {len(found.rows):,} rows{phase}, where the median has {median:.4g}:"
    for row in found.rows[:_SHOWN]:
        source = f" ({row.source})" if row.source else ""
        yield f"  {row.loss:>10.4g}  {row.where}{source}"
        if row.text is not None:  # `repr` keeps a corrupt text from sending commands to the terminal.
            yield f"{'':14}{row.text[:_SHOWN_CHARACTERS]!r}{' ...' if row.text[_SHOWN_CHARACTERS:] else ''}"


def _parameter_lines(found: "Examination") -> Iterator[str]:
    def growth(name: str) -> float:
        """Returns how many times larger the gradient is than on the batch before."""
        before = found.grad_norms_before.get(name, math.nan)
        return found.parameters[name]["grad_norm"] / before if before > 0 else math.nan

    def rank(name: str) -> tuple[bool, float, float]:
        norm = found.parameters[name]["grad_norm"]
        if not math.isfinite(norm):
            return True, 0, 0
        return False, 0 if math.isnan(growth(name)) else growth(name), norm

    rows = []
    for name in sorted(found.parameters, key=rank, reverse=True)[:_SHOWN]:
        norms = found.parameters[name]
        grown = "" if math.isnan(growth(name)) else f"{growth(name):.3g} x"
        rows.append([name, f"{norms['grad_norm']:.4g}", grown, f"{norms['norm']:.4g}", f"{norms['update_norm']:.4g}"])
    yield "\nThe parameters whose gradients stand out:"
    yield console.table(["parameter", "gradient", "against the batch before", "norm", "update"], rows)


def _fork_lines(found: "Examination", rundir: RunDir, overrides: Sequence[tuple[str, str]]) -> Iterator[str]:
    """Yields a command for each start on the way, since each trained with its own config. `overrides` are replay's."""
    from elf.trainer.datasets import FROM_PYTHON

    last = found.starts[-1].config
    skip_steps = [*last["guard"].get("skip_steps", []), [found.step, found.step]]
    if FROM_PYTHON in (last["task"]["name"], last["data"]["train"], last["data"]["eval"]):
        yield f"\nTo pass over this step, fork the run from before it, with guard.skip_steps: {skip_steps}."
        return
    yield "\nTo fork the run from before this step, and pass over it:"
    stored = rundir.read_config().values
    stops = [start.step for start in found.starts[1:]]
    for start, stop in zip(found.starts, [*stops, None], strict=True):
        config = redacted(start.config)
        if found.checkpoint is not None:
            config |= {"init": {"from": str(rundir), "state": "all", "step": found.checkpoint}}
        if stop is None:
            config |= {"guard": config["guard"] | {"skip_steps": skip_steps}}
        words = ["elf", "train", f"--config={rundir.config_file}", f"--workdir={rundir}-without-{found.step}"]
        words += [f"--config.{key}={json.dumps(value)}" for key, value in _flags(stored, config)]
        words += [f"--config.{key}={redacted(value)}" for key, value in overrides]
        if stop is not None:
            words.append(f"--stop_after_step={stop}")
        yield shlex.join(words)


def _flags(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields the keys and values that turn one config into the other."""
    for section, values in wanted.items():
        before = stored.get(section)
        if isinstance(before, Mapping) and isinstance(values, Mapping) and before.keys() == values.keys():
            yield from ((f"{section}.{key}", value) for key, value in values.items() if value != before[key])
        elif values != before:
            yield section, values


_REPORT_USAGE = "Usage: elf report --workdir=runs/a[,runs/b ...] [--out=page.html]"
_REPORT = outputs.Kind("a report", lambda file: file.read(len(REPORT_HEAD)) == REPORT_HEAD.encode())


def report(arguments: Sequence[str]) -> None:
    flags = Flags(_REPORT_USAGE)
    flags.text(
        "workdir", "A run or a sweep, or a glob or several runs joined by commas. They may be live.", required=True
    )
    flags.text("out", "The page to write. By default report.html in the first run's directory.")
    values = flags.parse(arguments, takes_overrides=False)
    names = [values.workdir] if os.path.isdir(values.workdir) else values.workdir.strip(", ").split(",")
    out = paths.parse(values.out) if values.out else None
    if out and out.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"--out is {values.out!r}. It must end in .html.")
    sweep = SweepDir(paths.parse(names[0].strip()))
    is_sweep = len(names) == 1 and files.exists(sweep.definition_file)
    opened = [RunDir(sweep.path)] if is_sweep else [rundir for name in names for rundir in _runs(name.strip())]
    rundirs = list({rundir.path: rundir for rundir in opened}.values())  # A run that is named twice counts once.
    if out:
        outputs.check(out, _REPORT, [] if is_sweep else rundirs)
    else:
        rundirs[0].check_report_place()
        out = rundirs[0].report_file

    from elf.report import page

    if is_sweep:
        page.write_sweep(sweep, out)
    else:
        page.write(rundirs, out)
    console.say(f"Wrote {out}.")


def _runs(name: str) -> list[RunDir]:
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
