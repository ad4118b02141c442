"""Takes opened sources through the task's hooks to loaders."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

from elf.config.schema import validate
from elf.config.syntax import plain
from elf.data import labels
from elf.data.bad_examples import BadExamples
from elf.data.cache.catalog import Part
from elf.data.cache.store import Identity
from elf.data.loader import DataLoader, make_loader
from elf.data.preparing import Preparer
from elf.data.reader import Reader, make_reader
from elf.data.source import ClassNames, Source
from elf.data.wrappers import Joined
from elf.errors import ConfigError, during, under
from elf.task import Task, hook
from elf.trainer.config import Config
from elf.trainer.datasets import KeyedDataset
from elf.trainer.host_group import ALONE, HostGroup
from elf.trainer.run_cache import RunCache


@dataclasses.dataclass
class DataPipeline:
    config: Config
    task: Task
    options: Mapping[str, Any] | None
    """The task's keys in the config, or None for a task that was passed from Python."""
    bad: BadExamples = dataclasses.field(default_factory=lambda: BadExamples(0))
    crew: HostGroup = ALONE
    """Every host of it must make its pipeline at the same point."""
    run_cache: RunCache | None = None
    is_resume: bool = False

    def __post_init__(self) -> None:
        self._preparer = Preparer(self.task, self.options, self.config.data, is_resume=self.is_resume)
        if hook(self.task, "describe") or hook(self.task, "prepare"):
            key = self.crew.in_turns(lambda: self._preparer.key)  # It may download a tokenizer.
            if not key.is_declared:
                self._preparer.owner = (self.run_cache or RunCache(self.config.data)).open(self.crew)

    def check_prepares_for_others(self) -> None:
        """Refuses to prepare ahead of a run that could not use the result."""
        if hook(self.task, "prepare") and not self._preparer.key.is_declared:
            raise ConfigError(
                "the task has no `cache_key`, so a run would not reuse what `prepare` makes here. Give it that method, "
                "and return whatever the rows depend on, such as {'version': 1, 'size': self.size}."
            )

    def describe(self, sources: list[KeyedDataset]) -> dict[str, Any]:
        """Returns the task's `info` as it will read back from JSON, so that the task sees the same in every command."""
        if not hook(self.task, "describe"):
            return {}

        def describe() -> dict[str, Any]:
            source = _joined(sources)
            with during("describing the training data"):
                info = self.task.describe(source)
            with under("task", "describe()"):
                return json.loads(json.dumps(validate(dict, plain(info))))

        # Arrays are known by a digest of them all, which takes longer than most calls of `describe`.
        needs_identity = hook(self.task, "prepare") or self._preparer.key.is_declared
        is_cached = needs_identity or not any(dataset.is_from_python for dataset, _ in sources)
        return self._preparer.describe(_identity(sources) if is_cached else None, describe)

    def prepare_part(
        self, sources: Iterable[KeyedDataset], part: Part, *, train: bool, with_unsharded: bool = False
    ) -> dict[str, int]:
        """Prepares one part of each source's shards, and returns how many those are, by the source's name."""
        counts = {}
        for dataset, key in sources:
            with under(key):
                if dataset.is_sharded:
                    counts[dataset.name] = dataset.prepare_part(self._preparer, part, train=train)
                elif with_unsharded:  # One shard cannot be shared out, and its `prepare` may change the task.
                    dataset.examples(self._preparer, train=train)
                    counts[dataset.name] = 1
        return counts

    def loader(self, sources: list[KeyedDataset], *, train: bool, strict: bool) -> DataLoader:
        """With `strict`, a label or class that the training data does not have is an error, and not just a warning."""
        most = None if train else self.config.eval.max_examples
        labelled = self.task.labels_to_check()
        readers = [self._reader(source, most, labelled, train=train, strict=strict) for source in sources]
        names = [source.name for source in self.config.data.mixture] if train else []
        leases = [lease for dataset, _ in sources for lease in dataset.leases]
        with under("data.train" if names else ""):
            return make_loader(readers, names, self.config.data, self.bad, leases)

    def eval_loaders(
        self, sets: Mapping[str, KeyedDataset], numbering: ClassNames, *, strict: bool
    ) -> dict[str, DataLoader]:
        # Another task may ignore the labels, or evaluate on new classes on purpose.
        is_error = strict and self.task.labels_to_check() is not None
        loaders = {}
        for prefix, (dataset, key) in sets.items():
            unmatched = {}
            with under(key):
                if numbering and dataset.class_names:
                    unmatched = labels.check_names(dataset.raw, dataset.name, numbering, strict=is_error)
            loader = self.loader([sets[prefix]], train=False, strict=strict)
            loaders[prefix] = dataclasses.replace(loader, unmatched_classes=unmatched)
        return loaders

    def prediction_loader(self, source: KeyedDataset) -> DataLoader:
        """Returns a loader of all the examples, which need no valid labels."""
        reader = self._reader(source, None, None, train=False, strict=False)
        return make_loader([reader], [], self.config.data, self.bad, source.dataset.leases)

    def _reader(
        self, source: KeyedDataset, most: int | None, class_labels: tuple[str, int] | None, *, train: bool, strict: bool
    ) -> Reader:
        seed, limit = self.config.seed, self.bad.limit
        with under(source.key):
            examples = source.dataset.examples(self._preparer, train=train)
            self.bad.add(examples.unreadable)
            name = source.dataset.name
            return make_reader(
                name,
                examples,
                self.task,
                seed,
                limit,
                most,
                class_labels,
                train=train,
                strict=strict,
                config=self.config.data,
            )


def _joined(sources: list[KeyedDataset]) -> Source:
    parts = []
    for dataset, key in sources:
        with under(key):
            parts.append(dataset.raw)
    return parts[0] if len(parts) == 1 else Joined.of_mixture(parts)


def _identity(sources: list[KeyedDataset]) -> Identity | None:
    identities = []
    for dataset, key in sources:
        with under(key):
            identities.append(dataset.raw_identity)
    if len(identities) == 1:
        return identities[0]
    return Identity(repr(identities), None) if all(identities) else None
