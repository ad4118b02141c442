"""Stop signals. This file imports nothing slow, so that they are caught before JAX loads."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

from elf.errors import Stopped

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


class Stops:
    """A signal only sets `reason`, which the loop reads between steps, unless the main thread is `interruptible`."""

    def __init__(self) -> None:
        self.reason: BaseException | None = None
        self.is_asked = False
        self.needs_agreement = False
        """With many hosts a signal only sets `is_asked`, until they all `agree` at the same step."""
        self.may_leave = False
        """Whether the process could end right now, with no step to lose and no host left waiting."""
        self._is_caught = self._is_interruptible = self._had_ctrl_c = False

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        """Python gives signals only to the main thread, so in another this does nothing."""
        with contextlib.ExitStack() as undo:
            if not self._is_caught and threading.current_thread() is threading.main_thread():
                self._install(undo)
                # A loader's worker processes must still end on SIGTERM.
                os.register_at_fork(after_in_child=undo.close)
            yield

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """For work that may be dropped halfway: a stop raises inside it at once."""
        try:
            self._is_interruptible = True
            self.check()
            yield
        except Exception:
            self.check()  # a library may have turned the stop into an error of its own
            raise
        finally:
            self._is_interruptible = False

    def check(self) -> None:
        if self.reason:
            self._is_interruptible = False
            raise self.reason

    def agree(self, any_is_asked: bool) -> None:
        if any_is_asked:
            self.reason = self.reason or Stopped()

    def interrupt(self, reason: BaseException) -> None:
        """A stop from another thread."""
        self.reason = self.reason or reason
        if self._is_caught:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)

    def _install(self, undo: contextlib.ExitStack) -> None:
        for number in SIGNALS:
            undo.callback(self._restore, number, signal.signal(number, self._handle) or signal.SIG_DFL)
        self._is_caught = True
        undo.callback(setattr, self, "_is_caught", False)

    def _restore(self, number: int, handler: Any) -> None:
        signal.signal(number, handler)

    def _handle(self, number: int, _: object) -> None:
        if number == signal.SIGINT and self._had_ctrl_c:
            raise KeyboardInterrupt
        self._had_ctrl_c |= number == signal.SIGINT
        if not self.reason and not self.is_asked:
            _tell(f"{signal.Signals(number).name}: stopping." + " Ctrl-C again leaves unsaved." * self._had_ctrl_c)
        self.is_asked = True
        self.agree(not self.needs_agreement)
        if self._is_interruptible:
            self.check()


class ProcessStops(Stops):
    """Where the process is elf's own, a thread can end it even while the main one is inside the compiler."""

    def _install(self, undo: contextlib.ExitStack) -> None:
        super()._install(undo)
        self._pid = os.getpid()
        reading, writing = os.pipe()
        os.set_blocking(writing, False)
        undo.callback(os.close, writing)
        undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writing))
        threading.Thread(target=self._watch, args=(reading,), name="elf-signals", daemon=True).start()

    def _restore(self, number: int, handler: Any) -> None:
        """Once the run is over, a late signal could only spoil the exit code."""
        signal.signal(number, signal.SIG_IGN if os.getpid() == self._pid else handler)

    def _handle(self, number: int, frame: object) -> None:
        self._leave_if_due(number, self._had_ctrl_c)
        super()._handle(number, frame)

    def _watch(self, pipe: int) -> None:
        had_ctrl_c = False
        with open(pipe, "rb", buffering=0) as numbers:
            while number := numbers.read(1):
                self._leave_if_due(number[0], had_ctrl_c)
                had_ctrl_c |= number[0] == signal.SIGINT

    def _leave_if_due(self, number: int, had_ctrl_c: bool) -> None:
        if number in SIGNALS and self.may_leave:
            leave(75, f"{signal.Signals(number).name} before any new step. Run the same command to go on.")
        if number == signal.SIGINT and had_ctrl_c:
            leave(130, "left at once. The same command goes on from the last checkpoint.")


def leave(code: int, message: str) -> NoReturn:
    """Ends the process from any thread. A run's files are made to survive that."""
    _tell(message)
    os._exit(code)


def _tell(message: str) -> None:
    """Not by `print`, whose buffer the interrupted code may be holding."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        os.write(sys.stderr.fileno(), ("\r\033[K" * sys.stderr.isatty() + f"elf: {message}\n").encode())
