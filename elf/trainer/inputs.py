"""A run's task and its data loaders, made from the config or from the arguments of `elf.train`."""

import dataclasses
import hashlib
import json
from typing import Any, NamedTuple

from elf.config.syntax import check_storable
from elf.data.bad_examples import BadExamples
from elf.data.cache.catalog import Part
from elf.data.loader import DataLoader
from elf.data.source import ClassNames
from elf.errors import ConfigError, MachineError, under, warn
from elf.redaction import redacted
from elf.task import Task
from elf.trainer import datasets
from elf.trainer.config import Config
from elf.trainer.crew import ALONE, Crew
from elf.trainer.datasets import FROM_PYTHON
from elf.trainer.pipeline import DataPipeline
from elf.trainer.run_cache import RunCache
from elf.trainer.tasks import Past, TaskOptions, checked_task, make_task


class Arguments(NamedTuple):
    """The arguments of `elf.train`. One that is not None takes the place of the config's."""

    task: Any = None
    train_data: Any = None
    eval_data: Any = None
    accept_changes: bool = False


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
    described: str
    """A digest of what the task's `describe` gave. The task's `info` is the checkpoint's, if it has one."""
    is_described_at_random: bool

    def close(self) -> None:
        for loader in (self.train, *self.evals.values()):
            loader.close()


def make_inputs(
    config: Config, arguments: Arguments, past: Past | None = None, crew: Crew = ALONE, cache: RunCache | None = None
) -> Inputs:
    """Returns the task and the loaders. A resume only warns of labels or an encoding that a new run would refuse."""
    is_resume = past is not None and past.kind == "resume"
    task, options = crew.in_turns(lambda: _task_of(config, arguments, past))
    stored_config = _stored_config(config, options, arguments)
    pipeline = DataPipeline(config, task, options, BadExamples(config.data.max_bad_examples), crew, cache, is_resume)

    sources = crew.in_turns(lambda: datasets.open_training_data(config, arguments.train_data, lenient=is_resume))
    inherited = _inherited_classes(past, crew.in_turns(lambda: datasets.class_names(sources)))
    sources, class_names = datasets.numbered_alike(sources, inherited)
    crew.together(lambda part: datasets.index_part(sources, part))
    sets = crew.in_turns(
        lambda: datasets.open_eval_data(config, arguments.eval_data, class_names, training=sources, lenient=is_resume)
    )
    crew.together(lambda part: datasets.index_part(sets.values(), part))
    crew.in_turns(
        lambda: datasets.refuse_leaks(config, sources, sets, past.run.config["data"] if past and is_resume else None)
    )
    info = crew.in_turns(lambda: pipeline.describe(sources))  # It may change the task, so a resume needs it too.
    task.info = info | crew.in_turns(lambda: _kept_info(past))
    described = _digest(info)
    has_other_description = past and past.run.described not in (None, described)
    is_random = crew.in_turns(lambda: bool(has_other_description) and _digest(pipeline.describe(sources)) != described)
    crew.together(lambda part: pipeline.prepare_part(sources, part, train=True))
    train = crew.in_turns(lambda: pipeline.loader(sources, train=True, strict=not is_resume))
    if len(train.source) < config.batch_size:
        warn(
            f"batch_size is {config.batch_size} and there are only {len(train.source)} training examples, "
            "so each batch repeats some."
        )

    crew.together(lambda part: pipeline.prepare_part(sets.values(), part, train=False))
    evals = crew.in_turns(lambda: pipeline.eval_loaders(sets, class_names, strict=not is_resume))
    return Inputs(task, train, evals, stored_config, class_names, described, is_random)


def make_eval_loaders(
    config: Config, task: Task, options: TaskOptions, class_names: ClassNames
) -> dict[str, DataLoader]:
    """Returns a loader for each evaluation set, by the prefix of its metrics, without opening the training data."""
    pipeline = DataPipeline(config, task, options, BadExamples(config.data.max_bad_examples))
    return pipeline.eval_loaders(datasets.open_eval_data(config, None, class_names), class_names, strict=False)


def describe_training_data(config: Config, task: Task, options: TaskOptions) -> tuple[dict[str, Any], ClassNames]:
    """Returns the task's `info`, and the names of the classes."""
    sources, class_names = datasets.numbered_alike(datasets.open_training_data(config, None), {})
    return DataPipeline(config, task, options).describe(sources), class_names


def prepare_part(config: Config, part: Part) -> dict[str, int]:
    """Prepares one part of each source's shards, and returns how many those are, by the source's name."""
    task, options = _task_of(config, Arguments(), None)
    pipeline = DataPipeline(config, task, options)
    pipeline.check_prepares_for_others()
    sources, class_names = datasets.numbered_alike(datasets.open_training_data(config, None), {})
    datasets.index_part(sources, part)
    task.info = pipeline.describe(sources)
    counts = pipeline.prepare_part(sources, part, train=True, with_unsharded=part.number == 0)
    sets = datasets.open_eval_data(config, None, class_names).values()
    datasets.index_part(sets, part)
    return counts | pipeline.prepare_part(sets, part, train=False, with_unsharded=part.number == 0)


def _task_of(config: Config, arguments: Arguments, past: Past | None) -> tuple[Task, TaskOptions]:
    with under("task"):
        if arguments.task is None:
            return make_task(config.task, past)
        return checked_task(arguments.task), None


def _kept_info(past: Past | None) -> dict[str, Any]:
    """Other data must not change what the weights were made for, such as a vocabulary."""
    try:
        return past.read_task_info() if past else {}
    except MachineError:
        raise
    except ConfigError:  # The file was deleted. If `describe` now gives another model, the resume says so.
        return {}


def _inherited_classes(past: Past | None, own: ClassNames) -> ClassNames:
    """Returns the checkpoint's numbers for the classes. A warm start on other classes may well have a new head."""
    if not past:
        return {}
    if past.kind == "warm start":
        return {field: names for field, names in past.run.class_names.items() if {*names} == {*own.get(field, ())}}
    return {field: names for field, names in past.run.class_names.items() if {*names} & {*own.get(field, ())}}


def _digest(info: dict[str, Any]) -> str:
    """The order does not count. A vocabulary that is made from a set has another one in each process."""
    return hashlib.sha256(bytes(sorted(json.dumps(info).encode()))).hexdigest()[:16]


def _stored_config(config: Config, options: TaskOptions, arguments: Arguments) -> dict[str, Any]:
    stored = config.plain()
    stored["task"] = options or {"name": FROM_PYTHON}
    if arguments.train_data is not None:
        stored["data"]["train"] = FROM_PYTHON
    if arguments.eval_data is not None:
        stored["data"]["eval"] = FROM_PYTHON
    check_storable(stored)
    return redacted(stored)
