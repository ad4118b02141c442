"""Finds a step whose loss or gradient norm is far above those of the steps before it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

WINDOW = 100
"""The recent level is that of so many steps."""
_QUANTILE_WINDOW = 32
"""Quantiles are those of the newest values, since their cost grows with the square of their number."""
_FEWEST_STEPS = 10
# Before that many, the deviation is not known. A spike then needs a loss and a norm so many times the median so far.
_EARLY_FACTOR = 100
# A very steady value would make any small change a spike. These are the least deviations, as shares of the mean.
_LEAST_DEVIATIONS = (0.01, 0.1)
# A spike counts as so many deviations. A level that rises slowly is then followed, and no spike hides another.
_COUNTED_DEVIATIONS = 3
# In a normal distribution, this share of the values is within so many standard deviations of the median.
_TYPICAL_SHARE, _TYPICAL_DEVIATIONS = 0.6, 0.8416


class Levels(NamedTuple):
    recent: Any
    """`[phases, 2, WINDOW]`: the latest losses and gradient norms, oldest first. A place that is still empty is NaN."""
    streak: Any
    """How many spikes there have been since a step was accepted."""

    @classmethod
    def empty(cls, phases: int) -> "Levels":
        return cls(np.full((phases, 2, WINDOW), np.nan, np.float32), np.int32(0))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Levels":
        return cls(np.array(stored["recent"], np.float32), np.int32(stored["streak"]))

    def to_json(self) -> dict[str, Any]:
        """JSON has no NaN, so an empty place is null."""
        recent = self.recent.astype(object)
        recent[np.isnan(self.recent)] = None
        return {"recent": recent.tolist(), "streak": int(self.streak)}


def judge(levels: Levels, values: jax.Array, deviations: float, most_in_a_row: int) -> tuple[jax.Array, Levels]:
    """Returns whether the step is a spike, and the levels after it.

    `values` are `[phases, 2]`, and NaN for a phase that did not run.
    """
    median, count = _quantile_and_count(levels.recent[..., -_QUANTILE_WINDOW:], 0.5)
    mean, deviation = _level(levels.recent, median, deviations)
    is_known = count >= _FEWEST_STEPS
    is_huge = ((median != 0) & (values > _EARLY_FACTOR * abs(median))).all(-1, keepdims=True)
    is_high = jnp.where(is_known, values > mean + deviations * deviation, is_huge)
    is_new_level = is_high.any() & (levels.streak >= most_in_a_row)
    is_spike = is_high.any() & ~is_new_level

    counted = jnp.where(is_spike & is_high, mean + _COUNTED_DEVIATIONS * deviation, values)
    counted = counted.astype(levels.recent.dtype)  # With `jax_enable_x64` it would widen the levels.
    earlier = jnp.where(is_new_level, jnp.nan, levels.recent[..., 1:])
    recent = jnp.concatenate([earlier, counted[..., None]], -1)
    is_left_out = jnp.isnan(values) | (is_spike & (levels.streak > 0))  # A run of spikes counts as one.
    recent = jnp.where(is_left_out[..., None], levels.recent, recent)
    return is_spike, Levels(recent, jnp.where(is_spike, levels.streak + 1, 0))


def _level(recent: jax.Array, median: jax.Array, deviations: float) -> tuple[jax.Array, jax.Array]:
    """Returns the mean and the deviation, once all outliers are cut down to a ceiling.

    The ceiling comes from quantiles, so spikes cannot raise it unless they are over 40% of the values.
    """
    distances = abs(recent[..., -_QUANTILE_WINDOW:] - median[..., None])
    typical, _ = _quantile_and_count(distances, _TYPICAL_SHARE)
    ceiling = (median + deviations * _at_least(typical / _TYPICAL_DEVIATIONS, median))[..., None]
    values = jnp.where(recent > ceiling, ceiling, recent)
    mean = _nanmean(values)
    return mean, _at_least(jnp.sqrt(_nanmean(jnp.square(values - mean[..., None]))), mean)


def _at_least(deviation: jax.Array, level: jax.Array) -> jax.Array:
    return jnp.maximum(deviation, abs(level) * jnp.array(_LEAST_DEVIATIONS, level.dtype))


def _quantile_and_count(values: jax.Array, share: float) -> tuple[jax.Array, jax.Array]:
    """Returns a quantile of the values that are not NaN along the last axis, and how many those are.

    Comparing all pairs is several times as fast as XLA's sort, on a CPU.
    """
    ranks = (values[..., :, None] <= values[..., None, :]).sum(-2)
    count = ranks.max(-1)
    return jnp.where(ranks >= share * count[..., None], values, jnp.inf).min(-1), count


def _nanmean(values: jax.Array) -> jax.Array:
    total, count = _sum_and_count(values)
    return total / count


def _sum_and_count(values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Adds up the values that are not NaN along the last axis, and counts them.

    This is one kernel, where `jnp.nanmean` is up to six on a CPU. On so few values, starting them is the whole cost.
    """

    def merge(left: Any, right: Any) -> Any:
        return left[0] + right[0], left[1] + right[1]

    is_number = ~jnp.isnan(values)
    operands = jnp.where(is_number, values, 0), is_number.astype(values.dtype)
    zero = jnp.array(0, values.dtype)
    total, count = jax.lax.reduce(operands, (zero, zero), merge, [values.ndim - 1])
    return total, count
