"""The device mesh, and how arrays lie on it."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from elf.config.schema import Integer, Section
from elf.errors import ConfigError


class MeshConfig(Section):
    data: Integer = -1
    """How many devices share each batch. -1 for all of them."""


def make_mesh(config: MeshConfig) -> Mesh:
    devices = jax.devices()
    count = len(devices) if config.data == -1 else config.data
    if not 1 <= count <= len(devices):
        raise ConfigError(f"{config.data} is not valid: there are {len(devices)} devices. Use -1 for all.", "mesh.data")
    # Mesh gives Auto axes. jax.make_mesh gives Explicit ones, under which a plain embedding lookup fails.
    return Mesh(np.array(devices[:count]), ("data",))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def rows_sharding(mesh: Mesh, axis: int = 0) -> NamedSharding:
    """For arrays whose examples run along `axis`."""
    return NamedSharding(mesh, PartitionSpec(*[None] * axis, "data"))
