"""The rows of one shard, and the stages that count them and store them in the cache. Worker processes run these."""

import abc
import dataclasses
import functools
from typing import Any

from elf.data import fingerprint, labels
from elf.data.bad_examples import tolerant
from elf.data.cache import entries, eviction, reading, store
from elf.data.cache.building import Record
from elf.data.cache.catalog import record_of
from elf.data.cache.entries import UncacheableError, Work
from elf.data.cache.reading import StoredRows
from elf.data.cache.store import Identity
from elf.data.config import DataConfig
from elf.data.shards import WHOLE, Shard
from elf.data.source import ClassNames, Source

_READ_FROM_THE_CACHE = ("python", "tfds", "table", "images", "npz")
"""These are slow to open or to decode, so `describe` and `prepare` get their cached rows if there are any."""


class ShardRows:
    """A shard as one run reads it. Nothing is opened before it is asked for."""

    def __init__(self, shard: Shard, config: DataConfig, numbering: ClassNames) -> None:
        """`numbering` has the class names by which the run numbers labels, if they may not be the shard's own."""
        self.shard = shard
        self.name = shard.name
        self.size = 0 if shard.kind == "tokens" else shard.size
        """The bytes that a stage is sure to read. They decide whether workers start at once."""
        self.config = config
        self.numbering = numbering
        self._lease: eviction.Lease | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.shard, self.config, self.numbering)

    def copy(self) -> "ShardRows":
        """Returns the same shard, unopened. What the copy opens is let go with it."""
        return ShardRows(self.shard, self.config, self.numbering)

    @functools.cached_property
    def whole(self) -> Source:
        """The file's own rows, or those of its index."""
        return self.shard.read()

    @functools.cached_property
    def raw(self) -> Source:
        """The examples that `prepare` gets."""
        rows: Source | None = None
        if self.shard.with_index or (self.shard.identity and self.shard.kind in _READ_FROM_THE_CACHE):
            rows = self._stored()
        if rows is None:
            rows = self.unstored() if self.shard.with_index else self.whole
        return tolerant(self.examples(rows), self.config.max_bad_examples)

    @functools.cached_property
    def identity(self) -> Identity | None:
        """What the cache knows `raw` by. Of Python data without a `cache_key`, it knows only arrays."""
        identity = self.shard.identity
        if not identity and (content := fingerprint.of_whole(self.raw)):
            identity = Identity(content, None)
        if not identity:
            return None
        return identity._replace(reading=(identity.reading, self.shard.bounds, sorted(self.numbering.items())))

    @functools.cached_property
    def stored_name(self) -> str:
        """The name of the entry with the decoded rows, or with their index. Slices of rows share it."""
        assert self.shard.identity
        bounds = WHOLE if self.shard.unit == "row" else self.shard.bounds
        return store.name_for(self.shard.identity, "rows", bounds)

    @functools.cached_property
    def count_name(self) -> str:
        """The name of the count of the whole shard's rows."""
        assert self.shard.identity
        return store.name_for(self.shard.identity, "count")

    def examples(self, stored: Source) -> Source:
        """Returns the examples within the slice, given all the shard's rows or its index."""
        if self.shard.with_index:
            stored = self.shard.with_index(reading.as_one([stored]))
        elif self.shard.unit == "row" and isinstance(stored, StoredRows):
            stored = reading.as_one([stored])
        return labels.renumbered(self.shard.sliced(stored), self.numbering)

    def storing_work(self) -> Work:
        rows = tolerant(self.whole, self.config.max_bad_examples)
        return Work(self.name, rows, rows, may_pack=self.shard.kind in ("jsonl", "parquet"))

    def unstored(self) -> Source:
        """Returns what the entry would hold, for a shard that has none."""
        return reading.without_entry(self.storing_work(), self.where_in_file)

    def where_in_file(self, index: int) -> str:
        where = self.shard.where or self.whole.where
        return where(index)

    def where_in_raw(self, index: int) -> str:
        return self.raw.where(index)

    def _stored(self) -> StoredRows | None:
        """Returns the entry's rows, unless it is missing or damaged."""
        entry = entries.find(self.config.cache_root / self.stored_name)
        if not entry:
            return None
        if not self.shard.with_index:  # An index has its catalog's lease.
            self._lease = eviction.Lease(self.config.cache_root, [self.stored_name])
        rows = StoredRows(entry, self.name, self.where_in_file, self.config.max_cache_bytes)
        return None if reading.load_if_small([rows]) else rows


@dataclasses.dataclass(frozen=True)
class Counting:
    """Counts each shard's rows, and the units in which it is sliced."""

    uses_workers: bool
    verb = "Counting the rows in"

    def settings(self) -> dict[str, str]:
        return {}

    def find(self, shard: ShardRows, name: str) -> Record | None:
        """Returns the count, unless that takes reading a text to its end. Other files have it in their header."""
        if shard.shard.kind in ("txt", "jsonl"):
            return store.recall(shard.config.cache_root / f"{name}.json")
        return self._count(shard)

    def build(self, shard: ShardRows, name: str) -> Record:
        record = self._count(shard)
        store.remember(shard.config.cache_root / f"{name}.json", record)
        return record

    def _count(self, shard: ShardRows) -> Record:
        rows = shard.copy().whole
        return {"rows": len(rows), "units": rows.units}


@dataclasses.dataclass(frozen=True)
class ShardStage(abc.ABC):
    """A stage that writes an entry for each shard."""

    uses_workers: bool
    is_alone: bool
    """Whether the source has one shard. That gets all the threads, and stays open."""

    @abc.abstractmethod
    def make(self, shard: ShardRows, name: str) -> Record:
        """Does the work for a shard whose entry is missing, and locked."""

    def settings(self) -> dict[str, str]:
        return {}

    def find(self, shard: ShardRows, name: str) -> Record | None:
        entry = entries.find(shard.config.cache_root / name)
        return record_of(entry) if entry else None

    def build(self, shard: ShardRows, name: str) -> Record:
        try:
            with entries.locked(shard.config.cache_root / name, shard.name) as entry:
                return record_of(entry) if entry else self.make(shard if self.is_alone else shard.copy(), name)
        except UncacheableError as error:
            return {"not_cached": str(error)}

    def write(self, shard: ShardRows, name: str, work: Work) -> Record:
        config = shard.config
        work = work._replace(threads=config.threads if self.is_alone else 0, max_bytes=config.max_cache_bytes)
        return record_of(entries.write(config.cache_root / name, work))


class Storing(ShardStage):
    """Stores each shard's decoded rows, or its index if it is read in place."""

    verb = "Caching"

    def make(self, shard: ShardRows, name: str) -> Record:
        with store.recording_warnings() as messages:
            shard.shard.sliced(shard.whole)  # A slice that does not fit is refused before any long work.
            return self.write(shard, name, shard.storing_work()._replace(notes=lambda: {"warnings": messages}))
