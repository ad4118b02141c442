"""The lookup of an embedding table's rows, with a gradient that sorts the ids where JAX's own would scatter.

A GPU adds up a scatter in any order. XLA's way to fix the order moves ten times as many bytes as this does.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from elf.kernels import sharding
from elf.mesh import BATCH_AXES

_BLOCK = 128


def look_up(table: jax.Array, ids: jax.Array, row_axis: str | None = None) -> jax.Array:
    """Returns `table[ids]`, for ids `[B, T]`. `row_axis` is the mesh's axis that splits the table's rows."""
    # Without the constraint, XLA adds the lookup's gradient into a tied head's, in such a way that it must sum the
    # head's between the devices in every micro-batch.
    table = sharding.sharded(table, (row_axis, None))
    rows = _take(table, ids, len(table), row_axis) if table.dtype == jnp.bfloat16 else jnp.take(table, ids, 0)
    return sharding.by_rows(rows)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _take(table: jax.Array, ids: jax.Array, size: int, row_axis: str | None) -> jax.Array:
    return jnp.take(table, ids, 0)


def _forward(table: jax.Array, ids: jax.Array, size: int, row_axis: str | None) -> tuple[jax.Array, jax.Array]:
    return jnp.take(table, ids, 0), ids % size  # A negative id counts from the end.


def _backward(size: int, row_axis: str | None, ids: jax.Array, cotangent: jax.Array) -> Any:
    """Each device sums its own examples in float32. It then sends the sums in 16 bits, like any other gradient."""
    mesh = sharding.mesh_of(cotangent)
    if sharding.count(mesh, mesh.auto_axes) == 1:
        return _sums_by_id(ids, cotangent, jnp.arange(size)), None
    batch_axes = sharding.axes_that_split(mesh, len(ids), BATCH_AXES)
    table_axes = sharding.axes_that_split(mesh, size, [row_axis] if row_axis else [])

    def of_device(ids: jax.Array, cotangent: jax.Array, wanted: jax.Array) -> jax.Array:
        return jax.lax.psum(_sums_by_id(ids, cotangent, wanted), batch_axes)

    in_specs = PartitionSpec(batch_axes), PartitionSpec(batch_axes), PartitionSpec(table_axes)
    on_each = sharding.on_each(mesh, of_device, in_specs, PartitionSpec(table_axes))
    return on_each(ids, cotangent, jnp.arange(size)), None


_take.defvjp(_forward, _backward)


def _sums_by_id(ids: jax.Array, values: jax.Array, wanted: jax.Array) -> jax.Array:
    """Returns for each wanted id the sum of the values `[..., width]` that have it."""
    ids, values = ids.ravel().astype(jnp.int32), values.reshape(ids.size, -1)
    padding = -len(ids) % _BLOCK
    ids = jnp.pad(ids, (0, padding), constant_values=-1)
    order = jnp.argsort(ids)
    ids, values = ids[order], jnp.pad(values, ((0, padding), (0, 0)))[order]

    # One matmul gives each place the sum of its id within its block of the sorted ids.
    blocks = ids.reshape(-1, _BLOCK)
    is_same = (blocks[:, :, None] == blocks[:, None, :]).astype(values.dtype)
    in_block = jnp.matmul(is_same, values.reshape(*blocks.shape, -1), preferred_element_type=jnp.float32)

    # A block's first id may also end earlier blocks.
    first_ids, last_ids = blocks[:, 0], blocks[:, -1]
    continues = (first_ids[:, None] == last_ids) & jnp.tri(len(blocks), k=-1, dtype=bool)
    before_block = jnp.where(continues[..., None], in_block[:, -1], 0).sum(1)
    so_far = in_block + jnp.where((blocks == first_ids[:, None])[..., None], before_block[:, None], 0)

    # So the last place of each id has its whole sum.
    last_places = jnp.searchsorted(ids, wanted, side="right", method="scan_unrolled") - 1
    sums = so_far.astype(values.dtype).reshape(values.shape)[last_places]
    return jnp.where((ids[last_places] == wanted)[:, None], sums, 0)
