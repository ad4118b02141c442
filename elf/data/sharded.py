"""A source of many shards. Each goes through the cache by itself, and a start opens none of them before it reads it."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from elf.data import labels, stages
from elf.data.bad_examples import tolerant
from elf.data.cache import names, reading, slots, space
from elf.data.cache.building import Record, Stage
from elf.data.cache.catalog import Catalog, Part
from elf.data.cache.entries import Entry
from elf.data.cache.names import Identity
from elf.data.cache.reading import StoredRows
from elf.data.config import DataConfig
from elf.data.dataset import Dataset, Examples
from elf.data.joined import Joined
from elf.data.located import WHOLE, Located, Shards, slice_range
from elf.data.preparing import Preparer
from elf.data.source import ClassNames, Gaps, Source
from elf.errors import ConfigError
from elf.storage import paths
from elf.task import hook

_OPEN_AT_ONCE = 8


class ShardedDataset:
    """A source of many shards. It has the methods of a `Dataset`, and some that let machines share the work."""

    is_from_python = False

    def __init__(self, located: Shards, config: DataConfig, numbering: ClassNames | None = None) -> None:
        self.name = located.name
        self.config = config
        self.leases: list[space.Lease] = []
        self._located = located
        self._numbering = numbering or {}
        self._first = located.shards[0]
        self._root = config.cache_root
        self._opened: dict[str, StoredRows] = {}
        self._all = [Dataset(shard, config, numbering) for shard in located.shards]
        stamps = names.digest([shard.identity for shard in located.shards])
        self._identity = Identity(located.address, stamps, (located.bounds, sorted(self._numbering.items())))

    def renumbered(self, numbering: ClassNames) -> "ShardedDataset":
        return self if numbering == self.class_names else ShardedDataset(self._located, self.config, numbering)

    @property
    def raw_identity(self) -> Identity:
        return self._identity

    @property
    def pieces(self) -> list[Located]:
        """The shards that the slice reaches, each with its own share of it."""
        return [shard.located for shard in self._shards]

    @functools.cached_property
    def class_names(self) -> ClassNames:
        return self._all[0].class_names if self._first.kind == "parquet" else {}

    @functools.cached_property
    def raw(self) -> Source:
        """The rows of all shards, as the files hold them."""
        if self._first.is_in_place:
            joined = Joined(self._unprepared(self._shards), class_names=self.class_names)
        else:
            joined = Joined(_OpenedAsNeeded(self._shards), self._row_counts, self.class_names)
        if not self._first.is_remote and joined.is_empty():  # `describe` may not need to download anything.
            raise ConfigError(f"{self.name} has no examples.")
        return tolerant(joined, self.config.max_bad_examples)

    def index_part(self, part: Part) -> None:
        """Does a part of the work that has to come before `describe`."""
        if self._first.with_index:
            self._storing(self._all).build_part(part)
        elif self._located.bounds != WHOLE:
            self._counting.build_part(part)

    def prepare_part(self, preparer: Preparer, part: Part, *, train: bool) -> int:
        """Does a part of the work of `examples`, and returns how many shards that part has."""
        own = self._shards[part.number :: part.total]
        unchanged = own
        if self._is_prepared(preparer, train=train):
            with preparer.timed():
                records = self._preparing(preparer, train=train).build_part(part)
            unchanged = [shard for shard, record in zip(own, records, strict=True) if record == stages.UNCHANGED]
        if unchanged and not self._first.is_in_place:
            self._storing(unchanged).build_part(Part())
        return len(own)

    def examples(self, preparer: Preparer, *, train: bool) -> Examples:
        parts = self._prepared(preparer, train=train) if self._is_prepared(preparer, train=train) else []
        gaps = None
        if any(part is not None for part in parts):
            given_back = [shard for shard, part in zip(self._shards, parts, strict=True) if part is None]
            unchanged = iter(self._unprepared(given_back))
            source = reading.as_one([next(unchanged) if part is None else part for part in parts])
        elif self._first.is_in_place or self._first.unit != "row":
            source = reading.as_one(self._unprepared(self._shards))
        else:
            stored = self._stored_rows(self._shards)
            source = self._sliced_as_one(stored)
            gaps = None if hook(preparer.task, "prepare") else _first_gaps(self._shards, stored)
        if not len(source):
            cause = "the task's `prepare` left no examples of" if parts else "there are no examples in"
            raise ConfigError(f"{cause} {self.name}.")
        opened = self._opened.values()
        is_cache_remote = paths.has_latency(self._root) and not all(rows.is_in_memory for rows in opened)
        return Examples(
            source,
            unreadable=[problem for rows in opened for problem in rows.entry.index["unreadable"]],
            first_gaps=gaps,
            has_latency=is_cache_remote or (self._first.is_remote and self._first.is_in_place),
        )

    @functools.cached_property
    def _shards(self) -> list[Dataset]:
        """The shards that the slice reaches, each with its own share of it."""
        if self._located.bounds == WHOLE:
            return self._all
        sizes = [count["units"] for count in self._counts.values()]
        wanted = slice_range(self._located.bounds, self._first.unit, sum(sizes))
        if not wanted:
            raise ConfigError(f"{self.name} has no examples: without the slice it has {sum(sizes)}.")
        shards = []
        for shard, size, end in zip(self._all, sizes, itertools.accumulate(sizes), strict=True):
            offset = end - size
            start = max(wanted.start - offset, 0)
            stop = min(wanted.stop - offset, size)
            if size > 0 and stop - start == size:
                shards.append(shard)
            elif start < stop:
                located = dataclasses.replace(shard.located, bounds=(str(start), str(stop)))
                shards.append(Dataset(located, self.config, self._numbering))
        return shards

    @functools.cached_property
    def _counts(self) -> dict[str, Record]:
        """The rows and the units of each whole shard, by its name."""
        if self._first.with_index:
            lengths = map(len, self._stored_rows(self._all))
            records = [{"rows": length, "units": length} for length in lengths]
        else:
            records = self._counting.records()
        return {shard.name: record for shard, record in zip(self._all, records, strict=True)}

    def _row_counts(self) -> list[int]:
        return [
            self._counts[shard.name]["rows"] if shard.located.bounds == WHOLE else len(shard.raw)
            for shard in self._shards
        ]

    def _is_prepared(self, preparer: Preparer, *, train: bool) -> bool:
        """Returns whether `prepare` has to see each shard. A recipe treats all alike, so the first tells for all."""
        if not hook(preparer.task, "prepare"):
            return False
        if not (preparer.treats_shards_alike and self._first.is_in_place):
            return True
        rows = self._shards[0].raw
        return rows.is_empty() or preparer.task.prepare(rows, train=train) is not rows

    def _prepared(self, preparer: Preparer, *, train: bool) -> list[Source | None]:
        """Returns each shard's prepared rows, or None where `prepare` gives the shard back."""
        shards = self._shards
        if self._first.with_index:
            self._storing(self._all).records()
        with preparer.timed():
            results = self._open(self._preparing(preparer, train=train), shards, lambda shard: shard.where_in_raw)
        parts: list[Source | None] = []
        for shard, result in zip(shards, results, strict=True):
            if isinstance(result, StoredRows):
                parts.append(result)
            elif result == stages.UNCHANGED:
                parts.append(None)
            else:
                parts.append(preparer.uncached(shard, train=train))
        return parts

    def _unprepared(self, shards: list[Dataset]) -> list[Source]:
        if not shards:
            return []
        if self._first.kind == "tokens":
            return [shard.located.read(tokens=self._counts[shard.name]["units"]) for shard in shards]
        stored = self._stored_rows(shards)
        return [shard.selected(shard.with_index(rows)) for shard, rows in zip(shards, stored, strict=True)]

    def _stored_rows(self, shards: list[Dataset]) -> list[Source]:
        """Returns each shard's decoded rows, or its index."""
        results = self._open(self._storing(shards), shards, lambda shard: shard.where_in_file)
        return [
            result if isinstance(result, StoredRows) else shard.unstored()
            for shard, result in zip(shards, results, strict=True)
        ]

    def _sliced_as_one(self, stored: list[Source]) -> Source:
        """Joins the shards and only then slices them, so that they give just what one file would."""
        whole = reading.as_one(stored)
        start = slice_range(self._shards[0].located.bounds, "row", len(stored[0])).start
        left_out = len(stored[-1]) - slice_range(self._shards[-1].located.bounds, "row", len(stored[-1])).stop
        part = whole.part(range(start, len(whole) - left_out)) if start or left_out else whole
        return labels.renumbered(part, self._numbering)

    def _open(
        self, catalog: Catalog, shards: list[Dataset], where: Callable[[Dataset], reading.Where]
    ) -> list[StoredRows | Record]:
        """Returns each shard's rows, or its record if it has no entry. Small data is checked, and repaired, now."""
        options = reading.Options(self.config.max_cache_bytes, catalog.file)
        discarded = set()
        while True:
            results: list[StoredRows | Record] = []
            for shard, record in zip(shards, catalog.records(), strict=True):
                if "entry" in record:
                    entry = Entry(self._root / record["entry"], record["index"])
                    results.append(StoredRows(entry, shard.name, where(shard), options))
                else:
                    results.append(record)
            stored = [result for result in results if isinstance(result, StoredRows)]
            try:
                reading.load_if_small(stored)
            except reading.DamagedError as error:
                folder = error.rows.entry.folder
                if folder in discarded:
                    raise ConfigError(f"{folder} is damaged ({error}), and cannot be replaced. Delete it.") from None
                discarded.add(folder)
                error.rows.discard()
                slots.say_damaged(error.rows.name, folder, error)
            else:
                self._opened |= {rows.entry.folder.name: rows for rows in stored}
                return results

    @functools.cached_property
    def _counting(self) -> Catalog:
        shard_names = [names.name_for(shard.identity, "count") for shard in self._located.shards if shard.identity]
        return self._catalog(stages.Counting({}, self._has_workers), self._all, shard_names)

    def _storing(self, shards: list[Dataset]) -> Catalog:
        stage = stages.Storing(self._all[0].file_class_names, self._has_workers)
        return self._catalog(stage, shards, [shard.stored_name for shard in shards])

    def _preparing(self, preparer: Preparer, *, train: bool) -> Catalog:
        uses_workers = self._has_workers and not preparer.task._prepares_on_devices()
        stage = stages.Preparing(self._all[0].file_class_names, uses_workers, preparer, train)
        shard_names = preparer.prepared_names([shard.raw_identity for shard in self._shards], train=train)
        return self._catalog(stage, self._shards, shard_names, preparer.name_for)

    def _catalog(
        self, stage: Stage, shards: list[Dataset], shard_names: list[str], name_for: Callable[..., str] = names.name_for
    ) -> Catalog:
        name = name_for(self._identity, shard_names)
        catalog = Catalog(self.name, name, stage, shards, shard_names, self.config)
        self.leases.append(catalog.lease)
        return catalog

    @property
    def _has_workers(self) -> bool:
        return not self._located.address.startswith("memory://")  # Those files exist only in this process.


def _first_gaps(shards: list[Dataset], stored: list[Source]) -> Gaps:
    """Returns each field's first row without numbers, where other rows of the same or another shard have some."""
    if not all(isinstance(rows, StoredRows) for rows in stored):
        return {}
    parts: Any = stored
    numeric = {path for rows in parts for path in rows.types}
    gaps: Gaps = {}
    start = 0
    for shard, rows in zip(shards, parts, strict=True):
        if len(rows):
            here = dict.fromkeys(numeric - rows.types.keys(), 0) | shard.gaps_in(rows)
            gaps = {path: start + row for path, row in here.items()} | gaps
        start += len(slice_range(shard.located.bounds, "row", len(rows)))
    return gaps


class _OpenedAsNeeded(Sequence[Source]):
    """The shards' own rows. Only a few stay open, since each may hold a temporary file or a row group."""

    def __init__(self, shards: list[Dataset]) -> None:
        self._shards = shards
        self._opened = functools.lru_cache(_OPEN_AT_ONCE)(self._open)

    def __len__(self) -> int:
        return len(self._shards)

    def __getitem__(self, number: Any) -> Any:
        return self._opened(number)

    def _open(self, number: int) -> Source:
        shard = self._shards[number]
        return shard.selected(shard.located.read())
