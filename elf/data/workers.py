"""Worker processes, for work that plain Python cannot do in threads.

One thread at a time drives each worker, so a worker's death is an error in that thread.
"""

import contextlib
import io
import math
import pickle
import queue
import signal
import sys
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import cloudpickle

from elf import console
from elf.cluster import children
from elf.config.imports import search_path, working_directory_on_path
from elf.errors import RunError

Warnings = list[tuple[str, type[Warning]]]

# A program may have set these in Python. They change what JAX computes.
_JAX_OPTIONS = ("jax_enable_x64", "jax_default_prng_impl", "jax_threefry_partitionable")


class UnsendableError(Exception):
    """A function cannot be carried to another process. The message says why."""


class Function:
    """A function, with all that it refers to, in the form in which workers receive it."""

    def __init__(self, function: Callable[[Any], Any], most_bytes: float = math.inf) -> None:
        file = _LimitedFile(most_bytes)
        try:
            with _unimportable_modules_by_value():
                cloudpickle.dump(function, file)
            self.pickled = file.getvalue()
        except Exception as error:
            raise UnsendableError(f"{type(error).__name__}: {error}") from None


class _LimitedFile(io.BytesIO):
    def __init__(self, most_bytes: float) -> None:
        super().__init__()
        self._most_bytes = most_bytes

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._most_bytes:
            raise MemoryError("it is too large for each worker to have a copy")
        return super().write(data)


class Pool:
    """Up to `size` workers. Each starts when it is first needed, and stays until `close`."""

    def __init__(self, size: int, *, threads_each: int | None = None) -> None:
        """`threads_each` limits the threads of a tokenizer in each worker."""
        self._threads_each = threads_each
        self._idle: queue.LifoQueue[_Worker | None] = queue.LifoQueue()
        for _ in range(size):
            self._idle.put(None)
        self._children: list[children.Child] = []
        self._close = weakref.finalize(self, children.kill_all, self._children)

    def call(self, function: Function, argument: Any) -> tuple[Any, Warnings]:
        """Returns what the function gives in an idle worker, and its warnings. Any thread may call it."""
        worker = self._idle.get()
        try:
            worker = worker or self._start_worker()
            return worker.call(function, argument)
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        self._close()

    def _start_worker(self) -> "_Worker":
        child = children.Child(f"{__name__}:_serve", path=search_path(), env=_environment(self._threads_each))
        self._children.append(child)
        if not self._close.alive:  # Another thread has closed the pool meanwhile.
            children.kill_all([child])
        return _Worker(child)


def show(caught: Iterable[tuple[str, type[Warning]]]) -> None:
    """Shows a worker's warnings in this process."""
    for message, category in caught:
        warnings.warn(message, category, stacklevel=1)


class _Worker:
    """A child, and the functions that it has. Each is sent only once."""

    def __init__(self, child: children.Child) -> None:
        self._child = child
        self._known: list[Function] = []

    def call(self, function: Function, argument: Any) -> tuple[Any, Warnings]:
        is_new = function not in self._known
        if is_new:
            self._known.append(function)
        self._child.send((self._known.index(function), function.pickled if is_new else None, argument))
        try:
            value, error, caught = self._child.receive()
        except children.Exited as how:
            hint = " The machine may be out of memory: lower data.workers." if how.code == -signal.SIGKILL else ""
            problem = f"a data worker (process {self._child.pid}) {how}."
            raise RunError(f"{problem}{hint} Run the same command to go on.") from None
        if is_new and isinstance(error, UnsendableError):
            self._known.pop()  # The worker does not have it, so the next call must send it again.
        if error:
            raise error
        return value, caught


def _environment(threads: int | None) -> dict[str, str]:
    import jax  # A worker that needs no JAX does not import it.

    variables = {name.upper(): str(getattr(jax.config, name)) for name in _JAX_OPTIONS}
    variables["JAX_PLATFORMS"] = "cpu"  # The accelerators belong to the run.
    if threads:
        variables["RAYON_NUM_THREADS"] = str(threads)
    return variables


@contextlib.contextmanager
def _unimportable_modules_by_value() -> Iterator[None]:
    """Has cloudpickle send whole the modules that were loaded from a path, since a worker could not import them."""
    with working_directory_on_path():
        modules = [module for name, module in sys.modules.copy().items() if _is_unimportable(name, module)]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _is_unimportable(name: str, module: Any) -> bool:
    members = getattr(module, "__dict__", {})
    file = members.get("__file__") or ""
    if not file.endswith(".py") or file.startswith((sys.prefix, sys.base_prefix)) or members["__name__"] != name:
        return False
    return not any(finder.find_spec(name.partition(".")[0], None) for finder in sys.meta_path)


def _serve(parent: children.Parent) -> None:
    """The worker's program."""
    console.mute()
    functions: dict[int, Any] = {}
    while True:
        number, pickled, argument = parent.receive()
        value = error = None
        with warnings.catch_warnings(record=True) as caught:
            try:
                functions[number] = functions.get(number) or _load(pickled)
                value = functions[number](argument)
            except Exception as raised:
                error = _portable(raised)
        sys.stdout.flush()
        parent.send((value, error, [(str(warning.message), warning.category) for warning in caught]))


def _load(pickled: bytes) -> Any:
    try:
        return pickle.loads(pickled)
    except Exception as error:
        raise UnsendableError(f"{type(error).__name__}: {error}") from None


def _portable(error: Exception) -> Exception:
    """Returns the error with its traceback as a note, since pickle drops that. Not every error can be pickled."""
    note = f"In a data worker:\n{''.join(traceback.format_exception(error))}"
    try:
        pickle.loads(cloudpickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(note)
    return error
