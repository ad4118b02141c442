"""Writes an entry of the cache: a folder with the rows of one shard as columns, and an index that is written last.

Each field has one file. If its values are strings or differ in shape, a second file, `.rows`, holds their layout: the
position at which each ends, followed by its shape if it has several axes. Rows that fit no columns are packed whole,
with MessagePack.
"""

import contextlib
import dataclasses
import datetime
import shutil
import struct
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import msgpack
import numpy as np

from elf import console
from elf.data import generators
from elf.data.bad_examples import Tolerant
from elf.data.cache import blocks, store
from elf.data.cache.store import INDEX_FILE
from elf.data.parallel import parallel_ordered
from elf.data.source import NUMBER_KINDS, Columns, FieldPath, Gaps, Source, as_array, as_example, fields, map_fields
from elf.data.wrappers import numeric_types
from elf.errors import ConfigError, activities, listing
from elf.storage import files, paths
from elf.task import Batch

_BLOCK_EXAMPLES = 64  # A thread decodes this many examples at a time.
_UNKNOWN_ORIGIN = -1

Examples = Source | Iterator[Any]
"""A source, or an iterator of examples. An iterator can be read only once, so it always goes to disk."""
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


class Index(TypedDict):
    length: int
    columns: list[ColumnInfo]
    files: dict[str, blocks.Extent]
    """The file `origins` has the source's row that each row was made from. Without it, that is the same row."""
    has_origins: bool
    """Whether the rows can be traced to the source's at all."""
    is_packed: bool
    """Whether the one column holds whole rows."""
    packed_numbers: list[tuple[list[str], str, int | None]]
    """Each field of the packed rows that has numbers: its path, their type, and its first row that has none."""
    is_one_text: bool
    class_names: dict[str, list[str]]
    masked: dict[str, str]
    """Why some rows are only stand-ins, by their index."""
    unreadable: list[str]
    """Why each of the source's rows that was skipped could not be read."""
    notes: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Entry:
    folder: Path
    index: Index

    @property
    def size(self) -> int:
        return sum(data_bytes for data_bytes, _ in self.index["files"].values())

    def discard(self) -> None:
        """Makes the entry count as missing. Its files stay until it is built again, since a run may be reading them."""
        store.forget(self.folder / INDEX_FILE)


class Work(NamedTuple):
    """What an entry is to hold."""

    name: str
    examples: Examples
    source: Source
    """What the examples are made from. It may be the examples themselves."""
    notes: Callable[[], dict[str, Any]] = dict
    """It is called after the last example, and gives JSON values to store."""
    threads: int = 0
    max_bytes: int | None = None
    may_pack: bool = False
    """Whether rows that fit no columns are stored whole, since reading them from their file would be slow."""


class _Row(NamedTuple):
    example: Batch
    origin: int | None


def find(folder: Path) -> Entry | None:
    """Returns the entry if its index is there and intact. Its other files are not looked at."""
    index = store.recall(folder / INDEX_FILE)
    return Entry(folder, index) if index else None


@contextlib.contextmanager
def locked(folder: Path, name: str) -> Iterator[Entry | None]:
    """Keeps out other runs that would write this entry. It yields the entry if one of them has written it meanwhile."""
    with contextlib.ExitStack() as stack:
        with _storing():
            stack.enter_context(files.building_lock(folder))
        entry = None
        try:
            entry = Entry(folder, store.read(folder / INDEX_FILE))
        except (FileNotFoundError, NotADirectoryError):
            pass
        except ConfigError as error:
            raise UncacheableError(why_unreadable(folder, error)) from None
        except ValueError as error:
            say_damaged(name, folder, error)
        yield entry


def write(folder: Path, work: Work) -> Entry:
    """Writes an entry, so that no reader sees half of it. The caller must have `locked` it."""
    try:
        with _storing(), files.building(folder, INDEX_FILE) as unfinished:
            try:
                index = _write(unfinished, work, is_packed=False)
            except _MisfitError:
                if not work.may_pack:
                    raise
                for file in unfinished.iterdir():
                    file.unlink()
                index = _write(unfinished, work, is_packed=True)
            text = store.to_text(index)
            (unfinished / INDEX_FILE).write_text(text)
    except UncacheableError as error:
        if isinstance(work.examples, Source):
            raise
        # An iterator cannot be read again, so there is nothing to fall back on.
        problem = f"cannot store the result of `prepare` for {work.name} in {folder.parent}: {error}."
        raise ConfigError(problem) from None
    return Entry(folder, store.from_bytes(text.encode()))


def say_damaged(name: str, folder: Path, error: Exception) -> None:
    console.say(f"The cached copy of {name} in {folder} is damaged ({error}), so it is built again.")


def why_unreadable(folder: Path, error: ConfigError) -> str:
    """Returns the reason for doing without an entry that the machine cannot read. Such an entry is left as it is."""
    if paths.has_latency(folder):  # Doing without a bucket's cache would be far too slow.
        raise error
    return error.problem.partition(". ")[0]


@contextlib.contextmanager
def _storing() -> Iterator[None]:
    """Turns a failure of the cache's disk into an UncacheableError."""
    try:
        yield
    except OSError as error:
        if activities(error):  # It came from reading an example, so the cache is not at fault.
            raise
        raise UncacheableError(str(error)) from None


def traced(examples: Source, source: Source, index: int) -> _Row:
    """Returns an example, and the row of the source that was read to make it, if any was."""
    source.credit(_UNKNOWN_ORIGIN)  # A list was made long before its rows are read here.
    example = examples.example(index)
    origin = index if examples is source else source.last_read()
    return _Row(example, None if origin == _UNKNOWN_ORIGIN else origin)


class _MisfitError(UncacheableError):
    """A row does not fit the columns."""


def _write(folder: Path, work: Work, *, is_packed: bool) -> Index:
    total = len(work.examples) if isinstance(work.examples, Source) else 0
    room = shutil.disk_usage(folder).free // 2
    rejected = work.source.rejected if isinstance(work.source, Tolerant) else {}
    extents: dict[str, blocks.Extent] = {}
    masked = {}
    packer = _RowPacker()
    length = 0
    with contextlib.ExitStack() as stack:
        writer = _RowWriter(folder, stack)
        origins = stack.enter_context(contextlib.closing(_OriginWriter(folder / "origins")))
        rows: Iterable[_Row] = stack.enter_context(contextlib.closing(_rows(work)))
        if total:  # An iterator needs no bar, since the source that it reads shows one.
            rows = console.bar(rows, total=total, desc=f"Caching {work.name}")
        for example, origin in rows:
            try:
                writer.add({"row": packer.pack(example)} if is_packed else example)
            except UncacheableError as error:
                where = f"example {length}" if origin is None else work.source.where(origin)
                raise _MisfitError(f"{where} {error}") from None
            origins.add(origin)
            if origin in rejected:
                masked[str(length)] = rejected[origin]
            length += 1
            if total and length % _BLOCK_EXAMPLES == 0:
                _check_room(writer.size * total // length, room, work.max_bytes)
        columns = writer.finish(extents)
        origins.finish(extents)
    names = work.examples.class_names if isinstance(work.examples, Source) else {}
    return Index(
        length=length,
        columns=columns,
        files=extents,
        has_origins=origins.are_known,
        is_packed=is_packed,
        packed_numbers=packer.numeric_fields(),
        is_one_text=work.source.is_one_text,
        class_names={field: list(classes) for field, classes in names.items()},
        masked=masked,
        unreadable=[rejected[index] for index in sorted(rejected)],
        notes=work.notes(),
    )


class _RowPacker:
    """Packs whole rows, and notes what columns would have shown: each field's type of number, and where it has none."""

    def __init__(self) -> None:
        self._types: dict[FieldPath, np.dtype] = {}
        self._first_gaps: Gaps = {}
        self._count = 0

    def pack(self, example: Batch) -> bytes:
        example = map_fields(as_array, example)
        types = numeric_types(example)
        if self._count > 0:
            for path in types.keys() ^ self._types.keys():
                # A field that has numbers for the first time had its first gap in row 0.
                self._first_gaps.setdefault(path, self._count if path in self._types else 0)
        self._types = {**types, **self._types}
        self._count += 1
        return _packed(example)

    def numeric_fields(self) -> list[tuple[list[str], str, int | None]]:
        """Returns the index's `packed_numbers`."""
        return [(list(path), dtype.str, self._first_gaps.get(path)) for path, dtype in self._types.items()]


def _check_room(expected_bytes: int, room: int, max_bytes: int | None) -> None:
    size = f"its {expected_bytes / 2**30:.1f} GiB"
    if expected_bytes > room:
        raise UncacheableError(f"{size} would take more than half of the free disk")
    if max_bytes and expected_bytes > max_bytes:
        raise UncacheableError(f"{size} would be more than data.max_cache_gb")


def _rows(work: Work) -> Generator[_Row, None, None]:
    examples, source = work.examples, work.source
    if not isinstance(examples, Source):
        for example in examples:
            yield _Row(example if type(example) is dict else as_example(example), source.last_read())
        return

    if examples is source and source.is_sequential and not isinstance(source, Tolerant):
        yield from (_Row(example, index) for index, example in source.scan(None, None, source.reject))
        return

    def worker(starts: range) -> Iterator[list[_Row]]:
        for start in starts:
            stop = min(start + _BLOCK_EXAMPLES, len(examples))
            yield [traced(examples, source, index) for index in range(start, stop)]

    gains_nothing = isinstance(examples, Columns) or examples.is_sequential
    threads = 0 if gains_nothing or not len(examples) else work.threads
    if threads and generators.watched(lambda: examples.example(0))[1]:  # Threads would race on a global generator.
        threads = 0
    starts = range(0, len(examples), _BLOCK_EXAMPLES)
    with contextlib.closing(parallel_ordered(worker, starts, threads)) as batches:
        for batch in batches:
            yield from batch


class _OriginWriter:
    """Writes the number of the source's row that each row was made from.

    Most entries have one row for each of the source's, so the file is begun only when a row departs from that.
    """

    def __init__(self, path: Path) -> None:
        self.are_known = True
        self._path = path
        self._file: blocks.Writer | None = None
        self._count = 0

    def add(self, origin: int | None) -> None:
        if origin is None or origin >= 2**32:
            self.are_known = False
        elif self.are_known and (self._file or origin != self._count):
            if not self._file:
                self._file = blocks.Writer(self._path)
                self._file.write(np.arange(self._count, dtype="<u4").tobytes())
            self._file.write(origin.to_bytes(4, "little"))
        self._count += 1

    def finish(self, extents: dict[str, blocks.Extent]) -> None:
        if self._file and self.are_known:
            extents[self._path.name] = self._file.finish()
        else:
            self._path.unlink(missing_ok=True)

    def close(self) -> None:
        if self._file:
            self._file.close()


class _RowWriter:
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


def _packed(example: Mapping[str, Any]) -> bytes:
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
