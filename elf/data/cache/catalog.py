"""Brings every shard of a data set through one stage, such as `prepare`, and lists the results in one file.

Each shard's result is stored by itself, so a kill loses only those that were being made, and machines can share the
work. The list, called a catalog, is what lets a later start skip a look at each of them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from elf import console
from elf.data.cache import remarks, space, values
from elf.data.cache.building import Builder, Job, Record, Stage
from elf.data.config import DataConfig
from elf.errors import warn
from elf.storage import files
from elf.storage.access import in_parallel


class Part(NamedTuple):
    """Every `total`th shard, from the one with this number on."""

    number: int = 0
    total: int = 1


class Catalog:
    def __init__(
        self, source: str, name: str, stage: Stage, shards: Sequence[Any], names: list[str], config: DataConfig
    ) -> None:
        """`source` is for messages. `name` is the catalog's own in the cache, and `names` are those of the results."""
        self.file = config.cache_root / f"{name}.json"
        self.lease = space.Lease(config.cache_root, [name, *names])
        self._source = source
        self._name = name
        self._stage = stage
        self._shards = shards
        self._names = names
        self._config = config

    def records(self) -> list[Record]:
        """Returns the result of every shard, after making those that are missing."""
        stored = self._stored()
        if not stored:
            stored = _condensed(self._gather(range(len(self._shards))))
            if not any("not_cached" in record for record in stored["records"]):  # The next start may find room.
                values.remember(self.file, stored)
        remarks.repeat(stored["warnings"])
        return stored["records"]

    def build_part(self, part: Part) -> list[Record]:
        """Makes the missing results of one part, and returns all of that part's."""
        numbers = range(part.number, len(self._shards), part.total)
        stored = self._stored()
        return [stored["records"][number] for number in numbers] if stored else self._gather(numbers)

    def _stored(self) -> Any:
        """Returns the stored catalog, or None if it is missing, or lists an entry that is gone."""
        stored = values.recall(self.file)
        if not stored:
            return None
        needed = {record["entry"] for record in stored["records"] if "entry" in record}
        if needed and not needed <= files.names_in(self.file.parent):
            return None
        return stored

    def _gather(self, numbers: range) -> list[Record]:
        """Returns the results of the shards with these numbers, and builds those that are missing."""
        found = in_parallel(lambda number: self._stage.find(self._shards[number], self._names[number]), numbers)
        missing = [number for number, record in zip(numbers, found, strict=True) if record is None]
        if not missing:
            return found
        console.say(f"{self._stage.verb} {len(missing):,} of the {len(self._shards):,} shards of {self._source}.")
        config = self._config
        jobs = [Job(self._shards[number], self._names[number]) for number in missing]
        with space.making_room(config.cache_root, config.max_cache_bytes, [self._name, *self._names]):
            built = Builder(self._stage, jobs, config.cores).run()
        if reasons := [record["not_cached"] for record in built if "not_cached" in record]:
            warn(
                f"{len(reasons):,} of the {len(self._shards):,} shards of {self._source} are not cached in "
                f"{config.cache_root}, so they are read as they are needed, which is slow. For the first, "
                f"{reasons[0]}. See data.cache_dir."
            )
        in_order = iter(built)
        return [next(in_order) if record is None else record for record in found]


def _condensed(records: list[Record]) -> dict[str, Any]:
    """Returns the content of a catalog. The shards' notes are much alike, so they are kept only once."""
    warnings: dict[str, None] = {}
    for record in records:
        notes = record["index"].pop("notes") if "index" in record else record.pop("notes", {})
        warnings |= dict.fromkeys(notes.get("warnings", ()))
    return {"records": records, "warnings": list(warnings)}
