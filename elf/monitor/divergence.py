"""Notices a loss that blows up while it stays finite, which the guard against NaN cannot see."""

import dataclasses
import math
from collections.abc import Iterable

_BLOCK = 50
"""The lowest loss so far is a mean over so many steps. A mild rise must also last this long to count."""
_SUDDEN = 3
"""A hundredfold rise must last so many steps."""
_START_EXAMPLES = 32
_SMALLEST_SCALE = 1e-4


@dataclasses.dataclass
class Divergence:
    """The detector's state. It takes one step at a time and checkpoints store it, so a stop changes no verdict."""

    start: float | None = None
    """The highest loss on the first few examples."""
    examples: int = 0
    """How many examples `start` covers."""
    lowest: float | None = None
    block_total: float = 0.0
    block_steps: int = 0
    rise_step: int | None = None
    """The first of the latest steps, which have all been above the `level`."""
    high_steps: int = 0
    very_high_steps: int = 0
    diverged_at: int | None = None
    """It is None again once the loss has recovered."""
    latest: float | None = None

    @property
    def first_bad_step(self) -> int | None:
        """The step from which the loss is high, even if that is too recent for a verdict."""
        return self.diverged_at or (self.rise_step if self.high_steps >= _SUDDEN else None)

    def add(self, first_step: int, losses: Iterable[float], batch_size: int, *, may_rebound: bool = False) -> None:
        """Takes the losses of consecutive steps. That of a skipped step is NaN.

        A loss that `may_rebound` can lose what it has gained, as a critic's does when its generator improves.
        """
        level, very_high = self._levels(may_rebound)
        for step, loss in enumerate(losses, first_step):
            if math.isnan(loss):
                continue
            self.latest = loss
            if self.examples < _START_EXAMPLES:
                self.start = loss if self.start is None else max(self.start, loss)
                self.examples += batch_size
                level, very_high = self._levels(may_rebound)
                continue
            if loss > level:
                self._count_high(step, is_very_high=loss > very_high)
            elif self.high_steps:
                self.rise_step = None
                self.high_steps = self.very_high_steps = 0
            self.block_total += loss
            self.block_steps += 1
            if self.block_steps == _BLOCK:
                self._end_block(level)
                level, very_high = self._levels(may_rebound)

    def describe(self) -> str:
        has_fallen = self.start is not None and self.lowest is not None and self.lowest < self.start
        fall = f", had come down to {self.lowest:.3g}," if has_fallen else ""
        return f"it began at {self.start:.3g}{fall} and has risen to {self.latest:.3g}"

    def _levels(self, may_rebound: bool) -> tuple[float, float]:
        """Returns the loss that counts if it lasts, and the one that counts almost at once."""
        if self.start is None:
            return math.inf, math.inf
        gain = 0.0 if self.lowest is None else self.start - self.lowest
        # A loss that starts at zero or below it says nothing about its own scale.
        scale = max(abs(self.start), gain, _SMALLEST_SCALE if self.start > 0 else 1.0)
        has_learned = gain > scale / 2 and not may_rebound
        level = self.start - gain / 2 if has_learned else self.start + 10 * scale
        return level, self.start + 100 * scale

    def _count_high(self, step: int, *, is_very_high: bool) -> None:
        self.rise_step = self.rise_step or step
        self.high_steps += 1
        self.very_high_steps = self.very_high_steps + 1 if is_very_high else 0
        if self.high_steps >= _BLOCK or self.very_high_steps >= _SUDDEN:
            self.diverged_at = self.diverged_at or self.rise_step

    def _end_block(self, level: float) -> None:
        mean = self.block_total / self.block_steps
        self.block_total = 0.0
        self.block_steps = 0
        self.lowest = mean if self.lowest is None else min(self.lowest, mean)
        if mean <= level and not self.high_steps:
            self.diverged_at = None
