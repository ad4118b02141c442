"""The columns of tables and arrays from other libraries. They are known by their methods, so none is imported."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from elf import trees
from elf.errors import ConfigError


class LazyArray:
    """An array that stays in its file or store, as those of HDF5 and zarr do. Only the rows asked for are read."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __reduce__(self) -> tuple[Any, ...]:
        if type(self._array).__module__.startswith("h5py."):  # It cannot be pickled, so a worker opens the file again.
            return _open_hdf5, (self._array.file.filename, self._array.name)
        return type(self), (self._array,)

    def __len__(self) -> int:
        return int(self._array.shape[0])

    def __getitem__(self, index: int | slice) -> Any:
        return np.asarray(self._array[index])[()]

    def take(self, indices: np.ndarray) -> np.ndarray | None:
        """Returns these rows from one request, or None if they have to be read one at a time."""
        if not hasattr(self._array, "chunks") or self._array.dtype.kind not in "biufc":
            return None
        distinct, repeats = np.unique(indices, return_inverse=True)  # HDF5 takes only increasing indices.
        return np.asarray(self._array[distinct])[repeats]


def of_table(data: Any) -> Mapping[str, Any] | None:
    """Returns the columns of a table by their names, or None if this is no table."""
    if isinstance(data, Mapping):
        return data
    if hasattr(data, "iloc") and hasattr(data, "columns"):  # This is pandas, whose cells may hold any object.
        return _by_name([(name, column.to_numpy()) for name, column in data.items()])
    if hasattr(data, "__arrow_c_stream__") and hasattr(data, "schema"):  # This is Arrow or Polars.
        import pyarrow  # It is slow to import.

        table = pyarrow.table(data)
        return _by_name(list(zip(table.column_names, map(_from_arrow, table.columns), strict=True)))
    if hasattr(data, "group_keys") and hasattr(data, "array_keys"):  # This is a zarr group.
        groups = {name: of_table(group) for name, group in sorted(data.groups())}
        return dict(sorted(data.arrays())) | groups
    if isinstance(data, np.ndarray) and data.dtype.names:
        return {name: data[name] for name in data.dtype.names}
    return None


def as_column(values: Any) -> Any:
    """Returns an array, a lazy array, or a list if the rows do not make one array."""
    if isinstance(values, np.memmap):
        return values
    if _is_lazy(values):
        return LazyArray(values)
    if isinstance(values, list | tuple) and values and trees.is_named_tuple(values[0]):
        return list(values)
    try:
        return np.asarray(values)
    except ValueError:  # The rows have unequal lengths. The task's `transform` may still give them one shape.
        return list(values)


def _is_lazy(values: Any) -> bool:
    is_array = bool(getattr(values, "shape", ())) and hasattr(values, "__getitem__")
    # Tensors have the first of these methods, and the columns of data frames have the second.
    return is_array and not (hasattr(values, "__dlpack__") or hasattr(values, "to_numpy"))


def _by_name(columns: list[tuple[Any, Any]]) -> dict[str, Any]:
    named = {}
    for name, column in columns:
        if str(name) in named:
            raise ConfigError(f"the table has two columns named {name!r}. Rename or drop one of them.")
        named[str(name)] = column
    return named


def _from_arrow(column: Any) -> Any:
    """Returns an Arrow column as one array of numbers if it makes one, and otherwise as an array of Python values."""
    import pyarrow
    from pyarrow import types

    from elf.data.formats.arrow import column_to_python  # That module imports this one.

    kind = column.type
    if len(column) and not column.null_count:
        if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
            return column.to_numpy(zero_copy_only=False)
        if types.is_struct(kind):
            return {field.name: _from_arrow(part) for field, part in zip(kind, column.flatten(), strict=True)}
        if isinstance(kind, pyarrow.FixedShapeTensorType):
            return pyarrow.chunked_array(column).combine_chunks().to_numpy_ndarray()
        if hasattr(kind, "value_field") and (rows := _from_equal_lists(column)) is not None:
            return rows
    return np.fromiter(column_to_python(column), object, len(column))


def _from_equal_lists(column: Any) -> np.ndarray | None:
    from pyarrow import compute

    if len(compute.list_value_length(column).unique()) > 1:
        return None
    items = _from_arrow(compute.list_flatten(column))
    if not isinstance(items, np.ndarray) or items.dtype == object:
        return None
    return items.reshape(len(column), -1, *items.shape[1:])


def _open_hdf5(file: str, name: str) -> LazyArray:
    import h5py

    return LazyArray(h5py.File(file, "r", locking=False)[name])  # The run may have the file open for writing.
