"""The decode-once cache: a source as memory-mapped columns, one file a field. It never changes a result."""

import contextlib
import fcntl
import hashlib
import json
import math
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from elf import buckets, console, trees
from elf.data.prefetch import in_turn
from elf.data.source import Columns, Rows, Source, fields, map_fields
from elf.errors import warn

_VERSION = 1
_BLOCK = 64  # examples that a thread decodes at a time


class _Uncacheable(Exception):
    pass


def folder_for(root: Path, *identity: object) -> Path:
    return root / hashlib.sha256(repr((_VERSION, *identity)).encode(errors="backslashreplace")).hexdigest()[:32]


def read(folder: Path) -> Source | None:
    """None if there is no whole cache there."""
    if buckets.is_remote(folder):
        with buckets.reaching(folder):
            return read(buckets.staged(folder)) if (folder / "index.json").exists() else None
    try:
        index = json.loads((folder / "index.json").read_text())
        columns = [
            (c["path"], _open_column(folder / str(n), c, index["length"])) for n, c in enumerate(index["columns"])
        ]
        return Columns(trees.nest(columns), index["classes"] and tuple(index["classes"]))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def write(folder: Path, source: Source, name: str, threads: int) -> Source:
    """The source from the cache or, where that cannot be, the same examples as they are needed."""
    if buckets.is_remote(folder):
        if (cached := read(folder)) is None:
            copy = buckets.copy_of(folder)
            cached = write(copy, source, name, threads)
            if copy.exists():
                with buckets.reaching(folder):
                    buckets.upload(copy, folder, last="index.json")
        return cached
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with open(folder.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # another run may be building the same one
            if read(folder) is None:
                _build(folder, source, name, threads)
    except (OSError, _Uncacheable) as error:
        if hasattr(error, "__notes__"):
            raise  # from reading an example
        warn(f"{name} is not cached in {folder.parent}, so it is read as it is needed: {error}. See data.cache_dir.")
    cached = read(folder)
    return uncached(source) if cached is None else cached


def uncached(source: Source) -> Source:
    """The examples with the same types that the cache would give them."""
    if isinstance(source, Columns) and source.is_even:
        return source
    return Rows(range(len(source)), lambda index: map_fields(_as_array, source[index]), source.classes)


def _as_array(value: Any) -> Any:
    with contextlib.suppress(ValueError):  # unequal rows
        if not isinstance(value, str | bytes) and (array := np.asarray(value)).dtype.kind in "biufcV":
            return array[()]
    return value


def _build(folder: Path, source: Source, name: str, threads: int) -> None:
    unfinished = folder.with_suffix(".tmp")
    for leftover in (folder, unfinished):
        shutil.rmtree(leftover, ignore_errors=True)
    unfinished.mkdir()
    try:
        columns = _write_columns(unfinished, uncached(source), name, threads)
        index = {"name": name, "length": len(source), "classes": source.classes, "columns": columns}
        (unfinished / "index.json").write_text(json.dumps(index))
        unfinished.rename(folder)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def _write_columns(folder: Path, source: Source, name: str, threads: int) -> list[dict[str, Any]]:
    room = shutil.disk_usage(folder).free // 2
    with contextlib.ExitStack() as stack:
        paths = list(fields(source[0]))
        writers = [_ColumnWriter(stack.enter_context(open(folder / str(n), "wb"))) for n in range(len(paths))]
        examples = stack.enter_context(contextlib.closing(_examples(source, threads)))
        for count, example in enumerate(console.bar(examples, total=len(source), desc=f"Caching {name}"), 1):
            if example.keys() != set(paths):
                raise _Uncacheable("its examples have different keys")
            for path, writer in zip(paths, writers, strict=True):
                writer.add(example[path])
            if count % _BLOCK == 0 and (size := sum(w.file.tell() for w in writers) * len(source) // count) > room:
                raise _Uncacheable(f"its {size / 2**30:.1f} GiB would take more than half of the free disk")
        return [{"path": path, **writer.finish()} for path, writer in zip(paths, writers, strict=True)]


def _examples(source: Source, threads: int) -> Any:
    def lane(starts: range) -> Iterator[list[Any]]:
        return ([fields(source[i]) for i in range(start, min(start + _BLOCK, len(source)))] for start in starts)

    threads = 0 if isinstance(source, Columns) else threads
    with contextlib.closing(in_turn(lane, range(0, len(source), _BLOCK), threads)) as blocks:
        for block in blocks:
            yield from block


class _ColumnWriter:
    """Rows end to end in one file. If their shapes differ, those go in a second one."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self._kind: tuple[str, int] | None = None
        self._runs: list[list[Any]] = []  # [shape, how many rows in a row have it]

    def add(self, value: Any) -> None:
        if isinstance(value, str | bytes):
            data = value.encode(errors="surrogatepass") if isinstance(value, str) else value
            kind, shape = "text" if isinstance(value, str) else "binary", (len(data),)
        elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            data, kind, shape = value.tobytes(), value.dtype.str, value.shape  # type: ignore[assignment]
        else:
            raise _Uncacheable(f"it holds a {type(value).__name__} that is neither numbers nor text")
        if self._kind not in (None, (kind, len(shape))):
            raise _Uncacheable("a field changes its type or its number of axes between examples")
        self._kind = kind, len(shape)
        self.file.write(data)
        if not self._runs or self._runs[-1][0] != shape:
            self._runs.append([shape, 0])
        self._runs[-1][1] += 1

    def finish(self) -> dict[str, Any]:
        assert self._kind
        self.file.flush()
        os.fsync(self.file.fileno())
        shapes, counts = zip(*self._runs, strict=True)
        if len(shapes) == 1 and self._kind[0] not in ("text", "binary"):
            return {"kind": self._kind[0], "shape": shapes[0]}
        np.save(f"{self.file.name}.npy", np.repeat(np.array(shapes, np.int64), counts, axis=0))
        return {"kind": self._kind[0], "shape": None}


def _open_column(file: Path, column: dict[str, Any], length: int) -> Any:
    dtype = np.uint8 if column["kind"] in ("text", "binary") else column["kind"]
    data = np.asarray(np.memmap(file, dtype, "r")) if file.stat().st_size else np.zeros(0, dtype)
    if column["shape"] is None:
        return _UnevenColumn(data, np.load(f"{file}.npy"), column["kind"])
    return data.reshape(length, *column["shape"])


class _UnevenColumn(Sequence[Any]):
    def __init__(self, data: np.ndarray, shapes: np.ndarray, kind: str) -> None:
        self._data, self._shapes, self._kind = data, shapes, kind
        self._ends = shapes.prod(axis=1).cumsum()
        if self._ends[-1] != len(data):
            raise ValueError("the file is cut short")

    def __len__(self) -> int:
        return len(self._shapes)

    def __getitem__(self, index: Any) -> Any:
        shape, end = self._shapes[index], self._ends[index]
        row = self._data[end - math.prod(shape) : end].reshape(shape)
        if self._kind == "text":
            return row.tobytes().decode(errors="surrogatepass")
        return row.tobytes() if self._kind == "binary" else row
