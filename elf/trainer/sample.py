"""Calls a task's `sample`, during a run or for `elf sample`."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import pydantic

from elf import pictures
from elf.config.imports import typed, with_defaults
from elf.config.schema import Count, Interval, Section, show
from elf.errors import ConfigError, during
from elf.rundir.records import Samples
from elf.step import state
from elf.step.compiler import Precision
from elf.step.initial import Constants
from elf.step.loss import task_variables
from elf.task import Task, Variables, hook


class SampleConfig(Section):
    """Any other key is an option of the task's `sample`, such as `prompt`."""

    model_config = pydantic.ConfigDict(extra="allow")

    every: Interval | None = None
    """How often to draw samples, besides at the last step. They come from `ema` if there is one."""
    num_samples: Count = 4
    """How many to draw each time."""

    def request(self, seed: int) -> "SampleRequest":
        """Every step gets the same seed, so that its samples can be compared with the earlier ones."""
        return SampleRequest(seed, self.num_samples, options=self.model_extra or {})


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

    def draw(self, task: Task, weights: Variables, constants: Constants, precision: Precision) -> Samples:
        """Returns the samples as a run stores them."""
        return as_samples(self.call(task, weights, constants, precision))

    def call(self, task: Task, weights: Variables, constants: Constants, precision: Precision) -> Any:
        """Returns what the task's `sample` gives."""
        variables = task_variables(weights, constants.arrays, precision.dtype)
        with during("sampling"), precision.context():
            key = state.derive_key(jax.random.key(self.seed), state.KeyUse.SAMPLE)
            drawn = task.sample(variables, key, **self.checked_keywords(task))
        return jax.block_until_ready(drawn)


def as_samples(drawn: Any) -> Samples:
    """Returns what a task's `sample` gave as texts, or as one picture."""
    if isinstance(drawn, list | tuple) and all(isinstance(sample, str) for sample in drawn):
        return list(drawn)
    if picture := pictures.of_batch(drawn):
        return picture
    raise ConfigError(
        f"the task's `sample` must return a list of strings, or images [N, height, width, channels], not {show(drawn)}."
    )
