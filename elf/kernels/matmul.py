"""Matmuls, and hints with which a GPU's compiler moves fewer bytes between them. The hints change no value.

Each matmul flattens its input to two dimensions. With a batch and a time axis, XLA's CPU backend copies both sides of
each weight gradient, which takes much of a step.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen

from elf.kernels import sharding

Dense = functools.partial(linen.Dense, dot_general=lambda x, kernel, *_, **__: matmul(x, kernel))


def matmul(x: jax.Array, matrix: jax.Array, dtype: Any = None) -> jax.Array:
    """Returns `x @ matrix`, in `dtype` if one is given."""
    flat = jnp.matmul(x.reshape(-1, x.shape[-1]), matrix, preferred_element_type=dtype)
    return flat.reshape(*x.shape[:-1], matrix.shape[-1])


def float32_matmul(x: jax.Array, matrix: jax.Array) -> jax.Array:
    """Returns `x @ matrix` in float32. With 16-bit operands, the matmuls of its gradient stay in 16 bits."""
    if jnp.result_type(x, matrix) == jnp.float32:
        return matmul(x, matrix, jnp.float32)
    return _widening_matmul(x, matrix)


@jax.custom_vjp
def _widening_matmul(x: jax.Array, matrix: jax.Array) -> jax.Array:
    return matmul(x, matrix, jnp.float32)


def _forward(x: jax.Array, matrix: jax.Array) -> tuple[jax.Array, Any]:
    return matmul(x, matrix, jnp.float32), (x, matrix)


def gradients(operands: tuple[jax.Array, jax.Array], cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the gradients of `x @ matrix` by both operands, in their own type.

    JAX's own rule would multiply by a float32 cotangent as it is, which runs at half the speed or less.
    """
    x, matrix = operands
    cotangent = cotangent.astype(x.dtype)
    flat_x, flat_cotangent = (array.reshape(-1, array.shape[-1]) for array in (x, cotangent))
    return matmul(cotangent, matrix.T, x.dtype), jnp.matmul(flat_x.T, flat_cotangent).astype(matrix.dtype)


_widening_matmul.defvjp(_forward, gradients)


def recomputed(function: Callable[..., jax.Array], *inputs: jax.Array) -> jax.Array:
    """Returns `function(*inputs)`, and keeps only the inputs for the backward pass.

    It suits an activation function, which takes less time to compute again than its insides take to store.
    """
    return jax.checkpoint(function)(*inputs) if _is_on_gpu(inputs[0]) else function(*inputs)


def row_major(x: jax.Array) -> jax.Array:
    """Keeps the features as the innermost axis of `x` `[B, T, width]` in memory, and of its gradient.

    After a sum over the batch, as for a table of positions, XLA would put the batch there, and transpose every block's
    activations for their matmuls.
    """
    if not _is_on_gpu(x):
        return x
    return jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1])).reshape(x.shape)


def _is_on_gpu(x: jax.Array) -> bool:
    return sharding.platform_of(sharding.mesh_of(x)) == "gpu"
