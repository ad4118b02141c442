"""The order of a mixture's examples.

At each step, every source is owed its share of the batch, and the rows go to those that are owed most. So no source
is ever more than about one example from its exact share. The sums are integers, and the same on every machine.
Changing any of this changes every mixture, and breaks the resume of stored ones.
"""

import functools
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
_BLOCKS_KEPT = 64  # The loader's threads ask for steps that lie a few thousand apart.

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


class _State(NamedTuple):
    """How many examples each source has given, and what it is owed. The sources are the last axis."""

    counts: np.ndarray
    owed: np.ndarray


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
        self._counts_a_step_earlier = np.array([p.count - p.last for p in start], np.int64)
        first = _State(np.array([p.count for p in start], np.int64), np.array([p.owed for p in start], np.int64))
        # Only the state at the start of each block is kept for good. Any other step is computed from one of those.
        self._block_starts = [first]
        self._block = functools.lru_cache(_BLOCKS_KEPT)(self._compute_block)

    @property
    def first_step(self) -> int:
        """How many steps were done when it was made."""
        return self._steps.start

    def progress(self, step: int) -> list[Progress]:
        """Returns each source's progress once so many steps are done."""
        counts, owed = self._state_after(step)
        last = counts - self._state_after(step - 1).counts
        sources = zip(self._seeds, counts.tolist(), last.tolist(), owed.tolist(), strict=True)
        return [Progress(*source) for source in sources]

    def sample(self, positions: np.ndarray) -> Samples:
        steps, rows = np.divmod(positions, self._batch_size)
        distinct, inverse = np.unique(steps, return_inverse=True)
        pairs = [(self._state_after(step).counts, self._state_after(step + 1).counts) for step in distinct.tolist()]
        before, after = np.stack(pairs, 1)
        given = after - before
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

    def _state_after(self, step: int) -> _State:
        """Returns the state once so many steps are done."""
        done = step - self._steps.start
        assert -1 <= done <= len(self._steps)
        if done == -1:
            return self._block_starts[0]._replace(counts=self._counts_a_step_earlier)
        if done == 0:
            return self._block_starts[0]
        number, row = divmod(done - 1, _BLOCK_STEPS)
        with self._lock:
            while number >= len(self._block_starts):
                counts, owed = self._block(len(self._block_starts) - 1)
                self._block_starts.append(_State(counts[-1].copy(), owed[-1].copy()))
            counts, owed = self._block(number)
        return _State(counts[row], owed[row])

    def _compute_block(self, number: int) -> _State:
        """Returns the state after each step of a block."""
        steps = np.array(self._steps[number * _BLOCK_STEPS :][:_BLOCK_STEPS], np.int64)
        start = self._block_starts[number]
        owed = start.owed.tolist()
        all_given, all_owed = [], []
        for shares in _shares(self._weights(steps), self._batch_size).tolist():
            given, owed = _deal(owed, shares, self._batch_size)
            all_given.append(given)
            all_owed.append(owed)
        return _State(start.counts + np.cumsum(all_given, 0), np.array(all_owed, np.int64))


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
