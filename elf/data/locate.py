"""Parses a source string, which says where the data is and which of its rows to use."""

import dataclasses
import functools
import math
import re
import stat
from collections.abc import Callable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from elf.config.imports import find_function, keywords
from elf.data import folders, json_types, lines, tables
from elf.data.config import DataConfig
from elf.data.source import Columns, Source
from elf.errors import ConfigError, suggest
from elf.storage import files, npz, paths, retries, staging

_BOUND = r"\s*(-?\d{1,18}(?:\.\d{1,18})?\s*%|-?\d{1,18})?\s*"
_SLICE = re.compile(rf"(.+)\[{_BOUND}:{_BOUND}\]", re.ASCII | re.DOTALL)
_KINDS = (
    "A source is tfds:NAME@SPLIT, an .npz, .txt or .jsonl file, a saved Hugging Face table, "
    "a folder of images by class, or python:module:function."
)

Bounds = tuple[str | None, str | None]
"""The start and the stop of a slice as they were written, such as "100" or "90%"."""


@dataclasses.dataclass(frozen=True)
class Located:
    """Data that has been found and not yet read."""

    name: str
    read: Callable[..., Source]
    identity: object = None
    """A value that changes whenever the files do. It is None for Python data, which is never decoded into the cache."""
    bounds: Bounds = (None, None)
    is_text: bool = False
    """Whether it is a `.txt` or `.jsonl` file, which has no classes and takes a full pass to open.

    A task always reads such a file and not its cached copy, so that errors can name a line.
    """
    is_jsonl: bool = False
    files: Sequence[Path] = ()
    """The local files that `identity` covers. Those from a bucket are there only after `read`."""
    text_bytes: int = 0

    def leniently(self) -> "Located":
        """Returns the same data, but a text file in a legacy encoding is read as Windows-1252 and not refused."""
        if not self.is_text:
            return self
        return dataclasses.replace(self, read=functools.partial(self.read, lenient=True))

    def sliced(self, source: Source) -> Source:
        """Returns the rows of the source that lie within `bounds`. There must be at least one."""
        rows = _slice_range(self.bounds, "row", len(source))
        if not len(source):
            raise ConfigError(f"{self.name} has no examples.")
        if not rows:
            raise ConfigError(f"{self.name} has no examples: without the slice it has {len(source)}.")
        return source if len(rows) == len(source) else source.part(rows)


def from_python(data: Any, name: str) -> Located:
    source = json_types.source_of(data)
    return Located(name, lambda: source)


def locate(text: str, config: DataConfig, classes: tuple[str, ...] | None = None) -> Located:
    """Finds the data that a source string names. `classes` are the training data's, for a folder of images."""
    if text.startswith("tfds:"):
        from elf.data import tfds  # It is slow to import.

        split = tfds.find(text.removeprefix("tfds:"), config.tfds_root)
        return Located(text, split.read, split.identity(), files=[Path(part.filename) for part in split.parts])
    where, bounds = _split_slice(text)
    if where.startswith("python:"):
        function = find_function(where.removeprefix("python:"))
        for name, parameter in keywords(function).items():
            if parameter.default is parameter.empty:
                raise ConfigError(f"{where} is called with no arguments, but it needs {name!r}. Give that a default.")
        return Located(text, lambda: json_types.source_of(function()), None, bounds)
    path = paths.parse(where)
    if not files.exists(path):
        raise ConfigError(f"there is no file or folder {where!r}. {_hint(path)}")
    if copy := staging.plan(path):
        located = _locate_in_bucket(text, copy, bounds)
    else:
        located = retries.retrying(path, lambda: _locate_path(text, path, bounds, classes))
    if located is None:
        raise ConfigError(f"elf cannot read {where!r}. {_KINDS}")
    return located if located.files else dataclasses.replace(located, files=[path])


def _split_slice(text: str) -> tuple[str, Bounds]:
    """Returns the string without its slice, and the slice's bounds. An existing file's name is never split."""
    match = _SLICE.fullmatch(text)
    if match and (text.startswith("python:") or not files.exists(paths.parse(text))):
        return match[1], (match[2], match[3])
    return text, (None, None)


def _locate_path(text: str, path: Path, bounds: Bounds, classes: tuple[str, ...] | None) -> Located | None:
    """Returns the data in a local file or folder, or None for a kind of file that elf does not read."""
    is_folder = stat.S_ISDIR(path.stat().st_mode)
    if is_folder and (table := tables.find(path)):
        parts = sorted(table.iterdir())
        return Located(text, lambda: tables.Table(table), list(map(_stamp, parts)), bounds, files=parts)
    if is_folder:
        folder = folders.scan(path, classes)
        return Located(text, folder.read, folder.identity(), bounds, files=[file for file, _ in folder.files])
    size = path.stat().st_size
    match path.suffix.lower():
        case ".npz":
            return Located(text, lambda: Columns(npz.read(path)), npz.identity(path), bounds)
        case ".jsonl":
            read: Callable[[], Source] = functools.partial(lines.JsonLines, path)
            return Located(text, read, _stamp(path), bounds, is_text=True, is_jsonl=True, text_bytes=size)
        case ".txt":
            # A text is sliced by characters as it is read, so the bounds are part of its identity.
            choose = functools.partial(_slice_range, bounds, "character")
            read = functools.partial(lines.TextFile, path, choose)
            return Located(text, read, (_stamp(path), bounds), is_text=True, text_bytes=size)
    return None


def _locate_in_bucket(text: str, copy: staging.Copy, bounds: Bounds) -> Located | None:
    """Like `_locate_path`, but nothing is downloaded until the data is read. The cache may well make that needless.

    A folder's classes are numbered on their own here. The Dataset gives them the training data's numbers.
    """
    suffix = copy.path.suffix.lower() if copy.files == [copy.path] else None
    if suffix not in (None, ".npz", ".jsonl", ".txt"):
        return None

    def read(**options: Any) -> Source:
        path = copy.fetch()
        local = retries.retrying(path, lambda: _locate_path(text, path, bounds, None))
        assert local
        return local.read(**options)

    identity = list(map(copy.identity, copy.files))
    located = Located(text, read, identity, bounds, files=copy.files)
    if suffix in (".jsonl", ".txt"):
        size = copy.size(copy.path)
        located = dataclasses.replace(located, is_text=True, is_jsonl=suffix == ".jsonl", text_bytes=size)
    if suffix == ".txt":
        located = dataclasses.replace(located, identity=(identity, bounds), bounds=(None, None))
    return located


def _stamp(path: Path) -> object:
    return str(path), path.stat().st_size, path.stat().st_mtime_ns


def _hint(path: Path) -> str:
    if path.name.endswith("]"):
        return "A slice is written as in [:90%] or [100:200]."
    suggestion = suggest(path.name, paths.neighbours(path))
    return suggestion if suggestion.startswith("Did") else _KINDS


def _slice_range(bounds: Bounds, unit: str, length: int) -> range:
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
