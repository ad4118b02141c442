"""Reading, writing and removing files and folders in the same way on a local disk and in a bucket."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from elf.errors import RunError
from elf.storage import access, staging
from elf.storage.access import accessing
from elf.storage.locks import exclusive
from elf.storage.paths import is_remote, on_this_machine


def exists(path: Path) -> bool:
    """Returns whether there is such a file or folder. A failure to find out is an error."""
    with accessing(path):
        return path.exists() if is_remote(path) else access.exists(path)


def children(folder: Path) -> list[Path]:
    """Returns a folder's entries, or none if it is missing. `glob` would also return none if it is unreadable."""
    try:
        return sorted(path for path in folder.iterdir() if path != folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def names_in(folder: Path) -> set[str]:
    """Returns the names of a folder's entries, or none if it is missing. On a disk it is faster than `children`."""
    with accessing(folder), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return {path.name for path in folder.iterdir()} if is_remote(folder) else set(os.listdir(folder))
    return set()


def local_copy(path: Path) -> Path:
    """Returns the path itself, or an up-to-date local copy of a file or folder in a bucket."""
    copy = staging.plan(path)
    return copy.fetch() if copy else path


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write during a run, such as a full disk, into a RunError that names the path."""
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}. Fix that, and run again to resume.") from None


def replace(path: Path, content: bytes | str) -> None:
    """Writes a whole file atomically, so that a kill leaves either the old content or the new."""
    with atomic_write(path) as unfinished:
        unfinished.write_bytes(content.encode() if isinstance(content, str) else content)


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a local file to write. It takes the place of `path` once the block has ended well.

    It replaces a link, and does not write through it.
    """
    with accessing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        # The folder is hidden, so that no source takes in a file that is half written.
        with tempfile.TemporaryDirectory(prefix=".tmp", dir=None if is_remote(path) else path.parent) as folder:
            unfinished = Path(folder, path.name)
            yield unfinished
            if is_remote(path):
                path.upload(unfinished)  # type: ignore[attr-defined]
            else:
                os.replace(unfinished, path)


def sync(folder: Path) -> None:
    """Flushes a folder and all of its files to the disk, so that they survive a power cut."""
    if not is_remote(folder):
        for path in (*folder.rglob("*"), folder, folder.parent):
            _fsync(path)


def remove_tree(folder: Path) -> None:
    """Removes a folder with its files. Of a link to a folder, it removes only the link."""
    if is_remote(folder):
        folder.rmtree()  # type: ignore[attr-defined]
    elif folder.is_symlink():
        folder.unlink()
    else:
        shutil.rmtree(folder)


@contextlib.contextmanager
def building(folder: Path, marker: str) -> Iterator[Path]:
    """Yields an empty local folder to fill. It takes the place of `folder` once the block has ended well.

    On a disk it is renamed. In a bucket, the file `marker` is uploaded last. The caller must hold `building_lock`.
    """
    unfinished = _local_counterpart(folder).with_suffix(".tmp")
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir()
    try:
        yield unfinished
        if is_remote(folder):
            with accessing(folder):
                for file in sorted(children(unfinished), key=lambda file: file.name == marker):
                    (folder / file.name).upload(file)  # type: ignore[attr-defined]
        else:
            shutil.rmtree(folder, ignore_errors=True)
            unfinished.rename(folder)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def building_lock(folder: Path) -> contextlib.AbstractContextManager[None]:
    """Keeps out others who would build the same folder. For a bucket, that holds only on this machine."""
    return exclusive(_local_counterpart(folder).with_suffix(".lock"))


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


def _local_counterpart(folder: Path) -> Path:
    """Returns the path beside which a folder is built and locked. For a bucket, that is in this machine's cache."""
    return on_this_machine(folder.parent) / folder.name
