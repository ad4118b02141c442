"""The rows of entries, as a source. Small data is checked whole at the start, and large data as it is read."""

import functools
import math
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from elf import trees
from elf.data import checksums, wrappers
from elf.data.bad_examples import BadExampleError, Tolerant
from elf.data.cache import blocks, entries, store
from elf.data.cache.blocks import RangeFile
from elf.data.cache.entries import STRING_KINDS, ColumnInfo, Entry, Work
from elf.data.source import Columns, Content, FieldPath, FlatArray, Gaps, Source, as_array, map_fields
from elf.errors import MachineError
from elf.storage import datafiles, paths
from elf.storage.access import in_parallel
from elf.storage.datafiles import crc32c
from elf.task import Batch

_SMALL_BYTES = 2**28
_SMALL_REMOTE_BYTES = 2**26
_SMALL_ENTRIES = 256

Where = Callable[[int], str]


class StoredRows(Source):
    """The rows of an entry. Making one reads and checks nothing."""

    def __init__(
        self, entry: Entry, name: str, where: Where, max_cache_bytes: int | None = None, catalog: Path | None = None
    ) -> None:
        """`where` names a row of the source that the entry was made from. `catalog` is the file that lists it."""
        self.entry = entry
        self.class_names = {field: tuple(names) for field, names in entry.index["class_names"].items()}
        self.is_one_text = entry.index["is_one_text"]
        self.name = name
        self._where = where
        self._max_cache_bytes = max_cache_bytes
        self._catalog = catalog
        self._files: dict[str, blocks.Bytes] = {}

    def load(self) -> Exception | None:
        """Checks all files, and keeps them at hand. It returns any failure, as a ConfigError if it is the machine's."""
        try:
            self._files = {name: blocks.Loaded(*self._file_and_extent(name)) for name in self.entry.index["files"]}
        except FileNotFoundError:
            return ValueError("one of its files is missing")
        except (OSError, ValueError) as error:
            return error
        self.is_in_memory = True
        return None

    def __getstate__(self) -> dict[str, Any]:
        """A worker opens the files of large data for itself."""
        state = vars(self) | {"_files": self._files if self.is_in_memory else {}}
        state.pop("_columns", None)
        return state

    def discard(self) -> None:
        self.entry.discard()
        if self._catalog:
            store.forget(self._catalog)

    def __len__(self) -> int:
        return self.entry.index["length"]

    def example(self, index: int) -> Batch:
        if problem := self.entry.index["masked"].get(str(index)):
            raise BadExampleError(problem)
        row = trees.nest((column.path, column[index]) for column in self._columns)
        return map_fields(as_array, entries.unpacked(row["row"])) if self.entry.index["is_packed"] else row

    def take(self, indices: np.ndarray) -> Batch:
        if not self.is_even:
            return super().take(indices)
        return trees.nest((column.path, column.take(indices)) for column in self._columns)

    def contents(self, rows: range) -> list[Content] | None:
        kind = f"cache {store.digest('')[:8]}"  # Another version of the cache may store the same rows otherwise.
        if len(rows) < len(self) and self.is_in_memory:
            return [
                Content(f"part of {kind}", len(rows), 0, lambda: {c.name: c.checksums(rows) for c in self._columns})
            ]
        return [Content(kind, len(rows), 0, lambda: {column.name: column.seals() for column in self._columns})]

    def where(self, index: int) -> str:
        if not self.entry.index["has_origins"]:
            return f"example {index} of {self.name}"
        if "origins" in self.entry.index["files"]:
            index = int(self._file("origins").read(4 * index, 4 * index + 4).view("<u4")[0])
        return self._where(index)

    def column(self, field: str) -> np.ndarray | None:
        column = self._column_of(field)
        if not column or column.shape is None or self.entry.index["masked"]:
            return None
        return column.whole() if column.size <= _SMALL_BYTES else None

    def streams(self, field: str) -> list[FlatArray]:
        column = self._column_of(field)
        if not column:
            return super().streams(field)

        def where(position: int) -> str:
            if self.is_one_text:
                return f"token {position} of {self.name}"
            return self.where(int(column.ends().searchsorted(position, "right")))

        return [FlatArray(column.size // column.dtype.itemsize, column.values, column.ends, where)]

    @property
    def is_even(self) -> bool:
        """Whether each field is one array, so that a batch can be taken at once."""
        index = self.entry.index
        return not index["masked"] and all(info["shape"] is not None for info in index["columns"])

    @property
    def types(self) -> wrappers.DTypes:
        """The type of each field that holds numbers."""
        if self.entry.index["is_packed"]:
            return {tuple(path): np.dtype(kind) for path, kind, _ in self.entry.index["packed_numbers"]}
        infos = self.entry.index["columns"]
        return {tuple(info["path"]): np.dtype(info["kind"]) for info in infos if info["kind"] not in STRING_KINDS}

    @property
    def first_gaps(self) -> Gaps:
        """Each field's first row without numbers, where other rows have some."""
        return {tuple(path): row for path, _, row in self.entry.index["packed_numbers"] if row is not None}

    def arrays(self) -> dict[FieldPath, np.ndarray]:
        return {column.path: column.whole() for column in self._columns}

    @functools.cached_property
    def _columns(self) -> list["_Column"]:
        return [_Column(self, str(number), info) for number, info in enumerate(self.entry.index["columns"])]

    def _column_of(self, field: str) -> "_Column | None":
        """Returns the field's column, if it holds numbers."""
        for column in self._columns:
            if column.path == (field,) and column.kind not in STRING_KINDS:
                return column
        return None

    def _file(self, name: str) -> blocks.Bytes:
        if name not in self._files:
            file, extent = self._file_and_extent(name)
            self._files[name] = blocks.Lazy(RangeFile(file, self._max_cache_bytes), extent, self._fail)
        return self._files[name]

    def _fail(self, problem: str) -> NoReturn:
        self.discard()
        raise MachineError(
            f"the cached copy of {self.name} in {self.entry.folder} is damaged ({problem}). "
            "Run the same command to build it again."
        )

    def _file_and_extent(self, name: str) -> tuple[datafiles.DataFile, blocks.Extent]:
        extent = blocks.Extent(*self.entry.index["files"][name])
        return datafiles.at(self.entry.folder / name, extent.file_bytes, str(extent.seal)), extent


class _Column:
    def __init__(self, rows: StoredRows, file: str, info: ColumnInfo) -> None:
        self.path = tuple(info["path"])
        self.name = "/".join(self.path)
        self.kind = info["kind"]
        self.shape = info["shape"]
        self.dtype = np.dtype(np.uint8 if info["kind"] in STRING_KINDS else info["kind"])
        self.size: int = rows.entry.index["files"][file][0]
        self._rows = rows
        self._file = file
        self._layout = info["layout"]
        self._row_bytes = math.prod(self.shape or ()) * self.dtype.itemsize

    def __getitem__(self, index: int) -> Any:
        if self.shape is not None:
            start = index * self._row_bytes
            stop = start + self._row_bytes
            shape = self.shape
        else:
            # A row starts where the one before it ends. The layout has its shape only if it has several axes.
            layout = self._layout_rows(max(index - 1, 0), index + 1).tolist()
            start = layout[0][0] if index else 0
            stop, *shape = layout[-1]
            shape = shape or [-1]
        data = self._rows._file(self._file).read(start, stop)
        if self.kind == "text":
            return data.tobytes().decode(errors="surrogatepass")
        if self.kind == "binary":
            return data.tobytes()
        return data.view(self.dtype).reshape(shape)[()]

    def take(self, indices: np.ndarray) -> np.ndarray:
        assert self.shape is not None
        if not self._row_bytes:
            return np.zeros((len(indices), *self.shape), self.dtype)
        data = self._rows._file(self._file).rows(indices, self._row_bytes)
        return data.view(self.dtype).reshape(len(indices), *self.shape)

    def whole(self) -> np.ndarray:
        assert self.shape is not None
        return self.values(0, self.size // self.dtype.itemsize).reshape(len(self._rows), *self.shape)

    def values(self, start: int, stop: int) -> np.ndarray:
        """Returns a part of all the rows' values, taken end to end."""
        size = self.dtype.itemsize
        return self._rows._file(self._file).read(start * size, stop * size).view(self.dtype)

    def ends(self) -> np.ndarray:
        if self.shape is not None:
            return np.arange(1, len(self._rows) + 1) * math.prod(self.shape)
        return self._layout_rows(0, len(self._rows))[:, 0].astype(np.int64) // self.dtype.itemsize

    def seals(self) -> list[int]:
        """Returns the checksums that the index has of the values and of their layout."""
        files = self._rows.entry.index["files"]
        return [files[name][1] for name in (self._file, f"{self._file}.rows") if name in files]

    def checksums(self, rows: range) -> list[int]:
        """Returns checksums of these rows' values and of their lengths."""
        bounds = np.concatenate([[0], self.ends()])[rows.start : rows.stop + 1]
        return [crc32c(self.values, range(bounds[0], bounds[-1])), checksums.of_values(np.diff(bounds))]

    def _layout_rows(self, start: int, stop: int) -> np.ndarray:
        assert self._layout
        kind, width = self._layout
        row_bytes = np.dtype(kind).itemsize * width
        data = self._rows._file(f"{self._file}.rows").read(start * row_bytes, stop * row_bytes)
        return data.view(kind).reshape(-1, width)


def load_if_small(parts: Sequence[StoredRows]) -> dict[StoredRows, Exception]:
    """Checks and loads the entries of one data set if together they are small. It returns the failures of `load`."""
    if not parts or len(parts) > _SMALL_ENTRIES:
        return {}
    most_bytes = _SMALL_REMOTE_BYTES if paths.has_latency(parts[0].entry.folder) else _SMALL_BYTES
    if sum(part.entry.size for part in parts) > most_bytes:
        return {}
    errors = in_parallel(StoredRows.load, parts)
    return {part: error for part, error in zip(parts, errors, strict=True) if error}


def without_entry(work: Work, where: Where) -> Source:
    """Returns examples that are not cached, with the types that the cache would give them."""
    if not isinstance(work.examples, Source):
        with tempfile.TemporaryDirectory(prefix="elf-") as temporary:
            rows = StoredRows(entries.write(Path(temporary, "examples"), work), work.name, where)
            if error := rows.load():  # A mapped file stays readable after it is deleted.
                raise error
            return rows
    if isinstance(work.examples, Columns) and work.examples.is_even:
        return work.examples
    return _Uncached(work.examples, work.source)


def as_one(parts: Sequence[Source]) -> Source:
    """Returns the parts as one source, in which each field has one type. Small arrays are joined in memory."""
    filled = [part for part in parts if len(part)] or parts[:1]
    stored = [part for part in filled if isinstance(part, StoredRows)]
    whole = filled[0]
    if len(filled) > 1:
        dtypes = wrappers.widest_types([part.types for part in stored])
        whole = wrappers.Joined(filled, class_names=filled[0].class_names, dtypes=dtypes)
        has_many_tokens = whole.is_tokens and 2 * sum(part.units for part in filled) > _SMALL_BYTES
        whole.is_in_memory = all(part.is_in_memory for part in filled) and not has_many_tokens
    are_arrays = all(part.is_in_memory and part.is_even and len(part) for part in stored)
    if len(stored) < len(filled) or not are_arrays:
        return whole
    arrays = [part.arrays() for part in stored]
    shapes = [{path: array.shape[1:] for path, array in columns.items()} for columns in arrays]
    if not shapes[0] or any(other != shapes[0] for other in shapes):
        return whole
    columns = arrays[0]
    if len(arrays) > 1:
        columns = {path: np.concatenate([part[path] for part in arrays]) for path in columns}
    return _Arrays(trees.nest(columns.items()), whole, parts)


class _Arrays(Columns):
    """The columns of small entries, joined in memory. `stored` has the same rows, and `parts` are its entries."""

    def __init__(self, columns: Batch, stored: Source, parts: Sequence[Source]) -> None:
        super().__init__(columns, stored.class_names, stored.where)
        self.is_one_text = stored.is_one_text
        self._stored = stored
        self._parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return as_one, (self._parts,)  # A worker maps the same files, and needs no copy.

    def streams(self, field: str) -> list[FlatArray]:
        return self._stored.streams(field)


class _Uncached(Source):
    def __init__(self, examples: Source, source: Source) -> None:
        """The examples are made from the source's rows as they are read, or they are the source itself."""
        self._examples = examples
        self._source = source
        self.class_names = examples.class_names
        self.is_one_text = source.is_one_text

    def __len__(self) -> int:
        return len(self._examples)

    def example(self, index: int) -> Batch:
        example, origin = entries.traced(self._examples, self._source, index)
        if isinstance(self._source, Tolerant) and origin in self._source.rejected:
            raise BadExampleError(self._source.rejected[origin])
        return map_fields(as_array, example)

    def contents(self, rows: range) -> list[Content] | None:
        return self._examples.contents(rows)

    def where(self, index: int) -> str:
        return self._examples.where(index)
