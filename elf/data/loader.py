"""The data loader. It has workers read the examples that a sampler chooses, and gives their batches in order."""

import contextlib
import dataclasses
import functools
import math
import operator
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import psutil

from elf import console
from elf.data import fingerprint, generators, joined, workers
from elf.data.bad_examples import BadExamples, tolerant
from elf.data.cache.space import Lease
from elf.data.config import DataConfig
from elf.data.prefetch import parallel_ordered
from elf.data.reader import REQUESTS_AT_ONCE, Read, Reader
from elf.data.sampler import Sampler, Samples
from elf.data.source import NUMBER_KINDS, FieldPath, Source, fields, map_fields
from elf.data.spec import numeric
from elf.errors import ConfigError, during, first_line, listing
from elf.task import ROW_SOURCES, Batch
from elf.trees import nest

T = TypeVar("T")

# So many positions are sampled at once. For one small batch, the shuffle would cost more than reading the rows.
_SAMPLED_AT_ONCE = 16384
_MOST_STEPS_AHEAD = 4096  # A mixture keeps only some thousands of steps at hand.
_SHARE_FOR_COPIES = 1 / 8  # Processes that nobody asked for may take this much of the free memory for the data.


class Order(Protocol):
    def sample(self, positions: np.ndarray) -> Samples: ...


@dataclasses.dataclass(frozen=True)
class _Mixer:
    """Reads a batch from one or several sources. It is all that a worker process needs."""

    readers: tuple[Reader, ...]
    shared_fields: dict[FieldPath, np.dtype] | None
    """For a mixture: the fields of numbers, which all sources have, with the type that holds each one's values."""

    def __call__(self, samples: Samples) -> Read:
        if self.shared_fields is None:
            reader = self.readers[0]
            read = reader.read(samples.indices, samples.positions)
            return _marked(read, source=0) if reader.max_bad else read
        reads = []
        for number in np.unique(samples.sources).tolist():
            rows = samples.sources == number
            read = self.readers[number].read(samples.indices[rows], samples.positions[rows])
            flat = fields(read.batch)
            shared = nest(
                (path, _at_least(flat[path], dtype)) for path, dtype in self.shared_fields.items() if path in flat
            )
            reads.append(_marked(read._replace(batch=shared), source=number))
        batch = joined.in_row_order([read.batch for read in reads], samples.sources)
        return Read(batch, problems=tuple(problem for read in reads for problem in read.problems))


@dataclasses.dataclass
class _GlobalGenerators:
    """Whether the task or the source uses a global random generator. The copies of a loader share it."""

    are_used: bool = False
    pool: workers.Pool | None = None
    """The processes that take over from the threads in that case. None of them starts before it is needed."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataLoader:
    readers: tuple[Reader, ...]
    sampler: Order
    names: tuple[str, ...] = ()
    """The sources' names, if the loader is that of a mixture."""
    seeds: tuple[int, ...] = ()
    """The seeds of those sources' transforms. The readers have the run's own."""
    shared_fields: dict[FieldPath, np.dtype] | None = None
    threads: int = 0
    pool: workers.Pool | None = None
    """The worker processes, one for each thread. Without them, the threads do the work themselves."""
    global_generators: _GlobalGenerators = dataclasses.field(default_factory=_GlobalGenerators)
    unmatched_classes: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """A message for each field whose classes have no name in common with the training data's."""
    bad: BadExamples = dataclasses.field(default_factory=lambda: BadExamples(0))
    leases: Sequence[Lease] = ()
    offset: int = 0
    """Is added to every training position, so that a fork with another batch size goes on at the next example."""

    @property
    def train(self) -> bool:
        return self.readers[0].train

    @functools.cached_property
    def source(self) -> Source:
        """The examples. Those of a mixture's sources follow one another."""
        sources = [reader.source for reader in self.readers]
        return sources[0] if len(sources) == 1 else joined.Joined(sources)

    @property
    def readable(self) -> Source:
        """The examples, with stand-ins for unreadable examples where the run allows any."""
        return tolerant(self.source, self.bad.limit)

    def singles(self) -> list["DataLoader"]:
        """Returns a plain loader for each source, as a run on that source alone would have."""
        if not self.names:
            return [self]
        seed = self.readers[0].seed
        shared: dict[str, Any] = {"bad": self.bad, "global_generators": self.global_generators}
        return [DataLoader(readers=(r,), sampler=Sampler(len(r.source), seed), **shared) for r in self.readers]

    def training_batches(
        self, steps: range, batch_size: int, rows: np.ndarray, patience: float | None = None
    ) -> Generator[Batch, None, None]:
        """Yields these `rows` of each step's batch. Row r of step s has position offset + s x batch_size + r.

        If a worker needs more than `patience` seconds for a batch, a None comes before that batch.
        """
        in_worker = self._in_worker()

        def worker(steps: range) -> Iterator[Read]:
            block_steps = max(1, min(_SAMPLED_AT_ONCE // batch_size, _MOST_STEPS_AHEAD // steps.step))
            for start in range(0, len(steps), block_steps):
                block = steps[start : start + block_steps]
                positions = self.offset + np.array(block, np.int64)[:, None] * batch_size + rows
                for step, *samples in zip(block, *self.sampler.sample(positions), strict=True):
                    with during(f"loading the batch of step {step + 1}"):
                        read = in_worker(Samples(*samples))
                    yield read

        return self._counted(parallel_ordered(worker, steps, self._threads(len(rows)), patience))

    def ordered_batches(self, batch_size: int, rows: np.ndarray | None = None) -> Generator[Batch, None, None]:
        """Yields every example once, in order.

        Without `rows`, the last batch is short, and unreadable examples are left out. With them, it is padded with
        real examples, which give finite losses.
        """
        in_worker = self._in_worker()

        def worker(starts: range) -> Iterator[Read]:
            for start in starts:
                count = min(batch_size, len(self.source) - start)
                wanted = np.arange(count) if rows is None else rows % count
                distinct, repeats = np.unique(wanted, return_inverse=True)
                read = in_worker(Samples.at(start + distinct))
                batch = read.batch
                if rows is None and ROW_SOURCES in batch:
                    repeats = np.flatnonzero(batch.pop(ROW_SOURCES) >= 0)
                yield read._replace(batch=map_fields(operator.itemgetter(repeats), batch) if len(repeats) else {})

        starts = range(0, len(self.source), batch_size)
        threads = self._threads(batch_size if rows is None else len(rows))
        return self._counted(parallel_ordered(worker, starts, threads))

    def first_batch(self, batch_size: int, rows: np.ndarray) -> Batch:
        """Returns a batch that shows the shapes. A mixture's takes its sources in turn, whatever their weights."""
        if self.names:
            turns, sources = np.divmod(rows, len(self.readers))
            sizes = np.array([len(reader.source) for reader in self.readers])
            return self.read(Samples(sources, turns % sizes[sources], turns))
        loader = dataclasses.replace(self, threads=0, pool=None, offset=0)  # Workers would read ahead.
        if self.train:
            return self._watched(lambda: next(loader.training_batches(range(1), batch_size, rows)))
        return self._watched(lambda: next(loader.ordered_batches(batch_size, rows)))

    def read(self, samples: Samples) -> Batch:
        """Returns these examples as one batch, from this very thread."""
        read = self._watched(lambda: self._mixer()(samples))
        self.bad.add(read.problems)
        return read.batch

    def close(self) -> None:
        """Ends the worker processes, and lets the cache evict this data."""
        for pool in (self.pool, self.global_generators.pool):
            if pool:
                pool.close()
        for lease in self.leases:
            lease.close()

    def _watched(self, read: Callable[[], T]) -> T:
        """Returns what `read` gives. If it turns out to use a global generator, it reads again with that seeded."""
        if self.global_generators.are_used or not any(reader.may_run_user_code for reader in self.readers):
            return read()
        result, self.global_generators.are_used = generators.watched(read)
        return read() if self.global_generators.are_used else result

    def _mixer(self) -> _Mixer:
        are_used = self.global_generators.are_used
        seeds = self.seeds or [reader.seed for reader in self.readers]
        readers = (
            dataclasses.replace(reader, seed=seed, seeds_globals=are_used and reader.may_run_user_code)
            for reader, seed in zip(self.readers, seeds, strict=False)
        )
        return _Mixer(tuple(readers), self.shared_fields)

    def _in_worker(self) -> Callable[[Samples], Read]:
        needs_processes = self.pool or (self.threads and self.global_generators.are_used)
        return self._in_processes if needs_processes else self._mixer()

    @functools.cached_property
    def _in_processes(self) -> Callable[[Samples], Read]:
        if self.pool:
            return _InProcesses(self.pool, self._mixer())
        assert self.global_generators.pool
        return _InProcessesIfPossible(self.global_generators.pool, self._mixer(), self.threads)

    def _threads(self, rows: int) -> int:
        """Returns how many threads read batches of this many rows. With 0, the caller reads them itself."""
        if self.pool or self.global_generators.are_used:
            return self.threads
        if self.threads and any(reader.has_latency for reader in self.readers):
            return max(self.threads, math.ceil(REQUESTS_AT_ONCE / rows), 2)
        return 0 if all(reader.is_quick for reader in self.readers) else self.threads

    def _counted(self, reads: Generator[Read | None, None, None]) -> Generator[Any, None, None]:
        """Yields the batches. Bad examples are counted here, so that they count in the order of the steps."""
        with contextlib.closing(reads):
            for read in reads:
                if read is None:
                    yield None
                    continue
                self.bad.add(read.problems)
                if read.batch:
                    yield read.batch


class _InProcesses:
    """Reads in worker processes. The first batch is also read here, to be sure that they give the same."""

    def __init__(self, pool: workers.Pool, mixer: _Mixer, most_bytes: float = math.inf) -> None:
        self._pool = pool
        self._mixer = mixer
        self._lock = threading.Lock()
        self._is_compared = False
        with _sending():
            self._function = workers.Function(mixer, most_bytes)

    def __call__(self, samples: Samples) -> Read:
        with _sending():
            read, warnings = self._pool.call(self._function, samples)
        workers.show(warnings)
        with self._lock:
            is_first = not self._is_compared
            self._is_compared = True
        if is_first:
            self._compare(samples, read)
        return read

    def _compare(self, samples: Samples, read: Read) -> None:
        def here() -> str:
            return fingerprint.of_examples([self._mixer(samples).batch])

        first = here()
        if first != fingerprint.of_examples([read.batch]) and first == here():  # Random data differs in any case.
            raise ConfigError(
                "a worker process gives other examples than this one. It imports your modules anew, so it misses a "
                "global that was set later. Make that value an attribute of the task, or use threads.",
                "data.worker_kind",
            )


class _InProcessesIfPossible:
    """Reads in worker processes if the first batch shows that they can do the work, and otherwise in this one.

    Both give the same examples, since threads take turns at the global generators. Processes are only faster.
    """

    def __init__(self, pool: workers.Pool, mixer: _Mixer, count: int) -> None:
        self._pool = pool
        self._mixer = mixer
        self._most_bytes = psutil.virtual_memory().available * _SHARE_FOR_COPIES / count
        self._lock = threading.Lock()
        self._read: Callable[[Samples], Read] | None = None

    def __call__(self, samples: Samples) -> Read:
        with self._lock:
            if not self._read:
                self._read, first = self._choose(samples)
                return first
        return self._read(samples)

    def _choose(self, samples: Samples) -> tuple[Callable[[Samples], Read], Read]:
        try:
            in_processes = _InProcesses(self._pool, self._mixer, self._most_bytes)
            return in_processes, in_processes(samples)
        except Exception as error:
            first = self._mixer(samples)  # If the data itself is at fault, this raises too.
            self._pool.close()
            cause = first_line(error).removeprefix("data.worker_kind: ").partition(". ")[0]
            console.say(f"The examples use a global random generator, and load one at a time, because {cause}.")
            return self._mixer, first


@contextlib.contextmanager
def _sending() -> Iterator[None]:
    try:
        yield
    except workers.UnsendableError as error:
        problem = f"the task or the data cannot be pickled for a worker process ({error})."
        raise ConfigError(f"{problem} Open such values on first use, or use threads.", "data.worker_kind") from None


def make_loader(
    readers: Sequence[Reader], names: Sequence[str], config: DataConfig, bad: BadExamples, leases: Sequence[Lease]
) -> DataLoader:
    """Returns the loader of one source or, with `names`, of a mixture. That gets its order later, from its weights."""
    gains_from_processes = config.threads and not all(reader.is_quick for reader in readers)
    loader = DataLoader(
        readers=tuple(readers),
        sampler=Sampler(len(readers[0].source), readers[0].seed),
        names=tuple(names),
        threads=config.threads,
        pool=workers.Pool(config.threads) if config.worker_kind == "processes" and gains_from_processes else None,
        global_generators=_GlobalGenerators(pool=workers.Pool(config.threads)),
        bad=bad,
        leases=leases,
    )
    return dataclasses.replace(loader, shared_fields=_shared_fields(loader)) if names else loader


def without_marks(batch: Batch) -> Batch:
    return {name: column for name, column in batch.items() if name != ROW_SOURCES}


def _shared_fields(loader: DataLoader) -> dict[FieldPath, np.dtype]:
    """Returns the types of a mixture's fields. It refuses sources whose examples would not make one batch."""
    rows = [fields(numeric(without_marks(single.first_batch(1, np.arange(1))))) for single in loader.singles()]
    shapes = [{"/".join(path): column.shape[1:] for path, column in row.items()} for row in rows]
    for name, shape in zip(loader.names, shapes, strict=True):
        if shape != shapes[0]:
            first = _list_shapes(shapes[0])
            other = _list_shapes(shape)
            raise ConfigError(
                f"the examples of {loader.names[0]} have {first or 'no numbers'}, and those of {name} have "
                f"{other or 'none'}. Give all sources the same fields and shapes, "
                "in the task's `prepare` or `transform`."
            )
    return {path: np.result_type(*(row[path] for row in rows)) for path in rows[0]}


def _list_shapes(shapes: dict[str, tuple[int, ...]]) -> str:
    return listing(f"{field} {shape}" for field, shape in sorted(shapes.items()))


def _at_least(column: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Widens numbers to this type. Anything else stays as it is, for the check of the batch to name."""
    return column.astype(np.result_type(column, dtype), copy=False) if column.dtype.kind in NUMBER_KINDS else column


def _marked(read: Read, source: int) -> Read:
    """Adds a column that has the source's number in each row, or -1 where the row stands in for a bad example."""
    rows = len(next(iter(fields(read.batch).values())))
    marks = np.full(rows, source, np.int32)
    if read.is_bad is not None:
        marks[read.is_bad] = -1
    return read._replace(batch=read.batch | {ROW_SOURCES: marks})
