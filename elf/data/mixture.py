"""The order of a mixture's examples.

At each step, every source is owed its share of the batch, and the rows go to those that are owed most. So no source
is ever more than about one example from its exact share. The sums are integers, and the same on every machine.
Changing any of this changes every mixture, and breaks the resume of stored ones.
"""

import hashlib
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from elf.data.sampler import Samples, hashed, shuffled

_ONE = 2**32  # What is owed is counted in this many parts of an example.
# A source whose weight has gone to 0 gets what it is still owed only if another would otherwise be far ahead.
_HANDICAP = _ONE * 9 // 10
_BLOCK_STEPS = 256

Weights = Callable[[np.ndarray], np.ndarray]
"""Takes steps, counted from 0, and gives `[steps, sources]`."""


class Progress(NamedTuple):
    """How far one source has got. A checkpoint stores this."""

    seed: int
    """The seed of its shuffle and its transforms."""
    count: int = 0  # type: ignore[assignment]
    """How many examples it has given."""
    last: int = 0
    """How many of those were in the last step."""
    owed: int = 0
    """How far it is behind its exact share, in parts of an example."""


def seed_for(run_seed: int, name: str) -> int:
    """Returns a seed of a source's own, so that two sources of one size are not shuffled alike."""
    return int.from_bytes(hashlib.sha256(f"{run_seed} {name}".encode()).digest()[:4]) % 2**31


class MixtureSampler:
    """Gives the examples of `steps`, and of the one step before them. Any thread may use it."""

    def __init__(
        self,
        sizes: Sequence[int],
        start: Sequence[Progress],
        weights: Weights,
        steps: range,
        batch_size: int,
        seed: int,
    ) -> None:
        self._sizes = sizes
        self._seeds = [progress.seed for progress in start]
        self._weights = weights
        self._steps = steps
        self._batch_size = batch_size
        self._seed = seed
        self._lock = threading.Lock()
        # Row i has the state after steps.start - 1 + i steps. The arrays grow as later steps are asked for.
        self._counts = np.array([[p.count - p.last for p in start], [p.count for p in start]], np.int64)
        self._owed = np.array([[p.owed for p in start]] * 2, np.int64)
        self._known = 2

    @property
    def first_step(self) -> int:
        """How many steps were done when it was made."""
        return self._steps.start

    def progress(self, step: int) -> list[Progress]:
        """Returns each source's progress once so many steps are done."""
        row = self._row_of(step)
        counts = self._counts[row]
        last = counts - self._counts[row - 1]
        sources = zip(self._seeds, counts.tolist(), last.tolist(), self._owed[row].tolist(), strict=True)
        return [Progress(*source) for source in sources]

    def sample(self, positions: np.ndarray) -> Samples:
        steps, rows = np.divmod(positions, self._batch_size)
        distinct, inverse = np.unique(steps, return_inverse=True)
        self._row_of(int(distinct[-1]) + 1)  # This extends the arrays through the last of these steps.
        before = self._counts[distinct - self._steps.start + 1]
        given = self._counts[distinct - self._steps.start + 2] - before
        ends = given.cumsum(1)
        # The places of a step are those of the first source, then of the second, and so on.
        inverse = inverse.reshape(positions.shape)
        places = self._places(distinct)[inverse, rows]
        sources = (places[..., None] >= ends[inverse]).sum(-1)
        in_source = before[inverse, sources] + places - (ends - given)[inverse, sources]
        indices = np.empty_like(in_source)
        for number in np.unique(sources).tolist():
            chosen = sources == number
            indices[chosen] = shuffled(in_source[chosen], self._sizes[number], self._seeds[number])
        return Samples(sources, indices, in_source)

    def _places(self, steps: np.ndarray) -> np.ndarray:
        """Returns each row's place in these steps. Rows are shuffled, so that each host and micro-batch gets a mix."""
        rows = np.arange(self._batch_size, dtype=np.uint64)
        if len(self._sizes) == 1:
            return np.tile(rows.astype(np.int64), (len(steps), 1))
        keys = hashed(hashed(np.full(len(steps), self._seed + 2, np.uint64)) + steps.astype(np.uint64))
        return np.argsort(hashed(keys[:, None] + rows), axis=1, kind="stable")

    def _row_of(self, step: int) -> int:
        """Returns the row of the arrays that has the state after so many steps, and computes it if need be."""
        row = step - self._steps.start + 1
        assert 0 < row <= len(self._steps) + 1
        if row >= self._known:
            with self._lock:
                while row >= self._known:
                    self._extend()
        return row

    def _extend(self) -> None:
        """Computes the rows of the next block of steps."""
        first = self._steps.start + self._known - 2
        steps = np.arange(first, min(first + _BLOCK_STEPS, self._steps.stop))
        known, wanted = self._known, self._known + len(steps)
        if wanted > len(self._counts):
            self._counts = np.resize(self._counts, (2 * wanted, len(self._sizes)))
            self._owed = np.resize(self._owed, self._counts.shape)
        owed = self._owed[known - 1].tolist()
        all_given, all_owed = [], []
        for shares in _shares(self._weights(steps), self._batch_size).tolist():
            given, owed = _deal(owed, shares, self._batch_size)
            all_given.append(given)
            all_owed.append(owed)
        self._counts[known:wanted] = self._counts[known - 1] + np.cumsum(all_given, 0)
        self._owed[known:wanted] = all_owed
        self._known = wanted


def _shares(weights: np.ndarray, batch_size: int) -> np.ndarray:
    """Returns each source's share of each step, in parts of an example. Those of a step add up to the batch."""
    running = weights.cumsum(1)
    ends = np.round(running / running[:, -1:] * (batch_size * _ONE)).astype(np.int64)
    return np.diff(ends, axis=1, prepend=0)


def _deal(owed_before: list[int], shares: list[int], batch_size: int) -> tuple[list[int], list[int]]:
    """Returns how many of a step's rows each source gets, and what it is owed afterwards."""
    owed = [before + share for before, share in zip(owed_before, shares, strict=True)]
    claims = [amount if share else amount - _HANDICAP for amount, share in zip(owed, shares, strict=True)]
    given = [max(claim // _ONE, 0) for claim in claims]
    sources = range(len(given))

    def unmet(source: int) -> int:
        return claims[source] - given[source] * _ONE

    for _ in range(batch_size - sum(given)):
        given[max(sources, key=unmet)] += 1
    for _ in range(sum(given) - batch_size):
        given[min((source for source in sources if given[source]), key=unmet)] -= 1
    return given, [amount - count * _ONE for amount, count in zip(owed, given, strict=True)]
