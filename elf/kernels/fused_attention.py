"""JAX's fused attention kernels, which never store the scores: cuDNN's on GPUs, and splash attention on TPUs.

Each one runs on one device's `[B, T, heads, width]`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AbstractMesh

OUTPUT_NAME = "attention"
"""The name by which rematerialisation finds attention's output. cuDNN's cannot be named, and has `is_cudnn`."""
NO_SEGMENT = -1

_WIDTH_UNIT = 8
_CUDNN_MOST_WIDTH = 128
_SPLASH_BLOCKS = (512, 384, 256, 128)  # Larger blocks are faster, but a block must divide the length.

stand_in = jax.make_user_context(False)
"""Under `stand_in(True)`, attention needs a fused kernel's memory on any device, and computes something else.

It is for a program that is compiled only to be measured. JAX keys its caches on it, so no real step gets such a trace.
"""


class Segments(NamedTuple):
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
    """It takes `q`, `k`, `v`, `Segments` or None, and the keywords `causal` and `scale`."""
    length_unit: int
    """The length must be a multiple of this."""


def choose(mesh: AbstractMesh, q: jax.Array, k: jax.Array) -> Kernel | None:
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


def padded(
    kernel: Kernel, q: jax.Array, k: jax.Array, v: jax.Array, ids: Segments | None, *, causal: bool
) -> jax.Array:
    """Calls the kernel on arrays that are padded with zeros to a length and a width that it takes."""
    _, length, _, width = q.shape
    extra_length = -length % kernel.length_unit
    if extra_length and not (causal or ids):  # Under a causal mask, no real token reads the padding anyway.
        ids = Segments.single(q, k)
    ids = jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, extra_length)), constant_values=NO_SEGMENT), ids)
    q, k, v = (jnp.pad(x, ((0, 0), (0, extra_length), (0, 0), (0, -width % _WIDTH_UNIT))) for x in (q, k, v))
    return kernel.attend(q, k, v, ids, causal=causal, scale=width**-0.5)[:, :length, :, :width]


def is_cudnn(primitive: Any, *_: Any, **__: Any) -> bool:
    """A policy for `jax.checkpoint`, which keeps the results of cuDNN's forward kernel."""
    return bool(primitive.name.startswith("dot_product_attention_fwd"))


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


def _cudnn(q: jax.Array, k: jax.Array, v: jax.Array, ids: Segments | None, *, causal: bool, scale: float) -> jax.Array:
    """JAX's call to cuDNN takes no segment ids, so they become one bias `[B, 1, T, T]`."""
    mask = ids.to_mask() if ids else None
    return jax.nn.dot_product_attention(q, k, v, mask=mask, scale=scale, is_causal=causal, implementation="cudnn")


def _splash(q: jax.Array, k: jax.Array, v: jax.Array, ids: Segments | None, *, causal: bool, scale: float) -> jax.Array:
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
