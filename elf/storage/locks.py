"""Locks between processes: the system's own on a disk, and a lease in a bucket."""

import abc
import contextlib
import fcntl
import hashlib
import os
import re
import secrets
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from elf import console
from elf.errors import ConfigError, RunError, warn
from elf.storage.paths import is_remote

_LEASE_SECONDS = 30
_RENEW_SECONDS = 10
_RENEWAL_TIMEOUT = 4
_TIMEOUT = 120
# With these options of Lustre and NFS, a lock is granted but holds only on the machine that took it.
_LOCAL_LOCK_OPTIONS = {"localflock", "nolock", "local_lock=flock", "local_lock=all"}


@contextlib.contextmanager
def exclusive(file: Path) -> Iterator[None]:
    """Waits until no other process on this machine is inside such a block for the same file."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        opened = stack.enter_context(open(file, "a"))
        try:
            fcntl.flock(opened, fcntl.LOCK_EX)
        except OSError:  # Some file systems have no locks, such as Lustre with `noflock`. The machine's own has.
            digest = hashlib.sha256(os.fsencode(file.resolve())).hexdigest()[:16]
            stand_in = Path(tempfile.gettempdir(), f"elf-{os.getuid()}-{digest}.lock")
            fcntl.flock(stack.enter_context(open(stand_in, "a")), fcntl.LOCK_EX)
        yield


def take(file: Path, landmark: Path) -> "Lock":
    """Returns the lock with this file, or raises TakenError."""
    return _Lease(file, landmark) if is_remote(file) else _FileLock(file, landmark)


def holder(file: Path) -> str:
    """Returns the text of a lock's file, which is empty if there is none."""
    try:
        return file.read_bytes().decode(errors="replace")
    except (FileNotFoundError, NotADirectoryError):
        return ""


def is_foreign(file: Path) -> bool:
    """Returns whether another program keeps something under the lock's name."""
    if file.is_dir():
        return True
    text = holder(file)
    return bool(text and not re.match(r"process \d+ on .*, [0-9a-f]{8}", text))


def why_locks_are_local(folder: Path) -> str | None:
    """Returns the reason, if other machines that share this folder would not see a lock in it."""
    mounts = {Path(mount.mountpoint): mount for mount in psutil.disk_partitions(all=True)}
    mount = next((mounts[place] for place in (folder, *folder.parents) if place in mounts), None)
    if mount and (options := _LOCAL_LOCK_OPTIONS.intersection(mount.opts.split(","))):
        return f"{mount.mountpoint} is mounted with {min(options)}"
    return None


class TakenError(ConfigError):
    """Another process holds the lock."""


class Lock(abc.ABC):
    """Lets one run at a time write in a folder. It is taken when it is made, and held until `close`."""

    def __init__(self, file: Path, landmark: Path) -> None:
        """`landmark` is another file of the run. While it is there, the folder has not been deleted."""
        self.owner = f"process {os.getpid()} on {socket.gethostname()}, {secrets.token_hex(4)}"
        """The text that the lock's file starts with, which no other run's has."""
        self._path = file
        self._landmark = landmark
        self._checking = threading.Lock()
        self._loss: str | None = None
        """What happened to the folder, once the lock is lost."""
        self._take()

    def check(self) -> None:
        """Raises if the directory has been deleted, or has become another run's. Any thread may call it."""
        with self._checking:
            if not self._loss:
                with contextlib.suppress(Exception):  # If it cannot be read, the write that follows says why.
                    self._inspect()
        self.check_last_seen()

    def check_last_seen(self) -> None:
        """Raises like `check`, but goes by the last look at the lock, so it never waits."""
        if self._loss:
            raise RunError(
                f"{self._path.parent} {self._loss} while this run was using it. The run writes no more there."
            )

    def _inspect(self) -> None:
        now = holder(self._path)
        if now.startswith(self.owner):
            return
        if now:
            self._loss = f"was taken over by another run ({_process_of(now)})"
        elif self._landmark.exists() and not self._path.exists():
            self._take_again()  # Somebody took the lock for a stale one, and deleted only that.
        else:
            self._loss = "was deleted or moved"

    @abc.abstractmethod
    def _take(self) -> None: ...

    @abc.abstractmethod
    def _take_again(self) -> None: ...

    @abc.abstractmethod
    def close(self) -> None: ...


class _FileLock(Lock):
    _file: BinaryIO

    def _take(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as undo:
            file = undo.enter_context(open(self._path, "a+b", buffering=0))
            os.register_at_fork(after_in_child=file.close)  # Otherwise a loader's worker would hold it after a kill.
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise _refusal(self._path) from None
            except OSError as error:
                warn(
                    f"{self._path.parent} cannot be locked ({error.strerror}). A second run there would stop this one."
                )
            else:
                if reason := why_locks_are_local(self._path.parent):
                    warn(
                        f"{reason}, so the lock on {self._path.parent} holds only on this machine. "
                        "A second run there, from another machine, would stop this one."
                    )
            file.truncate(0)
            file.write(self.owner.encode())
            os.fsync(file.fileno())  # Other hosts must be able to read it.
            undo.pop_all()
        self._file = file

    def _take_again(self) -> None:
        with self._file:
            self._take()

    def close(self) -> None:
        self._file.close()


class _Lease(Lock):
    """The lock in a bucket. A live run keeps changing the file, so nobody's clock has to be right.

    Each write is conditional on the version that was last read. So of two runs that start together the store admits
    one, and a run that has been silent for too long cannot take the file back.
    """

    _path: Any

    def _take(self) -> None:
        before, version = self._read()
        if before:
            version = self._wait_for_end(before)
        if not self._write(version) or not self._has_stayed():
            raise _refusal(self._path)
        self._released = threading.Event()
        self._renewal = threading.Thread(target=self._keep_renewing, name="elf-lease", daemon=True)
        self._renewal.start()

    def _take_again(self) -> None:
        self._write(None)

    def close(self) -> None:
        self._released.set()
        self._renewal.join()
        with contextlib.suppress(Exception):  # Then it runs out by itself.
            if holder(self._path).startswith(self.owner):
                self._path.unlink()

    def _wait_for_end(self, before: str) -> str | None:
        """Returns the file's version once its holder has released it, or has not renewed it for long enough."""
        console.say(f"Waiting {_LEASE_SECONDS} s, to see whether {_process_of(before)} still uses the run.")
        deadline = time.monotonic() + _LEASE_SECONDS
        while True:
            time.sleep(1)
            is_over = time.monotonic() > deadline
            now, version = self._read()
            if now not in (before, ""):
                raise _refusal(self._path)
            if is_over or not now:
                return version

    def _has_stayed(self) -> bool:
        """Returns whether the lease is still this run's, just after it was written.

        Some stores that imitate S3 ignore conditions. There the later of two writes stands, so this waits for it.
        """
        try:
            self._path.write_if_version(self._text(), None, _TIMEOUT)
        except Exception:  # The file exists, so a store that keeps to conditions refuses this.
            return True
        time.sleep(2)
        return holder(self._path).startswith(self.owner)

    def _keep_renewing(self) -> None:
        pause = _RENEW_SECONDS
        while not self._released.wait(pause) and not self._loss:
            try:
                self._renew()
                pause = _RENEW_SECONDS
            except Exception:  # The network may come back.
                pause = 1

    def _renew(self) -> None:
        """Writes the lease again. A stuck request is given up early, so that another can follow in time."""
        now, version = self._read(_RENEWAL_TIMEOUT)
        if not (now.startswith(self.owner) and self._write(version, _RENEWAL_TIMEOUT)):
            with self._checking:
                self._inspect()

    def _read(self, seconds: float = _TIMEOUT) -> tuple[str, str | None]:
        data, version = self._path.read_with_version(seconds)
        return data.decode(errors="replace"), version

    def _write(self, version: str | None, seconds: float = _TIMEOUT) -> bool:
        """Returns whether the lease is now this run's. `version` is what the file must still have."""
        try:
            self._path.write_if_version(self._text(), version, seconds)
        except Exception:
            # The write may have landed although its answer was lost, so only the file can tell what happened.
            now, version_now = self._read(seconds)
            if version_now == version:
                raise
            return now.startswith(self.owner)
        return True

    def _text(self) -> bytes:
        return f"{self.owner}, {time.time()}".encode()


def _process_of(text: str) -> str:
    """Returns the words `process N on HOST` from the text of a lock's file."""
    return text.partition(",")[0]


def _refusal(file: Path) -> TakenError:
    owner = _process_of(holder(file)) or "just starting"
    return TakenError(f"another run is using {file.parent} ({owner}). Stop it, or choose another workdir.")
