"""The shape and type of each field on the device, and the values that change on their way there."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from elf import rounding, trees
from elf.data.source import FieldPath, fields
from elf.errors import ConfigError
from elf.task import Batch

_NON_NUMERIC_KINDS = "OSUMmT"  # These are NumPy's kinds for objects, strings, dates and durations.
_WHOLE_FLOATS = 2**24  # float32 holds every whole number up to here.
_HUGE = 2.0**63  # A larger float is not a time or an id. It is a mask such as -1e30, or a measure with few digits.
_NOISE = 1e-12  # Values that differ by less than this fraction are one value, computed in different ways.
_BLOCK_VALUES = 2**22  # A column is checked this many values at a time, to bound the memory that it takes.


def numeric(batch: Mapping[str, Any]) -> Batch:
    """Returns the batch without the fields that a device cannot hold, such as text."""
    return trees.nest(
        (path, value) for path, value in fields(batch).items() if value.dtype.kind not in _NON_NUMERIC_KINDS
    )


@dataclasses.dataclass(frozen=True)
class ElementSpec:
    """Each field's shape and type in the first batch. The step is compiled for those."""

    columns: dict[FieldPath, tuple[tuple[int, ...], np.dtype]]

    @classmethod
    def of(cls, batch: Batch) -> "ElementSpec":
        columns = fields(numeric(batch))
        if not columns:
            raise ConfigError(f"the examples hold no numbers, only {list(batch)}. Turn them into arrays in the task.")
        return cls({path: (column.shape[1:], _device_dtype(column.dtype)) for path, column in columns.items()})

    def with_column(self, name: str, dtype: Any) -> "ElementSpec":
        """Returns the spec with one more field, which has one number for each row."""
        return dataclasses.replace(self, columns=self.columns | {(name,): ((), np.dtype(dtype))})

    def to_json(self) -> list[Any]:
        return [[path, shape, dtype.name] for path, (shape, dtype) in self.columns.items()]

    @classmethod
    def from_json(cls, stored: list[Any]) -> "ElementSpec":
        return cls({tuple(path): (tuple(shape), jax.numpy.dtype(dtype)) for path, shape, dtype in stored})

    @property
    def row_bytes(self) -> int:
        return sum(int(np.prod(shape)) * dtype.itemsize for shape, dtype in self.columns.values())

    def shapes(self, leading: tuple[int, ...], sharding: Any) -> Batch:
        """Returns an abstract batch, with the `leading` axes in front of each field's shape."""
        return trees.nest(
            (path, jax.ShapeDtypeStruct((*leading, *shape), dtype, sharding=sharding))
            for path, (shape, dtype) in self.columns.items()
        )

    def typed(self, columns: Mapping[FieldPath, np.ndarray]) -> Batch:
        """Returns the batch with these columns, cast to their types on the device."""
        with np.errstate(over="ignore"):
            return trees.nest(
                (path, column.astype(self.columns[path][1], copy=False)) for path, column in columns.items()
            )

    def columns_of(self, batch: Batch) -> dict[FieldPath, np.ndarray]:
        """Returns the batch's column for each field of the spec, after checking its shape and type."""
        columns = fields(batch)
        for path, (shape, dtype) in self.columns.items():
            column = columns.get(path)
            if column is None or column.shape[1:] != shape or not _fits(column.dtype, dtype):
                actual = "missing" if column is None else f"{column.dtype} {column.shape[1:]}"
                raise ConfigError(
                    f"{'/'.join(path)!r} was {dtype} {shape} in the first batch, and is {actual} in a later one. "
                    "Keep it the same."
                )
        return {path: columns[path] for path in self.columns}


def _device_dtype(dtype: np.dtype) -> np.dtype:
    """Returns the type that JAX gives such values. It is not cached, as a program may enable 64 bits between runs."""
    if dtype.byteorder == ">":
        dtype = dtype.newbyteorder("=")
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def _fits(given: np.dtype, wanted: np.dtype) -> bool:
    """Returns whether a later batch may have the type `given` in a field whose type on the device is `wanted`."""
    if given == wanted:
        return True
    if given.kind in _NON_NUMERIC_KINDS:
        return False
    is_int_to_float = given.kind in "iu" and wanted.kind == "f"
    return is_int_to_float or bool(np.can_cast(_device_dtype(given), wanted))


def narrowing_problem(path: FieldPath, column: np.ndarray, dtype: np.dtype, *, by_range: bool = False) -> str | None:
    """Returns a message if `dtype` does more than round a field's values. By default JAX has only 32 bits.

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
