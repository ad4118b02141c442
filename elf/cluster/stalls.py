"""The stall timer: a thread that notices when the loop has waited too long for one thing."""

import contextlib
import dataclasses
import sys
import threading
import traceback
from collections.abc import Iterator

from elf.cluster import hosts
from elf.cluster.stops import Stops, leave
from elf.errors import RunError

_GRACE_SECONDS = 3


@dataclasses.dataclass(eq=False)
class _Wait:
    what: str
    patience: float
    seconds: float = 0.0


class StallTimer:
    def __init__(self, limit: float | None, stops: Stops) -> None:
        self._stops, self._closed = stops, threading.Event()
        self._wait: _Wait | None = None
        self._thread = threading.Thread(target=self._watch, args=(limit,), name="elf-stalls", daemon=True)
        if limit:
            self._thread.start()

    @contextlib.contextmanager
    def waiting(self, what: str, patience: float = 0) -> Iterator[None]:
        """`patience` is added to the limit."""
        self._wait = _Wait(what, patience)
        try:
            yield
        finally:
            self._wait = None

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()

    def _watch(self, limit: float) -> None:
        tick = min(1, limit / 10)
        while not self._closed.wait(tick):
            if wait := self._wait:
                wait.seconds += tick  # by ticks and not by the clock, so that a suspended process has not stalled
                if wait.seconds > limit + wait.patience:
                    who = f"{hosts.name()} " * hosts.are_many()
                    self._give_up(wait, f"Stalled: {who}waited over {limit:g} s (guard.stall_seconds) for {wait.what}.")

    def _give_up(self, wait: _Wait, message: str) -> None:
        print(f"elf: {message} The threads are at:\n\n{_stacks()}", file=sys.stderr, flush=True)
        self._stops.interrupt(RunError(message))
        if not self._closed.wait(_GRACE_SECONDS) and self._wait is wait:
            leave(
                1, f"error: {message} That wait cannot be broken off, so the steps since the last save are not saved."
            )


def _stacks() -> str:
    frames = sys._current_frames()
    others = (t for t in threading.enumerate() if t.ident in frames and t is not threading.current_thread())
    return "\n".join(f"{t.name}:\n{''.join(traceback.format_stack(frames[t.ident or 0], limit=8))}" for t in others)
