"""Digests that tell whether data is the same as before. Checkpoints store them, so their values must not change."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from elf.data.source import Columns, Source, fields
from elf.data.views import View

_MOST_VIEWED_ROWS = 2**15
_TOKENS_AT_ONCE = 2**22


def of_examples(examples: Iterable[Mapping[str, Any]]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        for path, value in sorted(fields(example).items()):
            digest.update(repr(path).encode())
            _update(digest, value)
    return digest.hexdigest()[:32]


def roughly(examples: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Returns a fingerprint that can be compared between machines that round floats differently.

    `sizes` has the sum of the absolute values of each float field in each example. `rest` is a digest of the others.
    """
    sizes = []
    exact_rows = []
    for example in examples:
        row = {"/".join(path): value for path, value in sorted(fields(example).items())}
        exact_row = {}
        for name, value in row.items():
            if _is_float(value):
                sizes.append(float(np.abs(np.nan_to_num(value)).sum(dtype=float)))
            else:
                exact_row[name] = value
        exact_rows.append(exact_row)
    return {"rest": of_examples(exact_rows), "sizes": sizes}


def of_whole(source: Source, most_bytes: float = float("inf")) -> str | None:
    """Returns a digest of every example, or None unless the source is arrays of at most `most_bytes` in all."""
    if isinstance(source, View) and source.is_quick and source.is_in_memory and len(source) <= _MOST_VIEWED_ROWS:
        is_small = len(source) * sum(value.nbytes for value in source[0].values()) <= most_bytes
        return of_examples([source.take(np.arange(len(source)))]) if is_small else None
    if not (isinstance(source, Columns) and source.is_even):
        return None
    if sum(column.nbytes for column in fields(source.columns).values()) > most_bytes:
        return None
    return of_examples([source.columns])


def of_rows_behind(source: Source, most_bytes: float) -> str | None:
    """Returns a digest of the rows that a view is made from, if those are arrays or tokens, and small enough."""
    if not (isinstance(source, View) and source.is_in_memory):
        return None
    if not hasattr(source.view, "_streams"):
        return of_whole(source.rows, most_bytes)
    streams = [*source.view._streams, *source.view._marks]
    if sum(stream[:1].itemsize * len(stream) for stream in streams) > most_bytes:
        return None
    digest = hashlib.sha256()
    for stream in streams:
        for start in range(0, len(stream), _TOKENS_AT_ONCE):
            digest.update(stream[start : start + _TOKENS_AT_ONCE].astype("<u4").data)
    return digest.hexdigest()[:32]


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "f"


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
