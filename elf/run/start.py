"""Where a run starts: at its own checkpoint, at another run's, from other weights, or afresh."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from elf.checkpoint import form, store, warm, weights
from elf.checkpoint.form import Checkpoint
from elf.cluster import hosts
from elf.errors import ConfigError, under
from elf.monitor.tally import Tally
from elf.run import resume, stored
from elf.run.config import Config
from elf.run.model import Model
from elf.step.state import TrainState, variables


class Start:
    """It first reads only a manifest, since the arrays are read straight into the places that the model gives them."""

    def __init__(self, config: Config, path: Path) -> None:
        self._config, self._path = config, path
        self.is_resume = bool(store.steps(path))
        self.damaged: dict[Path, str] = {}
        """The run's newer checkpoints, which could not be used."""
        self.checkpoint = self._read(form.read_outline)
        self._given: dict[str, Any] = {}

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    @property
    def roles(self) -> Mapping[str, Any]:
        return {name: p["role"] for name, p in self.checkpoint.facts["parameters"].items()} if self.checkpoint else {}

    def check(self, model: Model) -> None:
        if self.checkpoint:
            self._places(self.checkpoint, model)
        elif self._config.init:
            with under("init"):
                shapes, parameters = variables(model.shapes, "raw"), model.optimizer.plan.parameters
                self._given = warm.warm_start(self._config.init, shapes, parameters)

    def state(self, model: Model) -> TrainState:
        """Every host takes part. If the newest arrays are damaged, `checkpoint` moves to an earlier one."""
        self.checkpoint = self._read(
            lambda folder: form.read(folder, self._places(form.read_outline(folder), model), hosts.any_of)
        )
        if not self.checkpoint:
            given, self._given = self._given, {}
            return model.initial_state(given)
        state = stored.from_checkpoint(self.checkpoint, model.shapes, model.optimizer.plan)
        if self.is_resume:
            return state
        root_key = jax.jit(jax.random.key, out_shardings=model.shapes.dropout_rng.sharding)  # a fork has its own seed
        return state.replace(dropout_rng=root_key(self._config.seed))

    def tally(self, logged: int, last_step: int) -> Tally:
        """`logged` is the step of the log's newest record."""
        tally = Tally.from_json(self.checkpoint.facts["tally"]) if self.checkpoint else Tally()
        tally.due = [due for due in tally.due if self.is_resume and due.step > logged]
        if logged < self.step == last_step and self.step not in (due.step for due in tally.due):
            tally.mark_due(logs=True)  # the run was shortened to end here
        return tally

    def _read(self, read: Callable[[Path], Checkpoint]) -> Checkpoint | None:
        init = self._config.init
        if not self.is_resume and init and init.state == "all":
            with under("init"):
                return weights.read_step(init.source, init.step, read)
        checkpoint, self.damaged = store.newest(self._path, read) if self.is_resume else (None, {})
        return checkpoint

    def _places(self, outline: Checkpoint, model: Model) -> dict[str, Any]:
        try:
            return stored.places(outline, model.shapes, model.optimizer.plan)
        except ConfigError as error:
            way_out = resume.WAY_OUT if self.is_resume else "Remove `init.state`, to take only the weights."
            raise ConfigError(f"{error} {way_out}") from None
