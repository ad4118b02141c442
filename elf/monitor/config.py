"""The config's `log` section."""

from elf.config.durations import Interval
from elf.config.schema import Section


class LogConfig(Section):
    every: Interval = 50
    """How often to write a line of training metrics. The last step always has one."""
    tensorboard: bool = True
    """Also writes TensorBoard events."""
