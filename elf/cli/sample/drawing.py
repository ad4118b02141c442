"""Draws samples with a run's weights, or with those that a config starts from."""

from typing import Any

import flax.errors
import jax.numpy as jnp

from elf import trees
from elf.cli.stored_run import StoredRun
from elf.cluster.mesh import MeshConfig, make_mesh
from elf.errors import ConfigError, under
from elf.rundir import warm_start
from elf.rundir.directory import RunDir
from elf.rundir.weights import Step
from elf.step.initial import Constants
from elf.trainer.config import Config
from elf.trainer.inputs import describe_training_data, make_task
from elf.trainer.sample import SampleRequest


def from_run(config: Config, rundir: RunDir, name: str | None, step: Step, request: SampleRequest) -> tuple[str, Any]:
    """Returns a name such as `600-ema`, and the samples."""
    run = StoredRun(config, rundir)
    request.checked_keywords(run.task)  # A wrong flag need not wait for the weights.
    loaded = run.load([name], step, with_averages=False)
    ((name, weights),) = loaded.weights.items()
    return f"{loaded.manifest.step}-{name}", request.draw(run.task, weights, run.constants(), config.arithmetic)


def from_init(config: Config, request: SampleRequest) -> Any:
    """Returns the samples. The task's `info` is that of the config's training data, and empty if it names none."""
    if not config.init:
        raise ConfigError("there are no weights to sample from. Give --workdir, or set this key.", "init.from")
    with under("task"):
        task, options = make_task(config.task)
    request.checked_keywords(task)
    if config.data.train:
        task.info = describe_training_data(config, task, options)
    with under("init"):
        arrays = warm_start.read(config.init, {"batch_stats"})
    weights = trees.nest(((kind, *name.split("/")), jnp.asarray(array)) for (kind, name), array in arrays.items())
    constants = Constants(task, config.arithmetic.dtype, make_mesh(MeshConfig(data=1)))
    try:
        return request.draw(task, weights, constants, config.arithmetic)
    except (flax.errors.ScopeParamShapeError, flax.errors.ScopeParamNotFoundError) as error:
        without_link = str(error).partition(" (http")[0]
        raise ConfigError(f"the weights do not fit the task's options: {without_link}") from None
