"""The data loader. It reads the examples that a sampler chooses, transforms them, and makes batches on the host."""

import dataclasses
import operator
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import numpy as np

from elf.data import labels
from elf.data.dataset import Dataset
from elf.data.prefetch import parallel_ordered
from elf.data.sampler import Sampler, Samples
from elf.data.source import Columns, Source, as_example, collate, map_fields
from elf.errors import during
from elf.task import Batch, Task, hook

# So many positions are sampled at once. For one small batch, the shuffle would cost more than reading the rows.
_SAMPLED_AT_ONCE = 16384


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataLoader:
    sources: tuple[Source, ...]
    sampler: Sampler
    transform: Callable[..., Batch] | None
    train: bool
    threads: int
    offset: int = 0
    """Is added to every training position, so that a fork with another batch size goes on at the next example."""
    check: labels.BatchCheck | None = None
    """Sees each batch, for what could not be checked before the run."""
    first_gaps: Mapping[tuple[str, ...], int] = dataclasses.field(default_factory=dict)
    """By field: the first row that has no numbers there, where that is known."""

    @property
    def source(self) -> Source:
        """The loader's source. A config gives each loader exactly one."""
        (source,) = self.sources
        return source

    def training_batches(
        self, steps: range, batch_size: int, rows: np.ndarray, patience: float | None = None
    ) -> Generator[Batch, None, None]:
        """Yields these `rows` of each step's batch. Row r of step s has position offset + s x batch_size + r.

        If a worker needs more than `patience` seconds for a batch, a None comes before that batch.
        """
        block_steps = max(1, _SAMPLED_AT_ONCE // batch_size)

        def worker(steps: range) -> Iterator[Batch]:
            for start in range(0, len(steps), block_steps):
                block = steps[start : start + block_steps]
                positions = self.offset + np.array(block, np.int64)[:, None] * batch_size + rows
                for step, *samples in zip(block, *self.sampler.sample(positions), strict=True):
                    with during(f"loading the batch of step {step + 1}"):
                        batch = self.read(Samples(*samples))
                    yield batch

        return parallel_ordered(worker, steps, self._useful_threads, patience)

    def ordered_batches(self, batch_size: int, rows: np.ndarray | None = None) -> Generator[Batch, None, None]:
        """Yields every example once, in order.

        Without `rows`, the last batch is short. With them, it is padded with real examples, which give finite losses.
        """

        def worker(starts: range) -> Iterator[Batch]:
            for start in starts:
                count = min(batch_size, len(self.source) - start)
                wanted = np.arange(count) if rows is None else rows % count
                distinct, repeats = np.unique(wanted, return_inverse=True)
                batch = self.read(Samples.at(start + distinct))
                yield map_fields(operator.itemgetter(repeats), batch)

        return parallel_ordered(worker, range(0, len(self.source), batch_size), self._useful_threads)

    def first_batch(self, batch_size: int, rows: np.ndarray) -> Batch:
        loader = dataclasses.replace(self, threads=0, offset=0)  # Threads would read ahead.
        if self.train:
            return next(loader.training_batches(range(1), batch_size, rows))
        return next(loader.ordered_batches(batch_size, rows))

    def read(self, samples: Samples) -> Batch:
        """Returns these examples as one batch."""
        if self.transform or len(self.sources) > 1:
            batch = collate(list(map(self._example, *(column.tolist() for column in samples))))
        else:
            batch = self.source.take(samples.indices)
        if self.check:
            self.check(batch, samples.indices)
        return batch

    def _example(self, source: int, index: int, position: int) -> Batch:
        example = self.sources[source][index]
        if not self.transform:
            return example
        rng = np.random.default_rng([self.sampler.seed, int(self.train), position])
        with during(f"transforming example {index}"):
            return as_example(self.transform(map_fields(_copy, example), rng, train=self.train))

    @property
    def _useful_threads(self) -> int:
        """Threads gain nothing where a batch is one indexing call."""
        is_arrays = all(isinstance(source, Columns) and source.is_even for source in self.sources)
        return 0 if is_arrays and not self.transform else self.threads


def make_loader(
    dataset: Dataset,
    task: Task,
    options: Mapping[str, Any] | None,
    *,
    train: bool,
    seed: int,
    strict: bool,
    max_examples: int | None = None,
) -> DataLoader:
    """Returns the loader of a data set, after the cache, the task's `prepare` and the checks of its labels.

    `options` are the task's keys in the config. With `strict`, a bad label is an error, and otherwise a warning.
    """
    source = dataset.examples(task, options, train=train)
    if not train:
        source = source.part(range(len(source))[:max_examples])
    transform = hook(task, "transform")
    check = None
    if class_labels := task._class_labels():
        check = labels.check_labels(source, dataset.name, *class_labels, strict=strict, has_transform=bool(transform))
    may_skip_gaps = train and not strict  # A run that has begun may end before it comes to a gap.
    return DataLoader(
        sources=(source,),
        sampler=Sampler(len(source), seed),
        transform=transform,
        train=train,
        threads=dataset.config.threads,
        check=check,
        first_gaps={} if may_skip_gaps else dataset.first_gaps(task),
    )


def _copy(value: Any) -> Any:
    """A transform may work in place, and that must not change the data set."""
    return value.copy() if isinstance(value, np.ndarray | list) else value
