"""Random access to TFRecord files, without TensorFlow.

A record is its length (8 bytes), that length's checksum (4), the data, and the data's checksum (4).
"""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import google_crc32c
import numpy as np

from elf.errors import ConfigError


class Records(Sequence[bytes]):
    """The records that TFDS's file instructions (`filename`, `skip`, `take`) select."""

    def __init__(self, instructions: Iterable[Any]) -> None:
        parts = list(instructions)
        self._files = [os.fspath(part.filename) for part in parts]
        self._offsets = [_offsets(file, part.skip, part.take) for file, part in zip(self._files, parts, strict=True)]
        self._ends = np.cumsum([len(offsets) for offsets in self._offsets])

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, index: Any) -> Any:
        shard = int(np.searchsorted(self._ends, index, side="right"))
        offset = int(self._offsets[shard][index - self._ends[shard]])
        with open(self._files[shard], "rb") as file:
            file.seek(offset)
            return _checked(file, int.from_bytes(_checked(file, 8), "little"))


def _offsets(path: str, skip: int, take: int) -> np.ndarray:
    offsets: list[int] = []
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        while len(offsets) < skip + take if take >= 0 else file.tell() < size:
            offsets.append(file.tell())
            file.seek(int.from_bytes(_checked(file, 8), "little") + 4, os.SEEK_CUR)
    return np.array(offsets[skip:], np.int64)


def _checked(file: Any, size: int) -> bytes:
    offset, data, stored = file.tell(), file.read(size), file.read(4)
    crc = google_crc32c.value(data)
    if stored != ((((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32).to_bytes(4, "little"):
        raise ConfigError(f"{file.name} is damaged or cut short at byte {offset}. Copy or prepare it again.")
    return data
