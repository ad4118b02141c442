"""Source strings: where the data is, and which rows of it."""

import dataclasses
import math
import os
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from elf import buckets
from elf.config.imports import find_function
from elf.config.paths import local_path
from elf.data import folders, npz
from elf.data.config import DataConfig
from elf.data.source import Source, as_source
from elf.errors import ConfigError, suggest

_BOUND = r"\s*(-?\d{1,18}(?:\.\d{1,18})?\s*%|-?\d{1,18})?\s*"
_SLICE = re.compile(rf"(.+)\[{_BOUND}:{_BOUND}\]", re.ASCII | re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Located:
    """Data that has been found and not yet read."""

    name: str
    read: Callable[[], Source]
    identity: object = None
    """Changes whenever the files do. None for Python data, which is never decoded into the cache."""
    bounds: tuple[str | None, str | None] = (None, None)

    def sliced(self, source: Source) -> Source:
        rows = range(len(source))[slice(*(_row(bound, len(source)) for bound in self.bounds))]
        if not rows:
            raise ConfigError(
                f"{self.name} has no examples" + (f": the whole has {len(source)}." if len(source) else ".")
            )
        return source if len(rows) == len(source) else source.part(rows)


def from_python(data: Any, name: str) -> Located:
    source = as_source(data)
    return Located(name, lambda: source)


def locate(text: str, config: DataConfig, classes: tuple[str, ...] | None = None) -> Located:
    if text.startswith("tfds:"):
        from elf.data import tfds  # slow to import

        split = tfds.find(text.removeprefix("tfds:"), config.tfds_root)
        return Located(text, split.read, split.identity())
    match = None if os.path.exists(text) else _SLICE.fullmatch(text)
    where, bounds = (match[1], (match[2], match[3])) if match else (text, (None, None))
    if where.startswith("python:"):
        function = find_function(where.removeprefix("python:"))
        return Located(text, lambda: as_source(function()), None, bounds)
    path = buckets.any_path(where)
    if buckets.is_remote(path):
        with buckets.reaching(path):
            if not path.exists():
                raise ConfigError(f"there is no file or folder {where!r}.")
        path = buckets.staged(path)
    if os.path.isdir(path):
        folder = folders.scan(path, classes)
        return Located(text, folder.read, folder.identity(), bounds)
    if not os.path.exists(path):
        raise ConfigError(f"there is no file or folder {where!r}. {_hint(where)}")
    if path.suffix.lower() != ".npz":
        raise ConfigError(f"elf cannot read {where!r}. {_KINDS}")
    return Located(text, lambda: npz.read(path), npz.identity(path), bounds)


_KINDS = "A source is tfds:NAME@SPLIT, an .npz file, a folder of images by class, or python:module:function."


def _hint(where: str) -> str:
    if where.endswith("]"):
        return "A slice is written as in [:90%] or [100:200]."
    folder, name = os.path.split(local_path(where))
    close = suggest(name, os.listdir(folder)) if os.access(folder, os.R_OK) and os.path.isdir(folder) else ""
    return close if close.startswith("Did") else _KINDS


def _row(bound: str | None, length: int) -> int | None:
    if bound is None:
        return None
    if not bound.endswith("%"):
        if abs(int(bound)) > length:
            raise ConfigError(f"the slice reaches row {bound}, but there are only {length}.")
        return int(bound)
    share = Fraction(bound[:-1].strip()) / 100
    if abs(share) > 1:
        raise ConfigError(f"the slice reaches {bound}, beyond the whole.")
    return math.floor((share if share >= 0 else 1 + share) * length)  # so [:90%] and [-10%:] meet
