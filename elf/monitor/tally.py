"""What the host keeps of the steps since the last log line. Checkpoints hold it, so a stop changes no record."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from elf.monitor import meters


@dataclasses.dataclass
class Tally:
    window: meters.Meters = dataclasses.field(default_factory=dict)
    applied: dict[str, float] = dataclasses.field(default_factory=dict)
    """The optimizer's values in the latest step."""
    skipped: int = 0
    streak: int = 0

    def add(self, stacked: meters.Meters, streaks: np.ndarray, applied: Mapping[str, float]) -> None:
        self.window = meters.add(self.window, stacked)
        self.applied = dict(applied)
        self.skipped += int(np.count_nonzero(streaks))
        self.streak = int(streaks[-1])

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"window": meters.to_json(self.window)}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(meters.from_json(stored["window"]), stored["applied"], stored["skipped"], stored["streak"])
