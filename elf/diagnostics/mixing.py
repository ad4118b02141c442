"""Whether a task's loss mixes the rows of a batch, as a contrastive loss does. Accumulation changes such a loss."""

import dataclasses
import enum
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from elf import trees
from elf.flax_task.linen import freezing_batch_norms
from elf.flax_task.task import FlaxTask
from elf.step import rewriting
from elf.step.compiler import Precision
from elf.step.loss import Objective, task_variables, weight_of, without_sources
from elf.step.state import TrainState, variables
from elf.task import Batch, PartFunction, tasks_within

_TOLERANCE = 1e-5
_ENOUGH_ROWS = 8


class Mixing(enum.IntEnum):
    NONE = 0
    IN_LOSS = 1
    IN_MODEL = 2
    """The rows meet inside the function that `Context.in_parts` runs, which every mode gives only a micro-batch."""


def find(
    objective: Objective, precision: Precision, state: TrainState, constants: trees.Tree, batch: Batch, micro_rows: int
) -> Mixing:
    """Returns where the rows meet, in any phase. Every host must call this."""
    enough = micro_rows * math.ceil(max(_ENOUGH_ROWS, 2 * objective.task.row_group) / micro_rows)
    rows = min(enough, trees.row_count(batch))
    probes = (_Probe(objective, precision, phase, state, constants, batch, rows) for phase in objective.calls)
    return max(probe.mixing() for probe in probes)


@dataclasses.dataclass(frozen=True)
class _Probe:
    """Runs one phase's loss on a few arrangements of the first `rows` rows of a batch, all with the same keys."""

    objective: Objective
    precision: Precision
    phase: str | None
    state: TrainState
    constants: trees.Tree
    batch: Batch
    rows: int

    def mixing(self) -> Mixing:
        """BatchNorm mixes rows too, and so does mixup, but neither makes the loss another objective.

        So mixing that happens only in training counts only if each row meets most others, and not in a model with
        state. Only a FlaxTask can switch its BatchNorm off in training, so any other task with state is tried as in an
        evaluation.
        """
        task = self.objective.task
        has_state = any(map(trees.is_inexact, jax.tree.leaves(self.state.model_state)))
        if not has_state or any(isinstance(inner, FlaxTask) for inner in tasks_within(task)):
            in_training = self._losses(train=True)
            if all(map(_is_additive, in_training)):
                return Mixing.NONE
            if any(_reaches_most_rows(losses, task.row_group) for losses in in_training):
                place = self._place(train=True)
                if place is Mixing.IN_LOSS or not has_state:
                    return place
        return Mixing.NONE if all(map(_is_additive, self._losses(train=False))) else self._place(train=False)

    def _place(self, *, train: bool) -> Mixing:
        for usual, _, among_others, *_ in self._losses(train=train, rearranges_model=True):
            if abs(among_others - usual).sum() > _TOLERANCE * abs(usual).sum():
                return Mixing.IN_MODEL
        return Mixing.IN_LOSS

    def _losses(self, *, train: bool, rearranges_model: bool = False) -> list[np.ndarray]:
        """Returns `[orders, rows]` for the run's first, middle and last step, since a term may be switched on late."""
        replicated: Any = self.state.dropout_rng.sharding
        all_state = frozenset(trees.flatten(self.state.model_state))
        objective = dataclasses.replace(self.objective, frozen_state=all_state)
        row_losses = functools.partial(_row_losses, objective, self.phase, train, rearranges_model)
        quiet = functools.partial(rewriting.call_rewritten, rewriting.without_output, row_losses)
        program = self.precision.program(quiet, replicated.mesh, out_shardings=replicated)
        orders = _arrangements(self.rows, objective.task.row_group)
        steps = np.linspace(0, objective.total_steps - 1, 3).astype(np.int32)
        try:
            results = [program(self.state, self.constants, self.batch, orders, step) for step in steps]
        except Exception:  # The task need not work in a mode, or at a size, that the run does not use.
            return []
        return [np.asarray(result.block_until_ready(), np.float64) for result in results]


def _arrangements(rows: int, group: int) -> np.ndarray:
    """Returns five orders of rows: AB, BA, AA and BB for two halves A and B, and AB with another last group."""
    half = rows // group // 2 * group
    a, b, rest = np.split(np.arange(rows), [half, 2 * half])
    pairs = [np.concatenate([first, second, rest]) for first, second in ((a, b), (b, a), (a, a), (b, b))]
    return np.stack([*pairs, np.concatenate([np.arange(rows - group), np.arange(group)])])


def _is_additive(losses: np.ndarray) -> bool:
    """If each row's loss depends only on that row and its place, AB and BA add up to the same as AA and BB."""
    ab, ba, aa, bb = losses[:4].sum(axis=1)
    return not abs(ab + ba - aa - bb) > _TOLERANCE * abs(losses[:4]).sum() / 4  # NaN is no evidence.


def _reaches_most_rows(losses: np.ndarray, group: int) -> bool:
    before, after = losses[0, :-group], losses[4, :-group]
    changed = np.count_nonzero(abs(after - before) > _TOLERANCE / 10 * abs(before))
    return bool(changed > max(len(before) / 2, 1))


def _row_losses(
    objective: Objective,
    phase: str | None,
    train: bool,
    rearranges_model: bool,
    state: TrainState,
    constants: trees.Tree,
    batch: Batch,
    orders: jax.Array,
    step: jax.Array,
) -> jax.Array:
    """Returns `[orders, rows]`: each row's sum of loss x weight.

    With `rearranges_model`, the loss always gets the rows in their own order, and only the model gets the others.
    """
    params, ema_params = jax.tree.map(_not_all_zero, (state.params, state.ema_params))
    state = state.replace(step=step, params=params, ema_params=ema_params)
    weights = task_variables(variables(state, "raw"), constants, objective.dtype)
    rows = orders.shape[1]

    def in_order(order: jax.Array) -> jax.Array:
        context = objective.trial_context(state, constants, rows, phase, train=train)
        if rearranges_model:
            context = dataclasses.replace(context, _scan_parts=functools.partial(_among_other_rows, order))
            order = jnp.arange(rows)
        own_batch, context = without_sources(jax.tree.map(lambda column: column[order], batch), context)
        with freezing_batch_norms(weights, objective.frozen_state):
            output = objective.task.loss(weights, own_batch, context)
        weight = jnp.asarray(weight_of(output), jnp.float32)
        weight = weight.reshape(weight.shape + (1,) * (jnp.ndim(output.loss) - weight.ndim))
        return jnp.where(weight != 0, output.loss * weight, 0).reshape(rows, -1).sum(axis=1)

    return jax.lax.map(in_order, orders)


def _among_other_rows(order: jax.Array, function: PartFunction, state: Any, arrays: trees.Tree) -> tuple[Any, Any]:
    """Stands in for a `PartScanner`. A row that keeps its place in `order` is computed among the rows of that order."""
    new_state, results = function(state, arrays)
    _, rearranged = function(state, jax.tree.map(lambda array: array[order], arrays))
    keeps_place = order == jnp.arange(len(order))

    def choose(usual: jax.Array, other: jax.Array) -> jax.Array:
        if jnp.shape(usual)[:1] != order.shape:
            return usual
        return jax.vmap(jnp.where)(keeps_place, other, usual)

    return new_state, jax.tree.map(choose, results, rearranged)


def _not_all_zero(parameter: jax.Array) -> Any:
    """A layer that starts at zero gives every row the same output, which would hide any mixing."""
    if not trees.is_float(parameter):
        return parameter
    ripple = 0.1 * jnp.cos(jnp.arange(parameter.size, dtype=jnp.float32) ** 1.5).reshape(parameter.shape)
    return jnp.where(parameter.any(), parameter, ripple.astype(parameter.dtype))
