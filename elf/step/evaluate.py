"""The evaluation step."""

import jax
import jax.numpy as jnp

from elf import trees
from elf.monitor.meters import Meters
from elf.step import keys
from elf.step.objective import Objective
from elf.step.state import TrainState
from elf.task import Batch, Variables


def eval_step(
    objective: Objective, state: TrainState, own: Variables, constants: trees.Tree, batch: Batch, bounds: jax.Array
) -> Meters:
    """The sums of one set of weights over examples `bounds[0]` to `bounds[1]`. Further rows are padding."""
    indices = bounds[0] + jnp.arange(len(jax.tree.leaves(batch)[0]))
    context = objective.context(
        state,
        constants,
        train=False,
        key=keys.derive(state.dropout_rng, keys.Use.EVAL_CALL, bounds[0]),
        row_keys=keys.for_rows(keys.derive(state.dropout_rng, keys.Use.EVAL_ROW), indices),
        mask=indices < bounds[1],
    )
    return objective(own, constants, batch, context)[0]
