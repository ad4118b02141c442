"""An entry of the cache: finding one, building one, and discarding one. Its index is its last file."""

import contextlib
import dataclasses
import shutil
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np

from elf import console
from elf.data import generators, joined
from elf.data.bad_examples import Tolerant
from elf.data.cache import blocks, encoding, values
from elf.data.cache.encoding import ColumnInfo, UncacheableError
from elf.data.cache.names import INDEX_FILE
from elf.data.formats.json_types import GapFinder
from elf.data.prefetch import parallel_ordered
from elf.data.source import Columns, FieldPath, Source, as_array, as_example, map_fields
from elf.storage import files
from elf.task import Batch

_BLOCK_EXAMPLES = 64  # A thread decodes this many examples at a time.
_UNKNOWN_ORIGIN = -1

Examples = Source | Iterator[Any]
"""A source, or a stream of examples. A stream can be read only once, so it always goes to disk."""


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
    """Why each of the source's rows that was passed over could not be read."""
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
        values.forget(self.folder / INDEX_FILE)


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
    index = values.recall(folder / INDEX_FILE)
    return Entry(folder, index) if index else None


def read(folder: Path) -> Entry:
    """Like `find`, but it raises what `values.read` does."""
    return Entry(folder, values.read(folder / INDEX_FILE))


def build(folder: Path, work: Work) -> Entry:
    """Writes an entry, so that no reader sees half of it. The caller must hold `files.building_lock`."""
    with files.building(folder, INDEX_FILE) as unfinished:
        try:
            index = _write(unfinished, work, is_packed=False)
        except _MisfitError:
            if not work.may_pack:
                raise
            for file in unfinished.iterdir():
                file.unlink()
            index = _write(unfinished, work, is_packed=True)
        text = values.to_text(index)
        (unfinished / INDEX_FILE).write_text(text)
    return Entry(folder, values.from_bytes(text.encode()))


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
        writer = encoding.RowWriter(folder, stack)
        origins = stack.enter_context(contextlib.closing(_OriginWriter(folder / "origins")))
        rows: Iterable[_Row] = stack.enter_context(contextlib.closing(_rows(work)))
        if total:  # A stream needs no bar, since the source that it reads shows one.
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
        self._gaps = GapFinder()

    def pack(self, example: Batch) -> bytes:
        example = map_fields(as_array, example)
        types = joined.numeric_types(example)
        self._gaps.add(types.keys())
        self._types = {**types, **self._types}
        return encoding.packed(example)

    def numeric_fields(self) -> list[tuple[list[str], str, int | None]]:
        """Returns the index's `packed_numbers`."""
        return [(list(path), dtype.str, self._gaps.first_gaps.get(path)) for path, dtype in self._types.items()]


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
