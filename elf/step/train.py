"""The train step, and the one program that runs any number of them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from elf import adapters, trees
from elf.errors import warn
from elf.meters import Mean, Meters
from elf.optim import schedules
from elf.optim.phases import Phase
from elf.step import debugging, guard, keys, overwritten, parts, phases, rewriting
from elf.step.control_flow import ControlFlow
from elf.step.gradients import AccumulationConfig, GradientFunction, Gradients, MicroBatch, fused, multisteps
from elf.step.guard import Guard, GuardState, Verdict
from elf.step.loss import ROW_LOSSES, Objective
from elf.step.parts import PartScanner
from elf.step.phases import Attempt, Findings
from elf.step.state import TrainState, add_updates, end_step
from elf.task import Batch, Variables


class Carry(NamedTuple):
    """What one step passes on to the next."""

    state: TrainState
    guard: GuardState


class Statistics(NamedTuple):
    """What the host learns of one step. A step that does not count still measures its batch."""

    meters: Meters
    verdict: Any
    streak: Any
    grad_norms: Any
    """One for each trainable parameter, in the order of their names."""
    is_state_finite: Any
    """One for each array of numbers in the model's state."""
    has_nan: Any
    """One for each of the batch's fields of floats."""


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
        attempt = self.attempt(carry, constants, batch)
        meters, grad_norms, changed_state = attempt.findings
        is_state_finite = jnp.array([guard.finite_arrays(changed) for changed in changed_state]).all(0)
        verdict, guard_state = self.guard.judge(carry.guard, carry.state.step + 1, meters, is_state_finite.all())
        state = self._update(carry.state, attempt, verdict)
        has_nan = self._fields_with_nan(batch, verdict)
        norms = jnp.array([grad_norms[name] for name in sorted(grad_norms)])
        statistics = Statistics(meters, verdict, guard_state.streak, norms, is_state_finite, has_nan)
        return Carry(state, guard_state), statistics

    def span(self, carry: Carry, constants: trees.Tree, chunk: Batch, bounds: jax.Array) -> tuple[Carry, Any]:
        """Runs steps `bounds[0]` to `bounds[1]` of a chunk `[K, B, ...]`.

        It returns the carry, the statistics `[K]`, and the optimizer's hyperparameters in the last step. Every step
        goes through this one program, since two programs for the same maths do not give the same bits.
        """
        if debugging.is_eager():
            return self._eager_span(carry, constants, chunk, int(bounds[0]))
        step = self.__call__
        if self.control_flow.rule:
            step = functools.partial(rewriting.call_rewritten, self.control_flow.rule, step)
        step = jax.jit(step, inline=True)  # It is traced once, for both uses below.

        def body(index: Any, looped: tuple[Carry, Statistics]) -> tuple[Carry, Statistics]:
            carry, stacked = looped
            carry, statistics = step(carry, constants, jax.tree.map(lambda x: x[index], chunk))
            return carry, jax.tree.map(lambda stack, x: stack.at[index].set(x), stacked, statistics)

        chunk_size = trees.row_count(chunk)
        _, shapes = jax.eval_shape(step, carry, constants, jax.tree.map(lambda x: x[0], chunk))
        zeros = jax.tree.map(lambda x: jnp.zeros((chunk_size, *x.shape), x.dtype), shapes)
        if self.control_flow.loops_over_steps:
            carry, stacked = jax.lax.fori_loop(bounds[0], bounds[1], body, (carry, zeros))
        else:
            carry, stacked = body(bounds[0], (carry, zeros))
        return carry, (stacked, self._hyperparameters(carry.state))

    def micro_gradient(self, state: TrainState, constants: trees.Tree, batch: Batch) -> Any:
        """Returns each phase's gradient of one micro-batch of any size. `elf plan` traces it to estimate memory."""
        micro = MicroBatch(0, batch, jnp.arange(trees.row_count(batch)))
        return [self._gradient_function(phase, state, constants)(state.model_state, micro) for phase in self.phases]

    def attempt(self, carry: Carry, constants: trees.Tree, batch: Batch) -> Attempt:
        """Returns all of a step that comes before the guard's verdict."""
        attempt = functools.partial(self._attempt_phase, constants, batch)
        if not self.objective.phases:
            return attempt(self.phases[0], carry.state)
        only_measures = self.guard.has_halted(carry.guard.streak)
        return phases.in_turn(self.phases, attempt, carry.state, runs_all=only_measures)

    def _fields_with_nan(self, batch: Batch, verdict: jax.Array) -> jax.Array:
        """Only the reason for a skip needs them. So where a branch is free, an accepted step does not look."""
        fields = [x for x in jax.tree.leaves(batch) if trees.is_inexact(x)]

        def look() -> jax.Array:
            return jnp.array([jnp.isnan(field).any() for field in fields], bool)

        if not (fields and self.control_flow.branches_to_skip):
            return look()
        return jax.lax.cond(verdict == int(Verdict.ACCEPTED), lambda: jnp.zeros(len(fields), bool), look)

    def _eager_span(self, carry: Carry, constants: trees.Tree, chunk: Batch, index: int) -> tuple[Carry, Any]:
        carry, statistics = self(carry, constants, jax.tree.map(lambda x: x[index], chunk))
        stacked = jax.tree.map(lambda x: np.broadcast_to(x, (index + 1, *np.shape(x))), statistics)
        return carry, (stacked, self._hyperparameters(carry.state))

    def _hyperparameters(self, state: TrainState) -> jax.Array:
        return jnp.array([schedules.at(value, state.step - 1) for value in self.logged], jnp.float32)

    def _attempt_phase(self, constants: trees.Tree, batch: Batch, phase: Phase, state: TrainState) -> Attempt:
        state = state.replace(opt_state=phase.optimizer.own_state(state.opt_state))  # type: ignore[arg-type]
        gradients = self._gradients(phase, state, constants, batch)

        def to_state() -> TrainState:
            updates, opt_state = gradients.to_updates()
            params = add_updates(state.params, updates)
            return state.replace(params=params, opt_state=opt_state, model_state=gradients.model_state)

        meters = gradients.meters | {"grad_norm": Mean(gradients.norm, jnp.float32(1))}
        changed_state = guard.changed_values(state.model_state, gradients.model_state)
        return Attempt(Findings(meters, gradients.norms, [changed_state]), to_state)

    def _gradients(self, phase: Phase, state: TrainState, constants: trees.Tree, batch: Batch) -> Gradients:
        accumulate = multisteps if self.accumulation.mode == "multisteps" else fused
        scanner = self._part_scanner(batch)
        gradient = self._gradient_function(phase, state, constants, scanner)
        unroll = self.control_flow.unrolls_micro_batches
        gradients = accumulate(state, phase.optimizer, gradient, self._micro_batches(batch), unroll=unroll)
        if scanner and not scanner.was_called:
            warn(
                "accumulation.steps saves no memory: the loss gets the whole batch (accumulation.mode: whole), and it "
                "never calls `context.in_parts`. Call the model through that."
            )
        return gradients

    def _update(self, state: TrainState, attempt: Attempt, verdict: jax.Array) -> TrainState:
        is_accepted = verdict == int(Verdict.ACCEPTED)

        def accept() -> TrainState:
            return end_step(attempt.to_state())

        def skip() -> TrainState:
            """A skipped step is counted, unless the guard had halted before it."""
            return state.replace(step=state.step + (verdict != int(Verdict.HALTED)))

        def select(accepted: jax.Array, skipped: jax.Array) -> jax.Array:
            return skipped if accepted is skipped else jnp.where(is_accepted, accepted, skipped)

        if self.control_flow.branches_to_skip:
            state = jax.lax.cond(is_accepted, accept, skip)
        else:
            state = jax.tree.map(select, accept(), skip())
        return jax.lax.with_sharding_constraint(state, self.shardings)

    def _micro_batches(self, batch: Batch) -> MicroBatch:
        count = self.accumulation.loss_calls
        rows = jnp.arange(trees.row_count(batch))
        stacked = parts.split((batch, rows), count, self.objective.task.row_group, self._mesh)
        return MicroBatch(jnp.arange(count), *stacked)

    def _part_scanner(self, batch: Batch) -> PartScanner | None:
        if not self.accumulation.splits_in_loss:
            return None
        rows = trees.row_count(batch)
        return PartScanner(rows, rows // self.accumulation.steps, self.objective.task.row_group, self._mesh)

    def _gradient_function(
        self, phase: Phase, state: TrainState, constants: trees.Tree, scanner: PartScanner | None = None
    ) -> GradientFunction:
        root_key = keys.of_phase(state.dropout_rng, phase.name)
        # This is outside the loop over the micro-batches. XLA would not move it there.
        cast_params = adapters.cast_unadapted(state.params, self.objective.dtype)
        trainable = trees.without(cast_params, phase.optimizer.grouping.frozen)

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
            params = jax.lax.with_sharding_constraint(trees.fill(trainable, cast_params), self.shardings.params)
            if scanner:
                scanner.overwritten = jax.tree.leaves(model_state.get(overwritten.COLLECTION))
            meters: Any
            meters, model_state = self.objective({"params": params, **model_state}, constants, micro.batch, context)
            if ROW_LOSSES in meters:  # Each micro-batch fills in its own rows, so that their sum has them all.
                in_whole_batch = functools.partial(self._in_whole_batch, micro.rows)
                meters[ROW_LOSSES] = jax.tree.map(in_whole_batch, meters[ROW_LOSSES])
            return meters["loss"].total, (meters, model_state)

        def gradient(model_state: Variables, micro: MicroBatch) -> Any:
            if overwritten.COLLECTION in model_state:
                loss = functools.partial(total_loss, micro=micro)
                grads, results = overwritten.gradient(
                    loss, trainable, state.model_state, model_state, micro.number, self.accumulation.loss_calls
                )
            else:
                grads, results = jax.grad(total_loss, has_aux=True)(trainable, model_state, micro)
            return optax.tree.cast_like(grads, trees.without(state.params, phase.optimizer.grouping.frozen)), results

        return gradient

    def _in_whole_batch(self, rows: jax.Array, values: jax.Array) -> jax.Array:
        whole = jnp.zeros((len(rows) * self.accumulation.loss_calls, *values.shape[1:]), values.dtype)
        return whole.at[rows].set(values)

    @property
    def _mesh(self) -> Mesh:
        return self.shardings.dropout_rng.mesh  # type: ignore[attr-defined]
