"""Attention, by the fastest means that the mesh's devices have."""

import contextlib
import functools
import math

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AbstractMesh, PartitionSpec

from elf.kernels import fused_attention, sharding
from elf.kernels.fused_attention import Segments
from elf.mesh import BATCH_AXES

_MASKED_SCORE = -1e30  # It is finite, so that a query without any key gives no NaN.
_CAUSAL_SCOPE = "causal_attention"  # elf counts half of the FLOPs in a scope of this name.


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    causal: bool = False,
    mask: jax.Array | None = None,
    segments: jax.Array | None = None,
) -> jax.Array:
    """Returns dot-product attention over `[B, T, heads, width]`.

    `k` and `v` may have fewer heads, each of which serves a group of consecutive heads of `q`.
    `mask` `[B, keys]` marks the keys that may be read.
    `segments` `[B, T]` gives each token a number from 0, and a token reads only those with its own number.
    """
    mesh = sharding.mesh_of(q)
    kernel = fused_attention.choose(mesh, q, k)
    ids = _segment_ids(q, k, mask, segments)
    with jax.named_scope(_CAUSAL_SCOPE) if causal else contextlib.nullcontext():
        if kernel:
            return _on_each_device(kernel, mesh, q, k, v, ids, causal=causal)
        allowed = ids.to_mask() if ids else None
        if q.shape[2] == k.shape[2]:
            attended = jax.nn.dot_product_attention(q, k, v, mask=allowed, is_causal=causal, implementation="xla")
        else:
            attended = _attend_in_groups(q, k, v, allowed, causal=causal)
        return checkpoint_name(attended, fused_attention.OUTPUT_NAME)


def _attend_in_groups(
    q: jax.Array, k: jax.Array, v: jax.Array, allowed: jax.Array | None, *, causal: bool
) -> jax.Array:
    """Returns grouped-query attention.

    The heads of a group are treated as more queries. With JAX's own version, XLA copies the scores between layouts.
    """
    rows, queries, heads, width = q.shape
    _, keys, kv_heads, _ = k.shape
    by_group = q.swapaxes(1, 2).reshape(rows, kv_heads, -1, width)
    scores = jnp.einsum("bhqd,bhkd->bhqk", by_group, k.swapaxes(1, 2), preferred_element_type=jnp.float32)
    is_read = jnp.tri(queries, keys, dtype=bool) if causal else jnp.ones((queries, keys), bool)
    if allowed is not None:
        is_read &= allowed
    is_read = jnp.tile(is_read, (heads // kv_heads, 1))
    weights = jax.nn.softmax(jnp.where(is_read, scores / math.sqrt(width), _MASKED_SCORE)).astype(v.dtype)
    attended = jnp.einsum("bhqk,bhkd->bhqd", weights, v.swapaxes(1, 2))
    return attended.reshape(rows, heads, queries, width).swapaxes(1, 2)


def _segment_ids(q: jax.Array, k: jax.Array, mask: jax.Array | None, segments: jax.Array | None) -> Segments | None:
    """Puts both kinds of mask in the form that kernels take. A masked key is in no query's segment."""
    if mask is None and segments is None:
        return None
    if segments is None:
        ids = Segments.single(q, k)
    else:
        segments = segments.astype(jnp.int32)
        ids = Segments(queries=segments, keys=segments)
    if mask is None:
        return ids
    return ids._replace(keys=jnp.where(mask, ids.keys, fused_attention.NO_SEGMENT))


def _on_each_device(
    kernel: fused_attention.Kernel,
    mesh: AbstractMesh,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    ids: Segments | None,
    *,
    causal: bool,
) -> jax.Array:
    """Gives each device its own rows and heads, since the compiler cannot split a kernel."""
    call = functools.partial(fused_attention.padded, kernel, causal=causal)
    if not mesh.auto_axes:  # This is already one device's part.
        return call(q, k, v, ids)
    rows = sharding.axes_that_split(mesh, len(q), BATCH_AXES)
    heads = sharding.axes_that_split(mesh, q.shape[2], ("tensor",))
    # Devices that share a group of heads each get a copy of its keys and values.
    copies = math.lcm(k.shape[2], sharding.count(mesh, heads)) // k.shape[2]
    k, v = jnp.repeat(k, copies, 2), jnp.repeat(v, copies, 2)
    by_head = PartitionSpec(rows, None, heads)
    in_specs = by_head, by_head, by_head, PartitionSpec(rows)
    return sharding.on_each(mesh, call, in_specs, by_head)(q, k, v, ids)
