"""Builds many shards at once, on all the cores of this machine."""

import collections
import contextlib
import functools
import importlib.util
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from elf import console
from elf.data import workers
from elf.errors import ConfigError, RunError, first_line, listing

Record = dict[str, Any]
"""What a stage gives for one shard, as JSON. One with an entry has its folder's name, `entry`, and its `index`.

One that could not be stored has the reason, `not_cached`.
"""

_HEAD_START_SECONDS = 1.0  # Less work than this is done before a worker could start.
_LARGE_BYTES = 2**25


class Stage(Protocol):
    verb: str
    """What a message calls the work, such as "Preparing"."""

    @property
    def uses_workers(self) -> bool: ...

    def find(self, shard: Any, name: str) -> Record | None:
        """Returns the result if it is there already, or is quick to get. Threads call this."""

    def build(self, shard: Any, name: str) -> Record: ...

    def settings(self) -> dict[str, str]:
        """Returns values by name. A worker that has another value for any of them might not do the same work."""


class Job(NamedTuple):
    shard: Any
    name: str
    """The name of the shard's result in the cache."""


class Builder:
    """This process builds shards one after the other, and workers take others from the same queue once they are up."""

    def __init__(self, stage: Stage, jobs: list[Job], cores: int) -> None:
        self._stage = stage
        self._jobs = jobs
        self._queue = collections.deque(range(len(jobs)))
        self._records: dict[int, Record] = {}
        self._worker_count = min(cores, len(jobs)) - 1 if stage.uses_workers else 0
        self._threads_each = max(1, cores // (self._worker_count + 1))
        self._pool = workers.Pool(self._worker_count, threads_each=self._threads_each)
        self._is_large = sum(job.shard.size for job in jobs) > _LARGE_BYTES
        self._has_news = threading.Event()
        self._is_over = threading.Event()
        self._failure: Exception | None = None
        self._obstacle: str | None = None
        """Why workers cannot do the work."""
        self._warnings: workers.Warnings = []
        self._bar = console.bar(total=len(jobs), desc=stage.verb, unit=" shards")

    def run(self) -> list[Record]:
        try:
            self._start_workers()
            while len(self._records) < len(self._jobs):
                if self._failure:
                    raise self._failure
                if (number := self._take()) is not None:
                    self._build_here(number)
                else:  # A worker will finish its job, give it back, or fail.
                    self._has_news.wait()
                    self._has_news.clear()
        finally:
            self._is_over.set()
            self._pool.close()
            self._bar.close()
        workers.show(self._warnings)
        return [self._records[number] for number in range(len(self._jobs))]

    def _build_here(self, number: int) -> None:
        with _tokenizer_threads(self._threads_each if self._worker_count else None):
            self._finish(number, self._stage.build(*self._jobs[number]))
        if self._obstacle and self._worker_count:
            console.say(f"The shards are done on one core, because {self._obstacle}.")
            self._worker_count = 0

    def _start_workers(self) -> None:
        if not self._worker_count:
            return
        try:
            function = workers.Function(functools.partial(_in_worker, self._stage, self._threads_each))
        except workers.UnsendableError as error:
            self._obstacle = f"the task cannot be pickled ({error})"
            return
        arguments = (function, self._stage.settings())
        for _ in range(self._worker_count):
            threading.Thread(target=self._drive_worker, args=arguments, name="elf-shards", daemon=True).start()

    def _drive_worker(self, function: workers.Function, expected: dict[str, str]) -> None:
        """Hands jobs to a worker until there are none left, if it has the `expected` settings."""
        if self._is_over.wait(0 if self._is_large else _HEAD_START_SECONDS):
            return
        number = None
        try:
            settings, _ = self._pool.call(function, None)
            if unequal := [name for name, value in settings.items() if expected.get(name, value) != value]:
                self._obstacle = f"a new process has another value for {listing(unequal)}"
                return
            while (number := self._take()) is not None:
                record, warnings = self._pool.call(function, self._jobs[number])
                self._warnings += warnings
                self._finish(number, record)
        except (ConfigError, RunError) as error:
            self._failure = self._failure or error
        except workers.UnsendableError as error:
            self._obstacle = f"the task cannot be unpickled ({error})"
        except Exception as error:  # It may need what only this process has, such as parsed flags.
            self._obstacle = f"one failed in a new process ({type(error).__name__}: {first_line(error)})"
        finally:
            if number is not None:
                self._queue.appendleft(number)
            self._has_news.set()

    def _take(self) -> int | None:
        """Returns the number of the next job, or None if the queue is empty or the work has stopped."""
        try:
            return None if self._failure or self._is_over.is_set() else self._queue.popleft()
        except IndexError:
            return None

    def _finish(self, number: int, record: Record) -> None:
        self._bar.update()
        self._records[number] = record


def _in_worker(stage: Stage, threads: int, job: Job | None) -> object:
    """Returns the job's record. Without a job, it returns the stage's settings."""
    if job is None:
        return stage.settings()
    with _tokenizer_threads(threads):
        return stage.build(job.shard, job.name)


@contextlib.contextmanager
def _tokenizer_threads(most: int | None) -> Iterator[None]:
    """Limits the threads of Hugging Face's tokenizers in the block. They would take every core in each process.

    Before release 1 they have no function for that, and read the variable that `workers.Pool` sets.
    """
    library: Any = None
    if most and importlib.util.find_spec("tokenizers"):
        library = importlib.import_module("tokenizers")
    if not most or not hasattr(library, "set_max_threads"):
        yield
        return
    before = library.get_max_threads()
    library.set_max_threads(min(most, before))
    try:
        yield
    finally:
        library.set_max_threads(before)
