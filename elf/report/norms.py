"""Heat maps of `log.norms`: a row for each parameter, and the steps from left to right."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import matplotlib
import numpy as np

from elf import pictures
from elf.report.history import Curve

_TITLES = {"grad": "gradient", "update": "update", "param": "parameter"}
_COLUMNS = 300
_MOST_ROWS = 200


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
    """The colours are logarithmic. Where a column stands for many records, it shows the highest."""
    for kind, title in _TITLES.items():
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
