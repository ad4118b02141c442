"""Calls a task's `sample`, at the end of a run or for `elf sample`."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import jax

from elf.config.imports import typed, with_defaults
from elf.errors import ConfigError, during
from elf.step import keys
from elf.step.initial import Constants
from elf.step.loss import task_variables
from elf.step.precision import Precision
from elf.task import Task, Variables, hook


@dataclasses.dataclass(frozen=True)
class SampleRequest:
    seed: int
    num_samples: int = 4
    prompt: str | None = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Any further keywords of the task's `sample`."""

    def checked_keywords(self, task: Task) -> dict[str, Any]:
        """Returns the keywords for the task's `sample`, or raises a ConfigError if it cannot take them."""
        if not hook(task, "sample"):
            raise ConfigError(f"the task {type(task).__name__} has no `sample` method.")
        keywords = {"num_samples": self.num_samples, **self.options}
        if self.prompt:
            keywords["prompt"] = self.prompt
        variables_and_key = list(inspect.signature(task.sample).parameters)[:2]
        with_defaults(task.sample, keywords, "the task's `sample`", variables_and_key)
        return typed(task.sample, keywords)

    def draw(self, task: Task, weights: Variables, constants: Constants, precision: Precision) -> Any:
        variables = task_variables(weights, constants.arrays, precision.dtype)
        with during("sampling"), precision.context():
            key = keys.derive(jax.random.key(self.seed), keys.Use.SAMPLE)
            return task.sample(variables, key, **self.checked_keywords(task))
