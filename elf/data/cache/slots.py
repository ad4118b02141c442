"""A slot is the place of one entry. It gives the entry's rows, building them if need be, or else does without."""

import contextlib
import dataclasses
import tempfile
from pathlib import Path

from elf import console
from elf.data.bad_examples import BadExampleError, Tolerant
from elf.data.cache import entries, reading
from elf.data.cache.encoding import UncacheableError
from elf.data.cache.entries import Entry, Work
from elf.data.cache.reading import DamagedError, StoredRows
from elf.data.source import Columns, Content, Source, as_array, map_fields
from elf.errors import ConfigError, warn
from elf.storage import files, paths
from elf.task import Batch


@dataclasses.dataclass(frozen=True)
class Slot:
    folder: Path
    name: str
    """The data's name in messages."""
    where: reading.Where
    """Names a row of the source that the entry is made from."""
    options: reading.Options = dataclasses.field(default_factory=reading.Options)

    def rows_of(self, entry: Entry) -> StoredRows:
        """Returns the entry's rows, of which nothing has been checked or read."""
        return StoredRows(entry, self.name, self.where, self.options)

    def read(self) -> StoredRows | None:
        """Returns the rows, or None if they are missing, damaged or unreadable. `write` deals with all three."""
        if entry := entries.find(self.folder):
            with contextlib.suppress(ConfigError, DamagedError):
                return self._opened(entry)
        return None

    def write(self, work: Work) -> Source:
        """Stores the examples and returns the cached copy. If they cannot be stored, it warns and does without."""
        try:
            with files.building_lock(self.folder):  # Another run may be building the same entry.
                if (cached := self._read_unless_damaged()) is not None:
                    return cached
                entry = self._build(work)
        except (OSError, UncacheableError) as error:
            _raise_if_from_reading(error)
            # A read-only cache cannot be locked, but it may already hold the entry.
            if isinstance(error, OSError) and (cached := self.read()) is not None:
                return cached
            where = self.folder.parent
            warn(f"{self.name} is not cached in {where}, so it is read as it is needed: {error}. See data.cache_dir.")
            return self.without_entry(work)
        return self._opened(entry)

    def write_shard(self, work: Work) -> Entry:
        """Like `write`, but it opens nothing. It raises an UncacheableError for rows that cannot be stored."""
        try:
            with files.building_lock(self.folder):
                return entries.find(self.folder) or self._build(work)
        except OSError as error:
            _raise_if_from_reading(error)
            problem = f"cannot cache {self.name} in {self.folder.parent}: {error.strerror}. Shards need a cache."
            raise ConfigError(f"{problem} Set data.cache_dir to a place with room, or to a bucket.") from None

    def without_entry(self, work: Work) -> Source:
        """Returns the examples with the types that the cache would give them."""
        if not isinstance(work.examples, Source):
            with tempfile.TemporaryDirectory(prefix="elf-") as temporary:
                slot = dataclasses.replace(self, folder=Path(temporary, "examples"))
                rows = slot.rows_of(slot._build(work))
                rows.load()  # A mapped file stays readable after it is deleted.
                return rows
        if isinstance(work.examples, Columns) and work.examples.is_even:
            return work.examples
        return _Uncached(work.examples, work.source)

    def _opened(self, entry: Entry) -> StoredRows:
        rows = self.rows_of(entry)
        reading.load_if_small([rows])
        return rows

    def _read_unless_damaged(self) -> StoredRows | None:
        """Returns None if the entry must be built. One that the machine cannot read is not built again."""
        try:
            return self._opened(entries.read(self.folder))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ConfigError as error:
            if paths.has_latency(self.folder):  # Doing without a bucket's cache would be far too slow.
                raise
            raise UncacheableError(error.problem.partition(". ")[0]) from None
        except (ValueError, DamagedError) as error:
            say_damaged(self.name, self.folder, error)
            return None

    def _build(self, work: Work) -> Entry:
        try:
            return entries.build(self.folder, work)
        except (OSError, UncacheableError) as error:
            if isinstance(work.examples, Source):
                raise
            # A stream cannot be read again, so there is nothing to fall back on.
            where = self.folder.parent
            raise ConfigError(f"cannot store the result of `prepare` for {self.name} in {where}: {error}.") from None


def say_damaged(name: str, folder: Path, error: Exception) -> None:
    console.say(f"The cached copy of {name} in {folder} is damaged ({error}), so it is built again.")


def _raise_if_from_reading(error: Exception) -> None:
    if hasattr(error, "__notes__"):  # The error came from reading an example, so the cache is not at fault.
        raise error


class _Uncached(Source):
    def __init__(self, examples: Source, source: Source) -> None:
        """The examples are made from the source's rows as they are read, or they are the source itself."""
        self._examples = examples
        self._source = source
        self.class_names = examples.class_names
        self.is_one_text = source.is_one_text

    def __len__(self) -> int:
        return len(self._examples)

    def example(self, index: int) -> Batch:
        example, origin = entries.traced(self._examples, self._source, index)
        if isinstance(self._source, Tolerant) and origin in self._source.rejected:
            raise BadExampleError(self._source.rejected[origin])
        return map_fields(as_array, example)

    def contents(self, rows: range) -> list[Content] | None:
        return self._examples.contents(rows)

    def where(self, index: int) -> str:
        return self._examples.where(index)
