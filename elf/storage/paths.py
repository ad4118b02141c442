"""Paths on a local disk, in Google Cloud Storage and in S3. Only this file knows how the two stores differ.

Their clients, gcsfs and s3fs, retry a request that fails. Only their calls for one name at a time are used, since the
others would read `[`, `*` and `?` in a name as a pattern.
"""

import contextlib
import dataclasses
import fnmatch
import glob
import importlib.util
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Self

import fsspec
from etils.epath import gpath

from elf.cache_folder import user_cache
from elf.errors import ConfigError
from elf.storage.access import in_parallel

PathLike = str | os.PathLike[str]
_S3_ATTEMPTS = 8  # As with gcsfs, a request is then tried for about half a minute.
_S3_CONNECTIONS = 128  # The loader has many ranges on their way at once, and the client's own limit is 10.


def parse(text: PathLike) -> Path:
    """Returns an absolute local path, or a path in a bucket that has the same methods. It makes no request."""
    if not is_remote(text):
        return local_path(text)
    scheme, _, name = os.fspath(text).partition("://")
    if name.partition("/")[0] in ("", ".") or ".." in name.split("/"):
        raise ConfigError(f"{text} is not a path in a bucket. Write it as {scheme}://bucket/folder, without '..'.")
    if scheme == "s3" and not importlib.util.find_spec("s3fs"):
        raise ConfigError(f"{text} needs s3fs. In elf's checkout, run: pip install '.[s3]'")
    os.environ.setdefault("EPATH_USE_TF", "false")  # Otherwise etils imports TensorFlow wherever it is installed.
    return BucketPath(os.fspath(text))  # type: ignore[return-value]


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


def is_remote(path: PathLike) -> bool:
    """Returns whether the path is in a bucket. Only this package may ask, which the linter checks."""
    return os.fspath(path).startswith(("gs://", "s3://"))


def can_append(path: Path) -> bool:
    """Returns whether files there can be appended to. An object in a bucket can only be replaced."""
    return not is_remote(path)


def can_rename(path: Path) -> bool:
    """Returns whether a folder there can be renamed atomically."""
    return not is_remote(path)


def has_latency(path: Path) -> bool:
    """Returns whether each read there is a request, so that many should be on their way at once."""
    return is_remote(path)


def follow_links(path: Path) -> Path:
    return path if is_remote(path) else Path(os.path.realpath(path))


def is_broken_link(path: Path) -> bool:
    return os.path.islink(path) and not os.path.exists(path)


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


@dataclasses.dataclass(frozen=True)
class Stored:
    """What a bucket says of one of its files."""

    size: int
    version: str
    """It changes with the content. It is the generation in Google Cloud Storage, and the ETag in S3."""


class LiteralPath(gpath.PosixGPath):
    """A path whose names are never read as patterns.

    etils and fsspec expand `[`, `*` and `?` anywhere in a path. A workdir such as `widths=[256,256]` would then match
    nothing, or another run.
    """

    def glob(self, pattern: str) -> Iterator[Self]:
        """Yields the paths below this one that match. Only `pattern` is a pattern."""
        first, _, rest = pattern.partition("/")
        try:
            children = [child for child in self.iterdir() if child != self and fnmatch.fnmatchcase(child.name, first)]
        except (FileNotFoundError, NotADirectoryError):
            return
        for child in children:
            if not rest:
                yield child
            elif glob.has_magic(rest):
                yield from child.glob(rest)
            elif (child / rest).exists():
                yield child / rest


class BucketPath(LiteralPath):
    """A path with the methods of a local one. A folder exists for as long as there is a file below it."""

    @property
    def scheme(self) -> str:
        return self.parts[1]

    @property
    def bucket(self) -> str:
        return self.parts[2]

    @property
    def key(self) -> str:
        return "/".join(self.parts[3:])

    @property
    def client(self) -> Any:
        return _s3_client() if self.scheme == "s3" else _gcs_client()

    @property
    def _name(self) -> str:
        """The path as the clients spell it."""
        return "/".join(self.parts[2:])

    def exists(self) -> bool:
        return self._info() is not None

    def is_dir(self) -> bool:
        info = self._info()
        return info is not None and info["type"] == "directory"

    def iterdir(self) -> Iterator[Self]:
        for name in self.client.ls(self._name, detail=False):
            if name.rstrip("/") != self._name:
                yield self._named(name)

    def mkdir(self, mode: int | None = None, parents: bool = False, exist_ok: bool = False) -> None:
        """Does nothing. s3fs would create the bucket if its name was mistyped."""

    def open(self, mode: str = "r", *, encoding: str | None = "utf-8", **options: Any) -> IO[Any]:  # type: ignore[override]
        if "b" in mode:
            return self.client.open(self._name, mode)
        return self.client.open(self._name, mode, encoding=encoding)

    def read_bytes(self) -> bytes:
        return self.client.cat_file(self._name)

    def read_text(self, encoding: str | None = None) -> str:
        return self.read_bytes().decode(encoding or "utf-8")

    def write_bytes(self, data: bytes) -> int:
        self.client.pipe_file(self._name, data)
        return len(data)

    def write_text(self, data: str, encoding: str | None = None, errors: str | None = None) -> int:
        return self.write_bytes(data.encode(encoding or "utf-8"))

    def unlink(self, missing_ok: bool = True) -> None:
        """A missing file is never an error. If the answer to a deletion is lost, the retry finds nothing."""
        self._delete(self._name)

    def rmtree(self, missing_ok: bool = True) -> None:
        in_parallel(self._delete, self.client.find(self._name))
        if self.exists():
            self._remove_empty_folders()

    def rename(self, target: Any) -> Self:
        """Copies the files and then deletes them, so it is not atomic."""
        target = type(self)(target)
        in_parallel(lambda file: file._copy(target / file.relative_to(self)), self.find())
        self.rmtree()
        return target

    def find(self) -> dict[Self, Stored]:
        """Returns this file, or all the files below this folder."""
        found = self.client.find(self._name, detail=True)
        return {
            self._named(name): self._describe(info)
            for name, info in found.items()
            if info["type"] != "directory" and not name.endswith("/")
        }

    def upload(self, file: Path) -> None:
        self.client.put_file(os.fspath(file), self._name)

    def read_with_version(self, seconds: float) -> tuple[bytes, str | None]:
        """Returns the content and the version, which is None if there is no file. A request may take `seconds`.

        The version is read first, so that a write which depends on it fails if the file changes in between.
        """
        try:
            version = self._describe(self.client.info(self._name, timeout=seconds)).version
            return self.client.cat_file(self._name, timeout=seconds), version
        except FileNotFoundError:
            return b"", None

    def write_if_version(self, data: bytes, version: str | None, seconds: float) -> None:
        """Writes the file only if it still has this version, or with None only if there is no file. Else it raises."""
        condition: dict[str, Any]
        if version is None:
            condition = {"mode": "create"}
        elif self.scheme == "s3":
            condition = {"IfMatch": version}
        else:
            condition = {"if_generation_match": int(version)}
        self.client.pipe_file(self._name, data, timeout=seconds, **condition)

    def _info(self) -> dict[str, Any] | None:
        """Returns what the store says of this path, or None. The clients' own `isdir` takes a failure for a no."""
        try:
            return self.client.info(self._name)
        except FileNotFoundError:
            return None

    def _describe(self, info: dict[str, Any]) -> Stored:
        if info["type"] == "directory":
            raise IsADirectoryError(f"{self} is a folder")
        if self.scheme == "s3":
            return Stored(info["size"], info["ETag"])
        return Stored(info["size"], info["generation"])

    def _named(self, name: str) -> Self:
        return type(self)(f"{self.scheme}://{name}")

    def _copy(self, target: Self) -> None:
        self.client.cp_file(self._name, target._name)

    def _delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.client.rm_file(name)

    def _remove_empty_folders(self) -> None:
        """Some stores have real folders, such as SeaweedFS and Google's buckets with a hierarchical namespace."""
        if self.scheme == "s3":
            with contextlib.suppress(FileNotFoundError):  # The store may get there first.
                for folder in self.iterdir():
                    folder._remove_empty_folders()
            self._delete(f"{self._name}/")
        elif not glob.has_magic(self._name):
            with contextlib.suppress(FileNotFoundError):
                self.client.rm(self._name, recursive=True)


# fsspec keeps one client for each set of options. Listings are not cached, since Orbax and other hosts write too.


def _gcs_client() -> Any:
    # Without `finalize_on_close`, a file in a zonal bucket would stay open for appending.
    return fsspec.filesystem("gcs", use_listings_cache=False, finalize_on_close=True)


def _s3_client() -> Any:
    options = dict(fsspec.config.conf.get("s3", {}).get("config_kwargs", {}))
    options.setdefault("max_pool_connections", _S3_CONNECTIONS)
    if "AWS_MAX_ATTEMPTS" not in os.environ:
        options.setdefault("retries", {"total_max_attempts": _S3_ATTEMPTS})
    return fsspec.filesystem("s3", use_listings_cache=False, config_kwargs=options)
