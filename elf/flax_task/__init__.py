"""A Task from a plain Flax module, Linen or NNX."""

from elf.flax_task.task import FlaxTask

__all__ = ["FlaxTask"]
