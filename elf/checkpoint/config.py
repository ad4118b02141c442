"""The config's `checkpoint` section."""

from elf.config.durations import Interval
from elf.config.schema import Count, Section


class CheckpointConfig(Section):
    every: Interval | None = "10%"
    """How often to save. The last step is always saved."""
    keep: Count | None = 3
    """How many of the newest checkpoints to keep. null keeps all."""
