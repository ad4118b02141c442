"""Attention, by the fastest means that the mesh's devices have."""

import contextlib
import functools
import math

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AbstractMesh, PartitionSpec

from elf.recipes.text import devices, kernels
from elf.recipes.text.kernels import Segments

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
    mesh = devices.mesh_of(q)
    kernel = kernels.choose(mesh, q, k)
    ids = _segment_ids(q, k, mask, segments)
    with jax.named_scope(_CAUSAL_SCOPE) if causal else contextlib.nullcontext():
        if kernel:
            return _on_each_device(kernel, mesh, q, k, v, ids, causal=causal)
        allowed = ids.to_mask() if ids else None
        attended = jax.nn.dot_product_attention(q, k, v, mask=allowed, is_causal=causal, implementation="xla")
        return checkpoint_name(attended, kernels.OUTPUT_NAME)


def _segment_ids(q: jax.Array, k: jax.Array, mask: jax.Array | None, segments: jax.Array | None) -> Segments | None:
    """Puts both kinds of mask in the form that kernels take. A masked key is in no query's segment."""
    if mask is None and segments is None:
        return None
    ids = Segments.single(q, k) if segments is None else Segments(*[segments.astype(jnp.int32)] * 2)
    return ids if mask is None else ids._replace(keys=jnp.where(mask, ids.keys, kernels.NO_SEGMENT))


def _on_each_device(
    kernel: kernels.Kernel,
    mesh: AbstractMesh,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    ids: Segments | None,
    *,
    causal: bool,
) -> jax.Array:
    """Gives each device its own rows and heads, since the compiler cannot split a kernel."""
    call = functools.partial(kernels.padded, kernel, causal=causal)
    if not mesh.auto_axes:  # This is already one device's part.
        return call(q, k, v, ids)
    rows = devices.axes_that_split(mesh, len(q), devices.BATCH_AXES)
    heads = devices.axes_that_split(mesh, q.shape[2], ("tensor",))
    # Devices that share a group of heads each get a copy of its keys and values.
    copies = math.lcm(k.shape[2], devices.count(mesh, heads)) // k.shape[2]
    k, v = jnp.repeat(k, copies, 2), jnp.repeat(v, copies, 2)
    by_head = PartitionSpec(rows, None, heads)
    in_specs = by_head, by_head, by_head, PartitionSpec(rows)
    return devices.on_each(mesh, call, in_specs, by_head)(q, k, v, ids)
