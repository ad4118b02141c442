"""Calls a model in training or evaluation mode, and checks that its layers followed that mode.

Flax has no single way to pass a mode, so `MethodCall` passes whichever of the common flags a method declares. `Caller`
retries a call that needs its flags by position, or needs a named axis. What the layers then did is recorded in
`Observations`, from which a wrong mode is found. `StreamFinder` gives the model's random streams their keys.
"""

import dataclasses
import functools
import inspect
import re
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import flax.errors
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


def mode_flags(*, train: bool) -> dict[str, bool]:
    """Returns the argument and field names that elf recognises as mode flags, each with its value in this mode."""
    return {"train": train, "training": train, "is_training": train, "deterministic": not train}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mode:
    """How a model is to behave in one call."""

    train: bool
    has_key: bool
    """Whether the caller wants random draws: in training, or when `FlaxTask.apply` is given a key."""
    frozen_state: frozenset[str] = frozenset()
    """The names of the state that `optimizer.freeze_statistics` freezes, such as `batch_stats/norm/mean`."""

    def freezes(self, batch_norm: trees.Path) -> bool:
        return trees.name_of(("batch_stats", *batch_norm, "mean")) in self.frozen_state


@dataclasses.dataclass
class Observations:
    """What the model's layers and random streams did during one call."""

    layers: dict[tuple[LayerKind, str], bool] = dataclasses.field(default_factory=dict)
    """Whether each layer that has a mode ran in training mode."""
    repeated_streams: list[str] = dataclasses.field(default_factory=list)
    """The streams that give each iteration of a loop the same numbers, though the model did not ask for that."""

    def note_layer(self, kind: LayerKind, name: str, *, is_training: bool) -> None:
        key = kind, name or "the model itself"
        self.layers[key] = self.layers.get(key, False) or is_training


def problem_in_evaluation(seen: Observations) -> str | None:
    """Returns a message if some layer stayed in training mode."""
    stuck = [f"{kind} in {name}" for (kind, name), is_training in seen.layers.items() if is_training]
    if not stuck:
        return None
    return (
        f"the model is evaluated with layers in training mode: {listing(stuck, 3)}. FlaxTask switches only an "
        f"argument or a field named {listing(mode_flags(train=True))}. {CALL_ADVICE} "
        "To `apply`, pass the model's own switch as a keyword, or a `key` if the noise is meant."
    )


def problem_with_streams(seen: Observations) -> str | None:
    if not seen.repeated_streams:
        return None
    name = seen.repeated_streams[0]
    return (
        f"the model draws from the stream {name!r} inside nn.scan or nn.vmap, whose `split_rngs` does not list it, so "
        f"every iteration gets the same random numbers. Add {name!r}: True to `split_rngs`, or False if that is meant."
    )


def problem_in_training(seen: Observations, switches: list[str]) -> str | None:
    """Returns a message if no layer was in training mode, and one of the model's `switches` may be the reason."""
    if not switches or not seen.layers or any(seen.layers.values()):
        return None
    idle = [f"{kind} in {name}" for kind, name in seen.layers]
    return (
        f"the model trains with {listing(idle, 3)} in evaluation mode, and with {listing(switches)}. "
        f"If that is its mode, build the model in training mode, or pass the mode to it. {CALL_ADVICE}"
    )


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
        signature = inspect.signature(function)
        unfilled = _parameters_after(signature, len(self.inputs))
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
            self._check_arguments(signature, keywords)
            if positional:
                raise _KeywordFlagsFailed from error
            raise

    def _check_arguments(self, signature: inspect.Signature, keywords: Mapping[str, Any]) -> None:
        try:
            signature.bind(*self.inputs, **keywords)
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

    def bind_axes(self, names: Iterable[str]) -> None:
        """Binds these axes in every call. Any other axis is bound once a call has failed for the lack of it."""
        self._axis_names = list(dict.fromkeys([*self._axis_names, *names]))

    def run(self, function: Callable[[Invoke], T], invoke: Invoke) -> T:
        """Returns `function(invoke)`, passing the mode flags by keyword or, if that fails, by position.

        A model under `nn.remat(static_argnums=...)` or `nn.vmap` needs them by position, and one under
        `nn.jit(static_argnames=...)` needs them by keyword. Flax offers no way to tell these cases apart.
        """
        if not isinstance(invoke, MethodCall):
            return self._with_axes(function, invoke)
        positional = dataclasses.replace(invoke, flags_by_position=True)
        if invoke.method in self._positional_methods:
            return self._with_axes(function, positional)
        try:
            return self._with_axes(function, invoke)
        except _KeywordFlagsFailed as failure:
            first_error = failure.__cause__
        try:
            result = self._with_axes(function, positional)
        except (TypeError, ValueError) as error:
            if str(error) == str(first_error):
                raise
            error.add_note("FlaxTask passed the mode flag by keyword, and then by position. Both calls failed.")
            raise error from first_error
        self._positional_methods.append(invoke.method)
        return result

    def _with_axes(self, function: Callable[[Invoke], T], invoke: Invoke) -> T:
        """Returns `function(invoke)`, with every named axis that the model uses bound.

        A model written for `pmap` reduces over an axis that it does not bind itself. Here it sees the whole micro-batch
        at once, so each axis has size 1, and `pmean` over it changes nothing.
        """
        while True:
            run = functools.partial(function, invoke)
            for name in self._axis_names:
                run = functools.partial(_under_axis, name, run)
            try:
                return run()
            except NameError as error:
                unbound = re.search(r"unbound axis name: (.+?)(?:\. |$)", str(error), re.MULTILINE)
                if not unbound or unbound[1] in self._axis_names:
                    raise
                self._axis_names.append(unbound[1])


def unfilled_parameters(model: Any, inputs: int) -> list[inspect.Parameter]:
    """Returns the parameters of the model's `__call__` that are left after `inputs` positional arguments."""
    if not callable(model):
        return []
    signature = inspect.signature(_bound_method(model, None))
    return list(_parameters_after(signature, inputs).values())


def parameters_after(function: Callable[..., Any], inputs: int) -> dict[str, inspect.Parameter]:
    """Returns the function's parameters that are left after `inputs` positional arguments."""
    try:
        return _parameters_after(inspect.signature(function), inputs)
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return {}


def declares_flag(model: Any) -> bool:
    """Returns whether the model's `__call__` takes a mode flag."""
    return any(parameter.name in mode_flags(train=True) for parameter in unfilled_parameters(model, 0))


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
        return any(p.name == "rngs" and p.default is p.empty for p in unfilled_parameters(layer, 0))
    return False


def _parameters_after(signature: inspect.Signature, num_inputs: int) -> dict[str, inspect.Parameter]:
    """Returns the parameters that are left after `num_inputs` positional arguments."""
    unfilled = {}
    for index, (name, parameter) in enumerate(signature.parameters.items()):
        is_positional = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        if index >= num_inputs or not is_positional:
            unfilled[name] = parameter
    return unfilled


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


class Streams:
    """The streams of one call of a model."""

    def __init__(self, own: Iterable[str], *, cache_key: object) -> None:
        self.own = sorted(own)
        """The names of the streams that are given their own keys."""
        self.missing: set[str] = set()
        """The names of other streams that turned out to need a key. The code that watches the call adds them."""
        self.cache_key = cache_key
        """Flax's `jit` may reuse a trace only while this value is the same, since a reused call is not watched."""

    def keys(self, key: jax.Array) -> dict[str, jax.Array]:
        return {name: jax.random.fold_in(key, zlib.crc32(name.encode())) for name in self.own}


class StreamFinder:
    """Runs a model's calls, and finds which of its named random streams need keys of their own.

    Flax serves a stream that has no key from a default one. That is right until a transform such as `nn.scan` splits
    one of the two and not the other. So a stream gets its own key if it is drawn inside such a transform.
    """

    def __init__(self) -> None:
        self._needs_probe = False

    def run(self, call: Callable[[Streams], T]) -> T:
        """Returns the result of `call`. Once a model has needed a stream, each call is first traced to find them."""
        if not self._needs_probe:
            streams = Streams((), cache_key=self)
            try:
                result = call(streams)
                if not streams.missing:
                    return result
            except flax.errors.InvalidRngError:
                if not streams.missing:
                    raise
            self._needs_probe = True
        names = _probe(call, known=set())
        return call(Streams(names, cache_key=self))


def _probe(call: Callable[[Streams], object], known: set[str]) -> set[str]:
    """Returns the streams that need their own keys. It computes nothing, and leaves nothing in a traced program."""
    streams = Streams(known, cache_key=object())

    def discard_result() -> None:
        call(streams)

    try:
        jax.eval_shape(discard_result)
    except flax.errors.InvalidRngError:
        if streams.missing <= known:
            raise
        return _probe(call, known | streams.missing)  # The error cut the call short, so there may be more.
    return known | streams.missing
