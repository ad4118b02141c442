"""Continues a text one token at a time, with a cache of keys and values."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from elf.recipes.text.devices import collected
from elf.recipes.text.head import logits
from elf.recipes.text.transformer import Shape, Transformer


class Choice(NamedTuple):
    """How a token is drawn."""

    temperature: float
    top_k: int
    vocabulary: int
    """The number of real tokens. Higher ids only pad the model's tables."""

    def draw(self, key: jax.Array, scores: jax.Array) -> jax.Array:
        top_scores, top_ids = jax.lax.top_k(scores[: self.vocabulary], min(self.top_k, self.vocabulary))
        rank = jax.random.categorical(key, top_scores / self.temperature) if self.temperature else 0
        return top_ids[rank]


def generate(shape: Shape, params: Any, key: jax.Array, ids: np.ndarray, length: int, choice: Choice) -> np.ndarray:
    """Returns `length` new ids for each row of `ids`. When the context is full, it continues from the later half."""
    prompt_length = ids.shape[1]
    while remaining := prompt_length + length - ids.shape[1]:
        is_first_window = ids.shape[1] == prompt_length
        max_kept = shape.context if is_first_window else (shape.context + 1) // 2
        kept = min(ids.shape[1], max_kept)
        room = shape.context + 1 - kept
        stop = kept + min(remaining, room)
        offset = ids.shape[1] - kept
        window = np.pad(ids[:, -kept:], ((0, 0), (0, room)))
        window = collected(_fill(shape, choice, params, key, window, kept, stop, offset))
        ids = np.concatenate([ids, window[:, kept:stop]], 1)
    return ids[:, prompt_length:]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _fill(
    shape: Shape, choice: Choice, params: Any, key: jax.Array, window: Any, start: int, stop: int, offset: int
) -> jax.Array:
    """Returns the window with new tokens at positions `start` to `stop`. It begins `offset` ids into the text."""
    forward = functools.partial(Transformer(shape).apply, {"params": params})
    dtype = params["tokens"]["embedding"].dtype
    empty = jnp.zeros((shape.layers, len(window), shape.context, *shape.kv_shape), dtype)

    def add_token(position: Any, carry: Any) -> Any:
        window, cache = carry
        previous = jax.lax.dynamic_slice_in_dim(window, position - 1, 1, 1)
        features, cache = forward(previous, cache, position - 1)
        position_key = jax.random.fold_in(key, offset + position)
        row_keys = jax.vmap(jax.random.fold_in, (None, 0))(position_key, jnp.arange(len(window)))
        tokens = jax.vmap(choice.draw)(row_keys, logits(params, features[:, 0]))
        return window.at[:, position].set(tokens), cache

    _, cache = forward(window[:, :-1], (empty, empty))
    window, _ = jax.lax.fori_loop(start, stop, add_token, (window, cache))
    return window
