"""Decodes text files. This is the only place that chooses an encoding."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from elf.errors import ConfigError

_MAX_LINE_CHARACTERS = 2**16


class File(Protocol):
    """A path, or anything that opens and prints like one."""

    def open(self, mode: Any = ..., *, encoding: str | None = ..., errors: str | None = ...) -> Any: ...


def encoding_of(path: File) -> str:
    """Returns UTF-8, UTF-16 or UTF-32, as the file's first bytes say. Any other encoding could only be guessed."""
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))


@contextlib.contextmanager
def decoding(path: File, encoding: str) -> Iterator[None]:
    """Turns a decoding error inside the block into a ConfigError that names the file's first bad line."""
    try:
        yield
    except UnicodeDecodeError:
        raise ConfigError(
            f"{path}:{_first_bad_line(path, encoding)} is not valid Unicode. Correct that line, or convert the file to "
            "UTF-8. For a file that Windows saved in Western Europe or America, use `iconv -f windows-1252 -t utf-8`."
        ) from None


def read_text(path: Path) -> str:
    """Returns a whole file's text, with plain newlines and without a byte order mark."""
    encoding = encoding_of(path)
    with decoding(path, encoding):
        text = path.read_text(encoding)
    if "\0" in text:
        raise ConfigError(f"{path} holds zero bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text.lstrip("\ufeff").rstrip("\x1a")  # DOS programs end a file with Ctrl-Z.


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
