"""The whole config. Most of its sections are defined beside the code that they configure."""

import contextlib
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

from elf.cluster.mesh import MeshConfig
from elf.config.durations import Interval, Timeline
from elf.config.layers import Layers
from elf.config.schema import Count, Natural, Positive, Section, validate
from elf.data.config import DataConfig
from elf.errors import ConfigError, suggest, under
from elf.monitor.writers import LogConfig
from elf.optim import schedules
from elf.optim.config import OptimizerConfig
from elf.optim.phases import PhaseConfig, check_phases
from elf.rundir.best import BestConfig
from elf.rundir.saver import CheckpointConfig
from elf.rundir.warm_start import InitConfig
from elf.step.ema import EmaConfig, ema_names
from elf.step.gradients import AccumulationConfig
from elf.step.guard import GuardConfig
from elf.step.lora import LoraConfig
from elf.step.precision import Precision
from elf.trainer.early_stopping import StopConfig
from elf.trainer.sample import SampleConfig


class TaskConfig(Section):
    """Any other key is an option of the task."""

    model_config = pydantic.ConfigDict(extra="allow")

    name: str
    """A recipe, such as `classify`, or `module:factory`."""


def _split_at_commas(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


class EvalConfig(Section):
    every: Interval | None = "10%"
    """How often to evaluate. The last step always is."""
    task_every: Interval | None = None
    """How often to call the task's `evaluate`, besides at the last step."""
    batch_size: Count | None = None
    """By default that of one call of the loss in training. It is rounded up to fill the devices."""
    max_examples: Count | None = None
    """Evaluates only the first so many examples of each set."""
    weights: Annotated[list[str], Field(min_length=1), BeforeValidator(_split_at_commas)] | None = None
    """Which of `raw`, `ema`, `ema2`, ... to evaluate. By default all."""


class Config(Section):
    task: TaskConfig | None = None
    """What to train. Required, unless a task is passed from Python."""
    data: DataConfig = DataConfig()
    seed: Natural = 0
    """Fixes the initial weights, the order of the examples and every random key."""
    steps: Count | None = None
    """How many optimizer updates to make. Give this or `epochs`."""
    epochs: Positive | None = None
    """How many times to go through the training examples."""
    batch_size: Count
    """The examples in one step, over all devices and micro-batches."""
    accumulation: AccumulationConfig = AccumulationConfig()
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    phases: Annotated[list[PhaseConfig], Field(min_length=1)] | None = None
    """Several losses, each with its own parameters and optimizer. A step runs them in this order, on the same batch."""
    ema: EmaConfig | None = EmaConfig()
    """null keeps no average."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """The type to compute in. Stored weights and reductions stay float32."""
    matmul_precision: Literal["default", "high", "highest"] | None = None
    """How exactly an accelerator multiplies float32 matrices, as in JAX. null leaves JAX's own setting."""
    deterministic: Literal["auto", True, False] | bool = "auto"
    """Whether a GPU gives the same bits each time. `auto` does where that costs under 10% and fits in memory."""
    mesh: MeshConfig = MeshConfig()
    guard: GuardConfig = GuardConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    init: InitConfig | None = None
    """Other weights to start from. A resume does not read them again."""
    lora: LoraConfig | None = None
    """Trains low-rank adapters, and freezes the rest."""
    eval: EvalConfig = EvalConfig()
    stop: StopConfig | None = None
    """Ends the run early. It then counts as finished, and the checkpoint of its best evaluation is kept."""
    sample: SampleConfig | None = SampleConfig()
    """null draws none, not even at the end."""
    log: LogConfig = LogConfig()

    @property
    def weight_names(self) -> list[str]:
        return ["raw", *ema_names(len(self.ema.decays) if self.ema else 0)]

    @property
    def evaluated_weights(self) -> list[str]:
        return list(dict.fromkeys(self.eval.weights or self.weight_names))

    @property
    def phase_names(self) -> tuple[str, ...]:
        return tuple(phase.name for phase in self.phases or ())

    @property
    def best(self) -> BestConfig | None:
        """What decides which checkpoint is the best."""
        return self.checkpoint.best or self.stop

    @property
    def watched_metrics(self) -> dict[str, str]:
        """The metrics that decide something, by the key that names each."""
        sections = {"checkpoint.best": self.checkpoint.best, "stop": self.stop}
        return {f"{key}.metric": section.metric for key, section in sections.items() if section}

    @property
    def posthoc_every(self) -> int | str | None:
        return self.ema.posthoc_every if self.ema else None

    @property
    def micro_batch_size(self) -> int:
        return self.batch_size // self.accumulation.steps

    @property
    def eval_batch_size(self) -> int:
        return self.eval.batch_size or self.batch_size // self.accumulation.loss_calls

    @property
    def arithmetic(self) -> Precision:
        return Precision(self.precision, self.matmul_precision, self.deterministic is not False)

    def timeline(self, examples: int, offset: int = 0) -> Timeline:
        """Returns the run's length. `offset` is how many more examples a fork has seen than its batch size gives."""
        if self.steps and self.data.mixture:
            return Timeline(self.steps, is_mixture=True)
        steps_per_epoch = Fraction(examples, self.batch_size)
        steps = self.steps or max(1, math.floor((Fraction(str(self.epochs)) * examples - offset) / self.batch_size))
        if steps >= 2**31:
            raise ConfigError(f"{self.epochs} makes {steps} steps, and the most is 2^31 - 1.", "epochs")
        return Timeline(steps, steps_per_epoch)

    @pydantic.model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.steps is None and self.epochs is None:
            raise ConfigError("the run needs a length. Set `steps` or `epochs`.", "steps")
        if self.steps and self.epochs:
            raise ConfigError(f"`steps` is {self.steps} and `epochs` is {self.epochs:g}. Keep one of them.", "epochs")
        if self.epochs and self.data.mixture:
            raise ConfigError(
                "each source of a mixture has its own epochs, so the run needs `steps` instead.", "epochs"
            )
        for number, source in enumerate(self.data.mixture):
            with under("data.train", number, "weight"):
                if (lowest := min(schedules.extremes(schedules.check_value(source.weight)), default=0)) < 0:
                    raise ConfigError(f"{lowest:g} is not valid: a weight must be 0 or more.")
        if self.guard.spike and not self.guard.max_skipped:
            raise ConfigError("it is 0, so guard.spike could skip no step. Raise it.", "guard.max_skipped")
        check_phases(self.phases or [], self.optimizer)
        for name in self.eval.weights or []:
            if name not in self.weight_names:
                hint = "`elf eval` scores those." if name.startswith("posthoc") else suggest(name, self.weight_names)
                raise ConfigError(f"this run has no weights {name!r} while it trains. {hint}", "eval.weights")
        return self


@contextlib.contextmanager
def checked_config(layers: Layers) -> Iterator[Config]:
    """Yields the validated config. An error about a key, here or in the block, says where that key was set."""
    with layers.in_use():
        yield validate(Config, layers.values)
