"""The config's `optimizer` section as plain optax, for any training loop."""

from elf.optim.api import build, names, schedule, select

__all__ = ["build", "names", "schedule", "select"]
