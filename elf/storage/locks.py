"""Locks between processes: the system's own on a disk, and a lease in a bucket."""

import abc
import contextlib
import fcntl
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from elf import console
from elf.errors import ConfigError, RunError, warn
from elf.storage.paths import is_remote

_RENEW_SECONDS = 10.0


@contextlib.contextmanager
def exclusive(file: Path) -> Iterator[None]:
    """Waits until no other process on this machine is inside such a block for the same file."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with open(file, "a") as opened:
        fcntl.flock(opened, fcntl.LOCK_EX)
        yield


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
            self._loss = f"was taken over by another run ({now.partition(',')[0]})"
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


def take(file: Path, landmark: Path) -> Lock:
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


def _refusal(file: Path) -> ConfigError:
    owner = holder(file).partition(",")[0] or "just starting"
    return ConfigError(f"another run is using {file.parent} ({owner}). Stop it, or choose another workdir.")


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
    """A live run keeps changing the file, so nobody's clock has to be right.

    Two runs that start together could both get past `_take`. The later write stands, and `check` stops the other run.
    """

    def _take(self) -> None:
        if before := holder(self._path):
            other = before.partition(",")[0]
            console.say(f"Waiting {3 * _RENEW_SECONDS:g} s, to see whether {other} still uses the run.")
            for _ in range(30):
                time.sleep(_RENEW_SECONDS / 10)
                if holder(self._path) not in (before, ""):
                    raise _refusal(self._path)
        self._write()
        time.sleep(_RENEW_SECONDS / 5)
        if not holder(self._path).startswith(self.owner):
            raise _refusal(self._path)
        self._released = threading.Event()
        self._renewal = threading.Thread(target=self._renew, name="elf-lease", daemon=True)
        self._renewal.start()

    def _take_again(self) -> None:
        self._write()

    def close(self) -> None:
        self._released.set()
        self._renewal.join()
        with contextlib.suppress(Exception):  # Then it runs out by itself.
            if holder(self._path).startswith(self.owner):
                self._path.unlink()

    def _renew(self) -> None:
        while not self._released.wait(_RENEW_SECONDS):
            with self._checking, contextlib.suppress(Exception):  # The network may come back.
                self._inspect()
                if self._loss:
                    return
                self._write()

    def _write(self) -> None:
        self._path.write_text(f"{self.owner}, {time.time()}")
