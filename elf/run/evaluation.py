"""Evaluating a state on whole data sets: every example once, for each kind of weights."""

import contextlib
import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any

import jax
from jax.sharding import Mesh
from pydantic import BeforeValidator, Field

from elf import trees
from elf.cluster.mesh import rows_sharding
from elf.config.durations import Interval
from elf.config.schema import Count, Section, show
from elf.data.batches import Reader, RowFormat
from elf.data.feed import evaluation_batches
from elf.data.prefetch import Prefetcher
from elf.errors import ConfigError, during, warn
from elf.monitor import meters
from elf.monitor.writers import Metrics
from elf.step import keys
from elf.step.evaluate import eval_step
from elf.step.objective import Objective
from elf.step.state import TrainState, variables
from elf.task import Task


def _names(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


class EvalConfig(Section):
    every: Interval | None = "10%"
    """How often to evaluate. The last step always is."""
    task_every: Interval | None = None
    """How often to call the task's `evaluate`, besides at the last step."""
    batch_size: Count | None = None
    """By default that of a training micro-batch. It is rounded up to fill the devices."""
    max_examples: Count | None = None
    """Evaluates only the first so many examples of each set."""
    weights: Annotated[list[str], Field(min_length=1), BeforeValidator(_names)] | None = None
    """Which of `raw`, `ema`, `ema2`, ... to evaluate. By default all."""


@dataclasses.dataclass
class Evaluator:
    objective: Objective
    readers: Mapping[str, Reader]
    weights: list[str]
    batch_size: int
    mesh: Mesh
    constants: trees.Tree
    prefetch: int
    jit: Callable[..., Any]

    def __post_init__(self) -> None:
        self._step = self.jit(functools.partial(eval_step, self.objective))
        self._forms = {}
        for prefix, reader in self.readers.items():
            with during(f"reading the first batch of {prefix}"):
                self._forms[prefix] = RowFormat.of(reader.first(self.batch_size))

    def check(self, state: TrainState) -> None:
        """Traces the step on shapes, so that a mistake in it shows before any training."""
        for prefix, form in self._forms.items():
            batch = form.shapes((self.batch_size,), rows_sharding(self.mesh))
            with during(f"tracing the loss on a batch of {prefix}"):
                self._step.eval_shape(
                    state, variables(state, "raw"), self.constants, batch, jax.ShapeDtypeStruct((2,), "int32")
                )

    def losses(self, state: TrainState) -> Metrics:
        metrics: Metrics = {}
        for prefix, reader in self.readers.items():
            for name, totals in zip(self.weights, self._totals(state, prefix), strict=True):
                means = summarized(self.objective.task, meters.compute(totals))
                if not math.isfinite(means["loss"]):
                    warn(
                        f"{prefix}/{name}/loss is not finite: "
                        "an example's loss is NaN or infinite, or none has any weight."
                    )
                metrics |= {f"{prefix}/{name}/{key}": value for key, value in means.items()}
            metrics[f"{prefix}/examples"] = len(reader.source)
        return metrics

    def scores(self, state: TrainState) -> Metrics:
        """From the task's own `evaluate`, which gets no batches if there is no evaluation data."""
        metrics: Metrics = {}
        key = keys.derive(state.dropout_rng, keys.Use.EVAL_TASK)
        for prefix in self.readers or ["eval"]:
            for name in self.weights:
                whole = self.objective.whole(variables(state, name), self.constants)
                with contextlib.closing(self._host_batches(prefix)) as batches:
                    scores = _checked("evaluate", self.objective.task.evaluate(whole, batches, key))
                metrics |= {f"{prefix}/{name}/{score}": value for score, value in scores.items()}
        return metrics

    def _host_batches(self, prefix: str) -> Any:
        if prefix in self.readers:
            yield from self.readers[prefix].in_order(self.batch_size)

    def _totals(self, state: TrainState, prefix: str) -> list[meters.Meters]:
        totals: list[meters.Meters] = [{} for _ in self.weights]
        for sums in _one_behind(self._sums(state, prefix)):
            totals = [meters.add(total, more) for total, more in zip(totals, jax.device_get(sums), strict=True)]
        return totals

    def _sums(self, state: TrainState, prefix: str) -> Iterator[list[meters.Meters]]:
        each = [variables(state, name) for name in self.weights]
        feed = evaluation_batches(self.readers[prefix], self._forms[prefix], self.batch_size, rows_sharding(self.mesh))
        with Prefetcher(feed, self.prefetch) as batches:
            for bounds, batch in batches:
                yield [self._step(state, own, self.constants, batch, bounds) for own in each]


def _one_behind(items: Iterator[Any]) -> Iterator[Any]:
    """Each item only once the next has been started, so that reading it leaves the device with work."""
    held = [next(items)]
    for item in items:
        yield held.pop()
        held.append(item)
    yield from held


def summarized(task: Task, means: dict[str, float]) -> dict[str, Any]:
    return means | _checked("summarize", task.summarize(dict(means)))


def _checked(method: str, values: Any) -> Metrics:
    if not isinstance(values, Mapping):
        raise ConfigError(f"the task's `{method}` must return a dict, not {show(values)}.")
    checked: Metrics = {}
    for name, value in values.items():
        plain = value.item() if getattr(value, "shape", None) == () else value
        if isinstance(plain, list | tuple) and all(isinstance(line, str) for line in plain):
            plain = "\n".join(plain)
        if not isinstance(plain, str | numbers.Real):
            raise ConfigError(f"the task's `{method}` gave {show(value)} for {name!r}. Give one number, or text.")
        checked[name] = plain if isinstance(plain, str) else float(plain)
    return checked
