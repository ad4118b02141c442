"""The three ways to cut token streams into a model's rows. Each is a view, so a new context tokenises nothing.

A row holds `ids`, of which the first `length` are real. The model predicts each from those before it.
"""

import abc
import bisect
import concurrent.futures
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

import elf

Packing = Literal["windows", "stream", "documents"]
Row = dict[str, Any]

_SHARDS_AT_ONCE = 32


class _Rows(abc.ABC):
    """elf asks the members that start with an underscore for whole batches, a fingerprint, and its summary."""

    _has_random_starts = False
    _tokens: int
    """How many tokens one epoch predicts."""

    def __init__(self, streams: Sequence[Any], size: int, vocabulary: int) -> None:
        self._streams = streams
        self._lengths = np.array([len(stream) for stream in streams], np.int64)
        self._corpus_tokens = int(self._lengths.sum())
        self._size = size
        self._vocabulary = vocabulary
        self._dtype = np.min_scalar_type(vocabulary - 1)

    def __getitem__(self, index: int) -> Row:
        return {name: column[0] for name, column in self._batch(np.array([index])).items()}

    @abc.abstractmethod
    def _batch(self, indices: np.ndarray) -> Row: ...

    def _read(self, shard: int, start: int, stop: int) -> np.ndarray:
        """A file of tokens is never read as a whole, so its ids are checked here."""
        stream = self._streams[shard]
        ids: np.ndarray = stream[start:stop]
        if ids.max() >= self._vocabulary or (ids.dtype.kind == "i" and ids.min() < 0):
            place = int(((ids >= self._vocabulary) | (ids < 0)).argmax())
            raise elf.ConfigError(
                f"{stream.where(start + place)} is the id {ids[place]}, and the tokenizer has only {self._vocabulary}. "
                "Set task.tokenizer to the one that made these ids."
            )
        return ids


class Consecutive(_Rows):
    """A row starts at each multiple of the context. Every token but a shard's first is a target exactly once."""

    def __init__(self, streams: Sequence[Any], context: int, vocabulary: int, size: int | None = None) -> None:
        super().__init__(streams, size or context + 1, vocabulary)
        self._context = context
        self._first_rows = np.cumsum([0, *self._count_rows()])
        self._tokens = int(np.maximum(self._lengths - 1, 0).sum())

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    def where(self, index: int) -> str:
        shards, starts = self._places(np.array([index]))
        return self._streams[shards[0]].where(starts[0])

    def _count_rows(self) -> np.ndarray:
        return -(-np.maximum(self._lengths - 1, 0) // self._context)

    def _places(self, indices: np.ndarray) -> tuple[list[int], list[int]]:
        """Returns each row's shard, and its start in that."""
        shards = self._first_rows.searchsorted(indices, "right") - 1
        return shards.tolist(), ((indices - self._first_rows[shards]) * self._context).tolist()

    def _batch(self, indices: np.ndarray) -> Row:
        ids = np.zeros((len(indices), self._size), self._dtype)
        lengths = np.zeros(len(indices), np.int32)
        for row, (shard, start) in enumerate(zip(*self._places(indices), strict=True)):
            part = self._read(shard, start, start + self._size)
            ids[row, : len(part)] = part
            lengths[row] = len(part)
        return {"ids": ids, "length": lengths}


class RandomWindows(Consecutive):
    """A row holds two contexts, so that the loss can start its window anywhere in the first."""

    _has_random_starts = True

    def __init__(self, streams: Sequence[Any], context: int, vocabulary: int) -> None:
        super().__init__(streams, context, vocabulary, size=2 * context)
        self._tokens = int(np.minimum(self._count_rows() * context, np.maximum(self._lengths - 1, 0)).sum())

    def _count_rows(self) -> np.ndarray:
        """A row needs a whole window, except the first, so that a very short text still gives a row."""
        return np.maximum((self._lengths - 1) // self._context, self._lengths >= 2)

    def _share_seen(self, epochs: float) -> float:
        """Returns the share of the tokens that are a target at least once.

        A token that lies the fraction x into its context is in its own row's window with a chance of x, and in that
        of the row before with a chance of 1 - x.
        """
        x = np.arange(1, self._context + 1) / self._context
        whole, part = math.floor(epochs), epochs % 1
        return float(1 - np.mean((x * (1 - x)) ** whole * (1 - part * x) * (1 - part * (1 - x))))


class Delimited(Consecutive):
    """Consecutive rows of a file of tokens, in which only the end token shows where a document ends."""

    def __init__(self, streams: Sequence[Any], context: int, vocabulary: int, end: int) -> None:
        super().__init__(streams, context, vocabulary)
        self._end = end

    def _batch(self, indices: np.ndarray) -> Row:
        batch = super()._batch(indices)
        starts = np.zeros(batch["ids"].shape, bool)
        starts[:, 1:] = batch["ids"][:, :-1] == self._end
        return batch | {"starts": starts}


class Documents(_Rows):
    """Rows of whole documents, of which `starts` marks the first tokens. Only one that is longer than a row is cut.

    The packing is best-fit decreasing (Ding et al., 2024). It needs every document's length, at each start.
    """

    def __init__(self, streams: Sequence[Any], context: int, vocabulary: int, *, is_one_text: bool) -> None:
        super().__init__(streams, context + 1, vocabulary)
        self._offsets = np.cumsum([0, *self._lengths])  # The shards count as one stream here.
        with concurrent.futures.ThreadPoolExecutor(_SHARDS_AT_ONCE) as pool:  # They may be in a bucket.
            ends = list(pool.map(lambda stream: [len(stream)] if is_one_text else stream.ends(), streams))
        document_ends = np.concatenate([offset + np.asarray(e) for offset, e in zip(self._offsets, ends, strict=False)])
        starts, lengths = _pieces(document_ends.astype(np.int64), context)
        rows = _best_fit(lengths, self._size)
        order = np.argsort(rows, kind="stable")
        self._starts = starts[order]
        self._piece_lengths = lengths[order]
        self._first_pieces = np.concatenate([[0], np.bincount(rows).cumsum()])
        self._tokens = int(lengths.sum()) - len(lengths)

    def __len__(self) -> int:
        return len(self._first_pieces) - 1

    def where(self, index: int) -> str:
        places = self._places(index)
        shard, start, _ = places[0]
        more = f" and {len(places) - 1} more" if len(places) > 1 else ""
        return self._streams[shard].where(start) + more

    def _places(self, index: int) -> list[tuple[int, int, int]]:
        """Returns the shard, the start and the length of each piece in a row."""
        pieces = slice(self._first_pieces[index], self._first_pieces[index + 1])
        shards = self._offsets.searchsorted(self._starts[pieces], "right") - 1
        starts = self._starts[pieces] - self._offsets[shards]
        return list(zip(shards.tolist(), starts.tolist(), self._piece_lengths[pieces].tolist(), strict=True))

    def _batch(self, indices: np.ndarray) -> Row:
        ids = np.zeros((len(indices), self._size), self._dtype)
        starts = np.zeros(ids.shape, bool)
        lengths = np.zeros(len(indices), np.int32)
        for row, index in enumerate(indices.tolist()):
            filled = 0
            for shard, start, length in self._places(index):
                ids[row, filled : filled + length] = self._read(shard, start, start + length)
                starts[row, filled] = True
                filled += length
            lengths[row] = filled
        return {"ids": ids, "length": lengths, "starts": starts}


def _pieces(ends: np.ndarray, context: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the start and the length of each piece of a document. Consecutive pieces share one token."""
    lengths = np.diff(ends, prepend=0)
    counts = -(-np.maximum(lengths - 1, 0) // context)
    numbers = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    starts = np.repeat(ends - lengths, counts) + numbers * context
    return starts, np.minimum(np.repeat(ends, counts) - starts, context + 1).astype(np.int32)


def _best_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Returns each piece's row. From the longest down, it goes to the fullest row that it fits, or else to a new one.

    Pieces of one length are placed together, so the time depends far more on the capacity than on their number.
    """
    rows = np.empty(len(lengths), np.int64)
    order = np.argsort(-lengths, kind="stable")
    waiting: dict[int, list[np.ndarray]] = {}  # These are the rows that have so much room left.
    rooms: list[int] = []
    row_count = 0
    for pieces in np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1) if len(order) else ():
        length = int(lengths[pieces[0]])
        while len(pieces):
            place = bisect.bisect_left(rooms, length)
            room = rooms[place] if place < len(rooms) else capacity
            each = min(room // length, len(pieces))
            wanted = len(pieces) // each
            if room == capacity:
                chosen = np.arange(row_count, row_count + wanted)
                row_count += wanted
            else:
                candidates = waiting[room].pop()
                chosen = candidates[:wanted]
                if len(candidates) > wanted:
                    waiting[room].append(candidates[wanted:])
                elif not waiting[room]:
                    del waiting[room], rooms[place]
            rows[pieces[: len(chosen) * each]] = np.repeat(chosen, each)
            pieces = pieces[len(chosen) * each :]  # noqa: PLW2901
            if (left := room - each * length) not in waiting:
                bisect.insort(rooms, left)
            waiting.setdefault(left, []).append(chosen)
    return rows
