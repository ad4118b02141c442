"""What a signal means: the first asks to stop the run and clean up, and the second to leave at once."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator

from scripts.tpu.console import say


class Stop(BaseException):
    """The user wants the run saved and the TPU deleted."""


class Leave(BaseException):
    """The launcher must end now, and leave the TPU as it is."""

    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number


class Signals:
    """Catches the signals from the moment it is made."""

    def __init__(self) -> None:
        self.is_stopping = False
        self._has_raised = False
        self._is_interruptible = False
        signal.signal(signal.SIGINT, self._stop)
        signal.signal(signal.SIGTERM, self._stop)
        signal.signal(signal.SIGQUIT, self._leave)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # `nohup` ignores it.
            signal.signal(signal.SIGHUP, self._leave)  # A closed terminal is no reason to stop the run.

    def check(self) -> None:
        """Raises Stop if that has been asked for. It does so only once, so that the clean-up is not interrupted."""
        if self.is_stopping and not self._has_raised:
            self._has_raised = True
            raise Stop

    def begin_clean_up(self) -> None:
        """From now on there is no run to stop, so any signal means to leave."""
        self._has_raised = True
        self.is_stopping = True

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Marks work that may be dropped halfway. Anywhere else, a stop waits for the next such block."""
        try:
            self._is_interruptible = True
            self.check()
            yield
        finally:
            self._is_interruptible = False

    def _stop(self, number: int, frame: object) -> None:
        if self.is_stopping:
            self._leave(number, frame)
        self.is_stopping = True
        say("stopping. Ctrl-C again leaves the TPU as it is.")
        if self._is_interruptible:
            self.check()

    def _leave(self, number: int, _: object) -> None:
        raise Leave(number)
