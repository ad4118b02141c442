"""Durations: a number of steps, `"5%"` of the run, or `"2 epochs"`."""

import dataclasses
import math
import re
from fractions import Fraction
from typing import Annotated, Any

from pydantic import PlainValidator

from elf.config.schema import show
from elf.errors import ConfigError

_DURATION = re.compile(r"([-+]?(?:\d{1,18}\.?\d{0,18}|\.\d{1,18})(?:e[-+]?\d\d?)?)\s*(%|epochs?|steps?|)", re.ASCII)


def _parse(value: Any) -> tuple[Fraction, str]:
    """Returns a duration's amount and its unit, which is "step", "epoch" or "%"."""
    text = str(value).strip().lower().replace("_", "")
    match = _DURATION.fullmatch(" ".join(text.split()))
    if not match:
        raise ConfigError(f"{show(value)} is not a duration. Write steps (500), a share (5%) or epochs (2 epochs).")
    amount = Fraction(match[1])
    unit = match[2].rstrip("s") or "step"
    if unit == "step" and amount.denominator != 1:
        raise ConfigError(f"{show(value)} is not a whole number of steps. For a share of the run, write it as in 5%.")
    return amount, unit


def _duration(value: Any) -> int | str:
    amount, unit = _parse(value)
    return int(amount) if unit == "step" else str(value).strip()


def _interval(value: Any) -> int | str:
    amount, _ = _parse(value)
    if amount <= 0:
        raise ConfigError(f"{show(value)} is not valid: an interval must be above 0.")
    return _duration(value)


Duration = Annotated[Any, PlainValidator(_duration)]
Interval = Annotated[Any, PlainValidator(_interval)]


@dataclasses.dataclass(frozen=True)
class Timeline:
    """The length of a run and of an epoch, which convert durations to steps."""

    total_steps: int
    steps_per_epoch: Fraction | None = None
    is_mixture: bool = False

    def steps(self, duration: int | str) -> int:
        """Returns the duration in steps, rounded down."""
        amount, unit = _parse(duration)
        if unit == "%":
            amount *= Fraction(self.total_steps, 100)
        elif unit == "epoch":
            if self.is_mixture:
                raise ConfigError(
                    f"{show(duration)} counts epochs, and each source of a mixture has its own. Write steps or a %."
                )
            if self.steps_per_epoch is None:
                raise ConfigError(f"{show(duration)} counts epochs, so steps_per_epoch must be given.")
            amount *= self.steps_per_epoch
        return math.floor(amount)

    def interval(self, duration: int | str) -> int:
        """Returns the duration in steps, but at least 1."""
        return max(1, self.steps(duration))
