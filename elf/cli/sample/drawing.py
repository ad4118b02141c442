"""Draws samples with a run's weights, or with those that a config starts from."""

import flax.errors
import jax.numpy as jnp

from elf import trees
from elf.cli.starting_weights import starting_weights
from elf.cli.stored_run import StoredRun, mesh_for_this_machine
from elf.cluster.mesh import MeshConfig, make_mesh
from elf.errors import ConfigError, under
from elf.recipes.lm import LanguageModel
from elf.rundir import samples, torch_layout, warm_start
from elf.rundir.directory import RunDir
from elf.rundir.samples import Samples
from elf.rundir.warm_start import InitConfig
from elf.rundir.weights import Step
from elf.step.initial import Constants
from elf.task import Variables
from elf.trainer.config import Config
from elf.trainer.inputs import describe_training_data
from elf.trainer.sample import SampleRequest
from elf.trainer.tasks import make_task


def from_run(
    config: Config, rundir: RunDir, name: str | None, step: Step, request: SampleRequest
) -> tuple[str, Samples]:
    """Returns a name such as `600-ema`, and the samples."""
    run = StoredRun(config, rundir)
    request.checked_keywords(run.task)  # A wrong flag need not wait for the weights.
    loaded = run.load([name], step, with_averages=False)
    ((name, weights),) = loaded.weights.items()
    drawn = request.draw(run.task, weights, run.constants(), config.arithmetic)
    return samples.name_of(loaded.manifest.step, name), drawn


def from_init(config: Config, request: SampleRequest) -> Samples:
    """Returns the samples. The task's `info` is that of the config's training data, and empty if it names none."""
    with under("task"):
        task, options = make_task(config.task)
    is_pretrained = isinstance(task, LanguageModel) and task.pretrained
    if not (config.init or is_pretrained):
        raise ConfigError("there are no weights to sample from. Give --workdir, or set this key.", "init.from")
    request.checked_keywords(task)
    if config.data.train and not is_pretrained:
        task.info, _ = describe_training_data(config, task, options)
    if config.init and not is_pretrained:
        mesh, weights = make_mesh(MeshConfig(data=1)), _read_init(config.init)
    else:
        mesh = mesh_for_this_machine(config.mesh)
        weights = starting_weights(config, task, mesh, {})
    constants = Constants(task, config.arithmetic.dtype, mesh)
    try:
        return request.draw(task, weights, constants, config.arithmetic)
    except (flax.errors.ScopeParamShapeError, flax.errors.ScopeParamNotFoundError) as error:
        without_link = str(error).partition(" (http")[0]
        raise ConfigError(f"the weights do not fit the task's options: {without_link}") from None


def _read_init(init: InitConfig) -> Variables:
    """Without a batch there are no shapes to check the weights against."""
    with under("init"):
        arrays = warm_start.read(init, {"batch_stats"})
        if init.layout == "torch":
            arrays = torch_layout.converted(arrays, {}, [])
    return trees.nest(((kind, *name.split("/")), jnp.asarray(array)) for (kind, name), array in arrays.items())
