"""`accumulation.mode: auto`, which is `whole` for a loss that mixes rows, and otherwise `fused`.

A run looks once, and its checkpoints keep the answer, so that no restart and no other device can choose otherwise.
"""

from elf import console
from elf.diagnostics import mixing
from elf.diagnostics.mixing import Mixing
from elf.errors import ConfigError, on_all_hosts
from elf.rundir.manifest import RunInfo
from elf.step import debugging
from elf.step.state import TrainState
from elf.trainer.config import Config
from elf.trainer.learner import Learner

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


def is_open(config: Config) -> bool:
    """Returns whether the config leaves a choice for `choose_mode`. Under `jax.disable_jit` there is none."""
    return config.accumulation.mode == "auto" and config.accumulation.steps > 1 and not debugging.is_eager()


def choose_mode(learner: Learner, state: TrainState) -> Learner:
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
        learner = learner.with_config(resolved(config, mixes_rows=True))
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
