"""Worker processes, for work that plain Python cannot do in threads. `main` is one worker.

A worker is a new interpreter, since forking a process that runs JAX can deadlock. Each is driven by one thread at a
time, over a socket. So its death is an error in that thread, and it ends as soon as its parent does.
"""

import contextlib
import io
import math
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle

from elf import console
from elf.cluster.signals import SIGNALS
from elf.config.imports import search_path, working_directory_on_path
from elf.errors import RunError

_MAIN = f"import {__name__} as workers; workers.main()"
# A program may have set these in Python. They change what JAX computes.
_JAX_OPTIONS = ("jax_enable_x64", "jax_default_prng_impl", "jax_threefry_partitionable")


class UnsendableError(Exception):
    """A function cannot be carried to another process. The message says why."""


class _Reply(NamedTuple):
    value: Any
    error: Exception | None
    warnings: list[tuple[str, type[Warning]]]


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
        self._processes: list[subprocess.Popen[bytes]] = []
        self._close = weakref.finalize(self, _end, self._processes)

    def call(self, function: Function, argument: Any) -> tuple[Any, list[tuple[str, type[Warning]]]]:
        """Returns what the function gives in an idle worker, and its warnings. Any thread may call it."""
        worker = self._idle.get()
        try:
            if not worker:
                worker = _Worker(self._threads_each)
                self._processes.append(worker.process)
                if not self._close.alive:
                    _end(self._processes)
            reply = worker.call(function, argument)
        finally:
            self._idle.put(worker)
        if reply.error:
            raise reply.error
        return reply.value, reply.warnings

    def close(self) -> None:
        self._close()


def show(caught: Iterable[tuple[str, type[Warning]]]) -> None:
    """Shows a worker's warnings in this process."""
    for message, category in caught:
        warnings.warn(message, category, stacklevel=1)


class _Worker:
    def __init__(self, threads: int | None) -> None:
        ours, theirs = socket.socketpair()
        command = [sys.executable, "-P", "-c", _MAIN, str(theirs.fileno()), str(os.getpid())]
        with theirs, _signals_blocked():  # A scheduler signals every process, and only the run itself is to stop.
            self.process = subprocess.Popen(command, env=_environment(threads), pass_fds=[theirs.fileno()])
        self._connection = Connection(ours.detach())
        self._known: list[Function] = []

    def call(self, function: Function, argument: Any) -> _Reply:
        is_new = function not in self._known
        if is_new:
            self._known.append(function)
        try:
            self._connection.send((self._known.index(function), function.pickled if is_new else None, argument))
            reply: _Reply = self._connection.recv()
        except (EOFError, OSError):
            raise RunError(_explain_death(self.process)) from None
        if is_new and isinstance(reply.error, UnsendableError):
            self._known.pop()  # The worker does not have it, so the next call must send it again.
        return reply


def _explain_death(process: subprocess.Popen[bytes]) -> str:
    code = process.wait()
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    hint = " The machine may be out of memory: lower data.workers." if code == -signal.SIGKILL else ""
    return f"a data worker (process {process.pid}) {how}.{hint} Run the same command to go on."


def _end(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.wait()


def _environment(threads: int | None) -> dict[str, str]:
    import jax  # A worker that needs no JAX does not import it.

    settings = {name.upper(): str(getattr(jax.config, name)) for name in _JAX_OPTIONS}
    settings["JAX_PLATFORMS"] = "cpu"  # The accelerators belong to the run.
    settings["PYTHONPATH"] = os.pathsep.join(os.path.abspath(folder) for folder in search_path())
    if threads:
        settings["RAYON_NUM_THREADS"] = str(threads)
    return dict(os.environ) | settings


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """Blocks the signals that elf handles. A process that is started in the block inherits that from its start."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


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


def _serve(connection: Connection) -> None:
    functions: dict[int, Any] = {}
    while True:
        number, pickled, argument = connection.recv()
        value = error = None
        with warnings.catch_warnings(record=True) as caught:
            try:
                functions[number] = functions.get(number) or _load(pickled)
                value = functions[number](argument)
            except Exception as raised:
                error = _portable(raised)
        sys.stdout.flush()
        reply = _Reply(value, error, [(str(warning.message), warning.category) for warning in caught])
        connection.send_bytes(cloudpickle.dumps(reply))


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


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def main() -> None:
    descriptor, parent = map(int, sys.argv[1:])
    console.mute()
    threading.Thread(target=_end_with_parent, args=(parent,), daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Connection(descriptor))
