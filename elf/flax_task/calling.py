"""Calls a model in training or evaluation mode, and checks that its layers followed that mode.

Flax has no single way to pass a mode, so `MethodCall` passes whichever of the common flags a method declares. `Caller`
retries a call that needs its flags by position, a named axis, or a key for a random stream. What the layers then did is
recorded in the `Call`, from which a wrong mode is found.
"""

import dataclasses
import functools
import inspect
import re
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import jax
from flax import linen, nnx
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT

from elf import trees
from elf.errors import ConfigError, listing, suggest

T = TypeVar("T")
LayerKind = Literal["dropout", "BatchNorm"]
Method = str | Callable[..., Any] | None
"""A method's name, a function whose first argument is the model, or None for `__call__`."""
Invoke = Callable[..., Any]
"""Takes a live model, and for NNX also a function that makes its `rngs`. It returns the model's outputs."""

CALL_ADVICE = "Make the call yourself, as in FlaxTask(model, loss, call=lambda model, batch, train: ...)."


def is_state(collection: str) -> bool:
    """Returns whether a call in training may update this collection, as BatchNorm updates `batch_stats`."""
    return collection not in ("params", "constants", OVERWRITE_WITH_GRADIENT)


def is_frozen(batch_norm: trees.Path, frozen_state: frozenset[str]) -> bool:
    return trees.name_of(("batch_stats", *batch_norm, "mean")) in frozen_state


def mode_flags(*, train: bool) -> dict[str, bool]:
    """Returns the argument and field names that elf recognises as mode flags, each with its value in this mode."""
    return {"train": train, "training": train, "is_training": train, "deterministic": not train}


@dataclasses.dataclass(kw_only=True)
class Call:
    """One call of a model: how it is to behave, and what its layers and random streams then did."""

    key: jax.Array
    train: bool
    has_key: bool
    """Whether the caller wants random draws: in training, or when `FlaxTask.apply` is given a key."""
    frozen_state: frozenset[str] = frozenset()
    """The names of the state that `optimizer.freeze_statistics` freezes, such as `batch_stats/norm/mean`."""
    streams: list[str] = dataclasses.field(default_factory=list)
    """The named random streams that get keys of their own. Flax serves any other from a default stream."""

    modules: dict[trees.Path, Any] = dataclasses.field(default_factory=dict)
    """Each submodule, by its path."""
    layers: dict[tuple[LayerKind, str], bool] = dataclasses.field(default_factory=dict)
    """Whether each layer that has a mode ran in training mode."""
    repeated_stream: str | None = None
    """A stream that gave each iteration of a loop the same numbers, though the model did not ask for that."""

    def stream_keys(self, key: jax.Array) -> dict[str, jax.Array]:
        return {name: jax.random.fold_in(key, zlib.crc32(name.encode())) for name in sorted(self.streams)}

    def note_layer(self, kind: LayerKind, name: str, *, is_training: bool) -> None:
        key = kind, name or "the model itself"
        self.layers[key] = self.layers.get(key, False) or is_training

    def problem_in_evaluation(self) -> str | None:
        """Returns a message if some layer stayed in training mode."""
        stuck = [f"{kind} in {name}" for (kind, name), is_training in self.layers.items() if is_training]
        if not stuck:
            return None
        return (
            f"the model is evaluated with layers in training mode: {listing(stuck, 3)}. FlaxTask switches only an "
            f"argument or a field named {listing(mode_flags(train=True))}. {CALL_ADVICE} "
            "To `apply`, pass the model's own switch as a keyword, or a `key` if the noise is meant."
        )

    def problem_in_training(self, switches: list[str]) -> str | None:
        """Returns a message if no layer was in training mode, and one of the model's `switches` may be the reason."""
        if not switches or not self.layers or any(self.layers.values()):
            return None
        idle = [f"{kind} in {name}" for kind, name in self.layers]
        return (
            f"the model trains with {listing(idle, 3)} in evaluation mode, and with {listing(switches)}. "
            f"If that is its mode, build the model in training mode, or pass the mode to it. {CALL_ADVICE}"
        )

    def problem_with_streams(self) -> str | None:
        if not (name := self.repeated_stream):
            return None
        return (
            f"the model draws from the stream {name!r} inside nn.scan or nn.vmap, whose `split_rngs` does not list it, "
            f"so every iteration gets the same random numbers. Add {name!r}: True to `split_rngs`, or False if that is "
            "meant."
        )


class StreamNeedsKey(Exception):
    """The model has drawn from the named stream inside a transform, such as `nn.scan`.

    The default stream cannot serve it there, since the transform may split one of the two and not the other.
    """


class _KeywordFlagsFailed(Exception):
    """A call with mode flags as keywords failed, and the flags could be passed by position instead."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class MethodCall:
    """A call of one method, with whichever mode flags the method declares."""

    inputs: Sequence[Any]
    train: bool
    method: Method = None
    keywords: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    flags_by_position: bool = False

    def __call__(self, model: Any, make_rngs: Callable[[], nnx.Rngs] | None = None) -> Any:
        function = _bound_method(model, self.method)
        unfilled = parameters_after(function, len(self.inputs))
        keywords: dict[str, Any] = {
            name: value for name, value in mode_flags(train=self.train).items() if name in unfilled
        }
        flags = list(keywords)
        if make_rngs and ("rngs" in unfilled or _is_sequential_that_needs_rngs(function)):
            keywords["rngs"] = make_rngs()
        keywords.update(self.keywords)

        positional = _arguments_up_to_last_flag(unfilled, flags, keywords)
        if self.flags_by_position:
            other_keywords = {name: value for name, value in keywords.items() if name not in positional}
            return function(*self.inputs, *positional.values(), **other_keywords)
        try:
            return function(*self.inputs, **keywords)
        except ConfigError:
            raise
        except (TypeError, ValueError) as error:
            self._check_arguments(function, keywords)
            if positional:
                raise _KeywordFlagsFailed from error
            raise

    def _check_arguments(self, function: Callable[..., Any], keywords: Mapping[str, Any]) -> None:
        try:
            inspect.signature(function).bind(*self.inputs, **keywords)
        except TypeError as error:
            raise ConfigError(
                f"the model cannot be called with {len(self.inputs)} input(s) and the keywords {list(keywords)}: "
                f"{error}. {CALL_ADVICE}"
            ) from None


class Caller:
    """Runs a model's calls, and remembers what each needed in order to succeed."""

    def __init__(self) -> None:
        self._axis_names: list[str] = []
        self._positional_methods: list[Method] = []
        self._has_needed_streams = False

    def bind_axes(self, names: Iterable[str]) -> None:
        """Binds these axes in every call. Any other axis is bound once a call has failed for the lack of it."""
        self._axis_names = list(dict.fromkeys([*self._axis_names, *names]))

    def run(self, function: Callable[[Invoke, Call], T], invoke: Invoke, call: Call) -> T:
        """Returns `function(invoke, call)`, passing the mode flags by keyword or, if that fails, by position.

        A model under `nn.remat(static_argnums=...)` or `nn.vmap` needs them by position, and one under
        `nn.jit(static_argnames=...)` needs them by keyword. Flax offers no way to tell these cases apart.
        """
        if not isinstance(invoke, MethodCall):
            return self._retrying(function, invoke, call)
        positional = dataclasses.replace(invoke, flags_by_position=True)
        if invoke.method in self._positional_methods:
            return self._retrying(function, positional, call)
        try:
            return self._retrying(function, invoke, call)
        except _KeywordFlagsFailed as failure:
            first_error = failure.__cause__
        try:
            result = self._retrying(function, positional, call)
        except (TypeError, ValueError) as error:
            if str(error) == str(first_error):
                raise
            error.add_note("FlaxTask passed the mode flag by keyword, and then by position. Both calls failed.")
            raise error from first_error
        self._positional_methods.append(invoke.method)
        return result

    def _retrying(self, function: Callable[[Invoke, Call], T], invoke: Invoke, call: Call) -> T:
        """Tries again with each stream's key and each named axis that the model turns out to need.

        A model written for `pmap` reduces over an axis that it does not bind itself. Here it sees the whole micro-batch
        at once, so each axis has size 1, and `pmean` over it changes nothing.
        """
        while True:
            run = functools.partial(function, invoke, call)
            for name in self._axis_names:
                run = functools.partial(_under_axis, name, run)
            try:
                if self._has_needed_streams:  # An attempt that fails here leaves nothing in the traced program.
                    jax.eval_shape(functools.partial(_without_result, run))
                return run()
            except StreamNeedsKey as stream:
                call.streams.append(stream.args[0])
                self._has_needed_streams = True
            except NameError as error:
                unbound = re.search(r"unbound axis name: (.+?)(?:\. |$)", str(error), re.MULTILINE)
                if not unbound or unbound[1] in self._axis_names:
                    raise
                self._axis_names.append(unbound[1])


def parameters_after(function: Callable[..., Any], inputs: int) -> dict[str, inspect.Parameter]:
    """Returns the function's parameters that are left after `inputs` positional arguments."""
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return {}
    filled = [name for name, p in parameters.items() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][:inputs]
    return {name: parameter for name, parameter in parameters.items() if name not in filled}


def call_parameters(model: Any, inputs: int = 0) -> list[inspect.Parameter]:
    """Returns the parameters of the model's `__call__` that are left after `inputs` positional arguments."""
    return list(parameters_after(model.__call__, inputs).values()) if callable(model) else []


def declares_flag(model: Any) -> bool:
    """Returns whether the model's `__call__` takes a mode flag."""
    return any(parameter.name in mode_flags(train=True) for parameter in call_parameters(model))


def _without_result(function: Callable[[], object]) -> None:
    function()


def _under_axis(name: str, function: Callable[[], T]) -> T:
    """Returns `function()`, computed under a named axis of size 1."""
    batched = jax.vmap(function, axis_name=name, axis_size=1)()
    return jax.tree.map(lambda x: x[0], batched)


def _bound_method(model: Any, method: Method) -> Callable[..., Any]:
    if callable(method):
        return functools.partial(getattr(method, "__func__", method), model)
    target = model if method is None else getattr(model, method, None)
    if not callable(target):
        methods = [name for name, value in vars(type(model)).items() if callable(value) and name[0] != "_"]
        hint = suggest(method, methods) if method else CALL_ADVICE
        raise ConfigError(f"the model {type(model).__name__} has no method {method or '__call__'!r}. {hint}")
    return target.__call__ if isinstance(target, linen.Module | nnx.Module) else target


def _is_sequential_that_needs_rngs(function: Any) -> bool:
    """Returns whether `function` calls an `nnx.Sequential` that cannot train without `rngs`.

    Newer versions of Flax hide that argument in `**kwargs`. It is passed only where it is needed, because a layer
    prefers it to its own streams, which would change the random numbers of a stored run.
    """
    return getattr(function, "__func__", None) is nnx.Sequential.__call__ and _needs_rngs(function.__self__)


def _needs_rngs(layer: Any) -> bool:
    if isinstance(layer, nnx.Sequential):
        return any(_needs_rngs(inner) for inner in layer.layers)
    if isinstance(layer, nnx.Dropout):
        return layer.rate != 0 and layer.rngs is None
    if isinstance(layer, nnx.Module):
        return any(p.name == "rngs" and p.default is p.empty for p in call_parameters(layer))
    return False


def _arguments_up_to_last_flag(
    unfilled: Mapping[str, inspect.Parameter], flags: list[str], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the arguments that must follow the inputs for the flags to go by position, or none if they cannot."""
    arguments: dict[str, Any] = {}
    for name, parameter in unfilled.items():
        if all(flag in arguments for flag in flags):
            break
        if parameter.kind is not parameter.POSITIONAL_OR_KEYWORD:
            return {}
        arguments[name] = keywords.get(name, parameter.default)
    return arguments
