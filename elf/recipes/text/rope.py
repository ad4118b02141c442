"""Rotary positions (Su et al., 2021, "RoFormer"), and Llama 3's scaling of their frequencies."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

import elf

DEFAULT_BASE = 10_000.0


class RopeScaling(NamedTuple):
    """It slows down the channels that turn few times within the original context. The names are Hugging Face's."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: float

    @classmethod
    def parse(cls, given: Mapping[str, Any], key: str) -> Self:
        values = dict(given)
        kind = values.pop("rope_type", "llama3")
        if kind != "llama3":
            raise elf.ConfigError(f"the RoPE scaling {kind!r} is not implemented. The only one is llama3.", key)
        are_positive = all(type(value) in (int, float) and 0 < value < math.inf for value in values.values())
        if values.keys() != set(cls._fields) or not are_positive:
            names = ", ".join(cls._fields)
            raise elf.ConfigError(f"RoPE scaling needs a positive number for each of {names}. It has {values}.", key)
        if values["high_freq_factor"] <= values["low_freq_factor"]:
            raise elf.ConfigError(f"high_freq_factor must be above low_freq_factor, and this has {values}.", key)
        return cls(**values)

    def apply(self, frequencies: jax.Array) -> jax.Array:
        turns = frequencies * self.original_max_position_embeddings / (2 * math.pi)
        unscaled = jnp.clip((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor), 0, 1)
        return frequencies * (unscaled + (1 - unscaled) / self.factor)


def rotate(
    x: jax.Array, positions: jax.Array, base: float = DEFAULT_BASE, scaling: RopeScaling | None = None
) -> jax.Array:
    """Rotates the pairs of adjacent channels in `[B, T, heads, width]`, for the positions `[T]` or `[B, T]`."""
    frequencies = base ** (-jnp.arange(0, x.shape[-1], 2) / x.shape[-1])
    angles = positions[..., None, None] * (scaling.apply(frequencies) if scaling else frequencies)
    pairs = x.reshape(*x.shape[:-1], -1, 2)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = pairs[..., 0], pairs[..., 1]
    return jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape).astype(x.dtype)
