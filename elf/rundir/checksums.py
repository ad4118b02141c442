"""Checks on the values of arrays. They give the same result under any sharding, and move no array to the host."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_HOST_BLOCK = 2**20  # NumPy works on this many values at a time, so that it needs little memory.


def checksums(arrays: Mapping[str, Any]) -> dict[str, int]:
    """Returns sum(word x (2 x index + 1)) modulo 2^32. The factors are odd, so any one changed word changes it."""
    sums = {name: _on_device(a) if _needs_device(a) else _on_host(np.asarray(a)) for name, a in arrays.items()}
    return {name: int(value) for name, value in jax.device_get(sums).items()}


def not_finite(arrays: Mapping[str, Any]) -> list[str]:
    """Returns the names of the arrays that hold a NaN or an infinity."""
    flags = {
        name: _is_finite(a) if _needs_device(a) else _is_finite_on_host(np.asarray(a)) for name, a in arrays.items()
    }
    return [name for name, is_finite in jax.device_get(flags).items() if not is_finite]


@jax.jit
def _is_finite(array: jax.Array) -> jax.Array:
    return jnp.isfinite(array).all()


def _is_finite_on_host(array: np.ndarray) -> bool:
    values = array.reshape(-1)
    return all(np.isfinite(values[start : start + _HOST_BLOCK]).all() for start in range(0, len(values), _HOST_BLOCK))


def _needs_device(array: Any) -> bool:
    """A whole array in the CPU's memory is summed by NumPy, which has nothing to compile."""
    if not isinstance(array, jax.Array):
        return False
    is_on_cpu = next(iter(array.devices())).platform == "cpu"
    return not (is_on_cpu and array.is_fully_replicated)


def _word_type(dtype: Any) -> np.dtype:
    return np.dtype(f"uint{8 * min(dtype.itemsize, 4)}")


@jax.jit
def _on_device(array: jax.Array) -> jax.Array:
    words = jnp.atleast_1d(array).view(_word_type(array.dtype)).astype(jnp.uint32)
    index = jnp.zeros((), jnp.uint32)
    for axis, size in enumerate(words.shape):  # A reshape could gather the shards.
        index = index * jnp.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, words.shape, axis)
    return (words * (2 * index + 1)).sum(dtype=jnp.uint32)


def _on_host(array: np.ndarray) -> int:
    words = np.ascontiguousarray(array).reshape(-1).view(_word_type(array.dtype))
    total = 0
    factors = 2 * np.arange(min(len(words), _HOST_BLOCK), dtype=np.uint32) + 1
    for start in range(0, len(words), _HOST_BLOCK):
        block = words[start : start + _HOST_BLOCK].astype(np.uint32, copy=False)
        total += int(block @ factors[: len(block)]) + 2 * start * int(block.sum(dtype=np.uint32))
    return total % 2**32
