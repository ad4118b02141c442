"""Decodes text files. This is the only place that chooses an encoding, with charset_normalizer."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import charset_normalizer

from elf.errors import ConfigError, warn

_UNICODE = ("utf_8", "utf_16", "utf_32")
_MAX_CHAOS = 0.2  # This is the library's own limit for text that still looks like text.
_BLOCK_BYTES = 256
_STRETCH_BYTES = 1024 * _BLOCK_BYTES
_SAMPLE_BYTES = 2048
_MAX_LINE_CHARACTERS = 2**16
# This matches bytes that continue a character, in UTF-8 or in UTF-16.
_REST_OF_A_CHARACTER = re.compile(rb"[\x80-\xbf]|.?[\xdc-\xdf]", re.DOTALL)


class File(Protocol):
    """A path, or anything that opens and prints like one."""

    def open(self, mode: Any = ..., *, encoding: str | None = ..., errors: str | None = ...) -> Any: ...


def encoding_of(path: File, *, lenient: bool = False) -> str:
    """Returns a text file's encoding. Unicode is accepted, Windows-1252 gets a warning, and others are a ConfigError.

    With `lenient`, other encodings are read as Windows-1252. elf 0.1 did that, and its runs must still resume.
    """
    sample = _sample(path)
    # Without a threshold, every encoding that fits is listed. The library's own `best()` would take valid UTF-8 with
    # a lone symbol, such as ™ or €, for Windows-1252.
    matches = charset_normalizer.from_bytes(
        sample, cp_isolation=[*_UNICODE, "cp1252"], threshold=math.inf, preemptive_behaviour=False
    )
    for match in matches:
        if match.encoding in _UNICODE:
            return match.encoding
    is_plausible = any(match.chaos < _MAX_CHAOS for match in matches)
    if not (is_plausible or lenient) or _would_garble_utf_8(sample):
        raise _undecodable(path, "utf_8")
    line = _first_bad_line(path, "utf_8")
    warn(f"{path}:{line} is not valid Unicode, so the file is read as Windows-1252. Save it as UTF-8.")
    return "cp1252"


@contextlib.contextmanager
def decoding(path: File, encoding: str) -> Iterator[None]:
    """Turns a decoding error inside the block into a ConfigError that names the file's first bad line."""
    try:
        yield
    except UnicodeDecodeError:
        raise _undecodable(path, encoding) from None


def read_text(path: Path) -> str:
    """Returns a whole file's text, with plain newlines and without a byte order mark."""
    encoding = encoding_of(path)
    with decoding(path, encoding):
        text = path.read_text(encoding)
    if "\0" in text:
        raise ConfigError(f"{path} holds zero bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text.lstrip("\ufeff").rstrip("\x1a")  # DOS programs end a file with Ctrl-Z.


def _sample(path: File) -> bytes:
    """Returns a file's first blocks that are not ASCII, since a corpus is too large to examine whole."""
    sample = bytearray()
    with path.open("rb") as file:
        stretch = file.read(_STRETCH_BYTES)
        while stretch and stretch.isascii():  # Long stretches skip ahead quickly, since a corpus may be all ASCII.
            stretch = file.read(_STRETCH_BYTES)
        file.seek(file.tell() - len(stretch))
        while len(sample) < _SAMPLE_BYTES and (block := file.read(_BLOCK_BYTES)):
            if not block.isascii():
                sample += block
                while _REST_OF_A_CHARACTER.match(file.peek(2)):
                    sample += file.read(4)
    return bytes(sample)


def _would_garble_utf_8(sample: bytes) -> bool:
    """Returns whether the sample has more valid non-ASCII UTF-8 characters than invalid bytes.

    The library would accept such a file as Windows-1252 if those characters are sparse, and "ü" would become "Ã¼".
    """
    decoded = sample.decode(errors="ignore")
    valid_characters = sum(not character.isascii() for character in decoded)
    invalid_bytes = len(sample) - len(decoded.encode())
    return valid_characters > invalid_bytes


def _undecodable(path: File, encoding: str) -> ConfigError:
    return ConfigError(
        f"{path}:{_first_bad_line(path, encoding)} is not valid Unicode, and the file does not read as Windows-1252 "
        "either. Correct that line, or convert the file from its own encoding to UTF-8, for example with iconv."
    )


def _first_bad_line(path: File, encoding: str) -> int:
    """Returns the number of the first line that has bytes which are invalid in this encoding.

    It compares two ways of decoding, since a valid line may itself hold the replacement character U+FFFD.
    """
    number = 1
    with (
        path.open(encoding=encoding, errors="replace") as replaced,
        path.open(encoding=encoding, errors="ignore") as ignored,
    ):
        while line := replaced.readline(_MAX_LINE_CHARACTERS):
            if line != ignored.readline(_MAX_LINE_CHARACTERS):
                break
            if line.endswith("\n"):
                number += 1
    return number
