"""What a task can put in `Output.metrics`."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from elf.errors import ConfigError

__all__ = ["Sum", "top_k"]


@struct.dataclass
class Sum:
    """Marks a metric `[B, ...]` that is added up rather than averaged, such as a count of tokens."""

    values: Any
    keep_axes: int = struct.field(default=0, pytree_node=False)
    """So many of the last axes are kept, as for a confusion matrix. Such a sum goes only to the task's `summarize`."""


def top_k(logits: jax.typing.ArrayLike, labels: jax.typing.ArrayLike, k: int) -> jax.Array:
    """1.0 for each example whose class is among the `k` largest logits, else 0.0.

    Logits are `[B, C]`. Labels are `[B]`, `[B, 1]` or soft `[B, C]`, where the heaviest class counts.
    Ties go to the lower class. A row with a NaN, or with a label outside the classes or all zeros, is wrong.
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
    classes, label = jnp.arange(logits.shape[-1]), labels[..., None]
    own = jnp.where(classes == label, logits, -jnp.inf).max(-1, keepdims=True)
    ahead = (logits > own) | ((logits == own) & (classes < label))
    valid = (classes == label).any(-1) & ~jnp.isnan(logits).any(-1)
    return (valid & (ahead.sum(-1) < k)).astype(jnp.float32)
