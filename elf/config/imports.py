"""`module:function` names, and the options that a config gives to such a function."""

import contextlib
import importlib
import inspect
import os
import re
import sys
import typing
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import pydantic

from elf.config.schema import Integer, Real, show, validate
from elf.errors import ConfigError, suggest, under

_NAME = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_EMPTY = inspect.Parameter.empty
_STRICTER_TYPES: dict[Any, Any] = {int: Integer, float: Real}


@contextlib.contextmanager
def working_directory_on_path() -> Iterator[None]:
    """Lets the block import modules from the working directory, which an installed command does not search."""
    folder = os.getcwd()
    is_added = folder not in sys.path  # Otherwise `remove` would take the earlier entry, and so reorder the path.
    if is_added:
        sys.path.append(folder)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        if is_added:
            sys.path.remove(folder)


def find_function(name: str) -> Callable[..., Any]:
    """Imports and returns the callable that `module:function` names."""
    if not re.fullmatch(f"{_NAME}:{_NAME}", name):
        raise ConfigError(f"{name!r} is not of the form module:function, as in my_package.tasks:make_task.")
    module, _, attributes = name.partition(":")
    try:
        with working_directory_on_path():
            target: Any = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # The user's module exists, and one of its own imports failed.
        raise ConfigError(f"there is no module {module!r}, installed or in {os.getcwd()}.") from None
    for attribute in attributes.split("."):
        if not hasattr(target, attribute):
            public = [other for other in dir(target) if not other.startswith("_")]
            raise ConfigError(f"{module} has no {attribute!r}. {suggest(attribute, public)}")
        target = getattr(target, attribute)
    if not callable(target):
        raise ConfigError(f"{name} is {show(target)}, which cannot be called.")
    return target


def keywords(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Returns the function's parameters that can be passed by name."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # Some built-in functions have no signature.
        return {}
    return {name: p for name, p in parameters.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def with_defaults(
    function: Callable[..., Any], given: Mapping[str, Any], owner: str, supplied: Collection[str] = ()
) -> dict[str, Any]:
    """Returns the given options, plus the function's defaults that YAML can hold. A wrong or missing name is an error.

    `supplied` are the arguments that come from elf, not from the config.
    """
    known = {name: p for name, p in keywords(function).items() if name not in supplied}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(function).parameters.values())
    for name, value in given.items():
        if name not in known and not takes_any:
            hint = suggest(name, known) if known else "It takes none."
            raise ConfigError(f"unknown option of {owner} (set to {show(value)}). {hint}", name)
    for name, parameter in known.items():
        if parameter.default is _EMPTY and name not in given:
            raise ConfigError(f"{owner} requires this option.", name)
    defaults = {name: p.default for name, p in known.items() if _is_storable(p.default)}
    return defaults | dict(given)


def _is_storable(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_storable, value))
    return type(value) in (bool, int, float, str, type(None))


def typed(function: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options converted to the types that the function asks for.

    For example, `no` becomes False for a flag, and `1e3` becomes 1000 for an integer.
    """
    known = keywords(function)
    annotated = function.__init__ if inspect.isclass(function) else function
    try:
        hints = typing.get_type_hints(annotated, include_extras=True)
    except (NameError, TypeError):
        hints = {}
    result = dict(options)
    for name, value in options.items():
        default = known[name].default if name in known else _EMPTY
        if value is default:
            continue
        # If pydantic cannot check the type, the value is passed on as it is.
        with under(name), contextlib.suppress(pydantic.PydanticUserError):
            kind = hints.get(name) or _guess_type(default, value)
            result[name] = validate(_STRICTER_TYPES.get(kind, kind), value)
    return result


def _guess_type(default: Any, value: Any) -> Any:
    """Returns the type of an option that has no annotation. Its default decides only where YAML is ambiguous."""
    if isinstance(default, bool) and str(value).lower() in ("yes", "no", "on", "off"):
        return bool
    if type(default) is tuple and isinstance(value, list):
        return tuple
    if type(default) is int and isinstance(value, float) and value.is_integer():
        return int
    return Any
