"""Iterators that run ahead in a thread."""

import collections
import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, Generic, Self, TypeVar

import jax
import numpy as np

from elf.config.schema import Natural, validate
from elf.errors import under

T = TypeVar("T")
_CLOSE_SECONDS = 1.5


class _Channel:
    """What the two threads share. The producer holds only this, so a dropped Prefetcher can be collected."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.items: collections.deque[Any] = collections.deque()
        self.ending: BaseException | None = None  # what follows the last item
        self.changed = threading.Condition()

    def produce(self, source: Iterator[Any]) -> None:
        try:
            while self._wait_for_room():
                item = next(source)
                with self.changed:
                    self.items.append(item)
                    self.changed.notify_all()
        except BaseException as ending:
            with self.changed:
                self.ending = self.ending or ending
                self.changed.notify_all()
        finally:
            _close(source)

    def _wait_for_room(self) -> bool:
        with self.changed:
            self.changed.wait_for(lambda: self.ending is not None or len(self.items) < self.size)
            return self.ending is None

    def shut(self) -> None:
        with self.changed:
            self.items.clear()
            self.size, self.ending = 0, StopIteration()
            self.changed.notify_all()


class Prefetcher(Generic[T]):
    """Yields the source's items in order, then raises whatever the source raised. Size 0 uses no thread."""

    def __init__(self, source: Iterator[T], size: int) -> None:
        self._source, self._channel, self._thread = source, _Channel(size), None
        self._shut = weakref.finalize(self, self._channel.shut)
        if size:
            # A daemon, since a source that is blocked cannot be interrupted and must not hold up the exit.
            self._thread = threading.Thread(
                target=self._channel.produce, args=(source,), name="elf-prefetch", daemon=True
            )
            self._thread.start()

    def ready(self, timeout: float | None) -> bool:
        """Waits until `next` would not wait for the thread, and says whether that is so."""
        channel = self._channel
        with channel.changed:
            return not self._thread or channel.changed.wait_for(lambda: bool(channel.items or channel.ending), timeout)

    def __next__(self) -> T:
        channel = self._channel
        if not self._thread and not channel.ending:
            return next(self._source)
        with channel.changed:
            self.ready(None)
            if channel.items and channel.size:
                channel.changed.notify_all()
                return channel.items.popleft()
            ending, channel.ending = channel.ending, StopIteration()
        self.close()
        raise ending or StopIteration

    def __iter__(self) -> Self:
        return self

    def close(self) -> None:
        """Ends the thread. One that is blocked inside the source ends when the source returns."""
        _close_all([self])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _close_all(prefetchers: Sequence[Prefetcher[Any]]) -> None:
    for prefetcher in prefetchers:
        prefetcher._shut()
    deadline = time.monotonic() + _CLOSE_SECONDS
    for prefetcher in prefetchers:
        if prefetcher._thread:
            prefetcher._thread.join(max(0, deadline - time.monotonic()))
        else:
            _close(prefetcher._source)


def _close(source: Iterator[Any]) -> None:
    if isinstance(source, Generator):
        source.close()


def prefetch_to_device(iterator: Iterable[Any], size: int = 2, sharding: Any = None) -> Prefetcher[Any]:
    """Puts the next `size` items on the devices from a thread, with `sharding` or on the default device."""

    def place(item: Any) -> Any:
        # On a CPU the device array may share the host's buffer, which a loader is free to fill again.
        return jax.device_put(jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, item), sharding)

    with under("size"):
        return Prefetcher(map(place, iterator), validate(Natural, size))


def in_turn(
    lane: Callable[[range], Iterator[T]], work: range, threads: int, patience: float | None = None
) -> Generator[Any, None, None]:
    """One item for each piece of `work`, in order, made ahead by threads that each run a lane over their share.

    An item that takes longer than `patience` seconds gets a None before it.
    """
    count = max(1, min(threads, len(work)))
    workers = [Prefetcher(lane(work[first::count]), size=2 if threads else 0) for first in range(count)]
    try:
        with contextlib.suppress(StopIteration):
            while workers:
                for worker in workers:
                    if threads and not worker.ready(patience):
                        yield None
                    yield next(worker)
    finally:
        _close_all(workers)
