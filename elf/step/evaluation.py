"""The step of an evaluation. If a task's rows affect one another, its last batch runs without the padding."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from elf import trees
from elf.cluster.sharding import replicated
from elf.errors import ConfigError, first_line
from elf.metrics import Meters
from elf.step.compiler import Precision
from elf.step.gradients import PartScanner
from elf.step.loss import Objective, of_phases
from elf.step.state import KeyUse, TrainState, derive_key, key_of_phase, keys_for_rows
from elf.task import Batch, Context, PartFunction, Variables


class NeedsFullBatch(ConfigError):
    """The task cannot be traced on the rows that the last batch has without its padding."""


def eval_context(
    objective: Objective, state: TrainState, constants: trees.Tree, rows: int, bounds: jax.Array, **fields: Any
) -> Context:
    """Returns the context for examples `bounds[0]` to `bounds[1]` of a set. Any further rows are padding."""
    root_key = key_of_phase(state.dropout_rng, fields.get("phase"))
    indices = bounds[0] + jnp.arange(rows)
    return objective.context(
        state,
        constants,
        train=False,
        key=derive_key(root_key, KeyUse.EVAL_CALL, bounds[0]),
        row_keys=keys_for_rows(derive_key(root_key, KeyUse.EVAL_ROW), indices),
        mask=indices < bounds[1],
        **fields,
    )


def eval_step(
    objective: Objective,
    scanner: Callable[..., Any] | None,
    state: TrainState,
    weights: Variables,
    constants: trees.Tree,
    batch: Batch,
    bounds: jax.Array,
) -> Meters:
    """Returns the sums of these weights over one batch of an evaluation set."""
    rows = trees.row_count(batch)
    meters = {}
    for phase in objective.calls:
        context = eval_context(objective, state, constants, rows, bounds, phase=phase, _scan_parts=scanner)
        meters[phase], _ = objective(weights, constants, batch, context)
    return of_phases(meters)


def differ(first: trees.Tree, second: trees.Tree) -> bool:
    """Returns whether two results differ by more than rounding."""
    first_arrays, second_arrays = (jax.tree.leaves(jax.device_get(result)) for result in (first, second))
    pairs = zip(first_arrays, second_arrays, strict=True)
    return not all(np.allclose(a, b, rtol=1e-5, atol=0, equal_nan=True) for a, b in pairs)


def unpadded(step: Callable[..., Any], rows: int, precision: Precision, mesh: Mesh) -> Callable[..., Any]:
    """Returns a program for `step(state, weights, constants, batch, bounds)` that gives it only the first `rows`.

    The batch is cut inside the program, where the rows need not divide evenly among the devices.
    """

    def on_first_rows(state: Any, weights: Any, constants: Any, batch: Batch, bounds: jax.Array) -> Any:
        try:
            return step(state, weights, constants, jax.tree.map(lambda column: column[:rows], batch), bounds)
        except (TypeError, ValueError, AssertionError) as error:
            raise NeedsFullBatch(
                f"the padding of the last batch changes the results, and the task fails on its {rows} rows alone: "
                f"{first_line(error)} Leave out the rows where `context.mask` is false, or make this key divide the "
                "number of examples.",
                "eval.batch_size",
            ) from error

    program = precision.program(on_first_rows, mesh, out_shardings=replicated(mesh))

    def call(*arguments: Any) -> Any:
        with jax.set_mesh(mesh):
            return program(*arguments)

    return call


def scanner_for(scanner: PartScanner, rows: int) -> Callable[[PartFunction, Any, Any], tuple[Any, Any]]:
    """Returns the scanner for fewer rows than its own. They are padded for the model alone, so that they split."""

    def scan(function: PartFunction, state: Any, arrays: trees.Tree) -> tuple[Any, Any]:
        repeated = jnp.arange(scanner.rows) % rows
        state, results = scanner(function, state, jax.tree.map(lambda array: array[repeated], arrays))
        return state, jax.tree.map(lambda result: result[:rows], results)

    return scan
