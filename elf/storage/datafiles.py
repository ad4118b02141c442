"""Files of data, on a disk or at any fsspec address: finding them, and reading parts of them."""

import contextlib
import dataclasses
import datetime
import functools
import io
import os
import re
import secrets
import stat
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
from fsspec.archive import AbstractArchiveFileSystem

from elf.errors import ConfigError
from elf.redaction import redacted
from elf.storage import access, paths
from elf.storage.access import accessing

_URL = re.compile(r"[\w+-]+(://|::[\w+-]+://)")
_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}
# Each kind of store has its own word for what changes with a file's content. The surest come first.
_VERSION_KEYS = (
    *("generation", "ETag", "etag", "blob_id", "md5", "Content-MD5", "CRC"),
    *("mtime", "LastModified", "last_modified", "Last-Modified", "created"),
)
_NO_VERSION = "unknown "
_ARCHIVE_LOCK = threading.Lock()
# A checksum tells a `touch` from an edit, but it takes reading the whole file. So only a few small files get one.
_MOST_SUMMED_BYTES = 2**26
_MOST_SUMMED_FILES = 256
_BLOCK_BYTES = 2**18
_SUMMED: "weakref.WeakValueDictionary[int, DataFile]" = weakref.WeakValueDictionary()
_SUMMED_LOCK = threading.Lock()


class ChangedError(ConfigError):
    """A file of the data is no longer the one that the run began with."""


@dataclasses.dataclass(frozen=True)
class DataFile:
    address: str
    """An absolute path, or a URL."""
    size: int
    version: str = ""
    """It changes when the file does."""
    client: Any = None
    """The fsspec file system that holds it, or None for a local file."""
    key: str = ""
    """The file's name as the client spells it."""
    is_watched: bool = False
    """Whether each read makes sure that the file still has this version. The cache's files have checksums instead."""

    def __str__(self) -> str:
        return redacted(self.address)

    @property
    def name(self) -> str:
        path = self.key or self.address
        if path.startswith(("http://", "https://")) and "." in (bare := path.partition("?")[0]).rpartition("/")[2]:
            path = bare  # A signature follows the name.
        return path.rpartition("/")[2]

    @property
    def is_local(self) -> bool:
        return self.client is None

    @property
    def stamp(self) -> tuple[int, str]:
        return self.size, self.version

    def read(self, start: int, stop: int) -> bytes:
        """Returns these bytes, or fewer where the file ends. Unless it is watched, it may raise a FileNotFoundError."""
        # Cloud Storage can be asked for the very version, which saves a second request.
        is_pinned = self.is_watched and self.address.startswith("gs://")
        try:
            data = self._read(start, stop, **({"generation": self.version} if is_pinned else {}))
        except FileNotFoundError:
            if self.is_watched:
                raise self._changed("replaced or removed" if is_pinned else "removed") from None
            raise
        except ConfigError:
            self.check_unchanged()  # A server refuses a range beyond the end of a file that has become shorter.
            raise
        if not is_pinned:
            self.check_unchanged()  # This comes last, so that it vouches for the bytes that were read.
        return data

    def check_unchanged(self) -> None:
        """Raises a ChangedError if the file is watched, and is no longer as it was found."""
        if not self.is_watched:
            return
        size, is_same_version = self._look_locally() if self.is_local else self._look_remotely()
        if size != self.size or not is_same_version:
            raise self._changed("cut short" if size < self.size else "changed")

    def _look_locally(self) -> tuple[int, bool]:
        try:
            content = self._content
            status = access.retrying(self.address, lambda: os.stat(self.address))
            if not content or status.st_size != self.size:
                return status.st_size, str(status.st_mtime_ns) == self.version
            if _dates(status) != content.dates and self._checksum() == content.checksum:
                content.dates = _dates(status)
            return status.st_size, _dates(status) == content.dates
        except FileNotFoundError:
            raise self._changed("removed") from None

    @functools.cached_property
    def _content(self) -> "_Content | None":
        """What a local file held when it was first read. It is None if that would take too long, or comes too late."""
        with _SUMMED_LOCK:
            if len(_SUMMED) >= _MOST_SUMMED_FILES:
                return None
            if self.size + sum(file.size for file in _SUMMED.values()) > _MOST_SUMMED_BYTES:
                return None
            _SUMMED[id(self)] = self
        checksum = self._checksum()
        status = access.retrying(self.address, lambda: os.stat(self.address))
        return _Content(checksum, _dates(status)) if str(status.st_mtime_ns) == self.version else None

    def _checksum(self) -> int:
        return crc32c(self._read, range(self.size))

    def _look_remotely(self) -> tuple[int, bool]:
        try:
            with accessing(self.address, passing=FileNotFoundError):
                info = self.client.info(self.key)
        except FileNotFoundError:  # For HTTP, fsspec reports any failure like this. The next read will tell.
            return self.size, True
        version = _version_in(info)
        is_comparable = version and not self.version.startswith(_NO_VERSION)
        return self.size if info.get("size") is None else info["size"], not is_comparable or version == self.version

    def _changed(self, how: str) -> ChangedError:
        return ChangedError(
            f"{self} was {how} while the run was reading it. Put it back as it was, and run the same command again."
        )

    def _read(self, start: int, stop: int, **options: str) -> bytes:
        if self.is_local:
            return access.retrying(self.address, lambda: _read_locally(self.address, start, stop))
        stop = min(stop, self.size)
        if start >= stop:
            return b""
        with accessing(self.address, passing=FileNotFoundError), self._turn():
            data: bytes = self.client.cat_file(self.key, start=start, end=stop, **options)
        if len(data) > stop - start:
            raise ConfigError(f"the server of {self} cannot send a part of a file. Download it, and give that path.")
        return data

    def reader(self) -> io.RawIOBase:
        return RangeReader(self.read, self.size)

    def download(self, file: Path) -> None:
        with accessing(self.address), self._turn():
            self.client.get_file(self.key, os.fspath(file))
        self.check_unchanged()

    def _turn(self) -> contextlib.AbstractContextManager[object]:
        """The members of an archive share one open file and its position, so only one thread may read at a time."""
        return _ARCHIVE_LOCK if isinstance(self.client, AbstractArchiveFileSystem) else contextlib.nullcontext()


@dataclasses.dataclass
class _Content:
    checksum: int
    dates: tuple[int, ...]
    """The file's dates and its inode, when it last had that checksum."""


class RangeReader(io.RawIOBase):
    """A file object on top of a function that gives the bytes from a start to a stop."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read = read
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        stop = self._size if size < 0 else min(self._position + size, self._size)
        data = self._read(self._position, stop)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def crc32c(read: Callable[[int, int], Any], span: range) -> int:
    """Returns the CRC32C of what `read` gives from the start of the span to its stop."""
    checksum = 0
    for start in span[::_BLOCK_BYTES]:
        block = np.frombuffer(read(start, min(start + _BLOCK_BYTES, span.stop)), np.uint8)
        checksum = google_crc32c.extend(checksum, block)
    return checksum


def at(path: Any, size: int, version: str = "") -> DataFile:
    """Returns the file at a path from `paths.parse`, without looking at it."""
    if not paths.is_remote(path):
        return DataFile(os.fspath(path), size, version)
    return DataFile(os.fspath(path), size, version, path.client, f"{path.bucket}/{path.key}")


class Place:
    """An address that a user wrote. It is never read as a pattern, and there need not be anything there."""

    def __init__(self, text: str) -> None:
        text = text.removeprefix("file://")
        self.path: Path | None = None
        """The place as a path, if it is local."""
        self._client: Any = None
        if paths.is_remote(text):
            folder = at(paths.parse(text), 0)
            self.address = folder.address
            self._client = folder.client
            self._key = folder.key.rstrip("/")
        elif _URL.match(text):
            self.address = text.rstrip("/")
            self._client, self._key = _client_of(self.address)
        else:
            self.path = paths.local_path(text)
            self.address = os.fspath(self.path)

    def __str__(self) -> str:
        return redacted(self.address)

    def exists(self) -> bool:
        return access.exists(self.path) if self.path else self._info() is not None

    def as_file(self) -> DataFile | None:
        """Returns the file that is here, or None for a folder."""
        if self.path:
            status = access.retrying(self.path, self.path.stat)
            return None if stat.S_ISDIR(status.st_mode) else _local_file(self.address, status)
        info = self._info()
        return self._remote_file(self.address, self._key, info) if info and info["type"] != "directory" else None

    def files_below(self, depth: int | None = None) -> dict[str, DataFile]:
        """Returns the files down to `depth` folders deep, by their relative names. Hidden ones and clutter stay out."""
        if self.path:
            return dict(_walk(self.address, "", depth, ()))
        with accessing(self.address):
            found = self._client.find(self._key, maxdepth=depth, detail=True)
        files = {}
        for key, info in found.items():
            name = key.removeprefix(self._key).lstrip("/")
            is_file = info["type"] != "directory" and not key.endswith("/")
            if is_file and not any(map(_is_hidden, name.split("/"))):
                files[name] = self._remote_file(self._address_below(name), key, info)
        return files

    def _address_below(self, name: str) -> str:
        """In an address such as zip://folder::archive.zip, the first part is the one that names the file."""
        first, separator, rest = self.address.partition("::")
        return f"{first}/{name}{separator}{rest}"

    def _info(self) -> dict[str, Any] | None:
        try:
            with accessing(self.address, passing=FileNotFoundError):
                return self._client.info(self._key)
        except FileNotFoundError:
            return None

    def _remote_file(self, address: str, key: str, info: dict[str, Any]) -> DataFile:
        if info.get("size") is None:  # A web server's listing has only the names.
            with accessing(address):
                info = self._client.info(key)
        size = info.get("size")
        if size is None:
            raise ConfigError(f"the server of {address} does not tell its size. Download it, and give that path.")
        version = _version_in(info) or _NO_VERSION + secrets.token_hex(8)  # So nothing that was made from it is reused.
        return DataFile(address, size, version, self._client, key, is_watched=True)


def _version_in(info: dict[str, Any]) -> str:
    version = next((info[name] for name in _VERSION_KEYS if info.get(name)), "")
    # A store may give a date as a number in a listing, and as an object for one file.
    return str(version.timestamp() if isinstance(version, datetime.datetime) else version)


def _client_of(address: str) -> tuple[Any, str]:
    import fsspec  # It is slow to import.

    try:
        with accessing(address, passing=(ImportError, ValueError)):
            return fsspec.url_to_fs(address)
    except (ImportError, ValueError) as error:
        raise ConfigError(f"fsspec cannot open {address!r}: {error}") from None


def _read_locally(path: str, start: int, stop: int) -> bytes:
    """Returns these bytes of a file. It closes the file, since a process cannot keep a whole corpus open."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        data = os.pread(descriptor, max(stop - start, 0), start)
        while len(data) < stop - start and (more := os.pread(descriptor, stop - start - len(data), start + len(data))):
            data += more
        return data
    finally:
        os.close(descriptor)


def _local_file(path: str, status: os.stat_result) -> DataFile:
    return DataFile(path, status.st_size, str(status.st_mtime_ns), is_watched=True)


def _dates(status: os.stat_result) -> tuple[int, ...]:
    return status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def _walk(folder: str, prefix: str, depth: int | None, ancestors: tuple[str, ...]) -> Iterator[tuple[str, DataFile]]:
    """Yields the relative name of each file below a local folder, with the file. It follows links."""
    real_path = os.path.realpath(folder)
    if depth == 0 or real_path in ancestors:  # A link to a folder above would loop forever.
        return
    try:
        entries = access.retrying(folder, lambda: list(os.scandir(folder)))
    except OSError as error:
        raise ConfigError(f"cannot list {folder}: {error.strerror}.") from None
    for entry in entries:
        if _is_hidden(entry.name):
            continue
        try:
            status = access.retrying(entry.path, entry.stat)
        except OSError:
            if not entry.is_symlink():  # It was removed just now.
                continue
            raise ConfigError(f"{entry.path} is a broken link. Fix or remove it.") from None
        if stat.S_ISDIR(status.st_mode):
            deeper = None if depth is None else depth - 1
            yield from _walk(entry.path, f"{prefix}{entry.name}/", deeper, (*ancestors, real_path))
        else:
            yield prefix + entry.name, _local_file(entry.path, status)
