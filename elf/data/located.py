"""Data that has been found and not yet read: one file or folder, or many shards."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from elf.data.cache.names import Identity
from elf.data.source import Content, Source
from elf.errors import ConfigError
from elf.storage.datafiles import DataFile
from elf.task import Batch

Bounds = tuple[str | None, str | None]
"""The start and the stop of a slice as they were written, such as "100" or "90%"."""
WHOLE: Bounds = (None, None)

_UNITS = {"txt": "character", "tokens": "token"}
_CHECKED_FOR_A_ROW = 4


@dataclasses.dataclass(frozen=True)
class Located:
    name: str
    kind: str
    """It is python, tfds, table, images, npz, jsonl, txt, parquet, tar or tokens."""
    reader: Callable[..., Source]
    """Opens all the rows. Where there is `with_index`, it gives the rows of the index."""
    identity: Identity | None = None
    """It is None for Python data without a `cache_key`, which is never decoded into the cache."""
    bounds: Bounds = WHOLE
    origins: Sequence[Any] = ()
    """The `leaks.Origin` of each file that the rows come from. A folder of images has one for each row."""
    size: int = 0
    """The bytes of a single file."""
    is_remote: bool = False
    is_compressed: bool = False
    with_index: Callable[[Source], Source] | None = None
    """For a file that is read in place, it gives the examples once the index is cached."""
    where: Callable[[int], str] | None = None
    """Names a row without opening the data. For a text file that is not possible."""
    is_shard: bool = False
    is_lenient: bool = False
    watched: Sequence[DataFile] = ()
    """Local files that `reader` opens by their paths, so that they cannot check themselves. Images are in row order."""

    @property
    def is_text(self) -> bool:
        """Whether it is a `.txt` or `.jsonl` file. A task reads such a file itself, never its cached copy."""
        return self.kind in ("txt", "jsonl")

    @property
    def is_in_place(self) -> bool:
        return self.kind == "tokens" or self.with_index is not None

    @property
    def unit(self) -> str:
        """What a slice counts."""
        return _UNITS.get(self.kind, "row")

    def leniently(self) -> "Located":
        """Returns the same data, but a text file in a legacy encoding is read as Windows-1252 and not refused."""
        return dataclasses.replace(self, is_lenient=True)

    def read(self, **options: Any) -> Source:
        """Opens the data. A text or a file of tokens is already sliced, and anything else is left to `sliced`."""
        if self.is_text:
            options["lenient"] = self.is_lenient
        if self.unit != "row" and self.bounds != WHOLE:
            options["choose"] = functools.partial(slice_range, self.bounds, self.unit)
        if self.kind == "images":
            return _Watched(self.reader(), self.watched, 1) if self.watched else self.reader()
        try:
            source = self.reader(**options)
        finally:
            for file in self.watched:
                file.check_unchanged()
        is_read_later = self.kind in ("table", "tfds")
        return _Watched(source, self.watched, _CHECKED_FOR_A_ROW) if self.watched and is_read_later else source

    def sliced(self, source: Source) -> Source:
        """Returns the rows of the source that lie within `bounds`. Only a shard may have none."""
        is_sliced = self.unit == "row" and self.bounds != WHOLE
        rows = slice_range(self.bounds, "row", len(source)) if is_sliced else None
        if not self.is_shard and source.is_empty():
            raise ConfigError(f"{self.name} has no examples.")
        if rows is None:
            return source
        if not rows:
            raise ConfigError(f"{self.name} has no examples: without the slice it has {len(source)}.")
        return source if len(rows) == len(source) else source.part(rows)


@dataclasses.dataclass(frozen=True)
class Shards:
    """At least two files of one kind, in the order of their names."""

    name: str
    address: str
    """The glob or the folder."""
    shards: Sequence[Located]
    bounds: Bounds


class _Watched(Source):
    """Each row checks a few of the files, from the one with its own number on. A batch thus covers very many."""

    def __init__(self, source: Source, files: Sequence[DataFile], files_a_row: int) -> None:
        self._source = source
        self._files = files
        self._files_a_row = min(files_a_row, len(files))
        self.class_names = source.class_names
        self.is_sequential = source.is_sequential

    def __len__(self) -> int:
        return len(self._source)

    def example(self, index: int) -> Batch:
        self._check(index)  # Reading a mapped file that has become shorter would kill the process.
        try:
            return self._source.example(index)
        finally:
            self._check(index)

    def contents(self, rows: range) -> list[Content] | None:
        return self._source.contents(rows)

    def where(self, index: int) -> str:
        return self._source.where(index)

    def column(self, field: str) -> np.ndarray | None:
        return self._source.column(field)

    def _check(self, index: int) -> None:
        for number in range(index * self._files_a_row, (index + 1) * self._files_a_row):
            self._files[number % len(self._files)].check_unchanged()


def slice_range(bounds: Bounds, unit: str, length: int) -> range:
    """Returns the indices that a slice selects among `length` items. `unit` names an item in messages."""
    start, stop = (_bound_index(bound, unit, length) for bound in bounds)
    return range(length)[start:stop]


def _bound_index(bound: str | None, unit: str, length: int) -> int | None:
    if bound is None:
        return None
    if not bound.endswith("%"):
        if abs(int(bound)) > length:
            raise ConfigError(f"the slice reaches {unit} {bound}, but there are only {length}.")
        return int(bound)
    share = Fraction(bound[:-1].strip()) / 100
    if abs(share) > 1:
        raise ConfigError(f"the slice reaches {bound}, but a percentage must be between -100% and 100%.")
    if share < 0:  # It is converted before rounding, so that [:90%] ends where [-10%:] starts.
        share += 1
    return math.floor(share * length)
