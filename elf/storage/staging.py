"""Local copies of files in a bucket. They are kept in elf's cache, and the processes of one machine share them."""

import functools
import os
import shutil
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from elf.errors import ConfigError
from elf.storage.access import accessing, in_parallel
from elf.storage.locks import exclusive
from elf.storage.paths import is_remote, user_cache

if TYPE_CHECKING:
    from elf.storage.buckets import BucketPath, Stored


class Copy:
    """The local copy of a file or folder in a bucket. Making one only lists the files, and `fetch` downloads them."""

    def __init__(self, remote: Any) -> None:
        self.path = location(remote)
        self._remote: BucketPath = remote
        with accessing(remote):
            found = self._remote.find()
        self._files: dict[Path, tuple[BucketPath, Stored]] = {
            location(file): (file, stored) for file, stored in found.items() if ".." not in file.parts
        }

    @functools.cached_property
    def files(self) -> list[Path]:
        """Where each file is kept once it has been fetched."""
        return sorted(self._files)

    def size(self, file: Path) -> int:
        return self._files[file][1].size

    def identity(self, file: Path) -> tuple[str, str]:
        """Returns a value that changes whenever the file does, and that is the same on every machine."""
        remote, stored = self._files[file]
        return os.fspath(remote), stored.version

    def fetch(self, files: Iterable[Path] | None = None) -> Path:
        """Brings these files up to date, or by default all of them, and returns the copy's path."""
        with accessing(self._remote), exclusive(self.path.with_name(f".{self.path.name}.lock")):
            for file in (self.path, *self.path.rglob("*")):
                if file.is_file() and file not in self._files:
                    file.unlink()
            stale = [file for file in (self.files if files is None else files) if not self._is_current(file)]
            size = sum(map(self.size, stale))
            if size > shutil.disk_usage(self.path.parent).free:
                raise ConfigError(
                    f"{self._remote} needs {size / 2**30:.1f} GiB in {self.path.parent}. Mount it, and give that path."
                )
            in_parallel(self._download, stale)
        return self.path

    def _is_current(self, file: Path) -> bool:
        return file.is_file() and (file.stat().st_size, file.stat().st_mtime_ns) == (self.size(file), self._time(file))

    def _download(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        self._files[file][0].download(file)
        os.utime(file, ns=(self._time(file),) * 2)  # This is last, so that half a download is never current.

    def _time(self, file: Path) -> int:
        """Returns the time that marks a current copy. S3 counts whole seconds, so the version gives the fraction."""
        stored = self._files[file][1]
        microseconds = zlib.crc32(stored.version.encode()) % 10**6
        return stored.seconds * 10**9 + microseconds * 10**3


def plan(path: Path) -> Copy | None:
    """Returns the copy that reading this path would need, or None if the path is local."""
    return Copy(path) if is_remote(path) else None


def location(remote: Any) -> Path:
    """Returns where the local copy is kept. That is always inside elf's cache, since files are deleted there."""
    return user_cache().joinpath(*remote.parts[1:])
