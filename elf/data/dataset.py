"""Turns one located file or folder into a run's examples, through the cache, the slice and the task's `prepare`."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from elf.data import fingerprint, labels
from elf.data.bad_examples import tolerant
from elf.data.cache import names, reading, remarks, space
from elf.data.cache.entries import Work
from elf.data.cache.names import Identity
from elf.data.cache.reading import StoredRows
from elf.data.cache.slots import Slot
from elf.data.config import DataConfig
from elf.data.formats import json_types
from elf.data.located import WHOLE, Located, slice_range
from elf.data.preparing import Preparer
from elf.data.source import ClassNames, Gaps, Source
from elf.storage import paths
from elf.task import hook


class Examples(NamedTuple):
    """A data set's rows, ready to load."""

    source: Source
    unreadable: Sequence[str] = ()
    """Why some rows were passed over or masked when they were cached."""
    first_gaps: Gaps | None = None
    has_latency: bool = False
    """Whether reading a row means waiting for a remote store."""


class Dataset:
    """One source of a run, or one shard. Each stage is read only if it is asked for and the cache lacks it."""

    def __init__(self, located: Located, config: DataConfig, numbering: ClassNames | None = None) -> None:
        """`numbering` has the class names by which the run numbers labels, if they may not be this source's own."""
        self.name = located.name
        self.located = located
        self.config = config
        self.numbering = numbering or {}
        self.leases: list[space.Lease] = []
        """They keep this data's entries from being evicted."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.located, self.config, self.numbering)

    def renumbered(self, numbering: ClassNames) -> "Dataset":
        return self if numbering == self.class_names else Dataset(self.located, self.config, numbering)

    @functools.cached_property
    def raw(self) -> Source:
        """The examples as the files hold them. They are not cached yet, since `prepare` may make them far smaller."""
        return tolerant(self.selected(self._whole), self.config.max_bad_examples)

    @functools.cached_property
    def raw_identity(self) -> Identity | None:
        identity = self.located.identity
        if not identity and (content := fingerprint.of_whole(self.raw)):
            identity = Identity(content, None)
        if not identity:
            return None
        return identity._replace(reading=(identity.reading, self.located.bounds, sorted(self.numbering.items())))

    @property
    def is_from_python(self) -> bool:
        return self.located.kind == "python"

    @property
    def is_jsonl(self) -> bool:
        return self.located.kind == "jsonl"

    @functools.cached_property
    def class_names(self) -> ClassNames:
        if self.located.kind in ("txt", "jsonl", "tar", "tokens"):
            return {}
        if self.located.kind == "parquet":
            return labels.renumbered(self._file_rows, self.numbering).class_names
        return self.raw.class_names

    @property
    def file_class_names(self) -> ClassNames:
        """A shard's own class names. Of the formats that come in shards, only Parquet has any."""
        return self._file_rows.class_names if self.located.kind == "parquet" else {}

    def examples(self, preparer: Preparer, *, train: bool) -> Examples:
        if hook(preparer.task, "prepare") and (prepared := preparer.prepare(self, train=train)) is not None:
            return self._examples_of(prepared, reading.as_one([prepared]))
        if not self.located.identity or self.located.kind == "tokens":
            return Examples(self.selected(self._whole), has_latency=self.located.is_remote)
        stored = self.stored
        examples = self._examples_of(stored, self.selected(self.with_index(reading.as_one([stored]))))
        if self.located.is_in_place and self.located.is_remote:
            return examples._replace(has_latency=True)
        if self.located.kind not in ("jsonl", "parquet") or hook(preparer.task, "prepare"):
            return examples
        if isinstance(stored, StoredRows):
            return examples._replace(first_gaps=self.gaps_in(stored))
        return examples._replace(first_gaps=json_types.find_gaps(self.raw) if self.is_jsonl else None)

    def selected(self, whole: Source) -> Source:
        """Returns the rows within the slice, with the run's numbers for the classes."""
        return labels.renumbered(self.located.sliced(whole), self.numbering)

    def with_index(self, stored: Source) -> Source:
        """Returns the examples, given what the cache holds for them: their index, or the examples themselves."""
        return self.located.with_index(stored) if self.located.with_index else stored

    def gaps_in(self, stored: StoredRows) -> Gaps:
        """Returns the entry's first gaps that lie within the slice, counted from its start."""
        rows = slice_range(self.located.bounds, "row", len(stored))
        return {path: row - rows.start for path, row in stored.first_gaps.items() if row in rows}

    def hold(self, name: str) -> None:
        """Keeps the entry with this name from being evicted."""
        self.leases.append(space.Lease(self.config.cache_root, [name]))

    def prepared_slot(self, name: str) -> Slot:
        return Slot(self.config.cache_root / name, self.name, self.where_in_raw, self._options)

    @functools.cached_property
    def stored_name(self) -> str:
        """The name of the entry with the decoded rows, or with their index. Slices of rows share it."""
        assert self.located.identity
        bounds = WHOLE if self.located.unit == "row" else self.located.bounds
        return names.name_for(self.located.identity, "rows", bounds)

    @functools.cached_property
    def stored_slot(self) -> Slot:
        return Slot(self.config.cache_root / self.stored_name, self.name, self.where_in_file, self._options)

    @contextlib.contextmanager
    def storing(self) -> Iterator[Work]:
        """Yields the work of filling `stored_slot`, which has to be done in the block."""
        located, config = self.located, self.config
        with remarks.recording(shows=not located.is_shard) as messages:
            rows = tolerant(self._file_rows, config.max_bad_examples)
            # Only a lone, plain and local file is quick to read out of order.
            is_plain_file = not (located.is_shard or located.is_remote or located.is_compressed)
            yield Work(
                self.name,
                rows,
                rows,
                notes=lambda: {"warnings": messages},
                threads=0 if located.is_shard else config.threads,
                max_bytes=config.max_cache_bytes,
                may_pack=located.kind == "parquet" or (self.is_jsonl and not is_plain_file),
            )

    def where_in_file(self, index: int) -> str:
        where = self.located.where or self._file_rows.where
        return where(index)

    def where_in_raw(self, index: int) -> str:
        return self.raw.where(index)

    @functools.cached_property
    def _file_rows(self) -> Source:
        return self.located.read()

    @functools.cached_property
    def _cached(self) -> StoredRows | None:
        self.hold(self.stored_name)
        return self.stored_slot.read()

    @functools.cached_property
    def stored(self) -> Source:
        """The decoded rows or their index, from the cache if it can hold them."""
        if self._cached is not None:
            remarks.repeat(self._cached.entry.index["notes"]["warnings"])
            return self._cached
        self.located.sliced(self._file_rows)  # A slice that does not fit is refused before any long work.
        with self.storing() as work:
            if self.located.is_shard:  # The catalog makes room for all shards at once.
                return self.stored_slot.write(work)
            with space.making_room(self.config.cache_root, self.config.max_cache_bytes, [self.stored_name]):
                return self.stored_slot.write(work)

    def unstored(self) -> Source:
        """Returns what `stored` would, for a shard that the cache cannot hold."""
        rows = tolerant(self._file_rows, self.config.max_bad_examples)
        return self.stored_slot.without_entry(Work(self.name, rows, rows))

    @functools.cached_property
    def _whole(self) -> Source:
        """The examples before `selected`. They come from the cache if it already has them and may stand in."""
        located = self.located
        if located.with_index:
            return located.with_index(reading.as_one([self.stored]))
        is_read_itself = located.is_text or located.is_shard or located.kind == "tokens" or not located.identity
        if is_read_itself or self._cached is None:
            return self._file_rows
        return reading.as_one([self._cached])

    @property
    def _options(self) -> reading.Options:
        return reading.Options(self.config.max_cache_bytes)

    def _examples_of(self, stored: Source, source: Source) -> Examples:
        if not isinstance(stored, StoredRows):
            return Examples(source)
        has_latency = not stored.is_in_memory and paths.has_latency(self.config.cache_root)
        return Examples(source, stored.entry.index["unreadable"], has_latency=has_latency)
