"""The guard, which skips a step whose numbers are not finite, and halts the run after too many of those in a row."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from elf import trees
from elf.step.gradients import Gradients
from elf.task import Variables


class GuardState(NamedTuple):
    streak: Any
    """How many steps were skipped in a row."""


class Checks(NamedTuple):
    """A step is accepted only if all of these hold."""

    has_weight: Any
    is_finite: Any


class Verdict(NamedTuple):
    is_accepted: jax.Array
    is_running: jax.Array
    """This is false once the guard has halted. A step then changes nothing, so the host may find out late."""


@dataclasses.dataclass(frozen=True)
class Guard:
    max_skipped: int

    def initial_state(self, streak: int) -> GuardState:
        """Returns the state after so many skipped steps. A run that the guard had halted gets one more try."""
        return GuardState(np.int32(min(streak, self.max_skipped)))

    def halted_state(self) -> GuardState:
        return GuardState(np.int32(self.max_skipped + 1))

    def has_halted(self, streak: int) -> bool:
        return streak > self.max_skipped

    def is_running(self, state: GuardState) -> jax.Array:
        return state.streak <= self.max_skipped

    def judge(self, state: GuardState, checks: Checks) -> tuple[Verdict, GuardState]:
        is_running = self.is_running(state)
        is_accepted = is_running & checks.has_weight & checks.is_finite
        streak = jnp.where(is_accepted, 0, state.streak + is_running)
        return Verdict(is_accepted, is_running), GuardState(streak)


def check(gradients: Gradients, model_state: Variables) -> Checks:
    """`model_state` is the one that the gradients began with."""
    loss: Any = gradients.meters["loss"]
    has_weight = loss.weight > 0
    return Checks(has_weight, _all_finite(loss, gradients.norm, _changed_values(model_state, gradients.model_state)))


def _changed_values(before: trees.Tree, after: trees.Tree) -> trees.Tree:
    """Returns the new values, with zero for each one that stayed as it was, such as the infinities of a mask."""
    return jax.tree.map(
        lambda old, new: jnp.where(old == new, 0, new) if trees.is_inexact(new) else None, before, after
    )


def _all_finite(*values: trees.Tree) -> jax.Array:
    return jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(values) if trees.is_inexact(x)]).all()
