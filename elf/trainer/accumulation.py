"""`accumulation.mode: auto`, which is `whole` for a loss that mixes rows, and otherwise `fused`.

A run looks once, and its checkpoints keep the answer, so that no restart and no other device can choose otherwise.
"""

import dataclasses
from typing import TYPE_CHECKING

from elf import console
from elf.diagnostics import mixing
from elf.diagnostics.mixing import Mixing
from elf.errors import ConfigError, on_all_hosts
from elf.rundir.manifest import RunInfo
from elf.step.state import TrainState
from elf.trainer.config import Config

if TYPE_CHECKING:
    from elf.trainer.build import Job

_MIXES = "the loss of a row depends on the other rows, as a contrastive loss does"


def known_mixing(run: RunInfo) -> bool | None:
    """Returns whether a stored run needs the whole batch, or None if that is open. A mode that it has used stands."""
    stored = run.config["accumulation"]
    if stored["steps"] > 1 and stored["mode"] in ("fused", "whole"):
        return bool(stored["mode"] == "whole")
    return run.mixes_rows


def resolved(config: Config, mixes_rows: bool | None) -> Config:
    """Returns the config to run with. The run stores the one that was written."""
    if not (config.accumulation.mode == "auto" and mixes_rows):
        return config
    return config.model_copy(update={"accumulation": config.accumulation.model_copy(update={"mode": "whole"})})


def settled(job: "Job", state: TrainState) -> "Job":
    """Returns the job with its mode chosen. For `whole`, it has another learner. Every host must call this."""
    config, learner = job.config, job.learner
    is_open = config.accumulation.mode == "auto" and config.accumulation.steps > 1 and job.info.mixes_rows is None
    if not (is_open and job.traced_step):
        return job
    with learner.context():
        inputs = state, learner.constants.arrays, learner.first_batch
        found = mixing.find(learner.objective, config.arithmetic, *inputs, config.micro_batch_size)
    job = dataclasses.replace(job, info=dataclasses.replace(job.info, mixes_rows=found is not Mixing.NONE))
    if found is Mixing.NONE:
        return job
    if found is Mixing.IN_MODEL:
        raise _refusal(config, "The model itself compares the rows, and it is split in every mode. Do so in the loss.")
    try:
        job = _in_whole_mode(job)
    except ConfigError as error:
        raise _refusal(config, error.problem) from None
    console.say(f"accumulation.mode is whole, since {_MIXES}.")
    return job


def _in_whole_mode(job: "Job") -> "Job":
    config = resolved(job.config, mixes_rows=True)
    learner = job.learner.with_config(config)
    traced = learner.trace(job.feed.chunk_shapes())
    return dataclasses.replace(
        job,
        config=config,
        learner=learner,
        traced_step=traced,
        lowered_step=learner.lower(traced),
        determinism=learner.determinism(traced),
        evaluator=job.evaluator.with_config(config),
    )


def _refusal(config: Config, obstacle: str) -> ConfigError:
    problem = (
        f"{_MIXES}, so it needs all {config.batch_size} rows at once. {obstacle} "
        f"If it is meant to see only the {config.micro_batch_size} rows of a micro-batch, set this key to fused."
    )
    return on_all_hosts(ConfigError(problem, "accumulation.mode"))
