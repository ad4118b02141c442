"""Opens the sources that a config names.

Takes opened sources through the task's hooks to loaders.

Decides which starts are the same run, and so may reuse what a task without a `cache_key` has prepared.
"""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar, cast

import jax

from elf.cluster import distributed
from elf.cluster.signals import StopSignals
from elf.config.schema import check_not_redacted, validate
from elf.config.syntax import plain
from elf.data import columns, labels, leaks
from elf.data.bad_examples import BadExamples
from elf.data.cache import store
from elf.data.cache.catalog import Part
from elf.data.cache.store import Identity, Owner
from elf.data.config import DataConfig, SourceConfig
from elf.data.dataset import Dataset
from elf.data.loader import DataLoader, make_loader
from elf.data.preparing import Preparer
from elf.data.reader import Reader, make_reader
from elf.data.resolve import from_python, resolve
from elf.data.source import ClassNames, Source
from elf.data.wrappers import Joined, all_classes
from elf.errors import ConfigError, MachineError, during, under
from elf.rundir.directory import RunDir
from elf.storage import access, files, paths
from elf.task import Task, hook
from elf.trainer.config import Config

FROM_PYTHON = "<passed from Python>"
"""In a stored config, this stands for a task or data that was an argument of `elf.train`."""


class KeyedDataset(NamedTuple):
    dataset: Dataset
    key: str
    """Where the config names it, for messages. It is empty for an argument."""


def open_training_data(config: Config, train_data: Any, *, is_resume: bool = False) -> list[KeyedDataset]:
    """Returns the sources, each with its own numbers for the classes.

    A run that resumes keeps the folder that it began on, even if a new run would be refused it.
    """
    texts = {f"data.train.{number}.source": source.source for number, source in enumerate(config.data.mixture)}
    if train_data is None:
        texts = texts or {"data.train": config.data.train}
        return [
            _open(config, key, text, "train_data", {}, is_new_training_data=not is_resume)
            for key, text in texts.items()
        ]
    if texts:
        raise ConfigError("this is a mixture, and `train_data=` would take its place. Keep one of them.", "data.train")
    return [_open_argument(config, train_data, "train_data", {})]


def numbered_alike(sources: list[KeyedDataset], first: ClassNames) -> tuple[list[KeyedDataset], ClassNames]:
    """Returns the sources with one number for each class, and the classes. They follow `first` as they come."""
    numbering = all_classes([first, class_names_of(sources)])
    return [KeyedDataset(dataset.renumbered(numbering), key) for dataset, key in sources], numbering


def class_names_of(sources: list[KeyedDataset]) -> ClassNames:
    return all_classes(dataset.class_names for dataset, _ in sources)


def open_eval_data(
    config: Config, eval_data: Any, numbering: ClassNames, *, training: Sequence[KeyedDataset] = ()
) -> dict[str, KeyedDataset]:
    """Returns the evaluation sets by the prefix of their metrics. `numbering` is the class names of `training`."""
    if _are_named_sets(eval_data, training):
        return {
            f"eval_{_checked_name(name)}": _open_argument(config, data, f"eval_data.{name}", numbering)
            for name, data in eval_data.items()
        }
    if eval_data is not None:
        return {"eval": _open_argument(config, eval_data, "eval_data", numbering)}
    sets = {}
    for name, text in config.data.eval_sources.items():
        prefix, key = (f"eval_{name}", f"data.eval.{name}") if name else ("eval", "data.eval")
        sets[prefix] = _open(config, key, text, "eval_data", numbering)
    return sets


def refuse_leaks(
    config: Config, sources: Sequence[KeyedDataset], sets: Mapping[str, KeyedDataset], before: Mapping[str, Any] | None
) -> None:
    """Refuses an evaluation set that shares rows with the training data, unless the config says that it is meant.

    `before` is the stored `data` section of a run that resumes. The sources that it already had are left alone.
    """
    then = DataConfig.model_construct(**{key: (before or {}).get(key) for key in ("train", "eval")})
    trained_before = [source.source for source in then.mixture] or [then.train]
    weights = [source.weight for source in config.data.mixture] or [1]
    texts = [source.dataset.name for source in sources]
    for prefix, (evaluated, key) in sets.items():
        if evaluated.name in texts or prefix.startswith("eval_train"):
            continue
        for (trained, _), weight in zip(sources, weights, strict=True):
            is_unchanged = trained.name in trained_before and evaluated.name in then.eval_sources.values()
            if is_unchanged or weight == 0:
                continue
            with under(key):
                if shared := leaks.shared_rows(trained.shards, evaluated.shards):
                    raise ConfigError(
                        f"{evaluated.name} is trained on: it shares {shared} with the training source {trained.name}. "
                        "Keep the two apart, with a narrower glob or with slices such as [:90%] and [90%:]. To score "
                        "training data, give the set a name that starts with train, as in data.eval: {train: SOURCE}."
                    )


def open_any(config: Config, data: Any, numbering: ClassNames) -> KeyedDataset:
    """Opens a source that the config does not name. It is a source string, a path, or data from Python."""
    if isinstance(data, str | os.PathLike):
        return _open(config, "", os.fspath(data), "data", numbering)
    return _open_argument(config, data, "data", numbering)


def index_part(sources: Iterable[KeyedDataset], part: Part) -> None:
    """Does one part of the work on shards that has to come before `describe`."""
    for dataset, key in sources:
        with under(key):
            dataset.index_part(part)


def _open(
    config: Config,
    key: str,
    text: str | None,
    argument: str,
    numbering: ClassNames,
    *,
    is_new_training_data: bool = False,
) -> KeyedDataset:
    with under(key):
        if text is None:
            raise ConfigError(f"there is no training data. Set this key, or pass `{argument}=` to elf.train.")
        if text == FROM_PYTHON:
            raise ConfigError(
                f"this run's data was passed from Python. Pass `{argument}=` to elf.train again, or name a source."
            )
        check_not_redacted(text, key)
        classes = numbering.get("label")
        found = resolve(text, config.data, classes, _rgb_fields(config), is_new_training_data=is_new_training_data)
    return KeyedDataset(Dataset(found, config.data, numbering), key)


def _rgb_fields(config: Config) -> tuple[str, ...]:
    """Returns the fields whose images become RGB. One that the task's option `image_key` names is among them."""
    fields = set(config.data.rgb_fields)
    if image_key := getattr(config.task, "image_key", None):
        fields.add(str(image_key))
    return tuple(sorted(fields))


def _are_named_sets(data: Any, training: Sequence[KeyedDataset]) -> bool:
    """Returns whether a mapping holds whole data sets, and not the columns of one."""
    if not (isinstance(data, Mapping) and data and all(map(_may_be_a_data_set, data.values()))):
        return False
    # A data set whose fields are all nested looks the same. It has the keys of the training examples.
    return not any(data.keys() & dataset.raw[0].keys() for dataset, _ in training[:1])


def _may_be_a_data_set(value: Any) -> bool:
    if isinstance(value, str) or columns.of_table(value) is not None:
        return True
    if isinstance(value, Sequence):
        return len(value) > 0 and isinstance(value[0], Mapping)
    return not (hasattr(value, "dtype") or hasattr(value, "__array__"))


def _checked_name(name: object) -> str:
    with under("eval_data"):
        return validate(SourceConfig, {"name": name, "source": FROM_PYTHON}).name


def _open_argument(config: Config, data: Any, argument: str, numbering: ClassNames) -> KeyedDataset:
    with under(argument):
        return KeyedDataset(Dataset(from_python(data, argument), config.data, numbering), "")


T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class HostGroup:
    """Every host must make the same calls, in the same order. Each call waits for all, and raises any host's error."""

    signals: StopSignals | None
    """It is None for a command that works alone."""

    def in_turns(self, work: Callable[[], T]) -> T:
        """Does the work on the primary host and then on the others, which find what it has cached."""
        if not self.signals:
            return work()
        for is_my_turn in (distributed.is_primary(), not distributed.is_primary()):
            with distributed.barrier(self.signals):
                if is_my_turn:
                    result = work()
        return result

    def from_primary(self, work: Callable[[], T]) -> T:
        """Does the work on the primary host, and returns its result, a JSON value, on all."""
        if not self.signals:
            return work()
        with distributed.barrier(self.signals):
            result = work() if distributed.is_primary() else None
        return cast(T, distributed.broadcast(result))

    def together(self, work: Callable[[Part], object]) -> None:
        """Lets each host do its own part. A lone host does nothing here, since it will do everything in its turn."""
        if self.signals and distributed.is_multihost():
            with distributed.barrier(self.signals):
                work(Part(jax.process_index(), jax.process_count()))


ALONE = HostGroup(None)


_NOT_THE_TASKS_FAULT = (MachineError, jax.errors.JaxRuntimeError)


class RunCache:
    """A run is known by a random id in its directory, which a deleted directory loses and a moved one keeps.

    As a context manager around a start, it notes how that ended. It writes nothing unless `open` is called.
    """

    def __init__(self, config: DataConfig, rundir: RunDir | None = None) -> None:
        """Without a directory, as for `elf eval`, no later command reuses what this one prepares."""
        self._config = config
        self._rundir = rundir
        self._owner: Owner | None = None
        self._made_folders: list[Path] = []

    def open(self, crew: HostGroup) -> Owner:
        """Returns the same owner on every host. Each must call this."""
        owner = Owner(*crew.from_primary(lambda: list(store.recall_owner(self._config.cache_root, self._run_id()))))
        self._owner = owner
        crew.in_turns(lambda: self._register(owner))
        return owner

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self._owner:
            return
        if error is None:
            store.remember_owner(self._config.cache_root, self._owner, None)
        elif isinstance(error, Exception) and not isinstance(error, _NOT_THE_TASKS_FAULT):
            store.remember_owner(self._config.cache_root, self._owner._replace(attempt=store.new_id()), None)
            if distributed.is_primary():
                self._remove_id()

    def _register(self, owner: Owner) -> None:
        """Every host does this, since each may have a cache of its own."""
        store.remember_owner(self._config.cache_root, owner, self._rundir.path if self._rundir else None)
        store.evict_ended_runs(self._config.cache_root)

    def _run_id(self) -> str:
        rundir = self._rundir
        if not rundir:
            return store.new_id()
        # Without an id, the run only loses its cache. If the directory cannot be used, claiming it says so.
        with contextlib.suppress(OSError), access.accessing(rundir.path):
            if files.exists(rundir.cache_id_file):
                stored = rundir.cache_id_file.read_bytes().decode(errors="replace")
                if re.fullmatch(store.NAME_PATTERN, stored):
                    return stored
            elif not rundir.checkpoints.steps():
                return self._write_id(rundir)
            # A resume may yet be refused, and must then leave the directory as it was.
            first_start, _, _ = rundir.history_file.read_bytes().partition(b"\n")
            return store.digest((os.fspath(rundir.path), first_start))
        return store.new_id()

    def _write_id(self, rundir: RunDir) -> str:
        """This comes before any preparing, so that a kill in the midst of that loses only the shards in progress."""
        run_id = store.new_id()
        if existing := paths.nearest_existing(rundir.path):
            self._made_folders = [path for path in (rundir.path, *rundir.path.parents) if existing in path.parents]
        with files.atomic_write(rundir.cache_id_file) as unfinished:
            unfinished.write_text(run_id)
        return run_id

    def _remove_id(self) -> None:
        """Leaves nothing behind of a new run that was refused."""
        assert self._rundir and self._owner
        file = self._rundir.cache_id_file
        with contextlib.suppress(OSError, ConfigError), access.accessing(file):
            if not self._rundir.checkpoints.steps() and file.read_bytes() == self._owner.run.encode():
                file.unlink()
                for folder in self._made_folders:
                    folder.rmdir()  # This fails if anything else is there.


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


# A preemption can look like either of these to the hosts that outlive it.
