"""Finds what a task's `describe` and `prepare` depend on, and digests it for the keys of the cache.

The walk starts at those two methods. It follows the task's attributes, and every global, closure, default and import
that the user's code names. Code counts by its bytecode, so comments do not matter and a notebook's cells work too.
Installed libraries count by name and version, and are not entered.
"""

import contextvars
import copyreg
import dataclasses
import dis
import functools
import hashlib
import importlib.util
import json
import os
import sys
import sysconfig
import types
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from flax.ids import FlaxId

from elf.task import Task

_ENTRY_POINTS = ("describe", "prepare", "__call__", "__getattr__", "__getitem__")
_REFLECTION = {"getattr", "vars", "__dict__", "attrgetter", "methodcaller", "globals", "eval"}
_ENVIRONMENT = {"environ", "getenv"}
_ATOMS = (type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes)
_METHODS = (types.FunctionType, staticmethod, classmethod, property, functools.cached_property)


class Opaque(Exception):
    """The code depends on something that cannot be fingerprinted, such as an open file or a connection."""


@dataclasses.dataclass(frozen=True)
class Dependencies:
    digest: str
    settings: frozenset[str]
    """The strings in the task's options and attributes. Any of them may name a file or a folder."""
    strings: frozenset[str]
    """The `settings`, and also the strings in the task's code and in the values that the code reads."""


def of_task(task: Task, options: Mapping[str, Any] | None, without: Collection[str]) -> Dependencies:
    """Returns what `describe` and `prepare` can reach. `options` are the task's keys in the config, if it has any."""
    data_options = vars(type(task)).get("data_options")  # It is not inherited, since a subclass may read more.
    if version := vars(type(task)).get("_prepare_version"):
        return _of_versioned(task, version)
    attributes = {name: value for name, value in vars(task).items() if name not in (*without, "info")}
    walk = _Walk(task)
    try:
        if data_options is None:
            walk.add([options, attributes])
        else:
            walk.add({name: getattr(task, name) for name in data_options})
        settings = frozenset(walk.strings)
        walk.add([task.describe, task.prepare])
        walk.add_named_members()
        # `info` counts only if the code may read it, since a new shard may well change it.
        if "info" in walk.names | walk.strings or walk.names & _REFLECTION:
            walk.add(dict(task.info))
        if walk.names & _ENVIRONMENT:
            walk.add({name: value for name, value in sorted(os.environ.items()) if name in walk.strings})
    except Exception as error:  # The walk runs the user's properties, imports and pickling methods.
        raise Opaque(str(error)) from None
    return Dependencies(walk.digest.hexdigest(), settings, frozenset(walk.strings))


def _of_versioned(task: Task, version: int) -> Dependencies:
    """Returns the dependencies of a recipe that numbers the versions of its `prepare`, without a look at its code.

    A corpus takes days to tokenise, so its cache must outlast a new Python or library, and serve any machine.
    """
    options = {name: getattr(task, name) for name in task.data_options or ()}
    key = json.dumps([type(task).__name__, version, options, dict(task.info)], sort_keys=True)
    strings = frozenset(value for value in options.values() if isinstance(value, str))
    return Dependencies(hashlib.sha256(key.encode()).hexdigest(), strings, strings)


def is_installed(path: str) -> bool:
    """Returns whether a path belongs to Python itself or to an installed package."""
    return path.startswith(sysconfig.get_path("stdlib")) or "site-packages" in path or "dist-packages" in path


def empty_properties(task: Task) -> frozenset[str]:
    """Returns the names of the task's cached properties that have no value yet."""
    names: set[str] = set()
    for cls in type(task).__mro__:
        names.update(name for name, member in vars(cls).items() if isinstance(member, functools.cached_property))
    return frozenset(names.difference(vars(task)))


class _Walk:
    """Feeds values into a digest, with everything that they refer to. It also collects their names and strings."""

    def __init__(self, task: Task) -> None:
        self.digest = hashlib.sha256(sys.implementation.cache_tag.encode())
        self.strings: set[str] = set()
        self.names = set(_ENTRY_POINTS)
        """Every global and attribute name in the code that has been seen."""
        classes = [cls for cls in type(task).__mro__ if issubclass(cls, Task)]
        self._task_packages = {cls.__module__.partition(".")[0] for cls in classes}
        self._namespaces: list[Any] = [cls for cls in type(task).__mro__ if not self._is_library(cls.__module__)]
        """The user's classes and modules. Only their members in `names` count, so editing `loss` keeps the cache."""
        # This holds a reference to each object, so that no later object can be given the same id.
        self._seen = {id(value): (number, value) for number, value in enumerate([task, *self._namespaces])}

    def add(self, value: Any) -> None:
        if type(value) in _ATOMS:
            self._write(type(value).__name__, value)
            if isinstance(value, str):
                self.strings.add(value)
        elif type(value) in (tuple, frozenset):  # The compiler may share equal ones, so their ids must not count.
            self._add_object(value)
        elif id(value) in self._seen:
            self._write("seen", self._seen[id(value)][0])
        else:
            self._seen[id(value)] = (len(self._seen), value)
            self._add_object(value)

    def add_named_members(self) -> None:
        """Adds the members of classes and modules that the code names, until they bring no new names."""
        done: set[tuple[int, str]] = set()
        while members := [member for member in self._named_members() if member not in done]:
            done.update(members)
            for number, name in members:
                self._write("member", name)
                self.add(vars(self._namespaces[number])[name])

    def _named_members(self) -> Iterator[tuple[int, str]]:
        """Yields the namespace's number and the name of each member that the code may read."""
        names = self.names | self.strings
        is_reflective = bool(self.names & _REFLECTION)
        for number, namespace in enumerate(self._namespaces):
            for name, member in vars(namespace).items():
                is_method = isinstance(member, _METHODS)
                if name.startswith("__"):  # Values such as `__doc__` and `__file__` never count.
                    counts = is_method and name in names
                elif name in names:
                    counts = True
                else:  # Code that uses `getattr` or the like may read members that it does not name.
                    counts = is_reflective and (is_method or not name.startswith("_"))
                if counts:
                    yield number, name

    def _write(self, kind: str, value: object) -> None:
        data = value if isinstance(value, bytes) else ascii(value).encode()
        self.digest.update(f"{kind} {len(data)} ".encode() + data)

    def _add_object(self, value: Any) -> None:
        if type(value) in (list, tuple):
            self._write(type(value).__name__, len(value))
            for item in value:
                self.add(item)
        elif type(value) in (dict, types.MappingProxyType):
            self.add(("dict", *value.items()))
        elif type(value) in (set, frozenset):
            self.add(("set", *sorted(value, key=repr)))  # A set's order differs from process to process.
        elif type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            self._write("array", (value.dtype, value.shape))
            self.digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        elif isinstance(value, Path):
            self.add(("path", os.fspath(value)))
        elif value is os.environ or value is sys.stdout or value is sys.stderr:
            self._write("process", None)  # Only the variables that the code names count.
        elif isinstance(value, FlaxId):
            self._write("id", None)  # Its value depends on how many Linen modules this process has made.
        elif isinstance(value, types.ModuleType):
            self._add_module(value)
        elif callable(value) and (name := self._library_name(value)):
            self._write("library", name)
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, types.FunctionType):
            self._add_function(value)
        elif isinstance(value, types.CodeType):
            self._add_code(value)
        else:
            self.add(self._parts(value))

    def _parts(self, value: Any) -> tuple[Any, ...]:
        """Returns the values that make up an object. For most objects, they are what pickle would store."""
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, contextvars.ContextVar):
            return value.name, value.get(None)
        if isinstance(value, property):
            return (value.fget,)
        if isinstance(value, functools.cached_property):
            return (value.func,)
        if isinstance(value, staticmethod | classmethod):
            return (value.__func__,)
        if callable(value) and self._is_library(type(value).__module__) and hasattr(value, "__wrapped__"):
            return type(value).__name__, value.__wrapped__  # This covers jax.jit and functools.cache.
        reduce = copyreg.dispatch_table.get(type(value))
        parts = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(parts, str):
            return type(value), parts
        # The first three parts are the constructor, its arguments and the state. The next two are iterators of items.
        contents = [list(items or ()) for items in parts[3:5]]
        return *parts[:3], *contents

    def _add_module(self, module: types.ModuleType) -> None:
        if self._is_library(module.__name__):
            self._write("library", _library_version(module.__name__))
        else:
            self._namespaces.append(module)

    def _add_class(self, cls: type) -> None:
        """Adds a class with all of its methods, since a library may call some that the user's code never names."""
        self._write("class", cls.__qualname__)
        if self._is_library(cls.__module__):
            self._write("library", _library_version(cls.__module__))
            return
        self._namespaces.append(cls)
        members = [
            (name, member) for name, member in vars(cls).items() if isinstance(member, _METHODS) or name[0] != "_"
        ]
        self.add((cls.__bases__, *members))

    def _add_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        empty_cell = types.CellType()
        closure = {name: cell.cell_contents for name, cell in cells.items() if cell != empty_cell}
        self.add((function.__defaults__, function.__kwdefaults__))
        module = function.__globals__.get("__name__", "")
        if self._is_library(module):  # A decorator's wrapper holds the user's function in its closure.
            self._write("library", (_library_version(module), code.co_qualname))
            self.add(closure)
            return
        self.add((code, vars(function)))
        for inner in _nested(code):
            self._add_references(inner, function.__globals__, closure)
        if "__class__" in closure:  # `super()` reads it without an instruction.
            self.add(closure["__class__"])

    def _add_references(self, code: types.CodeType, namespace: dict[str, Any], closure: dict[str, Any]) -> None:
        """Adds the globals and the closure's variables that the code loads, and the modules that it imports."""
        instructions = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
        for index, op in enumerate(instructions):
            if op.opname in ("LOAD_GLOBAL", "LOAD_NAME") and op.argval in namespace:
                self.add(self._attribute(namespace[op.argval], instructions[index + 1 :]))
            elif op.opname.startswith("LOAD") and "DEREF" in op.opname and op.argval in closure:
                self.add(self._attribute(closure[op.argval], instructions[index + 1 :]))
            elif op.opname == "IMPORT_NAME":
                # The two instructions before an import load its level and the members that it takes.
                level = instructions[index - 2].argval
                members = instructions[index - 1].argval
                self._add_import(op.argval, namespace, members, level)

    def _add_code(self, code: types.CodeType) -> None:
        self.names.update(code.co_names)
        self._write("code", (code.co_code, code.co_exceptiontable, code.co_names, code.co_varnames))
        self.add(tuple(op.argval for op in dis.get_instructions(code) if op.opcode in dis.hasconst))
        # The names of a call's keyword arguments are among the constant tuples.
        self.add(tuple(constant for constant in code.co_consts if isinstance(constant, tuple)))

    def _attribute(self, value: Any, following: list[dis.Instruction]) -> Any:
        """Returns the attribute of `value` that the following instructions read, or `value` itself if they read none.

        So code that reads only `args.scale` does not depend on the other values in `args`.
        """
        for op in following:
            if op.opname not in ("LOAD_ATTR", "LOAD_METHOD") or not hasattr(value, op.argval):
                break
            value = getattr(value, op.argval)
        return value

    def _add_import(self, name: str, namespace: dict[str, Any], members: Any, level: int) -> None:
        """Adds the user's module that a function imports when it runs. A library is not imported for this."""
        package = name.partition(".")[0]
        if level or not self._is_library(package):
            self.add(__import__(name, namespace, None, members, level))

    def _library_name(self, value: Any) -> object:
        """Returns the name under which a library offers this function or class, or None."""
        module = getattr(value, "__module__", None) or type(getattr(value, "__self__", None)).__module__
        name = getattr(value, "__name__", None)
        if not (isinstance(module, str) and isinstance(name, str) and self._is_library(module)):
            return None
        if getattr(sys.modules.get(module), name, None) is not value:
            return None
        return _library_version(module), name

    def _is_library(self, module: str) -> bool:
        package = module.partition(".")[0]
        if package == "elf":
            return not module.startswith("elf.recipes")
        if package in ("", "__main__") or package in self._task_packages:
            return False
        return _is_installed_package(package)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yields the code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _is_installed_package(package: str) -> bool:
    """Returns whether a package is installed. A missing one counts as installed, since it has nothing to follow."""
    if package in sys.modules:
        members = vars(sys.modules[package])
        locations = [members["__file__"]] if members.get("__file__") else list(members.get("__path__", ()))
    elif spec := importlib.util.find_spec(package):
        locations = [spec.origin] if spec.has_location else list(spec.submodule_search_locations or ())
    else:
        return True
    if not locations:
        return package in sys.stdlib_module_names
    return all(map(is_installed, locations))


@functools.cache
def _library_version(module: str) -> tuple[str, str, str]:
    """Returns the module's name, its package's version, and a digest of its file, which may change within a version."""
    package = module.partition(".")[0]
    version = getattr(sys.modules.get(package), "__version__", "")
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    text = Path(file).read_bytes() if file.endswith(".py") and os.path.isfile(file) else b""
    return module, str(version), hashlib.sha256(text).hexdigest()
