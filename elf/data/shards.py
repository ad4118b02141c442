"""Shards: the files of a source, the slice of their rows, and which names in a glob or a folder are shards.

The rows of one shard, and the stages that count them and store them in the cache. Worker processes run these.
"""

import abc
import collections
import dataclasses
import functools
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import bracex
from wcmatch import glob

from elf.data import fingerprint, labels
from elf.data.bad_examples import tolerant
from elf.data.cache import entries, reading, store
from elf.data.cache.catalog import Record, record_of
from elf.data.cache.entries import UncacheableError, Work
from elf.data.cache.reading import StoredRows
from elf.data.cache.store import Identity
from elf.data.config import DataConfig
from elf.data.formats import images
from elf.data.source import ClassNames, Source, Wrapper
from elf.errors import ConfigError, listing, warn
from elf.storage.datafiles import DataFile, Place
from elf.storage.staging import CODECS
from elf.task import Batch

Bounds = tuple[str | None, str | None]
"""The start and the stop of a slice as they were written, such as "100" or "90%"."""
WHOLE: Bounds = (None, None)

_UNITS = {"txt": "character", "tokens": "token"}
_CHECKED_FOR_A_ROW = 4
_KINDS = {
    ".jsonl": "jsonl",
    ".txt": "txt",
    ".parquet": "parquet",
    ".tar": "tar",
    ".bin": "tokens",
    ".npy": "tokens",
    ".npz": "npz",
}
_COMPRESSED_KINDS = {".jsonl": "jsonl", ".json": "jsonl", ".txt": "txt"}  # C4 and Dolma name JSON lines .json.gz.
_SUFFIXES = re.compile(rf"(.*?)(\.\w+)?({'|'.join(map(re.escape, CODECS))})?", re.DOTALL)
_STRAY = re.compile(r"(.*/)?(_.*|.*\.(crc|md|json|ya?ml)|(readme|licen[cs]e|notice)(\.txt|\.rst)?)", re.IGNORECASE)
_PACKED_ENDING = re.compile(r"\.(7z|br|bz2|gz|lz4|xz|zip|zstd?)$", re.IGNORECASE)
_MAGIC = re.compile(r"[*?\[{]")
_MOST_ALTERNATIVES = 10**6


class Origin(NamedTuple):
    """A file that a shard takes rows from, or the function that gives them."""

    address: str
    stamp: object = None
    """A value that is the same under every name of the file, and that is known without asking the disk again."""
    rows: range | None = None
    """The rows that a TFDS split takes from the file."""


@dataclasses.dataclass(frozen=True)
class Shard:
    """One file that has been found and not yet read. A TFDS split, a table, images or Python data are one shard too."""

    name: str
    kind: str
    """It is python, tfds, table, images, npz, jsonl, txt, parquet, tar or tokens."""
    reader: Callable[..., Source]
    """Opens all the rows. Where there is `with_index`, it gives the rows of the index."""
    identity: Identity | None = None
    """It is None for Python data without a `cache_key`, which is never decoded into the cache."""
    bounds: Bounds = WHOLE
    class_names: ClassNames = dataclasses.field(default_factory=dict)
    """The class names that its rows must have. Among several files, they are those of the first."""
    origins: Sequence[Origin] = ()
    """A folder of images has one for each row."""
    size: int = 0
    """The bytes of a single file."""
    is_remote: bool = False
    with_index: Callable[[Source], Source] | None = None
    """For a file that is read in place, it gives the examples once the index is cached."""
    where: Callable[[int], str] | None = None
    """Names a row without opening the data. For a text file that is not possible."""
    watched: Sequence[DataFile] = ()
    """Local files that `reader` opens by their paths, so that they cannot check themselves. Images are in row order."""

    @property
    def is_in_place(self) -> bool:
        """Whether training reads the file itself, and not a copy of its rows in the cache."""
        return self.kind == "tokens" or self.with_index is not None

    @property
    def unit(self) -> str:
        """What a slice counts."""
        return _UNITS.get(self.kind, "row")

    def read(self, **options: Any) -> Source:
        """Opens the data. A text or a file of tokens is already sliced, and anything else is left to `sliced`."""
        if self.unit != "row" and self.bounds != WHOLE:
            options["choose"] = functools.partial(slice_range, self.bounds, self.unit)
        if self.kind == "images":
            return _Watched(self.reader(), self.watched, 1) if self.watched else self.reader()
        try:
            source = self.reader(**options)
        finally:
            for file in self.watched:
                file.check_unchanged()
        if self.kind == "parquet":
            self._check_classes(source.class_names)
        is_read_later = self.kind in ("table", "tfds")
        return _Watched(source, self.watched, _CHECKED_FOR_A_ROW) if self.watched and is_read_later else source

    def sliced(self, source: Source) -> Source:
        """Returns the rows of the source that lie within `bounds`."""
        if self.unit != "row" or self.bounds == WHOLE:
            return source
        rows = self.rows_within(len(source))
        return source if len(rows) == len(source) else source.part(rows)

    def rows_within(self, length: int) -> range:
        """Returns the rows that lie within `bounds`, for a shard with this many."""
        rows = slice_range(self.bounds, "row", length)
        if not rows and self.bounds != WHOLE:
            raise ConfigError(f"{self.name} has no examples: without the slice it has {length}.")
        return rows

    def _check_classes(self, found: ClassNames) -> None:
        for field in found.keys() | self.class_names.keys():
            here, first = found.get(field, ()), self.class_names.get(field, ())
            if here != first:
                raise ConfigError(
                    f"the classes of {field!r} in {self.name} ({listing(here) or 'none'}) are not those of the first "
                    f"shard ({listing(first) or 'none'}). Write all shards with the same features."
                )


@dataclasses.dataclass(frozen=True)
class ShardSet:
    """What a source string names: one or more shards of one kind, in the order of their names, and a slice of them."""

    name: str
    address: str
    """The file, the glob or the folder."""
    shards: Sequence[Shard]
    bounds: Bounds = WHOLE


class _Watched(Wrapper):
    """Each row checks a few of the files, from the one with its own number on. A batch thus covers very many."""

    def __init__(self, source: Source, files: Sequence[DataFile], files_a_row: int) -> None:
        super().__init__(source)
        self._files = files
        self._files_a_row = min(files_a_row, len(files))

    def example(self, index: int) -> Batch:
        self._check(index)  # Reading a mapped file that has become shorter would kill the process.
        try:
            return self.inner.example(index)
        finally:
            self._check(index)

    def _check(self, index: int) -> None:
        for number in range(index * self._files_a_row, (index + 1) * self._files_a_row):
            self._files[number % len(self._files)].check_unchanged()


def slice_range(bounds: Bounds, unit: str, length: int) -> range:
    """Returns the indices that a slice selects among `length` items. `unit` names an item in messages."""
    start, stop = (_bound_index(bound, unit, length) for bound in bounds)
    return range(length)[start:stop]


def _bound_index(bound: str | None, unit: str, length: int) -> int | None:
    if bound is None:
        return None
    if not bound.endswith("%"):
        if abs(int(bound)) > length:
            raise ConfigError(f"the slice reaches {unit} {bound}, but there are only {length}.")
        return int(bound)
    share = Fraction(bound[:-1].strip()) / 100
    if abs(share) > 1:
        raise ConfigError(f"the slice reaches {bound}, but a percentage must be between -100% and 100%.")
    if share < 0:  # It is converted before rounding, so that [:90%] ends where [-10%:] starts.
        share += 1
    return math.floor(share * length)


def kind_of(name: str) -> str | None:
    """Returns the format of a file with this name, or None if elf does not read it."""
    _, suffix, codec = _parts(name)
    return (_COMPRESSED_KINDS if codec else _KINDS).get(suffix)


def is_shard(name: str) -> bool:
    return bool(kind_of(name)) and not _is_stray(name)


def is_glob(text: str) -> bool:
    return bool(_MAGIC.search(text))


def matching(text: str) -> dict[str, DataFile]:
    """Returns the files that a glob matches, by their relative names. Folders that exist are taken literally."""
    first, separator, rest = text.partition("::")  # Only the first part of a chain of addresses is a pattern.
    parts = first.split("/")

    def place(count: int) -> Place:
        folder = "/".join(parts[:count]) + "/" if count else "."
        return Place(folder + separator + rest)

    count = next((number for number, part in enumerate(parts) if is_glob(part)), len(parts) - 1)
    while count < len(parts) - 1 and place(count + 1).exists():
        count += 1
    pattern = "/".join(parts[count:])
    if not place(count).exists():
        return {}
    found = place(count).files_below(None if "**" in pattern else pattern.count("/") + 1)
    try:
        alternatives = bracex.expand(pattern, limit=_MOST_ALTERNATIVES)
    except bracex.ExpansionLimitException:
        raise ConfigError(f"the braces in {text!r} make over {_MOST_ALTERNATIVES:,} names. Use * instead.") from None
    named = [name for name in alternatives if not is_glob(name)]
    missing = [name for name in named if name not in found]
    if missing and len(missing) < len(named):
        raise ConfigError(f"{text!r} names files that are not there: {listing(missing)}. Add them, or narrow it.")
    patterns = [name for name in alternatives if is_glob(name)]
    matched = glob.globfilter(list(found), patterns, flags=glob.GLOBSTAR | glob.CASE, limit=0) if patterns else []
    return {name: found[name] for name in (*named, *matched) if name in found}


def is_image_folder(names: Collection[str]) -> bool:
    """Returns whether a folder with these files holds images, rather than shards.

    Captions, arrays and a table of metadata may lie beside images, and a figure may lie beside shards.
    """
    image_names = [name for name in names if images.is_image(name)]
    classes = {name.partition("/")[0] for name in image_names if "/" in name}
    beside = [name for name in names if name.partition("/")[0] not in classes and not name.startswith("metadata.")]
    kinds = [kind_of(name) for name in beside if not _is_stray(name)]
    if not classes and kinds.count("txt") > len(image_names):
        return False
    shards = [kind for kind in kinds if kind not in (None, "txt", "npz")]
    return len(classes) > 1 or len(image_names) > len(shards)


def shards_among(source: str, files: Mapping[str, DataFile], *, strict: bool) -> list[DataFile]:
    """Returns the shards in the order of their names. It warns of other files, unless they are the usual strays.

    With `strict`, a shard that would be left out because it is packed is an error.
    """
    by_kind = collections.defaultdict(list)
    for name in sorted(files, key=lambda name: unicodedata.normalize("NFC", name)):
        if not _is_stray(name):
            by_kind[kind_of(name)].append(name)
    others = by_kind.pop(None, [])
    if len(by_kind) > 1:
        others += by_kind.pop("txt", [])
    if len(by_kind) > 1:
        firsts = [names[0] for names in by_kind.values()]
        suffix = "".join(_parts(firsts[0])[1:])
        raise ConfigError(
            f"{source} has files of several formats, such as {listing(firsts)}. "
            f"Choose one with a glob, as in *{suffix}."
        )
    if not by_kind:
        return []
    (names,) = by_kind.values()
    if strict:
        _refuse_packed_shards(source, names, others)
    if others:
        warn(f"{source}: left out files that are not shards like {names[0]}: {listing(others)}.")
    _refuse_duplicates(source, names)
    return [files[name] for name in names]


def _is_stray(name: str) -> bool:
    return bool(_STRAY.fullmatch(name))


def _parts(name: str) -> tuple[str, str, str]:
    """Returns the stem, the suffix of the format and that of any compression."""
    match = _SUFFIXES.fullmatch(name.lower())
    assert match
    return name[: match.end(1)], match[2] or "", match[3] or ""


def _refuse_duplicates(source: str, names: list[str]) -> None:
    """Raises if a shard is there both plain and compressed. zstd keeps the file that it has compressed."""
    seen: dict[tuple[str, str], str] = {}
    for name in names:
        other = seen.setdefault(_parts(name)[:2], name)
        if other != name:
            raise ConfigError(f"{source} has both {other} and {name}, so their rows would count twice. Use a glob.")


def _refuse_packed_shards(source: str, names: list[str], others: list[str]) -> None:
    shards = {_parts(name)[:2] for name in names}
    suffixes = {suffix for _, suffix in shards}
    for other in others:
        stem, suffix, _ = _parts(_PACKED_ENDING.sub("", other))
        if suffix in suffixes and (stem, suffix) not in shards:
            raise ConfigError(
                f"{source} has {other}, which elf cannot read, so its rows would be missing. Unpack it, "
                f"or leave it out with a glob, as in *{''.join(_parts(names[0])[1:])}."
            )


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
        self._lease: store.Lease | None = None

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
            self._lease = store.Lease(self.config.cache_root, [self.stored_name])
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
