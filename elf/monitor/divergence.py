"""Notices a loss that blows up while it stays finite, which the guard against NaN cannot see."""

import collections
import copy
import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

_REVIEW_EVERY = 100
_LEAST_STEPS_TO_RECOVER = 1000
_BLOCK = 50
"""The lowest loss so far is a mean over this many steps. A mild rise must also last this long to count."""
_SUDDEN = 3
"""A hundredfold rise must last this many steps."""
_LATEST = 5
"""The number of steps that tell where the loss is now."""
_START_EXAMPLES = 32
_SMALLEST_SCALE = 1e-4
_SMALLEST_RISE = 0.1
"""A small loss that has not fallen may only have had an easy first batch, so its rise is measured against this."""


class _Levels(NamedTuple):
    high: float
    """A loss above this counts if it lasts."""
    tenfold: float
    """A run must not end above this."""
    hundredfold: float
    """A loss above this counts almost at once."""


@dataclasses.dataclass
class Divergence:
    """The detector's state. It takes one step at a time and checkpoints store it, so a stop changes no verdict.

    A loss that `may_rebound` can lose what it has gained, as a critic's does when its generator improves.
    """

    start: float | None = None
    """The highest loss on the first few examples."""
    examples: int = 0
    """How many examples `start` covers."""
    lowest: float | None = None
    most_negative: float = 0.0
    block_total: float = 0.0
    block_steps: int = 0
    rise_step: int | None = None
    """The first of the latest steps, which have all been high."""
    high_steps: int = 0
    very_high_steps: int = 0
    diverged_at: int | None = None
    """It is None again once the loss has recovered."""
    latest: float | None = None
    latest_losses: list[float] = dataclasses.field(default_factory=list)

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(vars(Divergence(**copy.deepcopy(state))))

    def add(self, first_step: int, losses: Iterable[float], batch_size: int, *, may_rebound: bool) -> None:
        """Takes the losses of consecutive steps. That of a skipped step is NaN."""
        levels = self._levels(may_rebound)
        for step, loss in enumerate(losses, first_step):
            if math.isnan(loss):
                continue
            self.latest = loss
            if loss < self.most_negative:
                self.most_negative = loss
                levels = self._levels(may_rebound)
            if self.examples < _START_EXAMPLES:
                self.start = loss if self.start is None else max(self.start, loss)
                self.examples += batch_size
                levels = self._levels(may_rebound)
                continue
            self.latest_losses.append(loss)
            del self.latest_losses[:-_LATEST]
            if loss > levels.high:
                self._count_high(step, is_very_high=loss > levels.hundredfold)
            elif self.high_steps:
                self.rise_step = None
                self.high_steps = self.very_high_steps = 0
            self.block_total += loss
            self.block_steps += 1
            if self.block_steps == _BLOCK:
                self._end_block(levels)
                levels = self._levels(may_rebound)

    def bad_since(self, *, may_rebound: bool, steps: int = _LATEST) -> int | None:
        """Returns the step at which the loss rose, if weights like the present ones would be a failure.

        That is so if it has diverged and is still high, or if it was tenfold in each of the latest `steps`.
        """
        levels = self._levels(may_rebound)
        if self.diverged_at and self._is_high(levels):
            return self.diverged_at
        latest = self.latest_losses[-steps:]
        return self.rise_step if len(latest) == steps and min(latest) > levels.tenfold else None

    def describe(self) -> str:
        has_fallen = self.start is not None and self.lowest is not None and self.lowest < self.start
        fall = f", had come down to {self.lowest:.3g}," if has_fallen else ""
        return f"it began at {self.start:.3g}{fall} and has risen to {self.latest:.3g}"

    def _levels(self, may_rebound: bool) -> _Levels:
        if self.start is None:
            return _Levels(math.inf, math.inf, math.inf)
        gain = 0.0 if self.lowest is None else self.start - self.lowest
        # Only a positive loss has a scale of its own, and a share of it that can be gained.
        is_positive = self.start > 0 and not self.most_negative
        if is_positive and not may_rebound and gain > max(self.start, _SMALLEST_SCALE) / 2:
            return _Levels(self.start - gain / 2, 11 * self.start, 101 * self.start)
        least = _SMALLEST_RISE if is_positive and not may_rebound else 1.0
        scale = max(abs(self.start), gain, -self.most_negative, least)
        hundredfold = self.start + 100 * scale
        tenfold = hundredfold if may_rebound else self.start + 10 * scale
        return _Levels(tenfold, tenfold, hundredfold)

    def _is_high(self, levels: _Levels) -> bool:
        return bool(self.latest_losses) and statistics.median(self.latest_losses) > levels.high

    def _count_high(self, step: int, *, is_very_high: bool) -> None:
        self.rise_step = self.rise_step or step
        self.high_steps += 1
        self.very_high_steps = self.very_high_steps + 1 if is_very_high else 0
        if self.high_steps >= _BLOCK or self.very_high_steps >= _SUDDEN:
            self.diverged_at = self.diverged_at or self.rise_step

    def _end_block(self, levels: _Levels) -> None:
        mean = self.block_total / self.block_steps
        self.block_total = 0.0
        self.block_steps = 0
        self.lowest = mean if self.lowest is None else min(self.lowest, mean)
        if not (self.high_steps or self._is_high(levels)):
            self.diverged_at = None


class MainLoss:
    """Chooses the loss to watch, and decides when it has had long enough to recover.

    It watches the source with the most weight, since a mixture's whole loss would also move with the weights.
    """

    def __init__(self, batch_size: int, *, may_rebound: bool) -> None:
        self.divergence = Divergence()
        self._batch_size = batch_size
        self._may_rebound = may_rebound
        self._source = ""
        """A lone source has the empty name."""
        self._leads: collections.Counter[str] = collections.Counter()
        """In how many steps since the last review each source had the most weight."""

    def state_dict(self) -> dict[str, Any]:
        return {"source": self._source, "leads": dict(self._leads), "divergence": self.divergence.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._source = state.get("source", "")
        self._leads = collections.Counter(state.get("leads", {}))
        self.divergence.load_state_dict(state.get("divergence") or {})

    @property
    def rise_step(self) -> int | None:
        """Where the loss began to be high, even if that is too recent for a verdict."""
        return self.divergence.diverged_at or self.divergence.rise_step

    def bad_since(self, **options: Any) -> int | None:
        """See `Divergence.bad_since`."""
        return self.divergence.bad_since(may_rebound=self._may_rebound, **options)

    def add(
        self, steps: np.ndarray, losses: Mapping[str, np.ndarray], weights: Mapping[str, np.ndarray]
    ) -> Iterator[tuple[int, bool]]:
        """Takes in each source's loss and weight in these consecutive steps.

        It yields the step at each review and at the end, and whether to give up on the run there. The reviews are at
        fixed steps, so it makes no difference how many steps one call gets.
        """
        leaders = np.array(list(weights))[np.argmax(list(weights.values()), axis=0)].tolist()
        if self._source not in losses:
            self._watch(leaders[0])
        reviews = (np.flatnonzero(steps % _REVIEW_EVERY == 0) + 1).tolist()
        for first, end in itertools.pairwise(sorted({0, *reviews, len(steps)})):
            self._leads.update(leaders[first:end])
            watched = losses[self._source][first:end].tolist()
            self.divergence.add(int(steps[first]), watched, self._batch_size, may_rebound=self._may_rebound)
            step = int(steps[end - 1])
            yield step, end in reviews and self._review(step)

    def _review(self, step: int) -> bool:
        """Turns to any new main source, and returns whether the loss has been high for too long."""
        leads, self._leads = self._leads, collections.Counter()
        if max(leads.values()) > 2 * leads[self._source]:
            self._watch(max(sorted(leads), key=leads.__getitem__))
        since = self.bad_since()
        return since is not None and step - since >= max(_LEAST_STEPS_TO_RECOVER, since // 10)

    def _watch(self, source: str) -> None:
        self._source = source
        self.divergence = Divergence()
