"""The cache, which stores decoded examples as memory-mapped columns. Using it never changes a result.

An entry is a folder with one data file for each field, and an index. The index has checksums of every file, so a
damaged entry is built again and never trained on. Small JSON values are cached too, each in a file of its own.
"""

import contextlib
import hashlib
import json
import math
import os
import random
import shutil
import struct
import tempfile
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from elf import console, trees
from elf.data.prefetch import parallel_ordered
from elf.data.source import Columns, Rows, Source, as_example, fields, map_fields
from elf.errors import ConfigError, listing, warn
from elf.storage import files, retries
from elf.storage.locks import exclusive

_VERSION = 5
_INDEX = "index.json"
_STRING_KINDS = ("text", "binary")
_BLOCK_EXAMPLES = 64  # A thread decodes this many examples at a time.
_BLOCK_BYTES = 4 * 2**20  # Each block of a file has its own checksum.
_BLOCKS_AT_EACH_START = 256

Examples = Source | Iterator[Any]
"""A source, or a stream of examples. A stream can be read only once, so it always goes to disk."""

_FlatExample = dict[tuple[str, ...], Any]


class _Uncacheable(Exception):
    """The examples cannot be stored. The message says why, as part of a longer sentence."""


def folder_for(root: Path, *identity: object) -> Path:
    key = repr((_VERSION, *identity)).encode(errors="backslashreplace")
    return root / hashlib.sha256(key).hexdigest()[:32]


def recall(file: Path) -> Any:
    """Returns the value that `remember` put in the file, or None if it is missing, damaged or unreadable."""
    with contextlib.suppress(OSError, ValueError), files.accessing(file):
        return _from_checked_json(retries.retrying(file, file.read_bytes))
    return None


def remember(file: Path, value: Any) -> None:
    """Stores a JSON value if it can. A failure is silent, since `write` warns of a cache that cannot be written."""
    with contextlib.suppress(OSError, ConfigError), files.accessing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(_to_checked_json(value))


def read_notes(folder: Path) -> Any:
    """Returns the notes that `write` stored with an entry, or None. The entry's examples are not read."""
    index = recall(folder / _INDEX)
    return index and index["notes"]


def read(folder: Path) -> Source | None:
    """Returns an entry's examples, or None if it is missing, damaged or unreadable. `write` deals with all three."""
    if local := files.committed_copy(folder, _INDEX):
        with contextlib.suppress(OSError, ValueError):
            return _open(local)
    return None


def write(folder: Path, source: Examples, name: str, threads: int, notes: Callable[[], Any] = dict) -> Source:
    """Stores the examples and returns the cached copy. If they cannot be stored, it warns and returns them uncached.

    `notes` is called once the last example has been read, and gives a JSON value to store with the entry.
    """
    return files.build_folder(folder, _INDEX, lambda local: _write_locally(local, source, name, threads, notes), read)


def uncached(source: Examples) -> Source:
    """Returns the examples with the types that the cache would give them, without making an entry."""
    if not isinstance(source, Source):
        # A mapped file stays readable after it is deleted.
        with tempfile.TemporaryDirectory(prefix="elf-") as temporary:
            return write(Path(temporary, "examples"), source, "the prepared examples", 0)
    if isinstance(source, Columns) and source.is_even:
        return source
    return _Uncached(source)


class _Uncached(Rows):
    def __init__(self, source: Source) -> None:
        super().__init__(range(len(source)), lambda index: map_fields(_as_array, source[index]), source.class_names)
        self._source = source

    def where(self, index: int) -> str:
        return self._source.where(index)


def _as_array(value: Any) -> Any:
    """Returns numbers as a NumPy array or scalar, and any other value unchanged."""
    if isinstance(value, str | bytes):
        return value
    try:
        array = np.asarray(value)
    except ValueError:  # Its rows have unequal lengths.
        return value
    return array[()] if array.dtype.kind in "biufcV" else value


# Reading an entry


def _open(folder: Path) -> Source:
    """Returns an entry's examples, after checking its files.

    It raises a ConfigError if the machine keeps failing. Any other ValueError or OSError means damage.
    """

    def attempt() -> Source:
        index = _from_checked_json((folder / _INDEX).read_bytes())
        _verify(folder, index["checksums"])
        columns = [
            (column["path"], _open_column(folder / str(number), column, index["length"]))
            for number, column in enumerate(index["columns"])
        ]
        class_names = {field: tuple(names) for field, names in index["class_names"].items()}
        return Columns(trees.nest(columns), class_names)

    return retries.retrying(folder, attempt)


def _open_unless_damaged(folder: Path, name: str) -> Source | None:
    """Returns an entry's examples, or None if it must be built. One that the machine cannot read is not rebuilt."""
    try:
        return _open(folder) if retries.exists(folder) else None
    except ConfigError as error:
        first_sentence = error.problem.partition(". ")[0]
        raise _Uncacheable(first_sentence) from None
    except (OSError, ValueError) as error:
        console.say(f"The cached copy of {name} in {folder} is damaged ({error}), so it is built again.")
        return None


def _open_column(path: Path, column: dict[str, Any], length: int) -> Any:
    """Maps the column that `_ColumnWriter.finish` described. It raises a ValueError if a file is cut short."""
    kind = column["kind"]
    data = _memory_map(path, np.uint8 if kind in _STRING_KINDS else kind)
    if column["shape"] is None:
        layout = _memory_map(path.with_suffix(".rows"), "<i8").reshape(length, -1)
        return _UnevenColumn(data, layout, kind)
    return data.reshape(length, *column["shape"])


def _memory_map(path: Path, dtype: Any) -> np.ndarray:
    if not path.stat().st_size:  # An empty file cannot be mapped.
        return np.zeros(0, dtype)
    return np.asarray(np.memmap(path, dtype, "r"))


class _UnevenColumn(Sequence[Any]):
    """A column of strings, or of arrays that differ in shape.

    Each row of `layout` holds the byte offset in `data` at which an example ends, and then the example's shape.
    """

    def __init__(self, data: np.ndarray, layout: np.ndarray, kind: str) -> None:
        self._data = data
        self._layout = layout
        self._kind = kind
        if layout.shape[1] < 2 or layout[-1, 0] != data.nbytes:
            raise ValueError("the file is cut short")

    def __len__(self) -> int:
        return len(self._layout)

    def __getitem__(self, index: Any) -> Any:
        end, *shape = self._layout[index].tolist()
        end //= self._data.itemsize
        row = self._data[end - math.prod(shape) : end].reshape(shape)
        if self._kind == "text":
            return row.tobytes().decode(errors="surrogatepass")
        return row.tobytes() if self._kind == "binary" else row


# Writing an entry


def _write_locally(folder: Path, source: Examples, name: str, threads: int, notes: Callable[[], Any]) -> Source:
    try:
        with exclusive(folder.with_suffix(".lock")):  # Another run may be building the same entry.
            if (cached := _open_unless_damaged(folder, name)) is not None:
                return cached
            _build(folder, source, name, threads, notes)
    except (OSError, _Uncacheable) as error:
        if hasattr(error, "__notes__"):  # The error came from reading an example, so the cache is not at fault.
            raise
        # A read-only cache cannot be locked, but it may already hold the entry.
        if isinstance(error, OSError) and (cached := read(folder)) is not None:
            return cached
        warn(f"{name} is not cached in {folder.parent}, so it is read as it is needed: {error}. See data.cache_dir.")
        return uncached(source)
    return _open(folder)


def _build(folder: Path, source: Examples, name: str, threads: int, notes: Callable[[], Any]) -> None:
    """Writes an entry under a temporary name and then renames it, so that no reader sees half of one."""
    unfinished = folder.with_suffix(".tmp")
    for leftover in (folder, unfinished):
        shutil.rmtree(leftover, ignore_errors=True)
    unfinished.mkdir()
    try:
        if isinstance(source, Source):
            with contextlib.closing(_read_in_parallel(uncached(source), threads)) as examples:
                index = _write_columns(unfinished, examples, name, source)
            index["class_names"] = dict(source.class_names)
        else:
            flat_examples = (fields(map_fields(_as_array, as_example(example))) for example in source)
            index = _write_columns(unfinished, flat_examples, name)
            index["class_names"] = {}
        index["notes"] = notes()
        index["checksums"] = _folder_checksums(unfinished)
        (unfinished / _INDEX).write_text(_to_checked_json(index))
        unfinished.rename(folder)
    except (OSError, _Uncacheable) as error:
        if isinstance(source, Source):
            raise
        # A stream cannot be read again, so there is nothing to fall back on.
        raise ConfigError(f"cannot store the result of `prepare` for {name} in {folder.parent}: {error}.") from None
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def _read_in_parallel(source: Source, threads: int) -> Generator[_FlatExample, None, None]:
    def worker(starts: range) -> Iterator[list[_FlatExample]]:
        for start in starts:
            stop = min(start + _BLOCK_EXAMPLES, len(source))
            yield [fields(source[index]) for index in range(start, stop)]

    if isinstance(source, Columns):  # There is nothing to decode.
        threads = 0
    with contextlib.closing(parallel_ordered(worker, range(0, len(source), _BLOCK_EXAMPLES), threads)) as blocks:
        for block in blocks:
            yield from block


def _write_columns(
    folder: Path, examples: Iterator[_FlatExample], name: str, source: Source | None = None
) -> dict[str, Any]:
    """Writes a column for each field, and returns the part of the index that describes them."""
    total = 0 if source is None else len(source)
    max_bytes = shutil.disk_usage(folder).free // 2
    count = 0
    writers: dict[tuple[str, ...], _ColumnWriter] = {}
    with contextlib.ExitStack() as stack:
        if total:  # A stream needs no bar, since the source that it reads shows one.
            examples = iter(console.bar(examples, total=total, desc=f"Caching {name}"))
        for count, example in enumerate(examples, 1):
            if not writers:
                writers = {path: _ColumnWriter(folder / str(number), stack) for number, path in enumerate(example)}
            try:
                _write_example(writers, example)
            except _Uncacheable as error:
                where = source.where(count - 1) if source else f"example {count - 1}"
                raise _Uncacheable(f"{where} {error}") from None
            if count % _BLOCK_EXAMPLES == 0:
                expected_bytes = sum(writer.size for writer in writers.values()) * total // count
                if expected_bytes > max_bytes:
                    raise _Uncacheable(
                        f"its {expected_bytes / 2**30:.1f} GiB would take more than half of the free disk"
                    )
        columns = [{"path": path, **writer.finish()} for path, writer in writers.items()]
        return {"name": name, "length": count, "columns": columns}


def _write_example(writers: dict[tuple[str, ...], "_ColumnWriter"], example: _FlatExample) -> None:
    if example.keys() != writers.keys():
        differing = ["/".join(path) for path in example.keys() ^ writers.keys()]
        raise _Uncacheable(f"has other keys than the first: {listing(differing)}")
    for path, writer in writers.items():
        writer.add("/".join(path), example[path])


class _ColumnWriter:
    """Writes one field's rows end to end in a file. `stack` closes the files.

    If the rows are strings or differ in shape, a second file, `.rows`, holds the layout that `_UnevenColumn` reads.
    """

    def __init__(self, path: Path, stack: contextlib.ExitStack) -> None:
        self.size = 0
        self._layout_path = path.with_suffix(".rows")
        self._data_file = stack.enter_context(path.open("wb"))
        self._layout_file = stack.enter_context(self._layout_path.open("wb"))
        self._kind: str | None = None
        self._first_shape: tuple[int, ...] = ()
        self._is_even = True

    def add(self, name: str, value: Any) -> None:
        data, kind, shape = _encode(name, value)
        if self._kind is None:
            self._kind = kind
            self._first_shape = shape
        if kind != self._kind or len(shape) != len(self._first_shape):
            raise _Uncacheable(f"has another type or number of axes for {name!r} than the first")
        if shape != self._first_shape or kind in _STRING_KINDS:
            self._is_even = False
        self.size += self._data_file.write(data)
        self._layout_file.write(struct.pack(f"<{len(shape) + 1}q", self.size, *shape))

    def finish(self) -> dict[str, Any]:
        """Flushes the files to disk, and returns the column's description for the index."""
        assert self._kind
        for file in (self._data_file, self._layout_file):
            file.flush()
            os.fsync(file.fileno())
        if self._is_even:
            self._layout_path.unlink()
        return {"kind": self._kind, "shape": self._first_shape if self._is_even else None}


def _encode(name: str, value: Any) -> tuple[bytes, str, tuple[int, ...]]:
    """Returns a value's bytes, its kind ("text", "binary" or a NumPy type string) and its shape."""
    if isinstance(value, str):
        data = value.encode(errors="surrogatepass")
        return data, "text", (len(data),)
    if isinstance(value, bytes):
        return value, "binary", (len(value),)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        return value.tobytes(), value.dtype.str, value.shape
    raise _Uncacheable(f"has a {type(value).__name__} as {name!r}, which is neither numbers nor text")


# Checksums


def _to_checked_json(value: Any) -> str:
    """Returns the value as JSON, with a checksum."""
    checksum = google_crc32c.value(json.dumps(value).encode())
    return json.dumps({"checksum": checksum, "value": value})


def _from_checked_json(data: bytes) -> Any:
    """Returns the value that `_to_checked_json` was given. It raises a ValueError for any other bytes."""
    stored = json.loads(data)
    if not isinstance(stored, dict) or _to_checked_json(stored.get("value")).encode() != data:
        raise ValueError("its index has the wrong checksum")
    return stored["value"]


def _folder_checksums(folder: Path) -> dict[str, list[int]]:
    """Returns the checksum of each block of each file."""
    checksums = {}
    for path in sorted(folder.iterdir()):
        with path.open("rb") as file:
            blocks = range(_count_blocks(path))
            checksums[path.name] = [google_crc32c.value(file.read(_BLOCK_BYTES)) for _ in blocks]
    return checksums


def _verify(folder: Path, checksums: Mapping[str, list[int]]) -> None:
    """Raises a ValueError if a file differs from its checksums.

    A restart must not read a whole corpus. So if no file of a large entry has been touched since all were last
    verified, only a gigabyte of its blocks is checked. Each start draws a different sample.
    """
    blocks = []
    for name, expected in checksums.items():
        if _count_blocks(folder / name) != len(expected):
            raise ValueError(f"its file {name} has the wrong size")
        blocks += [(name, number) for number in range(len(expected))]
    is_large = len(blocks) > _BLOCKS_AT_EACH_START
    is_sampled = is_large and _is_untouched(folder)
    if is_sampled:
        blocks = sorted(random.SystemRandom().sample(blocks, _BLOCKS_AT_EACH_START))
    for name, number in blocks:
        with (folder / name).open("rb") as file:
            file.seek(number * _BLOCK_BYTES)
            if google_crc32c.value(file.read(_BLOCK_BYTES)) != checksums[name][number]:
                with contextlib.suppress(OSError):
                    _verified_marker(folder).unlink()  # Otherwise the next sample could miss this block.
                raise ValueError(f"its file {name} has the wrong checksum")
    if is_large and not is_sampled:
        with contextlib.suppress(OSError):  # The cache may be read-only.
            _verified_marker(folder).touch()


def _count_blocks(path: Path) -> int:
    return math.ceil(path.stat().st_size / _BLOCK_BYTES)


def _verified_marker(folder: Path) -> Path:
    return folder.with_suffix(".verified")


def _is_untouched(folder: Path) -> bool:
    """Returns whether no file has changed since the last full check. It uses ctime, which no program can set back."""
    marker = _verified_marker(folder)
    return marker.exists() and all(path.stat().st_ctime_ns < marker.stat().st_ctime_ns for path in folder.iterdir())
