"""Collectives between the JAX processes of a run. Messages and the manual call each process a host.

Every process must make the same calls here, in the same order. With one process they cost nothing.
"""

import atexit
import contextlib
import functools
import json
import os
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from elf import console
from elf.cluster import joining
from elf.cluster.signals import StopSignals
from elf.errors import DURING, ConfigError, MachineError, RunError, Stopped, on_all_hosts


def join(rendezvous: joining.Rendezvous | None, signals: StopSignals) -> None:
    """Joins any other processes. From then on a stop waits for them, and only the primary process prints."""
    signals.set_peers(joining.has_peers(rendezvous))
    joining.join(rendezvous)
    signals.set_peers(is_multihost())
    if not is_primary():
        console.mute()


def is_multihost() -> bool:
    return jax.process_count() > 1


def is_primary() -> bool:
    """Returns whether this is process 0, which writes the run's logs."""
    return jax.process_index() == 0


def name() -> str:
    """Returns what a message calls this process."""
    return f"host {jax.process_index()} ({socket.gethostname()})"


def flat_mesh() -> Mesh:
    """Returns the devices of all processes along one axis, `all`. Unlike a run's mesh, it needs no config."""
    return Mesh(np.array(jax.devices()), ("all",))


def all_gather(value: Any) -> list[Any]:
    """Returns each process's value, which must be JSON. It waits for all processes."""
    if not is_multihost():
        return [value]
    data = json.dumps(value).encode()
    size = 256
    while True:
        message = len(data).to_bytes(4, "little") + data[:size].ljust(size)
        rows = [bytes(row) for row in multihost_utils.process_allgather(np.frombuffer(message, np.uint8))]
        if all(int.from_bytes(row[:4], "little") <= size for row in rows):
            return [json.loads(row[4:]) for row in rows]
        size *= 64  # Each size compiles a program, so there are few.


def broadcast(value: Any) -> Any:
    """Returns the primary process's value."""
    return all_gather(value)[0]


def any_of(value: Any) -> Any:
    """Returns the first true value among the processes', or None."""
    return next(filter(None, all_gather(value)), None)


def all_reduce_max(numbers: Sequence[float]) -> Any:
    """Returns the largest of each number over all processes. Nothing waits until the resulting array is read."""
    if not is_multihost():
        return np.array(numbers)
    sharding, maximum = _max_program()
    rows = np.tile(np.array(numbers, np.float32), (jax.local_device_count(), 1))
    return maximum(jax.make_array_from_process_local_data(sharding, rows))


def check_signals(signals: StopSignals) -> None:
    """Raises on all processes if any of them has had a stop signal."""
    signals.agree(bool(any_of(signals.is_requested)))
    signals.check()


@contextlib.contextmanager
def barrier(signals: StopSignals) -> Iterator[None]:
    """Waits for all processes at the end of the block. A ConfigError or a stop in one is then raised in all.

    The block itself must not wait for other processes, since one of them may have left it early.
    """
    if not is_multihost():
        yield
        return
    local_error = None
    try:
        yield
    except ConfigError as error:
        local_error = error
    failure = any_of(local_error and [f"on {name()}: {local_error}", isinstance(local_error, MachineError)])
    if failure:
        problem, is_machine_error = failure
        error_class = MachineError if is_machine_error else ConfigError
        raise on_all_hosts(local_error or error_class(problem))
    check_signals(signals)


def is_local_failure(error: BaseException | None) -> bool:
    """Returns whether this process has failed while the others go on, so that it cannot work with them."""
    is_shared = isinstance(error, Stopped) or hasattr(error, "is_on_all_hosts")
    return is_multihost() and error is not None and not is_shared


def abort(error: BaseException) -> None:
    """Makes sure that this process ends soon, which is how the other processes find out. JAX would wait for them."""
    error.add_note(f"{DURING} running as {name()}. The run resumes from its last checkpoint.")

    def end() -> None:
        console.write(sys.stdout, "")
        console.write(sys.stderr, "")
        os._exit(2 if isinstance(error, ConfigError) and not isinstance(error, RunError) else 1)

    atexit.register(end)
    deadline = threading.Timer(10, end)  # A save that waits for the other processes would hold up the exit.
    deadline.daemon = True
    deadline.start()


@functools.cache
def _max_program() -> tuple[NamedSharding, Any]:
    mesh = flat_mesh()
    replicated = NamedSharding(mesh, PartitionSpec())
    return NamedSharding(mesh, PartitionSpec("all")), jax.jit(lambda rows: rows.max(0), out_shardings=replicated)
