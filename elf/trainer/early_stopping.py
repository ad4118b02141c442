"""The config's `stop`, which ends a run whose evaluations no longer improve."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from elf.config.schema import Count
from elf.rundir import best
from elf.rundir.best import BestConfig


class StopConfig(BestConfig):
    patience: Count
    """The run ends after so many evaluations in a row that did not improve the metric."""


@dataclasses.dataclass
class _Count:
    """The best evaluation so far, and how many have missed it since. Checkpoints store these fields."""

    metric: str
    mode: str
    best_step: int | None = None
    best_score: float | None = None
    """Higher is better, whatever the mode."""
    misses: int = 0


class EarlyStopping:
    """Counts the evaluations that bring no improvement. Without a config, it never ends the run."""

    def __init__(self, config: StopConfig | None) -> None:
        self._config = config
        self._count = _Count(config.metric, config.mode) if config else None

    def state_dict(self) -> dict[str, Any] | None:
        return dataclasses.asdict(self._count) if self._count else None

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A count of another metric is dropped."""
        if self._config and (state["metric"], state["mode"]) == (self._config.metric, self._config.mode):
            self._count = _Count(**state)

    @property
    def best_step(self) -> int | None:
        return self._count.best_step if self._count else None

    @property
    def reason_to_end(self) -> str | None:
        """A text that says why the run is over, or None while it goes on."""
        count = self._count
        if not (self._config and count) or count.misses < self._config.patience:
            return None
        since = "from a value that is not finite."
        if count.best_step is not None:
            flags = f"--step={count.best_step} --weights={self._config.weights}"
            since = f"since step {count.best_step}. To use those weights in place of the last ones, give {flags}."
        return f"It ends early, since {count.metric} has not improved {since} To go on, raise stop.patience."

    def add(self, step: int, scores: Mapping[str, Any]) -> None:
        """Counts an evaluation, if it has the metric. A value that is not finite is no improvement."""
        count = self._count
        if not (self._config and count) or count.metric not in scores:
            return
        score = best.score(scores, self._config)
        if score is not None and (count.best_score is None or score > count.best_score):
            count.best_step = step
            count.best_score = score
            count.misses = 0
        else:
            count.misses += 1

    def would_end(self, step: int, scores: Mapping[str, Any]) -> bool:
        """Returns whether this evaluation would end the run, without counting it."""
        trial = copy.deepcopy(self)
        trial.add(step, scores)
        return bool(trial.reason_to_end)
