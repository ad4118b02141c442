"""Brings every shard of a data set through one stage, such as `prepare`, and lists the results in one file.

Each shard's result is stored by itself, so a kill loses only those that were being made, and machines can share the
work. The list, called a catalog, is what lets a later start skip a look at each of them.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from elf import console
from elf.data.cache import entries, eviction, reading, store
from elf.data.cache.building import Builder, Job, Record, Stage
from elf.data.cache.entries import Entry
from elf.data.cache.reading import StoredRows, Where
from elf.data.config import DataConfig
from elf.errors import ConfigError, warn
from elf.storage import files
from elf.storage.access import in_parallel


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
        self.lease = eviction.Lease(config.cache_root, self._names)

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
        with eviction.making_room(self._config.cache_root, self._config.max_cache_bytes, self._names):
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
