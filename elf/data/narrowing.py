"""Values that change on their way to the device. JAX has only 32 bits, unless it is told otherwise."""

import functools
import math

import numpy as np

from elf import rounding
from elf.data.source import FieldPath

_WHOLE_FLOATS = 2**24  # float32 holds every whole number up to here.
_HUGE = 2.0**63  # A larger float is not a time or an id. It is a mask such as -1e30, or a measure with few digits.
_NOISE = 1e-12  # Values that differ by less than this fraction are one value, computed in different ways.
_BLOCK_VALUES = 2**22  # A column is checked this many values at a time, to bound the memory that it takes.


def problem(path: FieldPath, column: np.ndarray, dtype: np.dtype, *, by_range: bool = False) -> str | None:
    """Returns a message if `dtype` does more than round a field's values.

    `by_range` also looks for values that lie so close together that rounding blurs them.
    """
    block_rows = max(1, _BLOCK_VALUES // max(1, math.prod(column.shape[1:])))
    for start in range(0, len(column), block_rows):
        if change := _change(column[start : start + block_rows], dtype, by_range=by_range):
            return _message("/".join(path), column.dtype, dtype, change)
    return None


def _change(values: np.ndarray, dtype: np.dtype, *, by_range: bool) -> str | None:
    """Returns words such as `3000000000 becomes -1294967296` if `dtype` does more than round the values.

    It runs on every batch, so the usual case costs only a look at the least and the greatest value.
    """
    limits = _safe_range(values.dtype, dtype)
    if limits is None or not values.size:
        return None
    low, high = limits
    if not by_range and values.dtype.kind != "c" and low <= values.min() and values.max() <= high:
        return None
    if values.dtype.kind in "fc":
        magnitudes = np.abs(values)
        overflows = np.isfinite(magnitudes) & (magnitudes > np.finfo(np.float32).max)
        values = values[(magnitudes < _HUGE) | overflows]
        if by_range:  # Values that are all the same, apart from noise, have no range to lose.
            by_range = values.size > 0 and np.ptp(values.real) > _NOISE * np.abs(values).max()
    return rounding.worst_loss(values, dtype, by_range=by_range)


def _message(name: str, given: np.dtype, dtype: np.dtype, change: str) -> str:
    if dtype.kind in "iu":
        what = "integers beyond 32 bits, which wrap around"
        fix = "Number them from 0"
    else:
        what = f"{given.name} values that {dtype.name} cannot hold"
        fix = "Subtract an offset"
    return (
        f"{name!r} holds {what} on the device: {change}. {fix} in the data or in the task's `prepare`, or set "
        f"JAX_ENABLE_X64=1. If this does no harm, convert the field to {dtype.name} yourself."
    )


@functools.cache
def _safe_range(given: np.dtype, dtype: np.dtype) -> tuple[int, int] | None:
    """Returns the least and the greatest value that are safe to cast from `given` to `dtype`, or None if all are."""
    if np.can_cast(given, dtype):
        return None
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    limit = _WHOLE_FLOATS if dtype.itemsize >= 4 else 0
    return -limit, limit
