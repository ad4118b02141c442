"""The protocol between the data and the trainer, and its implementation for sources that have an index.

Batches start from a state, and each one carries the state after it, since prefetching runs ahead of training.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from elf.data import sampler
from elf.data.loader import DataLoader, Read
from elf.data.sampler import Sampler, Samples, State, Weights
from elf.errors import during
from elf.task import Batch

DataState = Any
"""A JSON value that says where the data stands. Only the `Batches` that made it looks inside, and nobody changes it."""


class Loaded(NamedTuple):
    batch: Batch
    state: DataState
    """The data's state after this batch."""


class RowOrigin(NamedTuple):
    """Where one row of a batch comes from."""

    source: str | None
    """The name of its source, in a mixture."""
    index: int  # type: ignore[assignment]
    where: str
    text: str | None


class Batches(Protocol):
    """A run's training data. `rows` are the rows of each batch that this host reads."""

    def read(
        self, state: DataState, steps: range, rows: np.ndarray, patience: float | None = None
    ) -> Generator[Loaded | None, None, None]:
        """Yields a batch for each step. `state` is that before the first, and `range(3, 4)` is the fourth update.

        If a batch takes more than `patience` seconds, a None comes before it.
        """

    def read_last(self, state: DataState, rows: np.ndarray) -> Batch | None:
        """Returns the batch that led to this state, or None if it cannot be read again."""

    def explain_last(self, state: DataState, losses: np.ndarray) -> list[RowOrigin]:
        """Returns where each row of that batch comes from. `losses` are its unreduced ones, `[B, n]`."""

    def metrics(self, state: DataState) -> dict[str, float]:
        """Returns what the run logs about its data, such as the epoch."""

    def expected_counts(self, state: DataState, stop: int) -> dict[str, float]:
        """Returns about how many examples each source will have given at step `stop`, by its name."""


@dataclasses.dataclass(frozen=True)
class ShuffledBatches:
    """The `Batches` of a loader's sources, in the order of a sampler."""

    loader: DataLoader
    sampler: Sampler

    def read(
        self, state: State, steps: range, rows: np.ndarray, patience: float | None = None
    ) -> Generator[Loaded | None, None, None]:
        def work(read: Callable[[Samples], Read], own_steps: range) -> Iterator[tuple[Read, DataState]]:
            for samples, after in self.sampler.samples(state, steps.stop, rows, own_steps):
                with during(f"loading the batch of step {after['step']}"):
                    result = read(samples)
                yield result, after

        assert state["step"] == steps.start or not steps
        with contextlib.closing(self.loader.in_workers(work, steps, len(rows), patience)) as results:
            for result in results:
                yield result and Loaded(*result)

    def read_last(self, state: State, rows: np.ndarray) -> Batch | None:
        if not state["last"]:
            return None
        with during(f"loading the batch of step {state['step']}"):
            return self.loader.read(*self.sampler.samples_before([state], rows))

    def explain_last(self, state: State, losses: np.ndarray) -> list[RowOrigin]:
        (samples,) = self.sampler.samples_before([state], np.arange(len(losses)))
        sources = list(self.loader.sources.items())
        origins = []
        for number, index, of_row in zip(samples.sources.tolist(), samples.indices.tolist(), losses, strict=True):
            name, source = sources[number]
            origins.append(RowOrigin(name or None, index, *source.explain(index, of_row)))
        return origins

    def metrics(self, state: State) -> dict[str, float]:
        return {
            f"data/{name}/epoch" if name else "train/epoch": state["sources"][name]["count"] / size
            for name, size in self.sampler.sizes.items()
        }

    def expected_counts(self, state: State, stop: int) -> dict[str, float]:
        return self.sampler.expected_counts(state, stop)


def first_state(
    loader: DataLoader, batch_size: int, saved: DataState, renamed: Mapping[str, str], *, is_fork: bool
) -> DataState:
    """Returns the state at the start of a run. `saved` is that of its checkpoint, or None.

    `renamed` has the present name of each of the checkpoint's sources that goes on.
    """
    return sampler.first_state(list(loader.sources), loader.seed, batch_size, saved, renamed, is_fork=is_fork)


def examples_seen(state: DataState) -> int:
    return sum(position["count"] for position in state["sources"].values())


def shuffled_batches(loader: DataLoader, batch_size: int, weights: Weights) -> Batches:
    sizes = {name: len(source) for name, source in loader.sources.items()}
    return ShuffledBatches(loader, Sampler(sizes=sizes, weights=weights, batch_size=batch_size, seed=loader.seed))
