"""Puts a loader's batches on the devices, ahead of time and in one fixed shape, so that each program compiles once.

Each host reads only the rows that its own devices take.
"""

import collections
import contextlib
import functools
import math
import operator
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import Mesh, NamedSharding

from elf import trees
from elf.cluster.sharding import rows_sharding
from elf.data import bad_examples
from elf.data.batches import Batches, DataState
from elf.data.loader import DataLoader, without_marks
from elf.data.parallel import Prefetcher
from elf.data.sampler import Samples
from elf.data.source import Columns, FieldPath, fields
from elf.data.spec import ElementSpec, narrowing_problem
from elf.errors import ConfigError, during, warn
from elf.task import ROW_SOURCES, Batch

_ALIGNMENT_BYTES = 64
_CHUNK_BYTES = 8 * 2**20
_CHUNK_STEPS = 100
_CHUNK_SECONDS = 0.25  # A slow loader delivers what it has by then, so the device does not wait for a full chunk.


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


class Feed:
    """The device side of a loader. The first batch is read at once, and fixes the `spec` of all others."""

    def __init__(self, loader: DataLoader, batch_size: int, mesh: Mesh, prefetch: int) -> None:
        self.loader = loader
        self.batch_size = batch_size
        self.prefetch = prefetch
        self._batch_sharding = rows_sharding(mesh)
        self._local_rows = _local_rows(self._batch_sharding, batch_size)
        batch = loader.first_batch(batch_size, self._local_rows)
        self.spec = ElementSpec.of(without_marks(batch))
        """What the task sees. The batches on the devices may also mark each row's source."""
        bad_examples.check_gaps(loader.readers, batch)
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
        for reader in self.loader.readers:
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
            if (
                is_cast
                and path not in self._settled
                and (problem := narrowing_problem(path, column, dtype, by_range=by_range))
            ):
                self._report(path, problem)

    def _report(self, path: FieldPath, problem: str) -> None:
        if path in self._fields_read():
            if self._is_strict:
                raise ConfigError(problem)
            warn(problem)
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


class Chunks:
    """A run's chunks, which a thread reads ahead. Its state is that of the last trained step, not of the last read."""

    def __init__(self, feed: TrainingFeed, steps: range) -> None:
        """Nothing is read until `load_state_dict` says where to start."""
        self._feed = feed
        self._steps = steps
        self._prefetcher: Prefetcher[Chunk] = Prefetcher(iter(()), 0)
        self._step = steps.start
        self._states: collections.deque[DataState] = collections.deque()
        """The state after `_step`, and after each later step that has been handed out."""

    def state_dict(self) -> DataState:
        return self._states[0]

    def load_state_dict(self, state: DataState) -> None:
        self._states = collections.deque([state])
        self._prefetcher = Prefetcher(self._feed.chunks(state, self._steps), self._feed.prefetch)

    def advance_to(self, step: int) -> None:
        """Notes that the run has trained up to this step."""
        while self._step < step:
            self._states.popleft()
            self._step += 1

    def ready(self, timeout: float | None) -> bool:
        return self._prefetcher.ready(timeout)

    def __next__(self) -> Chunk:
        chunk = next(self._prefetcher)
        self._states.extend(chunk.states)
        return chunk

    def close(self) -> None:
        self._prefetcher.close()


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
