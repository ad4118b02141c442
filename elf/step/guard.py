"""The guard, which decides whether a step counts, and halts the run after too many bad ones in a row."""

import dataclasses
import enum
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


def _check_range(steps: list[int]) -> list[int]:
    if len(steps) != 2 or steps[0] > steps[1]:
        raise ConfigError(f"{steps} is not a range. Give the first and the last step, as in [[1200, 1400]].")
    return steps


class GuardConfig(Section):
    max_skipped: Natural = 10
    """More non-finite steps in a row than this stop the run. After so many spikes in a row, their level is accepted."""
    spike: Positive | None = None
    """Skips a step whose loss or gradient norm is so many standard deviations above the recent level, such as 6."""
    skip_steps: list[Annotated[list[Count], AfterValidator(_check_range)]] = []
    """Inclusive ranges of steps whose data is passed over, such as `[[1200, 1400]]`."""
    stall_seconds: Positive | None = 600.0
    """Waiting longer than this for data, or for a step after the first, stops the run. null waits for ever."""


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
    """How many steps were not finite or had no weight, since one was accepted."""
    levels: Levels | None


@dataclasses.dataclass(frozen=True)
class Guard:
    config: GuardConfig
    prefixes: tuple[str, ...]
    """What comes before the names of each phase's meters."""

    def initial_state(self, streak: int, levels: Levels | None = None) -> GuardState:
        """Returns the state after so many skipped steps. A run that the guard had halted gets one more try."""
        empty = Levels.empty(len(self.prefixes))
        if not levels or levels.recent.shape != empty.recent.shape:
            levels = empty
        return GuardState(np.int32(min(streak, self.config.max_skipped)), levels if self.config.spike else None)

    def halted_state(self) -> GuardState:
        return self.initial_state(0)._replace(streak=np.int32(self.config.max_skipped + 1))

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
        if not (self.config.spike and state.levels):
            return verdict, GuardState(streak, None)

        values = jnp.array([[meter.total / meter.weight for meter in pair] for pair in zip(losses, norms, strict=True)])
        is_spike, levels = spikes.judge(state.levels, values, self.config.spike, self.config.max_skipped)
        is_sound = verdict == int(Verdict.ACCEPTED)
        levels = jax.tree.map(lambda new, old: jnp.where(is_sound, new, old), levels, state.levels)
        return jnp.where(is_sound & is_spike, int(Verdict.SPIKE), verdict), GuardState(streak, levels)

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
