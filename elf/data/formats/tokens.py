"""`.bin` and `.npy` files that hold one sequence of token ids. They are read in place."""

import functools
import io
import math
import tokenize
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from elf.data.cache.blocks import RangeFile
from elf.data.source import Content, DamagedShardError, FlatArray, Source
from elf.errors import ConfigError
from elf.storage import npz
from elf.storage.datafiles import DataFile, crc32c
from elf.task import Batch

_ROW_TOKENS = 2**16
_HEADER_BYTES = 1024
_SMALL_BYTES = 2**28
# llm.c's header is 256 int32 values: one of these, a version, and the number of tokens.
_LLM_C_TYPES = {20240520: "<u2", 20240801: "<u4"}


class _Layout(NamedTuple):
    start: int
    """The byte at which the first token lies."""
    dtype: np.dtype
    tokens: int


class TokenFile(Source):
    """Its rows are consecutive pieces of the sequence, as `input_ids`."""

    is_one_text = True
    is_tokens = True

    def __init__(
        self, ranges: RangeFile, choose: Callable[[int], range] | None = None, tokens: int | None = None
    ) -> None:
        """`choose` takes the number of tokens and returns the range to keep. `tokens` spares reading the header."""
        self._ranges = ranges
        self.is_in_memory = ranges.file.is_local and ranges.file.size <= _SMALL_BYTES
        self._choose = choose
        self._tokens = tokens

    @functools.cached_property
    def _span(self) -> range:
        tokens = self._layout.tokens if self._tokens is None else self._tokens
        return self._choose(tokens) if self._choose else range(tokens)

    @property
    def units(self) -> int:
        return len(self._span)

    def __len__(self) -> int:
        return math.ceil(self.units / _ROW_TOKENS)

    def example(self, index: int) -> Batch:
        return {"input_ids": self._read(index * _ROW_TOKENS, min((index + 1) * _ROW_TOKENS, self.units))}

    def contents(self, rows: range) -> list[Content] | None:
        def of_ids() -> dict[str, int]:
            return {"input_ids": crc32c(self._read, range(self.units))}

        return [Content("tokens", self.units, Content.of_file(self._ranges.file).cost, of_ids)]

    def where(self, index: int) -> str:
        return self._where_token(index * _ROW_TOKENS)

    def streams(self, field: str) -> list[FlatArray]:
        if field != "input_ids":
            raise ConfigError(f"{self._ranges.file} has no {field!r}, only 'input_ids'.")
        return [FlatArray(self.units, self._read, self._ends, self._where_token)]

    def _ends(self) -> np.ndarray:
        return np.minimum(np.arange(1, len(self) + 1) * _ROW_TOKENS, self.units)

    def _where_token(self, position: int) -> str:
        return f"token {self._span.start + position} of {self._ranges.file}"

    def _read(self, start: int, stop: int) -> np.ndarray:
        first_byte, dtype, _ = self._layout
        offset = first_byte + (self._span.start + start) * dtype.itemsize
        size = (stop - start) * dtype.itemsize
        return np.frombuffer(self._ranges.read(offset, offset + size), dtype)

    @functools.cached_property
    def _layout(self) -> _Layout:
        file = self._ranges.file
        header = self._ranges.read(0, _HEADER_BYTES)
        layout = _npy_layout(file, header) if file.name.lower().endswith(".npy") else _bin_layout(file, header)
        expected = layout.start + layout.tokens * layout.dtype.itemsize
        if file.size != expected:
            raise DamagedShardError(
                f"{file} is cut short or damaged: it has {file.size:,} bytes, and {layout.tokens:,} tokens of "
                f"{layout.dtype.name} would make {expected:,}. Copy it again, or remove it."
            )
        return layout


def _bin_layout(file: DataFile, header: bytes) -> _Layout:
    magic, _, tokens = np.frombuffer(header[:12].ljust(12, b"\0"), "<u4").tolist()
    if magic in _LLM_C_TYPES:
        return _Layout(_HEADER_BYTES, np.dtype(_LLM_C_TYPES[magic]), tokens)
    pairs = np.frombuffer(header[: len(header) // 4 * 4], "<u2").reshape(-1, 2)
    # Read as uint16, small 32-bit ids alternate with 0 or 1. That would train, and on nonsense.
    if len(header) == _HEADER_BYTES and pairs[:, 1].max() <= 3 and len(np.unique(pairs[:, 0])) > 16:
        raise ConfigError(f"{file} seems to hold 32-bit ids, and a .bin file is read as uint16. Save it as .npy.")
    return _Layout(0, np.dtype("<u2"), math.ceil(file.size / 2))


def _npy_layout(file: DataFile, header: bytes) -> _Layout:
    reader = io.BytesIO(header)
    try:
        is_first_version = np.lib.format.read_magic(reader) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        with npz.PARSING:
            shape, _, dtype = read_header(reader)
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError) as error:
        raise DamagedShardError(f"{file} is not a whole .npy file ({error}). Save it again with numpy.save.") from None
    if len(shape) != 1 or dtype.kind not in "iu":
        raise ConfigError(
            f"{file} holds {dtype} {shape}, and an .npy file must be token ids along one axis. "
            "Save other arrays in an .npz file, under the names of their fields."
        )
    return _Layout(reader.tell(), dtype, shape[0])
