"""`elf train --check`, which tries a cluster with a run's own code and then leaves no trace.

On each host, a child process makes the checks of `checks.py`. The code to supervise it never loads JAX, so it can
still name the failure, remove the scratch folder and exit with 1 when the child hangs in a collective or is aborted.
"""

import collections
import contextlib
import json
import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from elf import console
from elf.cluster import children
from elf.cluster.joining import Rendezvous
from elf.cluster.signals import StopSignals
from elf.errors import ConfigError, RunError, listing
from elf.storage import access, files, paths

STOPPED = "a signal stopped the check."

_LIMIT_SECONDS = 120.0  # This holds for the checks that do not depend on the config.
_TICK_SECONDS = 0.1
_RETRY_SECONDS = 0.5
_GRACE_SECONDS = 3
_REMOVAL_ATTEMPTS = 10
_MOST_CAUSES = 3
_ADVICE_IF_LATE = {
    "join": "Start the same command on every host, and open the coordinator's port to all of them.",
    "collective": "Check the network between the devices. On GPUs, NCCL_DEBUG=INFO says more.",
    "workdir": "Check that it is mounted, or that the bucket can be reached.",
    "batch": "Run `elf prepare` first, or raise guard.stall_seconds.",
    "compile": "If the model needs that long, raise guard.stall_seconds.",
}
_ADVICE_IF_KILLED = {
    -signal.SIGKILL: "Check whether the machine ran out of memory.",
    -signal.SIGABRT: "JAX does that when it loses another host. See above, and the other hosts' output.",
}


class Request(NamedTuple):
    """The flags of `elf train`."""

    config: str
    overrides: Sequence[tuple[str, str]]
    workdir: str
    rendezvous: Rendezvous | None


class Status(NamedTuple):
    """What the child is doing. It sends one whenever that changes."""

    host: str
    is_primary: bool = True
    has_peers: bool = False
    scratch: "Scratch | None" = None
    check: str = "join"
    seconds: float | None = None
    """How long the check may take, if that depends on the config."""
    finding: str | None = None
    """What the check has found, once it has passed on all hosts."""


class Ended(NamedTuple):
    """The child's last message. Without the `cause` of a failure, all checks have passed on all hosts."""

    cause: str | None = None
    is_on_all_hosts: bool = False


class _Failure(NamedTuple):
    check: str
    host: str
    cause: str


def supervise(request: Request, signals: StopSignals) -> None:
    """Makes all checks, and raises a RunError unless they pass."""
    host = socket.gethostname()
    status = Status(f"host {request.rendezvous.process_id} ({host})" if request.rendezvous else host)
    supervisor = _Supervisor(status)
    # Until there is a scratch folder, only JAX's heartbeats tell the other hosts that this one has failed.
    env = {"ELF_HEARTBEAT_SECONDS": os.environ.get("ELF_HEARTBEAT_SECONDS") or "30"}
    # Whatever the task or a library prints goes to stderr, and so stays out of the checks' lines.
    child = children.Child(f"{__name__}.checks:main", request, status, env=env, stdout=2, own_group=True)
    has_passed = False
    try:
        has_passed = supervisor.follow(child, signals)
    finally:
        children.kill_all([child])
        is_clean = supervisor.clean_up(has_passed=has_passed)
    if not (has_passed and is_clean):
        raise RunError("the check failed. Fix what its line says, and run it again.")


class _Supervisor:
    def __init__(self, status: Status) -> None:
        self._status = status
        self._began_at = time.monotonic()
        self._failures: set[_Failure] = set()
        """Those that any host has posted."""
        self._is_over = threading.Event()
        # A thread listens, since a file system that hangs must not hold up the time limit.
        threading.Thread(target=self._listen, name="elf-failures", daemon=True).start()

    def follow(self, child: children.Child, signals: StopSignals) -> bool:
        """Prints the checks as they end, and returns whether all have passed."""
        own: set[_Failure] = set()
        while not (own or self._failures):
            message = Ended(STOPPED) if signals.is_requested else self._receive(child)
            if isinstance(message, Status):
                if message.check != self._status.check:
                    self._began_at = time.monotonic()
                self._status = message
                if message.finding and message.is_primary:
                    _show(message.check, "ok", self._seconds(), message.finding)
            elif message and message.cause:
                own.add(failure := _Failure(self._status.check, self._status.host, message.cause))
                if self._status.scratch and self._status.has_peers and not message.is_on_all_hosts:
                    with contextlib.suppress(Exception):  # Then JAX ends the other hosts, once it misses this one.
                        self._status.scratch.post(failure)
            elif message:
                child.wait()
                return True
        seconds = self._seconds()
        if self._status.has_peers:  # The other hosts need time to read the failures, and to add theirs.
            time.sleep(_GRACE_SECONDS)
        _show_failures(own | self._failures, seconds)
        return False

    def clean_up(self, *, has_passed: bool) -> bool:
        """Removes the scratch folder, and returns whether it is gone.

        After a failure each host does so, since only the last one to stop its child can be sure that nothing writes.
        """
        self._is_over.set()
        scratch, is_primary = self._status.scratch, self._status.is_primary
        if not scratch or (has_passed and not is_primary):
            return True
        self._began_at = time.monotonic()
        try:
            scratch.remove()
        except (ConfigError, RunError) as error:
            cause = f"on {self._status.host}: {scratch.path} may be left: {error} Delete it yourself."
            _show("cleanup", "FAILED", self._seconds(), cause)
            return False
        if is_primary:
            _show("cleanup", "ok", self._seconds(), f"removed {scratch.path.name} from the workdir")
        return True

    def _receive(self, child: children.Child) -> Status | Ended | None:
        """Returns None if no message comes within a moment. A timeout and the child's death are failures."""
        limit = self._status.seconds or _LIMIT_SECONDS
        if self._seconds() > limit:
            advice = _ADVICE_IF_LATE.get(self._status.check, "Look for a host that has stalled.")
            return Ended(f"it did not end within {limit:g} s. {advice}")
        try:
            return child.receive(_TICK_SECONDS)
        except children.Exited as how:
            return Ended(f"its process {how}. {_ADVICE_IF_KILLED.get(how.code, 'See its messages above.')}")

    def _listen(self) -> None:
        while not self._is_over.wait(_RETRY_SECONDS):
            if self._status.scratch and self._status.has_peers:
                with contextlib.suppress(Exception):  # If the workdir fails, the child says how.
                    self._failures = self._failures.union(self._status.scratch.posted())

    def _seconds(self) -> float:
        return time.monotonic() - self._began_at


def _show_failures(failures: set[_Failure], seconds: float) -> None:
    hosts_by_cause: dict[tuple[str, str], list[str]] = collections.defaultdict(list)
    for failure in sorted(failures):
        hosts_by_cause[failure.check, failure.cause].append(failure.host)
    # A cause that few hosts have is more likely the first one than its consequence.
    rarest_first = sorted(hosts_by_cause.items(), key=lambda item: len(item[1]))
    for (check, cause), hosts in rarest_first[:_MOST_CAUSES]:
        names_its_host = cause.startswith("on host ")
        _show(check, "FAILED", seconds, cause if names_its_host else f"on {listing(hosts, 3)}: {cause}")


def _show(check: str, verdict: str, seconds: float, text: str) -> None:
    console.say(f"{check:<10}  {verdict:<6} {seconds:5.1f} s  {text}")


class Scratch:
    """The folder under the workdir in which a check writes. The hosts' supervisors also post their failures there."""

    def __init__(self, path: Path) -> None:
        self._location = os.fspath(path)  # A bucket's path is sent as text.
        existing = paths.nearest_existing(path)
        self._new_parents = [parent for parent in path.parents if existing in parent.parents] if existing else []

    @property
    def path(self) -> Path:
        return paths.parse(self._location)

    def write(self, folder: str, text: str) -> None:
        """Adds a file with a name of its own."""
        with files.atomic_write(self.path / folder / f"{secrets.token_hex(8)}.json") as unfinished:
            unfinished.write_text(text, encoding="utf-8")

    def post(self, failure: _Failure) -> None:
        """Tells the other hosts of a failure. They may be waiting in a collective, where nothing else reaches them."""
        self.write("failures", json.dumps(failure))

    def posted(self) -> list[_Failure]:
        posts = [file for file in files.children(self.path / "failures") if file.suffix == ".json"]
        return [_Failure(*json.loads(file.read_bytes())) for file in posts]

    def remove(self) -> None:
        """Removes the folder, and those that were made for it. Other hosts may still write there, or remove it too."""
        cause = "it keeps coming back"
        for _ in range(_REMOVAL_ATTEMPTS):
            if not files.exists(self.path):
                break
            with access.accessing(self.path):
                try:
                    files.remove_tree(self.path)
                except OSError as error:
                    cause = str(error)
                    time.sleep(_RETRY_SECONDS)
        else:
            raise RunError(f"cannot remove it ({cause}).")
        for parent in self._new_parents:
            with contextlib.suppress(OSError):  # A run may have started there meanwhile.
                os.rmdir(parent)
