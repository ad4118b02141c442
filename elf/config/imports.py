"""Finds the function that a config names as `module:function`, and checks the options that it gives to one.

A stored run may be somebody else's, so its config is data and not a program. It may name only the user's own code, an
optax function, a `Task` class, or a function that is annotated to return one. Importing a module already runs it, so a
module is judged by its files before it is imported.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
import sysconfig
import typing
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pydantic

from elf.cache_folder import user_cache
from elf.config.schema import Integer, Real, flag, show, texts_in, validate
from elf.errors import ConfigError, suggest, under

_NAME = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_EMPTY = inspect.Parameter.empty
_STRICTER_TYPES: dict[Any, Any] = {int: Integer, float: Real}
_ELF = Path(__file__).resolve().parents[1]
_IMPORTS_ELF = re.compile(rb"^[ \t]*(from elf\b|import ([\w.]+, *)*elf\b)", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Code:
    """Where a config's modules are looked for, besides the working directory, and whether they may all be called."""

    folders: tuple[str, ...] = ()
    """The folders of the user's config files, and any `python_path` that the user gave."""
    run: Path | None = None
    """The folder of the run or sweep that stored the config, if one did. `trust` then says what it may call."""
    stored_folders: tuple[str, ...] = ()
    """The `python_path` of a stored config."""
    is_chosen: bool = False
    """Whether the user gave the stored config as `--config`."""
    named: frozenset[str] = frozenset()
    """Each `module:function` that the user has named, which is therefore called whatever it is."""

    def extended(self, folders: Iterable[str] = (), values: Any = None) -> "Code":
        """Returns it with more of the user's own folders, and with the functions that the user's `values` name."""
        names = (re.match(rf"\s*(?:python:)?({_NAME}:{_NAME})", text) for _, text in texts_in(values))
        named = self.named | {match[1] for match in names if match}
        return dataclasses.replace(self, folders=(*folders, *self.folders), named=named)


@dataclasses.dataclass(eq=False)
class _Use:
    code: Code
    values: Mapping[str, Any]
    stack: contextlib.ExitStack
    found_in: list[str]
    """The config's folders from which a module has come."""


_USES: list[_Use] = []
"""The configs that are in use, with the innermost last. Any thread may import for one."""


@contextlib.contextmanager
def using(code: Code, values: Mapping[str, Any]) -> Iterator[None]:
    """Makes `find_function` work for this config within the block."""
    with contextlib.ExitStack() as stack:
        _USES.append(use := _Use(code, values, stack, []))
        stack.callback(_USES.remove, use)
        yield


def find_function(name: str) -> Callable[..., Any]:
    """Imports and returns the callable that `module:function` names."""
    if not re.fullmatch(f"{_NAME}:{_NAME}", name):
        raise ConfigError(f"{name!r} is not of the form module:function, as in my_package.tasks:make_task.")
    if not _USES:
        with using(Code(), {}):
            return find_function(name)
    use = _USES[-1]
    run = None if name in use.code.named else use.code.run
    module_name, _, attributes = name.partition(":")
    module = target = _import(name, use, run)
    for attribute in attributes.split("."):
        if not hasattr(target, attribute):
            public = [other for other in dir(target) if not other.startswith("_")]
            raise ConfigError(f"{module_name} has no {attribute!r}. {suggest(attribute, public)}")
        target = getattr(target, attribute)
    if not callable(target):
        raise ConfigError(f"{name} is {show(target)}, which cannot be called.")
    if run and not _may_call(module, attributes.split("."), run, is_chosen=use.code.is_chosen):
        raise _untrusted(name, use)
    return target


def python_path() -> dict[str, list[str]]:
    """Returns what a stored config needs beside its values, so that later commands find the same modules."""
    return {"python_path": _USES[-1].found_in} if _USES and _USES[-1].found_in else {}


def working_directory_on_path() -> contextlib.AbstractContextManager[None]:
    """Lets the block import modules from the working directory, which an installed command does not search."""
    return on_path(search_path())


def search_path() -> list[str]:
    """Returns Python's path and the working directory, unless that is inside the run whose stored config is in use."""
    run = _USES[-1].code.run if _USES else None
    is_theirs = run and not _may_search(os.getcwd(), run, is_chosen=False)
    return list(sys.path) if is_theirs else [*sys.path, os.getcwd()]


@contextlib.contextmanager
def on_path(folders: Iterable[str]) -> Iterator[None]:
    # Removing a folder that was there before would take the earlier entry, and so reorder the path.
    added = [folder for folder in dict.fromkeys(folders) if folder not in sys.path]
    sys.path.extend(added)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        for folder in added:
            sys.path.remove(folder)


def _import(name: str, use: _Use, run: Path | None) -> Any:
    """Returns the module of `module:function`. With `run`, it imports only what that run's config may."""
    code = use.code
    folders = [os.getcwd(), *code.folders, *code.stored_folders]
    left_out = []
    if run:
        unknown = (os.getcwd(), *code.stored_folders)
        left_out = [folder for folder in unknown if not _may_search(folder, run, is_chosen=code.is_chosen)]
    searched = [folder for folder in dict.fromkeys(folders) if folder in code.folders or folder not in left_out]
    wanted = name.partition(":")[0]
    parts = wanted.split(".")
    with on_path(searched):
        for module in (".".join(parts[: count + 1]) for count in range(len(parts))):
            try:
                if run and not _may_import(module, run):
                    raise _untrusted(name, use)
                imported = importlib.import_module(module)
            except ModuleNotFoundError as error:
                if error.name != module:
                    raise  # The user's module exists, and one of its own imports failed.
                if left_out:
                    raise _untrusted(name, use) from None
                raise ConfigError(f"there is no module {wanted!r}, installed or in {' or '.join(searched)}.") from None
    _keep_folder(imported, use)
    return imported


def _keep_folder(module: Any, use: _Use) -> None:
    """If the module came from one of the config's folders, that stays on the path, for its imports and for workers."""
    file = getattr(module, "__file__", None) or ""
    for folder in (*use.code.folders, *use.code.stored_folders):
        start = os.path.join(folder, module.__name__.partition(".")[0])
        if file.startswith((f"{start}.", start + os.sep)) and folder not in use.found_in:
            use.found_in.append(folder)
            use.stack.enter_context(on_path([folder]))
            if folder in use.code.folders:
                _remember(folder)


def _untrusted(name: str, use: _Use) -> ConfigError:
    flags = [flag(key, text) for key, text in texts_in(use.values) if name in text]
    return ConfigError(
        f"the config stored in {use.code.run} names {name}, which is not known to be a task or your own code, "
        f"so it was not called. If you trust the run, name it again: {' '.join(flags) or name}"
    )


def _may_import(module: str, run: Path) -> bool:
    """Returns whether the stored config of this run may import a module. Its parent must be imported already."""
    if module in sys.modules:
        return True
    spec = importlib.util.find_spec(module)
    if spec is None or (spec.origin is None and spec.submodule_search_locations is not None):
        return True  # It is missing or only a folder, so no code would run.
    if not spec.has_location or _is_inside(spec.origin, run):
        return False
    if _is_own_file(spec.origin, run):
        return True
    package = module.partition(".")[0]
    return not module.endswith("__main__") and (package in ("elf", "optax") or _is_written_for_elf(package))


def _may_call(module: Any, attributes: list[str], run: Path, *, is_chosen: bool) -> bool:
    """Returns whether the stored config may call what these attributes of a module lead to.

    With `is_chosen`, the user has given the config to train with. It may then call any package that is written for elf.
    """
    *owners, function = [functools.reduce(getattr, attributes[:end], module) for end in range(len(attributes) + 1)]
    if _gives_a_task(function):
        return True
    if not all(inspect.ismodule(owner) or inspect.isclass(owner) for owner in owners):
        return False  # It is a method of some object, such as a path.
    home = _home(function, owners[-1])
    package = home.partition(".")[0]
    file = getattr(sys.modules.get(home), "__file__", None)
    if file is None:
        return home == "__main__"  # This is a notebook.
    if package == "optax" or _is_own_file(file, run):
        return True
    return is_chosen and package != "elf" and not _is_inside(file, run) and _is_written_for_elf(package)


def _may_search(folder: str, run: Path, *, is_chosen: bool) -> bool:
    """Returns whether to look for modules in a folder that a stored config names."""
    if _is_inside(folder, run):
        return False
    # Such a folder's modules could be named from the working directory anyway.
    is_below = all(part.isidentifier() for part in Path(os.path.relpath(os.path.realpath(folder))).parts)
    return is_chosen or is_below or os.path.exists(_note_of(folder))


def _remember(folder: str) -> None:
    """Notes that the user has run code from this folder. The note is in their cache, where no run can put one."""
    note = _note_of(folder)
    with contextlib.suppress(OSError):  # A later command then asks for the folder again.
        note.parent.mkdir(0o700, exist_ok=True)
        note.touch(0o600)


def _note_of(folder: str) -> Path:
    return user_cache() / "own-folders" / hashlib.sha256(os.fsencode(os.path.realpath(folder))).hexdigest()[:16]


def _gives_a_task(function: Any) -> bool:
    result = function
    if inspect.isfunction(function):
        result = function.__annotations__.get("return")
        if isinstance(result, str):  # Only this one is resolved, since another may name what is not imported.
            try:
                result = eval(result, {"elf": sys.modules["elf"]} | inspect.unwrap(function).__globals__)
            except Exception:
                return False
    ancestors = getattr(typing.get_origin(result) or result, "__mro__", ())
    return any((ancestor.__module__, ancestor.__name__) == ("elf.task", "Task") for ancestor in ancestors)


def _home(function: Any, owner: Any) -> str:
    """Returns the module that answers for a callable. A module's imports are not its own, but what it has built is."""
    name = getattr(function, "__qualname__", None)
    if inspect.ismodule(owner) and (name is None or "<locals>" in name):  # It is a partial or a closure.
        return owner.__name__
    return getattr(function, "__module__", None) or ""


def _is_own_file(file: Any, run: Path) -> bool:
    return not (_is_installed(file) or _is_inside(file, run) or _is_inside(file, _ELF))


def _is_installed(file: Any) -> bool:
    libraries = (Path(sysconfig.get_path(name)) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
    is_in_other_site = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    return is_in_other_site or any(_is_inside(file, library) for library in libraries)


def _is_inside(path: Any, folder: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def _is_written_for_elf(package: str) -> bool:
    """Returns whether any file of an installed package imports elf, as one that holds a task must."""
    spec = None if package in sys.stdlib_module_names else importlib.util.find_spec(package)
    if spec is None:
        return False
    folders = spec.submodule_search_locations
    files = (file for folder in folders for file in Path(folder).rglob("*.py")) if folders else [Path(str(spec.origin))]
    return any(_IMPORTS_ELF.search(file.read_bytes()) for file in files if file.is_file())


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


def _is_storable(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_storable, value))
    return type(value) in (bool, int, float, str, type(None))


def _guess_type(default: Any, value: Any) -> Any:
    """Returns the type of an option that has no annotation. Its default decides only where YAML is ambiguous."""
    if isinstance(default, bool) and str(value).lower() in ("yes", "no", "on", "off"):
        return bool
    if type(default) is tuple and isinstance(value, list):
        return tuple
    if type(default) is int and isinstance(value, float) and value.is_integer():
        return int
    return Any
