"""Digests that tell whether data is the same as before. Checkpoints store them, so their values must not change."""

import collections
import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from elf.data.source import Columns, Source, fields

_MOST_COST = 2**29


class Fields(NamedTuple):
    digests: dict[str, str]
    basis: str | None
    """It stands for how the source is stored. Only digests of the same basis can be compared."""
    is_whole: bool
    """Whether they cover every value."""


def of_examples(examples: Iterable[Mapping[str, Any]]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        for path, value in sorted(fields(example).items()):
            digest.update(repr(path).encode())
            _update(digest, value)
    return digest.hexdigest()[:32]


def of_fields(source: Source) -> Fields:
    """Returns a digest of each field over all examples. It leaves out what would take too long at each start."""
    contents = source.contents(range(len(source))) or []
    is_whole = bool(contents) and sum(content.cost for content in contents) <= _MOST_COST
    if not is_whole:
        contents = [content for content in contents if not content.cost]
    by_field = collections.defaultdict(list)
    for content in contents:
        for name, checksum in content.checksums().items():
            by_field[name].append(checksum)
    # Shards that change places are still comparable. Shards that are cut elsewhere are not.
    layout = sorted((content.kind, content.rows) for content in contents)
    digests = {name: _short_digest(checksums) for name, checksums in by_field.items()}
    return Fields(digests, _short_digest(layout) if contents else None, is_whole)


def of_whole(source: Source) -> str | None:
    """Returns a strong digest of every example, or None unless the source is arrays."""
    return of_examples([source.columns]) if isinstance(source, Columns) and source.is_even else None


def _short_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _update(digest: Any, value: Any) -> None:
    is_object_array = isinstance(value, np.ndarray) and value.dtype == object and value.ndim > 0
    if isinstance(value, list | tuple) or is_object_array:
        for item in value:
            _update(digest, item)
        return
    array = np.asarray(value)
    if array.dtype != object:  # Other objects have no stable bytes, so they are left out.
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
