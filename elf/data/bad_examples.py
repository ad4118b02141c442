"""Unreadable examples. Up to `data.max_bad_examples` of them are named and masked, and do not stop the run."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TypeVar

from elf.data.source import DamagedShardError, FlatArray, Reject, Source, Wrapper
from elf.errors import ConfigError, RunError, warn
from elf.storage import access
from elf.storage.datafiles import ChangedError
from elf.task import Batch

T = TypeVar("T")


class BadExampleError(ConfigError):
    """The cache holds a row that could not be read. The message is that of the first failure."""


class BadExamples:
    """The count for a whole run. A message names its example, so one that comes back each epoch counts once."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._messages: set[str] = set()

    def add(self, messages: Iterable[str]) -> None:
        for message in messages:
            if message in self._messages:
                continue
            self._messages.add(message)
            if not self.limit:
                raise ConfigError(message)
            check_count(len(self._messages), self.limit, message)
            warn(f"{message} It is left out: {len(self._messages)} of {self.limit} (data.max_bad_examples).")


class Tolerant(Wrapper):
    """A source that skips unreadable rows. Asked for one by its index, it gives the next readable one."""

    def __init__(self, source: Source, limit: int) -> None:
        super().__init__(source)
        self.rejected: dict[int, str] = {}
        """Why each row that was skipped could not be read."""
        self._limit = limit

    def is_empty(self) -> bool:
        return self.inner.is_empty()

    def example(self, index: int) -> Batch:
        return first_readable(self.inner.example, index, len(self), self.reject)

    def scan(self, rows: range | None, names: Collection[str] | None, reject: Reject) -> Iterator[tuple[int, Batch]]:
        return self.inner.scan(rows, names, self.reject)

    def reject(self, index: int, error: Exception) -> None:
        self.rejected[index] = describe(error, self.inner, index)
        check_count(len(self.rejected), self._limit, self.rejected[index])

    def streams(self, field: str) -> list[FlatArray]:
        return self.inner.streams(field)


def tolerant(source: Source, limit: int) -> Source:
    return Tolerant(source, limit) if limit else source


def first_readable(read: Callable[[int], T], index: int, size: int, reject: Reject) -> T:
    """Returns what `read` gives for this index or else for the next one, so every host finds the same stand-in."""
    for offset in range(size):
        candidate = (index + offset) % size
        try:
            return read(candidate)
        except Exception as error:
            reject(candidate, error)
            last_error = error
    raise ConfigError(f"none of the {size} examples can be read. The last one gave: {last_error}")


def describe(error: Exception, source: Source, index: int) -> str:
    """Returns a sentence that names the example and the cause. An error that is not the example's own is raised."""
    not_its_own = RunError | DamagedShardError | ChangedError | MemoryError | Warning
    if isinstance(error, not_its_own) or access.is_system_error(error):
        raise error
    if isinstance(error, BadExampleError):
        return error.problem
    where = source.where(index)
    if isinstance(error, ConfigError):
        return error.problem if where in error.problem else f"{where}: {error.problem}"
    return f"cannot read {where} ({type(error).__name__}: {error})."


def check_count(count: int, limit: int, message: str) -> None:
    if count > limit:
        raise ConfigError(
            f"{message} With it, {count} examples are unreadable, and data.max_bad_examples is {limit}. "
            "Correct the data, or raise that."
        )
