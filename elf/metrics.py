"""What a task can put in `Output.metrics`."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from elf.errors import ConfigError

__all__ = ["Sum", "top_k"]


@struct.dataclass
class Sum:
    """Marks a metric in `Output.metrics` that is added up rather than averaged, such as a count of tokens.

    - `values` is an array `[B, ...]`, with a row for each example. Integers are added exactly, up to 2^53.
    - `keep_axes` is the number of trailing axes that are not summed over, such as 2 for a confusion matrix. A sum that
      keeps any axis is not logged. It goes only to the task's `summarize`, in float64.
    """

    values: Any
    keep_axes: int = struct.field(default=0, pytree_node=False)


def top_k(logits: jax.typing.ArrayLike, labels: jax.typing.ArrayLike, k: int) -> jax.Array:
    """Returns an array `[B]` with 1.0 for each example whose class is among the `k` largest logits, and else 0.0.

    - `logits` has the shape `[B, C]`.
    - `labels` holds classes, as `[B]` or `[B, 1]`, or soft labels `[B, C]`, of which the heaviest class counts.
    - `k` is at least 1. With 1, the mean of the result is the accuracy.

    Ties go to the lower class. An example counts as wrong if its logits hold a NaN, if its label is outside the
    classes, or if its soft label is all zeros.
    """
    logits, labels = jnp.asarray(logits), jnp.asarray(labels)
    if k < 1:
        raise ConfigError(f"top_k needs k >= 1, got {k}.")
    if labels.shape == (*logits.shape[:-1], 1):
        labels = labels[..., 0]
    elif labels.shape == logits.shape:
        labels = jnp.where(labels.any(-1), labels.argmax(-1), -1)
    elif labels.shape != logits.shape[:-1]:
        raise ConfigError(f"top_k got logits {logits.shape} and labels {labels.shape}: they do not match.")
    classes = jnp.arange(logits.shape[-1])
    label = labels[..., None]
    label_logit = jnp.where(classes == label, logits, -jnp.inf).max(-1, keepdims=True)
    is_ahead = (logits > label_logit) | ((logits == label_logit) & (classes < label))
    is_valid = (classes == label).any(-1) & ~jnp.isnan(logits).any(-1)
    return (is_valid & (is_ahead.sum(-1) < k)).astype(jnp.float32)
