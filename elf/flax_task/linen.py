"""Wraps a Linen module as two pure functions, `init` and `apply`, and watches its layers during each call."""

import contextlib
import dataclasses
import functools
import inspect
import re
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import flax.errors
import jax
from flax import core, linen

from elf import trees
from elf.errors import ConfigError
from elf.flax_task import calling
from elf.flax_task.calling import Call, Invoke, StreamNeedsKey
from elf.task import Variables

# Flax writes the transforms that a scope lies in into its debug path. These are the ones that take `split_rngs`.
_LOOP = re.compile(r"\b(scan|vmap|while_loop)\(")
_DROPOUT_NAME = re.compile(r"drop|stochastic_?depth", re.IGNORECASE)


class LinenModel:
    def __init__(self, module: linen.Module, collect: str | None) -> None:
        self.module = module
        self.collect = collect

    def init(self, invoke: Invoke, call: Call) -> Variables:
        variables = core.unfreeze(self.module.init(_rngs(call), method=self._watched(invoke, call)))
        return {name: tree for name, tree in variables.items() if name != self.collect and not _is_sown(tree)}

    def apply(self, variables: Variables, invoke: Invoke, call: Call) -> tuple[Any, Variables, dict[str, Any]]:
        """Returns the outputs, the updated collections, and the collection that `collect` names."""
        module = self.module if call.train else self._for_evaluation()
        collected = [self.collect] if self.collect else []
        mutable = [name for name in variables if call.train and calling.is_state(name)] + collected
        try:
            outputs, updated = module.apply(
                variables, rngs=_rngs(call), mutable=mutable, method=self._watched(invoke, call)
            )
        except flax.errors.ModifyScopeVariableError as error:
            if call.train:
                raise
            raise ConfigError(
                "the model changes its state in evaluation, so a layer such as BatchNorm is still in training mode: "
                f"{str(error).partition(' (http')[0]} {calling.CALL_ADVICE}"
            ) from error
        state = dict(core.unfreeze(updated))
        sown = {name: state.pop(name, {}) for name in collected}
        return outputs, state, sown

    def mode_fields(self) -> dict[str, Any]:
        """Returns the module's fields that are named like a mode flag, or none if its call takes such a flag."""
        if calling.declares_flag(self.module):
            return {}
        names = (field.name for field in dataclasses.fields(self.module))
        return {name: getattr(self.module, name) for name in names if name in calling.mode_flags(train=True)}

    def _for_evaluation(self) -> linen.Module:
        """Returns the module with its mode fields switched from training to evaluation."""
        training = calling.mode_flags(train=True)
        fields = self.mode_fields()
        switched: dict[str, Any] = {name: not value for name, value in fields.items() if value is training[name]}
        return self.module.clone(**switched) if switched else self.module

    def _watched(self, invoke: Invoke, call: Call) -> Callable[[linen.Module], Any]:
        """Returns a method for Linen's `init` or `apply`, which runs `invoke` and intercepts each submodule's calls."""
        # Interceptors do not run when `nn.jit` reuses a trace, which it does only for the same scope flags.
        flag = (self, call.has_key, *sorted(call.frozen_state))

        def method(module: Any) -> Any:
            for scope in _existing_scopes(module):  # A scope that is made later inherits its parent's flags.
                scope.flags = core.freeze({**scope.flags, "elf": flag})
            with linen.intercept_methods(functools.partial(_intercept, call)):
                return invoke(module)

        return method


def freezing_batch_norms(variables: Variables, frozen: frozenset[str]) -> contextlib.AbstractContextManager[Any]:
    """Makes each BatchNorm with `frozen` statistics use them, in the Linen models that a task applies by itself."""
    if not frozen:
        return contextlib.nullcontext()
    arrays = [array for name, array in trees.flatten(variables).items() if name in frozen]

    def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        is_batch_norm = isinstance(layer, linen.BatchNorm) and context.method_name == "__call__"
        if is_batch_norm and layer.scope is not None and not layer.scope.has_flag("elf"):
            # A model that gets only a part of the variables has other paths, and one under a transform other arrays.
            mean = layer.get_variable("batch_stats", "mean")
            if mean is not None and (calling.is_frozen(layer.path, frozen) or any(mean is array for array in arrays)):
                bound = inspect.signature(context.orig_method).bind(*args, **kwargs)
                return _with_running_statistics(layer, method, bound)
        return method(*args, **kwargs)

    return linen.intercept_methods(intercept)


def _intercept(call: Call, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """Calls a submodule's method, and notes its mode. A frozen BatchNorm is made to use its running statistics."""
    module = context.module
    scope = module.scope
    if scope is None or not scope.has_flag("elf"):  # It belongs to another model, which this one applies itself.
        return method(*args, **kwargs)
    call.modules[module.path] = module
    name = trees.name_of(module.path)
    object.__setattr__(module, "has_rng", functools.partial(_has_rng, call, scope))
    drawn: set[str] = set()
    scope.make_rng = functools.partial(_make_rng, call, scope, drawn)

    if isinstance(module, linen.BatchNorm) and context.method_name == "__call__":
        bound = inspect.signature(context.orig_method).bind(*args, **kwargs)
        if calling.is_frozen(module.path, call.frozen_state):
            return _with_running_statistics(module, method, bound)
        uses_batch = module.use_running_average is False or bound.arguments.get("use_running_average") is False
        call.note_layer("BatchNorm", name, is_training=uses_batch)
    outputs = method(*args, **kwargs)
    if isinstance(module, linen.Dropout) and context.method_name == "__call__" and module.rate != 0:
        # In evaluation mode, Dropout returns the very array that it was given.
        is_identity = any(outputs is x for x in [*args, *kwargs.values()])
        call.note_layer("dropout", name, is_training=not is_identity)
    elif _looks_like_dropout(module, drawn):
        call.note_layer("dropout", name, is_training=True)
    elif isinstance(module, linen.MultiHeadDotProductAttention) and module.dropout_rate != 0:
        call.note_layer("dropout", name, is_training=False)
    return outputs


def _make_rng(call: Call, scope: core.Scope, drawn: set[str], name: str = "params") -> Any:
    drawn.add(name)
    if not scope.has_rng(name):  # Linen is going to serve the stream from "params".
        in_loop = any(map(_LOOP.search, scope.debug_path))
        if name not in ("params", "dropout", *call.streams):
            if in_loop or not scope.has_rng("params"):
                raise StreamNeedsKey(name)
        elif in_loop and _is_params_key_repeated():
            call.repeated_stream = name
    return core.Scope.make_rng(scope, name)


def _has_rng(call: Call, scope: core.Scope, name: str) -> bool:
    """Returns what `has_rng` would in a plain loop, which passes keys in training only. Some models rely on it."""
    if name == "params" or (name == "dropout" and call.has_key):
        return scope.has_rng(name)
    return call.has_key


def _with_running_statistics(layer: linen.BatchNorm, method: Callable[..., Any], bound: inspect.BoundArguments) -> Any:
    field = layer.use_running_average
    if "use_running_average" in bound.arguments:  # Flax refuses to get it as both a field and an argument.
        bound.arguments["use_running_average"] = None
    object.__setattr__(layer, "use_running_average", True)
    try:
        return method(*bound.args, **bound.kwargs)
    finally:
        object.__setattr__(layer, "use_running_average", field)


def _is_params_key_repeated() -> bool:
    """Returns whether any of Flax's loops around this call gives all of its iterations the same key for "params".

    A scope does not record that. Only the running transform knows it, so this reads its variables from the stack.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals is vars(core.lift) and frame.f_code.co_name == "inner":
            groups, splits = frame.f_locals.get("rng_groups", ()), frame.f_locals.get("rng_splits", ())
            for group, is_split in zip(groups, splits, strict=False):
                if not is_split and any("params" in keys for keys in group):
                    return True
    return False


def _looks_like_dropout(module: linen.Module, drawn: set[str]) -> bool:
    """Returns whether a module drew random numbers, and its class or one of the streams is named like dropout."""
    if not drawn or "params" in drawn:  # "params" is drawn by `init`, and by `nn.jit`, which forks every stream.
        return False
    return any(map(_DROPOUT_NAME.search, (type(module).__name__, *drawn)))


def _existing_scopes(module: Any) -> Iterator[core.Scope]:
    """Yields the scope of a module that was just bound, and those of the modules that it was given as fields."""
    yield module.scope
    for child in module._state.children.values():
        if isinstance(child, linen.Module):
            yield from _existing_scopes(child)


def _rngs(call: Call) -> dict[str, jax.Array]:
    return {"params": call.key, "dropout": jax.random.fold_in(call.key, 1), **call.stream_keys(call.key)}


def _is_sown(collection: trees.Tree) -> bool:
    """Returns whether `sow` filled a collection. It appends to tuples, which as state would grow with each step."""
    leaves = jax.tree.leaves(collection, is_leaf=lambda node: type(node) is tuple)
    return all(type(leaf) is tuple for leaf in leaves)
