"""Brings every shard of a data set through one stage, such as `prepare`, and lists the results in one file.

Each shard's result is stored by itself, so a kill loses only those that were being made, and machines can share the
work. The list, called a catalog, is what lets a later start skip a look at each of them.

Builds many shards at once, on all the cores of this machine.
"""

import collections
import contextlib
import functools
import importlib.util
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from elf import console
from elf.data import parallel
from elf.data.cache import entries, reading, store
from elf.data.cache.entries import Entry
from elf.data.cache.reading import StoredRows, Where
from elf.data.config import DataConfig
from elf.errors import ConfigError, RunError, first_line, listing, warn
from elf.storage import files
from elf.storage.access import in_parallel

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
        self._pool = parallel.Pool(self._worker_count, threads_each=self._threads_each)
        self._is_large = sum(job.shard.size for job in jobs) > _LARGE_BYTES
        self._has_news = threading.Event()
        self._is_over = threading.Event()
        self._failure: Exception | None = None
        self._obstacle: str | None = None
        """Why workers cannot do the work."""
        self._warnings: parallel.Warnings = []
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
        parallel.show_warnings(self._warnings)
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
            function = parallel.Function(functools.partial(_in_worker, self._stage, self._threads_each))
        except parallel.UnsendableError as error:
            self._obstacle = f"the task cannot be pickled ({error})"
            return
        arguments = (function, self._stage.settings())
        for _ in range(self._worker_count):
            threading.Thread(target=self._drive_worker, args=arguments, name="elf-shards", daemon=True).start()

    def _drive_worker(self, function: parallel.Function, expected: dict[str, str]) -> None:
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
        except parallel.UnsendableError as error:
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


class Part(NamedTuple):
    """Every `total`th shard, from the one with this number on."""

    number: int = 0
    total: int = 1


class Result(NamedTuple):
    record: Record
    rows: StoredRows | None
    """The rows of the record's entry, if it has one that can be read."""


class Catalog:
    def __init__(self, source: str, name: str, stage: Stage, jobs: Sequence[Job], config: DataConfig) -> None:
        """`source` is for messages. `name` is the catalog's own in the cache."""
        self._file = config.cache_root / f"{name}.json"
        self._names = [name, *(job.name for job in jobs)]
        self._source = source
        self._stage = stage
        self._jobs = jobs
        self._config = config
        self.lease = store.Lease(config.cache_root, self._names)

    def records(self) -> list[Record]:
        """Returns the result of every shard, after making those that are missing."""
        listed = self._stored()
        if not listed:
            records = self._gather(self._jobs)
            # The shards' warnings are much alike, so they are kept only once.
            warnings = dict.fromkeys(message for record in records for message in record.pop("warnings", ()))
            listed = {"records": records, "warnings": list(warnings)}
            if _is_worth_storing(records):
                store.remember(self._file, listed)
        store.repeat_warnings(listed["warnings"])
        return listed["records"]

    def build_part(self, part: Part) -> list[Record]:
        """Makes the missing results of one part, and returns all of that part's."""
        own = slice(part.number, None, part.total)
        listed = self._stored()
        return listed["records"][own] if listed else self._gather(self._jobs[own])

    def open(self, wheres: Sequence[Where]) -> list[Result]:
        """Like `records`, with the rows of each entry. Small data is checked, and repaired, now.

        `wheres` has a function for each shard, which names a row that its entry was made from.
        """
        repaired: set[Path] = set()
        while True:
            results = list(map(self._result, self._jobs, self.records(), wheres))
            failures = reading.load_if_small([rows for _, rows in results if rows is not None])
            damaged = {rows: error for rows, error in failures.items() if not isinstance(error, ConfigError)}
            if not damaged:
                break
            for rows, error in damaged.items():
                folder = rows.entry.folder
                if folder in repaired:
                    raise ConfigError(f"{folder} is damaged ({error}), and cannot be replaced. Delete it.")
                repaired.add(folder)
                rows.discard()
                entries.say_damaged(rows.name, folder, error)
        unreadable = [(rows, error) for rows, error in failures.items() if isinstance(error, ConfigError)]
        self._warn_of({rows.name: entries.why_unreadable(rows.entry.folder, error) for rows, error in unreadable})
        return [Result(record, None if rows in failures else rows) for record, rows in results]

    def _result(self, job: Job, record: Record, where: Where) -> Result:
        if "entry" not in record:
            return Result(record, None)
        entry = Entry(self._file.parent / record["entry"], record["index"])
        return Result(record, StoredRows(entry, job.shard.name, where, self._config.max_cache_bytes, self._file))

    def _stored(self) -> Any:
        """Returns the stored catalog, or None if it is missing, or lists an entry that is gone."""
        listed = store.recall(self._file)
        if not listed:
            return None
        needed = {record["entry"] for record in listed["records"] if "entry" in record}
        if needed and not needed <= files.names_in(self._file.parent):
            return None
        return listed

    def _gather(self, jobs: Sequence[Job]) -> list[Record]:
        """Returns the results of these jobs, and builds those that are missing."""
        found = in_parallel(lambda job: self._stage.find(job.shard, job.name), jobs)
        missing = [job for job, record in zip(jobs, found, strict=True) if record is None]
        if not missing:
            return found
        with store.making_room(self._config.cache_root, self._config.max_cache_bytes, self._names):
            built = self._build(missing)
        reasons = {job.shard.name: record.get("not_cached") for job, record in zip(missing, built, strict=True)}
        self._warn_of({name: reason for name, reason in reasons.items() if reason})
        in_order = iter(built)
        return [next(in_order) if record is None else record for record in found]

    def _build(self, jobs: list[Job]) -> list[Record]:
        if len(self._jobs) == 1:  # It has its own progress bar, and no use for workers.
            return [self._stage.build(job.shard, job.name) for job in jobs]
        console.say(f"{self._stage.verb} {len(jobs):,} of the {len(self._jobs):,} shards of {self._source}.")
        return Builder(self._stage, jobs, self._config.cores).run()

    def _warn_of(self, uncached: dict[str, str]) -> None:
        """`uncached` says why each of some shards has no entry, by its name."""
        if not uncached:
            return
        name, reason = next(iter(uncached.items()))
        message = f"{name} is not cached in {self._file.parent}, so it is read as it is needed: {reason}."
        if len(self._jobs) > 1:
            message += f" That holds for {len(uncached):,} of the {len(self._jobs):,} shards of {self._source}."
        warn(f"{message} See data.cache_dir.")


def record_of(entry: Entry) -> Record:
    """Returns the entry's record. Its notes become the record's own fields."""
    return {"entry": entry.folder.name, "index": entry.index | {"notes": {}}, **entry.index["notes"]}


def _is_worth_storing(records: list[Record]) -> bool:
    if len(records) == 1 and "entry" in records[0]:  # Its own index is as quick to read.
        return False
    # The next start may find room for a shard, and has to repeat a call that changes the task.
    return not any("not_cached" in record or record.get("changes") for record in records)
