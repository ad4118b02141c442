"""The order of the examples. It is a pure function of the seed and the position, so there is nothing to save."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np

_ROUNDS = 8


class Samples(NamedTuple):
    """Which example stands at each of some positions in the stream. The three arrays have the same shape."""

    sources: np.ndarray
    """The number of each example's source."""
    indices: np.ndarray
    """Each example's index in that source."""
    positions: np.ndarray
    """How many examples its source had given before each. These seed the random transforms."""

    @classmethod
    def at(cls, indices: np.ndarray) -> Self:
        """Returns these examples of the first source, each at the position of its own index."""
        return cls(np.zeros_like(indices), indices, indices)


@dataclasses.dataclass(frozen=True)
class Sampler:
    """An endless stream of shuffled epochs of one source."""

    size: int
    seed: int

    def sample(self, positions: np.ndarray) -> Samples:
        return Samples(np.zeros_like(positions), shuffled(positions, self.size, self.seed), positions)


def shuffled(positions: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Returns the index of the example at each position. Each epoch is its own permutation of `range(size)`.

    Changing this changes every run, and breaks the resume of stored ones.
    """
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
