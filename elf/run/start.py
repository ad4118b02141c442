"""Where a run starts: at its own checkpoint, at another run's, from other weights, or afresh."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import jax

from elf.checkpoint import form, store, warm, weights
from elf.checkpoint.form import Checkpoint
from elf.cluster.mesh import replicated
from elf.errors import ConfigError, under
from elf.monitor.tally import Tally
from elf.run import resume, stored
from elf.run.config import Config
from elf.run.model import Model
from elf.step.state import TrainState, variables


@dataclasses.dataclass(frozen=True)
class Start:
    checkpoint: Checkpoint | None
    is_resume: bool
    damaged: dict[Path, str]
    """The run's newer checkpoints, which could not be used."""

    @classmethod
    def find(cls, config: Config, path: Path, sharding: Any) -> Self:
        read = functools.partial(form.read, sharding=sharding)
        checkpoint, damaged = store.newest(path, read)
        if checkpoint is None and config.init and config.init.state == "all":
            with under("init"):
                return cls(weights.read_step(config.init.source, config.init.step, read), False, {})
        return cls(checkpoint, checkpoint is not None, damaged)

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    @property
    def roles(self) -> Mapping[str, Any]:
        return {name: p["role"] for name, p in self.checkpoint.facts["parameters"].items()} if self.checkpoint else {}

    def state(self, config: Config, model: Model) -> TrainState:
        if self.checkpoint:
            try:
                state = stored.from_checkpoint(self.checkpoint, model.shapes, model.optimizer.plan)
            except ConfigError as error:
                way_out = resume.WAY_OUT if self.is_resume else "Remove `init.state`, to take only the weights."
                raise ConfigError(f"{error} {way_out}") from None
            # A fork may have another seed.
            return state.replace(dropout_rng=jax.device_put(jax.random.key(config.seed), replicated(model.mesh)))
        if not config.init:
            return model.initial_state({})
        with under("init"):
            given = warm.warm_start(config.init, variables(model.shapes, "raw"), model.optimizer.plan.parameters)
        return model.initial_state(given)

    def tally(self, logged: int, last_step: int) -> Tally:
        """`logged` is the step of the log's newest record."""
        tally = Tally.from_json(self.checkpoint.facts["tally"]) if self.checkpoint else Tally()
        tally.due = [due for due in tally.due if self.is_resume and due.step > logged]
        if logged < self.step == last_step and self.step not in (due.step for due in tally.due):
            tally.mark_due(logs=True)  # the run was shortened to end here
        return tally
