"""Starts the worker, prints a line for each check, and cleans up however the worker ends."""

import collections
import contextlib
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time

from elf import console
from elf.cli.check.messages import STOPPED, Began, Failed, Finished, Joined, Passed, Report, Request, UsesScratch
from elf.cli.check.scratch import Failure, Scratch
from elf.cluster.signals import StopSignals
from elf.errors import ConfigError, RunError, listing

_LIMIT_SECONDS = 120.0  # This holds for the checks that do not depend on the config.
_TICK_SECONDS = 0.1
_LISTEN_SECONDS = 0.5
_GRACE_SECONDS = 3
_EXIT_SECONDS = 10
_MOST_CAUSES = 3
_ADVICE_IF_LATE = {
    "join": "Start the same command on every host, and open the coordinator's port to all of them.",
    "collective": "Check the network between the devices. On GPUs, NCCL_DEBUG=INFO says more.",
    "workdir": "Check that it is mounted, or that the bucket can be reached.",
    "batch": "Run `elf prepare` first, or raise guard.stall_seconds.",
    "compile": "If the model needs that long, raise guard.stall_seconds.",
}


def check(request: Request, signals: StopSignals) -> None:
    """Makes all checks, and raises a RunError unless they pass."""
    supervisor = _Supervisor(request, signals)
    try:
        with contextlib.closing(_Worker(request)) as worker:
            has_passed = supervisor.follow(worker)
    finally:
        is_clean = supervisor.clean_up()
    if not (has_passed and is_clean):
        raise RunError("the check failed. Fix what its line says, and run it again.")


class _Worker:
    """The worker's process, as the supervisor sees it."""

    def __init__(self, request: Request) -> None:
        self._connection, other_end = multiprocessing.Pipe()
        with other_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "elf.cli.check.worker", str(other_end.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,  # Whatever the task or a library prints stays out of the checks' lines.
                pass_fds=[other_end.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # One kill then ends the processes that the task starts, too.
            )
        self._connection.send(request)

    def next_report(self) -> Report | None:
        """Returns None if there is none within a moment. The end of the process counts as a failure."""
        code = self._process.poll()  # This comes first, so that nothing that the process has sent is missed.
        try:
            if self._connection.poll(_TICK_SECONDS):
                return self._connection.recv()
        except (EOFError, ConnectionError):
            time.sleep(_TICK_SECONDS)
        return None if code is None else Failed(_explain_exit(code))

    def wait(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS raises the second for an ended group.
            os.killpg(self._process.pid, signal.SIGKILL)
        self.wait()
        self._connection.close()


class _Supervisor:
    def __init__(self, request: Request, signals: StopSignals) -> None:
        self._signals = signals
        name = socket.gethostname()
        if request.rendezvous:
            name = f"host {request.rendezvous.process_id} ({name})"
        self._place = Joined(name, is_primary=True, has_peers=False)
        self._scratch: Scratch | None = None
        self._posted: set[Failure] = set()
        self._has_finished = False
        self._is_over = threading.Event()
        self._begin(Began("join"))

    def follow(self, worker: _Worker) -> bool:
        """Prints the checks as they end, and returns whether all have passed."""
        while not self._posted:
            match self._interruption() or worker.next_report():
                case Began() as began:
                    self._begin(began)
                case Passed(finding):
                    self._show_pass(finding)
                case Joined() as place:
                    self._place = place
                case UsesScratch() as place:
                    self._use(Scratch(place))
                case Failed() as failed:
                    self._fail(failed)
                    return False
                case Finished():
                    self._has_finished = True
                    worker.wait()
                    return True
        self._show_failures(self._failures_after_grace())
        return False

    def clean_up(self) -> bool:
        """Removes the scratch folder, and returns whether it is gone.

        After a failure each host does so, since only the last one to stop its worker can be sure that nothing writes.
        """
        self._is_over.set()
        if not self._scratch or (self._has_finished and not self._place.is_primary):
            return True
        self._begin(Began("cleanup"))
        try:
            self._scratch.remove()
        except (ConfigError, RunError) as error:
            cause = f"{self._scratch.path} may be left: {error} Delete it yourself."
            self._show_failures({Failure("cleanup", self._place.host, cause)})
            return False
        self._show_pass(f"removed {self._scratch.path.name} from the workdir")
        return True

    def _begin(self, began: Began) -> None:
        self._check = began.check
        self._limit = began.seconds or _LIMIT_SECONDS
        self._began_at = time.monotonic()
        self._grace_given = 0

    def _interruption(self) -> Failed | None:
        if self._signals.is_requested:
            return Failed(STOPPED)
        if time.monotonic() - self._began_at > self._limit:
            advice = _ADVICE_IF_LATE.get(self._check, "Look for a host that has stalled.")
            return Failed(f"it did not end within {self._limit:g} s. {advice}")
        return None

    def _use(self, scratch: Scratch) -> None:
        self._scratch = scratch
        if self._place.has_peers:  # A thread listens, since a file system that hangs must not hold up the time limit.
            threading.Thread(target=self._listen, args=(scratch,), name="elf-failures", daemon=True).start()

    def _listen(self, scratch: Scratch) -> None:
        while not self._is_over.wait(_LISTEN_SECONDS):
            with contextlib.suppress(Exception):  # If the workdir fails, the worker says how.
                self._posted = self._posted.union(scratch.posted())

    def _fail(self, failed: Failed) -> None:
        own = Failure(self._check, self._place.host, failed.cause)
        if self._scratch and self._place.has_peers and not failed.is_on_all_hosts:
            with contextlib.suppress(Exception):  # Then JAX ends the other hosts, once it misses this one.
                self._scratch.post(own)
        self._show_failures({own} | self._failures_after_grace())

    def _failures_after_grace(self) -> set[Failure]:
        """Gives the other hosts time to read the failures, and to add theirs, before the folder is removed."""
        if self._place.has_peers:
            time.sleep(_GRACE_SECONDS)
            self._grace_given = _GRACE_SECONDS
        return self._posted

    def _show_pass(self, finding: str) -> None:
        if self._place.is_primary:
            self._show(self._check, "ok", finding)

    def _show_failures(self, failures: set[Failure]) -> None:
        hosts_by_cause: dict[tuple[str, str], list[str]] = collections.defaultdict(list)
        for failure in sorted(failures):
            hosts_by_cause[failure.check, failure.cause].append(failure.host)
        # A cause that few hosts have is more likely the first one than its consequence.
        rarest_first = sorted(hosts_by_cause.items(), key=lambda item: len(item[1]))
        for (check, cause), hosts in rarest_first[:_MOST_CAUSES]:
            names_its_host = cause.startswith("on host ")
            self._show(check, "FAILED", cause if names_its_host else f"on {listing(hosts, 3)}: {cause}")

    def _show(self, check: str, verdict: str, text: str) -> None:
        seconds = time.monotonic() - self._began_at - self._grace_given
        console.say(f"{check:<10}  {verdict:<6} {seconds:5.1f} s  {text}")


def _explain_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "its process was killed. Check whether the machine ran out of memory."
    if code == -signal.SIGABRT:
        return (
            "its process was aborted, as JAX does when it loses another host. See above, and the other hosts' output."
        )
    how = f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
    return f"its process {how}. See its messages above."
