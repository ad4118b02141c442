"""A stream: one long array, such as a shard's tokens, of which only the parts that are asked for are read."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np


@dataclasses.dataclass(frozen=True)
class Stream:
    length: int
    read: Callable[[int, int], np.ndarray]
    """Returns the values from a start to a stop, both within the stream."""
    ends: Callable[[], np.ndarray]
    """Returns the position at which each row ends."""
    where: Callable[[int], str]
    """Returns the words that name a position in a message."""

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, part: slice) -> np.ndarray:
        if not isinstance(part, slice) or part.step not in (None, 1):
            raise TypeError(f"a stream takes a slice without a step, such as [10:20], not {part!r}.")
        start, stop, _ = part.indices(self.length)
        return self.read(start, max(start, stop))

    @classmethod
    def of_rows(cls, rows: Sequence[np.ndarray], where_row: Callable[[int], str]) -> Self:
        values = np.concatenate(rows) if rows else np.zeros(0, np.int32)
        ends = np.cumsum([len(row) for row in rows], dtype=np.int64)

        def where(position: int) -> str:
            return where_row(int(ends.searchsorted(position, "right")))

        return cls(len(values), lambda start, stop: values[start:stop], lambda: ends, where)
