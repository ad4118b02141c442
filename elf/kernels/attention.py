"""Attention, by the fastest means that the mesh's devices have.

A fused kernel never stores the scores. GPUs get cuDNN's and TPUs splash attention, each on one device's part.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AbstractMesh, PartitionSpec

from elf.kernels import sharding
from elf.mesh import BATCH_AXES

OUTPUT_NAME = "attention"
"""The name by which rematerialisation finds attention's output. cuDNN's cannot be named, and has `is_cudnn`."""
_NO_SEGMENT = -1

_WIDTH_UNIT = 8
_CUDNN_MOST_WIDTH = 128
_SPLASH_BLOCKS = (512, 384, 256, 128)  # Larger blocks are faster, but a block must divide the length.
_MASKED_SCORE = -1e30  # It is finite, so that a query without any key gives no NaN.
_CAUSAL_SCOPE = "causal_attention"  # elf counts half of the FLOPs in a scope of this name.

stand_in = jax.make_user_context(False)
"""Under `stand_in(True)`, attention needs a fused kernel's memory on any device, and computes something else.

It is for a program that is compiled only to be measured. JAX keys its caches on it, so no real step gets such a trace.
"""


class _Segments(NamedTuple):
    """A number for each query `[B, T]` and each key. A query reads only the keys that have its own number."""

    queries: jax.Array
    keys: jax.Array

    @classmethod
    def single(cls, q: jax.Array, k: jax.Array) -> Self:
        return cls(jnp.zeros(q.shape[:2], jnp.int32), jnp.zeros(k.shape[:2], jnp.int32))

    def to_mask(self) -> jax.Array:
        """Returns which keys each query may read, as `[B, 1, queries, keys]`."""
        return self.queries[:, None, :, None] == self.keys[:, None, None, :]


class Kernel(NamedTuple):
    attend: Callable[..., jax.Array]
    """It takes `q`, `k`, `v`, `_Segments` or None, and the keywords `causal` and `scale`."""
    length_unit: int
    """The length must be a multiple of this."""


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
    kernel = choose_kernel(mesh, q, k)
    ids = _segment_ids(q, k, mask, segments)
    with jax.named_scope(_CAUSAL_SCOPE) if causal else contextlib.nullcontext():
        if kernel:
            return _on_each_device(kernel, mesh, q, k, v, ids, causal=causal)
        allowed = ids.to_mask() if ids else None
        if q.shape[2] == k.shape[2]:
            attended = jax.nn.dot_product_attention(q, k, v, mask=allowed, is_causal=causal, implementation="xla")
        else:
            attended = _attend_in_groups(q, k, v, allowed, causal=causal)
        return checkpoint_name(attended, OUTPUT_NAME)


def choose_kernel(mesh: AbstractMesh, q: jax.Array, k: jax.Array) -> Kernel | None:
    """Returns the kernel that the mesh's devices have for these arrays, if there is one."""
    device = mesh.abstract_device
    is_decoding = q.shape[1] == 1 or q.shape[1] != k.shape[1]  # One query's scores are small.
    if device is None or is_decoding:
        return None
    if stand_in.value:
        return Kernel(_linear, length_unit=1)
    if device.platform == "tpu":
        return Kernel(_splash, length_unit=min(_SPLASH_BLOCKS))
    if _has_cudnn(device.device_kind) and q.dtype.itemsize == 2 and q.shape[-1] <= _CUDNN_MOST_WIDTH:
        return Kernel(_cudnn, length_unit=2)
    return None


def is_cudnn(primitive: Any, *_: Any, **__: Any) -> bool:
    """A policy for `jax.checkpoint`, which keeps the results of cuDNN's forward kernel."""
    return bool(primitive.name.startswith("dot_product_attention_fwd"))


def _segment_ids(q: jax.Array, k: jax.Array, mask: jax.Array | None, segments: jax.Array | None) -> _Segments | None:
    """Puts both kinds of mask in the form that kernels take. A masked key is in no query's segment."""
    if mask is None and segments is None:
        return None
    if segments is None:
        ids = _Segments.single(q, k)
    else:
        segments = segments.astype(jnp.int32)
        ids = _Segments(queries=segments, keys=segments)
    if mask is None:
        return ids
    return ids._replace(keys=jnp.where(mask, ids.keys, _NO_SEGMENT))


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


def _on_each_device(
    kernel: Kernel,
    mesh: AbstractMesh,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    ids: _Segments | None,
    *,
    causal: bool,
) -> jax.Array:
    """Gives each device its own rows and heads, since the compiler cannot split a kernel."""
    call = functools.partial(_padded, kernel, causal=causal)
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


def _padded(
    kernel: Kernel, q: jax.Array, k: jax.Array, v: jax.Array, ids: _Segments | None, *, causal: bool
) -> jax.Array:
    """Calls the kernel on arrays that are padded with zeros to a length and a width that it takes."""
    _, length, _, width = q.shape
    extra_length = -length % kernel.length_unit
    if extra_length and not (causal or ids):  # Under a causal mask, no real token reads the padding anyway.
        ids = _Segments.single(q, k)
    ids = jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, extra_length)), constant_values=_NO_SEGMENT), ids)
    q, k, v = (jnp.pad(x, ((0, 0), (0, extra_length), (0, 0), (0, -width % _WIDTH_UNIT))) for x in (q, k, v))
    return kernel.attend(q, k, v, ids, causal=causal, scale=width**-0.5)[:, :length, :, :width]


def _has_cudnn(device_kind: str) -> bool:
    """Returns whether devices of this kind are Ampere or later, as cuDNN's attention needs.

    A mesh tells only the kind of its devices, so this host's cards of that kind are asked.
    """
    cards = [device for device in jax.local_devices() if device.device_kind == device_kind]
    return "NVIDIA" in device_kind and all(float(card.compute_capability) >= 8 for card in cards)


def _linear(q: jax.Array, k: jax.Array, v: jax.Array, *_: Any, **__: Any) -> jax.Array:
    """Linear attention keeps what a fused kernel keeps for the backward pass: `q`, `k`, `v` and no scores."""
    by_head = jnp.repeat(jnp.einsum("bthk,bthv->bhkv", k, v), q.shape[2] // k.shape[2], 1)
    return checkpoint_name(jnp.einsum("bthk,bhkv->bthv", q, by_head), OUTPUT_NAME)


def _cudnn(q: jax.Array, k: jax.Array, v: jax.Array, ids: _Segments | None, *, causal: bool, scale: float) -> jax.Array:
    """JAX's call to cuDNN takes no segment ids, so they become one bias `[B, 1, T, T]`."""
    mask = ids.to_mask() if ids else None
    return jax.nn.dot_product_attention(q, k, v, mask=mask, scale=scale, is_causal=causal, implementation="cudnn")


def _splash(
    q: jax.Array, k: jax.Array, v: jax.Array, ids: _Segments | None, *, causal: bool, scale: float
) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # Importing Pallas takes a while.

    _, length, heads, _ = q.shape
    block = next(block for block in _SPLASH_BLOCKS if length % block == 0)
    mask = (splash.CausalMask if causal else splash.FullMask)((length, length))
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(
            block_q=block, block_kv=block, block_q_dkv=block, block_kv_dkv=block, block_q_dq=block, block_kv_dq=block
        ),
        residual_checkpoint_name=OUTPUT_NAME,
    )
    # The kernel takes one row, with its heads first, and does not scale the scores.
    q = (q.astype(jnp.float32) * scale).astype(q.dtype)
    by_head = (x.swapaxes(1, 2) for x in (q, k, v))
    attended: Any = jax.vmap(kernel)(*by_head, splash.SegmentIds(*ids) if ids else None)
    return attended.swapaxes(1, 2)
