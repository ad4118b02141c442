"""Child processes. Data workers, `--check` and the trials of a sweep all run this way.

A child is a new interpreter, since forking a process that runs JAX can deadlock. It never imports the user's main
script. It talks to its parent over a socket of its own, and it exits when its parent dies, even by SIGKILL.

It starts with the stop signals blocked. A scheduler signals every process of a job, and the parent decides what stops.

This is `subprocess` and a `multiprocessing` pipe. The ready-made pools do not fit: `multiprocessing` runs the main
script again, and loky starts two tracker processes and starts a worker with the working directory on its path.
"""

import contextlib
import multiprocessing
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from elf import console
from elf.cluster.signals import SIGNALS, StopSignals

_EXIT_SECONDS = 10  # A process that is stuck in a driver may never exit.
_WATCH_SECONDS = 0.1


class Child:
    """A process that calls `main(parent, *arguments)`.

    `main` is given as `module:function`, so that the parent need not import it. `path` is where the child looks for
    modules, and `env` has further variables. With `own_group`, `kill` also ends the processes that the child starts.
    """

    def __init__(
        self,
        main: str,
        *arguments: Any,
        path: Iterable[str] | None = None,
        env: Mapping[str, str] | None = None,
        stdout: int | None = None,
        own_group: bool = False,
    ) -> None:
        self._own_group = own_group
        self._connection, other_end = multiprocessing.Pipe()
        program = f"import {__name__} as children; children._run({other_end.fileno()}, {os.getpid()})"
        python_path = os.pathsep.join(map(os.path.abspath, path or sys.path))
        with other_end, _stop_signals_blocked():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", program, main],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                pass_fds=[other_end.fileno()],
                env={**os.environ, **(env or {}), "PYTHONPATH": python_path},
                start_new_session=own_group,
            )
        self.pid = self._process.pid
        self.send(arguments)

    def send(self, message: Any) -> None:
        _send(self._connection, message)

    def receive(self, timeout: float | None = None) -> Any:
        """Returns the next message, or None after `timeout` seconds. It raises `Exited` when no more can come."""
        # This comes first, so that a last message is not missed. The child's own children may hold the socket open.
        is_alive = self._process.poll() is None
        try:
            has_message = self._connection.poll(timeout if is_alive else 0)
            pickled = self._connection.recv_bytes() if has_message else None
        except (EOFError, OSError):
            pickled = None
            is_alive = not self.wait(timeout)
        if pickled:
            return pickle.loads(pickled)
        if is_alive:
            return None
        raise Exited(self._process.returncode)

    def wait(self, timeout: float | None = _EXIT_SECONDS) -> bool:
        """Returns whether the child has exited within this time."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)
        return self._process.returncode is not None

    def terminate(self) -> None:
        """Asks the child to stop. That has an effect once it is inside `catching`."""
        self._process.terminate()

    def kill(self) -> None:
        if self._own_group:
            # macOS raises the second for a group that has ended.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        self._process.kill()


class Exited(Exception):
    """A child has exited. The message says how, as in `was killed by SIGKILL`."""

    def __init__(self, code: int) -> None:
        names = {number.value: number.name for number in signal.Signals}
        killer = names.get(-code, f"signal {-code}")
        super().__init__(f"was killed by {killer}" if code < 0 else f"exited with code {code}")
        self.code = code


class Parent:
    """The parent, as its child sees it."""

    def __init__(self, connection: Connection, pid: int) -> None:
        self.clean_up: Callable[[], None] = lambda: None
        """What the child does before it exits, if the parent has died."""
        self._connection = connection
        self._watcher = threading.Thread(target=self._exit_after, args=(pid,), name="elf-parent", daemon=True)
        self._watcher.start()

    def send(self, message: Any) -> None:
        _send(self._connection, message)

    def receive(self) -> Any:
        try:
            pickled = self._connection.recv_bytes()
        except (EOFError, OSError):
            self.wait_to_be_killed()
        return pickle.loads(pickled)

    def wait_to_be_killed(self) -> None:
        self._watcher.join()

    def _exit_after(self, pid: int) -> None:
        while os.getppid() == pid:
            time.sleep(_WATCH_SECONDS)
        try:
            self.clean_up()
        finally:
            os._exit(1)


def kill_all(children: list[Child]) -> None:
    """Kills the children, and waits until they are gone."""
    for child in children:
        child.kill()
    for child in children:
        child.wait()


@contextlib.contextmanager
def catching(signals: StopSignals) -> Iterator[None]:
    """Lets a child that trains catch the stop signals, and any that came while it started."""
    with signals.caught():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        yield


@contextlib.contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """A process that this thread starts within the block inherits the mask."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _send(connection: Connection, message: Any) -> None:
    with contextlib.suppress(ConnectionError):  # The other side has died, which the next `receive` finds out.
        connection.send_bytes(cloudpickle.dumps(message))


def _run(descriptor: int, parent_pid: int) -> None:
    """The child's program."""
    console.tolerate_closed_streams()
    parent = Parent(Connection(descriptor), parent_pid)
    arguments = parent.receive()
    pkgutil.resolve_name(sys.argv[1])(parent, *arguments)
