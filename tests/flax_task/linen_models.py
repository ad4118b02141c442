"""Linen models that use Flax's less common features. Each maps `[B, 4]` to `[B, 3]`.

Two loops draw different random numbers, so an output depends only on which draws were made, and which were equal.
"""

import jax
import jax.numpy as jnp
from flax import linen as nn


def share_distinct(draws):
    """Returns the share of the pairs in a vector that differ, which is 0 if all of them came from one key."""
    return (draws[:, None] != draws[None]).mean()


def is_dropping(dropout):
    """Returns 1.0 if the function drops anything, and else 0.0."""
    return (dropout(jnp.ones(64)) == 0).any().astype(jnp.float32)


class NoisyCell(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return jnp.tanh(nn.Dense(4)(x)), jax.random.normal(self.make_rng("noise"))


class StreamUnderScan(nn.Module):
    """With `splits_noise` the steps share weights and not noise. Without it, they share noise and not weights."""

    splits_noise: bool

    @nn.compact
    def __call__(self, x):
        weights = {"variable_broadcast": "params"} if self.splits_noise else {"variable_axes": {"params": 0}}
        splits = {"params": not self.splits_noise, "noise": self.splits_noise}
        x, draws = nn.scan(NoisyCell, split_rngs=splits, length=3, **weights)()(x, None)
        return nn.Dense(3)(x) * (1 + share_distinct(draws))


class StreamUnderVmap(nn.Module):
    @nn.compact
    def __call__(self, x):
        by_row = nn.vmap(NoisyCell, variable_axes={"params": None}, split_rngs={"params": False, "noise": True})
        x, draws = by_row()(x, x)
        return nn.Dense(3)(x) * (1 + share_distinct(draws))


class Dropping(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train)(x)
        return nn.Dense(3)(x) + is_dropping(nn.Dropout(0.5, deterministic=not train))


class Synchronized(nn.Module):
    """Written for `pmap`."""

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, axis_name="batch")(jnp.tanh(nn.Dense(4)(x)))
        return nn.Dense(3)(x) + jax.lax.pmean((x**2).mean(), "batch")


class Spectral(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.SpectralNorm(nn.Dense(3))(nn.WeightNorm(nn.Dense(4))(x), update_stats=train)


class ModeField(nn.Module):
    training: bool

    @nn.compact
    def __call__(self, x):
        return Dropping()(x, self.training)


class OwnModeField(nn.Module):
    noisy: bool

    @nn.compact
    def __call__(self, x):
        return Dropping()(x, self.noisy)


class ModeFromKeys(nn.Module):
    """It is in training mode whenever it is given a key."""

    @nn.compact
    def __call__(self, x):
        dropping = is_dropping(nn.Dropout(0.5, deterministic=not self.has_rng("dropout")))
        return nn.Dense(3)(x) + dropping + 2 * self.has_rng("noise")


class OwnConventions(nn.Module):
    """It has no `__call__`, takes its input by keyword, and has its own name for the mode."""

    @nn.compact
    def predict(self, *, features, mode):
        return Dropping()(features, mode == "fit")
