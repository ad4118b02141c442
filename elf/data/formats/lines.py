"""`.txt` and `.jsonl` files, plain or compressed. They are read in blocks, so memory does not grow with them.

JSON has one kind of number, so a field's type is the widest that any of its rows needs: a field with 1 in most rows and
1.5 in one holds floats in every batch.
"""

import bisect
import contextlib
import functools
import itertools
import json
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TextIO

import numpy as np

from elf import console
from elf.config.schema import show
from elf.data.examples import FieldPath, fields
from elf.data.source import Content, DamagedShardError, Reject, Source
from elf.errors import ConfigError
from elf.storage.datafiles import DataFile
from elf.storage.staging import Unpacked
from elf.task import Batch
from elf.text import decoding, encoding_of

_BLOCK_CHARACTERS = 2**16
_LONGEST_ROW = 2**26
_DECODER = json.JSONDecoder(strict=False)  # A file written by hand may have raw tabs in its strings.
_SURVEYING = threading.Lock()
_ONE_OBJECT = 'Write one object on each line, such as {"text": "..."}, and nothing else: no array, commas or comments.'
_NUMBER_TYPES = (bool, int, float)  # The narrowest comes first.
_LARGEST_EXACT = 2**53  # A float holds every integer up to this one.

Promotions = Mapping[FieldPath, type]
"""The widest type of each field that has numbers of several types, by the field's path."""


class _BlockStart(NamedTuple):
    """Where a block starts: the position to seek to, and how many rows, characters and lines come before it."""

    position: int
    rows: int
    characters: int
    lines: int


class _Line(NamedTuple):
    number: int
    start: int
    text: str


class _Lines:
    """Random access to a file's rows, with plain newlines. A line of over `longest` characters makes several rows."""

    def __init__(self, file: DataFile, longest: int, keeps_blanks: bool) -> None:
        """Nothing is read yet. Going through the rows in order needs no index, and only `[]` and the sizes make one."""
        self.path = Unpacked(file)
        self._longest = longest
        self._keeps_blanks = keeps_blanks
        self._block = functools.lru_cache(maxsize=32)(self._read_block)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path.file, self._longest, self._keeps_blanks)

    @property
    def rows(self) -> int:
        return self._starts[-1].rows

    @property
    def characters(self) -> int:
        return self._starts[-1].characters

    def __getitem__(self, row: int) -> _Line:
        number = self._block_of(row)
        return self._block(number)[row - self._starts[number].rows]

    def is_empty(self) -> bool:
        return next(self.in_order(), None) is None

    def in_order(self, rows: range | None = None) -> Iterator[_Line]:
        """Yields these rows, or all of them."""
        start = self._starts[self._block_of(rows.start)] if rows else None
        lines = itertools.chain.from_iterable(block for block, _ in self._blocks(start))
        if rows is None:
            return lines
        skipped = rows.start - start.rows if start else 0
        return itertools.islice(lines, skipped, skipped + len(rows))

    def _block_of(self, row: int) -> int:
        return bisect.bisect(self._starts, row, key=lambda start: start.rows) - 1

    @functools.cached_property
    def _encoding(self) -> str:
        return encoding_of(self.path)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[TextIO]:
        try:
            with decoding(self.path, self._encoding), self.path.open(encoding=self._encoding) as file:
                yield file
        except OSError as error:
            raise DamagedShardError(f"cannot read {self.path}: {error.strerror}.") from None

    @functools.cached_property
    def _starts(self) -> list[_BlockStart]:
        """The start of each block, followed by the end of the file."""
        with self._opened() as file:
            first = _BlockStart(file.tell(), 0, 0, 0)
        blocks = console.bar(self._blocks(None), desc=f"Indexing {self.path.file.name}", unit=" blocks", delay=1)
        return [first, *(next_start for _, next_start in blocks)]

    def _blocks(self, start: _BlockStart | None) -> Iterator[tuple[list[_Line], _BlockStart]]:
        """Yields the rows of each block from this one on, and the start of the next."""
        with self._opened() as file:
            start = start or _BlockStart(file.tell(), 0, 0, 0)
            file.seek(start.position)
            while True:
                rows, next_start = self._next_block(file, start)
                if next_start == start:
                    return
                yield rows, next_start
                start = next_start

    def _read_block(self, number: int) -> list[_Line]:
        with contextlib.closing(self._blocks(self._starts[number])) as blocks:  # type: ignore[type-var]
            return next(blocks)[0]

    def _next_block(self, file: TextIO, start: _BlockStart) -> tuple[list[_Line], _BlockStart]:
        """Reads the block at the file's position, and returns its rows and the start of the next block."""
        rows = []
        characters = start.characters
        lines = start.lines
        while characters - start.characters < _BLOCK_CHARACTERS and (text := file.readline(self._longest)):
            if "\0" in text:
                raise ConfigError(f"{self.path}:{lines + 1} holds zero bytes. Delete them, or save the file as UTF-8.")
            # Concatenated files keep their byte order marks and end-of-file marks, so any line may have one.
            text = text.lstrip("\ufeff").rstrip("\x1a")
            if text and (self._keeps_blanks or not text.isspace()):
                rows.append(_Line(lines + 1, characters, text))
            characters += len(text)
            if text.endswith("\n"):
                lines += 1
        return rows, _BlockStart(file.tell(), start.rows + len(rows), characters, lines)


class TextFile(Source):
    """A text file with one row for each line. Rows keep their newlines, so joining them gives back the text."""

    is_one_text = True

    def __init__(self, file: DataFile, choose: Callable[[int], range] | None = None) -> None:
        """`choose` takes the number of characters in the file, and returns the range of them to keep."""
        self._lines = _Lines(file, _BLOCK_CHARACTERS, keeps_blanks=True)
        self._choose = choose

    @property
    def units(self) -> int:
        return len(self._span)

    @functools.cached_property
    def _span(self) -> range:
        """The characters that the slice keeps."""
        characters = self._lines.characters
        return self._choose(characters) if self._choose else range(characters)

    @functools.cached_property
    def _rows(self) -> range:
        span = self._span
        return range(self._row_at(span.start), self._row_at(span.stop - 1) + 1) if span else range(0)

    def _row_at(self, character: int) -> int:
        """Returns the row of the whole file that holds the character at this offset."""
        return bisect.bisect(range(self._lines.rows), character, key=lambda row: self._lines[row].start) - 1

    def __len__(self) -> int:
        return len(self._rows)

    def is_empty(self) -> bool:
        return len(self) == 0 if self._choose else self._lines.is_empty()

    def example(self, index: int) -> Batch:
        return self._within_span(self._lines[self._rows[index]])

    def scan(self, rows: range | None, names: Collection[str] | None, reject: Reject) -> Iterator[tuple[int, Batch]]:
        if rows is None and not self._choose:
            return enumerate({"text": line.text} for line in self._lines.in_order())
        rows = range(len(self)) if rows is None else rows
        lines = self._lines.in_order(self._rows[rows.start : rows.stop])
        return enumerate(map(self._within_span, lines), rows.start)

    def where(self, index: int) -> str:
        return f"{self._lines.path}:{self._lines[self._rows[index]].number}"

    def _within_span(self, line: _Line) -> Batch:
        start = max(0, self._span.start - line.start)
        stop = self._span.stop - line.start
        return {"text": line.text[start:stop]}


class JsonLines(Source):
    """A file with one JSON object on each line. Blank lines are skipped."""

    is_sequential = True

    def __init__(self, file: DataFile) -> None:
        self._lines = _Lines(file, _LONGEST_ROW, keeps_blanks=False)
        self._promotions: Promotions | None = None

    def __len__(self) -> int:
        return self._lines.rows

    def is_empty(self) -> bool:
        return self._lines.is_empty()

    def example(self, index: int) -> Batch:
        return self._promoted(self._parsed(self._lines[index]))

    def scan(self, rows: range | None, names: Collection[str] | None, reject: Reject) -> Iterator[tuple[int, Batch]]:
        for index, line in enumerate(self._lines.in_order(rows), rows.start if rows else 0):
            try:
                row = self._parsed(line)
            except ConfigError as error:
                reject(index, error)
            else:
                yield index, self._promoted(row) if names is None else row

    def contents(self, rows: range) -> list[Content] | None:
        return [Content.of_file(self._lines.path.file)]

    def where(self, index: int) -> str:
        return self._where(self._lines[index])

    def _where(self, line: _Line) -> str:
        return f"{self._lines.path}:{line.number}"

    def _promoted(self, row: Batch) -> Batch:
        """Returns the row with its numbers widened. That takes a pass over the file, once a row needs it."""
        if self._promotions is None and any(_types(value) & {bool, int} for value in fields(row).values()):
            with _SURVEYING:
                if self._promotions is None:
                    # A bad row is reported only when it is read, since a slice may leave it out.
                    valid = self.scan(None, (), lambda *_: None)
                    rows = console.bar(valid, desc=f"Checking {self._lines.path.file.name}", unit=" rows", delay=1)
                    self._promotions = _promotions(row for _, row in rows)
        promote(row, self._promotions or {})
        return row

    def _parsed(self, line: _Line) -> Batch:
        if len(line.text) >= _LONGEST_ROW:
            raise ConfigError(f"{self._where(line)} is longer than {_LONGEST_ROW:,} characters. Split it into rows.")
        try:
            row = _DECODER.decode(line.text)
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg} at column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            text = show(line.text.strip())
            raise ConfigError(f"{self._where(line)} is not JSON ({reason}): {text}. {_ONE_OBJECT}") from None
        if not isinstance(row, dict):
            raise ConfigError(f"{self._where(line)} holds {show(row)}. {_ONE_OBJECT}")
        return row


def _promotions(rows: Iterable[Batch]) -> Promotions:
    """Returns the promotions of all fields, in one pass over the rows."""
    kinds_by_path: dict[FieldPath, set[type]] = {}
    for row in rows:
        for path, value in fields(row).items():
            kinds_by_path.setdefault(path, set()).update(_types(value))
    return _widest_of_several(kinds_by_path)


def promotion_of(rows: Iterable[Batch], path: FieldPath) -> Promotions:
    """Returns the promotion of one field, if it needs one."""
    return _widest_of_several({path: {kind for row in rows for kind in _types(_parent(row, path).get(path[-1]))}})


def _widest_of_several(kinds_by_path: Mapping[FieldPath, set[type]]) -> Promotions:
    numbers = {path: [kind for kind in _NUMBER_TYPES if kind in kinds] for path, kinds in kinds_by_path.items()}
    return {path: kinds[-1] for path, kinds in numbers.items() if len(kinds) > 1}


def promote(row: Batch, wanted: Promotions) -> None:
    """Widens the numbers of a row or a batch in place."""
    for path, kind in wanted.items():
        parent = _parent(row, path)
        name = path[-1]
        if name in parent:
            parent[name] = _widened(parent[name], kind)


def _widened(value: Any, kind: type) -> Any:
    if isinstance(value, np.ndarray):
        return value.astype(kind)
    if isinstance(value, list):
        return [_widened(item, kind) for item in value]
    if isinstance(value, int) and abs(value) <= _LARGEST_EXACT:
        return kind(value)
    return value


def _parent(row: Any, path: FieldPath) -> dict[str, Any]:
    """Returns the dict that holds the field, or an empty one if the row has none."""
    for key in path[:-1]:
        row = row.get(key) if isinstance(row, dict) else None
    return row if isinstance(row, dict) else {}


def _types(value: Any) -> set[type]:
    """Returns the type of a value, or the types in a list of any depth."""
    if not isinstance(value, list):
        return {type(value)}
    kinds = set(map(type, value))
    if list not in kinds:
        return kinds
    return set().union(*map(_types, value))
