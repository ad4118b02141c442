"""The process that makes the checks. Its one argument is the descriptor of its connection to the supervisor."""

import contextlib
import os
import sys
import threading
import traceback
import warnings
from multiprocessing.connection import Connection

from elf import console
from elf.cli.check.messages import STOPPED, Failed, Report, UsesScratch
from elf.cli.check.scratch import Scratch
from elf.cli.main import show_warning
from elf.cluster.signals import StopSignals
from elf.errors import ConfigError, RunError, Stopped, activities, first_line


class _Worker:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._scratch: Scratch | None = None

    def run(self) -> None:
        request = self._connection.recv()
        watcher = threading.Thread(target=self._end_with_supervisor, name="elf-supervisor", daemon=True)
        watcher.start()
        signals = StopSignals()
        with signals.caught():
            try:
                from elf.cli.check.checks import Checks  # A broken installation of JAX is a failed check too.

                Checks(request, signals, self._report).run()
            except BaseException as error:
                self._report(Failed(_explain(error), hasattr(error, "is_on_all_hosts")))
                watcher.join()  # If this process ended now, other hosts would fail before they hear of the cause.

    def _report(self, report: Report) -> None:
        if isinstance(report, UsesScratch):
            self._scratch = Scratch(report)
        with contextlib.suppress(ConnectionError):  # The other thread ends the process then.
            self._connection.send(report)

    def _end_with_supervisor(self) -> None:
        """Cleans up for a supervisor that was killed, as `mpirun` does to all ranks once one has failed."""
        try:
            self._connection.poll(None)  # Nothing more is sent, so this returns when the connection closes.
            if self._scratch:
                self._scratch.remove()
        finally:
            os._exit(1)


def _explain(error: BaseException) -> str:
    """Returns the cause in one line. An error that elf did not foresee also gets its traceback printed."""
    if isinstance(error, Stopped):
        return STOPPED
    text = str(error)
    if not isinstance(error, ConfigError | RunError):
        traceback.print_exception(error)
        cause = first_line(error) or "see the traceback on that host"
        text = f"{type(error).__name__}: {cause.rstrip('.')}."
    return " ".join([*text.split(), *activities(error)])


if __name__ == "__main__":
    console.tolerate_closed_streams()
    warnings.showwarning = show_warning
    # Until there is a scratch folder, only JAX's heartbeats tell the other hosts that this one has failed.
    os.environ.setdefault("ELF_HEARTBEAT_SECONDS", "30")
    _Worker(Connection(int(sys.argv[1]))).run()
