"""What a report shows of one run."""

import array
import collections
import dataclasses
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from elf.rundir import records, samples
from elf.rundir.directory import RunDir

_POINTS = 300
_SAMPLE_FILES = 4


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
    """The records that count more skipped steps than the one before."""
    restarts: list[int] = dataclasses.field(default_factory=list)
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    groups: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    sweeps: dict[str, dict[str, dict[float, float]]] = dataclasses.field(default_factory=dict)
    """The scores of post-hoc averages: by metric, then by what was evaluated, then by sigma_rel."""
    samples: dict[str, list[str] | bytes] = dataclasses.field(default_factory=dict)
    """Texts or a PNG, by title."""


def read(rundir: RunDir, name: str) -> History:
    history = History(name, dict(_flat(rundir.read_config().values)))
    _read_metrics(history, rundir)
    starts = list(records.read(rundir.history_file))
    history.restarts = [start["step"] for start in starts[1:]]
    history.groups = starts[-1].get("groups", []) if starts else []
    _read_sweeps(history, rundir)
    history.samples = {key: value.split("\n") for key, value in history.latest.items() if isinstance(value, str)}
    for stem, content in samples.read_newest(rundir.samples, _SAMPLE_FILES).items():
        history.samples[f"step {stem}"] = content
    return history


def _read_sweeps(history: History, rundir: RunDir) -> None:
    for record in rundir.read_evaluations():
        for key, value in record.items():
            match = re.fullmatch(r"eval_?([^/]*)/posthoc:(0\.\d+)/(.+)", key)
            if match and _is_number(value):
                eval_set, sigma, metric = match.groups()
                label = f"{record.get('data', {}).get(eval_set, '')} at step {record['step']:,}".strip()
                history.sweeps.setdefault(metric, {}).setdefault(label, {})[float(sigma)] = value


def _read_metrics(history: History, rundir: RunDir) -> None:
    columns: dict[str, array.array[float]] = collections.defaultdict(lambda: array.array("d"))
    for record in records.read(rundir.metrics_file):
        step = history.step = record.pop("step")
        history.latest |= record
        for name, value in record.items():
            if type(value) in (int, float) and not name.startswith("group/"):
                columns[name].extend((step, value))
                if name.startswith("perf/share/") and _is_number(seconds := record.get("perf/seconds")):
                    kind = name.removeprefix("perf/share/")
                    history.seconds[kind] = history.seconds.get(kind, 0) + value * seconds
    pairs = {name: np.frombuffer(column).reshape(-1, 2) for name, column in columns.items()}
    finite = {name: rows[np.isfinite(rows[:, 1])] for name, rows in pairs.items()}
    history.curves = {name: Curve.of(*rows.T) for name, rows in finite.items() if len(rows)}
    if "train/skipped" in pairs:
        steps, counts = pairs["train/skipped"].T
        history.skips = steps[np.diff(counts, prepend=0) > 0].astype(int).tolist()


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping) and value:
        for name, inner in value.items():
            yield from _flat(inner, f"{key}.{name}".lstrip("."))
    else:
        yield key, json.dumps(value, ensure_ascii=False)
