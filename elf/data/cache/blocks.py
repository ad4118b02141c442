"""Reads and writes files in parts: by byte ranges, and by blocks with checksums.

A file of an entry holds its data, and then a checksum for each block, so any part can be checked as it is read. The
checksums are mixed with a seal, which the entry's index holds. So another entry's intact file does not pass.
"""

import array
import contextlib
import functools
import math
import os
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import google_crc32c
import numpy as np

from elf.cache_folder import user_cache
from elf.data.cache import store
from elf.errors import ConfigError
from elf.storage import access
from elf.storage.datafiles import DataFile
from elf.storage.locks import exclusive

_REQUEST_BYTES = 2**18  # A request costs about as much as downloading this much.
_COPYING = threading.Lock()
_BLOCK_BYTES = 2**14
_SUM = np.dtype("<u4")
_SUMS_IN_A_PAGE = 2**12
_BUFFER_BYTES = 2**16


class RangeFile:
    """A file that is read by ranges. A remote one is copied in the background, once that becomes cheaper."""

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
        name = store.name_for(store.Identity(self.file.address, self.file.stamp))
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
        taken = store.total_bytes(folder.glob("*.copy"))
        room = (taken + shutil.disk_usage(folder).free) // 2
        return taken + self.file.size <= min(room, self._max_cache_bytes or room)


class Extent(NamedTuple):
    """What an entry's index says of a file."""

    data_bytes: int
    seal: int

    @property
    def blocks(self) -> int:
        return math.ceil(self.data_bytes / _BLOCK_BYTES)

    @property
    def file_bytes(self) -> int:
        return self.data_bytes + self.blocks * _SUM.itemsize


class Writer:
    def __init__(self, path: Path) -> None:
        self.size = 0
        self._file = path.open("wb")
        self._pending = bytearray()
        self._sums = array.array("L")

    def write(self, data: bytes) -> None:
        self._pending += data
        self.size += len(data)
        if len(self._pending) >= _BUFFER_BYTES:
            self._flush(len(self._pending) - len(self._pending) % _BLOCK_BYTES)

    def finish(self) -> Extent:
        self._flush(len(self._pending))
        sums = np.array(self._sums, _SUM)
        seal = google_crc32c.value(sums.tobytes())
        self._file.write((sums ^ _SUM.type(seal)).tobytes())
        self._file.flush()
        os.fsync(self._file.fileno())
        return Extent(self.size, seal)

    def close(self) -> None:
        self._file.close()

    def _flush(self, count: int) -> None:
        """Writes this many of the pending bytes."""
        ready = np.frombuffer(self._pending, np.uint8)[:count]
        self._sums.extend(_checksums(ready))
        self._file.write(ready.data)
        self._pending = self._pending[count:]


class LoadedFile:
    """A small file, all of which is checked at once. It raises a ValueError if it is damaged."""

    def __init__(self, file: DataFile, extent: Extent) -> None:
        self._file = file
        self._extent = extent
        if file.is_local:
            content = access.retrying(file.address, lambda: _mapped(file.address))
        else:
            content = np.frombuffer(file.read(0, extent.file_bytes), np.uint8)
        if len(content) != extent.file_bytes:
            raise ValueError(f"its file {file.name} has the wrong size")
        self._data = content[: extent.data_bytes]
        if _checksums(self._data) != _unsealed(content[extent.data_bytes :], extent.seal).tolist():
            raise ValueError(f"its file {file.name} has the wrong checksum")

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker maps a local file for itself. The file of an uncached result is gone, so its content is sent."""
        if os.path.exists(self._file.address):
            return type(self), (self._file, self._extent)
        return object.__new__, (type(self),), vars(self)

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._data[start:stop]

    def rows(self, indices: np.ndarray, row_bytes: int) -> np.ndarray:
        """Returns `[len(indices), row_bytes]`, where the file consists of rows of that size."""
        return self._data.reshape(-1, row_bytes)[indices]


class LazyFile:
    """A file of a large data set, which may be remote. Each block is checked when it is read."""

    def __init__(self, ranges: RangeFile, extent: Extent, fail: Callable[[str], NoReturn]) -> None:
        """`fail` gets what is wrong with the file."""
        self._ranges = ranges
        self._extent = extent
        self._fail = fail

    def read(self, start: int, stop: int) -> np.ndarray:
        first = start // _BLOCK_BYTES
        offset = first * _BLOCK_BYTES
        end_of_last_block = math.ceil(stop / _BLOCK_BYTES) * _BLOCK_BYTES
        data = self._fetch(offset, min(end_of_last_block, self._extent.data_bytes))
        self._verify(data, first)
        return data[start - offset : stop - offset]

    def rows(self, indices: np.ndarray, row_bytes: int) -> np.ndarray:
        starts = indices * row_bytes
        if not self._ranges.file.is_local or row_bytes > _BLOCK_BYTES:
            return np.stack([self.read(start, start + row_bytes) for start in starts.tolist()])
        # Small rows are taken from a map in one call, and each block is checked only the first time.
        data, is_checked = self._map
        touched = np.concatenate([starts, starts + row_bytes - 1]) // _BLOCK_BYTES
        for block in np.unique(touched[~is_checked[touched]]).tolist():
            self._verify(data[block * _BLOCK_BYTES : (block + 1) * _BLOCK_BYTES], block)
            is_checked[block] = True
        return data.reshape(-1, row_bytes)[indices]

    @functools.cached_property
    def _map(self) -> tuple[np.ndarray, np.ndarray]:
        """The mapped data, and whether each of its blocks has been checked."""
        self._fetch(self._extent.file_bytes - 1, self._extent.file_bytes)  # This finds a missing or short file.
        address = self._ranges.file.address
        content = access.retrying(address, lambda: _mapped(address))
        return content[: self._extent.data_bytes], np.zeros(self._extent.blocks, bool)

    def _verify(self, data: np.ndarray, first_block: int) -> None:
        for block, checksum in enumerate(_checksums(data), first_block):
            page, place = divmod(block, _SUMS_IN_A_PAGE)
            if checksum != _page_of_sums(self, page)[place]:
                self._ranges.drop_copy()
                self._fail(f"its file {self._ranges.file.name} has the wrong checksum")

    def _fetch(self, start: int, stop: int) -> np.ndarray:
        try:
            data = self._ranges.read(start, stop)
        except FileNotFoundError:
            self._fail(f"its file {self._ranges.file.name} is missing")
        if len(data) < stop - start:
            self._fail(f"its file {self._ranges.file.name} is cut short")
        return np.frombuffer(data, np.uint8)


@functools.lru_cache(maxsize=2**14)
def _page_of_sums(file: LazyFile, page: int) -> np.ndarray:
    """Returns one page of a file's checksums. The pages in memory take up to 256 MB, and cover a terabyte."""
    extent = file._extent
    start = extent.data_bytes + page * _SUMS_IN_A_PAGE * _SUM.itemsize
    stop = min(start + _SUMS_IN_A_PAGE * _SUM.itemsize, extent.file_bytes)
    return _unsealed(file._fetch(start, stop), extent.seal)


def _unsealed(stored: np.ndarray, seal: int) -> np.ndarray:
    return stored.view(_SUM) ^ _SUM.type(seal)


def _checksums(data: np.ndarray) -> list[int]:
    return [google_crc32c.value(data[start : start + _BLOCK_BYTES]) for start in range(0, len(data), _BLOCK_BYTES)]


def _mapped(path: str) -> np.ndarray:
    """Returns a file's bytes as a memory map, which stays readable after the file is deleted.

    The map is Arrow's, since Python's own would keep the file open.
    """
    import pyarrow  # It is slow to import.

    with open(path, "rb") as file, pyarrow.memory_map(f"/dev/fd/{file.fileno()}") as mapped:
        return np.frombuffer(mapped.read_buffer(), np.uint8)
