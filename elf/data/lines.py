"""`.txt` and `.jsonl` files. They are read a block of lines at a time, so memory does not grow with them."""

import bisect
import contextlib
import functools
import json
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from elf import console
from elf.config.schema import show
from elf.data import json_types
from elf.data.source import Source
from elf.errors import ConfigError
from elf.task import Batch
from elf.text import decoding, encoding_of

_BLOCK_CHARACTERS = 2**16
_LONGEST_ROW = 2**26
_ONE_OBJECT = 'Write one object on each line, such as {"text": "..."}, and nothing else: no array, commas or comments.'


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

    def __init__(self, path: Path, longest: int, *, keeps_blanks: bool, lenient: bool) -> None:
        self.path = path
        self._longest = longest
        self._keeps_blanks = keeps_blanks
        self._block = functools.lru_cache(maxsize=32)(self._read_block)
        try:
            self._encoding = encoding_of(path, lenient=lenient)
            self._errors = "replace" if lenient and self._encoding == "cp1252" else "strict"
            with decoding(path, self._encoding):
                self._starts = self._scan()
        except OSError as error:
            raise ConfigError(f"cannot read {path}: {error.strerror}.") from None
        self.rows = self._starts[-1].rows
        self.characters = self._starts[-1].characters

    def __getitem__(self, row: int) -> _Line:
        number = bisect.bisect(self._starts, row, key=lambda start: start.rows) - 1
        return self._block(number)[row - self._starts[number].rows]

    def _open(self) -> TextIO:
        return self.path.open(encoding=self._encoding, errors=self._errors)

    def _scan(self) -> list[_BlockStart]:
        """Returns the start of each block, followed by the end of the file."""
        size = self.path.stat().st_size
        with self._open() as file, console.bar(total=size, desc=f"Indexing {self.path.name}", unit_scale=True) as bar:
            starts = [_BlockStart(file.tell(), 0, 0, 0)]
            while True:
                _, next_start = self._next_block(file, starts[-1])
                if next_start == starts[-1]:
                    return starts
                starts.append(next_start)
                bar.update(file.buffer.tell() - bar.n)

    def _read_block(self, number: int) -> list[_Line]:
        start = self._starts[number]
        with self._open() as file:
            file.seek(start.position)
            rows, _ = self._next_block(file, start)
        return rows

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

    def __init__(self, path: Path, choose: Callable[[int], range], *, lenient: bool = False) -> None:
        """`choose` takes the number of characters in the file, and returns the range of them to keep."""
        self._lines = _Lines(path, _BLOCK_CHARACTERS, keeps_blanks=True, lenient=lenient)
        self._span = choose(self._lines.characters)
        first = self._row_at(self._span.start)
        last = self._row_at(self._span.stop - 1)
        self._rows = range(first, last + 1) if self._span else range(0)

    def _row_at(self, character: int) -> int:
        """Returns the row of the whole file that holds the character at this offset."""
        return bisect.bisect(range(self._lines.rows), character, key=lambda row: self._lines[row].start) - 1

    def __len__(self) -> int:
        return len(self._rows)

    def example(self, index: int) -> Batch:
        line = self._lines[self._rows[index]]
        start = max(0, self._span.start - line.start)
        stop = self._span.stop - line.start
        return {"text": line.text[start:stop]}

    def where(self, index: int) -> str:
        return f"{self._lines.path}:{self._lines[self._rows[index]].number}"


class JsonLines(Source):
    """A file with one JSON object on each line. Blank lines are skipped."""

    def __init__(self, path: Path, *, lenient: bool = False) -> None:
        self._lines = _Lines(path, _LONGEST_ROW, keeps_blanks=False, lenient=lenient)
        self._lock = threading.Lock()
        self._promotions: json_types.Promotions | None = None

    def __len__(self) -> int:
        return self._lines.rows

    def example(self, index: int) -> Batch:
        row = self._parsed(index)
        if self._promotions is None and json_types.may_need_promotion(row):
            self._find_promotions()
        json_types.promote(row, self._promotions or {})
        return row

    def where(self, index: int) -> str:
        return f"{self._lines.path}:{self._lines[index].number}"

    def _find_promotions(self) -> None:
        """Finds each field's widest type. That takes a pass over the file, so it waits until a row needs it."""
        with self._lock:
            if self._promotions is None:
                self._promotions = json_types.promotions(self._valid_rows())

    def _valid_rows(self) -> Iterator[Batch]:
        for index in console.bar(range(len(self)), desc=f"Checking {self._lines.path.name}", unit=" rows", delay=1):
            try:
                yield self._parsed(index)
            except ConfigError:
                continue  # A bad row is reported only when it is read, since a slice may leave it out.

    def _parsed(self, index: int) -> Batch:
        text = self._lines[index].text
        if len(text) >= _LONGEST_ROW:
            raise ConfigError(f"{self.where(index)} is longer than {_LONGEST_ROW:,} characters. Split it into rows.")
        with self._parsing(index):
            row = json.loads(text, strict=False)  # A file written by hand may have raw tabs in its strings.
        if not isinstance(row, dict):
            raise ConfigError(f"{self.where(index)} holds {show(row)}. {_ONE_OBJECT}")
        return row

    @contextlib.contextmanager
    def _parsing(self, index: int) -> Iterator[None]:
        try:
            yield
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg} at column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            text = show(self._lines[index].text.strip())
            raise ConfigError(f"{self.where(index)} is not JSON ({reason}): {text}. {_ONE_OBJECT}") from None
