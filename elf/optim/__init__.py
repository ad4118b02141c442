"""The config's `optimizer` section as plain optax, for any training loop."""

from elf.optim.api import build, names, schedule, select
from elf.optim.scenic import from_scenic

__all__ = ["build", "from_scenic", "names", "schedule", "select"]
