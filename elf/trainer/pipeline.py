"""Takes opened sources through the task's hooks to loaders."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

from elf.config.schema import validate
from elf.config.syntax import plain
from elf.data import labels
from elf.data.bad_examples import BadExamples
from elf.data.cache import dependencies
from elf.data.cache.catalog import Part
from elf.data.cache.names import Identity
from elf.data.joined import Joined
from elf.data.loader import DataLoader, make_loader
from elf.data.preparing import Preparer
from elf.data.reader import Reader, make_reader
from elf.data.sharded import ShardedDataset
from elf.data.source import ClassNames, Source
from elf.errors import during, under
from elf.task import Task, hook
from elf.trainer.config import Config
from elf.trainer.datasets import Opened


@dataclasses.dataclass
class DataPipeline:
    config: Config
    task: Task
    options: Mapping[str, Any] | None
    """The task's keys in the config, or None for a task that was passed from Python."""
    bad: BadExamples = dataclasses.field(default_factory=lambda: BadExamples(0))
    _empty_properties: frozenset[str] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self._empty_properties = dependencies.empty_properties(self.task)

    def describe(self, sources: list[Opened]) -> dict[str, Any]:
        """Returns the task's `info` as it will read back from JSON, so that the task sees the same in every command."""
        if not hook(self.task, "describe"):
            return {}

        def describe() -> dict[str, Any]:
            source = _joined(sources)
            with during("describing the training data"):
                info = self.task.describe(source)
            with under("task", "describe()"):
                return json.loads(json.dumps(validate(dict, plain(info))))

        files = (file for dataset, _ in sources for file in dataset.files)
        return self._preparer().describe(_described_identity(sources), files, describe)

    def prepare_part(
        self, sources: Iterable[Opened], part: Part, *, train: bool, with_unsharded: bool = False
    ) -> dict[str, int]:
        """Prepares one part of each source's shards, and returns how many those are, by the source's name."""
        counts = {}
        for dataset, key in sources:
            with under(key):
                if isinstance(dataset, ShardedDataset):
                    counts[dataset.name] = dataset.prepare_part(self._preparer(), part, train=train)
                elif with_unsharded:
                    dataset.examples(self._preparer(), train=train)
                    counts[dataset.name] = 1
        return counts

    def loader(self, sources: list[Opened], *, train: bool, strict: bool) -> DataLoader:
        """With `strict`, a label or class that the training data does not have is an error, and not just a warning."""
        most = None if train else self.config.eval.max_examples
        labelled = self.task._class_labels()
        readers = [self._reader(source, most, labelled, train=train, strict=strict) for source in sources]
        names = [source.name for source in self.config.data.mixture] if train else []
        leases = [lease for dataset, _ in sources for lease in dataset.leases]
        with under("data.train" if names else ""):
            return make_loader(readers, names, self.config.data, self.bad, leases)

    def eval_loaders(self, sets: Mapping[str, Opened], numbering: ClassNames, *, strict: bool) -> dict[str, DataLoader]:
        # Another task may ignore the labels, or evaluate on new classes on purpose.
        is_error = strict and self.task._class_labels() is not None
        for dataset, key in sets.values():
            with under(key):
                if numbering and dataset.class_names:
                    labels.check_names(dataset.raw, dataset.name, numbering, strict=is_error)
        return {prefix: self.loader([source], train=False, strict=strict) for prefix, source in sets.items()}

    def prediction_loader(self, source: Opened) -> DataLoader:
        """Returns a loader of all the examples, which need no valid labels."""
        reader = self._reader(source, None, None, train=False, strict=False)
        return make_loader([reader], [], self.config.data, self.bad, source.dataset.leases)

    def _reader(
        self, source: Opened, most: int | None, class_labels: tuple[str, int] | None, *, train: bool, strict: bool
    ) -> Reader:
        seed, limit = self.config.seed, self.bad.limit
        with under(source.key):
            examples = source.dataset.examples(self._preparer(), train=train)
            self.bad.add(examples.unreadable)
            name = source.dataset.name
            return make_reader(name, examples, self.task, seed, limit, most, class_labels, train=train, strict=strict)

    def _preparer(self) -> Preparer:
        return Preparer(self.task, self.options, self.config.data, self._empty_properties)


def _joined(sources: list[Opened]) -> Source:
    parts = []
    for dataset, key in sources:
        with under(key):
            parts.append(dataset.raw)
    return parts[0] if len(parts) == 1 else Joined.of_mixture(parts)


def _described_identity(sources: list[Opened]) -> Identity | None:
    identities = [dataset.described_identity for dataset, _ in sources]
    if len(identities) == 1:
        return identities[0]
    return Identity(repr(identities), None) if all(identities) else None
