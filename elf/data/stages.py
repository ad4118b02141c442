"""The three things that are done to each shard: counting its rows, storing them or their index, and preparing them."""

import dataclasses

from elf.data.cache import entries, keys, remarks, values
from elf.data.cache.building import Record
from elf.data.cache.encoding import UncacheableError
from elf.data.cache.entries import Entry
from elf.data.dataset import Dataset
from elf.data.preparing import Preparer
from elf.data.source import ClassNames
from elf.errors import ConfigError, listing

UNCHANGED: Record = {"unchanged": True}
"""`prepare` gave the shard back as it is."""


@dataclasses.dataclass(frozen=True)
class _Stage:
    class_names: ClassNames
    """The class names of the first shard. All shards must have the same."""
    uses_workers: bool

    def settings(self) -> dict[str, str]:
        return {}

    def _opened(self, shard: Dataset) -> Dataset:
        """Returns a copy to read from, so that what it opens is let go afterwards."""
        copy = Dataset(shard.located, shard.config, shard.numbering)
        self._check_classes(copy.name, copy.file_class_names)
        return copy

    def _check_classes(self, shard: str, found: ClassNames) -> None:
        for field in found.keys() | self.class_names.keys():
            here, first = found.get(field, ()), self.class_names.get(field, ())
            if here != first:
                raise ConfigError(
                    f"the classes of {field!r} in {shard} ({listing(here) or 'none'}) are not those of the first "
                    f"shard ({listing(first) or 'none'}). Write all shards with the same features."
                )


class Counting(_Stage):
    verb = "Counting the rows in"

    def find(self, shard: Dataset, name: str) -> Record | None:
        """Returns the count, unless that takes reading a text to its end. Other files have it in their header."""
        if shard.located.is_text:
            return values.recall(shard.config.cache_root / f"{name}.json")
        return self._count(shard)

    def build(self, shard: Dataset, name: str) -> Record:
        with remarks.recording(shows=False):  # The later stages read the file too, and keep its warnings.
            record = self._count(shard)
        values.remember(shard.config.cache_root / f"{name}.json", record)
        return record

    def _count(self, shard: Dataset) -> Record:
        rows = shard.located.read()
        return {"rows": len(rows), "units": rows.units}


class Storing(_Stage):
    verb = "Caching"

    def find(self, shard: Dataset, name: str) -> Record | None:
        entry = entries.find(shard.stored_slot.folder)
        return _record_of(entry) if entry else None

    def build(self, shard: Dataset, name: str) -> Record:
        shard = self._opened(shard)
        try:
            with shard.storing() as work:
                return _record_of(shard.stored_slot.write_shard(work))
        except UncacheableError as error:
            return {"not_cached": str(error)}


@dataclasses.dataclass(frozen=True)
class Preparing(_Stage):
    preparer: Preparer
    train: bool
    verb = "Preparing"

    def settings(self) -> dict[str, str]:
        return keys.user_globals()  # A worker imports the modules anew, so it lacks what the program has set since.

    def find(self, shard: Dataset, name: str) -> Record | None:
        entry = entries.find(shard.prepared_slot(name).folder)
        if entry and entry.index["notes"]["changes"]:
            entry.discard()  # It was made when the shard stood alone, by a `prepare` that changes the task.
            return None
        return _record_of(entry) if entry else None

    def build(self, shard: Dataset, name: str) -> Record:
        shard = self._opened(shard)
        slot = shard.prepared_slot(name)
        try:
            # Another machine may have got here first.
            entry = entries.find(slot.folder) or self.preparer.prepare_shard(shard, slot, train=self.train)
        except UncacheableError as error:
            return {"not_cached": str(error)}
        return _record_of(entry) if entry else dict(UNCHANGED)


def _record_of(entry: Entry) -> Record:
    return {"entry": entry.folder.name, "index": entry.index}
