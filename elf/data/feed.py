"""Puts a loader's batches on the devices, ahead of time and in one fixed shape, so that each program compiles once.

Each host reads only the rows that its own devices take. A value that would change on its way there is refused.
"""

import contextlib
import dataclasses
import functools
import math
import operator
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import Mesh, NamedSharding

from elf import console, rounding, trees
from elf.cluster.sharding import rows_sharding
from elf.config.schema import show
from elf.data.batches import Batches, DataState
from elf.data.examples import NON_NUMERIC_KINDS, FieldPath, fields, numeric
from elf.data.loader import DataLoader, Reader
from elf.data.parallel import Prefetcher
from elf.data.sampler import Samples
from elf.data.source import Columns
from elf.errors import ConfigError, during, refuse, warn
from elf.task import ROW_SOURCES, Batch

_ALIGNMENT_BYTES = 64
_CHUNK_BYTES = 8 * 2**20
_CHUNK_STEPS = 100
_CHUNK_SECONDS = 0.25  # A slow loader delivers what it has by then, so the device does not wait for a full chunk.
_WHOLE_FLOATS = 2**24  # float32 holds every whole number up to here.
_HUGE = 2.0**63  # A larger float is not a time or an id. It is a mask such as -1e30, or a measure with few digits.
_NOISE = 1e-12  # Values that differ by less than this fraction are one value, computed in different ways.
_BLOCK_VALUES = 2**22  # A column is checked this many values at a time, to bound the memory that it takes.


class Chunk(NamedTuple):
    """The batches of consecutive steps, which go to the devices in one transfer."""

    steps: range
    batches: Batch
    """Arrays `[K, B, ...]`, which are padded beyond `len(steps)`."""
    states: Sequence[DataState] = ()
    """The data's state after each of the steps."""


class EvalBatch(NamedTuple):
    bounds: np.ndarray
    """The index of the first example and of the one after the last. Any further rows are padding."""
    batch: Batch


@dataclasses.dataclass(frozen=True)
class ElementSpec:
    """Each field's shape and type in the first batch. The step is compiled for those."""

    columns: dict[FieldPath, tuple[tuple[int, ...], np.dtype]]

    @classmethod
    def of(cls, batch: Batch) -> "ElementSpec":
        columns = fields(numeric(batch))
        if not columns:
            raise ConfigError(f"the examples hold no numbers, only {list(batch)}. Turn them into arrays in the task.")
        return cls({path: (column.shape[1:], _device_dtype(column.dtype)) for path, column in columns.items()})

    def with_column(self, name: str, dtype: Any) -> "ElementSpec":
        """Returns the spec with one more field, which has one number for each row."""
        return dataclasses.replace(self, columns=self.columns | {(name,): ((), np.dtype(dtype))})

    def to_json(self) -> list[Any]:
        return [[path, shape, dtype.name] for path, (shape, dtype) in self.columns.items()]

    @classmethod
    def from_json(cls, stored: list[Any]) -> "ElementSpec":
        return cls({tuple(path): (tuple(shape), jax.numpy.dtype(dtype)) for path, shape, dtype in stored})

    @property
    def row_bytes(self) -> int:
        return sum(int(np.prod(shape)) * dtype.itemsize for shape, dtype in self.columns.values())

    def shapes(self, leading: tuple[int, ...], sharding: Any) -> Batch:
        """Returns an abstract batch, with the `leading` axes in front of each field's shape."""
        return trees.nest(
            (path, jax.ShapeDtypeStruct((*leading, *shape), dtype, sharding=sharding))
            for path, (shape, dtype) in self.columns.items()
        )

    def typed(self, columns: Mapping[FieldPath, np.ndarray]) -> Batch:
        """Returns the batch with these columns, cast to their types on the device."""
        with np.errstate(over="ignore"):
            return trees.nest(
                (path, column.astype(self.columns[path][1], copy=False)) for path, column in columns.items()
            )

    def columns_of(self, batch: Batch) -> dict[FieldPath, np.ndarray]:
        """Returns the batch's column for each field of the spec, after checking its shape and type."""
        columns = fields(batch)
        for path, (shape, dtype) in self.columns.items():
            column = columns.get(path)
            if column is None or column.shape[1:] != shape or not _fits(column.dtype, dtype):
                actual = "missing" if column is None else f"{column.dtype} {column.shape[1:]}"
                raise ConfigError(
                    f"{'/'.join(path)!r} was {dtype} {shape} in the first batch, and is {actual} in a later one. "
                    "Keep it the same."
                )
        return {path: columns[path] for path in self.columns}


class Feed:
    """The device side of a loader. The first batch is read at once, and fixes the `spec` of all others."""

    def __init__(self, loader: DataLoader, batch_size: int, mesh: Mesh, prefetch: int) -> None:
        self.loader = loader
        self.batch_size = batch_size
        self.prefetch = prefetch
        self._batch_sharding = rows_sharding(mesh)
        self._local_rows = _local_rows(self._batch_sharding, batch_size)
        batch = loader.first_batch(batch_size, self._local_rows)
        self.spec = ElementSpec.of({name: column for name, column in batch.items() if name != ROW_SOURCES})
        """What the task sees. The batches on the devices may also mark each row's source."""
        _check_gaps(loader.readers.values(), batch)
        self._first_columns = self.spec.columns_of(batch)
        self._fields_read: Callable[[], set[FieldPath]] = set
        self._is_strict = True
        self._settled: set[FieldPath] = set()
        """The fields that need no more checks: the program does not read them, or they have had their warning."""
        self.first_batch = self._put(self.spec.typed(self._first_columns))
        self._marked_spec = self.spec.with_column(ROW_SOURCES, np.int32) if ROW_SOURCES in batch else self.spec

    def check_against(self, trace: Callable[[], Any], batch: Batch, *, inputs_after: int = 0, strict: bool) -> None:
        """Refuses wrong values in the fields that a program reads: now where they are known, and else when they come.

        `trace` returns the program's jaxpr, and is called only if a field is in doubt. The program's last inputs are
        the arrays of `batch`, and then `inputs_after` others. Without `strict`, a warning replaces the refusal.
        """
        self._fields_read = functools.cache(functools.partial(_fields_read, trace, list(fields(batch)), inputs_after))
        self._is_strict = strict
        for field, problem in self.loader.unmatched_classes.items():
            if (field,) in self.spec.columns:
                self._report((field,), problem)
            else:  # The task has dropped or renamed the field, so elf cannot tell whether the numbers matter.
                warn(problem)
        self._check_values(self._first_columns, by_range=True)
        self._first_columns = {}
        for reader in self.loader.readers.values():
            source = reader.source
            if isinstance(source, Columns) and source.is_in_memory and not reader.transform:
                self._check_values(fields(source.columns))

    def batch_shapes(self) -> Batch:
        return self._marked_spec.shapes((self.batch_size,), self._batch_sharding)

    def eval_batches(self) -> Prefetcher[EvalBatch]:
        """Returns every example once, in order."""
        return Prefetcher(self._eval_batches(), self.prefetch)

    def last_batch_padded_twice(self, kept_rows: int) -> list[Batch]:
        """Returns the last evaluation batch as it is, and with the first example in all rows after `kept_rows`."""
        examples = self.loader.examples
        start = (examples - 1) // self.batch_size * self.batch_size
        usual = start + self._local_rows % (examples - start)
        other = np.where(self._local_rows < kept_rows, usual, 0)
        # One read serves both, so that a source with random values gives them the same real rows.
        distinct, repeats = np.unique([usual, other], return_inverse=True)
        batch = self._marked_spec.typed(self._checked(self.loader.read(Samples.at(distinct))))
        return [self._put(jax.tree.map(operator.itemgetter(rows), batch)) for rows in repeats.reshape(2, -1)]

    def _eval_batches(self) -> Iterator[EvalBatch]:
        with contextlib.closing(self.loader.ordered_batches(self.batch_size, self._local_rows)) as batches:
            for number, batch in enumerate(batches):
                start = number * self.batch_size
                end = min(start + self.batch_size, self.loader.examples)
                typed = self._marked_spec.typed(self._checked(batch))
                yield EvalBatch(np.array([start, end], np.int32), self._put(typed))

    def _checked(self, batch: Batch) -> dict[FieldPath, np.ndarray]:
        """Returns the batch's columns for the devices, after checking their shapes, types and values."""
        columns = self._marked_spec.columns_of(batch)
        self._check_values(columns)
        return columns

    def _check_values(self, columns: dict[FieldPath, np.ndarray], *, by_range: bool = False) -> None:
        for path, (_, dtype) in self.spec.columns.items():
            column: Any = columns.get(path)
            is_cast = isinstance(column, np.ndarray) and column.dtype not in (dtype, object)
            needs_check = is_cast and path not in self._settled
            if needs_check and (problem := _narrowing_problem(path, column, dtype, by_range=by_range)):
                self._report(path, problem)

    def _report(self, path: FieldPath, problem: str) -> None:
        if path in self._fields_read():
            refuse(problem, strict=self._is_strict)
        self._settled.add(path)

    def _put(self, local_batch: Batch) -> Batch:
        return _device_put(local_batch, self._batch_sharding, (self.batch_size,))


class TrainingFeed(Feed):
    """It puts the batches of several steps on the devices at once."""

    def __init__(self, loader: DataLoader, data: Batches, batch_size: int, mesh: Mesh, prefetch: int) -> None:
        super().__init__(loader, batch_size, mesh, prefetch)
        self.data = data
        self._chunk_sharding = rows_sharding(mesh, axis=1)
        # The size is part of the compiled program, so it depends on the bytes alone, and never on timing.
        batch_bytes = max(1, self.spec.row_bytes * batch_size)
        self._chunk_size = int(np.clip(_CHUNK_BYTES // batch_bytes, 1, _CHUNK_STEPS))

    def chunk_shapes(self) -> Batch:
        return self._marked_spec.shapes((self._chunk_size, self.batch_size), self._chunk_sharding)

    def chunks(self, state: DataState, steps: range) -> Generator[Chunk, None, None]:
        """Yields the chunks of these steps. The first is one step long, so that the device starts at once.

        Several hosts must cut their chunks alike, so only a lone host cuts one short for time or for a failure.
        """
        is_one_host = self._chunk_sharding.is_fully_addressable
        most_steps = 1
        with contextlib.closing(self.data.read(state, steps, self._local_rows, _CHUNK_SECONDS)) as batches:
            while steps:
                buffers = self._new_buffers()
                deadline = time.monotonic() + _CHUNK_SECONDS if is_one_host else math.inf
                states: list[DataState] = []
                failure = None
                try:
                    while len(states) < most_steps and (not states or time.monotonic() < deadline):
                        if loaded := next(batches):
                            self._fill(buffers, len(states), loaded.batch, steps[len(states)])
                            states.append(loaded.state)
                except Exception as error:
                    failure = error  # The good batches before it are delivered first.
                if states and (is_one_host or not failure):
                    yield self._as_chunk(buffers, steps.start, states)
                if failure:
                    raise failure
                steps = steps[len(states) :]
                most_steps = min(self._chunk_size, len(steps))

    def last_chunk(self, state: DataState, step: int) -> Chunk | None:
        """Returns the batch with which a run reached this step and this state, if that can be read again."""
        batch = self.data.read_last(state, self._local_rows)
        if batch is None:
            return None
        buffers = self._new_buffers()
        self._fill(buffers, 0, batch, step - 1)
        return self._as_chunk(buffers, step - 1, [state])

    def _new_buffers(self) -> dict[FieldPath, np.ndarray]:
        """They are new for each chunk, since on a CPU the device array is this very memory."""
        return {
            path: _aligned_empty((self._chunk_size, len(self._local_rows), *shape), dtype)
            for path, (shape, dtype) in self._marked_spec.columns.items()
        }

    def _fill(self, buffers: dict[FieldPath, np.ndarray], slot: int, batch: Batch, step: int) -> None:
        with during(f"checking the batch of step {step + 1}"):
            columns = self._checked(batch)
        with np.errstate(over="ignore"):
            for path, column in columns.items():
                buffers[path][slot] = column

    def _as_chunk(self, buffers: dict[FieldPath, np.ndarray], first_step: int, states: list[DataState]) -> Chunk:
        for buffer in buffers.values():
            buffer[len(states) :] = 0  # The padding would otherwise hold whatever was in memory.
        batches = _device_put(trees.nest(buffers.items()), self._chunk_sharding, (self._chunk_size, self.batch_size))
        return Chunk(range(first_step, first_step + len(states)), batches, states)


def _fields_read(trace: Callable[[], Any], paths: list[FieldPath], inputs_after: int) -> set[FieldPath]:
    """Returns those of a batch's fields on which any result of the program depends."""
    try:
        jaxpr = trace().jaxpr
    except jax.errors.JAXTypeError:  # A loss that is being debugged without jit may be impossible to trace.
        return set(paths)
    _, is_used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    numbers = jax.tree.leaves(trees.nest((path, number) for number, path in enumerate(paths)))
    end = len(is_used) - inputs_after
    return {paths[number] for number, used in zip(numbers, is_used[end - len(paths) : end], strict=True) if used}


def _local_rows(sharding: NamedSharding, batch_size: int) -> np.ndarray:
    """Returns the rows of a batch that this host's devices take."""
    parts = sharding.addressable_devices_indices_map((batch_size,)).values()
    return np.unique(np.concatenate([np.arange(batch_size)[part] for part in parts]))


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Returns an array that a CPU device can use where it is. XLA copies one that is not aligned."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT_BYTES, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT_BYTES
    return memory[start : start + size].view(dtype).reshape(shape)


def _device_put(local: Batch, sharding: NamedSharding, leading: tuple[int, ...]) -> Batch:
    """Returns global arrays with these `leading` axes, from this host's rows of them."""
    if sharding.is_fully_addressable:
        return jax.device_put(local, sharding)

    def put(array: np.ndarray) -> jax.Array:
        return jax.make_array_from_process_local_data(sharding, array, leading + array.shape[len(leading) :])

    return jax.tree.map(put, local)


def _device_dtype(dtype: np.dtype) -> np.dtype:
    """Returns the type that JAX gives such values. It is not cached, as a program may enable 64 bits between runs."""
    if dtype.byteorder == ">":
        dtype = dtype.newbyteorder("=")
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def _fits(given: np.dtype, wanted: np.dtype) -> bool:
    """Returns whether a later batch may have the type `given` in a field whose type on the device is `wanted`."""
    if given == wanted:
        return True
    if given.kind in NON_NUMERIC_KINDS:
        return False
    is_int_to_float = given.kind in "iu" and wanted.kind == "f"
    return is_int_to_float or bool(np.can_cast(_device_dtype(given), wanted))


def _check_gaps(readers: Iterable[Reader], first_batch: Batch) -> None:
    """Names each field's first gap: a row that has a null, text or nothing there, although other rows have numbers.

    The first batch decides which fields go to the devices. A gap in one of those would stop the run midway, so it is
    refused now. Any other field stays on the host, where a gap does no harm.
    """
    on_devices = fields(numeric(first_batch))
    on_host = {path: column for path, column in fields(first_batch).items() if path not in on_devices}
    reasons = {path: "the first batch has a null there" for path, column in on_host.items() if _has_gap(column)}
    for reader in readers:
        for path, index in reader.first_gaps.items():
            if not (gap := _describe_gap(reader, index, path)):
                continue
            if path in on_devices:
                raise ConfigError(
                    f"{gap}, where the batch needs numbers. Correct or delete that row, or fill the field in with the "
                    "task's `prepare` or `transform`."
                )
            if path in on_host:
                reasons[path] = gap
    for path, reason in reasons.items():
        console.say(f"The loss does not get {'/'.join(path)!r}, because {reason}.")


def _has_gap(column: np.ndarray) -> bool:
    """Returns whether a column of a batch has both nulls and numbers."""
    kinds = set(map(type, column.flat))
    return type(None) in kinds and any(issubclass(kind, int | float | np.number) for kind in kinds)


def _describe_gap(reader: Reader, index: int, path: FieldPath) -> str | None:
    """Returns the words that say what a row has in a field, or None if the task's `transform` makes numbers of it."""
    where = reader.source.where(index)
    with during(f"reading {where}"):
        row = reader.read(np.array([index]), np.array([index]), seed=0).batch
    if path in fields(numeric(row)):
        return None
    name = "/".join(path)
    column = fields(row).get(path)
    return f"{where} has no {name!r}" if column is None else f"{where} has {show(column.tolist()[0])} as {name!r}"


def _narrowing_problem(path: FieldPath, column: np.ndarray, dtype: np.dtype, *, by_range: bool = False) -> str | None:
    """Returns a message if `dtype` does more than round a field's values. By default JAX has only 32 bits.

    `by_range` also looks for values that lie so close together that rounding blurs them.
    """
    block_rows = max(1, _BLOCK_VALUES // max(1, math.prod(column.shape[1:])))
    for start in range(0, len(column), block_rows):
        if change := _changed_value(column[start : start + block_rows], dtype, by_range=by_range):
            return _narrowing_message("/".join(path), column.dtype, dtype, change)
    return None


def _changed_value(values: np.ndarray, dtype: np.dtype, *, by_range: bool) -> str | None:
    """Returns words such as `3000000000 becomes -1294967296` if `dtype` does more than round the values.

    It runs on every batch, so the usual case costs only a look at the least and the greatest value.
    """
    limits = _safe_range(values.dtype, dtype)
    if limits is None or not values.size:
        return None
    low, high = limits
    if not by_range and values.dtype.kind != "c" and low <= values.min() and values.max() <= high:
        return None
    if values.dtype.kind in "fc":
        magnitudes = np.abs(values)
        overflows = np.isfinite(magnitudes) & (magnitudes > np.finfo(np.float32).max)
        values = values[(magnitudes < _HUGE) | overflows]
        if by_range:  # Values that are all the same, apart from noise, have no range to lose.
            by_range = values.size > 0 and np.ptp(values.real) > _NOISE * np.abs(values).max()
    return rounding.worst_loss(values, dtype, by_range=by_range)


def _narrowing_message(name: str, given: np.dtype, dtype: np.dtype, change: str) -> str:
    if dtype.kind in "iu":
        what = "integers beyond 32 bits, which wrap around"
        fix = "Number them from 0"
    else:
        what = f"{given.name} values that {dtype.name} cannot hold"
        fix = "Subtract an offset"
    return (
        f"{name!r} holds {what} on the device: {change}. {fix} in the data or in the task's `prepare`, or set "
        f"JAX_ENABLE_X64=1. If this does no harm, convert the field to {dtype.name} yourself."
    )


@functools.cache
def _safe_range(given: np.dtype, dtype: np.dtype) -> tuple[int, int] | None:
    """Returns the least and the greatest value that are safe to cast from `given` to `dtype`, or None if all are."""
    if np.can_cast(given, dtype):
        return None
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    limit = _WHOLE_FLOATS if dtype.itemsize >= 4 else 0
    return -limit, limit
