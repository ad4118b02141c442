"""The order of the examples: a pure function of the seed and the place in the stream, so there is nothing to save."""

import numpy as np

_ROUNDS = 8


def shuffled(places: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Places in the endless stream -> example indices. Each epoch is its own permutation of `range(size)`.

    Changing this changes every run, and breaks the resume of stored ones.
    """
    epochs, indices = np.divmod(places.astype(np.uint64).ravel(), np.uint64(size))
    keys = _hash(_hash(np.full_like(epochs, seed) + 1) + epochs)
    # Permute the next power of two, and walk on from any index that lands beyond the data.
    bits, outside = max(2, (size - 1).bit_length()), np.ones(len(indices), bool)
    while outside.any():
        indices[outside] = _feistel(indices[outside], keys[outside], bits)
        outside = indices >= size
    return indices.astype(np.int64).reshape(places.shape)


def _feistel(values: np.ndarray, keys: np.ndarray, bits: int) -> np.ndarray:
    """A keyed bijection on numbers of `bits` bits: each round scrambles one half by a hash of the other."""
    widths = bits // 2, bits - bits // 2
    halves = [values >> widths[1], values & (2 ** widths[1] - 1)]
    for number in range(_ROUNDS):
        side = number % 2
        halves[side] ^= _hash(keys + halves[1 - side] * _ROUNDS + number) & (2 ** widths[side] - 1)
    return halves[0] << widths[1] | halves[1]


def _hash(x: np.ndarray) -> np.ndarray:
    """SplitMix64's output function (Steele, Lea and Flood, 2014). uint64 arithmetic wraps."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> shift)) * np.uint64(factor)
    return x ^ (x >> 31)
