"""Writes rows as columns, with one file for each field.

If a field's values are strings or differ in shape, a second file, `.rows`, holds their layout: the position at which
each ends, followed by its shape if it has several axes. Rows that fit no columns are packed whole, with MessagePack.
"""

import contextlib
import datetime
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

import msgpack
import numpy as np

from elf.data.cache import blocks
from elf.data.source import NUMBER_KINDS, FieldPath, as_array, fields
from elf.errors import listing
from elf.task import Batch

STRING_KINDS = ("text", "binary")
_NUMPY_VALUES = (np.ndarray, np.generic)
_ARRAY, _DATETIME, _DATE = 1, 2, 3  # These are the codes of MessagePack's extension types.
_NARROWED_AT_ONCE_BYTES = 2**22


class UncacheableError(Exception):
    """The examples cannot be stored. The message says why, as part of a longer sentence."""


class ColumnInfo(TypedDict):
    path: list[str]
    kind: str
    """It is "text", "binary" or a NumPy type string."""
    shape: list[int] | None
    """The shape of every row, or None if the column has a layout."""
    layout: tuple[str, int] | None
    """The type of the layout's numbers, and how many each row has."""


class RowWriter:
    """Writes rows into a folder. `stack` closes the files."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self._folder = folder
        self._stack = stack
        self._columns: dict[FieldPath, _ColumnWriter] | None = None
        self._flat: dict[str, _ColumnWriter] = {}
        """The columns by their plain names, if no field is nested."""

    @property
    def size(self) -> int:
        return sum(column.size for column in (self._columns or {}).values())

    def add(self, example: Mapping[str, Any]) -> None:
        if self._flat and example.keys() == self._flat.keys():  # A corpus has billions of rows, so this is kept short.
            for name, column in self._flat.items():
                column.add(example[name])
            return
        row = fields(example)
        if self._columns is None:
            self._columns = {
                path: _ColumnWriter(self._folder / str(number), path, self._stack) for number, path in enumerate(row)
            }
            if all(len(path) == 1 for path in row):
                self._flat = {name: column for (name,), column in self._columns.items()}
        if row.keys() != self._columns.keys():
            differing = ["/".join(path) for path in row.keys() ^ self._columns.keys()]
            raise UncacheableError(f"has other keys than the first: {listing(differing)}")
        for path, column in self._columns.items():
            column.add(row[path])

    def finish(self, extents: dict[str, blocks.Extent]) -> list[ColumnInfo]:
        """Flushes the files to the disk, adds them to `extents`, and returns what the index says of each column."""
        return [column.finish(extents) for column in (self._columns or {}).values()]


class _ColumnWriter:
    def __init__(self, file: Path, path: FieldPath, stack: contextlib.ExitStack) -> None:
        self._file = file
        self._path = path
        self._data = stack.enter_context(contextlib.closing(blocks.Writer(file)))
        self._wide_layout = stack.enter_context(file.with_suffix(".wide").open("w+b"))
        """The layout as 64-bit numbers. Only `finish` knows whether it is needed, and whether 32 bits will do."""
        self._kind: Any = None
        self._first_shape: tuple[int, ...] = ()
        self._is_even = True

    @property
    def size(self) -> int:
        return self._data.size

    def add(self, value: Any) -> None:
        data, kind, shape = self._encode(value)
        if self._kind is None:
            self._kind = kind
            self._first_shape = shape
            self._is_even = not isinstance(kind, str)
        is_same_kind = kind is self._kind or (type(kind) is type(self._kind) and kind == self._kind)
        if not is_same_kind or len(shape) != len(self._first_shape):
            raise UncacheableError(f"has another type or number of axes for {'/'.join(self._path)!r} than the first")
        if shape != self._first_shape:
            self._is_even = False
        self._data.write(data)
        if len(shape) == 1:
            self._wide_layout.write(self._data.size.to_bytes(8, "little"))
        elif shape:
            self._wide_layout.write(struct.pack(f"<{len(shape) + 1}q", self._data.size, *shape))

    def finish(self, extents: dict[str, blocks.Extent]) -> ColumnInfo:
        kind = self._kind if isinstance(self._kind, str) else self._kind.str
        extents[self._file.name] = self._data.finish()
        info = ColumnInfo(path=list(self._path), kind=kind, shape=list(self._first_shape), layout=None)
        if not self._is_even:
            axes = len(self._first_shape)
            dtype = "<u4" if axes == 1 and self.size < 2**32 else "<i8"
            extents[f"{self._file.name}.rows"] = self._write_layout(dtype)
            info["shape"] = None
            numbers_in_a_row = 1 if axes == 1 else 1 + axes
            info["layout"] = (dtype, numbers_in_a_row)
        self._file.with_suffix(".wide").unlink()
        return info

    def _write_layout(self, dtype: str) -> blocks.Extent:
        self._wide_layout.seek(0)
        with contextlib.closing(blocks.Writer(self._file.with_suffix(".rows"))) as layout:
            while wide := self._wide_layout.read(_NARROWED_AT_ONCE_BYTES):
                layout.write(np.frombuffer(wide, "<i8").astype(dtype).tobytes())
            return layout.finish()

    def _encode(self, value: Any) -> tuple[bytes, str | np.dtype, tuple[int, ...]]:
        """Returns a value's bytes, its kind of string or its type, and its shape."""
        if isinstance(value, str):
            data = value.encode(errors="surrogatepass")
            return data, "text", (len(data),)
        if isinstance(value, bytes):
            return value, "binary", (len(value),)
        array = value if type(value) is np.ndarray else as_array(value)
        if isinstance(array, _NUMPY_VALUES) and array.dtype.kind in NUMBER_KINDS:
            return array.tobytes(), array.dtype, array.shape
        name = "/".join(self._path)
        raise UncacheableError(f"has a {type(value).__name__} as {name!r}, which is neither numbers nor text")


def packed(example: Mapping[str, Any]) -> bytes:
    try:
        return msgpack.packb(example, default=_to_extension, unicode_errors="surrogatepass")
    except (TypeError, OverflowError, ValueError) as error:
        raise UncacheableError(f"has a value that cannot be stored ({error})") from None


def unpacked(data: bytes) -> Batch:
    return msgpack.unpackb(data, ext_hook=_from_extension, strict_map_key=False, unicode_errors="surrogatepass")


def _to_extension(value: Any) -> msgpack.ExtType:
    if isinstance(value, datetime.date):
        code = _DATETIME if isinstance(value, datetime.datetime) else _DATE
        return msgpack.ExtType(code, value.isoformat().encode())
    if not isinstance(value, _NUMPY_VALUES) or value.dtype.kind not in NUMBER_KINDS:
        raise TypeError(f"a {type(value).__name__}")
    return msgpack.ExtType(_ARRAY, msgpack.packb([value.dtype.str, value.shape, value.tobytes()]))


def _from_extension(code: int, data: bytes) -> Any:
    if code == _ARRAY:
        kind, shape, content = msgpack.unpackb(data)
        return np.frombuffer(content, kind).reshape(shape)[()]
    if code == _DATETIME:
        return datetime.datetime.fromisoformat(data.decode())
    return datetime.date.fromisoformat(data.decode())
