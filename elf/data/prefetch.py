"""Iterators that run ahead in a thread."""

import collections
import contextlib
import functools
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
    """The queue between the two threads. The producer holds only this, so a dropped Prefetcher can be collected."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.items: collections.deque[Any] = collections.deque()
        self.ending: BaseException | None = None  # It is raised after the last item.
        self.changed = threading.Condition()

    def produce(self, source: Iterator[Any], *, enable_x64: bool) -> None:
        try:
            with jax.enable_x64(enable_x64):  # A new thread does not inherit a `with jax.enable_x64()`.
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
        """Waits until another item fits, and returns True. It returns False once the channel is shut."""
        with self.changed:
            self.changed.wait_for(lambda: self.ending is not None or len(self.items) < self.size)
            return self.ending is None

    def shut(self) -> None:
        with self.changed:
            self.items.clear()
            self.size = 0
            self.ending = StopIteration()
            self.changed.notify_all()


class Prefetcher(Generic[T]):
    """Yields the source's items in order, then raises whatever the source raised. Size 0 uses no thread."""

    def __init__(self, source: Iterator[T], size: int) -> None:
        self._source = source
        self._channel = _Channel(size)
        self._thread: threading.Thread | None = None
        self._shut = weakref.finalize(self, self._channel.shut)
        if size:
            produce = functools.partial(self._channel.produce, source, enable_x64=jax.config.values["jax_enable_x64"])
            # The thread is a daemon, since a blocked source cannot be interrupted and must not hold up the exit.
            self._thread = threading.Thread(target=produce, name="elf-prefetch", daemon=True)
            self._thread.start()

    def ready(self, timeout: float | None) -> bool:
        """Waits up to `timeout` seconds, and returns whether `next` can go on without waiting for the thread."""
        if not self._thread:
            return True
        channel = self._channel
        with channel.changed:
            return channel.changed.wait_for(lambda: bool(channel.items or channel.ending), timeout)

    def __next__(self) -> T:
        channel = self._channel
        if not self._thread and not channel.ending:
            return next(self._source)
        with channel.changed:
            self.ready(None)
            if channel.items and channel.size:
                channel.changed.notify_all()
                return channel.items.popleft()
            ending = channel.ending
            channel.ending = StopIteration()  # The source's error is raised only once.
        self.close()
        raise ending or StopIteration

    def __iter__(self) -> Self:
        return self

    def close(self) -> None:
        """Ends the thread. If it is blocked inside the source, it ends when the source returns."""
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
    """Returns an iterator over the same items, of which a thread keeps the next `size` on the devices.

    They are placed with `sharding`, or on the default device. A size of 0 uses no thread. An exception from `iterator`
    arrives after the items before it. Call `close()` on the result to stop early.
    """

    def place(item: Any) -> Any:
        # On a CPU the device array may share the host's buffer, which a loader is free to fill again.
        copied = jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, item)
        return jax.device_put(copied, sharding)

    with under("size"):
        return Prefetcher(map(place, iterator), validate(Natural, size))


def parallel_ordered(
    work_through: Callable[[range], Iterator[T]], work: range, threads: int, patience: float | None = None
) -> Generator[Any, None, None]:
    """Yields one item for each element of `work`, in order, while threads compute the next ones.

    Each thread calls `work_through` once with its share of `work`, and it yields an item for each element of that.
    If an item takes longer than `patience` seconds, a None is yielded before it.
    """
    count = max(1, min(threads, len(work)))
    queue_size = 2 if threads else 0
    workers = [Prefetcher(work_through(work[first::count]), queue_size) for first in range(count)]
    try:
        with contextlib.suppress(StopIteration):
            while workers:
                for worker in workers:
                    if threads and not worker.ready(patience):
                        yield None
                    yield next(worker)
    finally:
        _close_all(workers)
