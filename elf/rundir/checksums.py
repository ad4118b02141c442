"""Checks on the values of arrays. They give the same result under any sharding, and move no array to the host."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from elf.cluster.sharding import to_host
from elf.rundir import upgrade

_HOST_BLOCK = 2**16  # NumPy works on this many values at a time, which stay in the processor's cache.

Terms = Callable[[Any, Any], list[Any]]
"""Takes words and their indices, as uint32 arrays of NumPy or JAX, and returns the terms of each sum."""


def checksums(arrays: Mapping[str, Any]) -> dict[str, str]:
    """Returns 64 bits for each array, as 16 hexadecimal digits. Any one changed word is sure to change them."""
    return {name: f"{first:08x}{second:08x}" for name, (first, second) in _word_sums(arrays, _mixed).items()}


def checksums_like(arrays: Mapping[str, Any], stored: Mapping[str, str | int]) -> dict[str, str | int]:
    """Returns each array's checksum by the formula of its stored one."""
    old = {name: array for name, array in arrays.items() if isinstance(stored[name], int)}
    old_sums = {name: total for name, (total,) in _word_sums(old, upgrade.checksum_terms).items()}
    return {**old_sums, **checksums({name: array for name, array in arrays.items() if name not in old})}


def _word_sums(arrays: Mapping[str, Any], terms: Terms) -> dict[str, list[int]]:
    """Returns each array's sums of these terms modulo 2^32, which do not depend on the order of adding."""
    sums = {
        name: _on_device(array, terms) if _needs_device(array) else _on_host(np.asarray(array), terms)
        for name, array in arrays.items()
    }
    return {name: lanes.tolist() for name, lanes in to_host(sums).items()}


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


def _mixed(words: Any, indices: Any) -> list[Any]:
    """Mixes each word with its index by MurmurHash3's finalizer, so that no two changes cancel but by chance."""
    mixed = indices * np.uint32(0x9E3779B9)
    mixed ^= words
    mixed ^= mixed >> 16
    mixed *= np.uint32(0x85EBCA6B)
    mixed ^= mixed >> 13
    mixed *= np.uint32(0xC2B2AE35)
    mixed ^= mixed >> 16
    return [mixed, mixed * (mixed ^ indices)]


@functools.partial(jax.jit, static_argnums=1)
def _on_device(array: jax.Array, terms: Terms) -> jax.Array:
    words = jnp.atleast_1d(array).view(_word_type(array.dtype)).astype(jnp.uint32)
    indices = jnp.zeros((), jnp.uint32)
    for axis, size in enumerate(words.shape):  # A reshape could gather the shards.
        indices = indices * jnp.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, words.shape, axis)
    return jnp.stack([lane.sum(dtype=jnp.uint32) for lane in terms(words, indices)])


def _on_host(array: np.ndarray, terms: Terms) -> np.ndarray:
    words = np.ascontiguousarray(array).reshape(-1).view(_word_type(array.dtype))
    places = np.arange(min(len(words), _HOST_BLOCK), dtype=np.uint32)
    sums = []
    for start in range(0, max(len(words), 1), _HOST_BLOCK):
        block = words[start : start + _HOST_BLOCK].astype(np.uint32, copy=False)
        indices = places[: len(block)] + np.uint32(start % 2**32)
        sums.append([lane.sum(dtype=np.uint32) for lane in terms(block, indices)])
    return np.array(sums).sum(0, dtype=np.uint32)
