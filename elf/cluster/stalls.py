"""The stall timer. Code marks what it is waiting for, and a thread stops the run if one wait lasts too long."""

import contextlib
import contextvars
import dataclasses
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import TypeVar

from elf import console
from elf.cluster import distributed
from elf.cluster.signals import StopSignals, exit_now
from elf.errors import RunError

T = TypeVar("T")

_GRACE_SECONDS = 3


@dataclasses.dataclass(eq=False)
class _Wait:
    what: str
    patience: float
    """Seconds that are added to the limit."""
    seconds: float = 0.0


@dataclasses.dataclass
class _Waiter:
    """The present wait of one thread, which any other thread may read."""

    wait: _Wait | None = None


_WAITER: contextvars.ContextVar[_Waiter | None] = contextvars.ContextVar("waiter", default=None)


@contextlib.contextmanager
def waiting(what: str, patience: float = 0) -> Iterator[None]:
    """Marks a wait for `what`. Of nested waits, the outermost counts."""
    waiter = _WAITER.get()
    if not waiter or waiter.wait:
        yield
        return
    waiter.wait = _Wait(what, patience)
    try:
        yield
    finally:
        waiter.wait = None


def each_waited_for(items: Iterator[T], what: str) -> Iterator[T]:
    """Yields the items. The wait for each one is marked, and the time between them is not."""
    while True:
        try:
            with waiting(what):
                item = next(items)
        except StopIteration:
            return
        yield item


@contextlib.contextmanager
def timed(limit: float | None, signals: StopSignals) -> Iterator[None]:
    """Within the block, a marked wait of this thread that lasts over `limit` seconds stops the run."""
    if not limit:
        yield
        return
    waiter = _Waiter()
    is_over = threading.Event()
    timer = threading.Thread(target=_watch, args=(waiter, limit, signals, is_over), name="elf-stalls", daemon=True)
    timer.start()
    before = _WAITER.get()
    _WAITER.set(waiter)
    try:
        yield
    finally:
        _WAITER.set(before)
        is_over.set()
        timer.join()


def _watch(waiter: _Waiter, limit: float, signals: StopSignals, is_over: threading.Event) -> None:
    tick = min(1, limit / 10)
    while not is_over.wait(tick):
        if not (wait := waiter.wait):
            continue
        wait.seconds += tick  # By the clock, a process that was suspended would seem to have stalled.
        if wait.seconds > limit + wait.patience:
            who = f"{distributed.name()} " if distributed.is_multihost() else ""
            message = f"Stalled: {who}waited over {limit:g} s (guard.stall_seconds) for {wait.what}."
            console.write(sys.stderr, f"elf: {message} The threads are at:\n\n{_stacks()}\n")
            signals.interrupt(RunError(message))
            if not is_over.wait(_GRACE_SECONDS) and waiter.wait is wait:
                exit_now(1, f"error: {message} That wait cannot be interrupted, so nothing more is saved.")


def _stacks() -> str:
    frames = sys._current_frames()
    texts = []
    for thread in threading.enumerate():
        if thread.ident in frames and thread is not threading.current_thread():
            stack = "".join(traceback.format_stack(frames[thread.ident or 0], limit=8))
            texts.append(f"{thread.name}:\n{stack}")
    return "\n".join(texts)
