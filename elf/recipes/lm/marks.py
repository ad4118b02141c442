"""Which tokens of a prepared row are trained on.

Beside its `input_ids`, a row has the field `marks`. For plain text it is empty, and all tokens count. For a fine-tuning
example it holds the row's kind, and then the start and the stop of each span of trained tokens.
"""

import enum
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

import elf

FIELD = "marks"
NONE = np.zeros(0, np.int32)


class Kind(enum.IntEnum):
    """The kinds of fine-tuning example. The cache stores these numbers, so they must not change."""

    MESSAGES = 0
    COMPLETION = 1
    LABELS = 2
    ALL_LABELS = 3
    """Its labels are its ids, so it leaves nothing out."""
    OTHER_LABELS = 4
    """Some label is neither its id nor -100."""


_FIELDS = {Kind.MESSAGES: "messages", Kind.COMPLETION: "completion", Kind.LABELS: "labels", Kind.OTHER_LABELS: "labels"}


def encoded(kind: Kind, spans: Iterable[Sequence[int]]) -> np.ndarray:
    return np.array([kind, *(bound for span in spans for bound in span)], np.int32)


def streams_of(source: Any) -> list[Any]:
    """Returns the marks of each shard. The `prepare` of a subclass may give none."""
    return source.streams(FIELD) if FIELD in source[0] else []


class Marks(NamedTuple):
    """The fine-tuning examples among the rows of all shards, which are numbered as one."""

    rows: np.ndarray
    kinds: np.ndarray
    span_rows: np.ndarray
    spans: np.ndarray
    """`[spans, 2]`: the start and the stop of each within its row."""

    @classmethod
    def read(cls, streams: Sequence[Any], first_rows: Sequence[int]) -> Self:
        """Returns the marks in the streams of all shards. `first_rows` has the number of each shard's first row."""
        parts: list[tuple[np.ndarray, ...]] = [(NONE, NONE, NONE, NONE.reshape(0, 2))]
        for stream, first_row in zip(streams, first_rows, strict=False):
            if len(stream):
                values, ends = stream[:], stream.ends()
                sizes = np.diff(ends, prepend=0)
                rows = np.flatnonzero(sizes)
                kind_places = (ends - sizes)[rows]
                span_rows = np.repeat(rows, sizes[rows] // 2)
                spans = np.delete(values, kind_places).reshape(-1, 2)
                parts.append((first_row + rows, values[kind_places], first_row + span_rows, spans))
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def warn_if_ignored(id_streams: Sequence[Any], mark_streams: Sequence[Any], packing: str) -> None:
    """Warns of the first row that leaves tokens out, which this packing ignores.

    A start must not read a whole corpus, so only the first shard that has any marks is looked at.
    """
    for ids, stream in zip(id_streams, mark_streams, strict=False):
        if not len(stream):
            continue
        marks = Marks.read([stream], [0])
        partly_trained = np.flatnonzero(marks.kinds != Kind.ALL_LABELS)
        if len(partly_trained):
            first = partly_trained[0]
            last_token = int(ids.ends()[marks.rows[first]]) - 1
            field = _FIELDS[marks.kinds[first]]
            warnings.warn(
                f"{ids.where(last_token)} has {field!r}, which is ignored as a choice of tokens: with "
                f"task.packing: {packing}, every token is trained on, prompts too. Set it to documents.",
                elf.ElfWarning,
                stacklevel=1,
            )
        return
