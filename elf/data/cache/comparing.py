"""Makes a few rows again and compares them with cached ones, to catch a change that no key can show."""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from elf.data.bad_examples import BadExampleError
from elf.data.source import Source, as_example, as_source, fields
from elf.task import Batch

UNCHANGED = object()
"""It stands for the result of a `prepare` that returns its source."""

_COMPARED_ROWS = 4
# Floats may differ by this fraction of a field's largest value, since another machine may have prepared the entry.
_TOLERANCE = 0.01


def is_stale(cached: Source, prepare: Callable[[], Any]) -> bool:
    """Returns whether `prepare` now gives other rows than the cached ones.

    A random `prepare`, whose rows differ at every call, does not make its entry stale.
    """
    length, rows = _some_rows(prepare(), len(cached))
    if length in (None, len(cached)):
        cached_rows = {index: _row(cached, index, rows[index]) for index in rows}
        if _are_alike(rows, cached_rows):
            return False
    length_again, rows_again = _some_rows(prepare(), len(cached))
    return length == length_again and _are_alike(rows, rows_again)


def _row(cached: Source, index: int, stand_in: Batch) -> Batch:
    try:
        return cached[index]
    except BadExampleError:  # The cache has masked it.
        return stand_in


def _some_rows(prepared: Any, cached_length: int) -> tuple[int | None, dict[int, Batch]]:
    """Returns the number of examples, or None if it is not known yet, and a few of them by index."""
    if prepared is UNCHANGED:
        return 0, {}
    if not isinstance(prepared, Iterator):
        source = as_source(prepared)
        indices = np.linspace(0, len(source) - 1, min(len(source), _COMPARED_ROWS), dtype=int).tolist()
        return len(source), {index: source[index] for index in indices}
    rows = {}
    for index, row in enumerate(itertools.islice(prepared, _COMPARED_ROWS)):
        rows[index] = copy.deepcopy(as_example(row))  # A generator may fill the same buffer again.
    has_ended = len(rows) < _COMPARED_ROWS
    if has_ended or len(rows) > cached_length:
        return len(rows), rows
    return None, rows


def _are_alike(rows: Mapping[int, Batch], others: Mapping[int, Batch]) -> bool:
    values = fields(rows)  # type: ignore[arg-type]
    other_values = fields(others)  # type: ignore[arg-type]
    if values.keys() != other_values.keys():
        return False
    return all(_is_near(value, other_values[path]) for path, value in values.items())


def _is_near(value: Any, other: Any) -> bool:
    value, other = np.asarray(value), np.asarray(other)
    are_floats = value.dtype.kind in "fc" and other.dtype.kind in "fc"
    if value.shape != other.shape or not are_floats:
        return np.array_equal(value, other)
    largest = float(np.abs(value[np.isfinite(value)]).max(initial=0))
    return np.allclose(value, other, rtol=0, atol=_TOLERANCE * largest, equal_nan=True)
