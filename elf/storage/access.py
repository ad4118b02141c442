"""Reaching a disk or a store that may fail for a moment: retries, parallel requests, and the errors for both.

A MachineError says that running again may help, and nothing about the files themselves. A ConfigError needs the user.
"""

import concurrent.futures
import contextlib
import errno
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from elf.errors import ConfigError, MachineError, RunError

T = TypeVar("T")

_WAIT_SECONDS = (0.1, 0.5, 2.0)
# These are about the name, or about what a parser made of the content, such as a seek to before the start.
_NOT_THE_MACHINE = (None, errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL)
_DENIED = re.compile(
    r"^\w*Credentials?\w*Error|^ProfileNotFound|: (PERMISSION_DENIED|UNAUTHENTICATED|Forbidden)|, 401$"
)
_THREADS = 16


def is_system_error(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno not in _NOT_THE_MACHINE


def retrying(
    path: str | os.PathLike[str], read: Callable[[], T], may_pass: Callable[[Exception], bool] = is_system_error
) -> T:
    """Returns what `read` gives. An error that `may_pass` is tried again, and then becomes a message that says so."""
    waits = list(_WAIT_SECONDS)
    while True:
        try:
            return read()
        except Exception as error:
            if not may_pass(error):
                raise
            if not waits:
                raise _unreadable(path, error) from None
        time.sleep(waits.pop(0))


def retrying_any_error(
    path: str | os.PathLike[str], read: Callable[[], T], lasting: tuple[type[Exception], ...] = ()
) -> T:
    """Like `retrying`, for libraries that raise every kind of error, as Orbax and the buckets' clients do.

    Only a ConfigError, a MemoryError and the `lasting` kinds are raised at once.
    """
    return retrying(path, read, may_pass=lambda error: not isinstance(error, (ConfigError, MemoryError, *lasting)))


def exists(path: str | os.PathLike[str]) -> bool:
    """Returns whether there is such a file or folder. `os.path.exists` says no whenever the machine fails."""
    try:
        retrying(path, lambda: os.stat(path))
    except OSError:
        return False
    return True


def explain(error: BaseException) -> str:
    """Returns the cause in a few words. TensorStore buries the system's own in a page of detail."""
    cause = root_cause(error)
    quoted = re.search(r"os_error_code='(\d+)'", str(cause))
    number = int(quoted[1]) if quoted else getattr(cause, "errno", None)
    return os.strerror(number) if number else str(cause).partition(" [source locations")[0][:300]


def root_cause(error: BaseException) -> BaseException:
    while error.__cause__ and not isinstance(error, OSError):
        error = error.__cause__
    return error


@contextlib.contextmanager
def accessing(path: str | os.PathLike[str], passing: Any = ()) -> Iterator[None]:
    """Wraps any use of a path that may be remote. The clients raise every kind of error; those in `passing` stay."""
    try:
        yield
    except (ConfigError, RunError):
        raise
    except Exception as error:
        if "://" not in os.fspath(path) or isinstance(error, passing):
            raise
        problem = f"cannot use {path} ({type(error).__name__}: {str(error)[:200]})."
        if isinstance(error, FileNotFoundError | ValueError) or _is_denied(error):
            raise ConfigError(f"{problem} Check the bucket and your access to it.") from None
        raise MachineError(f"{problem} Check the network, and run again.") from None


def in_parallel(action: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """Returns what `action` gives for each item. A request spends most of its time waiting, so many go at once."""
    with concurrent.futures.ThreadPoolExecutor(_THREADS, "elf-bucket") as pool:
        return list(pool.map(action, items))


def _is_denied(error: BaseException) -> bool:
    """Returns whether permission or credentials are lacking, as the system, TensorStore, gcsfs or s3fs says it."""
    return isinstance(error, PermissionError) or bool(_DENIED.search(f"{type(error).__name__}: {error}"))


def _unreadable(path: str | os.PathLike[str], error: Exception) -> ConfigError:
    cause = root_cause(error)
    where = getattr(cause, "filename", None) or path
    problem = f"cannot read {where}: {explain(error)}. Nothing was changed. Fix that, and run again."
    return ConfigError(problem) if _is_denied(cause) else MachineError(problem)
