"""One writer for each run: a lock that the system holds for a local directory, and a lease in a bucket."""

import contextlib
import fcntl
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from elf import buckets, console
from elf.cluster.stops import leave
from elf.errors import ConfigError, warn

NAME = ".lock"
_RENEW_SECONDS = 10.0


def locked(workdir: Path) -> contextlib.AbstractContextManager[str]:
    """Gives the text that the lock's file starts with, which no other run's has."""
    owner = f"process {os.getpid()} on {socket.gethostname()}, {secrets.token_hex(4)}"
    return (_leased if buckets.is_remote(workdir) else _flocked)(workdir, owner)


def holder(workdir: Path) -> str:
    try:
        return (workdir / NAME).read_bytes().decode(errors="replace")
    except FileNotFoundError:
        return ""


def _refusal(workdir: Path) -> ConfigError:
    owner = holder(workdir).partition(",")[0] or "just starting"
    return ConfigError(f"another run is using {workdir} ({owner}). Stop it, or choose another workdir.")


@contextlib.contextmanager
def _flocked(workdir: Path, owner: str) -> Iterator[str]:
    workdir.mkdir(parents=True, exist_ok=True)
    with open(workdir / NAME, "a+b", buffering=0) as file:
        os.register_at_fork(after_in_child=file.close)  # or a loader's worker would hold it after a kill
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _refusal(workdir) from None
        except OSError as error:
            warn(f"{workdir} cannot be locked ({error.strerror}), so a second run there would not be refused.")
        file.truncate(0)
        file.write(owner.encode())
        os.fsync(file.fileno())  # so that other hosts can read it
        yield owner


@contextlib.contextmanager
def _leased(workdir: Path, owner: str) -> Iterator[str]:
    """A live run keeps changing the file. Nobody's clock has to be right."""
    if before := holder(workdir):
        console.say(f"Waiting {3 * _RENEW_SECONDS:g} s, to see whether {before.partition(',')[0]} still uses the run.")
        for _ in range(30):
            time.sleep(_RENEW_SECONDS / 10)
            if holder(workdir) not in (before, ""):
                raise _refusal(workdir)
    (workdir / NAME).write_text(owner)
    time.sleep(_RENEW_SECONDS / 5)  # of two that start together, the later write stands
    if holder(workdir) != owner:
        raise _refusal(workdir)
    released = threading.Event()
    renewal = threading.Thread(target=_renew, args=(workdir, owner, released), name="elf-lease", daemon=True)
    renewal.start()
    try:
        yield owner
    finally:
        released.set()
        renewal.join()
        with contextlib.suppress(Exception):  # then it runs out by itself
            (workdir / NAME).unlink()


def _renew(workdir: Path, owner: str, released: threading.Event) -> None:
    while not released.wait(_RENEW_SECONDS):
        with contextlib.suppress(Exception):  # the network may come back
            if (now := holder(workdir)) and not now.startswith(owner):
                leave(1, f"error: this run fell silent, and {now.partition(',')[0]} has taken over {workdir}.")
            (workdir / NAME).write_text(f"{owner}, {time.time()}")
