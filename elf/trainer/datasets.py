"""Opens the sources that a config names, and takes them through the task's hooks to loaders."""

import dataclasses
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from elf.config.schema import validate
from elf.config.syntax import plain
from elf.data import labels
from elf.data.bad_examples import BadExamples
from elf.data.cache import dependencies
from elf.data.cache.catalog import Part
from elf.data.cache.names import Identity
from elf.data.dataset import Dataset
from elf.data.joined import Joined, all_classes
from elf.data.loader import DataLoader, make_loader
from elf.data.locate import from_python, locate
from elf.data.located import Shards
from elf.data.preparing import Preparer
from elf.data.reader import Reader, make_reader
from elf.data.sharded import ShardedDataset
from elf.data.source import ClassNames, Source
from elf.errors import ConfigError, during, under
from elf.task import Task, hook
from elf.trainer.config import Config

FROM_PYTHON = "<passed from Python>"
"""In a stored config, this stands for a task or data that was an argument of `elf.train`."""


class Opened(NamedTuple):
    dataset: Dataset | ShardedDataset
    key: str
    """Where the config names it, for messages. It is empty for an argument."""


def open_training_data(config: Config, train_data: Any, *, lenient: bool = False) -> list[Opened]:
    """Returns the sources. Those of a mixture number their classes alike, in the order in which they come.

    With `lenient`, a text file in a legacy encoding is a warning, and not an error.
    """
    texts = {f"data.train.{number}.source": source.source for number, source in enumerate(config.data.mixture)}
    if train_data is None:
        texts = texts or {"data.train": config.data.train}
        sources = [_open(config, key, text, "train_data", {}, lenient=lenient) for key, text in texts.items()]
    elif texts:
        raise ConfigError("this is a mixture, and `train_data=` would take its place. Keep one of them.", "data.train")
    else:
        sources = [_open_argument(config, train_data, "train_data", {})]
    numbering = class_names(sources)
    if len(sources) == 1:
        return sources
    return [Opened(dataset.renumbered(numbering), key) for dataset, key in sources]


def class_names(sources: list[Opened]) -> ClassNames:
    found = []
    for dataset, key in sources:
        with under(key):  # This reads the data, so that a failure names the key.
            found.append(dataset.class_names)
    return all_classes(found)


def open_eval_data(
    config: Config, eval_data: Any, numbering: ClassNames, *, lenient: bool = False
) -> dict[str, Opened]:
    """Returns the evaluation sets by the prefix of their metrics. `numbering` is the training data's class names."""
    if eval_data is not None:
        return {"eval": _open_argument(config, eval_data, "eval_data", numbering)}
    sets = {}
    for name, text in config.data.eval_sources.items():
        prefix, key = (f"eval_{name}", f"data.eval.{name}") if name else ("eval", "data.eval")
        sets[prefix] = _open(config, key, text, "eval_data", numbering, lenient=lenient)
    return sets


def open_any(config: Config, data: Any, numbering: ClassNames) -> Opened:
    """Opens a source that the config does not name. It is a source string, a path, or data from Python."""
    if isinstance(data, str | os.PathLike):
        return _open(config, "", os.fspath(data), "data", numbering, lenient=False)
    return _open_argument(config, data, "data", numbering)


def index_part(sources: Iterable[Opened], part: Part) -> None:
    """Does one part of the work on shards that has to come before `describe`."""
    for dataset, key in sources:
        if isinstance(dataset, ShardedDataset):
            with under(key):
                dataset.index_part(part)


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


def _open(config: Config, key: str, text: str | None, argument: str, numbering: ClassNames, *, lenient: bool) -> Opened:
    with under(key):
        if text is None:
            raise ConfigError(f"there is no training data. Set this key, or pass `{argument}=` to elf.train.")
        if text == FROM_PYTHON:
            raise ConfigError(
                f"this run's data was passed from Python. Pass `{argument}=` to elf.train again, or name a source."
            )
        located = locate(text, config.data, numbering.get("label"))
    if isinstance(located, Shards):
        return Opened(ShardedDataset(located, config.data, numbering), key)
    return Opened(Dataset(located.leniently() if lenient else located, config.data, numbering), key)


def _open_argument(config: Config, data: Any, argument: str, numbering: ClassNames) -> Opened:
    with under(argument):
        return Opened(Dataset(from_python(data, argument), config.data, numbering), "")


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
