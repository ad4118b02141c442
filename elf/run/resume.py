"""Whether a config may go on from a checkpoint."""

from typing import Any

import numpy as np

from elf.checkpoint.form import Checkpoint
from elf.data import fingerprint
from elf.data.order import shuffled
from elf.errors import ConfigError, warn
from elf.run.config import Config
from elf.run.inputs import Inputs

_SAMPLE = 32
_MOST_BYTES = 2**28
_WAY_OUT = "Put it back, or use a new workdir."


def facts(inputs: Inputs, config: Config) -> dict[str, Any]:
    source = inputs.train.source
    data = {
        "examples": len(source),
        "sample": _sample(inputs, config),
        "whole": fingerprint.of_whole(source, _MOST_BYTES),
    }
    return {"config": inputs.written, "data": data}


def check(checkpoint: Checkpoint, now: dict[str, Any], inputs: Inputs, config: Config) -> None:
    then = checkpoint.facts
    for key in ("seed", "batch_size"):
        if then["config"][key] != now["config"][key]:
            raise ConfigError(
                f"this run was started with {then['config'][key]}, not {now['config'][key]}. {_WAY_OUT}", key
            )
    old, new = then["data"], now["data"]
    if old["examples"] != new["examples"]:
        raise ConfigError(
            f"this run was started with {old['examples']} examples, not {new['examples']}. {_WAY_OUT}", "data.train"
        )
    if new["sample"] != old["sample"] and new["sample"] != _sample(inputs, config):
        warn(
            "the training data gives other values each time that it is read, so the resume is not exact. "
            "Draw random numbers from the `rng` of the task's `transform`."
        )
    elif new["sample"] != old["sample"] or (old["whole"] and new["whole"] and old["whole"] != new["whole"]):
        raise ConfigError(
            f"the training examples are not those that this run was started with. {_WAY_OUT}", "data.train"
        )


def _sample(inputs: Inputs, config: Config) -> str:
    """By content, so that data may move. From the first batch, so that nothing more is read than training needs."""
    source = inputs.train.source
    indices = shuffled(np.arange(min(_SAMPLE, config.batch_size)), len(source), config.seed)
    return fingerprint.of_examples(source[index] for index in indices.tolist())
