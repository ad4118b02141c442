"""A file of an entry: its data, and then a checksum for each block, so that any part can be checked as it is read.

The checksums are mixed with a seal, which the entry's index holds. So another entry's intact file does not pass.
"""

import array
import functools
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Protocol

import google_crc32c
import numpy as np

from elf.data.cache.copies import Ranges
from elf.storage import retries
from elf.storage.datafiles import DataFile

_BLOCK_BYTES = 2**14
_SUM = np.dtype("<u4")
_SUMS_IN_A_PAGE = 2**12
_BUFFER_BYTES = 2**16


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


class Bytes(Protocol):
    """A file's data. Nothing that it gives is damaged."""

    def read(self, start: int, stop: int) -> np.ndarray: ...

    def rows(self, indices: np.ndarray, row_bytes: int) -> np.ndarray:
        """Returns `[len(indices), row_bytes]`, where the file consists of rows of that size."""


class Loaded:
    """A small file, all of which is checked at once. It raises a ValueError if it is damaged."""

    def __init__(self, file: DataFile, extent: Extent) -> None:
        self._file = file
        self._extent = extent
        if file.is_local:
            content = retries.retrying(file.address, lambda: _mapped(file.address))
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
        return self._data.reshape(-1, row_bytes)[indices]


class Lazy:
    """A file of a large data set, which may be remote. Each block is checked when it is read."""

    def __init__(self, ranges: Ranges, extent: Extent, fail: Callable[[str], NoReturn]) -> None:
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
        content = retries.retrying(address, lambda: _mapped(address))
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
def _page_of_sums(file: Lazy, page: int) -> np.ndarray:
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
