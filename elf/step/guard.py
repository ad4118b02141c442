"""The guard, which decides whether a step counts, and halts the run after too many bad ones."""

import dataclasses
import enum
import functools
import operator
from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import AfterValidator

from elf import trees
from elf.config.schema import Count, Natural, Positive, Section
from elf.errors import ConfigError
from elf.meters import Meters
from elf.step import spikes
from elf.step.spikes import Levels
from elf.task import Variables

RECENT_STEPS = 500
MOST_NOT_FINITE = 0.05
"""A run stops if more than this share of its recent steps is not finite."""
# So many steps are too few to tell a share from, unless the run has ended and no others will follow.
_TOLERATED = 10
_TOLERATED_AT_END = 5


def _check_range(steps: list[int]) -> list[int]:
    if len(steps) != 2 or steps[0] > steps[1]:
        raise ConfigError(f"{steps} is not a range. Give the first and the last step, as in [[1200, 1400]].")
    return steps


class GuardConfig(Section):
    max_skipped: Natural = 10
    """More non-finite steps than this stop the run, if they are in a row or are over 5% of the last 500 steps. After
    so many spikes in a row, their level is accepted."""
    divergence: bool = True
    """Fails a run whose loss blows up and does not recover. false is for a loss that is meant to rise."""
    spike: Positive | None = None
    """Skips a step whose loss or gradient norm is so many standard deviations above the recent level, such as 6."""
    skip_steps: list[Annotated[list[Count], AfterValidator(_check_range)]] = []
    """Inclusive ranges of steps whose data is passed over, such as `[[1200, 1400]]`."""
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
    PASSED_OVER = 2
    LOSS = 3
    NO_WEIGHT = 4
    GRADIENT = 5
    STATE = 6
    SPIKE = 7


NOT_FINITE = (Verdict.LOSS, Verdict.GRADIENT, Verdict.STATE)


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

    def initial_state(
        self, streak: int, levels: Levels | None = None, not_finite_steps: Iterable[int] = ()
    ) -> GuardState:
        """Returns the state after so many skipped steps. If those had halted the run, the count starts again."""
        empty = Levels.empty(len(self.prefixes))
        if not levels or levels.recent.shape != empty.recent.shape:
            levels = empty
        not_finite = np.isin(np.arange(RECENT_STEPS), [step % RECENT_STEPS for step in not_finite_steps])
        streak = 0 if self.has_halted(streak) else streak
        return GuardState(np.int32(streak), levels if self.config.spike else None, not_finite)

    def halted_state(self) -> GuardState:
        return self.initial_state(0)._replace(streak=self._halting_streak)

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
            Verdict.PASSED_OVER: self._is_passed_over(step),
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
        is_spike, levels = spikes.judge(state.levels, values, self.config.spike, self.config.max_skipped)
        is_sound = verdict == int(Verdict.ACCEPTED)
        levels = jax.tree.map(lambda new, old: jnp.where(is_sound, new, old), levels, state.levels)
        return jnp.where(is_sound & is_spike, int(Verdict.SPIKE), verdict), GuardState(streak, levels, not_finite)

    @property
    def _halting_streak(self) -> np.int32:
        return np.int32(min(self.config.max_skipped + 1, np.iinfo(np.int32).max))

    def _is_passed_over(self, step: Any) -> Any:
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
