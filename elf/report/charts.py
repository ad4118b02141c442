"""What a report shows of one run.

Line charts, scatter plots and heat maps. The page adds their titles, so that no user's text reaches Matplotlib.
"""

import array
import collections
import contextlib
import dataclasses
import io
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure

from elf import pictures
from elf.redaction import redacted
from elf.rundir import records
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


def read_history(rundir: RunDir, name: str) -> History:
    config = redacted(rundir.read_config().values)
    history = History(name, dict(_flat(config)), workdir=str(rundir))
    history.reasons = {record["step"]: str(record.get("reason")) for record in records.read(rundir.skipped_file)}
    history.phases = [str(phase.get("name")) for phase in _mappings_in(config.get("phases"))]
    for weights, files in records.find_samples(rundir.samples).items():
        shown = {f"step {files[step].stem}": records.read_samples(files[step]) for step in _spread(files)}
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
                value.split("\n")
                if isinstance(value, str)
                else records.read_samples(rundir.images / image_name(step, name))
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


RESTART = "#8a8f98"
SKIP = "#d92d20"
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "elf",
    "font.size": 9,
    "axes.grid": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#c4c8cf",
    "axes.formatter.useoffset": False,
    "axes.unicode_minus": False,
    "grid.color": "#eceef1",
    **dict.fromkeys(("xtick.color", "ytick.color", "axes.labelcolor"), "#5b6270"),
}
_NORM_TITLES = {"grad": "gradient", "update": "update", "param": "parameter"}
_COLUMNS = 300
_MOST_ROWS = 200


class Line(NamedTuple):
    label: str
    curve: Curve
    colour: str
    dashes: str
    """`solid`, `dashed` or `dotted`. CSS has the same names."""
    is_level: bool = False
    """Whether it is one value, to be drawn across the whole chart."""


class Point(NamedTuple):
    x: float
    y: float | None
    """A point without one is marked on the lower edge."""
    colour: str


def draw(lines: Sequence[Line], x_name: str, restarts: Sequence[int] = (), skips: Sequence[int] = ()) -> str:
    with _new_axes(x_name) as axes:
        for _, curve, colour, dashes, is_level in lines:
            if is_level:
                axes.axhline(curve.y[0], color=colour, linestyle=dashes, linewidth=1.2)
                continue
            marker = "o" if len(curve.x) <= 25 else ""
            axes.plot(curve.x, curve.y, color=colour, linestyle=dashes, linewidth=1.4, marker=marker, markersize=3)
            if (curve.low != curve.high).any():
                axes.fill_between(curve.x, curve.low, curve.high, color=colour, alpha=0.15, linewidth=0)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10], integer=x_name == "step"))
        _mark(axes, "restarts", restarts, height=1, colors=RESTART, linestyles="dashed")
        _mark(axes, "skips", skips, height=0.07, colors=SKIP, linestyles="solid")
        return _svg(axes, is_log=_needs_log_scale([line.curve for line in lines]))


def scatter(points: Sequence[Point], *, is_log: bool, categories: int) -> str:
    """With `categories`, each x is a whole number from 1 to that many."""
    with _new_axes("") as axes:
        for x, y, colour in points:
            if y is None:
                axes.plot(x, 0.03, "x", color=colour, markersize=5, transform=axes.get_xaxis_transform())
            else:
                axes.plot(x, y, "o", color=colour, markersize=5, alpha=0.8)
        if is_log:
            axes.set_xscale("log")
            axes.xaxis.set_minor_formatter(ticker.NullFormatter())
        if categories:
            axes.set(xticks=range(1, categories + 1), xlim=(0.5, categories + 0.5))
        scores = [y for _, y, _ in points if y is not None]
        return _svg(axes, is_log=min(scores) > 0 and max(scores) > 10 * min(scores))


@contextlib.contextmanager
def _new_axes(x_name: str) -> Iterator[Any]:
    with matplotlib.rc_context():
        matplotlib.rcdefaults()  # A user's style could ask for LaTeX.
        matplotlib.rcParams.update(_STYLE)  # type: ignore[arg-type]
        yield Figure((4.6, 2.7)).add_axes((0.14, 0.16, 0.83, 0.81), xlabel=x_name)


def _svg(axes: Any, *, is_log: bool) -> str:
    if is_log:
        axes.set_yscale("log")
        axes.yaxis.set_minor_locator(ticker.NullLocator())
    axes.yaxis.set_major_formatter(lambda value, _: _short(value))
    axes.xaxis.set_major_formatter(lambda value, _: _short(value))
    file = io.StringIO()
    axes.figure.savefig(file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return _compact(file.getvalue())


def _short(value: float) -> str:
    power = next((power for power in (4, 3, 2, 1) if abs(value) >= 1000**power), 0)
    return f"{value / 1000**power:.4g}{' kMGT'[power]}".strip()


def _needs_log_scale(curves: Sequence[Curve]) -> bool:
    """Returns whether a steep start or a spike would flatten the rest of the curves."""
    low = min(curve.low.min() for curve in curves)
    high = max(curve.high.max() for curve in curves)
    return bool(low > 0 and high > 30 * np.median(np.concatenate([curve.y for curve in curves])))


def _mark(axes: Any, name: str, steps: Sequence[int], height: float, **style: str) -> None:
    """Draws a vertical line at these steps, but only one in each hundredth of the axis."""
    if not steps:
        return
    _, first_in_each = np.unique(np.asarray(steps) * 100 // max(*steps, 1), return_index=True)
    shown = np.asarray(steps)[first_in_each]
    axes.vlines(shown, 0, height, transform=axes.get_xaxis_transform(), linewidth=1, gid=name, **style)


def _compact(svg: str) -> str:
    """Returns the SVG without its preamble and its ids, which would repeat, and with coordinates to 0.1 points."""
    svg = svg[svg.index("<svg") :]
    svg = re.sub(r' d="[^"]*"', lambda path: re.sub(r"(\.\d)\d+", r"\1", path[0]), svg)
    svg = re.sub(r'<g id="(restarts|skips)"', r'<g class="\1"', svg)
    svg = re.sub(r'<g id="[^"]*"', "<g", svg)
    svg = re.sub(r' xmlns(:xlink)?="[^"]*"', "", svg)
    return " ".join(svg.split())


class HeatMap(NamedTuple):
    title: str
    names: list[str]
    png: bytes
    """It has one pixel for each row and column."""
    first_step: int
    last_step: int
    scale: list[tuple[str, str]]
    """Some values, each with its colour."""


def heat_maps(curves: Mapping[str, Curve]) -> Iterator[HeatMap]:
    """Yields the maps of `log.norms`, with a row for each parameter, and the steps from left to right.

    The colours are logarithmic. Where a column stands for many records, it shows the highest.
    """
    for kind, title in _NORM_TITLES.items():
        prefix = f"norms/{kind}/"
        by_name = {key.removeprefix(prefix): curve for key, curve in curves.items() if key.startswith(prefix)}
        names = list(by_name)[:: math.ceil(len(by_name) / _MOST_ROWS) or 1]
        if not names:
            continue
        steps = np.unique(np.concatenate([by_name[name].x for name in names]))
        grid = np.full((len(names), min(len(steps), _COLUMNS)), np.nan)
        for row, name in zip(grid, names, strict=True):
            curve = by_name[name]
            np.fmax.at(row, steps.searchsorted(curve.x) * len(row) // len(steps), curve.high)
        if not (grid > 0).any():
            continue
        low, high = np.log10(grid[grid > 0].min()), np.log10(np.nanmax(grid))
        shares = (np.log10(np.maximum(grid, 10**low)) - low) / max(high - low, 1e-9)
        colours = matplotlib.colormaps["viridis"]
        picture = pictures.of_value(colours(shares, bytes=True))
        assert picture
        scale = [
            (f"{10 ** (low + at * (high - low)):.2g}", matplotlib.colors.to_hex(colours(at)))
            for at in np.linspace(0, 1, 5)
        ]
        shown = "" if len(names) == len(by_name) else f", for {len(names)} of {len(by_name)}"
        yield HeatMap(f"norm of each {title}{shown}", names, picture.png, round(steps[0]), round(steps[-1]), scale)
