"""The config's `checkpoint` section."""

from typing import Literal

from elf.config.durations import Interval
from elf.config.schema import Count, Positive, Section


class BestConfig(Section):
    metric: str
    """A name in metrics.jsonl, such as `eval/ema/accuracy`."""
    mode: Literal["max", "min"]
    """Whether more or less is better."""


class CheckpointConfig(Section):
    every: Interval | None = "10%"
    """How often to save. The last step is always saved."""
    every_minutes: Positive | None = 30.0
    """Also saves when this long has passed since the last save."""
    keep: Count | None = 3
    """How many of the newest checkpoints to keep. null keeps all."""
    keep_every: Interval | None = None
    """Also saves at this interval, and keeps those for good."""
    best: BestConfig | None = None
    """Also saves when an evaluation improves this metric, and keeps the best."""
