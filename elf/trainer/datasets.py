"""Opens the sources that a config names."""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from elf.config.leaves import check_not_redacted
from elf.data.cache.catalog import Part
from elf.data.dataset import Dataset
from elf.data.joined import all_classes
from elf.data.locate import from_python, locate
from elf.data.located import Shards
from elf.data.sharded import ShardedDataset
from elf.data.source import ClassNames
from elf.errors import ConfigError, under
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


def _open(config: Config, key: str, text: str | None, argument: str, numbering: ClassNames, *, lenient: bool) -> Opened:
    with under(key):
        if text is None:
            raise ConfigError(f"there is no training data. Set this key, or pass `{argument}=` to elf.train.")
        if text == FROM_PYTHON:
            raise ConfigError(
                f"this run's data was passed from Python. Pass `{argument}=` to elf.train again, or name a source."
            )
        check_not_redacted(text, key)
        located = locate(text, config.data, numbering.get("label"))
    if isinstance(located, Shards):
        return Opened(ShardedDataset(located, config.data, numbering), key)
    return Opened(Dataset(located.leniently() if lenient else located, config.data, numbering), key)


def _open_argument(config: Config, data: Any, argument: str, numbering: ClassNames) -> Opened:
    with under(argument):
        return Opened(Dataset(from_python(data, argument), config.data, numbering), "")
