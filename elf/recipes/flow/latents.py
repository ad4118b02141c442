"""Computes a row's latents with the frozen encoder, either in the step or once for the cache."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from elf.recipes.flow import rows, t5
from elf.recipes.flow.options import Options
from elf.recipes.flow.rows import Batch

_CACHE_BATCH_SIZE = 32


def masks(batch: Batch) -> tuple[jax.Array, jax.Array]:
    """Returns two masks `[B, S]`: the positions before the padding, and the positions of the condition."""
    positions = jnp.arange(batch["ids"].shape[1])
    return positions < batch["length"][:, None], positions < batch["given"][:, None]


def of(options: Options, encoder: Any, batch: Batch, drop: jax.Array) -> jax.Array:
    """Returns the normalised latents `[B, S, D]`. Where `drop` is set, the target is encoded without its condition."""
    if "latents" in batch:
        cached: jax.Array = batch["latents"]
        dropped: jax.Array = batch.get("latents_dropped", cached)
        return jnp.where(drop[:, None, None], dropped, cached).astype(jnp.float32)
    valid, given = masks(batch)
    hidden = t5.encode(encoder, batch["ids"], t5.readable(valid, given, drop))
    return (hidden.astype(jnp.float32) - options.latent_mean) / options.latent_std


def added(options: Options, encoder: Any, examples: Iterator[Batch], *, train: bool) -> Iterator[Batch]:
    """Yields each example with its latents. If training may drop its condition, it gets those latents too."""
    encoder = jax.device_put(encoder)
    encode = jax.jit(functools.partial(of, options))
    drops = {"latents": np.full(_CACHE_BATCH_SIZE, False)}
    if train and options.label_drop_prob:
        drops["latents_dropped"] = np.full(_CACHE_BATCH_SIZE, True)
    for batch_rows, batch in rows.batches(examples, _CACHE_BATCH_SIZE):
        encoded = {name: np.asarray(encode(encoder, batch, drop), np.float16) for name, drop in drops.items()}
        for index, row in enumerate(batch_rows):
            yield row | {name: latents[index] for name, latents in encoded.items()}
