"""The train step, and the one program that runs any number of them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from elf import trees
from elf.errors import warn
from elf.meters import Mean, Meters
from elf.optim import schedules
from elf.optim.phases import Phase
from elf.step import convolutions, guard, keys, parts, phases
from elf.step.control_flow import ControlFlow
from elf.step.gradients import AccumulationConfig, GradientFunction, Gradients, MicroBatch, fused, multisteps
from elf.step.guard import Guard, GuardState, Verdict
from elf.step.loss import Objective
from elf.step.parts import PartScanner
from elf.step.phases import Attempt
from elf.step.state import TrainState, add_updates, end_step
from elf.task import Batch, Variables


class Carry(NamedTuple):
    """What one step passes on to the next."""

    state: TrainState
    guard: GuardState


class Statistics(NamedTuple):
    """What the host learns of one step."""

    meters: Meters
    """They are all zero for a skipped step. Once the guard has halted, a step still measures its batch."""
    streak: Any


@dataclasses.dataclass(frozen=True)
class TrainStep:
    objective: Objective
    phases: Sequence[Phase]
    logged: Sequence[schedules.Value]
    """The optimizer's values that the host wants to know."""
    accumulation: AccumulationConfig
    guard: Guard
    shardings: TrainState
    control_flow: ControlFlow

    def __call__(self, carry: Carry, constants: trees.Tree, batch: Batch) -> tuple[Carry, Statistics]:
        attempt = self._attempt_step(carry, constants, batch)
        verdict, guard_state = self.guard.judge(carry.guard, attempt.checks)
        state = self._update(carry.state, attempt, verdict)
        statistics = self._statistics(attempt, verdict, guard_state)
        return Carry(state, guard_state), statistics

    def span(self, carry: Carry, constants: trees.Tree, chunk: Batch, bounds: jax.Array) -> tuple[Carry, Any]:
        """Runs steps `bounds[0]` to `bounds[1]` of a chunk `[K, B, ...]`.

        It returns the carry, the statistics `[K]`, and the optimizer's hyperparameters in the last step. Every step
        goes through this one program, since two programs for the same maths do not give the same bits.
        """
        step = self.__call__
        if self.control_flow.rewrites_convolutions:
            step = functools.partial(convolutions.call_with_fast_layouts, step)
        step = jax.jit(step, inline=True)  # It is traced once, for both uses below.

        def body(index: Any, looped: tuple[Carry, Statistics]) -> tuple[Carry, Statistics]:
            carry, stacked = looped
            carry, statistics = step(carry, constants, jax.tree.map(lambda x: x[index], chunk))
            return carry, jax.tree.map(lambda stack, x: stack.at[index].set(x), stacked, statistics)

        chunk_size = len(jax.tree.leaves(chunk)[0])
        _, shapes = jax.eval_shape(step, carry, constants, jax.tree.map(lambda x: x[0], chunk))
        zeros = jax.tree.map(lambda x: jnp.zeros((chunk_size, *x.shape), x.dtype), shapes)
        if self.control_flow.loops_over_steps:
            carry, stacked = jax.lax.fori_loop(bounds[0], bounds[1], body, (carry, zeros))
        else:
            carry, stacked = body(bounds[0], (carry, zeros))
        hyperparameters = [schedules.at(value, carry.state.step - 1) for value in self.logged]
        return carry, (stacked, jnp.array(hyperparameters, jnp.float32))

    def micro_gradient(self, state: TrainState, constants: trees.Tree, batch: Batch) -> Any:
        """Returns each phase's gradient of one micro-batch of any size. `elf plan` traces it to estimate memory."""
        micro = MicroBatch(0, batch, jnp.arange(len(jax.tree.leaves(batch)[0])))
        return [self._gradient_function(phase, state, constants)(state.model_state, micro) for phase in self.phases]

    def _attempt_step(self, carry: Carry, constants: trees.Tree, batch: Batch) -> Attempt:
        attempt = functools.partial(self._attempt_phase, constants, batch)
        if not self.objective.phases:
            return attempt(self.phases[0], carry.state)
        only_measures = ~self.guard.is_running(carry.guard)
        return phases.in_turn(self.phases, attempt, carry.state, runs_all=only_measures)

    def _attempt_phase(self, constants: trees.Tree, batch: Batch, phase: Phase, state: TrainState) -> Attempt:
        state = state.replace(opt_state=phase.optimizer.own_state(state.opt_state))  # type: ignore[arg-type]
        gradients = self._gradients(phase, state, constants, batch)

        def to_state() -> TrainState:
            updates, opt_state = gradients.to_updates()
            params = add_updates(state.params, updates)
            return state.replace(params=params, opt_state=opt_state, model_state=gradients.model_state)

        meters = gradients.meters | {"grad_norm": Mean(gradients.norm, jnp.float32(1))}
        return Attempt(meters, guard.check(gradients, state.model_state), to_state)

    def _gradients(self, phase: Phase, state: TrainState, constants: trees.Tree, batch: Batch) -> Gradients:
        accumulate = multisteps if self.accumulation.mode == "multisteps" else fused
        scanner = self._part_scanner(batch)
        gradient = self._gradient_function(phase, state, constants, scanner)
        unroll = self.control_flow.unrolls_micro_batches
        gradients = accumulate(state, phase.optimizer, gradient, self._micro_batches(batch), unroll=unroll)
        if scanner and not scanner.was_called:
            warn(
                "accumulation.mode is whole, but the task's loss never calls `context.in_parts`, so the step takes the "
                "memory of the whole batch. Call the model through it, or use the mode fused."
            )
        return gradients

    def _update(self, state: TrainState, attempt: Attempt, verdict: Verdict) -> TrainState:
        def accept() -> TrainState:
            return end_step(attempt.to_state())

        def skip() -> TrainState:
            return state.replace(step=state.step + verdict.is_running)

        def select(accepted: jax.Array, skipped: jax.Array) -> jax.Array:
            return skipped if accepted is skipped else jnp.where(verdict.is_accepted, accepted, skipped)

        if self.control_flow.branches_to_skip:
            state = jax.lax.cond(verdict.is_accepted, accept, skip)
        else:
            state = jax.tree.map(select, accept(), skip())
        return jax.lax.with_sharding_constraint(state, self.shardings)

    def _statistics(self, attempt: Attempt, verdict: Verdict, guard_state: GuardState) -> Statistics:
        counts = verdict.is_accepted | ~verdict.is_running
        return Statistics(jax.tree.map(lambda x: jnp.where(counts, x, 0), attempt.meters), guard_state.streak)

    def _micro_batches(self, batch: Batch) -> MicroBatch:
        count = self.accumulation.loss_calls
        rows = jnp.arange(len(jax.tree.leaves(batch)[0]))
        stacked = parts.split((batch, rows), count, self.objective.task.row_group, self._mesh)
        return MicroBatch(jnp.arange(count), *stacked)

    def _part_scanner(self, batch: Batch) -> PartScanner | None:
        if not self.accumulation.splits_in_loss:
            return None
        rows = len(jax.tree.leaves(batch)[0])
        return PartScanner(rows, rows // self.accumulation.steps, self.objective.task.row_group, self._mesh)

    def _gradient_function(
        self, phase: Phase, state: TrainState, constants: trees.Tree, scanner: PartScanner | None = None
    ) -> GradientFunction:
        root_key = keys.of_phase(state.dropout_rng, phase.name)
        trainable = trees.without(state.params, phase.optimizer.grouping.frozen)

        def total_loss(trainable: trees.Tree, model_state: Variables, micro: MicroBatch) -> Any:
            context = self.objective.context(
                state,
                constants,
                train=True,
                phase=phase.name,
                key=keys.derive(root_key, keys.Use.TRAIN_CALL, state.step, micro.number),
                row_keys=keys.for_rows(keys.derive(root_key, keys.Use.TRAIN_ROW, state.step), micro.rows),
                mask=jnp.ones(len(micro.rows), bool),
                _scan_parts=scanner,
            )
            # The constraint holds for the gradient too, so that no device has to keep a whole one.
            params = jax.lax.with_sharding_constraint(trees.fill(trainable, state.params), self.shardings.params)
            meters: Any
            meters, model_state = self.objective({"params": params, **model_state}, constants, micro.batch, context)
            return meters["loss"].total, (meters, model_state)

        return lambda model_state, micro: jax.grad(total_loss, has_aux=True)(trainable, model_state, micro)

    @property
    def _mesh(self) -> Mesh:
        return self.shardings.dropout_rng.mesh  # type: ignore[attr-defined]
