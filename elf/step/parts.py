"""Splits a batch into micro-batches, and runs a function over them for `Context.in_parts`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax.linen.fp8_ops import fm32
from jax.sharding import Mesh

from elf import trees
from elf.cluster.sharding import row_shards, rows_sharding
from elf.errors import ConfigError
from elf.step import debugging
from elf.task import PartFunction


def split(tree: trees.Tree, parts: int, row_group: int, mesh: Mesh) -> trees.Tree:
    """Turns `[B, ...]` into `[parts, B / parts, ...]`. Group j goes to part j mod `parts`, so no row changes device."""

    def split_one(array: jax.Array) -> jax.Array:
        groups = array.reshape(len(array) // (parts * row_group), parts, row_group, *array.shape[1:])
        return groups.swapaxes(0, 1).reshape(parts, len(array) // parts, *array.shape[1:])

    return jax.lax.with_sharding_constraint(jax.tree.map(split_one, tree), rows_sharding(mesh, axis=1))


def _join(tree: trees.Tree, row_group: int, mesh: Mesh) -> trees.Tree:
    """Undoes `split`."""

    def join_one(array: jax.Array) -> jax.Array:
        parts, rows, *rest = array.shape
        groups = array.reshape(parts, rows // row_group, row_group, *rest)
        return groups.swapaxes(0, 1).reshape(parts * rows, *rest)

    return jax.lax.with_sharding_constraint(jax.tree.map(join_one, tree), rows_sharding(mesh))


@jax.custom_vjp
def _from_fm32(array: jax.Array) -> jax.Array:
    """Converts Flax's `fm32` to float32. JAX fails to take the gradient of that by itself."""
    return jax.lax.convert_element_type(array, jnp.float32)


_from_fm32.defvjp(
    lambda array: (_from_fm32(array), None), lambda _, gradient: (jax.lax.convert_element_type(gradient, fm32),)
)


def _narrowed(wide: jax.Array, dtype: Any) -> jax.Array:
    if wide.dtype == dtype:
        return wide
    return _from_fm32(wide) if wide.dtype == fm32 else wide.astype(dtype)


@dataclasses.dataclass(eq=False)
class PartScanner:
    """Runs a function on each micro-batch of `rows` rows. The backward pass runs it again, one micro-batch at a time.

    So only its results are kept for the whole batch, as in GradCache (Gao et al., 2021).
    """

    rows: int
    most_rows_at_once: int
    row_group: int
    mesh: Mesh
    was_called: bool = False
    overwritten: Sequence[Any] = ()
    """The arrays whose gradient is their next value. That is the maximum over the parts, and not the sum."""

    def __call__(self, function: PartFunction, state: Any, arrays: trees.Tree) -> tuple[Any, Any]:
        """Returns the last state, and the results in the order of the rows."""
        self.was_called = True
        self._check_inputs(arrays)
        stacked = split(arrays, self._count(), self.row_group, self.mesh)
        if debugging.is_eager():
            state, results = jax.lax.scan(function, state, stacked)
            return state, _join(results, self.row_group, self.mesh)
        first = jax.tree.map(lambda x: x[0], stacked)
        self._check_results(function, state, arrays, first)
        closed, captured = jax.closure_convert(function, state, first)

        widened = [self._widened(x) for x in captured]

        def body(state: Any, part: trees.Tree) -> tuple[Any, Any]:
            narrowed = (_narrowed(wide, x.dtype) for wide, x in zip(widened, captured, strict=True))
            state, results = closed(state, part, *narrowed)
            return jax.lax.stop_gradient(state), results

        state, results = jax.lax.scan(jax.checkpoint(body, prevent_cse=False), state, stacked)
        return state, _join(results, self.row_group, self.mesh)

    def _widened(self, captured: jax.Array) -> jax.Array:
        """The parts' gradients are added up in the type that this gives. Flax's `fm32` takes their maximum instead."""
        if not trees.is_float(captured):
            return captured
        if any(captured is array for array in self.overwritten):
            return jax.lax.convert_element_type(captured, fm32)
        return captured.astype(jnp.promote_types(captured.dtype, jnp.float32))

    def _count(self) -> int:
        """Returns the fewest parts that are small enough. An evaluation's batch may have any size."""
        groups = self.rows // row_shards(self.mesh) // self.row_group
        counts = (count for count in range(1, groups) if groups % count == 0)
        return next((count for count in counts if self.rows <= count * self.most_rows_at_once), groups)

    def _check_inputs(self, arrays: trees.Tree) -> None:
        shapes = [jnp.shape(array) for array in jax.tree.leaves(arrays)]
        if not shapes or any(shape[:1] != (self.rows,) for shape in shapes):
            raise ConfigError(
                f"context.in_parts needs arrays with one row for each of the batch's {self.rows} examples, and got "
                f"the shapes {shapes}. Let the function take any other value from around it."
            )

    def _check_results(self, function: PartFunction, state: Any, whole: trees.Tree, part: trees.Tree) -> None:
        """Two sizes are traced, since a matrix of all pairs of rows looks right at any one."""
        part_rows = trees.row_count(part)
        of_whole, of_part = (trees.paths(jax.eval_shape(function, state, given)[1]) for given in (whole, part))
        for (path, large), (_, small) in zip(of_whole, of_part, strict=True):
            if large.shape[:1] != (self.rows,) or small.shape != (part_rows, *large.shape[1:]):
                name = f" {trees.name_of(path)!r}" if path else ""
                raise ConfigError(
                    f"`whole` joins the model's outputs from the micro-batches, so each needs one row per example. "
                    f"The output{name} has shape {small.shape} for {part_rows} examples, and {large.shape} for "
                    f"{self.rows}. Compare rows in the loss, stack the views of an example along a second axis, "
                    "and repeat a single value for each row.",
                    "accumulation.mode",
                )
