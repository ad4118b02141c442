"""The data loader. It has threads or processes read chosen examples, and gives their batches in order."""

import contextlib
import dataclasses
import functools
import math
import operator
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import psutil

from elf import console
from elf.data import fingerprint, generators, parallel, wrappers
from elf.data.bad_examples import BadExamples
from elf.data.cache.store import Lease
from elf.data.config import DataConfig
from elf.data.parallel import parallel_ordered
from elf.data.reader import REQUESTS_AT_ONCE, Read, Reader
from elf.data.sampler import Samples, shuffled
from elf.data.source import NUMBER_KINDS, FieldPath, Source, fields, map_fields
from elf.data.spec import numeric
from elf.errors import ConfigError, during, first_line, listing
from elf.task import ROW_SOURCES, Batch
from elf.trees import nest

T = TypeVar("T")

_SHARE_FOR_COPIES = 1 / 8  # Processes that nobody asked for may take this much of the free memory for the data.


@dataclasses.dataclass(frozen=True)
class _BatchReader:
    """Reads a batch from one or several sources. It is all that a worker process needs."""

    readers: tuple[Reader, ...]
    shared_fields: dict[FieldPath, np.dtype] | None
    """For a mixture: the fields of numbers, which all sources have, with the type that holds each one's values."""

    def __call__(self, samples: Samples) -> Read:
        seeds = samples.seeds or [reader.seed for reader in self.readers]
        if self.shared_fields is None:
            reader = self.readers[0]
            read = reader.read(samples.indices, samples.positions, seeds[0])
            return _marked(read, source=0) if reader.max_bad else read
        reads = []
        for number in np.unique(samples.sources).tolist():
            rows = samples.sources == number
            read = self.readers[number].read(samples.indices[rows], samples.positions[rows], seeds[number])
            flat = fields(read.batch)
            shared = nest(
                (path, _at_least(flat[path], dtype)) for path, dtype in self.shared_fields.items() if path in flat
            )
            reads.append(_marked(read._replace(batch=shared), source=number))
        batch = wrappers.in_row_order([read.batch for read in reads], samples.sources)
        return Read(batch, problems=tuple(problem for read in reads for problem in read.problems))


@dataclasses.dataclass
class _GlobalGenerators:
    """Whether the task or the source uses a global random generator. The copies of a loader share it."""

    are_used: bool = False
    pool: parallel.Pool | None = None
    """The processes that take over from the threads in that case. None of them starts before it is needed."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataLoader:
    readers: tuple[Reader, ...]
    names: tuple[str, ...] = ()
    """The sources' names, if the loader is that of a mixture."""
    shared_fields: dict[FieldPath, np.dtype] | None = None
    threads: int = 0
    pool: parallel.Pool | None = None
    """The worker processes, one for each thread. Without them, the threads do the work themselves."""
    global_generators: _GlobalGenerators = dataclasses.field(default_factory=_GlobalGenerators)
    unmatched_classes: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """A message for each field whose classes have no name in common with the training data's."""
    bad: BadExamples = dataclasses.field(default_factory=lambda: BadExamples(0))
    leases: Sequence[Lease] = ()

    @property
    def seed(self) -> int:
        return self.readers[0].seed

    @property
    def readers_by_name(self) -> dict[str, Reader]:
        """A lone source has the empty name."""
        return dict(zip(self.names or [""], self.readers, strict=True))

    @property
    def sources(self) -> dict[str, Source]:
        return {name: reader.source for name, reader in self.readers_by_name.items()}

    @functools.cached_property
    def source(self) -> Source:
        """The examples. Those of a mixture's sources follow one another."""
        sources = list(self.sources.values())
        return sources[0] if len(sources) == 1 else wrappers.Joined(sources)

    @property
    def examples(self) -> int:
        return len(self.source)

    @property
    def uses_global_generators(self) -> bool:
        """It is known once the first batch has been read."""
        return self.global_generators.are_used

    def singles(self) -> list["DataLoader"]:
        """Returns a loader for each source alone."""
        shared: dict[str, Any] = {"bad": self.bad, "global_generators": self.global_generators}
        return [DataLoader(readers=(reader,), **shared) for reader in self.readers]

    def read(self, samples: Samples) -> Batch:
        """Returns these examples as one batch, from this very thread."""
        read = self._watched(lambda: self._batch_reader()(samples))
        self.bad.add(read.problems)
        return read.batch

    def first_batch(self, batch_size: int, rows: np.ndarray) -> Batch:
        """Returns a batch that shows the shapes. A mixture's takes its sources in turn, whatever their weights."""
        if self.names:
            turns, sources = np.divmod(rows, len(self.readers))
            sizes = np.array([len(reader.source) for reader in self.readers])
            return self.read(Samples(sources, turns % sizes[sources], turns))
        if self.readers[0].train:
            with during("loading the batch of step 1"):
                return self.read(Samples(np.zeros_like(rows), shuffled(rows, self.examples, self.seed), rows))
        distinct, repeats = np.unique(rows % min(batch_size, self.examples), return_inverse=True)
        return map_fields(operator.itemgetter(repeats), self.read(Samples.at(distinct)))

    def ordered_batches(self, batch_size: int, rows: np.ndarray | None = None) -> Generator[Batch, None, None]:
        """Yields every example once, in order.

        Without `rows`, the last batch is short, and unreadable examples are left out. With them, it is padded with
        real examples, which give finite losses.
        """

        def work(read: Callable[[Samples], Read], starts: range) -> Iterator[tuple[Read, np.ndarray]]:
            for start in starts:
                count = min(batch_size, self.examples - start)
                wanted = np.arange(count) if rows is None else rows % count
                distinct, repeats = np.unique(wanted, return_inverse=True)
                yield read(Samples.at(start + distinct)), repeats

        starts = range(0, self.examples, batch_size)
        with contextlib.closing(self.in_workers(work, starts, batch_size if rows is None else len(rows))) as results:
            for batch, repeats in filter(None, results):
                kept = np.flatnonzero(batch.pop(ROW_SOURCES) >= 0) if rows is None and ROW_SOURCES in batch else repeats
                if len(kept):
                    yield map_fields(operator.itemgetter(kept), batch)

    def in_workers(
        self,
        work: Callable[[Callable[[Samples], Read], range], Iterator[tuple[Read, T]]],
        items: range,
        rows: int,
        patience: float | None = None,
    ) -> Generator[tuple[Batch, T] | None, None, None]:
        """Yields a batch of this many `rows` for each of the items, in order, with whatever `work` adds to it.

        Each worker calls `work` with a function that reads, and with its share of the items. If a batch takes more
        than `patience` seconds, a None comes before it.
        """
        needs_processes = self.pool or (self.threads and self.uses_global_generators)
        read = self._in_processes if needs_processes else self._batch_reader()
        results = parallel_ordered(functools.partial(work, read), items, self._threads(rows), patience)
        with contextlib.closing(results):
            for result in results:
                if result is None:
                    yield None
                    continue
                (batch, _, problems), addition = result
                self.bad.add(problems)  # They are counted here, so that they count in the order of the steps.
                yield batch, addition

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

    def _batch_reader(self) -> _BatchReader:
        readers = (
            dataclasses.replace(reader, seeds_globals=self.uses_global_generators and reader.may_run_user_code)
            for reader in self.readers
        )
        return _BatchReader(tuple(readers), self.shared_fields)

    @functools.cached_property
    def _in_processes(self) -> Callable[[Samples], Read]:
        if self.pool:
            return _InProcesses(self.pool, self._batch_reader())
        assert self.global_generators.pool
        return _InProcessesIfPossible(self.global_generators.pool, self._batch_reader(), self.threads)

    def _threads(self, rows: int) -> int:
        """Returns how many threads read batches of this many rows. With 0, the caller reads them itself."""
        if self.pool or self.global_generators.are_used:
            return self.threads
        if self.threads and any(reader.has_latency for reader in self.readers):
            return max(self.threads, math.ceil(REQUESTS_AT_ONCE / rows), 2)
        return 0 if all(reader.is_quick for reader in self.readers) else self.threads


class _InProcesses:
    """Reads in worker processes. The first batch is also read here, to be sure that they give the same."""

    def __init__(self, pool: parallel.Pool, read_here: _BatchReader, most_bytes: float = math.inf) -> None:
        self._pool = pool
        self._read_here = read_here
        self._lock = threading.Lock()
        self._is_compared = False
        with _sending():
            self._function = parallel.Function(read_here, most_bytes)

    def __call__(self, samples: Samples) -> Read:
        with _sending():
            read, warnings = self._pool.call(self._function, samples)
        parallel.show_warnings(warnings)
        with self._lock:
            is_first = not self._is_compared
            self._is_compared = True
        if is_first:
            self._compare(samples, read)
        return read

    def _compare(self, samples: Samples, read: Read) -> None:
        def here() -> str:
            return fingerprint.of_examples([self._read_here(samples).batch])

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

    def __init__(self, pool: parallel.Pool, read_here: _BatchReader, count: int) -> None:
        self._pool = pool
        self._read_here = read_here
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
            in_processes = _InProcesses(self._pool, self._read_here, self._most_bytes)
            return in_processes, in_processes(samples)
        except Exception as error:
            first = self._read_here(samples)  # If the data itself is at fault, this raises too.
            self._pool.close()
            cause = first_line(error).removeprefix("data.worker_kind: ").partition(". ")[0]
            console.say(f"The examples use a global random generator, and load one at a time, because {cause}.")
            return self._read_here, first


@contextlib.contextmanager
def _sending() -> Iterator[None]:
    try:
        yield
    except parallel.UnsendableError as error:
        problem = f"the task or the data cannot be pickled for a worker process ({error})."
        raise ConfigError(f"{problem} Open such values on first use, or use threads.", "data.worker_kind") from None


def make_loader(
    readers: Sequence[Reader], names: Sequence[str], config: DataConfig, bad: BadExamples, leases: Sequence[Lease]
) -> DataLoader:
    """Returns the loader of one source or, with `names`, of a mixture."""
    gains_from_processes = config.threads and not all(reader.is_quick for reader in readers)
    loader = DataLoader(
        readers=tuple(readers),
        names=tuple(names),
        threads=config.threads,
        pool=parallel.Pool(config.threads) if config.worker_kind == "processes" and gains_from_processes else None,
        global_generators=_GlobalGenerators(pool=parallel.Pool(config.threads)),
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
