"""The shape and type of each field on the device, which every batch must match."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from elf import trees
from elf.data.source import FieldPath, fields
from elf.errors import ConfigError
from elf.task import Batch

_NON_NUMERIC_KINDS = "OSUMmT"  # These are NumPy's kinds for objects, strings, dates and durations.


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
