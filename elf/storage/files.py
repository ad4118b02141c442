"""Reading, writing and removing files and folders in the same way on a local disk and in a bucket."""

import concurrent.futures
import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from elf.errors import ConfigError, RunError
from elf.storage import retries
from elf.storage.locks import exclusive
from elf.storage.paths import is_remote, user_cache

T = TypeVar("T")

_DOWNLOAD_THREADS = 16


@contextlib.contextmanager
def accessing(path: Path) -> Iterator[None]:
    """Turns a failure of the network or of the credentials into a ConfigError. Google's libraries raise every kind."""
    try:
        yield
    except (ConfigError, RunError):
        raise
    except Exception as error:
        if not is_remote(path):
            raise
        raise ConfigError(
            f"cannot use {path} ({type(error).__name__}: {str(error)[:200]}). Check the bucket and your access to it."
        ) from None


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write during a run, such as a full disk, into a RunError that names the path."""
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}. Fix that, and run again to resume.") from None


def exists(path: Path) -> bool:
    """Returns whether there is such a file or folder. A failure to find out is an error."""
    with accessing(path):
        return path.exists() if is_remote(path) else retries.exists(path)


def children(folder: Path) -> list[Path]:
    """Returns a folder's entries, or none if it is missing. `glob` would also return none if it is unreadable."""
    try:
        return sorted(path for path in folder.iterdir() if path != folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def replace_text(path: Path, text: str) -> None:
    """Replaces a local file atomically, so that a kill leaves either the old text or the new one."""
    unfinished = path.with_name(f".{path.name}.tmp")
    unfinished.write_text(text, encoding="utf-8")
    unfinished.replace(path)


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a local file to write. It takes the place of `path` once the block has ended well."""
    with accessing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=None if is_remote(path) else path.parent) as folder:
            unfinished = Path(folder, path.name)
            yield unfinished
            if is_remote(path):
                _upload(unfinished, path)
            else:
                os.replace(unfinished, path)


def sync(folder: Path) -> None:
    """Flushes a folder and all of its files to the disk, so that they survive a power cut."""
    if not is_remote(folder):
        for path in (*folder.rglob("*"), folder, folder.parent):
            _fsync(path)


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        is_unsupported = path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP)  # as on some mounts
        if not is_unsupported:
            raise
    finally:
        os.close(descriptor)


def is_committed(folder: Path, marker: str) -> bool:
    """Returns whether a folder is complete. On a disk it is renamed once it is, and in a bucket it gets a `marker`."""
    return not is_remote(folder) or (folder / marker).exists()


def remove_committed(folder: Path, marker: str, suffix: str) -> None:
    """Removes a folder so that a kill leaves no part of it that counts as committed. On a disk it gets `suffix`."""
    if is_remote(folder):
        (folder / marker).unlink()
    elif not folder.is_symlink():
        folder = folder.rename(folder.with_suffix(suffix))
    remove_tree(folder)


def remove_tree(folder: Path) -> None:
    """Removes a folder with its files. Of a link to a folder, it removes only the link."""
    if is_remote(folder):
        folder.rmtree()  # type: ignore[attr-defined]
    elif folder.is_symlink():
        folder.unlink()
    else:
        shutil.rmtree(folder)


def local_copy(path: Path) -> Path:
    """Returns the path itself, or an up-to-date local copy of a file or folder in a bucket."""
    if not is_remote(path):
        return path
    copy = _copy_location(path)
    with accessing(path):
        wanted = _objects(path, copy)
        with exclusive(copy.with_name(f".{copy.name}.lock")):  # The processes of one machine share the copy.
            for file in (copy, *copy.rglob("*")):
                if file.is_file() and file not in wanted:
                    file.unlink()
            stale = {file: info for file, info in wanted.items() if not _is_current(file, info)}
            size = sum(info["size"] for info in stale.values())
            if size > shutil.disk_usage(copy.parent).free:
                raise ConfigError(
                    f"{path} needs {size / 2**30:.1f} GiB in {copy.parent}. Mount it, and give that path."
                )
            with concurrent.futures.ThreadPoolExecutor(_DOWNLOAD_THREADS) as pool:
                list(pool.map(_download, stale.values(), stale))
    return copy


def committed_copy(folder: Path, marker: str) -> Path | None:
    """Returns `local_copy(folder)`, or None for a folder in a bucket that has no `marker` yet."""
    with accessing(folder):
        return local_copy(folder) if is_committed(folder, marker) else None


def build_folder(folder: Path, marker: str, build: Callable[[Path], T], read: Callable[[Path], T | None]) -> T:
    """Returns what `build` gives for a local folder that it fills.

    A folder in a bucket is built here and then uploaded, with the file `marker` last. If another process has done so
    in the meantime, this returns what `read` gives for it.
    """
    if not is_remote(folder):
        return build(folder)
    copy = _copy_location(folder)
    with accessing(folder):
        copy.parent.mkdir(parents=True, exist_ok=True)
    with exclusive(copy.with_suffix(".uploading")):
        if (result := read(folder)) is not None:
            return result
        shutil.rmtree(copy, ignore_errors=True)  # A folder that was deleted from the bucket must not come back.
        result = build(copy)
        with accessing(folder):
            for file in sorted(children(copy), key=lambda file: file.name == marker):
                _upload(file, folder / file.name)
    return result


def _copy_location(remote: Path) -> Path:
    """Returns where the local copy is kept. That is always inside elf's cache, since files are deleted there."""
    name = os.fspath(remote).removeprefix("gs://")
    if name.partition("/")[0] in ("", ".") or ".." in name.split("/"):
        raise ConfigError(f"{remote} is not a path in a bucket. Write it as gs://bucket/folder, without '..'.")
    return user_cache() / "gs" / name


def _objects(remote: Path, copy: Path) -> dict[Path, dict[str, Any]]:
    """Returns the bucket's description of each file below `remote`, by the path of its local copy."""
    name = os.fspath(remote).removeprefix("gs://")
    found = {copy / key[len(name) + 1 :]: info for key, info in _bucket().find(name, detail=True).items()}
    return {file: info for file, info in found.items() if not info["name"].endswith("/") and ".." not in file.parts}


def _is_current(file: Path, info: dict[str, Any]) -> bool:
    return file.is_file() and (file.stat().st_size, file.stat().st_mtime_ns) == (info["size"], _mtime_ns(info))


def _download(info: dict[str, Any], file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    _bucket().get_file(info["name"], os.fspath(file))
    os.utime(file, ns=(_mtime_ns(info), _mtime_ns(info)))  # This is last, so that half a download is never current.


def _upload(file: Path, remote: Path) -> None:
    _bucket().put_file(os.fspath(file), os.fspath(remote))


def _mtime_ns(info: dict[str, Any]) -> int:
    return round(info["mtime"].timestamp() * 1000) * 10**6


def _bucket() -> Any:
    import fsspec  # slow to import

    return fsspec.filesystem("gcs")
