"""The data loader. Its threads or processes read chosen examples, transform them, and stack them into batches."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import math
import operator
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import psutil

from elf import console, trees
from elf.data import bad_examples, labels, parallel
from elf.data.bad_examples import BadExamples
from elf.data.cache.store import Lease
from elf.data.config import DataConfig
from elf.data.examples import (
    NUMBER_KINDS,
    DTypes,
    as_example,
    collate,
    digest_examples,
    fields,
    in_row_order,
    map_fields,
    numeric,
)
from elf.data.formats.python import View
from elf.data.sampler import Samples, shuffled
from elf.data.source import Columns, Gaps, Mixture, Source
from elf.errors import ConfigError, during, first_line, listing
from elf.task import ROW_SOURCES, Batch

T = TypeVar("T")

_REQUESTS_AT_ONCE = 64  # This many examples are on their way from a remote store at a time.
_SHARE_FOR_COPIES = 1 / 8  # Processes that nobody asked for may take this much of the free memory for the data.


class Read(NamedTuple):
    batch: Batch
    problems: tuple[str, ...] = ()
    """Why some examples could not be read. Others stand in for them."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reader:
    """Reads the examples of one source. It is all that a worker process needs."""

    source: Source
    transform: Callable[..., Batch] | None
    train: bool
    seed: int
    """The run's seed. A source of a mixture may be read with another."""
    max_bad: int
    mark: int | None
    """The source's number, which each row gets as `ROW_SOURCES`. A stand-in gets -1. None leaves the field out."""
    has_latency: bool
    check: labels.BatchCheck | None
    """Sees each batch, for what could not be checked before the run."""
    first_gaps: Gaps

    @property
    def is_quick(self) -> bool:
        """Whether a batch takes so little work that more workers would gain nothing."""
        return self.source.is_quick and not (self.transform or self.has_latency)

    @property
    def may_run_user_code(self) -> bool:
        source = self.source
        is_plain_data = source.is_quick or (source.is_in_memory and not isinstance(source, View))
        return bool(self.transform) or not is_plain_data

    def read(self, indices: np.ndarray, positions: np.ndarray, seed: int, *, seeds_globals: bool = False) -> Read:
        """Returns these examples. The seed and an example's position decide the random numbers of its transform.

        With `seeds_globals`, each example also gets the global random generators to itself, seeded in the same way.
        """
        seeds_globals = seeds_globals and self.may_run_user_code
        may_be_bad = self.max_bad and not isinstance(self.source, Columns)
        problems: Sequence[list[str]] = ()
        if self.transform or self.has_latency or seeds_globals or may_be_bad:
            each = _requests().map if self.has_latency else map
            read = functools.partial(self._readable, seed, seeds_globals)
            examples, problems = zip(*each(read, indices.tolist(), positions.tolist()), strict=True)
            batch = collate(examples, lambda row: self.source.where(int(indices[row])))
        else:
            batch = self.source.take(indices)
        if self.check:
            self.check(batch, indices)
        if self.mark is not None:
            marks = np.full(len(indices), self.mark, np.int32)
            marks[[row for row, found in enumerate(problems) if found]] = -1
            batch = batch | {ROW_SOURCES: marks}
        return Read(batch, tuple(itertools.chain(*problems)))

    def _readable(self, seed: int, seeds_globals: bool, index: int, position: int) -> tuple[Batch, list[str]]:
        """Returns the example, or else a stand-in for it, with the reasons."""
        entropy = [seed, int(self.train), position]
        problems: list[str] = []
        if not self.max_bad:
            return self._example(entropy, seeds_globals, index), problems

        def reject(index: int, error: Exception) -> None:
            problems.append(bad_examples.describe(error, self.source, index))
            bad_examples.check_count(len(problems), self.max_bad, problems[-1])

        read = functools.partial(self._example, entropy, seeds_globals)
        return bad_examples.first_readable(read, index, len(self.source), reject), problems

    def _example(self, entropy: list[int], seeds_globals: bool, index: int) -> Batch:
        fetched = self.source.example(index) if self.has_latency else None  # Requests must not wait for each other.
        with _seeded(entropy) if seeds_globals else contextlib.nullcontext():
            example = self.source.example(index) if fetched is None else fetched
            if not self.transform:
                return example
            rng = np.random.default_rng(entropy)
            with during(f"transforming example {index}"):
                return as_example(self.transform(map_fields(_copy, example), rng, train=self.train))


class DataLoader:
    """The readers of a mixture's sources, or of a lone source, and the workers that run them."""

    def __init__(
        self, readers: dict[str, Reader], config: DataConfig, bad: BadExamples, leases: Sequence[Lease]
    ) -> None:
        self.readers = readers
        """By the names of their sources. A lone source has the empty name."""
        self.sources = {name: reader.source for name, reader in readers.items()}
        first, *others = readers.values()
        self.source = Mixture(list(self.sources.values())) if others else first.source
        """All the examples."""
        self.examples = len(self.source)
        self.seed = first.seed
        self.uses_global_generators = False
        """Whether the task or a source does. It is known once the first batch has been read."""
        self.unmatched_classes: Mapping[str, str] = {}
        """A message for each field whose classes have no name in common with the training data's."""
        self._bad = bad
        self._leases = leases
        self._threads = config.threads
        self._is_quick = all(reader.is_quick for reader in readers.values())
        self._wants_processes = config.worker_kind == "processes" and not self._is_quick
        self._pool = parallel.Pool(config.threads)  # No process starts before it is needed.
        self._shared_fields: DTypes = {}
        if "" not in readers:
            self._shared_fields = self._find_shared_fields()

    def read(self, samples: Samples) -> Batch:
        """Returns these examples as one batch, from this very thread."""
        if self.uses_global_generators or not any(reader.may_run_user_code for reader in self.readers.values()):
            read = self._read_function()(samples)
        else:
            read, self.uses_global_generators = parallel.watch_generators(lambda: self._read_function()(samples))
            if self.uses_global_generators:
                return self.read(samples)  # This time they are seeded.
        self._bad.add(read.problems)
        return read.batch

    def first_batch(self, batch_size: int, rows: np.ndarray) -> Batch:
        """Returns a batch that shows the shapes. A mixture's takes its sources in turn, whatever their weights."""
        if "" not in self.readers:
            turns, sources = np.divmod(rows, len(self.readers))
            sizes = np.array([len(source) for source in self.sources.values()])
            return self.read(Samples(sources, turns % sizes[sources], turns))
        if self.readers[""].train:
            return self._first_training_rows(0, self.source, rows)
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
        read = self._read_function()
        threads = 0 if self._is_quick else self._threads  # With 0, the caller reads the batches itself.
        if threads and (self._wants_processes or self.uses_global_generators):
            read = self._in_processes
        elif threads and any(reader.has_latency for reader in self.readers.values()):
            threads = max(threads, math.ceil(_REQUESTS_AT_ONCE / rows), 2)
        results = parallel.parallel_ordered(functools.partial(work, read), items, threads, patience)
        with contextlib.closing(results):
            for result in results:
                if result is None:
                    yield None
                    continue
                (batch, problems), addition = result
                self._bad.add(problems)  # They are counted here, so that they count in the order of the steps.
                yield batch, addition

    def close(self) -> None:
        """Ends the worker processes, and lets the cache evict this data."""
        self._pool.close()
        for lease in self._leases:
            lease.close()

    def _read_function(self) -> Callable[[Samples], Read]:
        return functools.partial(_read, list(self.readers.values()), self._shared_fields, self.uses_global_generators)

    @functools.cached_property
    def _in_processes(self) -> Callable[[Samples], Read]:
        room = psutil.virtual_memory().available * _SHARE_FOR_COPIES / self._threads
        most_bytes = math.inf if self._wants_processes else room
        return _InProcesses(self._pool, self._read_function(), most_bytes, is_required=self._wants_processes)

    def _first_training_rows(self, number: int, source: Source, rows: np.ndarray) -> Batch:
        with during("loading the batch of step 1"):
            return self.read(Samples(np.full_like(rows, number), shuffled(rows, len(source), self.seed), rows))

    def _find_shared_fields(self) -> DTypes:
        """Returns the types of a mixture's fields. It refuses sources whose examples would not make one batch."""
        batches = [
            self._first_training_rows(number, source, np.arange(1))
            for number, source in enumerate(self.sources.values())
        ]
        rows = [fields(numeric(batch)) for batch in batches]
        shapes = [
            sorted(f"{'/'.join(path)} {column.shape[1:]}" for path, column in row.items() if path != (ROW_SOURCES,))
            for row in rows
        ]
        names = list(self.readers)
        for name, shape in zip(names, shapes, strict=True):
            if shape != shapes[0]:
                raise ConfigError(
                    f"the examples of {names[0]} have {listing(shapes[0]) or 'no numbers'}, and those of {name} have "
                    f"{listing(shape) or 'none'}. Give all sources the same fields and shapes, "
                    "in the task's `prepare` or `transform`."
                )
        return {path: np.result_type(*(row[path] for row in rows)) for path in rows[0]}


def _read(readers: Sequence[Reader], shared_fields: DTypes, seeds_globals: bool, samples: Samples) -> Read:
    """Reads a batch. That of a mixture keeps only the `shared_fields`, in types that hold any source's values."""
    seeds = samples.seeds or [reader.seed for reader in readers]
    if not shared_fields:  # All the rows are of one source.
        number = samples.sources[0]
        return readers[number].read(samples.indices, samples.positions, seeds[number], seeds_globals=seeds_globals)
    batches = []
    problems: list[str] = []
    for number in np.unique(samples.sources).tolist():
        rows = samples.sources == number
        read = readers[number].read(
            samples.indices[rows], samples.positions[rows], seeds[number], seeds_globals=seeds_globals
        )
        flat = fields(read.batch)
        batches.append(
            trees.nest((path, _at_least(flat[path], dtype)) for path, dtype in shared_fields.items() if path in flat)
        )
        problems += read.problems
    return Read(in_row_order(batches, samples.sources), tuple(problems))


class _InProcesses:
    """Reads in worker processes. None of their batches is used before one has been compared with this process's own.

    If they cannot do the work and are not required, this process does it. It gives the same examples, since its threads
    take turns at the global generators. Processes are only faster.
    """

    def __init__(
        self, pool: parallel.Pool, read_here: Callable[[Samples], Read], most_bytes: float, *, is_required: bool
    ) -> None:
        self._pool = pool
        self._read_here = read_here
        self._most_bytes = most_bytes
        self._is_required = is_required
        self._function: parallel.Function | None = None
        self._lock = threading.Lock()
        self._is_compared = False
        self._has_given_up = False

    def __call__(self, samples: Samples) -> Read:
        if self._has_given_up:
            return self._read_here(samples)
        try:
            return self._read_in_worker(samples)
        except Exception as error:
            if self._is_required or (self._is_compared and not self._has_given_up):
                raise
            read = self._read_here(samples)  # If the data itself is at fault, this raises too.
            self._give_up(first_line(error).removeprefix("data.worker_kind: ").partition(". ")[0])
            return read

    def _read_in_worker(self, samples: Samples) -> Read:
        try:
            with self._lock:
                self._function = self._function or parallel.Function(self._read_here, self._most_bytes)
            read, warnings = self._pool.call(self._function, samples)
        except parallel.UnsendableError as error:
            problem = f"the task or the data cannot be pickled for a worker process ({error})."
            raise ConfigError(f"{problem} Open such values on first use, or use threads.", "data.worker_kind") from None
        parallel.show_warnings(warnings)
        with self._lock:
            if not self._is_compared:
                self._compare(samples, read)
                self._is_compared = True
        return read

    def _compare(self, samples: Samples, read: Read) -> None:
        def here() -> str:
            return digest_examples([self._read_here(samples).batch])

        first = here()
        if first != digest_examples([read.batch]) and first == here():  # Random data differs in any case.
            raise ConfigError(
                "a worker process gives other examples than this one. It imports your modules anew, so it misses a "
                "global that was set later. Make that value an attribute of the task, or use threads.",
                "data.worker_kind",
            )

    def _give_up(self, cause: str) -> None:
        with self._lock:
            if not self._has_given_up:
                self._has_given_up = True
                self._pool.close()
                console.say(f"The examples use a global random generator, and load one at a time, because {cause}.")


def _seeded(entropy: list[int]) -> contextlib.AbstractContextManager[None]:
    (seed,) = np.random.SeedSequence([*entropy, 1]).generate_state(1, np.uint64).tolist()
    return parallel.seeded_generators(seed)


@functools.cache
def _requests() -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(_REQUESTS_AT_ONCE, "elf-ranges")


def _copy(value: Any) -> Any:
    """Returns a copy of an array or a list. A transform may work in place, and that must not change the data set."""
    return value.copy() if isinstance(value, np.ndarray | list) else value


def _at_least(column: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Widens numbers to this type. Anything else stays as it is, for the check of the batch to name."""
    return column.astype(np.result_type(column, dtype), copy=False) if column.dtype.kind in NUMBER_KINDS else column
