"""Notices that a call changes the task, as when it fits a scaler. A cached result cannot stand in for such a call."""

import contextlib
import functools
import hashlib
import inspect
import io
import pickle
import threading
import types
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from elf.task import Task

# Their content does not change, or cannot be pickled, or is too large to read.
_KNOWN_BY_ID = (
    *(type, types.FunctionType, types.ModuleType, jax.Array),
    *(io.IOBase, type(threading.Lock()), type(threading.RLock()), np.memmap),
)


def attributes(task: Task, members: Mapping[str, Any]) -> dict[str, Any]:
    """Returns these members of a task without its cached properties. Those are filled again when they are needed."""
    return {
        name: value
        for name, value in members.items()
        if not name.startswith("__") and not isinstance(getattr(type(task), name, None), functools.cached_property)
    }


class Snapshot:
    """A task's attributes as they are now."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._own = attributes(task, vars(task))
        # A list or a dict of the class can be filled through `self` too.
        self._all = attributes(task, dict(inspect.getmembers_static(task)))
        self._digests = {name: _digest(value, task) for name, value in self._all.items()}

    def changed(self) -> list[str]:
        """Returns the names of the attributes that have been set, or changed in place, since then."""
        own = attributes(self._task, vars(self._task))
        assigned = {name for name, value in own.items() if name not in self._own or value is not self._own[name]}
        edited = {name for name, value in self._all.items() if _digest(value, self._task) != self._digests[name]}
        return sorted(assigned | edited)


def _digest(value: Any, task: Task) -> bytes:
    digest = hashlib.sha256()

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            return id(part) if part is task or isinstance(part, _KNOWN_BY_ID) else None

    with contextlib.suppress(Exception):  # Of a value that cannot be pickled, only an assignment is noticed.
        Pickler(types.SimpleNamespace(write=digest.update), protocol=5).dump(value)
    return digest.digest()
