"""The names of things in the cache, and the small JSON values that it holds.

A name alone shows whether it was made from an older version of some file. Each JSON value has a file with a checksum.
Warnings about the data are stored with a result and repeated when it is reused, since their cause is still there.
"""

import contextlib
import hashlib
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c

from elf.errors import ConfigError, ElfWarning, warn
from elf.storage import access

NAME_LENGTH = 32
NAME_PATTERN = "[0-9a-f]{32}"
"""A regular expression that matches any name."""
INDEX_FILE = "index.json"
"""An entry's folder counts only once it has this file."""

_VERSION = 8
_ADDRESS = slice(0, 12)
_STAMP = slice(12, 20)
_START = b'{"checksum": '
_WRAPPED = re.compile(rb'\{"checksum": (\d+), "value": (.*)\}', re.DOTALL)
_MOST_WARNINGS = 20


class Identity(NamedTuple):
    """Which data something was made from."""

    address: str
    stamp: object
    """It changes whenever the data at that address does."""
    reading: object = None
    """Any choice that gives other rows from the same data."""


def name_for(identity: Identity, *more: object) -> str:
    """Returns 32 hexadecimal digits: 12 for the address, 8 for the stamp, and 12 for everything together."""
    stamp = digest(identity.stamp)
    return digest(identity.address)[:12] + stamp[:8] + digest((stamp, identity.reading, more))[:12]


def digest(value: object) -> str:
    return hashlib.sha256(repr((_VERSION, value)).encode(errors="backslashreplace")).hexdigest()


def address_of(name: str) -> str:
    return name[_ADDRESS]


def stamp_of(name: str) -> str:
    return name[_STAMP]


def recall(file: Path) -> Any:
    """Returns the value that `remember` put in the file, or None if it is missing, damaged or unreadable."""
    with contextlib.suppress(OSError, ValueError):
        return read(file)
    return None


def remember(file: Path, value: Any) -> None:
    """Stores a JSON value if it can. A failure is silent, since an entry that cannot be written gets a message."""
    with contextlib.suppress(OSError, ConfigError), access.accessing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(to_text(value))


def forget(file: Path) -> None:
    with contextlib.suppress(OSError, ConfigError), access.accessing(file):
        file.unlink()


def read(file: Path) -> Any:
    """Like `recall`, but it raises: a ConfigError if the machine keeps failing, and otherwise as `from_bytes` does."""
    with access.accessing(file, passing=FileNotFoundError):
        content = access.retrying(file, file.read_bytes)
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


@contextlib.contextmanager
def recording_warnings() -> Iterator[list[str]]:
    """Yields a list that collects the text of each ElfWarning inside the block. They are not shown."""
    messages: list[str] = []
    show = warnings.showwarning

    def record(message: Warning | str, category: type[Warning], *location: Any) -> None:
        if not issubclass(category, ElfWarning):
            show(message, category, *location)
        elif str(message) not in messages:
            messages.append(str(message))

    with warnings.catch_warnings(action="always", category=ElfWarning):
        warnings.showwarning = record  # type: ignore[assignment]
        yield messages


def repeat_warnings(messages: Iterable[str]) -> None:
    """Shows recorded warnings. Each shard may have its own, so only the first few are shown."""
    distinct = list(dict.fromkeys(messages))
    for message in distinct[:_MOST_WARNINGS]:
        warn(message)
    if len(distinct) > _MOST_WARNINGS:
        warn(f"there are {len(distinct) - _MOST_WARNINGS} more warnings about this data.")
