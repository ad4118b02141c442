"""Making requests to a remote store: many at once, and with errors that say whether trying again later may help."""

import concurrent.futures
import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from elf.errors import ConfigError, MachineError, RunError
from elf.storage import retries
from elf.storage.paths import PathLike

_THREADS = 16


@contextlib.contextmanager
def accessing(path: PathLike, passing: Any = ()) -> Iterator[None]:
    """Wraps any use of a path that may be remote. The clients raise every kind of error; those in `passing` stay."""
    try:
        yield
    except (ConfigError, RunError):
        raise
    except Exception as error:
        if "://" not in os.fspath(path) or isinstance(error, passing):
            raise
        problem = f"cannot use {path} ({type(error).__name__}: {str(error)[:200]})."
        if isinstance(error, FileNotFoundError | ValueError) or retries.is_denied(error):
            raise ConfigError(f"{problem} Check the bucket and your access to it.") from None
        raise MachineError(f"{problem} Check the network, and run again.") from None


def in_parallel(action: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """Returns what `action` gives for each item. A request spends most of its time waiting, so many go at once."""
    with concurrent.futures.ThreadPoolExecutor(_THREADS, "elf-bucket") as pool:
        return list(pool.map(action, items))
