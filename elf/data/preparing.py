"""Runs a task's `describe` and `prepare` through the cache.

The results are named by the task's `cache_key` and the source text of the two methods, and any run reuses them. Without
a key, only the restarts of the run that made them do. A call that changes the task, for example by fitting a scaler, is
made at every start.
"""

import argparse
import contextlib
import functools
import hashlib
import inspect
import io
import itertools
import json
import linecache
import os
import pickle
import re
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from elf import console
from elf.data.cache import entries, reading, store
from elf.data.cache.catalog import Catalog, Part, Stage
from elf.data.cache.entries import Result, UncacheableError, Work
from elf.data.cache.store import Identity, Owner
from elf.data.config import DataConfig
from elf.data.dataset import Dataset, Shard
from elf.data.formats.python import as_source
from elf.data.source import Source
from elf.errors import ConfigError, during, listing
from elf.task import Task

_METHODS = ("describe", "prepare")
# Their content does not change, or cannot be pickled, or is too large to read.
_KNOWN_BY_ID = (
    *(type, types.FunctionType, types.ModuleType, jax.Array),
    *(io.IOBase, type(threading.Lock()), type(threading.RLock()), np.memmap),
)
_SLOW_SECONDS = 2.0
_SLOW_START = (
    "The task takes a while to describe and prepare its data, and only restarts of the same run reuse the result. "
    "To share it with other runs and commands, give the task a `cache_key` method."
)
_KEEP_IT_UNCHANGED = "Return what is fitted from `describe`, and load what is only read in a functools.cached_property."


class Preparer:
    """One serves all the sources of a start."""

    def __init__(self, task: Task, options: Mapping[str, Any] | None, config: DataConfig, *, is_resume: bool) -> None:
        """`options` are the task's keys in the config, or None for a task that was made in Python."""
        self._task = task
        self._config = config
        self._is_resume = is_resume
        declared = declared_key(task)
        self.has_key = declared is not None
        self._digest = _task_digest(task, options, declared)
        self.owner: Owner | None = None
        """The run that the results belong to. It must be set if the task has no key."""
        self._changing_calls: dict[str, None] = {}
        """The names of the calls that have changed the task, in order. What later calls give depends on them."""
        self._seconds = 0.0

    def describe(self, identity: Identity | None, describe: Callable[[], Any]) -> Any:
        """Returns what `describe` gives, or gave before for data with this `identity`."""
        name = self._name_for(identity, "describe") if identity else store.new_id()
        file = self._config.cache_root / f"{name}.json"
        result = store.recall(file) if identity else None
        if not result or result["changes"]:
            before = _Snapshot(self._task)
            with self._timed(), store.recording_warnings() as messages:
                info = describe()
            # An earlier run in this process may have made the change already.
            changes = result["changes"] if result else before.changed()
            if changes:
                self._changing_calls[name] = None
            result = {"info": info, "warnings": messages, "changes": changes}
            if identity:
                store.remember(file, result)
        store.repeat_warnings(result["warnings"])
        return result["info"]

    def prepare(self, dataset: Dataset, *, train: bool) -> list[Source | None]:
        """Returns each shard's prepared rows, or None where `prepare` gives the shard back."""
        if not dataset.raw_identity:
            with self._timed():
                return [self._prepare_uncached(shard, store.new_id(), train) for shard in dataset.shards]
        dataset.index()
        called: dict[str, Source | None] = {}
        shards = self._by_result_name(dataset, train)
        prepared = []
        with self._timed():
            opened = self._catalog(dataset, shards, train, called).open(Shard.where_in_raw)
            for (name, shard), (result, stored) in zip(shards.items(), opened, strict=True):
                rows = called.get(name) if stored is None else stored
                if changes := self._allowed(shard, result.get("changes", [])):
                    self._changing_calls[name] = None
                if changes and name not in called:
                    console.say(
                        f"`prepare` runs on {shard.name} at every start, because it changes the task's "
                        f"{listing(changes)}. {_KEEP_IT_UNCHANGED}"
                    )
                    rows = self._prepare_uncached(shard, name, train)
                elif rows is None and "unchanged" not in result:
                    rows = self._prepare_uncached(shard, name, train)
                prepared.append(rows)
        return prepared

    def prepare_part(self, dataset: Dataset, part: Part, *, train: bool) -> list[Shard]:
        """Prepares one part of the shards, and returns those of them that `prepare` gives back."""
        with self._timed():
            results = self._catalog(dataset, self._by_result_name(dataset, train), train, {}).build_part(part)
        own = dataset.shards[part.number :: part.total]
        return [shard for shard, result in zip(own, results, strict=True) if "unchanged" in result]

    def _name_for(self, identity: Identity, *call: object) -> str:
        """Returns the name of a result that the task makes from this data."""
        if not self.has_key:
            assert self.owner
            identity = self.owner.identity(identity)
        return store.name_for(identity, self._digest, list(self._changing_calls), call)

    def _by_result_name(self, dataset: Dataset, train: bool) -> dict[str, Shard]:
        info = store.digest(json.dumps(dict(self._task.info)))  # `prepare` may read it, and it comes from other data.
        return {
            self._name_for(shard.raw_identity, "prepare", train, info): shard
            for shard in dataset.shards
            if shard.raw_identity
        }

    def _catalog(
        self, dataset: Dataset, shards: dict[str, Shard], train: bool, called: dict[str, Source | None]
    ) -> Catalog:
        """`called` gets the name of each result that this process makes, and any rows that the cache cannot hold."""

        def build(shard: Shard, folder: Path) -> Result:
            return entries.build(folder, shard.name, lambda: self._make(shard, folder, train, called))

        # A worker imports the modules anew, so it lacks what the program has set since.
        stage = Stage("Preparing", build, uses_workers=not self._task.prepares_on_devices(), settings=_user_globals)
        return dataset.catalog(stage, shards, self._name_for)

    def _make(self, shard: Shard, folder: Path, train: bool, called: dict[str, Source | None]) -> Result:
        """The result has `unchanged` if `prepare` gave the shard back, and the attributes it set as `changes`."""
        before = _Snapshot(self._task)
        called[folder.name] = None
        with during(f"preparing {shard.name}"), store.recording_warnings() as messages:

            def notes() -> Result:
                return {"warnings": messages, "changes": self._allowed(shard, before.changed())}

            work = self._call_prepare(shard, train)
            if not work:
                return {"unchanged": True, **notes()}
            try:
                return entries.write(folder, work, notes)
            except UncacheableError as error:
                called[folder.name] = reading.without_entry(work, shard.where_in_raw)
                return {"not_cached": str(error), **notes()}

    def _prepare_uncached(self, shard: Shard, name: str, train: bool) -> Source | None:
        before = _Snapshot(self._task)
        with during(f"preparing {shard.name}"):
            work = self._call_prepare(shard, train)
            examples = reading.without_entry(work, shard.where_in_raw) if work else None
        if before.changed():
            self._changing_calls[name] = None
        return examples

    def _call_prepare(self, shard: Shard, train: bool) -> Work | None:
        """Returns the work of storing what `prepare` gives, or None if it gives the shard back."""
        prepared = self._task.prepare(shard.raw, train=train)
        if prepared is shard.raw:
            return None
        if isinstance(prepared, Iterator):
            # A generator runs up to its first row here, so that its own errors are not taken for the cache's.
            first = list(itertools.islice(prepared, 1))
            return shard.work(itertools.chain(first, prepared), shard.raw)
        return shard.work(as_source(prepared), shard.raw)

    def _allowed(self, shard: Shard, changes: list[str]) -> list[str]:
        """Returns the changes to the task, which `prepare` may make only if the source has one shard."""
        if not changes or shard.is_alone:
            return changes
        if self._is_resume and not self.has_key:
            return []  # The run has begun like this, and no other gets its rows.
        raise ConfigError(
            f"the task's `prepare` changes its {listing(changes)}. It is called once for each shard, in any order "
            f"and in several processes, so no shard could see that change. {_KEEP_IT_UNCHANGED}"
        )

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        """Wraps work that a `cache_key` would spare other runs. Once that has taken long in all, a message says so."""
        timer = threading.Timer(_SLOW_SECONDS - self._seconds, console.say, [_SLOW_START])
        if not self.has_key and self._seconds < _SLOW_SECONDS:
            timer.start()
        start = time.monotonic()
        try:
            yield
        finally:
            timer.cancel()
            self._seconds += time.monotonic() - start


def declared_key(task: Task) -> object:
    """Returns the task's `cache_key`. Like that of a source, it may also be a plain attribute."""
    with during("calling the task's cache_key"):
        return task.cache_key() if callable(task.cache_key) else task.cache_key


def _task_digest(task: Task, options: Mapping[str, Any] | None, declared: object) -> str:
    """Returns what the cache knows a task by. Without a `declared` key, it cannot cover all that the task reads."""
    functions = list(_definitions(task))
    parts: list[object] = [_code_of(function) for function in functions]
    if declared is not None:
        parts.append(store.key_text(declared, "the task's"))
    if declared is None or _is_key_older_than_methods(task):
        public = {name: value for name, value in _attributes(task, vars(task)).items() if name[0] != "_"}
        public.pop("info", None)
        parts += [_value_digest(options), {name: _value_digest(value) for name, value in public.items()}]
    if declared is None:
        # The constants and the helpers that the methods use are most often in the same file.
        parts += [_file_text(function) for function in functions]
    return store.digest(parts)


def _is_key_older_than_methods(task: Task) -> bool:
    """Returns whether a subclass overrides a method and inherits the key, which cannot know what the override reads."""
    for holder in (task, *type(task).__mro__):
        if "cache_key" in vars(holder):
            return False
        if not vars(holder).keys().isdisjoint(_METHODS):
            break
    return True


def _definitions(task: Task) -> Iterator[types.FunctionType]:
    """Yields each definition of the two methods. Those of base classes count too, since `super()` may call them."""
    for holder in (task, *type(task).__mro__):
        for name in _METHODS:
            if holder is not Task and name in vars(holder):
                method = vars(holder)[name]
                if isinstance(method, functools.partial | functools.partialmethod):
                    method = method.func
                function = inspect.unwrap(getattr(method, "__func__", method))
                if isinstance(function, types.FunctionType):
                    yield function


def _code_of(function: types.FunctionType) -> object:
    """Returns a function's source text, or its compiled code if it has no file, or that was edited since the import."""
    code = function.__code__
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        if code in _compiled(_file_text(function)):
            return inspect.getsource(code)
    return _without_positions(code), _value_digest(function.__kwdefaults__)


def _file_text(function: types.FunctionType) -> str:
    file = function.__code__.co_filename
    linecache.checkcache(file)
    return "".join(linecache.getlines(file))


@functools.lru_cache(maxsize=8)
def _compiled(text: str) -> list[types.CodeType]:
    """Returns the code of a module, and of each function in it at any depth."""
    codes = [compile(text, "<task>", "exec", dont_inherit=True)]
    for code in codes:  # The list grows during the loop.
        codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return codes


def _without_positions(value: object) -> object:
    """Returns compiled code, or one of its constants, in a form that is the same in any cell and in any process."""
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, value.co_freevars, list(map(_without_positions, value.co_consts))
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def _user_globals() -> dict[str, str]:
    """Returns a digest of each global of the user's own modules, by a name such as `module.SCALE`."""
    digests: dict[str, str] = {}
    for module_name, module in sys.modules.copy().items():
        # A worker gets the values of `__main__` with the task.
        if module_name != "__main__" and _is_users(module_name):
            digests |= {f"{module_name}.{name}": _value_digest(value) for name, value in _members(module).items()}
    return digests


def _is_users(module_name: str) -> bool:
    if module_name.partition(".")[0] in ("elf", *sys.stdlib_module_names):
        return False
    file = getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__")
    return module_name == "__main__" or (isinstance(file, str) and not re.search("(site|dist)-packages", file))


def _members(value: object) -> dict[str, Any]:
    return {name: member for name, member in dict(getattr(value, "__dict__", {})).items() if name[:2] != "__"}


def _value_digest(value: object) -> str:
    """Returns a digest of the numbers, texts and arrays in a value. Of a library's object, only the type counts."""
    try:
        return store.digest(json.dumps(value, default=_for_json, skipkeys=True))
    except Exception:  # It may hold itself, or be a proxy that fails when it is looked at.
        return ""


def _for_json(value: Any) -> object:
    if isinstance(value, np.memmap):
        return str(value.filename), value.shape
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        return str(value.dtype), value.shape, hashlib.sha256(content.data).hexdigest()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, set | frozenset):
        return sorted(map(_value_digest, value))
    kind = value if isinstance(value, type) else type(value)
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return _members(value)
    if _is_users(str(kind.__module__)) and not isinstance(value, Task):  # A run gives a task its `info`.
        return kind.__name__, _members(value)
    return type(value).__name__


def _attributes(task: Task, members: Mapping[str, Any]) -> dict[str, Any]:
    """Returns these members of a task without its cached properties. Those are filled again when they are needed."""
    return {
        name: value
        for name, value in members.items()
        if not name.startswith("__") and not isinstance(getattr(type(task), name, None), functools.cached_property)
    }


class _Snapshot:
    """A task's attributes as they are now. A cached result cannot stand in for a call that changes them."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._own = _attributes(task, vars(task))
        # A list or a dict of the class can be filled through `self` too.
        self._all = _attributes(task, dict(inspect.getmembers_static(task)))
        self._digests = {name: _pickled_digest(value, task) for name, value in self._all.items()}

    def changed(self) -> list[str]:
        """Returns the names of the attributes that have been set, or changed in place, since then."""
        own = _attributes(self._task, vars(self._task))
        assigned = {name for name, value in own.items() if name not in self._own or value is not self._own[name]}
        edited = {
            name for name, value in self._all.items() if _pickled_digest(value, self._task) != self._digests[name]
        }
        return sorted(assigned | edited)


def _pickled_digest(value: Any, task: Task) -> bytes:
    digest = hashlib.sha256()

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            return id(part) if part is task or isinstance(part, _KNOWN_BY_ID) else None

    with contextlib.suppress(Exception):  # Of a value that cannot be pickled, only an assignment is noticed.
        Pickler(types.SimpleNamespace(write=digest.update), protocol=5).dump(value)
    return digest.digest()
