"""Reading a file by ranges. A remote one is copied in the background, once that is cheaper than going on like this."""

import contextlib
import os
import shutil
import threading
from pathlib import Path
from typing import Any

from elf.data.cache import names, space
from elf.errors import ConfigError
from elf.storage.datafiles import DataFile
from elf.storage.locks import exclusive
from elf.storage.paths import user_cache

_REQUEST_BYTES = 2**18  # A request costs about as much as downloading this much.
_COPYING = threading.Lock()


class Ranges:
    def __init__(self, file: DataFile, max_cache_bytes: int | None) -> None:
        self.file = file
        self._max_cache_bytes = max_cache_bytes
        self._requests = 0
        self._has_tried = False
        self._copy: DataFile | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.file, self._max_cache_bytes)

    def read(self, start: int, stop: int) -> bytes:
        if self.file.is_local:
            return self.file.read(start, stop)
        if not self._requests:
            self._adopt_copy()
        if copy := self._copy:
            with contextlib.suppress(FileNotFoundError):  # It may have been evicted.
                return copy.read(start, stop)
        self._requests += 1
        is_worth_copying = self._requests * _REQUEST_BYTES >= self.file.size and not self._has_tried
        if is_worth_copying and _COPYING.acquire(blocking=False):
            self._has_tried = True
            threading.Thread(target=self._make_copy, name="elf-copy", daemon=True).start()
        return self.file.read(start, stop)

    def drop_copy(self) -> None:
        if not self.file.is_local:
            self._copy = None
            self._copy_path.unlink(missing_ok=True)

    @property
    def _copy_path(self) -> Path:
        name = names.name_for(names.Identity(self.file.address, self.file.stamp))
        return user_cache() / f"{name}.copy"

    def _adopt_copy(self) -> None:
        with contextlib.suppress(OSError):
            if self._copy_path.stat().st_size == self.file.size:
                self._copy = DataFile(os.fspath(self._copy_path), self.file.size)
                self._copy_path.touch()  # Eviction goes by this date.

    def _make_copy(self) -> None:
        """Downloads the whole file. A failure does no harm, since the file is then still read by ranges."""
        path = self._copy_path
        unfinished = path.with_suffix(".part")
        try:
            with contextlib.suppress(OSError, ConfigError), exclusive(path.with_suffix(".lock")):
                if not path.exists() and self._has_room(path.parent):
                    self.file.download(unfinished)
                    with unfinished.open("rb") as written:
                        os.fsync(written.fileno())
                    unfinished.rename(path)
                self._adopt_copy()
        finally:
            _COPYING.release()

    def _has_room(self, folder: Path) -> bool:
        """Returns whether this file fits. The copies take at most half of the room that they could."""
        taken = space.total_bytes(folder.glob("*.copy"))
        room = (taken + shutil.disk_usage(folder).free) // 2
        return taken + self.file.size <= min(room, self._max_cache_bytes or room)
