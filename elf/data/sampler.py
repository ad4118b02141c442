"""The order of the training examples. A lone source is a mixture of one.

Each source goes through shuffled epochs. At each step, every source is owed its share of the batch, and the rows go to
those that are owed most. So no source is ever more than about one example from its exact share. The sums are integers,
and the same on every machine. Changing any of this changes every run, and breaks the resume of stored ones.
"""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self, TypedDict

import numpy as np

_ROUNDS = 8
_ONE = 2**32  # What is owed is counted in this many parts of an example.
# A source whose weight has gone to 0 gets what it is still owed only if another would otherwise be far ahead.
_HANDICAP = _ONE * 9 // 10
# Steps are sampled in blocks. For one small batch, the shuffle would cost more than reading the rows.
_BLOCK_EXAMPLES = 16384
_BLOCK_STEPS = 256
_MOST_STEPS_SUMMED = 2**20
_STEPS_SUMMED_AT_ONCE = 2**12

Weights = Callable[[np.ndarray], np.ndarray]
"""Takes steps, counted from 0, and gives `[steps, sources]`."""


class Position(TypedDict):
    """How far one source has got."""

    seed: int
    """The seed of its shuffle and its transforms."""
    count: int
    """How many examples it has given."""
    owed: int
    """How far it is behind its exact share, in parts of an example."""


class State(TypedDict):
    """All that decides the examples to come, besides the config. Checkpoints store it."""

    step: int
    sources: dict[str, Position]
    """A lone source has the empty name."""
    last: dict[str, int]
    """How many rows each source had in that step, in the order that they were listed. It is empty if unknown."""


class Samples(NamedTuple):
    """The examples in some rows of a batch. Each array has a value for each row."""

    sources: np.ndarray
    """The number of each example's source."""
    indices: np.ndarray
    """Each example's index in that source."""
    positions: np.ndarray
    """How many examples its source had given before each. These seed the random transforms."""
    seeds: Sequence[int] = ()
    """Each source's seed. Without them, all have the run's own."""

    @classmethod
    def at(cls, indices: np.ndarray) -> Self:
        """Returns these examples of the first source, each at the position of its own index."""
        return cls(np.zeros_like(indices), indices, indices)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampler:
    """A pure function from a state to the next examples. Any thread may use it."""

    sizes: Mapping[str, int]
    """How many examples each source has, by its name."""
    weights: Weights
    batch_size: int
    seed: int

    def samples(self, state: State, stop: int, rows: np.ndarray, wanted: range) -> Iterator[tuple[Samples, State]]:
        """Yields these `rows` of each `wanted` step between the state's and `stop`, and the state after that step."""
        states = self._states(state, stop)
        block_steps = int(np.clip(_BLOCK_EXAMPLES // self.batch_size, 1, _BLOCK_STEPS))
        while block := list(itertools.islice(states, block_steps)):
            if chosen := [after for after in block if after["step"] - 1 in wanted]:
                yield from zip(self.samples_before(chosen, rows), chosen, strict=True)

    def samples_before(self, states: Sequence[State], rows: np.ndarray) -> list[Samples]:
        """Returns these `rows` of the step that led to each state. All the states must have the same sources."""
        names = list(states[0]["last"])
        given = np.array([list(state["last"].values()) for state in states], np.int64)
        counts = np.array([[state["sources"][name]["count"] for name in names] for state in states], np.int64)
        # The places of a step are those of the first source, then of the second, and so on.
        ends = given.cumsum(1)
        places = self._places(np.array([state["step"] - 1 for state in states]), len(names))[:, rows]
        sources = (places[..., None] >= ends[:, None]).sum(-1)
        positions = places + np.take_along_axis(counts - ends, sources, 1)

        seeds = [states[0]["sources"][name]["seed"] for name in self.sizes]
        numbers = np.array([list(self.sizes).index(name) for name in names])[sources]
        indices = np.empty_like(positions)
        for number, size in enumerate(self.sizes.values()):
            chosen = numbers == number
            indices[chosen] = shuffled(positions[chosen], size, seeds[number])
        return [Samples(*of_step, seeds) for of_step in zip(numbers, indices, positions, strict=True)]

    def expected_counts(self, state: State, stop: int) -> dict[str, float]:
        """Returns how many examples each source will have given at step `stop`, to within two.

        Those of a very long run are estimated.
        """
        steps = range(state["step"], stop)
        summed = steps[:: 1 + len(steps) // _MOST_STEPS_SUMMED]
        shares = np.zeros(len(self.sizes))
        for start in range(0, len(summed), _STEPS_SUMMED_AT_ONCE):
            weights = self.weights(np.array(summed[start : start + _STEPS_SUMMED_AT_ONCE], np.int64))
            shares += (weights / weights.sum(1, keepdims=True)).sum(0)
        to_come = shares * self.batch_size * len(steps) / max(len(summed), 1)
        return {name: state["sources"][name]["count"] + more for name, more in zip(self.sizes, to_come, strict=True)}

    def _states(self, state: State, stop: int) -> Iterator[State]:
        """Yields the state after each further step."""
        for start in range(state["step"], stop, _BLOCK_STEPS):
            steps = np.arange(start, min(start + _BLOCK_STEPS, stop), dtype=np.int64)
            for shares in _shares(self.weights(steps), self.batch_size).tolist():
                state = _next_state(state, shares, self.batch_size)
                yield state

    def _places(self, steps: np.ndarray, sources: int) -> np.ndarray:
        """Returns each row's place in these steps. Rows are shuffled, so that each host and micro-batch gets a mix."""
        rows = np.arange(self.batch_size, dtype=np.uint64)
        if sources == 1:
            return np.tile(rows.astype(np.int64), (len(steps), 1))
        keys = hashed(hashed(np.full(len(steps), self.seed + 2, np.uint64)) + steps.astype(np.uint64))
        return np.argsort(hashed(keys[:, None] + rows), axis=1, kind="stable")


def first_state(
    names: Sequence[str], seed: int, batch_size: int, saved: State | None, renamed: Mapping[str, str], *, is_fork: bool
) -> State:
    """Returns the state of a new run, or of one that goes on from the `saved` state.

    `renamed` has the present name of each saved source that goes on. Any other source starts anew.
    """
    saved = saved or State(step=0, sources={}, last={})
    earlier = {name: saved["sources"][old].copy() for old, name in renamed.items()}
    last = {renamed[old]: rows for old, rows in saved["last"].items() if old in renamed}
    has_same_batches = len(earlier) == len(saved["sources"]) and sum(last.values()) == batch_size
    if not has_same_batches:
        last = {}
    if is_fork and not has_same_batches:  # Any other fork goes on exactly as its run did.
        for position in earlier.values():
            position["owed"] = 0

    def anew(name: str) -> Position:
        if not name:  # It stands where a run on it alone would be.
            return Position(seed=seed, count=saved["step"] * batch_size, owed=0)
        # The first source of a new run has the run's own seed, so a list of one is the same run as that source alone.
        is_first = name == names[0] and not earlier
        return Position(seed=seed if is_first else _seed_for(seed, name), count=0, owed=0)

    return State(step=saved["step"], sources={name: earlier.get(name) or anew(name) for name in names}, last=last)


def shuffled(positions: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Returns the index of the example at each position. Each epoch is its own permutation of the indices."""
    epochs, indices = np.divmod(positions.astype(np.uint64).ravel(), np.uint64(size))
    keys = hashed(hashed(np.full_like(epochs, seed) + 1) + epochs)
    # Permute the next power of two, and walk on from any index that lands beyond the data.
    bits = max(2, (size - 1).bit_length())
    outside = np.ones(len(indices), bool)
    while outside.any():
        indices[outside] = _feistel(indices[outside], keys[outside], bits)
        outside = indices >= size
    return indices.astype(np.int64).reshape(positions.shape)


def _feistel(values: np.ndarray, keys: np.ndarray, bits: int) -> np.ndarray:
    """Applies a keyed bijection to numbers of `bits` bits. Each round scrambles one half by a hash of the other."""
    widths = bits // 2, bits - bits // 2
    halves = [values >> widths[1], values & (2 ** widths[1] - 1)]
    for number in range(_ROUNDS):
        side = number % 2
        halves[side] ^= hashed(keys + halves[1 - side] * _ROUNDS + number) & (2 ** widths[side] - 1)
    return halves[0] << widths[1] | halves[1]


def hashed(x: np.ndarray) -> np.ndarray:
    """Returns SplitMix64's output function (Steele, Lea and Flood, 2014). uint64 arithmetic wraps."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> shift)) * np.uint64(factor)
    return x ^ (x >> 31)


def _seed_for(run_seed: int, name: str) -> int:
    """Returns a seed of a source's own, so that two sources of one size are not shuffled alike."""
    return int.from_bytes(hashlib.sha256(f"{run_seed} {name}".encode()).digest()[:4]) % 2**31


def _shares(weights: np.ndarray, batch_size: int) -> np.ndarray:
    """Returns each source's share of each step, in parts of an example. Those of a step add up to the batch."""
    running = weights.cumsum(1)
    ends = np.round(running / running[:, -1:] * (batch_size * _ONE)).astype(np.int64)
    return np.diff(ends, axis=1, prepend=0)


def _next_state(state: State, shares: list[int], batch_size: int) -> State:
    if len(shares) == 1:  # There is nothing to deal, and a tiny model's step would notice the time that it takes.
        ((name, position),) = state["sources"].items()
        moved: Position = {**position, "count": position["count"] + batch_size}
        return {"step": state["step"] + 1, "sources": {name: moved}, "last": {name: batch_size}}
    owed = [position["owed"] + share for position, share in zip(state["sources"].values(), shares, strict=True)]
    given = _deal(owed, shares, batch_size)
    sources: dict[str, Position] = {
        name: {"seed": position["seed"], "count": position["count"] + rows, "owed": amount - rows * _ONE}
        for (name, position), rows, amount in zip(state["sources"].items(), given, owed, strict=True)
    }
    return {"step": state["step"] + 1, "sources": sources, "last": dict(zip(sources, given, strict=True))}


def _deal(owed: list[int], shares: list[int], batch_size: int) -> list[int]:
    """Returns how many of a step's rows each source gets. `owed` includes their `shares` of this step."""
    claims = [amount if share else amount - _HANDICAP for amount, share in zip(owed, shares, strict=True)]
    given = [max(claim // _ONE, 0) for claim in claims]
    sources = range(len(given))

    def unmet(source: int) -> int:
        return claims[source] - given[source] * _ONE

    for _ in range(batch_size - sum(given)):
        given[max(sources, key=unmet)] += 1
    for _ in range(sum(given) - batch_size):
        given[min((source for source in sources if given[source]), key=unmet)] -= 1
    return given
