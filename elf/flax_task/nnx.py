"""An NNX module as two pure functions over plain dicts, with the collections named as in Linen."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx

from elf import trees
from elf.task import Variables

_COLLECTIONS = {nnx.Param: "params", nnx.BatchStat: "batch_stats", nnx.Intermediate: "intermediates"}


class NnxModel:
    def __init__(self, module: nnx.Module, collect: str | None) -> None:
        self.module = module
        self.collect = collect

    def init(
        self, key: jax.Array, arguments: list[Any], flags: dict[str, bool]
    ) -> tuple[Variables, dict[trees.Path, Any]]:
        """The variables that the module was built with, and each submodule by its path."""
        variables = _collections(self.module, _boxed)
        kept = {name: tree for name, tree in variables.items() if name not in (self.collect, "intermediates")}
        return kept, dict(nnx.iter_modules(self.module))  # type: ignore[arg-type]

    def apply(
        self, variables: Variables, key: jax.Array, arguments: list[Any], flags: dict[str, bool], *, train: bool
    ) -> tuple[Any, Variables, dict[str, Any]]:
        """The outputs, the updated collections and the collected one."""
        module: Any = nnx.merge(*nnx.split(self.module), copy=True)
        for name in ("intermediates", self.collect):  # left from a call before training
            nnx.pop(module, lambda _, value, name=name: _collection(value) == name)  # type: ignore[misc]
        for number, (path, variable) in enumerate(nnx.to_flat_state(nnx.state(module, nnx.Variable))):
            # Streams start afresh from `key`, so that no key or counter has to be kept between steps.
            if isinstance(variable, nnx.RngKey):
                variable.set_value(jax.random.split(jax.random.fold_in(key, number + 1), variable.shape))
            elif isinstance(variable, nnx.RngCount):
                variable.set_value(jnp.zeros_like(variable.get_value()))
            else:
                variable.set_value(trees.unbox(_at(variables[_collection(variable)], path)))
        nnx.Module.train(module) if train else nnx.Module.eval(module)
        takes_rngs = "rngs" in inspect.signature(type(module).__call__).parameters
        outputs = module(*arguments, **flags, **({"rngs": nnx.Rngs(jax.random.fold_in(key, 0))} if takes_rngs else {}))
        after = _collections(module, lambda variable: variable.get_value())
        state = {name: tree for name, tree in after.items() if name in variables and name != "params"}
        return outputs, state, {self.collect: after.get(self.collect, {})} if self.collect else {}


def _collection(variable: Any) -> str:
    kinds = (name for kind, name in _COLLECTIONS.items() if isinstance(variable, kind))
    return next(kinds, type(variable).__name__)


def _boxed(variable: Any) -> Any:
    """Its partitioning metadata goes in the box that Linen uses."""
    names = variable.get_metadata().get("out_sharding")
    return linen.Partitioned(variable.get_value(), tuple(names)) if names else variable.get_value()


def _collections(module: nnx.Module, value: Callable[[Any], Any]) -> Variables:
    found = nnx.to_flat_state(nnx.state(module, nnx.Variable))
    return trees.nest(
        ((_collection(variable), *path), value(variable))
        for path, variable in found
        if not isinstance(variable, nnx.RngState)
    )


def _at(tree: trees.Tree, path: tuple[Any, ...]) -> Any:
    return _at(tree[path[0]], path[1:]) if path else tree
