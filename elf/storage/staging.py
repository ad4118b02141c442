"""Local copies of remote files. They are kept in elf's cache, and the processes of one machine share them."""

import functools
import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from elf.cache_folder import user_cache
from elf.errors import ConfigError
from elf.storage import datafiles
from elf.storage.access import accessing, in_parallel
from elf.storage.datafiles import DataFile
from elf.storage.locks import exclusive
from elf.storage.paths import is_remote

_SECOND_NS = 10**9


class Copy:
    """The local copy of a remote file or folder. Nothing is downloaded before `fetch`."""

    def __init__(self, address: str, files: Mapping[str, DataFile]) -> None:
        """`files` are those below the address, by their relative names. A lone file has the empty name."""
        self.path = _location(address)
        self._address = address
        self._files = {self.path / name: file for name, file in files.items() if ".." not in name.split("/")}

    @functools.cached_property
    def files(self) -> list[Path]:
        """Where each file is kept once it has been fetched."""
        return sorted(self._files)

    def identity(self, file: Path) -> tuple[str, str]:
        """Returns a value that changes whenever the file does, and that is the same on every machine."""
        return self._files[file].address, self._files[file].version

    def fetch(self, files: Iterable[Path] | None = None) -> Path:
        """Brings these files up to date, or by default all of them, and returns the copy's path."""
        with accessing(self._address), exclusive(self.path.with_name(f".{self.path.name}.lock")):
            for file in (self.path, *self.path.rglob("*")):
                if file.is_file() and file not in self._files:
                    file.unlink()
            stale = [file for file in (self.files if files is None else files) if not self._is_current(file)]
            size = sum(self._files[file].size for file in stale)
            if size > shutil.disk_usage(self.path.parent).free:
                raise ConfigError(
                    f"{self._address} needs {size / 2**30:.1f} GiB in {self.path.parent}. Mount it, and give that path."
                )
            in_parallel(self._download, stale)
        return self.path

    def _is_current(self, file: Path) -> bool:
        expected = self._files[file].size, self._time(file)
        return file.is_file() and (file.stat().st_size, file.stat().st_mtime_ns) == expected

    def _download(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        self._files[file].download(file)
        date = self._time(file)
        os.utime(file, ns=(date, date))  # This is last, so that half a download is never current.

    def _time(self, file: Path) -> int:
        """Returns the date that marks a current copy. It stands for the version, in whole seconds of any disk."""
        digest = hashlib.sha256(self._files[file].version.encode()).digest()
        return int.from_bytes(digest[:4]) % 2**30 * _SECOND_NS


def plan(path: Any) -> Copy | None:
    """Returns the copy that reading this path would need, or None if the path is local."""
    if not is_remote(path):
        return None
    with accessing(path):
        found = path.find()
    files = {
        "/".join(file.parts[len(path.parts) :]): datafiles.at(file, stored.size, stored.version)
        for file, stored in found.items()
    }
    return Copy(os.fspath(path), files)


def _location(address: str) -> Path:
    """Returns where the local copy is kept. That is always inside elf's cache, since files are deleted there."""
    if is_remote(address):
        return user_cache().joinpath(*re.split(":?/+", address, maxsplit=1))
    return user_cache() / "fsspec" / hashlib.sha256(os.fsencode(address)).hexdigest()[:16] / "copy"
