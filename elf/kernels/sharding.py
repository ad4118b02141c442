"""Shards arrays and work over a run's mesh, inside a traced function."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, PartitionSpec

from elf.mesh import BATCH_AXES


def mesh_of(x: jax.Array) -> AbstractMesh:
    """Returns the mesh that is set, as in a step, or else that of the arrays from which `x` was computed."""
    mesh = jax.sharding.get_abstract_mesh()
    return jax.typeof(x).sharding.mesh if mesh.empty else mesh


def platform_of(mesh: AbstractMesh) -> str | None:
    """Returns `cpu`, `gpu` or `tpu`, or None if the mesh does not say what its devices are."""
    return mesh.abstract_device.platform if mesh.abstract_device else None


def count(mesh: AbstractMesh, axes: Sequence[str]) -> int:
    """Returns how many devices lie along these axes."""
    return math.prod(mesh.shape[axis] for axis in axes)


def axes_that_split(mesh: AbstractMesh, size: int, wanted: Sequence[str]) -> tuple[str, ...]:
    """Returns the wanted axes that have several devices, or none if those do not divide `size`."""
    axes = tuple(axis for axis in wanted if axis in mesh.auto_axes and mesh.shape[axis] > 1)
    return () if size % count(mesh, axes) else axes


def on_each(mesh: AbstractMesh, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """Returns a function that runs on each device's part of its arguments."""
    # Kernels do not say over which axes their results vary, so JAX cannot check that.
    return jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=set(mesh.auto_axes), check_vma=False
    )


def by_rows(x: jax.Array) -> jax.Array:
    """Keeps `x` sharded by rows inside a step. Otherwise the compiler may shard activations like the weights."""
    if "fsdp" not in jax.sharding.get_abstract_mesh().axis_names:
        return x
    return jax.lax.with_sharding_constraint(x, PartitionSpec(BATCH_AXES))


def sharded(x: jax.Array, axes: Sequence[str | None]) -> jax.Array:
    """Keeps each axis of `x` sharded over the mesh's axis that is named for it, inside a step on several devices."""
    mesh = jax.sharding.get_abstract_mesh()
    if count(mesh, mesh.auto_axes) == 1:
        return x
    spec = (axes_that_split(mesh, size, [axis] if axis else []) for size, axis in zip(x.shape, axes, strict=True))
    return jax.lax.with_sharding_constraint(x, PartitionSpec(*spec))
