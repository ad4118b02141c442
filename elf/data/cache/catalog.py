"""Brings every shard of a source through one stage, such as `prepare`, on all cores, and lists the results in one file.

Each shard's result is stored by itself, so a kill loses only those that were being made, and machines can share the
work. The list, called a catalog, is what lets a later start skip a look at each of them.
"""

import collections
import contextlib
import functools
import importlib.util
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from elf import console
from elf.data import parallel
from elf.data.cache import entries, reading, store
from elf.data.cache.entries import Result
from elf.data.cache.reading import StoredRows
from elf.data.cache.store import INDEX_FILE
from elf.data.config import DataConfig
from elf.errors import ConfigError, RunError, first_line, listing, warn
from elf.storage import files
from elf.storage.access import in_parallel

if TYPE_CHECKING:
    from elf.data.dataset import Shard

_HEAD_START_SECONDS = 1.0  # Less work than this is done before a worker could start.
_LARGE_BYTES = 2**25


class Part(NamedTuple):
    """Every `total`th shard, from the one with this number on."""

    number: int = 0
    total: int = 1


class Stage(NamedTuple):
    """Work that is done once for each shard. Its functions take the shard, and the path of its result in the cache."""

    verb: str
    """What a message calls the work, such as "Preparing"."""
    build: Callable[["Shard", Path], Result]
    find: Callable[["Shard", Path], Result | None] = lambda shard, folder: store.recall(folder / INDEX_FILE)
    """Returns the result if it is there already, or is quick to get. Threads call this."""
    uses_workers: bool = True
    settings: Callable[[], dict[str, str]] = dict
    """Returns values by name. A worker that has another value for any of them might not do the same work."""


class Catalog:
    def __init__(self, source: str, name: str, stage: Stage, shards: Mapping[str, "Shard"], config: DataConfig) -> None:
        """`source` is for messages. `name` is the catalog's own, and `shards` go by the names of their results."""
        self._root = config.cache_root
        self._file = self._root / f"{name}.json"
        self._names = [name, *shards]
        self._source = source
        self._stage = stage
        self._shards = shards
        self._config = config
        self.lease = store.Lease(self._root, self._names)

    def results(self) -> list[Result]:
        """Returns the result of every shard, after making those that are missing."""
        listed = self._stored()
        if not listed:
            results = self._gather(list(self._shards))
            # The shards' warnings are much alike, so they are kept only once.
            warnings = dict.fromkeys(message for result in results for message in result.pop("warnings", ()))
            listed = {"results": results, "warnings": list(warnings)}
            is_one_entry = len(results) == 1 and "files" in results[0]  # Its own index is as quick to read.
            # The next start may find room for a shard, and has to repeat a call that changes the task.
            if not (is_one_entry or any("not_cached" in result or result.get("changes") for result in results)):
                store.remember(self._file, listed)
        store.repeat_warnings(listed["warnings"])
        return listed["results"]

    def build_part(self, part: Part) -> list[Result]:
        """Makes the missing results of one part, and returns all of that part's."""
        own = slice(part.number, None, part.total)
        listed = self._stored()
        return listed["results"][own] if listed else self._gather(list(self._shards)[own])

    def open(self, where: Callable[["Shard", int], str]) -> list[tuple[Result, StoredRows | None]]:
        """Like `results`, with the rows of each entry that can be read. Small data is checked, and repaired, now.

        `where` names the row of a shard that a row of its entry was made from.
        """
        repaired: set[Path] = set()
        while True:
            opened = [
                (result, self._rows(name, result, where))
                for name, result in zip(self._shards, self.results(), strict=True)
            ]
            failures = reading.load_if_small([rows for _, rows in opened if rows is not None])
            damaged = {rows: error for rows, error in failures.items() if not isinstance(error, ConfigError)}
            if not damaged:
                break
            for rows, error in damaged.items():
                if rows.folder in repaired:
                    raise ConfigError(f"{rows.folder} is damaged ({error}), and cannot be replaced. Delete it.")
                repaired.add(rows.folder)
                rows.discard()
                entries.say_damaged(rows.name, rows.folder, error)
        unreadable = [(rows, error) for rows, error in failures.items() if isinstance(error, ConfigError)]
        self._warn_of({rows.name: entries.why_unreadable(rows.folder, error) for rows, error in unreadable})
        return [(result, None if rows in failures else rows) for result, rows in opened]

    def _rows(self, name: str, result: Result, where: Callable[["Shard", int], str]) -> StoredRows | None:
        if "files" not in result:
            return None
        shard, limit = self._shards[name], self._config.max_cache_bytes
        return StoredRows(self._root / name, result, shard.name, functools.partial(where, shard), limit, self._file)

    def _stored(self) -> Any:
        """Returns the stored catalog, or None if it is missing, or lists an entry that is gone."""
        listed = store.recall(self._file)
        if not listed:
            return None
        needed = {name for name, result in zip(self._shards, listed["results"], strict=True) if "files" in result}
        return None if needed and not needed <= files.names_in(self._root) else listed

    def _gather(self, names: list[str]) -> list[Result]:
        """Returns the results with these names, and builds those that are missing."""
        found = in_parallel(lambda name: self._stage.find(self._shards[name], self._root / name), names)
        results = dict(zip(names, found, strict=True))
        if missing := {name: self._shards[name] for name in names if results[name] is None}:
            with store.making_room(self._root, self._config.max_cache_bytes, self._names):
                results |= self._build(missing)
            self._warn_of(
                {shard.name: why for name, shard in missing.items() if (why := results[name].get("not_cached"))}
            )
        return list(results.values())

    def _build(self, missing: Mapping[str, "Shard"]) -> dict[str, Result]:
        if len(self._shards) == 1:  # It has its own progress bar, and no use for workers.
            return {name: self._stage.build(shard, self._root / name) for name, shard in missing.items()}
        console.say(f"{self._stage.verb} {len(missing):,} of the {len(self._shards):,} shards of {self._source}.")
        return _Builder(self._stage, missing, self._config.cores).run()

    def _warn_of(self, uncached: dict[str, str]) -> None:
        """`uncached` says why each of some shards has no entry, by its name."""
        if not uncached:
            return
        name, reason = next(iter(uncached.items()))
        message = f"{name} is not cached in {self._root}, so it is read as it is needed: {reason}."
        if len(self._shards) > 1:
            message += f" That holds for {len(uncached):,} of the {len(self._shards):,} shards of {self._source}."
        warn(f"{message} See data.cache_dir.")


class _Builder:
    """This process builds shards one after the other, and workers take others from the same queue once they are up."""

    def __init__(self, stage: Stage, shards: Mapping[str, "Shard"], cores: int) -> None:
        self._stage = stage
        self._total = len(shards)
        self._queue = collections.deque(shards.items())
        self._results: dict[str, Result] = {}
        self._worker_count = min(cores, len(shards)) - 1 if stage.uses_workers else 0
        self._threads_each = max(1, cores // (self._worker_count + 1))
        self._pool = parallel.Pool(self._worker_count, threads_each=self._threads_each)
        self._is_large = sum(shard.size for shard in shards.values()) > _LARGE_BYTES
        self._has_news = threading.Event()
        self._is_over = threading.Event()
        self._failure: Exception | None = None
        self._obstacle: str | None = None
        """Why workers cannot do the work."""
        self._warnings: parallel.Warnings = []
        self._bar = console.bar(total=len(shards), desc=stage.verb, unit=" shards")

    def run(self) -> dict[str, Result]:
        try:
            self._start_workers()
            while len(self._results) < self._total:
                if self._failure:
                    raise self._failure
                if job := self._take():
                    self._build_here(job)
                else:  # A worker will finish its job, give it back, or fail.
                    self._has_news.wait()
                    self._has_news.clear()
        finally:
            self._is_over.set()
            self._pool.close()
            self._bar.close()
        parallel.show_warnings(self._warnings)
        return self._results

    def _build_here(self, job: tuple[str, "Shard"]) -> None:
        self._finish(job[0], _run_job(self._stage, self._threads_each if self._worker_count else None, job))
        if self._obstacle and self._worker_count:
            console.say(f"The shards are done on one core, because {self._obstacle}.")
            self._worker_count = 0

    def _start_workers(self) -> None:
        if not self._worker_count:
            return
        try:
            function = parallel.Function(functools.partial(_run_job, self._stage, self._threads_each))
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
        job = None
        try:
            settings, _ = self._pool.call(function, None)
            if unequal := [name for name, value in settings.items() if expected.get(name, value) != value]:
                self._obstacle = f"a new process has another value for {listing(unequal)}"
                return
            while job := self._take():
                result, warnings = self._pool.call(function, job)
                self._warnings += warnings
                self._finish(job[0], result)
        except (ConfigError, RunError) as error:
            self._failure = self._failure or error
        except parallel.UnsendableError as error:
            self._obstacle = f"the task cannot be unpickled ({error})"
        except Exception as error:  # It may need what only this process has, such as parsed flags.
            self._obstacle = f"one failed in a new process ({type(error).__name__}: {first_line(error)})"
        finally:
            if job:
                self._queue.appendleft(job)
            self._has_news.set()

    def _take(self) -> tuple[str, "Shard"] | None:
        """Returns the next job, or None if the queue is empty or the work has stopped."""
        try:
            return None if self._failure or self._is_over.is_set() else self._queue.popleft()
        except IndexError:
            return None

    def _finish(self, name: str, result: Result) -> None:
        self._bar.update()
        self._results[name] = result


def _run_job(stage: Stage, threads: int | None, job: tuple[str, "Shard"] | None) -> Any:
    """Builds the shard's result with this name. Without a job, it returns the stage's settings."""
    if job is None:
        return stage.settings()
    name, shard = job
    with _tokenizer_threads(threads):
        return stage.build(shard.unopened(), shard.config.cache_root / name)


@contextlib.contextmanager
def _tokenizer_threads(most: int | None) -> Iterator[None]:
    """Limits the threads of Hugging Face's tokenizers in the block. They would take every core in each process.

    Before release 1 they have no function for that, and read the variable that `parallel.Pool` sets.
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
