"""A task's initial variables: their shapes and shardings, and a pure function that makes them."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import core
from jax.sharding import Mesh

from elf import trees
from elf.cluster import sharding
from elf.errors import ConfigError, listing
from elf.step import keys
from elf.task import Batch, Task, Variables


class Initializer:
    def __init__(self, task: Task, seed: int, mesh: Mesh, batch: Batch) -> None:
        self._task, self._seed = task, seed
        self._mesh: Mesh | None = None
        self._built: dict[str, Any] = {}
        try:
            boxed = jax.eval_shape(self._boxed, batch)
        except RuntimeError as error:
            # Only for a model that asks, since under a mesh Flax refuses metadata that was written for another.
            if "mesh" not in str(error):
                raise
            self._mesh = mesh
            with self.context():
                boxed = jax.eval_shape(self._boxed, batch)
        shardings = sharding.of_variables(mesh, boxed)
        self.shapes: Variables = trees.map_named(
            lambda name, x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=shardings[name]),
            jax.eval_shape(_stored_form, trees.unbox(boxed)),
        )
        if counted := [name for name, x in trees.flatten(self.shapes["params"]).items() if not trees.is_float(x)]:
            raise ConfigError(
                f"{listing(counted)} cannot be trained, being no real numbers. Move them out of `params`."
            )

    def __call__(self, batch: Batch, given: Mapping[str, jax.Array]) -> Variables:
        return _stored_form(trees.map_named(given.get, trees.unbox(self._boxed(batch))))

    def context(self) -> contextlib.AbstractContextManager[Any]:
        return jax.set_mesh(self._mesh) if self._mesh else contextlib.nullcontext()

    def placed(self, given: Mapping[str, Any]) -> dict[str, jax.Array]:
        """With the arrays that the task already holds, as an NNX module does: else they would be compiled in."""
        shapes = trees.flatten(self.shapes)
        return {name: sharding.place(array, shapes[name].sharding) for name, array in {**self._built, **given}.items()}

    def _boxed(self, batch: Batch) -> Variables:
        variables = self._task.init(keys.derive(jax.random.key(self._seed), keys.Use.INIT), batch)
        if not isinstance(variables, Mapping) or not jax.tree.leaves(variables.get("params")):
            raise ConfigError('the task\'s `init` must return variables with parameters in them: {"params": ...}.')
        if "constants" in variables:
            raise ConfigError("the collection `constants` comes from the task's `constants()`. Leave it out of `init`.")
        arrays = ((name, x) for name, x in trees.flatten(variables).items() if isinstance(x, jax.Array | np.ndarray))
        self._built = {name: x for name, x in arrays if not isinstance(x, jax.core.Tracer) and trees.is_float(x)}
        return dict(core.unfreeze(dict(variables)))


def _stored_form(variables: Variables) -> Variables:
    return trees.cast_floats(jax.tree.map(jnp.asarray, variables), jnp.float32)
