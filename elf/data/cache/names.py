"""The names of things in the cache. A name alone shows whether it was made from an older version of some file."""

import hashlib
from typing import NamedTuple

LENGTH = 32
PATTERN = "[0-9a-f]{32}"
"""A regular expression that matches any name."""
INDEX_FILE = "index.json"
"""An entry's folder counts only once it has this file."""

_VERSION = 8
_ADDRESS = slice(0, 12)
_STAMP = slice(12, 20)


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
