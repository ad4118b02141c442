"""The guard, which skips a step that is not finite or is a spike, and halts the run after too many bad steps."""

import dataclasses
import enum
import functools
import operator
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import AfterValidator

from elf import trees
from elf.config.schema import Count, Natural, Positive, Section
from elf.errors import ConfigError
from elf.metrics import Meters
from elf.task import Variables

RECENT_STEPS = 500
MOST_NOT_FINITE = 0.05
"""A run stops if more than this share of its recent steps is not finite."""
# This many steps are too few to tell a share from, unless the run has ended and no others will follow.
_TOLERATED = 10
_TOLERATED_AT_END = 5

_WINDOW = 100
"""The recent level is that of this many steps."""
_QUANTILE_WINDOW = 32
"""Quantiles are those of the newest values, since their cost grows with the square of their number."""
_FEWEST_STEPS = 10
# Before that many, the standard deviation is unknown. A spike then needs a loss and a norm of this many medians.
_EARLY_FACTOR = 100
# A very steady value would make any small change a spike. These are floors for the standard deviations, over the mean.
_LEAST_DEVIATIONS = (0.01, 0.1)
# A spike counts as this many standard deviations. A slow rise is then followed, and no spike hides another.
_COUNTED_DEVIATIONS = 3
# In a normal distribution, this share of the values is within this many standard deviations of the median.
_TYPICAL_SHARE, _TYPICAL_DEVIATIONS = 0.6, 0.8416


def _check_range(steps: list[int]) -> list[int]:
    if len(steps) != 2 or steps[0] > steps[1]:
        raise ConfigError(f"{steps} is not a range. Give the first and the last step, as in [[1200, 1400]].")
    return steps


class GuardConfig(Section):
    max_skipped: Natural = 10
    """More non-finite steps than this stop the run, if they are in a row or are over 5% of the last 500 steps. After
    that many spikes in a row, their level is accepted."""
    divergence: bool = True
    """Fails a run whose loss blows up and does not recover. false is for a loss that is meant to rise."""
    spike: Positive | None = None
    """Skips a step whose loss or gradient norm is this many standard deviations above the recent level, such as 6."""
    skip_steps: list[Annotated[list[Count], AfterValidator(_check_range)]] = []
    """Inclusive ranges of steps to skip, with their data, such as `[[1200, 1400]]`."""
    stall_seconds: Positive | None = 600.0
    """Waiting longer than this for data, or for a step after the first, stops the run. null waits for ever."""

    def most_not_finite(self, step: Any, *, is_last: bool = False) -> Any:
        """Returns how many of the recent steps may be non-finite. `step` is a number, or is traced."""
        numbers = np if isinstance(step, int) else jnp
        tolerated = _TOLERATED_AT_END if is_last else _TOLERATED
        if self.max_skipped > _TOLERATED:
            tolerated = self.max_skipped
        return numbers.maximum(tolerated, numbers.minimum(step, RECENT_STEPS) // round(1 / MOST_NOT_FINITE))


class Verdict(enum.IntEnum):
    ACCEPTED = 0
    HALTED = 1
    """The guard had halted before the step. It changes nothing, so the host may find out late."""
    IN_SKIP_STEPS = 2
    LOSS = 3
    NO_WEIGHT = 4
    GRADIENT = 5
    STATE = 6
    SPIKE = 7


NOT_FINITE = (Verdict.LOSS, Verdict.GRADIENT, Verdict.STATE)


class Levels(NamedTuple):
    recent: Any
    """`[phases, 2, _WINDOW]`: the latest losses and gradient norms, oldest first. An empty place is NaN."""
    streak: Any
    """How many spikes there have been since a step was accepted."""


class GuardState(NamedTuple):
    streak: Any
    """How many steps were not finite or had no weight, since one was accepted.

    It is above `max_skipped` exactly if the guard has halted, for whichever reason.
    """
    levels: Levels | None
    not_finite: Any
    """`[RECENT_STEPS]`: whether each recent step was not finite, at the place `step % RECENT_STEPS`."""


@dataclasses.dataclass(frozen=True)
class Guard:
    config: GuardConfig
    prefixes: tuple[str, ...]
    """What comes before the names of each phase's meters."""

    def initial_state(self) -> GuardState:
        levels = Levels(np.full((len(self.prefixes), 2, _WINDOW), np.nan, np.float32), np.int32(0))
        return GuardState(np.int32(0), levels if self.config.spike else None, np.zeros(RECENT_STEPS, bool))

    def to_json(self, state: GuardState) -> dict[str, Any]:
        """A run that has halted goes on only once something is mended, so its count is stored without the steps."""
        levels = None
        if state.levels:  # JSON has no NaN, so an empty place is null.
            recent = state.levels.recent.astype(object)
            recent[np.isnan(state.levels.recent)] = None
            levels = {"recent": recent.tolist(), "streak": int(state.levels.streak)}
        not_finite = [] if self.has_halted(state.streak) else np.flatnonzero(state.not_finite).tolist()
        return {"streak": int(state.streak), "levels": levels, "not_finite": not_finite}

    def from_json(self, stored: Mapping[str, Any]) -> GuardState:
        """If the stored streak had halted the run, the count starts again."""
        levels, saved = self.initial_state().levels, stored["levels"]
        if levels and saved and np.shape(saved["recent"]) == levels.recent.shape:
            levels = Levels(np.array(saved["recent"], np.float32), np.int32(saved["streak"]))
        streak = 0 if self.has_halted(stored["streak"]) else stored["streak"]
        return GuardState(np.int32(streak), levels, np.isin(np.arange(RECENT_STEPS), stored["not_finite"]))

    def has_halted(self, streak: Any) -> Any:
        return streak > self.config.max_skipped

    def judge(
        self, state: GuardState, step: Any, meters: Meters, is_state_finite: jax.Array
    ) -> tuple[jax.Array, GuardState]:
        """Returns the `Verdict` on the update with this number, and the guard's next state."""
        losses: Any = [meters[f"{prefix}loss"] for prefix in self.prefixes]
        norms: Any = [meters[f"{prefix}grad_norm"] for prefix in self.prefixes]
        has_run = jnp.array([norm.weight > 0 for norm in norms])
        faults = {
            Verdict.HALTED: self.has_halted(state.streak),
            Verdict.IN_SKIP_STEPS: self._is_in_skip_steps(step),
            Verdict.LOSS: ~_all_finite(losses),
            Verdict.NO_WEIGHT: (has_run & ~jnp.array([loss.weight > 0 for loss in losses])).any(),
            Verdict.GRADIENT: ~_all_finite(norms),
            Verdict.STATE: ~is_state_finite,
        }
        verdict = jnp.int32(Verdict.ACCEPTED)
        for kind, is_found in reversed(faults.items()):  # The first one that is found gives the verdict.
            verdict = jnp.where(is_found, int(kind), verdict)
        streak = jnp.where(verdict == int(Verdict.ACCEPTED), 0, state.streak + (verdict >= int(Verdict.LOSS)))
        is_not_finite = functools.reduce(operator.or_, (verdict == int(kind) for kind in NOT_FINITE))
        not_finite = jnp.where(jnp.arange(RECENT_STEPS) == step % RECENT_STEPS, is_not_finite, state.not_finite)
        are_too_many = is_not_finite & (not_finite.sum() > self.config.most_not_finite(step))
        streak = jnp.where(are_too_many, self._halting_streak, streak)
        if not (self.config.spike and state.levels):
            return verdict, GuardState(streak, None, not_finite)

        values = jnp.array([[meter.total / meter.weight for meter in pair] for pair in zip(losses, norms, strict=True)])
        is_spike, levels = _find_spike(state.levels, values, self.config.spike, self.config.max_skipped)
        is_sound = verdict == int(Verdict.ACCEPTED)
        levels = jax.tree.map(lambda new, old: jnp.where(is_sound, new, old), levels, state.levels)
        return jnp.where(is_sound & is_spike, int(Verdict.SPIKE), verdict), GuardState(streak, levels, not_finite)

    @property
    def _halting_streak(self) -> np.int32:
        return np.int32(min(self.config.max_skipped + 1, np.iinfo(np.int32).max))

    def _is_in_skip_steps(self, step: Any) -> Any:
        firsts, lasts = np.array(self.config.skip_steps, np.int32).reshape(-1, 2).T
        return ((firsts <= step) & (step <= lasts)).any()


def changed_values(before: Variables, after: Variables) -> Variables:
    """Returns the new values, with zero for each one that stayed as it was, such as the infinities of a mask."""
    return jax.tree.map(
        lambda old, new: jnp.where(old == new, 0, new) if trees.is_inexact(new) else None, before, after
    )


def finite_arrays(tree: trees.Tree) -> jax.Array:
    """Returns whether each array of numbers is finite."""
    return jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(tree) if trees.is_inexact(x)], bool)


def _all_finite(tree: trees.Tree) -> jax.Array:
    return finite_arrays(tree).all()


def _find_spike(levels: Levels, values: jax.Array, deviations: float, most_in_a_row: int) -> tuple[jax.Array, Levels]:
    """Returns whether the step is a spike, and the levels after it.

    `values` are `[phases, 2]`, and NaN for a phase that did not run.
    """
    median, count = _quantile_and_count(levels.recent[..., -_QUANTILE_WINDOW:], 0.5)
    mean, deviation = _level(levels.recent, median, deviations)
    is_known = count >= _FEWEST_STEPS
    is_huge = ((median != 0) & (values > _EARLY_FACTOR * abs(median))).all(-1, keepdims=True)
    is_high = jnp.where(is_known, values > mean + deviations * deviation, is_huge)
    is_new_level = is_high.any() & (levels.streak >= most_in_a_row)
    is_spike = is_high.any() & ~is_new_level

    counted = jnp.where(is_spike & is_high, mean + _COUNTED_DEVIATIONS * deviation, values)
    counted = counted.astype(levels.recent.dtype)  # With `jax_enable_x64` it would widen the levels.
    earlier = jnp.where(is_new_level, jnp.nan, levels.recent[..., 1:])
    recent = jnp.concatenate([earlier, counted[..., None]], -1)
    is_left_out = jnp.isnan(values) | (is_spike & (levels.streak > 0))  # A run of spikes counts as one.
    recent = jnp.where(is_left_out[..., None], levels.recent, recent)
    return is_spike, Levels(recent, jnp.where(is_spike, levels.streak + 1, 0))


def _level(recent: jax.Array, median: jax.Array, deviations: float) -> tuple[jax.Array, jax.Array]:
    """Returns the mean and the standard deviation, once all outliers are cut down to a ceiling.

    The ceiling comes from quantiles, so spikes cannot raise it unless they are over 40% of the values.
    """
    distances = abs(recent[..., -_QUANTILE_WINDOW:] - median[..., None])
    typical, _ = _quantile_and_count(distances, _TYPICAL_SHARE)
    ceiling = (median + deviations * _at_least(typical / _TYPICAL_DEVIATIONS, median))[..., None]
    values = jnp.where(recent > ceiling, ceiling, recent)
    mean = _nanmean(values)
    return mean, _at_least(jnp.sqrt(_nanmean(jnp.square(values - mean[..., None]))), mean)


def _at_least(deviation: jax.Array, level: jax.Array) -> jax.Array:
    return jnp.maximum(deviation, abs(level) * jnp.array(_LEAST_DEVIATIONS, level.dtype))


def _quantile_and_count(values: jax.Array, share: float) -> tuple[jax.Array, jax.Array]:
    """Returns a quantile of the values that are not NaN along the last axis, and how many those are.

    Comparing all pairs is several times as fast as XLA's sort, on a CPU.
    """
    ranks = (values[..., :, None] <= values[..., None, :]).sum(-2)
    count = ranks.max(-1)
    return jnp.where(ranks >= share * count[..., None], values, jnp.inf).min(-1), count


def _nanmean(values: jax.Array) -> jax.Array:
    """Returns the mean of the values that are not NaN along the last axis.

    This is one kernel, where `jnp.nanmean` is up to six on a CPU. On so few values, starting them is the whole cost.
    """

    def merge(left: Any, right: Any) -> Any:
        return left[0] + right[0], left[1] + right[1]

    is_number = ~jnp.isnan(values)
    operands = jnp.where(is_number, values, 0), is_number.astype(values.dtype)
    zero = jnp.array(0, values.dtype)
    total, count = jax.lax.reduce(operands, (zero, zero), merge, [values.ndim - 1])
    return total / count
