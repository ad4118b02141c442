"""What the host keeps of the steps that no record covers yet. Checkpoints hold it, so a stop changes no record."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from elf.monitor import meters


@dataclasses.dataclass
class Tally:
    step: int = 0
    window: meters.Meters = dataclasses.field(default_factory=dict)
    """The sums since the last log step."""
    applied: dict[str, float] = dataclasses.field(default_factory=dict)
    """The optimizer's values in the latest step."""
    skipped: int = 0
    streak: int = 0
    due: list["Tally"] = dataclasses.field(default_factory=list)
    """The tally as it was at each step whose record is not written yet."""

    def add(self, stacked: meters.Meters, streaks: np.ndarray, applied: Mapping[str, float]) -> None:
        self.step += len(streaks)
        self.window = meters.add(self.window, stacked)
        self.applied = dict(applied)
        self.skipped += int(np.count_nonzero(streaks))
        self.streak = int(streaks[-1])

    def mark_due(self, *, logs: bool) -> None:
        """A record that only holds an evaluation leaves the window open."""
        self.due.append(dataclasses.replace(self, window=self.window if logs else {}, due=[]))
        self.window = {} if logs else self.window

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"window": meters.to_json(self.window), "due": [tally.to_json() for tally in self.due]}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        nested: Any = {"window": meters.from_json(stored["window"]), "due": list(map(cls.from_json, stored["due"]))}
        return cls(**{**stored, **nested})
