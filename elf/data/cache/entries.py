"""Writes an entry of the cache: a folder with the rows of one shard as columns, and an index that is written last.

Each field has one file. If its values are strings or differ in shape, a second file, `.rows`, holds their layout: the
position at which each ends, followed by its shape if it has several axes. Rows that fit no columns are packed whole,
with MessagePack.
"""

import contextlib
import datetime
import shutil
import struct
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import msgpack
import numpy as np

from elf import console
from elf.data import parallel
from elf.data.bad_examples import Tolerant
from elf.data.cache import blocks, store
from elf.data.cache.store import INDEX_FILE
from elf.data.examples import FieldPath, as_array, as_example, fields, is_numbers, map_fields
from elf.data.source import Columns, Gaps, Source
from elf.errors import ConfigError, activities, listing
from elf.storage import files, paths
from elf.task import Batch

Result = dict[str, Any]
"""The JSON value that a stage, such as `prepare`, gives for one shard.

If it has written an entry, this is the entry's `Index`. If that was not possible, `not_cached` has the reason.
"""

STRING_KINDS = ("text", "binary")
_BLOCK_EXAMPLES = 64  # A thread decodes this many examples at a time.
_UNKNOWN_ORIGIN = -1
_ARRAY, _DATETIME, _DATE = 1, 2, 3  # These are the codes of MessagePack's extension types.


class UncacheableError(Exception):
    """The examples cannot be stored. The message says why, as part of a longer sentence."""


class _MisfitError(UncacheableError):
    """A row does not fit the columns."""


class ColumnInfo(TypedDict):
    path: list[str]
    kind: str
    """It is "text", "binary" or a NumPy type string."""
    shape: list[int] | None
    """The shape of every row, or None if the column has a layout."""
    axes: int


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


class Work(NamedTuple):
    """What an entry is to hold."""

    name: str
    examples: Source | Iterator[Any]
    """An iterator can be read only once, so it always goes to disk."""
    source: Source
    """What the examples are made from. It may be the examples themselves."""
    threads: int
    max_bytes: int | None
    may_pack: bool = False
    """Whether rows that fit no columns are stored whole, since reading them from their file would be slow."""


def build(folder: Path, name: str, make: Callable[[], Result]) -> Result:
    """Calls `make` with the entry locked, unless another run has just written it. It then returns that index."""
    try:
        with contextlib.ExitStack() as stack:
            with _storing():
                stack.enter_context(files.building_lock(folder))
            return _existing_index(folder, name) or make()
    except UncacheableError as error:
        return {"not_cached": str(error)}


def write(folder: Path, work: Work, notes: Callable[[], Result] = dict) -> Result:
    """Writes an entry, so that no reader sees half of it. It returns the index, with what `notes` gives at the end."""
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
            result = {**index, **notes()}
            (unfinished / INDEX_FILE).write_text(store.to_text(result))
    except UncacheableError as error:
        if isinstance(work.examples, Source):
            raise
        # An iterator cannot be read again, so there is nothing to fall back on.
        problem = f"cannot store the result of `prepare` for {work.name} in {folder.parent}: {error}."
        raise ConfigError(problem) from None
    return result


def say_damaged(name: str, folder: Path, error: Exception) -> None:
    console.say(f"The cached copy of {name} in {folder} is damaged ({error}), so it is built again.")


def why_unreadable(folder: Path, error: ConfigError) -> str:
    """Returns the reason for doing without an entry that the machine cannot read. Such an entry is left as it is."""
    if paths.has_latency(folder):  # Doing without a bucket's cache would be far too slow.
        raise error
    return error.problem.partition(". ")[0]


def traced(examples: Source, source: Source, index: int) -> tuple[Batch, int | None]:
    """Returns an example and its origin: the row of the source that was read to make it, if any was."""
    source.credit(_UNKNOWN_ORIGIN)  # A list was made long before its rows are read here.
    example = examples.example(index)
    origin = index if examples is source else source.last_read()
    return example, None if origin == _UNKNOWN_ORIGIN else origin


def _existing_index(folder: Path, name: str) -> Result | None:
    try:
        return store.read(folder / INDEX_FILE)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ConfigError as error:
        raise UncacheableError(why_unreadable(folder, error)) from None
    except ValueError as error:
        say_damaged(name, folder, error)
        return None


@contextlib.contextmanager
def _storing() -> Iterator[None]:
    """Turns a failure of the cache's disk into an UncacheableError."""
    try:
        yield
    except OSError as error:
        if activities(error):  # It came from reading an example, so the cache is not at fault.
            raise
        raise UncacheableError(str(error)) from None


def _write(folder: Path, work: Work, *, is_packed: bool) -> Index:
    total = len(work.examples) if isinstance(work.examples, Source) else 0
    room = shutil.disk_usage(folder).free // 2
    rejected = work.source.rejected if isinstance(work.source, Tolerant) else {}
    masked = {}
    packer = _RowPacker()
    length = 0
    has_origins = keeps_indices = True
    with contextlib.closing(_RowWriter(folder)) as writer, contextlib.closing(_rows(work)) as rows:
        origins = writer.open("origins")
        # An iterator needs no bar, since the source that it reads shows one.
        for example, origin in console.bar(rows, total=total, desc=f"Caching {work.name}") if total else rows:
            try:
                writer.add({"row": packer.pack(example, length)} if is_packed else example)
            except UncacheableError as error:
                where = f"example {length}" if origin is None else work.source.where(origin)
                raise _MisfitError(f"{where} {error}") from None
            if origin is None or origin >= 2**32:
                has_origins = False
            else:
                origins.write(origin.to_bytes(4, "little"))
                keeps_indices = keeps_indices and origin == length
            if origin in rejected:
                masked[str(length)] = rejected[origin]
            length += 1
            if total and length % _BLOCK_EXAMPLES == 0:
                _check_room(writer.size * total // length, room, work.max_bytes)
        if keeps_indices or not has_origins:
            writer.drop("origins")
        columns, extents = writer.finish()
    names = work.examples.class_names if isinstance(work.examples, Source) else {}
    return Index(
        length=length,
        columns=columns,
        files=extents,
        has_origins=has_origins,
        is_packed=is_packed,
        packed_numbers=[(list(path), dtype.str, packer.first_gaps.get(path)) for path, dtype in packer.types.items()],
        is_one_text=work.source.is_one_text,
        class_names={field: list(classes) for field, classes in names.items()},
        masked=masked,
        unreadable=[rejected[index] for index in sorted(rejected)],
    )


def _check_room(expected_bytes: int, room: int, max_bytes: int | None) -> None:
    size = f"its {expected_bytes / 2**30:.1f} GiB"
    if expected_bytes > room:
        raise UncacheableError(f"{size} would take more than half of the free disk")
    if max_bytes and expected_bytes > max_bytes:
        raise UncacheableError(f"{size} would be more than data.max_cache_gb")


def _rows(work: Work) -> Generator[tuple[Batch, int | None], None, None]:
    examples, source = work.examples, work.source
    if not isinstance(examples, Source):
        for example in examples:
            yield example if type(example) is dict else as_example(example), source.last_read()
        return

    if examples is source and source.is_sequential and not isinstance(source, Tolerant):
        yield from ((example, index) for index, example in source.scan(None, None, source.reject))
        return

    def worker(starts: range) -> Iterator[list[tuple[Batch, int | None]]]:
        for start in starts:
            stop = min(start + _BLOCK_EXAMPLES, len(examples))
            yield [traced(examples, source, index) for index in range(start, stop)]

    gains_nothing = isinstance(examples, Columns) or examples.is_sequential
    threads = 0 if gains_nothing or not len(examples) else work.threads
    if (
        threads and parallel.watch_generators(lambda: examples.example(0))[1]
    ):  # Threads would race on a global generator.
        threads = 0
    starts = range(0, len(examples), _BLOCK_EXAMPLES)
    with contextlib.closing(parallel.parallel_ordered(worker, starts, threads)) as batches:
        for batch in batches:
            yield from batch


class _RowWriter:
    """Writes the files of an entry."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, blocks.Writer] = {}
        self._stack = contextlib.ExitStack()
        self._columns: dict[FieldPath, _ColumnWriter] | None = None
        self._flat: dict[str, _ColumnWriter] = {}
        """The columns by their plain names, if no field is nested."""

    @property
    def size(self) -> int:
        return sum(column.data.size for column in (self._columns or {}).values())

    def open(self, name: str) -> blocks.Writer:
        self._files[name] = self._stack.enter_context(contextlib.closing(blocks.Writer(self._folder / name)))
        return self._files[name]

    def drop(self, name: str) -> None:
        """Removes a file that has turned out to be needless."""
        self._files.pop(name).close()
        (self._folder / name).unlink()

    def add(self, example: Mapping[str, Any]) -> None:
        if self._flat and example.keys() == self._flat.keys():  # A corpus has billions of rows, so this is kept short.
            for name, column in self._flat.items():
                column.add(example[name])
            return
        row = fields(example)
        if self._columns is None:
            self._columns = {
                path: _ColumnWriter(path, self.open(f"{number}"), self.open(f"{number}.rows"))
                for number, path in enumerate(row)
            }
            if all(len(path) == 1 for path in row):
                self._flat = {name: column for (name,), column in self._columns.items()}
        if row.keys() != self._columns.keys():
            differing = ["/".join(path) for path in row.keys() ^ self._columns.keys()]
            raise UncacheableError(f"has other keys than the first: {listing(differing)}")
        for path, column in self._columns.items():
            column.add(row[path])

    def finish(self) -> tuple[list[ColumnInfo], dict[str, blocks.Extent]]:
        """Flushes the files to the disk, and returns the index's `columns` and `files`."""
        columns = [column.info() for column in (self._columns or {}).values()]
        for number, info in enumerate(columns):
            if info["shape"] is not None:
                self.drop(f"{number}.rows")
        return columns, {name: file.finish() for name, file in self._files.items()}

    def close(self) -> None:
        self._stack.close()


class _ColumnWriter:
    def __init__(self, path: FieldPath, data: blocks.Writer, layout: blocks.Writer) -> None:
        self.data = data
        self._layout = layout
        self._path = path
        self._kind: Any = None
        self._first_shape: tuple[int, ...] = ()
        self._is_dense = True

    def add(self, value: Any) -> None:
        data, kind, shape = self._encode(value)
        if self._kind is None:
            self._kind = kind
            self._first_shape = shape
            self._is_dense = not isinstance(kind, str)
        is_same_kind = kind is self._kind or (type(kind) is type(self._kind) and kind == self._kind)
        if not is_same_kind or len(shape) != len(self._first_shape):
            raise UncacheableError(f"has another type or number of axes for {'/'.join(self._path)!r} than the first")
        if shape != self._first_shape:
            self._is_dense = False
        self.data.write(data)
        if len(shape) == 1:
            self._layout.write(self.data.size.to_bytes(8, "little"))
        elif shape:
            self._layout.write(struct.pack(f"<{len(shape) + 1}q", self.data.size, *shape))

    def info(self) -> ColumnInfo:
        kind = self._kind if isinstance(self._kind, str) else self._kind.str
        shape = list(self._first_shape) if self._is_dense else None
        return ColumnInfo(path=list(self._path), kind=kind, shape=shape, axes=len(self._first_shape))

    def _encode(self, value: Any) -> tuple[bytes, str | np.dtype, tuple[int, ...]]:
        """Returns a value's bytes, its kind of string or its type, and its shape."""
        if isinstance(value, str):
            data = value.encode(errors="surrogatepass")
            return data, "text", (len(data),)
        if isinstance(value, bytes):
            return value, "binary", (len(value),)
        array = value if type(value) is np.ndarray else as_array(value)
        if is_numbers(array):
            return array.tobytes(), array.dtype, array.shape
        name = "/".join(self._path)
        raise UncacheableError(f"has a {type(value).__name__} as {name!r}, which is neither numbers nor text")


class _RowPacker:
    """Packs whole rows, and notes what columns would have shown: each field's type of number, and where it has none."""

    def __init__(self) -> None:
        self.types: dict[FieldPath, np.dtype] = {}
        self.first_gaps: Gaps = {}

    def pack(self, example: Batch, index: int) -> bytes:
        example = map_fields(as_array, example)
        types = {path: value.dtype for path, value in fields(example).items() if is_numbers(value)}
        if index > 0:
            for path in types.keys() ^ self.types.keys():
                # A field that has numbers for the first time had its first gap in row 0.
                self.first_gaps.setdefault(path, index if path in self.types else 0)
        self.types = types | self.types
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
    if not is_numbers(value):
        raise TypeError(f"a {type(value).__name__}")
    return msgpack.ExtType(_ARRAY, msgpack.packb([value.dtype.str, value.shape, value.tobytes()]))


def _from_extension(code: int, data: bytes) -> Any:
    if code == _ARRAY:
        kind, shape, content = msgpack.unpackb(data)
        return np.frombuffer(content, kind).reshape(shape)[()]
    if code == _DATETIME:
        return datetime.datetime.fromisoformat(data.decode())
    return datetime.date.fromisoformat(data.decode())
