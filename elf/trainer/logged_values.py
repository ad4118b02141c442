"""Checks the values that a user's code gives for the log: from `summarize`, `evaluate` and `record.log`."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from elf import pictures
from elf.config.schema import show
from elf.errors import ConfigError
from elf.meters import Metrics
from elf.task import Task


def checked(source: str, values: Any) -> Metrics:
    """Returns the values as numbers, texts and pictures. `source` names the user's code in a message."""
    if not isinstance(values, Mapping):
        raise ConfigError(f"{source} must give a dict, not {show(values)}.")
    metrics: Metrics = {}
    for name, value in values.items():
        jax.block_until_ready(value)  # On a CPU, reading an array that could not be allocated would wait for ever.
        plain = value.item() if getattr(value, "shape", None) == () else value
        if isinstance(plain, list | tuple) and all(isinstance(line, str) for line in plain):
            plain = "\n".join(plain)
        if isinstance(plain, str):
            metrics[name] = plain
        elif isinstance(plain, numbers.Real):
            metrics[name] = float(plain)
        elif picture := pictures.of_value(plain):
            metrics[name] = picture
        else:
            raise ConfigError(
                f"{source} gave {show(value)} for {name!r}. Give one number, text, or images "
                "[height, width, channels] or [N, height, width, channels], as uint8 or as floats from 0 to 1."
            )
    return metrics


def summarize(task: Task, means: Mapping[str, Any], phases: Sequence[str]) -> Metrics:
    """Returns the means and what the task's `summarize` derives from them. It sees one phase's at a time."""
    if not phases:
        return _summarize_one(task, means)
    metrics: Metrics = {"loss": means["loss"]} if "loss" in means else {}
    for phase in phases:
        prefix = f"{phase}/"
        own = {name.removeprefix(prefix): value for name, value in means.items() if name.startswith(prefix)}
        if own:
            metrics |= {prefix + name: value for name, value in _summarize_one(task, own).items()}
    return metrics


def _summarize_one(task: Task, means: Mapping[str, Any]) -> Metrics:
    """The task is not shown the gradient's norm. A sum that has kept some axes is shown to it, but never logged."""
    means = dict(means)
    grad_norm = {"grad_norm": means.pop("grad_norm")} if "grad_norm" in means else {}
    arrays = {name: value for name, value in means.items() if isinstance(value, np.ndarray)}
    derived = task.summarize(dict(means))
    if isinstance(derived, Mapping):
        derived = {name: value for name, value in derived.items() if name not in arrays or value is not arrays[name]}
    plain = {name: value for name, value in means.items() if name not in arrays}
    return plain | checked("the task's `summarize`", derived) | grad_norm
