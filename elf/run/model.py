"""The device's side of a run: the state's shapes, the optimizer and the step. Nothing is compiled until asked for."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import core
from jax.sharding import Mesh

from elf import roles, selectors, trees
from elf.cluster.mesh import replicated
from elf.config.durations import Timeline
from elf.errors import ConfigError, listing, under
from elf.optim.chain import Optimizer
from elf.run.config import Config
from elf.step import keys
from elf.step.evaluate import eval_step
from elf.step.loops import is_slow_in_loops
from elf.step.objective import Objective
from elf.step.state import TrainState, variables
from elf.step.train import Carry, TrainStep
from elf.task import Batch, Task, Variables


class Model:
    def __init__(
        self, config: Config, task: Task, timeline: Timeline, mesh: Mesh, batch: Batch, stored_roles: Mapping[str, Any]
    ) -> None:
        """`stored_roles` stand over the guessed ones, so that a better guess never changes a run midway."""
        self._config, self._task, self._batch = config, task, batch
        self.mesh = mesh
        _check_batch_size(config, task.row_group, self.mesh.size)
        self.jit = functools.partial(
            jax.jit,
            out_shardings=replicated(self.mesh),
            compiler_options={"xla_gpu_deterministic_ops": True} if config.deterministic else None,
        )
        self._init = jax.jit(functools.partial(_init_variables, task, config.seed))
        params = self._init.eval_shape(batch)["params"]
        parameters = selectors.with_roles(roles.describe(params, task.owners()), task.roles, stored_roles)
        section = config.optimizer
        if section.name == "muon" and section.options["ns_dtype"] is None:
            section = section.model_copy(update={"ns_dtype": config.precision})
        with under("optimizer"):
            self.optimizer = Optimizer(section, params, parameters, timeline)
        with under("ema"):
            self._decays = config.ema.resolve(timeline) if config.ema else None
        self._tx = self.optimizer.transformation()
        self._create = self.jit(self._new_state)
        self.shapes: TrainState = self._placed(self._create.eval_shape(batch, {}))
        self.constants = jax.device_put(trees.cast_floats(task.constants(), config.precision), replicated(self.mesh))
        self.objective = Objective(task, getattr(jnp, config.precision), timeline.total_steps)
        self._evaluate = self.jit(functools.partial(eval_step, self.objective))
        loops = not is_slow_in_loops(self.mesh.devices.flat[0].platform, self._loss, self.shapes, self.constants, batch)
        self.step = TrainStep(
            self.objective, self.optimizer, config.accumulation, config.guard.max_skipped, self.mesh, loops
        )

    def initial_state(self, given: Mapping[str, Any]) -> TrainState:
        """`given` arrays, by names such as `params/head/kernel`, take the place of the initial ones."""
        return self._create(self._batch, given)

    def lower(self, chunk: Batch) -> Any:
        """Traces the program that runs steps on chunks of this shape."""
        streak, bounds = self._placed([jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((), (2,))])
        return self.jit(self.step.span, donate_argnums=0).lower(
            Carry(self.shapes, streak), self.constants, chunk, bounds
        )

    def lower_evaluation(self, batch: Batch) -> Any:
        bounds = self._placed(jax.ShapeDtypeStruct((2,), jnp.int32))
        return self._evaluate.lower(self.shapes, variables(self.shapes, "raw"), self.constants, batch, bounds)

    def carry(self, state: TrainState, streak: int) -> Carry:
        # A run that the guard stopped gets one more try.
        return jax.device_put(Carry(state, jnp.int32(min(streak, self.step.max_skipped))), replicated(self.mesh))

    def _placed(self, shapes: trees.Tree) -> trees.Tree:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=replicated(self.mesh)), shapes)

    def _loss(self, state: TrainState, constants: trees.Tree, batch: Batch) -> Any:
        """One micro-batch's, to be traced."""
        rows, key = self._config.batch_size // self._config.accumulation.steps, state.dropout_rng
        context = self.objective.context(
            state, constants, train=True, key=key, row_keys=jax.random.split(key, rows), mask=jnp.ones(rows, bool)
        )
        return self.objective(variables(state, "raw"), constants, jax.tree.map(lambda x: x[:rows], batch), context)

    def _new_state(self, batch: Batch, given: Mapping[str, Any]) -> TrainState:
        own = trees.map_named(given.get, self._init(batch))
        return TrainState.create(
            apply_fn=getattr(getattr(self._task, "model", None), "apply", None),
            params=own.pop("params"),
            model_state=own,
            tx=self._tx,
            dropout_rng=jax.random.key(self._config.seed),
            ema_decay=self._decays,
            ema_warmup=bool(self._config.ema and self._config.ema.warmup),
            _frozen=self.optimizer.plan.frozen,
        )


def _init_variables(task: Task, seed: int, batch: Batch) -> Variables:
    variables = task.init(keys.derive(jax.random.key(seed), keys.Use.INIT), batch)
    if not isinstance(variables, Mapping) or not jax.tree.leaves(variables.get("params")):
        raise ConfigError('the task\'s `init` must return variables with parameters in them: {"params": ...}.')
    if "constants" in variables:
        raise ConfigError("the collection `constants` comes from the task's `constants()`. Leave it out of `init`.")
    variables = jax.tree.map(jnp.asarray, core.unfreeze(core.meta.unbox(dict(variables))))
    if counted := [name for name, leaf in trees.flatten(variables["params"]).items() if not trees.is_float(leaf)]:
        raise ConfigError(f"{listing(counted)} cannot be trained, being no real numbers. Move them out of `params`.")
    return trees.cast_floats(variables, jnp.float32)


def _check_batch_size(config: Config, row_group: int, devices: int) -> None:
    factors = {"micro-batches": config.accumulation.steps, "devices": devices, "rows that stay together": row_group}
    unit = config.accumulation.steps * devices * row_group
    if config.batch_size % unit:
        parts = " x ".join(f"{count} {what}" for what, count in factors.items() if count > 1)
        raise ConfigError(
            f"{config.batch_size} is not a multiple of {parts}. Use {max(1, round(config.batch_size / unit)) * unit}, "
            "or change accumulation.steps or mesh.data.",
            "batch_size",
        )
