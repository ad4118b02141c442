"""A stored run's task and weights, for the commands that call them. It takes no lock, so the run may be live."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from elf import trees
from elf.cluster import sharding
from elf.cluster.mesh import MeshConfig, make_mesh
from elf.data.source import ClassNames
from elf.data.spec import ElementSpec
from elf.errors import ConfigError, listing, under
from elf.rundir.directory import RunDir, StepDir
from elf.rundir.manifest import Manifest, read_manifest
from elf.rundir.weights import Step, default_name, read_step, read_variables, resolve_name
from elf.step.initial import Constants, Initializer
from elf.step.state import TrainState
from elf.task import Task, Variables
from elf.trainer.config import Config, TaskConfig
from elf.trainer.tasks import TaskOptions, checked_task, make_task, with_kept_files


@dataclasses.dataclass(frozen=True)
class LoadedWeights:
    manifest: Manifest
    weights: dict[str, Variables]
    """The weights that were asked for, by their full names."""
    state: TrainState


class StoredRun:
    """Unlike `restore`, it needs neither the training data nor the optimizer's state."""

    def __init__(self, config: Config, rundir: RunDir, task: Task | None = None) -> None:
        """`task` takes the place of the config's."""
        self._config = config
        self._rundir = rundir
        self.task, self.task_options = stored_task(config.task, rundir, task)
        self.mesh = mesh_for_this_machine(config.mesh)

    def constants(self) -> Constants:
        return Constants(self.task, self._config.arithmetic.dtype, self.mesh)

    def class_names(self, step: Step) -> ClassNames:
        """Returns the training data's class names, by which any other data is numbered."""
        return read_step(self._rundir.path, step, read_manifest).run.class_names

    def load(self, names: Sequence[str | None], step: Step, *, with_averages: bool) -> LoadedWeights:
        """Puts these weights on the devices, all from one checkpoint. A loss needs the averages for `context.ema`."""
        names = [name or default_name(self._rundir.path, step) for name in names]

        def read(folder: StepDir) -> LoadedWeights:
            manifest = read_manifest(folder)
            wanted = [resolve_name(name, manifest) for name in names]
            averages = [name for name in manifest.weights if name != "raw"] if with_averages else []
            shapes = self._variable_shapes(manifest)
            placed = {}
            for name in dict.fromkeys(wanted + averages):
                placed[name] = self._place(read_variables(folder, manifest, name), shapes)
            by_average = {name: placed[name] for name in averages}
            state = bare_state(manifest.step, placed[wanted[0]], by_average, self._config.seed, self.mesh)
            return LoadedWeights(manifest, {name: placed[name] for name in wanted}, state)

        return read_step(self._rundir.path, step, read)

    def _variable_shapes(self, manifest: Manifest) -> Variables | None:
        if manifest.run.element_spec is None:
            return None
        rows = sharding.row_shards(self.mesh) * self.task.row_group
        batch = ElementSpec.from_json(manifest.run.element_spec).shapes((rows,), sharding.rows_sharding(self.mesh))
        return Initializer(self.task, self._config.seed, self.mesh, batch, self._config.phase_names).shapes

    def _place(self, stored: Variables, shapes: Variables | None) -> Variables:
        """Returns the arrays in the containers that the task's `init` makes, since a checkpoint has only dicts."""
        if shapes is None:
            return jax.tree.map(lambda x: sharding.place(x, sharding.by_shape(self.mesh, np.shape(x))), stored)
        arrays = trees.flatten(stored)
        there = {name: array.shape for name, array in arrays.items()}
        here = {name: array.shape for name, array in trees.flatten(shapes).items()}
        if unequal := [name for name in there | here if there.get(name) != here.get(name)]:
            raise ConfigError(f"the weights do not fit the task's options: they differ in {listing(unequal, 3)}.")
        return trees.map_named(lambda name, like: sharding.place(arrays[name], like.sharding), shapes)


def stored_task(config: TaskConfig | None, rundir: RunDir, given: Task | None = None) -> tuple[Task, TaskOptions]:
    """Returns the task, with what the run knows of its training data and keeps of its pretrained model."""
    with under("task"), with_kept_files(rundir.fetch_task_files()):
        task, options = make_task(config) if given is None else (checked_task(given), None)
    task.info = rundir.read_task_info()
    return task, options


def bare_state(step: int, weights: Variables, averages: dict[str, Variables], seed: int, mesh: Mesh) -> TrainState:
    """Returns what a `Context` is made from. It has no optimizer."""

    def without_params(variables: Variables) -> Variables:
        return {name: tree for name, tree in variables.items() if name != "params"}

    replicated = sharding.replicated(mesh)
    return TrainState(
        step=jax.device_put(jnp.int32(step), replicated),
        apply_fn=None,  # type: ignore[arg-type]
        params=weights["params"],
        tx=None,  # type: ignore[arg-type]
        opt_state=(),
        model_state=without_params(weights),
        ema_params={name: variables["params"] for name, variables in averages.items()},
        ema_state={name: without_params(variables) for name, variables in averages.items()},
        dropout_rng=jax.device_put(jax.random.key(seed), replicated),
        _averages=(),
    )


def mesh_for_this_machine(config: MeshConfig) -> Mesh:
    try:
        return make_mesh(config)
    except ConfigError:  # The run's own mesh was for other hardware.
        return make_mesh(MeshConfig())
