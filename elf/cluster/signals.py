"""Stop signals. This file imports nothing slow, so that they are caught before JAX loads."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

from elf.errors import Stopped

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


class StopSignals:
    """Turns SIGTERM and its kin into a stop at a safe place.

    A signal only sets `reason`, which the loop checks between steps. In an `interruptible` block it raises at once.
    With several processes it only sets `is_requested`, until all of them `agree` at the same step.
    """

    def __init__(self) -> None:
        self.reason: BaseException | None = None
        self.is_requested = False
        self._has_peers = False
        self._may_exit = False
        self._is_caught = False
        self._is_interruptible = False
        self._had_ctrl_c = False

    def begin_launch(self, *, has_peers: bool) -> None:
        """Until `end_launch`, a signal may end the process at once, unless its peers would wait for this one."""
        self.set_peers(has_peers)
        if has_peers:
            self.reason = None  # An earlier signal has to wait for them too.
        else:
            self._may_exit = True
            self.check()

    def end_launch(self) -> None:
        """From now on there are steps to lose, so a signal has to wait for a save."""
        self._may_exit = False

    def set_peers(self, has_peers: bool) -> None:
        self._has_peers = has_peers

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        """Catches the signals within the block. Python gives them only to the main thread, so no other can do so."""
        with contextlib.ExitStack() as undo:
            if not self._is_caught and threading.current_thread() is threading.main_thread():
                self._install(undo)
                # A process that the user's code forks must still end on SIGTERM.
                os.register_at_fork(after_in_child=undo.close)
            yield

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Marks work that may be dropped halfway. A stop raises inside it at once."""
        try:
            self._is_interruptible = True
            self.check()
            yield
        except Exception:
            self.check()  # A library may have turned the stop into an error of its own.
            raise
        finally:
            self._is_interruptible = False

    def check(self) -> None:
        if self.reason:
            self._is_interruptible = False
            raise self.reason

    def agree(self, is_requested_anywhere: bool) -> None:
        if is_requested_anywhere:
            self.reason = self.reason or Stopped()

    def interrupt(self, reason: BaseException) -> None:
        """Stops the run from another thread."""
        self.reason = self.reason or reason
        self._may_exit = False  # Otherwise the signal below would pass for a preemption.
        if self._is_caught:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)

    def _install(self, undo: contextlib.ExitStack) -> None:
        for number in SIGNALS:
            if number == signal.SIGHUP and signal.getsignal(number) != signal.SIG_DFL:
                continue  # `nohup` ignores it, and a program may have a use of its own for it.
            undo.callback(self._restore, number, signal.signal(number, self._handle) or signal.SIG_DFL)
        self._is_caught = True
        undo.callback(setattr, self, "_is_caught", False)

    def _restore(self, number: int, handler: Any) -> None:
        signal.signal(number, handler)

    def _handle(self, number: int, _: object) -> None:
        if number == signal.SIGINT and self._had_ctrl_c:
            raise KeyboardInterrupt
        self._had_ctrl_c |= number == signal.SIGINT
        if not self.reason and not self.is_requested:
            hint = " Press Ctrl-C again to exit without saving." if self._had_ctrl_c else ""
            _tell(f"{signal.Signals(number).name}: stopping.{hint}")
        self.is_requested = True
        self.agree(not self._has_peers)
        if self._is_interruptible:
            self.check()


class ProcessStopSignals(StopSignals):
    """The signals of a process that is elf's own. A thread can end it even while the main one is in the compiler."""

    def _install(self, undo: contextlib.ExitStack) -> None:
        super()._install(undo)
        self._pid = os.getpid()
        reading, writing = os.pipe()
        os.set_blocking(writing, False)
        undo.callback(os.close, writing)
        undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writing))
        threading.Thread(target=self._watch, args=(reading,), name="elf-signals", daemon=True).start()

    def _restore(self, number: int, handler: Any) -> None:
        """Ignores the signal from now on. Once the run is over, it could only spoil the exit code."""
        signal.signal(number, signal.SIG_IGN if os.getpid() == self._pid else handler)

    def _handle(self, number: int, frame: object) -> None:
        self._exit_if_due(number, self._had_ctrl_c)
        super()._handle(number, frame)

    def _watch(self, pipe: int) -> None:
        had_ctrl_c = False
        with open(pipe, "rb", buffering=0) as numbers:
            while number := numbers.read(1):
                self._exit_if_due(number[0], had_ctrl_c)
                had_ctrl_c |= number[0] == signal.SIGINT

    def _exit_if_due(self, number: int, had_ctrl_c: bool) -> None:
        if number in SIGNALS and self._may_exit:
            exit_now(75, f"{signal.Signals(number).name} before any new step. Run the same command to go on.")
        if number == signal.SIGINT and had_ctrl_c:
            exit_now(130, "left at once, without saving. The same command goes on from the last checkpoint.")


def exit_now(code: int, message: str) -> NoReturn:
    """Ends the process from any thread. A run's files are made to survive that."""
    _tell(message)
    os._exit(code)


def _tell(message: str) -> None:
    """Writes a line to stderr. It avoids `print`, whose buffer the interrupted code may be holding."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        erase_bar = "\r\033[K" if sys.stderr.isatty() else ""
        os.write(sys.stderr.fileno(), f"{erase_bar}elf: {message}\n".encode())
