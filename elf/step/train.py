"""The train step, and the one program that runs any number of them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from elf import trees
from elf.cluster.sharding import rows_sharding
from elf.meters import Mean, Meters
from elf.optim import schedules
from elf.optim.chain import Optimizer
from elf.step import keys
from elf.step.control_flow import ControlFlow
from elf.step.gradients import AccumulationConfig, GradientFunction, Gradients, MicroBatch, fused, multisteps, split
from elf.step.guard import Guard, GuardState, Verdict
from elf.step.loss import Objective
from elf.step.state import TrainState, apply_updates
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
    optimizer: Optimizer
    accumulation: AccumulationConfig
    guard: Guard
    shardings: TrainState
    control_flow: ControlFlow

    def __call__(self, carry: Carry, constants: trees.Tree, batch: Batch) -> tuple[Carry, Statistics]:
        gradients = self._gradients(carry.state, constants, batch)
        verdict, guard_state = self.guard.check(carry.guard, gradients, carry.state.model_state)
        state = self._update(carry.state, gradients, verdict)
        statistics = self._statistics(gradients, verdict, guard_state)
        return Carry(state, guard_state), statistics

    def span(self, carry: Carry, constants: trees.Tree, chunk: Batch, bounds: jax.Array) -> tuple[Carry, Any]:
        """Runs steps `bounds[0]` to `bounds[1]` of a chunk `[K, B, ...]`.

        It returns the carry, the statistics `[K]`, and the optimizer's hyperparameters in the last step. Every step
        goes through this one program, since two programs for the same maths do not give the same bits.
        """
        step = jax.jit(self.__call__, inline=True)  # It is traced once, for both uses below.

        def body(index: Any, looped: tuple[Carry, Statistics]) -> tuple[Carry, Statistics]:
            carry, stacked = looped
            carry, statistics = step(carry, constants, jax.tree.map(lambda x: x[index], chunk))
            return carry, jax.tree.map(lambda stack, x: stack.at[index].set(x), stacked, statistics)

        chunk_size = len(jax.tree.leaves(chunk)[0])
        _, shapes = jax.eval_shape(step, carry, constants, jax.tree.map(lambda x: x[0], chunk))
        zeros = jax.tree.map(lambda x: jnp.zeros(chunk_size, x.dtype), shapes)
        if self.control_flow.loops_over_steps:
            carry, stacked = jax.lax.fori_loop(bounds[0], bounds[1], body, (carry, zeros))
        else:
            carry, stacked = body(bounds[0], (carry, zeros))
        hyperparameters = [schedules.at(value, carry.state.step - 1) for value in self.optimizer.logged.values()]
        return carry, (stacked, jnp.array(hyperparameters, jnp.float32))

    def micro_gradient(self, state: TrainState, constants: trees.Tree, batch: Batch) -> Any:
        """Returns the gradient of one micro-batch of any size. `elf plan` traces it to estimate memory."""
        rows = jnp.arange(len(jax.tree.leaves(batch)[0]))
        return self._gradient_function(state, constants)(state.model_state, MicroBatch(0, batch, rows))

    def _gradients(self, state: TrainState, constants: trees.Tree, batch: Batch) -> Gradients:
        accumulate = fused if self.accumulation.mode == "fused" else multisteps
        gradient = self._gradient_function(state, constants)
        unroll = self.control_flow.unrolls_micro_batches
        return accumulate(state, self.optimizer, gradient, self._micro_batches(batch), unroll=unroll)

    def _update(self, state: TrainState, gradients: Gradients, verdict: Verdict) -> TrainState:
        def accept() -> TrainState:
            updates, opt_state = gradients.to_updates()
            return apply_updates(state.replace(opt_state=opt_state, model_state=gradients.model_state), updates)

        def skip() -> TrainState:
            return state.replace(step=state.step + verdict.is_running)

        def select(accepted: jax.Array, skipped: jax.Array) -> jax.Array:
            return skipped if accepted is skipped else jnp.where(verdict.is_accepted, accepted, skipped)

        if self.control_flow.branches_to_skip:
            state = jax.lax.cond(verdict.is_accepted, accept, skip)
        else:
            state = jax.tree.map(select, accept(), skip())
        return jax.lax.with_sharding_constraint(state, self.shardings)

    def _statistics(self, gradients: Gradients, verdict: Verdict, guard_state: GuardState) -> Statistics:
        meters = gradients.meters | {"grad_norm": Mean(gradients.norm, jnp.float32(1))}
        counts = verdict.is_accepted | ~verdict.is_running
        return Statistics(jax.tree.map(lambda x: jnp.where(counts, x, 0), meters), guard_state.streak)

    def _micro_batches(self, batch: Batch) -> MicroBatch:
        mesh = self.shardings.dropout_rng.mesh  # type: ignore[attr-defined]
        parts = self.accumulation.steps
        rows = jnp.arange(len(jax.tree.leaves(batch)[0]))
        stacked = jax.tree.map(lambda x: split(x, parts, self.objective.task.row_group), (batch, rows))
        return MicroBatch(jnp.arange(parts), *jax.lax.with_sharding_constraint(stacked, rows_sharding(mesh, axis=1)))

    def _gradient_function(self, state: TrainState, constants: trees.Tree) -> GradientFunction:
        root_key = state.dropout_rng
        trainable = trees.without(state.params, self.optimizer.grouping.frozen)

        def total_loss(trainable: trees.Tree, model_state: Variables, micro: MicroBatch) -> Any:
            context = self.objective.context(
                state,
                constants,
                train=True,
                key=keys.derive(root_key, keys.Use.TRAIN_CALL, state.step, micro.number),
                row_keys=keys.for_rows(keys.derive(root_key, keys.Use.TRAIN_ROW, state.step), micro.rows),
                mask=jnp.ones(len(micro.rows), bool),
            )
            # The constraint holds for the gradient too, so that no device has to keep a whole one.
            params = jax.lax.with_sharding_constraint(trees.fill(trainable, state.params), self.shardings.params)
            meters: Any
            meters, model_state = self.objective({"params": params, **model_state}, constants, micro.batch, context)
            return meters["loss"].total, (meters, model_state)

        return lambda model_state, micro: jax.grad(total_loss, has_aux=True)(trainable, model_state, micro)
