"""What a report shows of one run."""

import array
import collections
import dataclasses
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from elf.redaction import redacted
from elf.rundir import records, samples
from elf.rundir.directory import RunDir, image_name

_POINTS = 300
_MOMENTS = 6
_MOST_SERIES = 12
_POSTHOC = "posthoc:"


class Curve(NamedTuple):
    """At most a few hundred points. Where one stands for many, `low` and `high` keep their spikes."""

    x: np.ndarray
    y: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, xs: Any, ys: Any) -> "Curve":
        x = np.asarray(xs, float)
        y = np.asarray(ys, float)
        starts = np.unique(np.linspace(0, len(x), _POINTS, endpoint=False).astype(int))
        counts = np.diff(starts, append=len(x))
        return cls(
            x=np.add.reduceat(x, starts) / counts,
            y=np.add.reduceat(y, starts) / counts,
            low=np.minimum.reduceat(y, starts),
            high=np.maximum.reduceat(y, starts),
        )


@dataclasses.dataclass
class History:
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
    sweeps: dict[str, dict[str, dict[float, float]]] = dataclasses.field(default_factory=dict)
    """The scores of post-hoc averages: by metric, then by what was evaluated, then by sigma_rel."""
    baselines: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    """The scores of the ordinary weights on the same data and steps: by metric, then by what was evaluated."""
    series: dict[str, dict[str, list[str] | bytes]] = dataclasses.field(default_factory=dict)
    """How the samples, and each metric that is a text or an image, have changed: by title, then by caption."""
    phases: list[str] = dataclasses.field(default_factory=list)


def read(rundir: RunDir, name: str) -> History:
    config = redacted(rundir.read_config().values)
    history = History(name, dict(_flat(config)), workdir=str(rundir))
    history.reasons = {record["step"]: str(record.get("reason")) for record in records.read(rundir.skipped_file)}
    history.phases = [str(phase.get("name")) for phase in _mappings_in(config.get("phases"))]
    for weights, files in samples.find(rundir.samples).items():
        shown = {f"step {files[step].stem}": samples.read(files[step]) for step in _spread(files)}
        history.series[f"samples from {weights}"] = {caption: content for caption, content in shown.items() if content}
    _read_metrics(history, rundir)
    starts = list(records.read(rundir.history_file))
    history.restarts = [start["step"] for start in starts[1:]]
    history.groups = starts[-1].get("groups", []) if starts else []
    _read_sweeps(history, rundir)
    return history


def _spread(steps: Iterable[int]) -> list[int]:
    """Returns a few of the steps, evenly spread from the first to the last."""
    ordered = sorted(steps)
    places = np.unique(np.linspace(0, len(ordered) - 1, _MOMENTS).round().astype(int))
    return [ordered[place] for place in places]


def _read_sweeps(history: History, rundir: RunDir) -> None:
    evaluations = redacted(rundir.read_evaluations())
    scores = list(_scores(evaluations))
    for metric, label, weights, value in scores:
        if weights.startswith(_POSTHOC):
            history.sweeps.setdefault(metric, {}).setdefault(label, {})[float(weights.removeprefix(_POSTHOC))] = value
    if not history.sweeps:
        return
    logged = records.find(rundir.metrics_file, {record["step"] for record in evaluations}).values()
    own_data = {
        key.removeprefix("data.eval").lstrip("."): json.loads(text)
        for key, text in history.config.items()
        if key.startswith("data.eval")
    }
    for metric, label, weights, value in [*_scores(record | {"data": own_data} for record in logged), *scores]:
        sweeps = history.sweeps.get(metric, {})
        if label in sweeps and not weights.startswith(_POSTHOC):
            history.baselines.setdefault(metric, {})[f"{weights}, {label}" if len(sweeps) > 1 else weights] = value


def _scores(evaluations: Iterable[records.Record]) -> Iterator[tuple[str, str, str, float]]:
    """Yields each score's metric, a label for its data and step, its weights, and its value."""
    for record in evaluations:
        for key, value in record.items():
            match = re.fullmatch(rf"eval_?([^/]*)/(raw|ema\d*|{_POSTHOC}0\.\d+)/(.+)", key)
            if match and _is_number(value):
                eval_set, weights, metric = match.groups()
                label = f"{record.get('data', {}).get(eval_set, '')} at step {record['step']:,}".strip()
                yield metric, label, weights, value


def _add_series(history: History, rundir: RunDir, steps_by_name: Mapping[str, list[int]]) -> None:
    """Adds the metrics that are texts or images. The log is read again, so that only those shown are held."""
    shown = {name: _spread(steps) for name, steps in list(steps_by_name.items())[:_MOST_SERIES]}
    found = records.find(rundir.metrics_file, {step for steps in shown.values() for step in steps}) if shown else {}
    for name, steps in shown.items():
        series = history.series.setdefault(name, {})
        for step in steps:
            value = found.get(step, {}).get(name)
            # The stored path is not followed, since in somebody else's run it could lead to any file.
            content = (
                value.split("\n") if isinstance(value, str) else samples.read(rundir.images / image_name(step, name))
            )
            if content:
                series[f"step {step}"] = content


def _mappings_in(value: Any) -> list[Mapping[str, Any]]:
    return [item for item in value if isinstance(item, Mapping)] if isinstance(value, list) else []


def _read_metrics(history: History, rundir: RunDir) -> None:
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


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping) and value:
        for name, inner in value.items():
            yield from _flat(inner, f"{key}.{name}".lstrip("."))
    else:
        yield key, json.dumps(value, ensure_ascii=False)
