"""Reads chosen examples of one source, transforms them, and stacks them. Threads and worker processes both use it."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from elf.data import bad_examples, generators, labels, wrappers
from elf.data.config import DataConfig
from elf.data.dataset import Examples
from elf.data.source import Columns, Gaps, Source, as_example, collate, map_fields
from elf.errors import during
from elf.task import Batch, Task, hook

REQUESTS_AT_ONCE = 64
"""So many examples are on their way from a remote store at a time."""
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "weka", "panfs", "afs", "fuse.")


class Read(NamedTuple):
    batch: Batch
    is_bad: np.ndarray | None = None
    """Which rows stand in for unreadable examples."""
    problems: tuple[str, ...] = ()
    """Why those could not be read."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reader:
    source: Source
    transform: Callable[..., Batch] | None
    train: bool
    seed: int
    """The run's seed. A source of a mixture may be read with another."""
    max_bad: int = 0
    has_latency: bool = False
    check: labels.BatchCheck | None = None
    """Sees each batch, for what could not be checked before the run."""
    first_gaps: Gaps = dataclasses.field(default_factory=dict)
    seeds_globals: bool = False
    """Whether each example gets the global random generators to itself, seeded by its position."""

    @property
    def is_quick(self) -> bool:
        """Whether a batch takes so little work that more workers would gain nothing."""
        return self.source.is_quick and not (self.transform or self.has_latency)

    @property
    def may_run_user_code(self) -> bool:
        source = self.source
        is_plain_data = source.is_quick or (source.is_in_memory and not isinstance(source, wrappers.View))
        return bool(self.transform) or not is_plain_data

    def read(self, indices: np.ndarray, positions: np.ndarray, seed: int) -> Read:
        """Returns these examples. The seed and an example's position decide the random numbers of its transform."""
        may_be_bad = self.max_bad and not isinstance(self.source, Columns)
        if self.transform or self.has_latency or self.seeds_globals or may_be_bad:
            each = _requests().map if self.has_latency else map
            read = functools.partial(self._readable, seed)
            examples, problems = zip(*each(read, indices.tolist(), positions.tolist()), strict=True)
            is_bad = np.array([bool(found) for found in problems])
            batch = collate(examples, lambda row: self.source.where(int(indices[row])))
            result = Read(batch, is_bad, tuple(problem for found in problems for problem in found))
        else:
            result = Read(self.source.take(indices))
        if self.check:
            self.check(result.batch, indices)
        return result

    def _readable(self, seed: int, index: int, position: int) -> tuple[Batch, list[str]]:
        """Returns the example, or else a stand-in for it, with the reasons."""
        problems: list[str] = []
        if not self.max_bad:
            return self._example(index, position, seed), problems

        def reject(index: int, error: Exception) -> None:
            problems.append(bad_examples.describe(error, self.source, index))
            bad_examples.check_count(len(problems), self.max_bad, problems[-1])

        read = functools.partial(self._example, position=position, seed=seed)
        return bad_examples.first_readable(read, index, len(self.source), reject), problems

    def _example(self, index: int, position: int, seed: int) -> Batch:
        entropy = [seed, int(self.train), position]
        fetched = self.source.example(index) if self.has_latency else None  # Requests must not wait for each other.
        with self._global_generators(entropy):
            example = self.source.example(index) if fetched is None else fetched
            if not self.transform:
                return example
            rng = np.random.default_rng(entropy)
            with during(f"transforming example {index}"):
                return as_example(self.transform(map_fields(_copy, example), rng, train=self.train))

    def _global_generators(self, entropy: list[int]) -> contextlib.AbstractContextManager[None]:
        if not self.seeds_globals:
            return contextlib.nullcontext()
        (seed,) = np.random.SeedSequence([*entropy, 1]).generate_state(1, np.uint64).tolist()
        return generators.seeded(seed)


def make_reader(
    name: str,
    examples: Examples,
    task: Task,
    seed: int,
    max_bad: int,
    most: int | None,
    class_labels: tuple[str, int] | None,
    *,
    train: bool,
    strict: bool,
    config: DataConfig,
) -> Reader:
    """Returns the reader of the first `most` examples, after the task's view and the checks of their labels.

    `class_labels` are the labels' field and the number of classes. With `strict`, a bad label is an error, and
    otherwise a warning.
    """
    source = wrappers.viewed(task, examples.source, name, train=train)
    has_same_rows = source is examples.source
    if most is not None and most < len(source):
        source = source.part(range(most))
    transform = hook(task, "transform")
    check = None
    if class_labels:
        readable = bad_examples.tolerant(source, max_bad)
        check = labels.check_labels(readable, name, *class_labels, strict=strict, has_transform=bool(transform))
    may_skip_gaps = train and not strict  # A run that has begun may end before it comes to a gap.
    first_gaps: Gaps = {}
    if examples.first_gaps and has_same_rows and not may_skip_gaps:
        first_gaps = examples.first_gaps
    return Reader(
        source=source,
        transform=transform,
        train=train,
        seed=seed,
        max_bad=max_bad,
        has_latency=examples.has_latency or _is_on_network(source, name, config, is_tokens=examples.source.is_tokens),
        check=check,
        first_gaps=first_gaps,
    )


def _is_on_network(source: Source, name: str, config: DataConfig, *, is_tokens: bool) -> bool:
    """Returns whether a large source of arrays is on a mount such as NFS, where reading at random mostly waits."""
    if source.is_in_memory or not source.is_quick:
        return False
    path = Path(os.path.realpath(name if is_tokens else config.cache_root))  # Tokens are read where they are.
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kind = next((kinds[folder] for folder in (path, *path.parents) if folder in kinds), "")
    return kind.startswith(_NETWORK_FILE_SYSTEMS)


@functools.cache
def _requests() -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(REQUESTS_AT_ONCE, "elf-ranges")


def _copy(value: Any) -> Any:
    """Returns a copy of an array or a list. A transform may work in place, and that must not change the data set."""
    return value.copy() if isinstance(value, np.ndarray | list) else value
