"""Line charts, scatter plots and heat maps. The page adds their titles, so that no user's text reaches Matplotlib."""

import contextlib
import io
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure

from elf import pictures

RESTART = "#8a8f98"
SKIP = "#d92d20"
_POINTS = 300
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


class HeatMap(NamedTuple):
    title: str
    names: list[str]
    png: bytes
    """It has one pixel for each row and column."""
    first_step: int
    last_step: int
    scale: list[tuple[str, str]]
    """Some values, each with its colour."""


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
