"""Opens the sources that a config names."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from elf.config.schema import check_not_redacted, validate
from elf.data import columns, leaks
from elf.data.cache.catalog import Part
from elf.data.config import DataConfig, SourceConfig
from elf.data.dataset import Dataset
from elf.data.resolve import from_python, resolve
from elf.data.source import ClassNames
from elf.data.wrappers import all_classes
from elf.errors import ConfigError, under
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
    numbering = all_classes([first, class_names(sources)])
    return [KeyedDataset(dataset.renumbered(numbering), key) for dataset, key in sources], numbering


def class_names(sources: list[KeyedDataset]) -> ClassNames:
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
