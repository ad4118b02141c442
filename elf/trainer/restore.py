"""Gives a job its state at a step: from a checkpoint, from other weights, or from the seed. It writes nothing."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax

from elf.cluster import distributed
from elf.errors import under
from elf.rundir import checkpoints, faults, weights
from elf.rundir.directory import RunDir, StepDir
from elf.rundir.manifest import Manifest, read_manifest
from elf.rundir.warm_start import warm_start
from elf.step.state import TrainState
from elf.trainer import state_arrays
from elf.trainer.build import Job, check_fit, read_starting_checkpoint


@dataclasses.dataclass(frozen=True)
class Restored:
    state: TrainState
    manifest: Manifest | None = None
    """The manifest of the checkpoint that the state comes from, if it comes from one."""
    damaged: Mapping[int, str] = dataclasses.field(default_factory=dict)
    """What is wrong with each newer checkpoint of the run, by step."""

    @property
    def step(self) -> int:
        return self.manifest.step if self.manifest else 0


def restore(
    job: Job, rundir: RunDir, step: int | None = None, *, initial_weights: Mapping[str, Any] | None = None
) -> Restored:
    """Returns the state at a saved step, or by default at the newest good one. Every host must call this.

    Step 0 stands for the state that the run began with, which is also the default for a run without a checkpoint.
    `initial_weights` are those of `read_initial_weights`, for a caller that has read them already.
    """
    if step:
        return weights.read_step(rundir.path, step, functools.partial(read_checkpoint, job, is_own=True))
    is_own = step is None and bool(rundir.checkpoints.steps())
    read = functools.partial(read_checkpoint, job, is_own=is_own)
    restored, damaged = read_starting_checkpoint(job.config, rundir, read, is_resume=is_own)
    if restored:
        return dataclasses.replace(restored, damaged=damaged)
    if initial_weights is None:
        initial_weights = read_initial_weights(job)
    return Restored(job.learner.initial_state(initial_weights))


def read_initial_weights(job: Job) -> dict[str, Any]:
    """Returns the arrays that a new run takes from `init` and from a pretrained model. A fork takes none."""
    if job.config.init and job.config.init.state == "all":
        return {}
    given = read_warm_start(job)
    return given | job.learner.initializer.read_pretrained(unless=given)


def read_warm_start(job: Job) -> dict[str, Any]:
    """Returns the arrays of a warm start, checked against the model. It is empty for any other start."""
    init, learner = job.config.init, job.learner
    if init and init.state == "all":
        return {}
    given = {}
    if init:
        with under("init"):
            shapes, frozen_state = learner.initializer.shapes, learner.objective.frozen_state
            given = warm_start(init, shapes, learner.task_parameters, frozen_state)
    learner.check_lora_base(given)
    return given


def read_checkpoint(job: Job, folder: StepDir, *, is_own: bool) -> Restored:
    """Reads a checkpoint of this run, or one that it is forked from, straight to where the step needs each array."""
    learner = job.learner
    manifest = faults.read_on_all_hosts(
        folder.path, distributed.all_gather, lambda: read_manifest(folder), same_files=True
    )
    shardings = check_fit(manifest, learner, is_resume=is_own)
    arrays = checkpoints.read_arrays(folder, manifest, shardings, distributed.all_gather)
    state = state_arrays.from_arrays(arrays, manifest, learner.abstract_state, learner.optimizer.grouping)
    if not is_own:  # A fork has its own seed.
        make_key = jax.jit(jax.random.key, out_shardings=learner.abstract_state.dropout_rng.sharding)
        state = state.replace(dropout_rng=make_key(job.config.seed))
    return Restored(state, manifest)
