"""Reads the files of runs or of a sweep, chooses the tables and charts, and fills the template with them."""

import array
import base64
import collections
import dataclasses
import json
import math
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from tqdm import tqdm

from elf.errors import ConfigError
from elf.redaction import redacted
from elf.report import charts
from elf.report.charts import Curve, Line
from elf.rundir import records
from elf.rundir.directory import REPORT_HEAD, RunDir, image_name
from elf.rundir.trials import SweepDir, Trial, place_of, ranked, value_text
from elf.storage import files

_COLOURS = ("#2563eb", "#ea7a12", "#0f9d6b", "#a23bd6", "#d6336c", "#0e9bb5", "#8a6d1d", "#5b6270")
_OPTIMIZER_TITLES = {"train/learning_rate": "learning rate", "train/grad_norm": "gradient norm"}
_HARNESS_TITLES = _OPTIMIZER_TITLES | {
    "perf/examples_per_second": "examples a second",
    "perf/tokens_per_second": "tokens a second",
    "perf/mfu": "MFU",
    "perf/device_memory_bytes": "peak device memory",
}
_SOURCE_LOSS = re.compile(r"data/([^/]+)/loss")
_ELFS_OWN = re.compile(r"(train|perf)/|norms/(grad|update|param)/|eval[^/]*/(examples$|[^/]+/)|data/[^/]+/epoch$")
"""Any other name comes from `record.log`."""
_SOURCES_TITLE = "loss of each source"
_COUNTS = ("skipped", "epoch", "tokens", "loss_max", "loss_max_step")
_MOST_CHARTS = 40
_MOST_TEXTS = 16
_MOST_SKIPS = 50
_LONGEST_TEXT = 4000
_TRIAL_COLOURS = {"finished": "#2563eb", "pruned": "#8a8f98", "failed": charts.SKIP}
_SHOWN_STEPS = 6
_MOST_SERIES = 12
_POSTHOC = "posthoc:"


@dataclasses.dataclass
class _History:
    name: str
    config: dict[str, str]
    """The values as JSON, by dotted key."""
    step: int = 0
    curves: dict[str, Curve] = dataclasses.field(default_factory=dict)
    latest: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Each metric's last value."""
    skips: list[int] = dataclasses.field(default_factory=list)
    """The skipped steps. For one of which only a count is known, it is the step of the next record."""
    reasons: dict[int, str] = dataclasses.field(default_factory=dict)
    """Why each step was skipped."""
    workdir: str = ""
    restarts: list[int] = dataclasses.field(default_factory=list)
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    groups: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    posthoc: dict[str, dict[str, dict[float, float]]] = dataclasses.field(default_factory=dict)
    """The scores of post-hoc averages: by metric, then by what was evaluated, then by sigma_rel."""
    baselines: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    """The scores of the ordinary weights on the same data and steps: by metric, then by what was evaluated."""
    series: dict[str, dict[str, list[str] | bytes]] = dataclasses.field(default_factory=dict)
    """How the samples, and each metric that is a text or an image, have changed: by title, then by caption."""
    phases: list[str] = dataclasses.field(default_factory=list)


class _Table(NamedTuple):
    header: list[Any]
    rows: list[list[Any]]


class _Chart(NamedTuple):
    title: str
    lines: list[Line]
    svg: str


class _Plot(NamedTuple):
    key: str
    choices: list[str]
    """The values of a list. The axis has their numbers, from 1."""
    svg: str


class _Sweep(NamedTuple):
    """What the page shows of a sweep: the ranked trials, and the score against each varied key."""

    name: str
    metric: str
    trials: list[Trial]
    header: list[str]
    rows: list[list[Any]]
    plots: list[_Plot]
    runs: list[RunDir]
    """The runs of the trials that have a score, the best first. Those that were deleted are left out."""


def write(rundirs: Sequence[RunDir], out: Path, of_sweep: _Sweep | None = None) -> None:
    """Writes the page about these runs."""
    runs = [_read_history(rundir, name) for rundir, name in zip(rundirs, _short_names(rundirs), strict=True)]
    lines = _curve_lines(runs)
    curves = _curve_charts(runs, lines)
    page = REPORT_HEAD + _template().render(
        runs=runs,
        sweep=of_sweep,
        heat_maps=[(run, heat_map) for run in runs for heat_map in charts.heat_maps(run.curves)],
        summary=_summary(runs),
        curves=curves,
        curves_left_out=len(lines) - len(curves),
        metrics_file=rundirs[0].metrics_file.name,
        posthoc=_posthoc_charts(runs),
        differences=_config_differences(runs),
    )
    try:
        files.replace(out, page.encode(errors="backslashreplace"))
    except OSError as error:
        raise ConfigError(f"cannot write {out}: {error.strerror}. Give another --out.") from None


def write_sweep(folder: SweepDir, out: Path) -> None:
    """Writes the page about a sweep, with the curves of its best trials."""
    found = _read_sweep(folder)
    write(found.runs[: len(_COLOURS)], out, found)


def _template() -> jinja2.Template:
    """Returns the page's template. It escapes every value, so a user's text stays text."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("elf.report", ""),
        autoescape=True,
        finalize=lambda value: value if hasattr(value, "__html__") else redacted(value),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["commas"] = _with_commas
    environment.filters["duration"] = tqdm.format_interval
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.filters["quoted"] = shlex.quote
    environment.tests["png"] = lambda samples: isinstance(samples, bytes)
    constants = {
        "colours": _COLOURS,
        "restart_colour": charts.RESTART,
        "skip_colour": charts.SKIP,
        "trial_colours": _TRIAL_COLOURS,
        "most_skips": _MOST_SKIPS,
        "most_texts": _MOST_TEXTS,
        "longest_text": _LONGEST_TEXT,
        "group_table": _group_table,
    }
    return environment.get_template("page.html.jinja", globals=constants)


def _short_names(rundirs: Sequence[RunDir]) -> list[str]:
    """Returns the runs' paths without the folder that they share."""
    paths = [os.path.normpath(os.path.join("/", rundir.path)) for rundir in rundirs]
    shared = os.path.commonpath([os.path.dirname(path) for path in paths])
    return [os.path.relpath(path, shared) for path in paths]


def _read_history(rundir: RunDir, name: str) -> _History:
    config = redacted(rundir.read_config().values)
    history = _History(name, dict(_flat(config)), workdir=str(rundir))
    history.reasons = {record["step"]: str(record.get("reason")) for record in records.read(rundir.skipped_file)}
    history.phases = [str(phase.get("name")) for phase in _mappings_in(config.get("phases"))]
    for weights, by_step in records.find_samples(rundir.samples).items():
        shown = {f"step {by_step[step].stem}": records.read_samples(by_step[step]) for step in _spread(by_step)}
        history.series[f"samples from {weights}"] = {caption: content for caption, content in shown.items() if content}
    _read_metrics(history, rundir)
    starts = list(records.read(rundir.history_file))
    history.restarts = [start["step"] for start in starts[1:]]
    history.groups = starts[-1].get("groups", []) if starts else []
    _read_posthoc_scores(history, rundir)
    return history


def _read_metrics(history: _History, rundir: RunDir) -> None:
    columns: dict[str, array.array[float]] = collections.defaultdict(lambda: array.array("d"))
    others: dict[str, list[int]] = collections.defaultdict(list)
    for record in records.read(rundir.metrics_file):
        step = history.step = record.pop("step")
        history.latest |= record
        for name, value in record.items():
            if isinstance(value, str | dict):
                others[name].append(step)
            elif type(value) in (int, float) and not name.startswith("group/"):
                columns[name].extend((step, value))
                if name.startswith("perf/share/") and _is_number(seconds := record.get("perf/seconds")):
                    kind = name.removeprefix("perf/share/")
                    history.seconds[kind] = history.seconds.get(kind, 0) + value * seconds
    _add_series(history, rundir, others)
    pairs = {name: np.frombuffer(column).reshape(-1, 2) for name, column in columns.items()}
    finite = {name: rows[np.isfinite(rows[:, 1])] for name, rows in pairs.items()}
    history.curves = {name: Curve.of(*rows.T) for name, rows in finite.items() if len(rows)}
    if "train/skipped" in pairs:
        steps, counts = pairs["train/skipped"].T
        named = np.searchsorted(sorted(history.reasons), steps, "right")
        history.skips = steps[np.diff(counts - named, prepend=0) > 0].astype(int).tolist()
    history.skips += history.reasons


def _add_series(history: _History, rundir: RunDir, steps_by_name: Mapping[str, list[int]]) -> None:
    """Adds the metrics that are texts or images. The log is read again, so that only those shown are held."""
    shown = {name: _spread(steps) for name, steps in list(steps_by_name.items())[:_MOST_SERIES]}
    found = records.find(rundir.metrics_file, {step for steps in shown.values() for step in steps}) if shown else {}
    for name, steps in shown.items():
        series = history.series.setdefault(name, {})
        for step in steps:
            value = found.get(step, {}).get(name)
            # The stored path is not followed, since in somebody else's run it could lead to any file.
            content = (
                value.split("\n")
                if isinstance(value, str)
                else records.read_samples(rundir.images / image_name(step, name))
            )
            if content:
                series[f"step {step}"] = content


def _read_posthoc_scores(history: _History, rundir: RunDir) -> None:
    evaluations = redacted(rundir.read_evaluations())
    scores = list(_scores(evaluations))
    for metric, label, weights, value in scores:
        if weights.startswith(_POSTHOC):
            history.posthoc.setdefault(metric, {}).setdefault(label, {})[float(weights.removeprefix(_POSTHOC))] = value
    if not history.posthoc:
        return
    logged = records.find(rundir.metrics_file, {record["step"] for record in evaluations}).values()
    own_data = {
        key.removeprefix("data.eval").lstrip("."): json.loads(text)
        for key, text in history.config.items()
        if key.startswith("data.eval")
    }
    for metric, label, weights, value in [*_scores(record | {"data": own_data} for record in logged), *scores]:
        by_label = history.posthoc.get(metric, {})
        if label in by_label and not weights.startswith(_POSTHOC):
            history.baselines.setdefault(metric, {})[f"{weights}, {label}" if len(by_label) > 1 else weights] = value


def _scores(evaluations: Iterable[records.Record]) -> Iterator[tuple[str, str, str, float]]:
    """Yields each score's metric, a label for its data and step, its weights, and its value."""
    for record in evaluations:
        for key, value in record.items():
            match = re.fullmatch(rf"eval_?([^/]*)/(raw|ema\d*|{_POSTHOC}0\.\d+)/(.+)", key)
            if match and _is_number(value):
                eval_set, weights, metric = match.groups()
                label = f"{record.get('data', {}).get(eval_set, '')} at step {record['step']:,}".strip()
                yield metric, label, weights, value


def _spread(steps: Iterable[int]) -> list[int]:
    """Returns a few of the steps, evenly spread from the first to the last."""
    ordered = sorted(steps)
    places = np.unique(np.linspace(0, len(ordered) - 1, _SHOWN_STEPS).round().astype(int))
    return [ordered[place] for place in places]


def _mappings_in(value: Any) -> list[Mapping[str, Any]]:
    return [item for item in value if isinstance(item, Mapping)] if isinstance(value, list) else []


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping) and value:
        for name, inner in value.items():
            yield from _flat(inner, f"{key}.{name}".lstrip("."))
    else:
        yield key, json.dumps(value, ensure_ascii=False)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _split_phase(key: str, run: _History) -> tuple[str, str]:
    """Returns `critic` and `train/loss` for `train/critic/loss`. The phase is empty for any other metric."""
    phase = next((phase for phase in run.phases if key.startswith(f"train/{phase}/")), "")
    return phase, key.replace(f"/{phase}/", "/", 1) if phase else key


def _split_task_metric(key: str, run: _History) -> tuple[str, str] | None:
    """Returns where one of the task's metrics was measured and its name, such as `eval/ema` and `loss`."""
    match = re.fullmatch(r"(train|eval[^/]*/[^/]+)/(.+)", key, re.DOTALL)
    if not match or _split_phase(key, run)[1] in _OPTIMIZER_TITLES or match[2] in _COUNTS:
        return None
    if run.phases and match[2] == "loss":  # It only repeats the first phase's.
        return None
    return match[1], match[2]


def _summary(runs: list[_History]) -> _Table:
    """Returns the last value of each metric, with a row for each run and each place where it was measured."""
    cells: dict[tuple[str, str], dict[str, str]] = collections.defaultdict(dict)
    for run in runs:
        for key, value in run.latest.items():
            if (parts := _split_task_metric(key, run)) and isinstance(value, int | float | None):
                prefix, metric = parts
                cells[run.name, prefix][metric] = "not finite" if value is None else f"{value:.5g}"
    columns = list(dict.fromkeys(metric for row in cells.values() for metric in row))[:_MOST_CHARTS]
    header = ["run", "", *columns]
    rows = [[name, prefix, *(row.get(metric, "") for metric in columns)] for (name, prefix), row in cells.items()]
    if len(runs) == 1:
        return _Table(header[1:], [row[1:] for row in rows])
    return _Table(header, rows)


def _curve_lines(runs: list[_History]) -> dict[str, list[Line]]:
    """Returns the lines of each chart, by its title. Colours tell runs apart, or one run's kinds of weights."""
    is_comparison = len(runs) > 1
    task_lines: dict[str, list[Line]] = collections.defaultdict(list)
    harness_lines: dict[str, list[Line]] = collections.defaultdict(list)
    prefix_numbers = {"train": 0}
    for number, run in enumerate(runs):
        for key, curve in run.curves.items():
            phase, plain_key = _split_phase(key, run)
            if parts := _split_task_metric(key, run):
                prefix, metric = parts
                prefix_number = prefix_numbers.setdefault(prefix, len(prefix_numbers))
                label = f"{run.name} {prefix}" if is_comparison else prefix
                colour = _colour(number if is_comparison else prefix_number)
                task_lines[metric].append(Line(label, curve, colour, _dashes(prefix, is_comparison=is_comparison)))
            elif key == "train/loss_max" and not is_comparison:
                title = f"{run.phases[0]}/loss" if run.phases else "loss"
                task_lines[title].append(Line("worst step", curve, charts.RESTART, "dotted"))
            elif match := _SOURCE_LOSS.fullmatch(key):
                label = f"{run.name} {match[1]}" if is_comparison else match[1]
                by_source = harness_lines[_SOURCES_TITLE]
                by_source.append(Line(label, curve, _colour(len(by_source)), "solid"))
            elif run.phases and plain_key in _OPTIMIZER_TITLES:
                by_phase = harness_lines[_OPTIMIZER_TITLES[plain_key]]
                if phase:
                    label = f"{run.name} {phase}" if is_comparison else phase
                    by_phase.append(Line(label, curve, _colour(len(by_phase)), "solid"))
            elif key in _HARNESS_TITLES or not _ELFS_OWN.match(key):
                lines = harness_lines[_HARNESS_TITLES[key]] if key in _HARNESS_TITLES else task_lines[key]
                lines.append(Line(run.name if is_comparison else "", curve, _colour(number), "solid"))
    by_title = {title: task_lines[title] + harness_lines[title] for title in [*task_lines, *harness_lines]}
    return {title: lines for title, lines in by_title.items() if lines}


def _dashes(prefix: str, *, is_comparison: bool) -> str:
    if prefix.endswith("/raw"):
        return "dashed"
    return "dotted" if prefix == "train" and is_comparison else "solid"


def _colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def _curve_charts(runs: list[_History], lines: dict[str, list[Line]]) -> list[_Chart]:
    restarts = sorted(step for run in runs for step in run.restarts)
    skips = sorted(step for run in runs for step in run.skips)
    by_importance = sorted(lines, key=lambda title: title not in ("loss", _SOURCES_TITLE, *_OPTIMIZER_TITLES.values()))
    shown = [title for title in lines if title in by_importance[:_MOST_CHARTS]]
    return [_Chart(title, lines[title], charts.draw(lines[title], "step", restarts, skips)) for title in shown]


def _posthoc_charts(runs: list[_History]) -> list[_Chart]:
    lines: dict[str, list[Line]] = collections.defaultdict(list)
    for run in runs:
        for metric, by_label in run.posthoc.items():
            if metric in _COUNTS:
                continue
            for label, scores in by_label.items():
                sigmas = sorted(scores)
                curve = Curve.of(sigmas, [scores[sigma] for sigma in sigmas])
                full_label = f"{run.name}: {label}" if len(runs) > 1 else label
                lines[metric].append(Line(full_label, curve, _colour(len(lines[metric])), "solid"))
            for label, score in run.baselines.get(metric, {}).items():
                full_label = f"{run.name}: {label}" if len(runs) > 1 else label
                level = Curve.of([0], [score])
                lines[metric].append(Line(full_label, level, _colour(len(lines[metric])), "dashed", is_level=True))
    return [_Chart(metric, lines[metric], charts.draw(lines[metric], "sigma_rel")) for metric in lines]


def _config_differences(runs: list[_History]) -> _Table:
    rows = []
    for key in dict.fromkeys(key for run in runs for key in run.config):
        values = [run.config.get(key, "null") for run in runs]
        if len(set(values)) > 1:
            rows.append([key, *values])
    return _Table(["key", *(run.name for run in runs)], rows)


def _group_table(groups: list[dict[str, Any]]) -> _Table:
    rows = [[number, *map(_with_commas, group.values())] for number, group in enumerate(groups)]
    return _Table(["group", *groups[0]], rows)


def _with_commas(value: Any) -> str:
    return f"{value:,}" if isinstance(value, int) else str(value)


def _read_sweep(folder: SweepDir) -> _Sweep:
    definition = (folder.read_definition() or {})["sweep"]
    trials = ranked(folder.read_trials(), definition["mode"])
    if all(trial.score is None for trial in trials):
        raise ConfigError(f"no trial in {folder.path} has a score yet.")
    varied = definition["vary"]
    rows = []
    for trial in trials:
        score = trial.error if trial.score is None else f"{trial.score:.6g}"
        rows.append(
            [trial.trial, trial.state, f"{trial.step:,}", *(value_text(trial.values[key]) for key in varied), score]
        )
    header = ["trial", "state", "step", *varied, definition["metric"]]
    plots = [_trial_plot(key, choices, trials) for key, choices in varied.items()]
    runs = [folder.run(trial.trial) for trial in trials if trial.score is not None and folder.has_run(trial.trial)]
    if not runs:
        raise ConfigError(f"the runs of the trials in {folder.path} are gone. Run the sweep again, to train the best.")
    return _Sweep(folder.path.name, definition["metric"], trials, header, rows, plots, runs)


def _trial_plot(key: str, choices: Any, trials: list[Trial]) -> _Plot:
    is_list = isinstance(choices, list)
    places = [place_of(trial.values[key], choices) + 1 if is_list else trial.values[key] for trial in trials]
    points = [
        charts.Point(x, trial.score, _TRIAL_COLOURS[str(trial.state)]) for x, trial in zip(places, trials, strict=True)
    ]
    svg = charts.scatter(points, is_log="log" in choices and not is_list, categories=len(choices) if is_list else 0)
    return _Plot(key, list(map(value_text, choices)) if is_list else [], svg)
