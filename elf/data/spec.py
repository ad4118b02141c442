"""The shape and type of each field on the device, which every batch must match.

JAX has only 32 bits unless it is told otherwise, so values may change when they reach the device. This module warns if
they change by more than rounding.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from elf import rounding, trees
from elf.data.source import FieldPath, fields
from elf.errors import ConfigError, warn
from elf.task import Batch

_NON_NUMERIC_KINDS = "OSUMmT"  # These are NumPy's kinds for objects, strings, dates and durations.
_WHOLE_FLOATS = 2**24  # float32 holds every whole number up to here.
_HUGE = 2.0**63  # A larger float is not a time or an id. It is a mask such as -1e30, or a measure with few digits.
_NOISE = 1e-12  # Values that differ by less than this fraction are one value, computed in different ways.


def numeric(batch: Mapping[str, Any]) -> Batch:
    """Returns the batch without the fields that a device cannot hold, such as text."""
    kept = {}
    for key, value in batch.items():
        if isinstance(value, Mapping):
            if nested := numeric(value):
                kept[key] = nested
        elif value.dtype.kind not in _NON_NUMERIC_KINDS:
            kept[key] = value
    return kept


@dataclasses.dataclass(frozen=True)
class ElementSpec:
    """Each field's shape and type in the first batch. The step is compiled for those."""

    columns: dict[FieldPath, tuple[tuple[int, ...], np.dtype]]
    _reported: set[FieldPath] = dataclasses.field(default_factory=set, compare=False, repr=False)

    @classmethod
    def of(cls, batch: Batch) -> "ElementSpec":
        columns = fields(numeric(batch))
        if not columns:
            raise ConfigError(f"the examples hold no numbers, only {list(batch)}. Turn them into arrays in the task.")
        spec = cls({path: (column.shape[1:], _device_dtype(column.dtype)) for path, column in columns.items()})
        for path, column in columns.items():
            spec._check_values(path, column, is_first=True)
        return spec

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

    def typed(self, batch: Batch) -> Batch:
        """Returns the batch's numeric fields, checked and cast to their types on the device."""
        columns = self.columns_of(batch)
        return trees.nest((path, columns[path].astype(dtype, copy=False)) for path, (_, dtype) in self.columns.items())

    def columns_of(self, batch: Batch) -> dict[FieldPath, np.ndarray]:
        """Returns the batch's column for each field of the spec, after checking its shape, type and values."""
        columns = fields(batch)
        for path, (shape, dtype) in self.columns.items():
            column = columns.get(path)
            if column is None or column.shape[1:] != shape or not _fits(column.dtype, dtype):
                actual = "missing" if column is None else f"{column.dtype} {column.shape[1:]}"
                raise ConfigError(
                    f"{'/'.join(path)!r} was {dtype} {shape} in the first batch, and is {actual} in a later one. "
                    "Keep it the same."
                )
            if column.dtype != dtype:
                self._check_values(path, column, is_first=False)
        return {path: columns[path] for path in self.columns}

    def _check_values(self, path: FieldPath, column: np.ndarray, *, is_first: bool) -> None:
        """Warns, once for each field, if the device's type cannot hold its values."""
        if path in self._reported:
            return
        _, dtype = self.columns[path]
        if change := _narrowing_loss(column, dtype, by_range=is_first):
            self._reported.add(path)
            _warn_of_narrowing("/".join(path), column.dtype, dtype, change)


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


def _narrowing_loss(values: np.ndarray, dtype: np.dtype, *, by_range: bool) -> str | None:
    """Returns words such as `3000000000 becomes -1294967296` if `dtype` does more than round the values.

    It runs on every batch, so the usual case costs only a look at the least and the greatest value. `by_range` also
    looks for values that lie so close together that rounding blurs them.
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


def _warn_of_narrowing(name: str, given: np.dtype, dtype: np.dtype, change: str) -> None:
    if dtype.kind in "iu":
        what = "integers beyond 32 bits, which wrap around"
        fix = "Number them from 0"
    else:
        what = f"{given.name} values that {dtype.name} cannot hold"
        fix = "Subtract an offset"
    warn(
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
