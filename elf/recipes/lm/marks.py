"""Which tokens of a prepared row are trained on.

Beside its `input_ids`, a row has the field `marks`. For plain text it is empty, and all tokens count. For a fine-tuning
example it holds a 1 if no token is left out and else a 0, and then the start and the stop of each trained span.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

FIELD = "marks"
NONE = np.zeros(0, np.int32)


def encoded(spans: Iterable[Sequence[int]], *, is_whole: bool = False) -> np.ndarray:
    return np.array([is_whole, *(bound for span in spans for bound in span)], np.int32)


def streams_of(source: Any) -> list[Any]:
    """Returns the marks of each shard. The `prepare` of a subclass may give none."""
    return source.streams(FIELD) if not source.is_one_text and FIELD in source[0] else []


class Marks(NamedTuple):
    """The fine-tuning examples among the rows of all shards, which are numbered as one."""

    rows: np.ndarray
    are_whole: np.ndarray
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
                flag_places = (ends - sizes)[rows]
                span_rows = np.repeat(rows, sizes[rows] // 2)
                spans = np.delete(values, flag_places).reshape(-1, 2)
                parts.append((first_row + rows, values[flag_places], first_row + span_rows, spans))
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def first_partly_trained(id_streams: Sequence[Any], mark_streams: Sequence[Any]) -> str | None:
    """Returns the place of the first row that keeps tokens out of the loss. It reads no shard of plain text."""
    for ids, stream in zip(id_streams, mark_streams, strict=False):
        marks = Marks.read([stream], [0])
        if len(rows := marks.rows[marks.are_whole == 0]):
            return ids.where(int(ids.ends()[rows[0]]) - 1)
    return None
