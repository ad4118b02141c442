"""Makes the task that a config names."""

import contextlib
import importlib.metadata
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from flax import nnx

from elf.config.imports import find_function, keywords, typed, with_defaults
from elf.config.leaves import check_not_redacted
from elf.config.schema import Count, show, validate
from elf.config.syntax import plain
from elf.errors import ConfigError, suggest, under, warn
from elf.rundir.manifest import RunInfo
from elf.task import Task
from elf.trainer.config import TaskConfig
from elf.trainer.datasets import FROM_PYTHON

TaskOptions = dict[str, Any] | None
"""The config's `task` section with the defaults written out. It is None for a task that was passed from Python."""


class Past(NamedTuple):
    """What a run knows of the checkpoint that it starts from, before it opens the data."""

    kind: Literal["resume", "fork", "warm start"]
    run: RunInfo
    read_task_info: Callable[[], dict[str, Any]] = dict
    task_files: Path | None = None


def make_task(config: TaskConfig | None, past: Past | None = None) -> tuple[Task, TaskOptions]:
    if config is None:
        raise ConfigError(
            "there is no task. Set task.name to a recipe or to module:factory, or pass `task=` to elf.train."
        )
    with under("name"):
        factory = _find_factory(config.name)
    given = config.model_extra or {}
    check_not_redacted(given, "task")
    options = with_defaults(factory, given, config.name)
    is_same_task = past and past.kind == "resume" and past.run.config["task"]["name"] == config.name
    kept = _kept_options(factory, past.run.config["task"]) if past and is_same_task else {}
    with with_kept_files(past and past.task_files):
        if hasattr(factory, "_implied_options"):  # A pretrained model sets the options that the config leaves out.
            implied = factory._implied_options(typed(factory, given | kept))
            options |= {name: value for name, value in implied.items() if name in options and name not in given}
        _warn_if_overruled(given, kept)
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


def _kept_options(factory: Any, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options that a resume takes from its checkpoint, since they decide what the run is made from."""
    defaults = getattr(factory, "_kept_on_resume", {})
    return {name: stored.get(name, default) for name, default in defaults.items() if name in keywords(factory)}


def _warn_if_overruled(given: Mapping[str, Any], kept: Mapping[str, Any]) -> None:
    for name, value in kept.items():
        if name != "pretrained" and given.get(name, value) != value:  # The resume refuses other pretrained weights.
            warn(
                f"task.{name} is {show(given[name])}, but this run began with {show(value)} and keeps that. "
                "To change it, use a new workdir with init.from set to this one."
            )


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
