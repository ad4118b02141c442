"""The ways to cut token streams into a model's rows. Each is a view, so a new context tokenises nothing.

A row holds `ids`, of which the first `length` are real. The model predicts each from those before it.
"""

import abc
import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

import elf
from elf.recipes.text.tokenizers import Tokenizer

Packing = Literal["auto", "windows", "stream", "documents"]
Row = dict[str, Any]


class Rows(abc.ABC):
    """A view of token streams as a model's rows. `Task.examples` describes its public methods."""

    _has_random_starts = False
    _tokens: int
    """How many tokens one epoch predicts."""
    _trained_tokens: int | None = None
    """How many of those count in the loss, where that may be fewer."""

    def __init__(self, streams: Sequence[Any], size: int, vocabulary: int, tokenizer: Tokenizer) -> None:
        self._streams = streams
        self._lengths = np.array([len(stream) for stream in streams], np.int64)
        self._corpus_tokens = int(self._lengths.sum())
        self._size = size
        self._vocabulary = vocabulary
        self._tokenizer = tokenizer
        self._dtype = np.min_scalar_type(vocabulary - 1)

    def __getitem__(self, index: int) -> Row:
        return {name: column[0] for name, column in self.read_batch(np.array([index])).items()}

    @abc.abstractmethod
    def read_batch(self, indices: np.ndarray) -> Row: ...

    def count_tokens(self, epochs: float) -> dict[str, float]:
        counts = {"data": self._corpus_tokens, "read": epochs * self._tokens}
        return counts if self._trained_tokens is None else counts | {"trained": epochs * self._trained_tokens}

    def show_example(self) -> str | None:
        """Returns the first fine-tuning example as text, with its trained tokens marked."""
        return None

    def _read(self, shard: int, start: int, stop: int) -> np.ndarray:
        """Returns a range of a shard's ids. They are checked here, since a file of tokens is never read as a whole."""
        stream = self._streams[shard]
        ids: np.ndarray = stream[start:stop]
        if ids.max() >= self._vocabulary or (ids.dtype.kind == "i" and ids.min() < 0):
            place = int(((ids >= self._vocabulary) | (ids < 0)).argmax())
            raise elf.ConfigError(
                f"{stream.where(start + place)} is the id {ids[place]}, and the tokenizer has only {self._vocabulary}. "
                "Set task.tokenizer to the one that made these ids, or list new tokens in task.add_tokens."
            )
        return ids


def rows_needed(lengths: np.ndarray, context: int) -> np.ndarray:
    """Returns how many rows each text needs, if every token but its first is to be a target once."""
    targets = np.maximum(lengths - 1, 0)
    return (targets + context - 1) // context


def worst_part(losses: np.ndarray, bounds: np.ndarray) -> int:
    """Returns the part of a row whose losses add up to most above the row's mean. Part i starts at `bounds[i]`."""
    by_token = np.nan_to_num(np.concatenate([[0], losses]), nan=1e30, posinf=1e30)  # The first token is no target.
    is_trained = by_token != 0
    excess = np.where(is_trained, by_token - by_token.sum() / max(is_trained.sum(), 1), 0)
    return int(np.argmax([excess[start:stop].sum() for start, stop in itertools.pairwise(bounds)]))


class Consecutive(Rows):
    """A row starts at each multiple of the context. Every token but a shard's first is a target exactly once."""

    def __init__(
        self, streams: Sequence[Any], context: int, vocabulary: int, tokenizer: Tokenizer, size: int | None = None
    ) -> None:
        super().__init__(streams, size or context + 1, vocabulary, tokenizer)
        self._context = context
        self._first_rows = np.cumsum([0, *self._count_rows()])
        self._tokens = int(np.maximum(self._lengths - 1, 0).sum())

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    def where(self, index: int) -> str:
        shards, starts = self._places(np.array([index]))
        return self._streams[shards[0]].where(starts[0])

    def explain_row(self, index: int, losses: np.ndarray) -> tuple[str, str]:
        """Returns the place and the text of the document that adds most to the row's loss."""
        (shard,), (start,) = self._places(np.array([index]))
        stream = self._streams[shard]
        stop = min(start + self._size, len(stream))
        ends = np.asarray(stream.ends())
        bounds = np.array([start, *ends[(ends > start + 1) & (ends < stop)], stop])
        if not self._has_random_starts and len(losses) == self._context:  # Otherwise no loss has a known place.
            worst = worst_part(losses, bounds - start)
            start, stop = int(bounds[worst]), int(bounds[worst + 1])
        first_target = min(start + 1, stop - 1)
        return stream.where(first_target), self._tokenizer.decode(self._read(shard, start, stop).tolist())

    def _count_rows(self) -> np.ndarray:
        return rows_needed(self._lengths, self._context)

    def _places(self, indices: np.ndarray) -> tuple[list[int], list[int]]:
        """Returns each row's shard, and its start in that."""
        shards = self._first_rows.searchsorted(indices, "right") - 1
        starts = (indices - self._first_rows[shards]) * self._context
        return shards.tolist(), starts.tolist()

    def read_batch(self, indices: np.ndarray) -> Row:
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

    def __init__(self, streams: Sequence[Any], context: int, vocabulary: int, tokenizer: Tokenizer) -> None:
        super().__init__(streams, context, vocabulary, tokenizer, size=2 * context)
        self._tokens = int(np.minimum(self._count_rows() * context, np.maximum(self._lengths - 1, 0)).sum())

    def _count_rows(self) -> np.ndarray:
        """A row needs a whole window, except the first, so that a very short text still gives a row."""
        whole_windows = (self._lengths - 1) // self._context
        return np.where(self._lengths >= 2, np.maximum(whole_windows, 1), 0)

    def count_tokens(self, epochs: float) -> dict[str, float]:
        return super().count_tokens(epochs) | {"seen": self._corpus_tokens * self._share_seen(epochs)}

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

    def __init__(self, streams: Sequence[Any], context: int, vocabulary: int, tokenizer: Tokenizer, end: int) -> None:
        super().__init__(streams, context, vocabulary, tokenizer)
        self._end = end

    def read_batch(self, indices: np.ndarray) -> Row:
        batch = super().read_batch(indices)
        starts = np.zeros(batch["ids"].shape, bool)
        starts[:, 1:] = batch["ids"][:, :-1] == self._end
        return batch | {"starts": starts, "trained": ~starts}
