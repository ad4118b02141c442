"""Sets up a run's data: opens the sources, and takes them through the task's hooks to loaders."""

import dataclasses
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from elf.config.schema import check_not_redacted, validate
from elf.config.syntax import plain
from elf.data import labels, leaks
from elf.data.bad_examples import BadExamples, tolerant
from elf.data.cache.catalog import Part
from elf.data.cache.store import Identity
from elf.data.config import FROM_PYTHON, DataConfig, checked_name
from elf.data.dataset import Dataset
from elf.data.formats.python import of_table, viewed
from elf.data.loader import DataLoader, Reader
from elf.data.preparing import Preparer
from elf.data.resolve import from_python, resolve
from elf.data.source import ClassNames, Mixture, Source, all_classes
from elf.errors import ConfigError, during, under
from elf.task import Task, hook


@dataclasses.dataclass(kw_only=True)
class DataPipeline:
    """Each step of the set-up is a method of its own, so that the hosts of a run can take turns at it."""

    config: DataConfig
    task: Task
    preparer: Preparer | None
    """It is None for a task that has neither `describe` nor `prepare`."""
    seed: int
    max_eval_examples: int | None
    rgb_fields: tuple[str, ...]
    """The fields whose images become RGB."""
    is_resume: bool

    def __post_init__(self) -> None:
        self._bad = BadExamples(self.config.max_bad_examples)
        self._preparing = self.preparer if hook(self.task, "prepare") else None

    def open_training_data(self, train_data: Any) -> list[Dataset]:
        """Returns the sources, each with its own numbers for the classes.

        A run that resumes keeps the folder that it began on, even if a new run would be refused it.
        """
        texts = {f"data.train.{number}.source": source.source for number, source in enumerate(self.config.mixture)}
        if train_data is None:
            texts = texts or {"data.train": self.config.train}
            return [self._open(key, text, "train_data", {}) for key, text in texts.items()]
        if texts:
            raise ConfigError(
                "this is a mixture, and `train_data=` would take its place. Keep one of them.", "data.train"
            )
        return [self._open_argument(train_data, "train_data", {})]

    def open_eval_data(
        self, eval_data: Any, numbering: ClassNames, *, training: Sequence[Dataset] = ()
    ) -> dict[str, Dataset]:
        """Returns the evaluation sets by the prefix of their metrics. `numbering` is the class names of `training`."""
        if _are_named_sets(eval_data, training):
            with under("eval_data"):
                named = {checked_name(name): data for name, data in eval_data.items()}
            return {
                f"eval_{name}": self._open_argument(data, f"eval_data.{name}", numbering)
                for name, data in named.items()
            }
        if eval_data is not None:
            return {"eval": self._open_argument(eval_data, "eval_data", numbering)}
        sets = {}
        for name, text in self.config.eval_sources.items():
            prefix, key = (f"eval_{name}", f"data.eval.{name}") if name else ("eval", "data.eval")
            sets[prefix] = self._open(key, text, "eval_data", numbering)
        return sets

    def refuse_leaks(
        self, sources: Sequence[Dataset], sets: Mapping[str, Dataset], before: Mapping[str, Any] | None
    ) -> None:
        """Refuses an evaluation set that shares rows with the training data, unless the config says that it is meant.

        `before` is the stored `data` section of a run that resumes. The sources that it already had are left alone.
        """
        then = DataConfig.model_construct(**{key: (before or {}).get(key) for key in ("train", "eval")})
        trained_before = [source.source for source in then.mixture] or [then.train]
        weights = [source.weight for source in self.config.mixture] or [1]
        for prefix, evaluated in sets.items():
            if evaluated.name in [source.name for source in sources] or prefix.startswith("eval_train"):
                continue
            for trained, weight in zip(sources, weights, strict=True):
                is_unchanged = trained.name in trained_before and evaluated.name in then.eval_sources.values()
                if weight != 0 and not is_unchanged:
                    with under(evaluated.key):
                        leaks.refuse_shared_rows(trained, evaluated)

    def check_prepares_for_others(self) -> None:
        """Refuses to prepare ahead of a run that could not use the result."""
        if self._preparing and not self._preparing.has_key:
            raise ConfigError(
                "the task has no `cache_key`, so a run would not reuse what `prepare` makes here. Give it that method, "
                "and return whatever the rows depend on, such as {'version': 1, 'size': self.size}."
            )

    def describe(self, sources: list[Dataset]) -> dict[str, Any]:
        """Returns the task's `info` as it will read back from JSON, so that the task sees the same in every command."""
        if not (self.preparer and hook(self.task, "describe")):
            return {}

        def describe() -> dict[str, Any]:
            raw = _of_each(sources, lambda dataset: dataset.raw)
            with during("describing the training data"):
                info = self.task.describe(raw[0] if len(raw) == 1 else Mixture(raw))
            with under("task", "describe()"):
                return json.loads(json.dumps(validate(dict, plain(info))))

        # Arrays are known by a digest of them all, which takes longer than most calls of `describe`.
        needs_identity = self._preparing or self.preparer.has_key
        if not needs_identity and any(dataset.is_from_python for dataset in sources):
            return self.preparer.describe(None, describe)
        identities = _of_each(sources, lambda dataset: dataset.raw_identity)
        of_all = Identity(repr(identities), None) if all(identities) else None
        return self.preparer.describe(identities[0] if len(sources) == 1 else of_all, describe)

    def index_part(self, sources: Iterable[Dataset], part: Part) -> None:
        """Does one part of the work on shards that has to come before `describe`."""
        _of_each(sources, lambda dataset: dataset.index_part(part))

    def prepare_part(
        self, sources: Iterable[Dataset], part: Part, *, train: bool, with_unsharded: bool = False
    ) -> dict[str, int]:
        """Prepares one part of each source's shards, and returns how many those are, by the source's name."""
        counts = {}
        for dataset in sources:
            with under(dataset.key):
                if dataset.is_sharded:
                    own = dataset.shards[part.number :: part.total]
                    counts[dataset.name] = len(own)
                    if self._preparing:
                        own = self._preparing.prepare_part(dataset, part, train=train)
                    dataset.cache(own)
                elif with_unsharded:  # One shard cannot be shared out, and its `prepare` may change the task.
                    dataset.examples(self._prepared(dataset, train))
                    counts[dataset.name] = 1
        return counts

    def training_loader(self, sources: list[Dataset]) -> DataLoader:
        """A resume only warns of a label that a new run would refuse."""
        names = [source.name for source in self.config.mixture]
        readers = {
            name: self._reader(dataset, mark=number if names else None, train=True, strict=not self.is_resume)
            for number, (name, dataset) in enumerate(zip(names or [""], sources, strict=True))
        }
        with under("data.train" if names else ""):
            return DataLoader(readers, self.config, self._bad, [lease for each in sources for lease in each.leases])

    def eval_loaders(
        self, sets: Mapping[str, Dataset], numbering: ClassNames, *, strict: bool
    ) -> dict[str, DataLoader]:
        """With `strict`, a label or class that the training data does not have is an error, and not just a warning."""
        # Another task may ignore the labels, or evaluate on new classes on purpose.
        is_error = strict and self.task.labels_to_check() is not None
        loaders = {}
        for prefix, dataset in sets.items():
            unmatched = {}
            with under(dataset.key):
                if numbering and dataset.class_names:
                    unmatched = labels.check_names(dataset.raw, dataset.name, numbering, strict=is_error)
            reader = self._reader(dataset, most=self.max_eval_examples, strict=strict)
            loaders[prefix] = DataLoader({"": reader}, self.config, self._bad, dataset.leases)
            loaders[prefix].unmatched_classes = unmatched
        return loaders

    def prediction_loader(self, data: Any, numbering: ClassNames) -> DataLoader:
        """Returns a loader of a source string, a path or data from Python. Its examples need no valid labels."""
        if isinstance(data, str | os.PathLike):
            dataset = self._open("", os.fspath(data), "data", numbering)
        else:
            dataset = self._open_argument(data, "data", numbering)
        return DataLoader({"": self._reader(dataset, checks_labels=False)}, self.config, self._bad, dataset.leases)

    def _open(self, key: str, text: str | None, argument: str, numbering: ClassNames) -> Dataset:
        with under(key):
            if text is None:
                raise ConfigError(f"there is no training data. Set this key, or pass `{argument}=` to elf.train.")
            if text == FROM_PYTHON:
                raise ConfigError(
                    f"this run's data was passed from Python. Pass `{argument}=` to elf.train again, or name a source."
                )
            check_not_redacted(text, key)
            is_new = argument == "train_data" and not self.is_resume
            dataset = resolve(text, self.config, numbering.get("label"), self.rgb_fields, is_new_training_data=is_new)
        return dataclasses.replace(dataset, key=key).renumbered(numbering)

    def _open_argument(self, data: Any, argument: str, numbering: ClassNames) -> Dataset:
        with under(argument):
            return from_python(data, argument, self.config).renumbered(numbering)

    def _prepared(self, dataset: Dataset, train: bool) -> list[Source | None]:
        if self._preparing:
            return self._preparing.prepare(dataset, train=train)
        return [None] * len(dataset.shards)

    def _reader(
        self,
        dataset: Dataset,
        *,
        mark: int | None = None,
        most: int | None = None,
        train: bool = False,
        strict: bool = False,
        checks_labels: bool = True,
    ) -> Reader:
        """Returns the reader of the first `most` examples, after the task's view and the checks of their labels."""
        max_bad, transform = self._bad.limit, hook(self.task, "transform")
        class_labels = self.task.labels_to_check() if checks_labels else None
        with under(dataset.key):
            prepared = self._prepared(dataset, train)
            rows = dataset.examples(prepared)
            self._bad.add(dataset.unreadable())
            source = viewed(self.task, rows, dataset.name, train=train)
            if most is not None and most < len(source):
                source = source.part(range(most))
            check = None
            if class_labels:
                readable = tolerant(source, max_bad)
                check = labels.check_labels(
                    readable, dataset.name, *class_labels, strict=strict, has_transform=bool(transform)
                )
        may_skip_gaps = train and not strict  # A run that has begun may end before it comes to a gap.
        return Reader(
            source=source,
            transform=transform,
            train=train,
            seed=self.seed,
            max_bad=max_bad,
            mark=0 if mark is None and max_bad else mark,
            has_latency=dataset.has_latency(source, prepared),
            check=check,
            first_gaps={} if may_skip_gaps else source.first_gaps(range(len(source))),
        )


def numbered_alike(sources: list[Dataset], first: ClassNames) -> tuple[list[Dataset], ClassNames]:
    """Returns the sources with one number for each class, and the classes. They follow `first` as they come."""
    numbering = all_classes([first, class_names_of(sources)])
    return [dataset.renumbered(numbering) for dataset in sources], numbering


def class_names_of(sources: list[Dataset]) -> ClassNames:
    return all_classes(dataset.class_names for dataset in sources)


def _of_each(sources: Iterable[Dataset], function: Callable[[Dataset], Any]) -> list[Any]:
    """Returns what the function gives for each source. An error gets that source's key in the config."""
    results = []
    for dataset in sources:
        with under(dataset.key):
            results.append(function(dataset))
    return results


def _are_named_sets(data: Any, training: Sequence[Dataset]) -> bool:
    """Returns whether a mapping holds whole data sets, and not the columns of one."""
    if not (isinstance(data, Mapping) and data and all(map(_may_be_a_dataset, data.values()))):
        return False
    # A data set whose fields are all nested looks the same. It has the keys of the training examples.
    return not any(data.keys() & dataset.raw[0].keys() for dataset in training[:1])


def _may_be_a_dataset(value: Any) -> bool:
    if isinstance(value, str) or of_table(value) is not None:
        return True
    if isinstance(value, Sequence):
        return len(value) > 0 and isinstance(value[0], Mapping)
    return not (hasattr(value, "dtype") or hasattr(value, "__array__"))
