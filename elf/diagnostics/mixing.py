"""Whether a task's loss mixes the rows of a batch, as a contrastive loss does. Accumulation changes such a loss."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from elf import trees
from elf.errors import warn
from elf.step.loss import Objective, task_variables, weight_of
from elf.step.precision import Precision
from elf.step.state import TrainState, variables
from elf.task import Batch

_TOLERANCE = 1e-5
_ENOUGH_ROWS = 8


def warn_if_rows_mix(
    objective: Objective, precision: Precision, state: TrainState, constants: trees.Tree, batch: Batch, parts: int
) -> None:
    """Warns if splitting the batch into so many micro-batches changes the loss. Every host must call this."""
    batch_size = trees.row_count(batch)
    rows = batch_size // parts
    try:
        is_mixed = any(
            _mixes_rows(objective, precision, phase, state, constants, batch, rows) for phase in objective.calls
        )
    except Exception:  # The task need not work in a mode, or at a size, that the run does not use.
        return
    if is_mixed:
        warn(
            "the loss of a row depends on the other rows, as a contrastive loss does. "
            f"With accumulation.steps={parts}, each call sees only {rows} of the batch's "
            f"{batch_size} rows, which is another objective. Set accumulation.mode to whole, so that it sees all."
        )


def _mixes_rows(
    objective: Objective,
    precision: Precision,
    phase: str | None,
    state: TrainState,
    constants: trees.Tree,
    batch: Batch,
    micro_rows: int,
) -> bool:
    """Runs the loss on a few arrangements of the rows of `batch`, all with the same keys.

    BatchNorm mixes rows too, and so does mixup, but neither makes the loss another objective. So a model with state is
    tried as in an evaluation, and a loss that mixes only in training counts only if it mixes each row with most others.
    """
    group = objective.task.row_group
    enough = micro_rows * math.ceil(max(_ENOUGH_ROWS, 2 * group) / micro_rows)
    rows = min(enough, trees.row_count(batch))
    orders = _arrangements(rows, group)
    replicated: Any = state.dropout_rng.sharding

    def losses(*, train: bool) -> np.ndarray:
        row_losses = functools.partial(_row_losses, objective, phase, train=train)
        program = precision.program(row_losses, replicated.mesh, out_shardings=replicated)
        return np.asarray(program(state, constants, batch, orders).block_until_ready(), np.float64)

    if not jax.tree.leaves(state.model_state):
        in_training = losses(train=True)
        if _is_additive(in_training):
            return False
        if _reaches_most_rows(in_training, group):
            return True
    return not _is_additive(losses(train=False))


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
    state: TrainState,
    constants: trees.Tree,
    batch: Batch,
    orders: jax.Array,
    *,
    train: bool,
) -> jax.Array:
    """Returns `[orders, rows]`: each row's sum of loss x weight."""
    weights = variables(state, "raw")
    weights = weights | {"params": jax.tree.map(_not_all_zero, weights["params"])}
    weights = task_variables(weights, constants, objective.dtype)
    rows = orders.shape[1]
    context = objective.trial_context(state, constants, rows, phase, train=train)

    def in_order(order: jax.Array) -> jax.Array:
        output = objective.task.loss(weights, jax.tree.map(lambda column: column[order], batch), context)
        weight = jnp.asarray(weight_of(output), jnp.float32)
        weight = weight.reshape(weight.shape + (1,) * (jnp.ndim(output.loss) - weight.ndim))
        return jnp.where(weight != 0, output.loss * weight, 0).reshape(rows, -1).sum(axis=1)

    return jax.lax.map(in_order, orders)


def _not_all_zero(parameter: jax.Array) -> Any:
    """A layer that starts at zero gives every row the same output, which would hide any mixing."""
    if not trees.is_float(parameter):
        return parameter
    ripple = 0.1 * jnp.cos(jnp.arange(parameter.size, dtype=jnp.float32) ** 1.5).reshape(parameter.shape)
    return jnp.where(parameter.any(), parameter, ripple.astype(parameter.dtype))
