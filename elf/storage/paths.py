"""Turns what a user wrote into a path. Nothing here touches the network."""

import os
import re
import unicodedata
from pathlib import Path

from elf.cache_folder import user_cache
from elf.errors import ConfigError

PathLike = str | os.PathLike[str]


def is_remote(path: PathLike) -> bool:
    """Returns whether the path is in a bucket. Only this package may ask, which the linter checks."""
    return os.fspath(path).startswith(("gs://", "s3://"))


def parse(text: PathLike) -> Path:
    """Returns an absolute local path, or a path in a bucket that has the same methods."""
    if not is_remote(text):
        return local_path(text)
    from elf.storage import buckets  # slow to import

    os.environ.setdefault("EPATH_USE_TF", "false")  # Otherwise etils imports TensorFlow wherever it is installed.
    return buckets.parse(os.fspath(text))  # type: ignore[return-value]


def local_path(text: PathLike) -> Path:
    """Returns an absolute path, from one that may be relative or start with `~`."""
    text = os.fspath(text)
    if re.match(r"\w+://", text):
        raise ConfigError(f"{text!r} is not a local path, gs:// or s3://. Copy or mount it, and give that path.")
    if not text or "\0" in text:
        raise ConfigError(f"{text!r} is not a path.")
    # macOS and Linux store an accent in different ways, and they look the same.
    spellings = [text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)]
    expanded = [os.path.expanduser(spelling) for spelling in spellings]
    return Path(next(filter(os.path.exists, expanded), expanded[0])).absolute()


def follow_links(path: Path) -> Path:
    return path if is_remote(path) else Path(os.path.realpath(path))


def is_broken_link(path: Path) -> bool:
    return os.path.islink(path) and not os.path.exists(path)


def can_append(path: Path) -> bool:
    """Returns whether files there can be appended to. An object in a bucket can only be replaced."""
    return not is_remote(path)


def has_latency(path: Path) -> bool:
    """Returns whether each read there is a request, so that many should be on their way at once."""
    return is_remote(path)


def on_this_machine(cache: Path) -> Path:
    """Returns where a cache's files lie on this machine: the cache itself, or the copies of one in a bucket."""
    return user_cache() if is_remote(cache) else cache


def nearest_existing(path: Path) -> Path | None:
    """Returns the entry in which the path would be made, or None for a bucket, where folders need no making."""
    if is_remote(path):
        return None
    return next(entry for entry in (path, *path.parents) if os.path.lexists(entry))


def neighbours(path: Path) -> list[str]:
    """Returns the names beside a path, for a hint in a message. Listing a bucket would take too long for that."""
    if is_remote(path) or not (os.access(path.parent, os.R_OK) and os.path.isdir(path.parent)):
        return []
    return os.listdir(path.parent)
