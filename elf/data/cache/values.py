"""JSON values in the cache, each in a file with a checksum."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

import google_crc32c

from elf.errors import ConfigError
from elf.storage import files, retries

_START = b'{"checksum": '
_WRAPPED = re.compile(rb'\{"checksum": (\d+), "value": (.*)\}', re.DOTALL)


def recall(file: Path) -> Any:
    """Returns the value that `remember` put in the file, or None if it is missing, damaged or unreadable."""
    with contextlib.suppress(OSError, ValueError):
        return read(file)
    return None


def remember(file: Path, value: Any) -> None:
    """Stores a JSON value if it can. A failure is silent, since an entry that cannot be written gets a message."""
    with contextlib.suppress(OSError, ConfigError), files.accessing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(to_text(value))


def forget(file: Path) -> None:
    with contextlib.suppress(OSError, ConfigError), files.accessing(file):
        file.unlink()


def read(file: Path) -> Any:
    """Like `recall`, but it raises: a ConfigError if the machine keeps failing, and otherwise as `from_bytes` does."""
    with files.accessing(file, passing=FileNotFoundError):
        content = retries.retrying(file, file.read_bytes)
    return from_bytes(content)


def is_own(file: Path) -> bool:
    with file.open("rb") as opened:
        return opened.read(len(_START)) == _START


def to_text(value: Any) -> str:
    text = json.dumps(value)
    return f'{{"checksum": {google_crc32c.value(text.encode())}, "value": {text}}}'


def from_bytes(content: bytes) -> Any:
    """Returns the value that `to_text` was given. It raises a ValueError for any other bytes."""
    match = _WRAPPED.fullmatch(content)
    if not match or int(match[1]) != google_crc32c.value(match[2]):
        raise ValueError("its index has the wrong checksum")
    return json.loads(match[2])
