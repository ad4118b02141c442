"""Turns the shards of a source into a run's examples, through the slice, the cache and the task's `prepare`.

Each shard goes through the cache by itself, and a start opens none of them before it reads it.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from elf.data import labels
from elf.data.bad_examples import tolerant
from elf.data.cache import reading, store
from elf.data.cache.catalog import Catalog, Job, Part, Record, Stage
from elf.data.cache.reading import StoredRows
from elf.data.cache.store import Identity
from elf.data.config import DataConfig
from elf.data.preparing import Preparer, Preparing
from elf.data.shards import WHOLE, Bounds, Counting, Shard, ShardRows, ShardSet, Storing, slice_range
from elf.data.source import ClassNames, Gaps, Source
from elf.data.wrappers import Joined
from elf.errors import ConfigError
from elf.storage import paths
from elf.task import hook

_OPEN_AT_ONCE = 8


class Examples(NamedTuple):
    """A data set's rows, ready to load."""

    source: Source
    unreadable: Sequence[str] = ()
    """Why some rows were skipped or masked when they were cached."""
    first_gaps: Gaps | None = None
    has_latency: bool = False
    """Whether reading a row means waiting for a remote store."""


class Dataset:
    """One source of a run, with one shard or many."""

    def __init__(self, found: ShardSet, config: DataConfig, numbering: ClassNames | None = None) -> None:
        """`numbering` has the class names by which the run numbers labels, if they may not be this source's own."""
        self.name = found.name
        self.leases: list[store.Lease] = []
        """They keep this data's entries from being evicted."""
        self._found = found
        self._config = config
        self._numbering = numbering or {}
        self._first = found.shards[0]
        self._all = [ShardRows(shard, config, self._numbering) for shard in found.shards]
        self._entries: dict[Path, StoredRows] = {}
        """The entries that have been opened, by their folders."""
        self.class_names = labels.renumbered_names(self._first.class_names, self._numbering)
        self.is_sharded = len(found.shards) > 1
        self.is_from_python = self._first.kind == "python"

    def renumbered(self, numbering: ClassNames) -> "Dataset":
        return self if numbering == self.class_names else Dataset(self._found, self._config, numbering)

    @property
    def shards(self) -> list[Shard]:
        """The shards that the slice reaches, each with its own share of it."""
        return [rows.shard for rows in self._selected]

    @functools.cached_property
    def raw_identity(self) -> Identity | None:
        """What the cache knows `raw` by, if it can know it at all."""
        if not self._first.identity:
            return self._selected[0].identity
        identities = [shard.identity for shard in self._found.shards if shard.identity]
        stamps = store.digest([(identity.address, identity.stamp) for identity in identities])
        choices = self._first.identity.reading, self._found.bounds, sorted(self._numbering.items())
        # The address must be no shard's own. Another stamp there would make that shard's entry look out of date.
        return Identity(f"all of {self._found.address}", stamps, choices)

    @functools.cached_property
    def raw(self) -> Source:
        """The examples as the files hold them. They are not cached yet, since `prepare` may make them far smaller."""
        limit = self._config.max_bad_examples
        if self._first.is_in_place:
            rows = tolerant(reading.as_one(self._unprepared(self._selected)), limit)
        elif len(self._selected) == 1:
            rows = self._selected[0].raw
        else:
            rows = tolerant(Joined(_OpenedAsNeeded(self._selected), self._row_counts, self.class_names), limit)
        if not self._first.is_remote and rows.is_empty():  # `describe` may not need to download anything.
            raise ConfigError(f"{self.name} has no examples.")
        return rows

    def examples(self, preparer: Preparer, *, train: bool) -> Examples:
        prepared = self._prepared(preparer, train=train) if hook(preparer.task, "prepare") else []
        is_prepared = any(part is not None for part in prepared)
        gaps = None
        if is_prepared:
            given_back = [shard for shard, part in zip(self._selected, prepared, strict=True) if part is None]
            unchanged = iter(self._unprepared(given_back))
            source = reading.as_one([next(unchanged) if part is None else part for part in prepared])
        elif self._is_read_itself or self._first.unit != "row":
            source = reading.as_one(self._unprepared(self._selected))
        else:
            stored = self._stored(self._selected)
            source = self._sliced_as_one(stored)
            gaps = None if prepared else _first_gaps(self.shards, stored)
        if not len(source):
            if is_prepared and not self.raw.is_empty():
                raise ConfigError(f"the task's `prepare` left no examples of {self.name}.")
            raise ConfigError(f"{self.name} has no examples.")
        self._note_entries(prepared)
        entries = self._entries.values()
        reads_files = self._is_read_itself and not (prepared and all(part is not None for part in prepared))
        reads_cache = not all(rows.is_in_memory for rows in entries)
        has_remote_cache = reads_cache and paths.has_latency(self._config.cache_root)
        return Examples(
            source,
            unreadable=[problem for rows in entries for problem in rows.entry.index["unreadable"]],
            first_gaps=gaps,
            has_latency=has_remote_cache or (reads_files and self._first.is_remote),
        )

    def index_part(self, part: Part) -> None:
        """Does a part of the work that has to come before `describe`. Machines share out the parts."""
        if self._first.with_index:
            self._storing(self._all).build_part(part)
        elif self._needs_counts:
            self._counting.build_part(part)

    def prepare_part(self, preparer: Preparer, part: Part, *, train: bool) -> int:
        """Does a part of the work of `examples`, and returns how many shards that part has."""
        own = self._selected[part.number :: part.total]
        unchanged = own
        if hook(preparer.task, "prepare"):
            catalog, _, _ = self._preparing(preparer, train=train)
            with preparer.timed():
                records = catalog.build_part(part)
            unchanged = [shard for shard, record in zip(own, records, strict=True) if "unchanged" in record]
        if unchanged and not self._is_read_itself:
            self._storing(unchanged).build_part(Part())
        return len(own)

    @property
    def _is_read_itself(self) -> bool:
        """Whether the cache holds no copy of the unprepared rows."""
        return self._first.is_in_place or not self._first.identity

    @property
    def _needs_counts(self) -> bool:
        """Whether a slice has to be shared out among the shards. A single shard takes it as it is written."""
        return self.is_sharded and self._found.bounds != WHOLE

    @functools.cached_property
    def _selected(self) -> list[ShardRows]:
        """The shards that the slice reaches, each with its own share of it."""
        if self._found.bounds == WHOLE:
            return self._all
        if not self._needs_counts:
            return [self._share(dataclasses.replace(self._first, name=self.name), self._found.bounds)]
        sizes = [count["units"] for count in self._counts.values()]
        wanted = slice_range(self._found.bounds, self._first.unit, sum(sizes))
        if not wanted:
            raise ConfigError(f"{self.name} has no examples: without the slice it has {sum(sizes)}.")
        selected = []
        for rows, size, end in zip(self._all, sizes, itertools.accumulate(sizes), strict=True):
            offset = end - size
            start = max(wanted.start - offset, 0)
            stop = min(wanted.stop - offset, size)
            if size > 0 and stop - start == size:
                selected.append(rows)
            elif start < stop:
                selected.append(self._share(rows.shard, (str(start), str(stop))))
        return selected

    def _share(self, shard: Shard, bounds: Bounds) -> ShardRows:
        return ShardRows(dataclasses.replace(shard, bounds=bounds), self._config, self._numbering)

    @functools.cached_property
    def _counts(self) -> dict[str, Record]:
        """The rows and the units of each whole shard, by the name of its count in the cache."""
        if self._first.with_index:
            records = [{"rows": length, "units": length} for length in map(len, self._stored(self._all))]
        else:
            records = self._counting.records()
        return {rows.count_name: record for rows, record in zip(self._all, records, strict=True)}

    def _row_counts(self) -> list[int]:
        return [
            self._counts[rows.count_name]["rows"] if rows.shard.bounds == WHOLE else len(rows.raw)
            for rows in self._selected
        ]

    def _prepared(self, preparer: Preparer, *, train: bool) -> list[Source | None]:
        """Returns each shard's prepared rows, or None where `prepare` gives the shard back."""
        shards = self._selected
        if not self.raw_identity:
            with preparer.timed():
                return [preparer.prepare_uncached(shard, store.new_id(), train=train) for shard in shards]
        if self._first.with_index:
            self._storing(self._all).records()
        catalog, stage, names = self._preparing(preparer, train=train)
        with preparer.timed():
            results = catalog.open([shard.where_in_raw for shard in shards])
            return list(map(stage.examples, shards, names, results))

    def _unprepared(self, shards: list[ShardRows]) -> list[Source]:
        if not shards:
            return []
        if self._first.kind == "tokens":
            return [rows.shard.read(tokens=self._counts[rows.count_name]["units"]) for rows in shards]
        if not self._first.identity:
            return [rows.examples(rows.whole) for rows in shards]
        return list(map(ShardRows.examples, shards, self._stored(shards)))

    def _stored(self, shards: list[ShardRows]) -> list[Source]:
        """Returns each shard's decoded rows, or its index."""
        results = self._storing(shards).open([shard.where_in_file for shard in shards])
        stored = [shard.unstored() if rows is None else rows for shard, (_, rows) in zip(shards, results, strict=True)]
        self._note_entries(stored)
        return stored

    def _note_entries(self, parts: Sequence[Source | None]) -> None:
        self._entries |= {part.entry.folder: part for part in parts if isinstance(part, StoredRows)}

    def _sliced_as_one(self, stored: list[Source]) -> Source:
        """Joins the shards and only then slices them, so that they give just what one file would."""
        whole = reading.as_one(stored)
        start = self._selected[0].shard.rows_within(len(stored[0])).start
        left_out = len(stored[-1]) - self._selected[-1].shard.rows_within(len(stored[-1])).stop
        part = whole.part(range(start, len(whole) - left_out)) if start or left_out else whole
        return labels.renumbered(part, self._numbering)

    @functools.cached_property
    def _counting(self) -> Catalog:
        names = [rows.count_name for rows in self._all]
        return self._catalog(Counting(self._has_workers), self._all, names, store.name_for)

    def _storing(self, shards: list[ShardRows]) -> Catalog:
        stage = Storing(self._has_workers, is_alone=not self.is_sharded)
        return self._catalog(stage, shards, [shard.stored_name for shard in shards], store.name_for)

    def _preparing(self, preparer: Preparer, *, train: bool) -> tuple[Catalog, Preparing, list[str]]:
        """Returns the catalog, its stage, and the name of each shard's result."""
        uses_workers = self._has_workers and not preparer.task.prepares_on_devices()
        stage = Preparing(uses_workers, not self.is_sharded, preparer, train)
        names = preparer.prepared_names(self._selected, train=train)
        return self._catalog(stage, self._selected, names, preparer.name_for), stage, names

    def _catalog(
        self, stage: Stage, shards: list[ShardRows], names: list[str], name_for: Callable[..., str]
    ) -> Catalog:
        name = name_for(self.raw_identity, "catalog", names)
        catalog = Catalog(self.name, name, stage, list(map(Job, shards, names)), self._config)
        self.leases.append(catalog.lease)
        return catalog

    @property
    def _has_workers(self) -> bool:
        return not self._found.address.startswith("memory://")  # Those files exist only in this process.


def _first_gaps(shards: list[Shard], stored: list[Source]) -> Gaps:
    """Returns each field's first row without numbers, where other rows of the same or another shard have some."""
    parts = [rows for rows in stored if isinstance(rows, StoredRows)]
    if len(parts) < len(stored):
        return {}
    numeric = {path for rows in parts for path in rows.types}
    gaps: Gaps = {}
    start = 0
    for shard, rows in zip(shards, parts, strict=True):
        within = shard.rows_within(len(rows))
        if within:
            never_numeric = dict.fromkeys(numeric - rows.types.keys(), start)
            own = {path: start + row - within.start for path, row in rows.first_gaps.items() if row in within}
            gaps = never_numeric | own | gaps
        start += len(within)
    return gaps


class _OpenedAsNeeded(Sequence[Source]):
    """The shards' own rows. Only a few stay open, since each may hold a temporary file or a row group."""

    def __init__(self, shards: list[ShardRows]) -> None:
        self._shards = shards
        self._opened = functools.lru_cache(_OPEN_AT_ONCE)(self._open)

    def __len__(self) -> int:
        return len(self._shards)

    def __getitem__(self, number: Any) -> Any:
        return self._opened(number)

    def _open(self, number: int) -> Source:
        shard = self._shards[number].copy()
        return shard.examples(shard.whole)
