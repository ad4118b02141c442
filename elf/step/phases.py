"""Runs the phases of a step in turn, each on the state that the one before has left."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import optax

from elf import trees
from elf.meters import Meters
from elf.optim.chain import OptimizerState
from elf.optim.phases import Phase
from elf.step import debugging
from elf.step.loss import of_phases
from elf.step.state import TrainState
from elf.task import Variables

RARE_SCOPE = "one_step_in_"
"""A count of FLOPs divides by the number that follows this in a scope's name."""


class Findings(NamedTuple):
    """What a step or a phase has measured."""

    meters: Meters
    grad_norms: dict[str, jax.Array]
    changed_state: list[Variables]
    """For each phase, the values of the model's state that it has changed."""


class Attempt(NamedTuple):
    """A step or a phase, before the guard decides whether it counts."""

    findings: Findings
    to_state: Callable[[], TrainState]
    """Returns the state with new weights, optimizer state and model state. The averages and the step have not moved."""


class _Owned(NamedTuple):
    """The part of the state that a phase may change. No other has to pass through its branch."""

    params: trees.Tree
    opt_state: OptimizerState
    model_state: Variables


def in_turn(
    phases: Sequence[Phase],
    attempt: Callable[[Phase, TrainState], Attempt],
    state: TrainState,
    *,
    runs_all: jax.Array,
) -> Attempt:
    """Returns the attempts of the phases as one. With `runs_all`, those that are not due run too."""
    meters = {}
    grad_norms: dict[str, jax.Array] = {}
    changed_state = []
    for phase in phases:
        is_due = ((state.step + 1) % phase.every == 0) | runs_all
        owned, findings = _run_if_due(phase, attempt, state, is_due)
        meters[phase.name] = findings.meters
        grad_norms |= findings.grad_norms
        changed_state += findings.changed_state
        state = state.replace(
            params=trees.fill(owned.params, state.params),
            opt_state=owned.opt_state.merged_into(state.opt_state),  # type: ignore[arg-type]
            model_state=owned.model_state,
        )
    return Attempt(Findings(of_phases(meters), grad_norms, changed_state), lambda: state)


def _run_if_due(
    phase: Phase, attempt: Callable[[Phase, TrainState], Attempt], state: TrainState, is_due: jax.Array
) -> tuple[_Owned, Findings]:
    """Returns what the phase leaves. If it is not due, that is the state as it was, and zeros for its findings."""

    def owned(state: Any) -> _Owned:
        params = trees.without(state.params, phase.optimizer.grouping.frozen)
        return _Owned(params, phase.optimizer.own_state(state.opt_state), state.model_state)

    def run() -> tuple[_Owned, Findings]:
        findings, to_state = attempt(phase, state)
        return owned(to_state()), findings

    if phase.every == 1:
        return run()
    if debugging.is_eager():  # The loss must not be traced, so the phase runs just to give the zeros their shapes.
        ran, findings = run()
        return (ran, findings) if is_due else (owned(state), optax.tree.zeros_like(findings))
    _, shapes = jax.eval_shape(run)
    with jax.named_scope(f"{RARE_SCOPE}{phase.every}"):
        return jax.lax.cond(is_due, run, lambda: (owned(state), optax.tree.zeros_like(shapes)))
