"""The device's side of a run: the state's shapes, the optimizer and the step. Nothing is compiled until asked for.

`accumulation.mode: auto`, which is `whole` for a loss that mixes rows, and otherwise `fused`.

A run looks once, and its checkpoints keep the answer, so that no restart and no other device can choose otherwise.
"""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractDevice, AbstractMesh, Mesh, NamedSharding, PartitionSpec

from elf import console, selectors, trees
from elf.cluster import sharding
from elf.config.schema import Timeline
from elf.diagnostics import mixing, not_finite, programs
from elf.diagnostics.mixing import Mixing
from elf.errors import ConfigError, listing, on_all_hosts, under
from elf.flax_task.task import casts_inputs, keeps_inputs_in_float32, refuse_rounded_inputs, set_strict
from elf.optim import phases
from elf.optim.config import OptimizerConfig
from elf.optim.optimizer import Optimizer, make_optimizer
from elf.optim.phases import Phase
from elf.rundir import weights
from elf.rundir.manifest import RunInfo
from elf.step import debugging, rewriting
from elf.step.guard import Guard
from elf.step.initial import Constants, Initializer, Lora, frozen_state_names
from elf.step.loss import Objective
from elf.step.state import REFERENCE, Average, PowerAverage, Reference, TrainState
from elf.step.train import Carry, TrainStep
from elf.task import Batch, NewRows, NoReferenceError, Task, Variables
from elf.trainer import state_arrays
from elf.trainer.config import Config
from elf.trainer.step_program import StepProgram


class Learner:
    """It puts the task, the optimizer and the mesh together, from shapes alone."""

    def __init__(
        self,
        config: Config,
        task: Task,
        timeline: Timeline,
        mesh: Mesh,
        first_batch: Batch,
        stored_roles: Mapping[str, Any],
        new_rows: NewRows,
        *,
        strict: bool = True,
        device_bytes: int | None = None,
    ) -> None:
        """`stored_roles` replace the guessed ones, so that a better guess never changes a run midway.

        A resume is not `strict`. It warns of what a new run would refuse, and goes on.
        """
        self.mesh = mesh
        self.platform: str = mesh.devices.flat[0].platform
        self.device_bytes = device_bytes
        """How much memory JAX may use on each device, if the devices say so."""
        self.first_batch = first_batch
        self.config = config
        self.task = task
        self.timeline = timeline
        self._stored_roles = stored_roles
        self._new_rows = new_rows
        self._is_strict = strict
        self._precision = config.arithmetic
        self._programs: dict[Any, StepProgram] = {}

        set_strict(task, strict=strict)
        self.initializer = Initializer(task, config.seed, mesh, first_batch, config.phase_names)
        if not (config.init or stored_roles):  # Neither other weights nor a checkpoint will give it values.
            self.initializer.check_filled(())
        variables = self.initializer.shapes

        parameters = selectors.describe_parameters(variables["params"], task.owners())
        self.task_parameters = selectors.with_roles(parameters, task.roles, stored_roles)
        """The model's own parameters, without any adapters."""
        with under("lora"):
            self.lora = Lora(config.lora, self.task_parameters, new_rows) if config.lora else None
        self.phases = self._make_phases(variables["params"])
        self.optimizer = phases.joined(self.phases, config.optimizer)
        self.trainable_names = sorted(name for phase in self.phases for name in phase.trainable_names)
        self._decays = None
        if config.ema:
            with under("ema"):
                self._decays = config.ema.resolve(timeline)
                config.ema.check_collections(variables)
        self._tx = self.optimizer.transformation()
        # It is read once, since all states must have the same one, and `nnx.bridge.ToNNX` makes a new one each time.
        self._apply_fn = getattr(getattr(task, "model", None), "apply", None)
        self._check_rows_train()

        dtype = self._precision.dtype
        self.constants = Constants(task, dtype, mesh)
        frozen = self.optimizer.grouping.frozen if config.optimizer.freeze_statistics else ()
        sources = tuple(source.name for source in config.data.mixture)
        adapted = {p.name for p in self.lora.adapted} if self.lora else ()
        frozen_state = frozen_state_names(variables, frozen, adapted)
        self.objective = Objective(
            task, dtype, timeline.total_steps, frozen_state, sources, config.phase_names, strict=strict
        )
        try:
            self._make_step(keeps_reference=False)
        except NoReferenceError:  # The loss reads the run's first weights.
            self._make_step(keeps_reference=True)

    def program(self, chunk: Batch) -> StepProgram:
        """Returns the program for chunks `[K, B, ...]` of these shapes. Each shape is traced and compiled once."""
        arrays, structure = jax.tree.flatten(chunk)
        key = structure, *((array.shape, array.dtype) for array in arrays)
        if key not in self._programs:
            program = self._programs[key] = StepProgram(self, chunk)
            if program.traced and self._precision.name == "bfloat16" and not keeps_inputs_in_float32(self.task):
                programs.warn_if_float32(program.traced.jaxpr)
        return self._programs[key]

    def trace_step(self, batch: Batch) -> rewriting.Traced:
        """Traces one step on a batch of these shapes. Only the first call for a shape runs the task's code."""
        batch = sharding.abstract(batch, sharding.rows_sharding(self.mesh))
        dry_run = jax.ShapeDtypeStruct((), bool, sharding=sharding.replicated(self.mesh))
        with self.context():
            return rewriting.trace(self.train_step, self.abstract_carry, self.constants.shapes, batch, dry_run)

    @property
    def abstract_carry(self) -> Carry:
        guard_state = self.train_step.guard.initial_state(0)
        return Carry(self.abstract_state, sharding.abstract(guard_state, sharding.replicated(self.mesh)))

    @property
    def possible_accumulations(self) -> list[int]:
        """The values of accumulation.steps that the batch allows on this mesh, from the smallest."""
        groups = self.config.batch_size // sharding.row_shards(self.mesh) // self.task.row_group
        return [count for count in range(1, groups + 1) if groups % count == 0]

    @functools.cached_property
    def traced_loss(self) -> Any:
        """The jaxpr of each phase's loss on one micro-batch. Its last inputs are the arrays of the batch."""
        loss = functools.partial(self.objective.trial, rows=self.config.micro_batch_size)
        with self.context(), jax.disable_jit(False):
            return jax.make_jaxpr(loss)(self.abstract_state, self.constants.shapes, self.first_batch)

    def check_rounding(self) -> None:
        """Refuses variables, constants and inputs that lose their values in the run's types. It uses the devices."""
        strict = self._is_strict
        self.initializer.refuse_narrowed(strict=strict)
        self.constants.refuse_narrowed(strict=strict)
        dtype = self._precision.dtype
        if dtype != jnp.float32 and casts_inputs(self.task) and not debugging.is_eager():
            with self.context():
                refuse_rounded_inputs(self._loss_without_weights, self.first_batch, dtype, strict=strict)

    def check_lora_base(self, given: Collection[str]) -> None:
        """Refuses to let LoRA freeze a layer that stays at its initial values, in a model that is otherwise trained.

        `given` are the names of the arrays that `init.from` gives.
        """
        trained = {*given, *self.initializer.unread}
        if not (self.lora and trained and self._is_strict):
            return
        freeze = self.config.optimizer.freeze
        meant = selectors.matching(freeze, self.task_parameters) if freeze else set()
        if untrained := sorted(name for name in self.lora.frozen_weights - meant if f"params/{name}" not in trained):
            raise ConfigError(
                f"no trained weights fill {listing(untrained, 3)}, and LoRA would freeze the initial values. "
                "Select them with this key to train them, or with optimizer.freeze if that is meant.",
                "lora.train",
            )

    def variant(self, mesh: Mesh, micro_batches: int) -> "Learner":
        """Returns the learner for another mesh and accumulation. It can trace the step, but has no batch to run."""
        accumulation = self.config.accumulation.model_copy(update={"steps": micro_batches})
        config = self.config.model_copy(update={"accumulation": accumulation})
        batch = sharding.abstract(self.first_batch, sharding.rows_sharding(mesh))
        roles, rows = self._stored_roles, self._new_rows
        return Learner(config, self.task, self.timeline, mesh, batch, roles, rows, strict=self._is_strict)

    def with_config(self, config: Config) -> "Learner":
        """Returns the learner for a config that differs only in `accumulation.mode`. It shares the constants."""
        learner = copy.copy(self)
        learner.config = config
        learner.train_step = dataclasses.replace(self.train_step, accumulation=config.accumulation)
        learner._programs = {}
        learner.trace_step(self.first_batch)  # It raises if the task cannot run in that mode.
        return learner

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """Sets the mesh and the matmul precision, as every trace of the task's loss needs."""
        with jax.set_mesh(self.mesh), self._precision.context():
            yield

    def initial_state(self, given: Mapping[str, Any]) -> TrainState:
        """Returns the state at step 0. `given` arrays, by names such as `params/head/kernel`, replace initial ones."""

        def create(batch: Batch, placed: dict[str, jax.Array], pretrained: dict[str, jax.Array]) -> TrainState:
            return self._new_state(self.initializer(batch, placed | pretrained))

        # The state takes over the buffers of the arrays that are on the devices already, so no second copy is made.
        shardings = self.train_step.shardings
        program = self._precision.program(create, self.mesh, out_shardings=shardings, donate_argnums=2)
        placed = self.initializer.place(given)
        pretrained = {name: placed.pop(name) for name, array in given.items() if isinstance(array, jax.Array)}
        with self.initializer.context():
            return program(self.first_batch, placed, pretrained)

    def trace_gradient(self, micro_batch: Batch, device: AbstractDevice | None = None) -> Any:
        """Traces one micro-batch's gradient. With `device`, the task is told that the mesh has such devices."""
        mesh = self.mesh.abstract_mesh
        arguments = self.abstract_state, self.constants.shapes, micro_batch
        if device:
            mesh = AbstractMesh(mesh.axis_sizes, mesh.axis_names, mesh.axis_types, abstract_device=device)
            arguments = sharding.abstract(arguments, NamedSharding(mesh, PartitionSpec()))
        with self.context(), jax.sharding.use_abstract_mesh(mesh):
            return jax.make_jaxpr(self.train_step.micro_gradient)(*arguments)

    def find_not_finite(self, state: TrainState, batch: Batch) -> not_finite.Origin | None:
        """Returns the operation that has made a skipped step's loss, gradients or model state not finite.

        `state` is that after the step, which has changed nothing in it but the count.
        """
        state = state.replace(step=state.step - 1)

        def judged(inputs: dict[str, Any]) -> Any:
            gradients = self.train_step.gradients(inputs["state"], inputs["constants"], inputs["batch"])
            meters, grad_norms, changed_state = gradients.measured
            return [meters[name] for name in self.objective.losses_and_norms], grad_norms, changed_state

        inputs = {"batch": batch, "constants": self.constants.arrays, "state": state}
        rows = self.config.batch_size // self.config.accumulation.loss_calls
        loss = functools.partial(self.objective.trial, rows=rows)
        with self.context(), jax.disable_jit(False), debugging.unchecked():
            forward = jax.make_jaxpr(loss)(state, self.constants.arrays, batch)
            return not_finite.find(judged, inputs, forward)

    def _make_step(self, *, keeps_reference: bool) -> None:
        """Lays out the state, and traces the step on it."""
        self._keeps_reference = keeps_reference
        self.abstract_state = self._with_shardings(jax.eval_shape(self._new_state, self.initializer.shapes))
        """The state's shapes, types and shardings."""
        shardings = jax.tree.map(lambda shape: shape.sharding, self.abstract_state)
        guard = Guard(self.config.guard, self.objective.prefixes)
        self.train_step = TrainStep(self.objective, self.phases, self.config.accumulation, guard, shardings)
        if not debugging.is_eager():
            self.trace_step(self.first_batch)

    def _make_phases(self, params: trees.Tree) -> list[Phase]:
        parameters = self.task_parameters
        frozen: frozenset[str] = frozenset()
        if self.lora:
            params = jax.eval_shape(self._with_adapters, params)
            parameters, frozen = self.lora.parameters, self.lora.frozen

        def make(section: OptimizerConfig, left_alone: frozenset[str]) -> Optimizer:
            if section.name == "muon" and section.options["ns_dtype"] is None:
                section = section.model_copy(update={"ns_dtype": self._precision.name})
            return make_optimizer(section, params, parameters, self.timeline, left_alone, strict=self._is_strict)

        return phases.make_phases(self.config.phases, self.config.optimizer, parameters, frozen, make)

    def _check_rows_train(self) -> None:
        if self._is_strict and not self.lora and (frozen := self._new_rows.keys() & self.optimizer.grouping.frozen):
            raise ConfigError(
                f"it selects {listing(sorted(frozen))}, where the embeddings of some of the data's tokens were never "
                "trained. Leave that out, or use `lora`, which trains those rows alone.",
                "optimizer.freeze",
            )

    def _with_adapters(self, params: trees.Tree) -> trees.Tree:
        return self.lora.attach(params, jax.random.key(self.config.seed)) if self.lora else params

    def _new_state(self, variables: Variables) -> TrainState:
        ema = self.config.ema
        collections = tuple(ema.collections) if ema and ema.collections is not None else None
        tracked = weights.POSTHOC_AVERAGES if self.config.posthoc_every else {}
        extra_averages: list[Average] = [
            PowerAverage(name, weights.posthoc_exponent(sigma), False, collections) for name, sigma in tracked.items()
        ]
        if self._keeps_reference:
            extra_averages.append(Reference(REFERENCE, 1.0, False))
        return TrainState.create(
            apply_fn=self._apply_fn,
            params=self._with_adapters(variables["params"]),
            model_state={name: tree for name, tree in variables.items() if name != "params"},
            tx=self._tx,
            dropout_rng=jax.random.key(self.config.seed),
            ema_decay=self._decays,
            ema_warmup=bool(ema and ema.warmup),
            _frozen=self.optimizer.grouping.frozen,
            _collections=collections,
            _extra_averages=tuple(extra_averages),
        )

    def _with_shardings(self, state: TrainState) -> TrainState:
        """Shards each average and each of the optimizer's slots like the variable that it belongs to."""
        variables = trees.flatten(self.initializer.shapes)

        def with_sharding(name: str, array: Any) -> jax.ShapeDtypeStruct:
            chosen = sharding.like(self.mesh, array.shape, state_arrays.variable_of(name), variables)
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=chosen)

        return jax.tree.map(with_sharding, state_arrays.names(state, self.optimizer.grouping), state)

    def _loss_without_weights(self, batch: Batch) -> Any:
        """Returns the loss with zeros for all variables, which is enough to find the model's inputs."""
        shapes = self.abstract_state, self.constants.shapes
        state, constants = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        return self.objective.trial(state, constants, batch, rows=trees.row_count(batch))


_MIXES = "the loss of a row depends on the other rows, as a contrastive loss does"


def known_mixing(run: RunInfo) -> bool | None:
    """Returns whether a stored run needs the whole batch, or None if that is open. A mode that it has used stands."""
    stored = run.config["accumulation"]
    if stored["steps"] > 1 and stored["mode"] in ("fused", "whole"):
        return bool(stored["mode"] == "whole")
    return run.mixes_rows


def with_accumulation_mode(config: Config, mixes_rows: bool | None) -> Config:
    """Returns the config to run with. The run stores the one that was written."""
    if not (config.accumulation.mode == "auto" and mixes_rows):
        return config
    return config.model_copy(update={"accumulation": config.accumulation.model_copy(update={"mode": "whole"})})


def is_accumulation_open(config: Config) -> bool:
    """Returns whether the config leaves a choice for `choose_accumulation`. Under `jax.disable_jit` there is none."""
    return config.accumulation.mode == "auto" and config.accumulation.steps > 1 and not debugging.is_eager()


def choose_accumulation(learner: Learner, state: TrainState) -> Learner:
    """Returns a learner for `whole` if the loss mixes rows, and otherwise the same one. Every host must call this."""
    config = learner.config
    with learner.context():
        inputs = state, learner.constants.arrays, learner.first_batch
        found = mixing.find(learner.objective, config.arithmetic, *inputs, config.micro_batch_size)
    if found is Mixing.NONE:
        return learner
    if found is Mixing.IN_MODEL:
        raise _refusal(config, "The model itself compares the rows, and it is split in every mode. Do so in the loss.")
    try:
        learner = learner.with_config(with_accumulation_mode(config, mixes_rows=True))
    except ConfigError as error:
        raise _refusal(config, error.problem) from None
    console.say(f"accumulation.mode is whole, since {_MIXES}.")
    return learner


def _refusal(config: Config, obstacle: str) -> ConfigError:
    problem = (
        f"{_MIXES}, so it needs all {config.batch_size} rows at once. {obstacle} "
        f"If it is meant to see only the {config.micro_batch_size} rows of a micro-batch, set this key to fused."
    )
    return on_all_hosts(ConfigError(problem, "accumulation.mode"))
