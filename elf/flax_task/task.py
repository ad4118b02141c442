"""FlaxTask, which holds the logic that Linen and NNX models share."""

import dataclasses
import functools
import glob
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx

from elf import trees
from elf.errors import ConfigError, listing, suggest, warn
from elf.flax_task import calling, input_rounding
from elf.flax_task.calling import Caller, Invoke, MethodCall, Mode, Observations
from elf.flax_task.linen import LinenModel
from elf.flax_task.nnx import NnxModel, layers_that_overwrite_weights
from elf.task import Batch, Context, Output, Task, Variables, tasks_within


class FlaxTask(Task):
    """Calls `model` on the batch's `inputs`, and `loss(outputs, batch)` on what comes out.

    In place of `inputs`, `call(model, batch, train)` may make the call itself. Nothing in the batch is then cast.
    `preprocess(batch, context)` runs first, on the device. `collect` names a sown collection,
    which `loss` gets as a keyword.
    """

    def __init__(
        self,
        model: linen.Module | nnx.Module,
        loss: Callable[..., Any],
        *,
        inputs: str | Sequence[str] | None = None,
        call: Callable[[Any, Batch, bool], Any] | None = None,
        preprocess: Callable[[Batch, Context], Batch] | None = None,
        collect: str | None = None,
    ) -> None:
        if not isinstance(model, linen.Module | nnx.Module):
            raise ConfigError(f"FlaxTask needs an instance of a Linen or NNX module, got {model!r}.")
        if (inputs is None) == (call is None):
            given = "neither" if call is None else "both"
            raise ConfigError(
                f"FlaxTask needs exactly one of `inputs` and `call`, and got {given}. "
                "`inputs` names the batch's fields to call the model with, and `call` makes the call itself."
            )
        if call is not None and not callable(call):
            raise ConfigError(f"FlaxTask's `call` must be a function of (model, batch, train), got {call!r}.")
        self.model = model
        self._model = LinenModel(model, collect) if isinstance(model, linen.Module) else NnxModel(model, collect)
        self._loss = loss
        self._inputs = (inputs,) if isinstance(inputs, str) else tuple(inputs or ())
        self._custom_call = call
        self._preprocess = preprocess
        self._owners: dict[str, type] | None = None
        self._caller = Caller()
        self._warnings_shown: list[str] = []

    def init(self, key: jax.Array, batch: Batch) -> Variables:
        self._warnings_shown.clear()
        _, invoke = self._prepare_call(batch, _first_context(key, batch))
        modules: dict[trees.Path, Any] = {}
        variables = self._caller.run(lambda invoke: self._model.init(key, invoke, modules), invoke)
        params = variables.get("params")
        layers = {trees.name_of(path): modules.get(path[:-1]) for path, _ in trees.paths(params)}
        self._owners = {name: type(layer) for name, layer in layers.items() if layer is not None}
        self._mark_depthwise_kernels(params, layers)
        self._bind_named_axes(modules)
        return variables

    def loss(self, variables: Variables, batch: Batch, context: Context) -> Output:
        batch, invoke = self._prepare_call(batch, context)
        # The model gets a derived key, because `preprocess` is free to use context.key itself.
        key = jax.random.fold_in(context.key, 0x7FFFFFFF)
        mode = Mode(train=context.train, has_key=context.train, frozen_state=context._frozen_state)
        outputs, state, sown = self._run_model(variables, key, invoke, mode)
        outputs, sown = trees.cast_floats((outputs, sown), jnp.float32)
        result = self._loss(outputs, batch, **sown)
        if not isinstance(result, Output):
            result = Output(result)
        return dataclasses.replace(result, state={**state, **(result.state or {})})

    def apply(
        self,
        variables: Variables,
        *inputs: Any,
        method: str | Callable[..., Any] | None = None,
        key: jax.Array | None = None,
        **kwargs: Any,
    ) -> Any:
        """Returns the model's outputs with these variables, in evaluation mode.

        `method` is another method to call: its name, or a function whose first argument is the model.
        `key` seeds the model's random streams. Any other keyword goes to the method.
        """
        variables = jax.tree.map(jnp.asarray, variables)
        invoke = MethodCall(inputs=inputs, train=False, method=method, keywords=kwargs)
        mode = Mode(train=False, has_key=key is not None)
        if key is None:
            key = jax.random.key(0)
        outputs, _, _ = self._run_model(variables, key, invoke, mode)
        return outputs

    def owners(self) -> Mapping[str, type]:
        if self._owners is None:
            raise ConfigError("a FlaxTask finds the owners of its parameters in `init`. Call that first.")
        return self._owners

    def _prepare_call(self, batch: Batch, context: Context) -> tuple[Batch, Invoke]:
        """Returns the preprocessed batch, and a function that calls a live model on it."""
        if self._preprocess:
            batch = self._preprocess(dict(batch), context)
        if call := self._custom_call:
            return batch, lambda model, _make_rngs=None: call(model, dict(batch), context.train)
        for name in self._inputs:
            if name not in batch:
                raise ConfigError(f"the batch has no input {name!r}. {suggest(name, batch)}")
        inputs = input_rounding.cast({name: batch[name] for name in self._inputs}, context.dtype)
        return batch, MethodCall(inputs=[inputs[name] for name in self._inputs], train=context.train)

    def _run_model(
        self, variables: Variables, key: jax.Array, invoke: Invoke, mode: Mode
    ) -> tuple[Any, Variables, dict[str, Any]]:
        """Returns the outputs, the updated state and the sown values, and warns of layers in the wrong mode."""
        seen = Observations()
        apply = functools.partial(self._model.apply, variables, key, mode=mode, seen=seen)
        result = self._caller.run(apply, invoke)
        self._warn_once(seen.warnings)
        if not mode.has_key:
            self._warn_once([calling.warning_for_evaluation(seen)])
        elif mode.train and not self._custom_call:
            self._warn_once([calling.warning_for_training(seen, self._unset_switches())])
        self._corrections_seen = tuple(dict.fromkeys([*self._corrections_seen, *seen.corrections]))
        return result

    def _unset_switches(self) -> list[str]:
        """Returns the fields and arguments, as `name=value`, that may keep the model out of training mode."""
        if calling.declares_flag(self.model):
            return []
        training = calling.mode_flags(train=True)
        fields = {name: value for name, value in self._model.mode_fields().items() if value != training[name]}
        unfilled = calling.unfilled_parameters(self.model, len(self._inputs))
        arguments = {p.name: p.default for p in unfilled if isinstance(p.default, bool)}
        switches = [f"{name}={value}" for name, value in (fields | arguments).items()]
        if not isinstance(self.model, linen.Sequential | nnx.Sequential):  # These only hand their keywords on.
            switches += [f"nothing in **{p.name}" for p in unfilled if p.kind is p.VAR_KEYWORD]
        return switches

    def _mark_depthwise_kernels(self, params: trees.Tree, layers: Mapping[str, Any]) -> None:
        """Gives each depthwise kernel the role "other", unless it has one. `layers` holds each parameter's layer."""
        shapes = {name: leaf.shape for name, leaf in trees.flatten(params).items()}
        for name, layer in layers.items():
            # Only the layer can tell a depthwise kernel from that of a convolution over one channel.
            is_grouped = getattr(layer, "feature_group_count", 1) > 1
            if is_grouped and shapes[name][-2:-1] == (1,):
                pattern = glob.escape(name)
                self.roles = {**self.roles, pattern: self.roles.get(pattern, "other")}

    def _bind_named_axes(self, modules: Mapping[trees.Path, Any]) -> None:
        for path, layer in modules.items():
            if not isinstance(layer, linen.BatchNorm | nnx.BatchNorm) or layer.axis_name is None:
                continue
            if layer.axis_index_groups is not None:
                raise ConfigError(
                    f"the layer {trees.name_of(path)!r} has axis_index_groups={layer.axis_index_groups}, but a run "
                    "does not depend on its devices: statistics are over the whole micro-batch. Remove the argument."
                )
            self._caller.bind_axes(jax.tree.leaves(layer.axis_name))

    def _warn_once(self, messages: Iterable[str | None]) -> None:
        """Shows each warning only once, since a run traces the model several times."""
        for message in messages:
            if message and message not in self._warnings_shown:
                self._warnings_shown.append(message)
                warn(message)


def casts_inputs(task: Task) -> bool:
    """Returns whether the task is or holds a FlaxTask that casts its model's inputs."""
    return any(isinstance(inner, FlaxTask) and inner._inputs for inner in tasks_within(task))


def notes(task: Task) -> Iterator[str]:
    """Yields the ways in which the task's Flax models train differently than in some plain loops."""
    models = (inner.model for inner in tasks_within(task) if isinstance(inner, FlaxTask))
    for model in models:
        if isinstance(model, nnx.Module) and (layers := layers_that_overwrite_weights(model)):
            yield (
                f"The weights that {listing(layers, 3)} normalises are stored as the optimizer leaves them, as in "
                "Linen. A loop with nnx.grad would store the normalised ones, and so take other steps."
            )


def _first_context(key: jax.Array, batch: Batch) -> Context:
    """Returns the context for `init`, when there are no weights yet."""
    rows = len(jax.tree.leaves(batch)[0])
    return Context(
        train=True,
        step=jnp.int32(0),
        progress=jnp.float32(0),
        key=key,
        row_keys=jax.random.split(key, rows),
        mask=jnp.ones(rows, bool),
        ema={},
        dtype=jnp.float32,
    )
