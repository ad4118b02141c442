"""A decoder-only transformer. Its defaults are GPT-2's layout without biases, as in nanoGPT."""

import dataclasses
import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import linen

from elf.recipes.text import remat
from elf.recipes.text.attention import attend, rotate
from elf.recipes.text.dense import Dense
from elf.recipes.text.devices import by_rows, sharded
from elf.recipes.text.remat import Remat

Cache = tuple[jax.Array, jax.Array]
"""Keys and values, each `[layers, B, context, kv heads, head width]`. A block sees them without the first axis."""

# Input and output projections are sharded in opposite ways, so that each half of a block needs only one reduction.
_INPUT_AXES = ("fsdp", "tensor")
_OUTPUT_AXES = ("tensor", "fsdp")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shape:
    vocabulary: int
    context: int
    layers: int
    heads: int
    kv_heads: int | None = None
    width: int
    mlp_width: int
    activation: Literal["gelu", "gelu_tanh", "swiglu"] = "gelu"
    norm: Literal["layer", "rms"] = "layer"
    positions: Literal["learned", "rope"] = "learned"
    bias: bool = False
    tied: bool = True
    dropout: float = 0.0
    scan: bool = False
    remat: Remat = False

    @property
    def kv_shape(self) -> tuple[int, int]:
        """The heads and the width of one token's keys, and of its values."""
        return self.kv_heads or self.heads, self.width // self.heads


def _normal(axes: tuple[str | None, ...], stddev: float = 0.02) -> Any:
    return linen.with_partitioning(linen.initializers.normal(stddev), axes)


def _norm(shape: Shape, name: str) -> linen.Module:
    if shape.norm == "rms":
        return linen.RMSNorm(1e-5, name=name)
    return linen.LayerNorm(1e-5, use_bias=shape.bias, name=name)


def _positions_within(segments: jax.Array) -> jax.Array:
    """Returns each token's position in its own segment, `[B, T]`."""
    places = jnp.arange(segments.shape[1])
    is_first = segments != jnp.roll(segments, 1, axis=1)
    return places - jax.lax.cummax(jnp.where(is_first, places, 0), axis=1)


class Block(linen.Module):
    shape: Shape
    train: bool

    @linen.compact
    def __call__(
        self, x: jax.Array, cache: Cache | None, start: Any, segments: jax.Array | None
    ) -> tuple[jax.Array, Cache | None]:
        shape = self.shape
        positions = start + jnp.arange(x.shape[1]) if segments is None else _positions_within(segments)
        dense_in = functools.partial(Dense, use_bias=shape.bias, kernel_init=_normal(_INPUT_AXES))
        output_init = _normal(_OUTPUT_AXES, 0.02 / math.sqrt(2 * shape.layers))
        dense_out = functools.partial(Dense, shape.width, use_bias=shape.bias, kernel_init=output_init)
        dropout = linen.Dropout(shape.dropout, deterministic=not self.train)

        y = _norm(shape, "attention_norm")(x)
        kv_heads, head_width = shape.kv_shape
        by_head = (*x.shape[:2], -1, head_width)
        q = dense_in(shape.width, name="query")(y).reshape(by_head)
        k = dense_in(kv_heads * head_width, name="key")(y).reshape(by_head)
        v = dense_in(kv_heads * head_width, name="value")(y).reshape(by_head)
        if shape.positions == "rope":
            q, k = rotate(q, positions), rotate(k, positions)
        if cache:
            cache = (
                jax.lax.dynamic_update_slice_in_dim(cache[0], k, start, 1),
                jax.lax.dynamic_update_slice_in_dim(cache[1], v, start, 1),
            )
        if cache and x.shape[1] == 1:
            is_filled = jnp.arange(cache[0].shape[1])[None] <= start
            y = attend(q, *cache, mask=is_filled)
        else:
            y = attend(q, k, v, causal=True, segments=segments)
        x += dropout(dense_out(name="out")(y.reshape(x.shape)))

        y = _norm(shape, "mlp_norm")(x)
        up = dense_in(shape.mlp_width, name="up")(y)
        if shape.activation == "swiglu":
            y = linen.silu(dense_in(shape.mlp_width, name="gate")(y)) * up
        else:
            y = linen.gelu(up, approximate=shape.activation == "gelu_tanh")
        x += dropout(dense_out(name="down")(y))
        return by_rows(x), cache


class Transformer(linen.Module):
    """Maps ids to features. `logits` is a separate step, so that a loss need not hold all the logits at once."""

    shape: Shape

    @linen.compact
    def __call__(
        self,
        ids: jax.Array,
        cache: Cache | None = None,
        start: Any = 0,
        *,
        segments: jax.Array | None = None,
        train: bool = False,
    ) -> tuple[jax.Array, Cache | None]:
        """Returns the features and the updated cache.

        With a cache, `ids` is either a whole text, or one token at the position `start`.
        With `segments` `[B, T]`, a token attends only to those that have its own number, and each run of one
        number starts at position 0.
        """
        shape = self.shape
        embedding_axes = ("tensor" if shape.vocabulary % 64 == 0 else None, "fsdp")
        tokens = linen.Embed(shape.vocabulary, shape.width, embedding_init=_normal(embedding_axes), name="tokens")
        # Without the constraint, XLA adds the lookup's gradient into a tied head's, in such a way that it must sum
        # the head's between the devices in every micro-batch.
        x = by_rows(jnp.take(sharded(tokens.embedding, (embedding_axes[0], None)), ids, 0))
        if shape.positions == "learned":
            table = linen.Embed(shape.context, shape.width, embedding_init=_normal((None, "fsdp")), name="positions")
            if segments is None:
                # A lookup's gradient would be summed between the devices in every micro-batch, and a slice's is once.
                x += jax.lax.dynamic_slice_in_dim(table.embedding, start, ids.shape[1])
            else:
                x += by_rows(jnp.take(sharded(table.embedding, (None, None)), _positions_within(segments), 0))
        if not shape.tied:
            self.param("head", _normal(embedding_axes[::-1]), (shape.width, shape.vocabulary), unbox=False)
        x = by_rows(linen.Dropout(shape.dropout, deterministic=not train)(x))

        block: Any = Block
        if shape.remat:
            block = linen.remat(Block, prevent_cse=not shape.scan, policy=remat.policy(shape.remat))
        if shape.scan:
            scanned_blocks = linen.scan(
                block,
                variable_axes={"params": 0},
                split_rngs={"params": True, "dropout": True},
                in_axes=(0, linen.broadcast, linen.broadcast),
                length=shape.layers,
                metadata_params={linen.PARTITION_NAME: None},
            )
            x, cache = scanned_blocks(shape, train, name="blocks")(x, cache, start, segments)
        else:
            for layer in range(shape.layers):
                layer_cache: Any = (cache[0][layer], cache[1][layer]) if cache else None
                x, layer_cache = block(shape, train, name=f"blocks_{layer}")(x, layer_cache, start, segments)
                if cache:
                    cache = (cache[0].at[layer].set(layer_cache[0]), cache[1].at[layer].set(layer_cache[1]))
        return _norm(shape, "final_norm")(x), cache
