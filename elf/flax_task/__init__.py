"""Turns a plain Flax module, Linen or NNX, into a Task."""

from elf.flax_task.task import FlaxTask

__all__ = ["FlaxTask"]
