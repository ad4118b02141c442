"""How hosts agree. Every host must make the same calls here, in the same order. With one host they cost nothing."""

import atexit
import contextlib
import functools
import json
import os
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from elf.cluster.stops import Stops
from elf.errors import DURING, ConfigError, Stopped

E = TypeVar("E", bound=BaseException)


def are_many() -> bool:
    return jax.process_count() > 1


def is_first() -> bool:
    """The host that writes the run's logs."""
    return jax.process_index() == 0


def name() -> str:
    return f"host {jax.process_index()} ({socket.gethostname()})"


def gather(value: Any) -> list[Any]:
    """Each host's value, through JSON. It waits for all of them."""
    if not are_many():
        return [value]
    data, size = json.dumps(value).encode(), 256
    while True:  # in few sizes, since each is compiled
        padded = np.frombuffer(len(data).to_bytes(4, "little") + data[:size].ljust(size), np.uint8)
        rows = [bytes(row) for row in multihost_utils.process_allgather(padded)]
        if all(int.from_bytes(row[:4], "little") <= size for row in rows):
            return [json.loads(row[4:]) for row in rows]
        size *= 64


def any_of(value: Any) -> Any:
    """The first true value among the hosts', or None."""
    return next(filter(None, gather(value)), None)


def largest_later(numbers: Sequence[float]) -> Any:
    """The largest of each number over all hosts, as an array that is still on its way: so nothing waits now."""
    if not are_many():
        return np.array(numbers)
    sharding, largest = _largest()
    own = np.tile(np.array(numbers, np.float32), (jax.local_device_count(), 1))
    return largest(jax.make_array_from_process_local_data(sharding, own))


@functools.cache
def _largest() -> tuple[NamedSharding, Any]:
    mesh = Mesh(np.array(jax.devices()), ("all",))
    everywhere = NamedSharding(mesh, PartitionSpec())
    return NamedSharding(mesh, PartitionSpec("all")), jax.jit(lambda rows: rows.max(0), out_shardings=everywhere)


def check_stops(stops: Stops) -> None:
    """Raises on all hosts if any has had a signal."""
    stops.agree(bool(any_of(stops.is_asked)))
    stops.check()


@contextlib.contextmanager
def together(stops: Stops) -> Iterator[None]:
    """A ConfigError or a stop on any host is raised on all, after the block, which must not wait for them."""
    if not are_many():
        yield
        return
    own = None
    try:
        yield
    except ConfigError as error:
        own = error
    problem = any_of(own and f"on {name()}: {own}")
    if problem:
        raise everywhere(own or ConfigError(problem))
    check_stops(stops)


def everywhere(error: E) -> E:
    """Marks an error that all hosts raise at the same point, so that they can still save and leave together."""
    error.is_everywhere = True  # type: ignore[attr-defined]
    return error


def is_alone_with(error: BaseException | None) -> bool:
    return are_many() and error is not None and not (isinstance(error, Stopped) or hasattr(error, "is_everywhere"))


def abandon(error: BaseException) -> None:
    """Sees to it that this process ends promptly, which is how the others find out. JAX would wait for them."""
    error.add_note(f"{DURING} running as {name()}. The run resumes from its last checkpoint.")

    def end() -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(2 if isinstance(error, ConfigError) else 1)

    atexit.register(end)
    deadline = threading.Timer(10, end)  # a save that waits for the others would hold up the exit
    deadline.daemon = True
    deadline.start()
