"""A run's task and its data loaders, made from the config or from the arguments of `elf.train`."""

import contextlib
import dataclasses
import importlib.metadata
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from flax import nnx

from elf.config.imports import find_function, keywords, typed, with_defaults
from elf.config.schema import Count, show, validate
from elf.config.syntax import check_storable, plain
from elf.data.bad_examples import BadExamples
from elf.data.cache.catalog import Part
from elf.data.loader import DataLoader
from elf.data.source import ClassNames
from elf.errors import ConfigError, MachineError, suggest, under, warn
from elf.task import Task
from elf.trainer import datasets
from elf.trainer.config import Config, TaskConfig
from elf.trainer.crew import ALONE, Crew
from elf.trainer.datasets import FROM_PYTHON, DataPipeline

TaskOptions = dict[str, Any] | None
"""The config's `task` section with the defaults written out. It is None for a task that was passed from Python."""


class Arguments(NamedTuple):
    """The arguments of `elf.train`. One that is not None takes the place of the config's."""

    task: Any = None
    train_data: Any = None
    eval_data: Any = None


class Past(NamedTuple):
    """What a resume knows of its run before it opens the data."""

    config: Mapping[str, Any]
    read_task_info: Callable[[], dict[str, Any]]
    task_files: Path | None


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
    """Whether the training source is one .jsonl file."""

    def close(self) -> None:
        for loader in (self.train, *self.evals.values()):
            loader.close()


def make_inputs(config: Config, arguments: Arguments, past: Past | None = None, crew: Crew = ALONE) -> Inputs:
    """Returns the task and the loaders. A resume only warns of labels or an encoding that a new run would refuse."""
    is_resume = past is not None
    task, options = crew.in_turns(lambda: _task_of(config, arguments, past))
    stored_config = _stored_config(config, options, arguments)
    pipeline = DataPipeline(config, task, options, BadExamples(config.data.max_bad_examples))

    sources = crew.in_turns(lambda: datasets.open_training_data(config, arguments.train_data, lenient=is_resume))
    crew.together(lambda part: datasets.index_part(sources, part))
    task.info = crew.in_turns(lambda: _kept_info(config, past) or pipeline.describe(sources))
    crew.together(lambda part: pipeline.prepare_part(sources, part, train=True))
    train = crew.in_turns(lambda: pipeline.loader(sources, train=True, strict=not is_resume))
    if len(train.source) < config.batch_size:
        warn(
            f"batch_size is {config.batch_size} and there are only {len(train.source)} training examples, "
            "so each batch repeats some."
        )

    class_names = datasets.class_names(sources)
    sets = crew.in_turns(lambda: datasets.open_eval_data(config, arguments.eval_data, class_names, lenient=is_resume))
    crew.together(lambda part: datasets.index_part(sets.values(), part))
    crew.together(lambda part: pipeline.prepare_part(sets.values(), part, train=False))
    evals = crew.in_turns(lambda: pipeline.eval_loaders(sets, class_names, strict=not is_resume))
    return Inputs(task, train, evals, stored_config, class_names, sources[0].dataset.is_jsonl)


def make_eval_loaders(
    config: Config, task: Task, options: TaskOptions, class_names: ClassNames
) -> dict[str, DataLoader]:
    """Returns a loader for each evaluation set, by the prefix of its metrics, without opening the training data."""
    pipeline = DataPipeline(config, task, options, BadExamples(config.data.max_bad_examples))
    return pipeline.eval_loaders(datasets.open_eval_data(config, None, class_names), class_names, strict=False)


def describe_training_data(config: Config, task: Task, options: TaskOptions) -> tuple[dict[str, Any], ClassNames]:
    """Returns the task's `info`, and the names of the classes."""
    sources = datasets.open_training_data(config, None)
    return DataPipeline(config, task, options).describe(sources), datasets.class_names(sources)


def prepare_part(config: Config, part: Part) -> dict[str, int]:
    """Prepares one part of each source's shards, and returns how many those are, by the source's name."""
    task, options = _task_of(config, Arguments(), None)
    pipeline = DataPipeline(config, task, options)
    sources = datasets.open_training_data(config, None)
    datasets.index_part(sources, part)
    task.info = pipeline.describe(sources)
    counts = pipeline.prepare_part(sources, part, train=True, with_unsharded=part.number == 0)
    sets = datasets.open_eval_data(config, None, datasets.class_names(sources)).values()
    datasets.index_part(sets, part)
    return counts | pipeline.prepare_part(sets, part, train=False, with_unsharded=part.number == 0)


def make_task(config: TaskConfig | None, past: Past | None = None) -> tuple[Task, TaskOptions]:
    if config is None:
        raise ConfigError(
            "there is no task. Set task.name to a recipe or to module:factory, or pass `task=` to elf.train."
        )
    with under("name"):
        factory = _find_factory(config.name)
    given = config.model_extra or {}
    options = with_defaults(factory, given, config.name)
    is_same_task = past and past.config["task"]["name"] == config.name
    kept = _kept_options(factory, past.config["task"]) if past and is_same_task else {}
    with with_kept_files(past and past.task_files):
        if hasattr(factory, "_implied_options"):  # A pretrained model sets the options that the config leaves out.
            implied = factory._implied_options(typed(factory, given | kept))
            options |= {name: value for name, value in implied.items() if name in options and name not in given}
        _warn_if_overruled(options, kept)
        options |= kept
        with nnx.use_eager_sharding(False):  # elf applies the metadata later, once it has a mesh.
            task = checked_task(factory(**typed(factory, options)))
    return task, plain({"name": config.name, **options})


@contextlib.contextmanager
def with_kept_files(folder: Path | None) -> Iterator[None]:
    """Lets a task that is made in the block find the files that its run has kept."""
    token = Task._kept_folder.set(folder or Task._kept_folder.get())
    try:
        yield
    finally:
        Task._kept_folder.reset(token)


def _task_of(config: Config, arguments: Arguments, past: Past | None) -> tuple[Task, TaskOptions]:
    with under("task"):
        if arguments.task is None:
            return make_task(config.task, past)
        return checked_task(arguments.task), None


def _kept_info(config: Config, past: Past | None) -> dict[str, Any] | None:
    """A source that joins a mixture must not change what the model was made for, such as its vocabulary."""
    if not (past and config.data.mixture):
        return None
    try:
        return past.read_task_info()
    except MachineError:
        raise
    except ConfigError:  # The file was deleted. If `describe` now gives another model, the resume says so.
        return None


def _kept_options(factory: Any, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options that a resume takes from its checkpoint, since they decide what the run is made from."""
    defaults = getattr(factory, "_kept_on_resume", {})
    return {name: stored.get(name, default) for name, default in defaults.items() if name in keywords(factory)}


def _warn_if_overruled(options: Mapping[str, Any], kept: Mapping[str, Any]) -> None:
    for name, value in kept.items():
        if options.get(name) != value:
            warn(
                f"task.{name} is {show(options[name])}, but this run began with {show(value)} and keeps that. "
                "To change it, use a new workdir with init.from set to this one."
            )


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
            "this run's task was passed from Python. Pass it as `task=` again, or name it as module:factory."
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


def checked_task(task: Any) -> Task:
    if not isinstance(task, Task):
        raise ConfigError(
            f"expected an instance of elf.Task, such as elf.FlaxTask(model, loss, inputs=...), got {show(task)}."
        )
    with under("row_group"):
        validate(Count, task.row_group)
    return task
