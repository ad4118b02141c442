"""A run's task and its data loaders, made from the config or from the arguments of `elf.train`."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from flax import nnx

from elf.config.imports import find_function, typed, with_defaults
from elf.config.schema import Count, show, validate
from elf.config.syntax import check_storable, plain
from elf.data import labels
from elf.data.dataset import Dataset
from elf.data.loader import DataLoader, make_loader
from elf.data.locate import Located, from_python, locate
from elf.data.source import ClassNames, Source
from elf.errors import ConfigError, during, suggest, under, warn
from elf.task import Task
from elf.trainer.config import Config, TaskConfig

FROM_PYTHON = "<passed from Python>"
"""In a stored config, this stands for a task or data that was an argument of `elf.train`."""

TaskOptions = dict[str, Any] | None
"""The config's `task` section with the defaults written out. It is None for a task that was passed from Python."""


class Arguments(NamedTuple):
    """The arguments of `elf.train`. One that is not None takes the place of the config's."""

    task: Any = None
    train_data: Any = None
    eval_data: Any = None


@dataclasses.dataclass(frozen=True)
class Inputs:
    task: Task
    train: DataLoader
    evals: dict[str, DataLoader]
    """The evaluation sets, by the prefix of their metrics: `eval`, or `eval_<name>`."""
    stored_config: dict[str, Any]
    """The config as the run directory stores it."""
    class_names: ClassNames
    """The training data's class names. The evaluation data is numbered by them."""
    is_jsonl: bool
    """Whether the training source is a .jsonl file."""


def make_inputs(config: Config, arguments: Arguments, *, is_resume: bool = False) -> Inputs:
    """Returns the task and the loaders. A resume only warns of labels or an encoding that a new run would refuse."""
    with under("task"):
        if arguments.task is None:
            task, options = make_task(config.task)
        else:
            task, options = _checked_task(arguments.task), None
    stored_config = _stored_config(config, options, arguments)

    dataset, task.info = open_training_data(config, task, options, arguments.train_data, lenient=is_resume)
    with _under_key(arguments.train_data, "data.train"):
        train = make_loader(dataset, task, options, train=True, seed=config.seed, strict=not is_resume)
    if len(train.source) < config.batch_size:
        warn(
            f"batch_size is {config.batch_size} and there are only {len(train.source)} training examples, "
            "so each batch repeats some."
        )
    evals = make_eval_loaders(
        config, task, options, arguments.eval_data, dataset.class_names, strict=not is_resume, lenient=is_resume
    )
    return Inputs(task, train, evals, stored_config, dataset.class_names, dataset.is_jsonl)


def make_task(config: TaskConfig | None) -> tuple[Task, TaskOptions]:
    if config is None:
        raise ConfigError(
            "there is no task. Set task.name to a recipe or to module:factory, or pass `task=` to elf.train."
        )
    with under("name"):
        factory = _find_factory(config.name)
    options = with_defaults(factory, config.model_extra or {}, config.name)
    with nnx.use_eager_sharding(False):  # elf applies the metadata later, once it has a mesh.
        task = _checked_task(factory(**typed(factory, options)))
    return task, plain({"name": config.name, **options})


def open_training_data(
    config: Config, task: Task, options: TaskOptions, train_data: Any, *, lenient: bool = False
) -> tuple[Dataset, dict[str, Any]]:
    """Returns the training data, and what the task's `describe` says of it."""
    with _under_key(train_data, "data.train"):
        located = _locate(config, config.data.train, train_data, "train_data", None)
        dataset = Dataset(located.leniently() if lenient else located, config.data)
        _ = dataset.class_names  # This reads the data here, so that a failure names the key.
    return dataset, dataset.described(task, options, functools.partial(_describe, task))


def make_eval_loaders(
    config: Config,
    task: Task,
    options: TaskOptions,
    eval_data: Any,
    class_names: ClassNames,
    *,
    strict: bool = False,
    lenient: bool = False,
) -> dict[str, DataLoader]:
    """Returns a loader for each evaluation set, by the prefix of its metrics.

    With `strict`, a label or class that the training data does not have is an error, and not just a warning.
    With `lenient`, a text file in a legacy encoding is a warning, and not an error.
    """
    sources = config.data.eval_sources if eval_data is None else {"": ""}
    loaders = {}
    for name, source in sources.items():
        with _under_key(eval_data, "data.eval", name):
            located = _locate(config, source, eval_data, "eval_data", class_names.get("label"))
            dataset = Dataset(located.leniently() if lenient else located, config.data, class_names)
            if class_names and dataset.class_names:
                # Another task may ignore the labels, or evaluate on new classes on purpose.
                is_error = strict and task._class_labels() is not None
                labels.check_names(dataset.raw, located.name, class_names, strict=is_error)
            prefix = f"eval_{name}" if name else "eval"
            most = config.eval.max_examples
            loaders[prefix] = make_loader(
                dataset, task, options, train=False, seed=config.seed, strict=strict, max_examples=most
            )
    return loaders


def _stored_config(config: Config, options: TaskOptions, arguments: Arguments) -> dict[str, Any]:
    stored = config.plain()
    stored["task"] = options or {"name": FROM_PYTHON}
    if arguments.train_data is not None:
        stored["data"]["train"] = FROM_PYTHON
    if arguments.eval_data is not None:
        stored["data"]["eval"] = FROM_PYTHON
    check_storable(stored)
    return stored


def _find_factory(name: str) -> Callable[..., Any]:
    if name == FROM_PYTHON:
        raise ConfigError(
            "this run's task was passed from Python. Pass it to elf.train again, or name it as module:factory."
        )
    if ":" in name:
        return find_function(name)
    recipes = importlib.metadata.entry_points(group="elf.recipes")
    if not recipes:
        raise ConfigError(
            f"the recipe {name!r} is found only once elf is installed. Run `make install`, or `pip install -e .`"
        )
    if name not in recipes.names:
        raise ConfigError(f"{name!r} is neither a recipe nor module:factory. {suggest(name, sorted(recipes.names))}")
    return recipes[name].load()


def _checked_task(task: Any) -> Task:
    if not isinstance(task, Task):
        raise ConfigError(
            f"expected an instance of elf.Task, such as elf.FlaxTask(model, loss, inputs=...), got {show(task)}."
        )
    with under("row_group"):
        validate(Count, task.row_group)
    return task


def _describe(task: Task, source: Source) -> dict[str, Any]:
    """Returns the task's `info` as it will read back from JSON, so that the task sees the same in every command."""
    with during("describing the training data"):
        info = task.describe(source)
    with under("task", "describe()"):
        return json.loads(json.dumps(validate(dict, plain(info))))


def _locate(config: Config, source: str | None, data: Any, argument: str, classes: Any) -> Located:
    if data is not None:
        with under(argument):
            return from_python(data, argument)
    if source is None:
        raise ConfigError(f"there is no training data. Set this key, or pass `{argument}=` to elf.train.")
    if source == FROM_PYTHON:
        raise ConfigError(
            f"this run's data was passed from Python. Pass `{argument}=` to elf.train again, or name a source."
        )
    return locate(source, config.data, classes)


def _under_key(argument: Any, *key: str) -> contextlib.AbstractContextManager[Any]:
    """Makes an error name this config key, unless the data came from an argument."""
    return under(*key) if argument is None else contextlib.nullcontext()
