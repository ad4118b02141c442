"""A Linen module as two pure functions."""

import dataclasses
from typing import Any

import jax
from flax import core, linen

from elf import trees
from elf.task import Variables


@dataclasses.dataclass(frozen=True)
class LinenModel:
    module: linen.Module
    collect: str | None

    def init(
        self, key: jax.Array, arguments: list[Any], flags: dict[str, Any]
    ) -> tuple[Variables, dict[trees.Path, Any]]:
        """The variables, and each submodule by its path."""
        modules: dict[trees.Path, Any] = {}

        def note_module(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
            if context.module.scope is not None:
                modules[context.module.path] = context.module
            return call(*args, **kwargs)

        with linen.intercept_methods(note_module):
            variables = dict(core.unfreeze(self.module.init(_streams(key), *arguments, **flags)))
        state = {name: tree for name, tree in variables.items() if name != self.collect and not _sown(tree)}
        return state, modules

    def apply(
        self, variables: Variables, key: jax.Array, arguments: list[Any], flags: dict[str, Any], *, train: bool
    ) -> tuple[Any, Variables, dict[str, Any]]:
        """The outputs, the updated collections and the collected one."""
        mutable = [name for name in variables if train and name not in ("params", "constants")]
        collected = [self.collect] if self.collect else []
        outputs, updated = self.module.apply(
            variables, *arguments, **flags, rngs=_streams(key), mutable=mutable + collected
        )
        state = dict(core.unfreeze(updated))
        sown = {name: state.pop(name, {}) for name in collected}
        return outputs, state, sown


def _streams(key: jax.Array) -> dict[str, jax.Array]:
    # Linen serves a stream of any other name from "params".
    return {"params": key, "dropout": jax.random.fold_in(key, 1)}


def _sown(collection: trees.Tree) -> bool:
    """`sow` appends to tuples, which would grow with each step if they were kept as state."""
    leaves = jax.tree.leaves(collection, is_leaf=lambda node: type(node) is tuple)
    return all(type(leaf) is tuple for leaf in leaves)
