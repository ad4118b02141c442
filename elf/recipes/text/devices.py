"""Spreads rows from the hosts over a run's mesh, and gathers results back to the hosts."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from elf.kernels.sharding import count
from elf.mesh import BATCH_AXES


def spread(rows: np.ndarray, like: Any) -> Any:
    """Shards rows that every host holds over the mesh of the arrays in `like`.

    The rows are returned unchanged if there is no mesh, or if they do not divide evenly over it.
    """
    first_leaf = jax.tree.leaves(like)[0]
    sharding = getattr(first_leaf, "sharding", None)
    mesh = getattr(sharding, "mesh", None)
    if mesh is None or len(rows) % count(mesh, BATCH_AXES):
        return rows
    return jax.make_array_from_callback(rows.shape, NamedSharding(mesh, PartitionSpec(BATCH_AXES)), rows.__getitem__)


def collected(array: jax.Array) -> np.ndarray:
    """Returns the whole array on every host."""
    array.block_until_ready()  # On a CPU, reading an array that could not be allocated would wait for ever.
    if array.is_fully_addressable:
        return np.asarray(array)
    return multihost_utils.process_allgather(array, tiled=True)
