"""`elf train --check`, which tries a cluster with a run's own code and then leaves no trace.

On each host, a child process makes the checks of `checks.py`. This file supervises it, and never loads JAX. So it can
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
from pathlib import Path
from typing import NamedTuple

from elf import console
from elf.cli.flags import Overrides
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
    overrides: Overrides
    workdir: str
    rendezvous: Rendezvous | None


def check(request: Request, signals: StopSignals) -> None:
    """Makes all checks, and raises a RunError unless they pass."""
    supervisor = _Supervisor(request, signals)
    # Until there is a scratch folder, only JAX's heartbeats tell the other hosts that this one has failed.
    env = {"ELF_HEARTBEAT_SECONDS": os.environ.get("ELF_HEARTBEAT_SECONDS") or "30"}
    # Whatever the task or a library prints goes to stderr, and so stays out of the checks' lines.
    child = children.Child(f"{__name__}.checks:main", request, env=env, stdout=2, own_group=True)
    try:
        has_passed = supervisor.follow(child)
    finally:
        children.kill_all([child])
        is_clean = supervisor.clean_up()
    if not (has_passed and is_clean):
        raise RunError("the check failed. Fix what its line says, and run it again.")


# The child sends the following, and its `Scratch` before it writes there.


class Began(NamedTuple):
    check: str
    seconds: float | None = None
    """How long it may take. None leaves that to the supervisor."""


class Passed(NamedTuple):
    """The check that began last has passed on all hosts."""

    finding: str


class Failed(NamedTuple):
    cause: str
    is_on_all_hosts: bool = False


class Host(NamedTuple):
    name: str
    is_primary: bool
    has_peers: bool


class Finished:
    """All checks have passed, and no host writes any more."""


class _Failure(NamedTuple):
    check: str
    host: str
    cause: str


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


class _Supervisor:
    def __init__(self, request: Request, signals: StopSignals) -> None:
        self._signals = signals
        name = socket.gethostname()
        if request.rendezvous:
            name = f"host {request.rendezvous.process_id} ({name})"
        self._host = Host(name, is_primary=True, has_peers=False)
        self._scratch: Scratch | None = None
        self._posted: set[_Failure] = set()
        self._has_finished = False
        self._is_over = threading.Event()
        self._begin(Began("join"))

    def follow(self, child: children.Child) -> bool:
        """Prints the checks as they end, and returns whether all have passed."""
        while not self._posted:
            match self._next_message(child):
                case Began() as began:
                    self._begin(began)
                case Passed(finding):
                    self._show_pass(finding)
                case Host() as host:
                    self._host = host
                case Scratch() as scratch:
                    self._use(scratch)
                case Failed() as failed:
                    self._fail(failed)
                    return False
                case Finished():
                    self._has_finished = True
                    child.wait()
                    return True
        self._show_failures(self._failures_after_grace())
        return False

    def clean_up(self) -> bool:
        """Removes the scratch folder, and returns whether it is gone.

        After a failure each host does so, since only the last one to stop its child can be sure that nothing writes.
        """
        self._is_over.set()
        if not self._scratch or (self._has_finished and not self._host.is_primary):
            return True
        self._begin(Began("cleanup"))
        try:
            self._scratch.remove()
        except (ConfigError, RunError) as error:
            cause = f"{self._scratch.path} may be left: {error} Delete it yourself."
            self._show_failures({_Failure("cleanup", self._host.name, cause)})
            return False
        self._show_pass(f"removed {self._scratch.path.name} from the workdir")
        return True

    def _begin(self, began: Began) -> None:
        self._check = began.check
        self._limit = began.seconds or _LIMIT_SECONDS
        self._began_at = time.monotonic()
        self._grace_given = 0

    def _next_message(self, child: children.Child) -> object:
        """Returns None if there is none within a moment. A signal, a timeout and the child's death are failures."""
        if self._signals.is_requested:
            return Failed(STOPPED)
        if time.monotonic() - self._began_at > self._limit:
            advice = _ADVICE_IF_LATE.get(self._check, "Look for a host that has stalled.")
            return Failed(f"it did not end within {self._limit:g} s. {advice}")
        try:
            return child.receive(_TICK_SECONDS)
        except children.Exited as how:
            return Failed(f"its process {how}. {_ADVICE_IF_KILLED.get(how.code, 'See its messages above.')}")

    def _use(self, scratch: Scratch) -> None:
        self._scratch = scratch
        if self._host.has_peers:  # A thread listens, since a file system that hangs must not hold up the time limit.
            threading.Thread(target=self._listen, args=(scratch,), name="elf-failures", daemon=True).start()

    def _listen(self, scratch: Scratch) -> None:
        while not self._is_over.wait(_RETRY_SECONDS):
            with contextlib.suppress(Exception):  # If the workdir fails, the child says how.
                self._posted = self._posted.union(scratch.posted())

    def _fail(self, failed: Failed) -> None:
        own = _Failure(self._check, self._host.name, failed.cause)
        if self._scratch and self._host.has_peers and not failed.is_on_all_hosts:
            with contextlib.suppress(Exception):  # Then JAX ends the other hosts, once it misses this one.
                self._scratch.post(own)
        self._show_failures({own} | self._failures_after_grace())

    def _failures_after_grace(self) -> set[_Failure]:
        """Gives the other hosts time to read the failures, and to add theirs, before the folder is removed."""
        if self._host.has_peers:
            time.sleep(_GRACE_SECONDS)
            self._grace_given = _GRACE_SECONDS
        return self._posted

    def _show_pass(self, finding: str) -> None:
        if self._host.is_primary:
            self._show(self._check, "ok", finding)

    def _show_failures(self, failures: set[_Failure]) -> None:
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
