"""The denoising loss and the decoding loss. A row's index in its group picks one, so that one pass serves both."""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from elf.recipes.flow.network import Network
from elf.recipes.flow.options import Options, TimeLaw


class Split(NamedTuple):
    """How rows are divided between the two losses.

    In each `group` of rows, the first `denoisers` denoise and the rest decode. Only the first `estimated` may be
    self-conditioned, so that the first estimate is computed for those rows alone.
    """

    group: int
    denoisers: int
    estimated: int

    @classmethod
    def of(cls, options: Options) -> Self:
        group = options.row_group
        decoders = round(options.decoder_prob * group)
        decoders = min(max(decoders, 1), group - 1)  # Each loss gets at least one row.
        denoisers = group - decoders
        return cls(group, denoisers, math.ceil(options.self_cond_prob * denoisers))

    def places(self, rows: int) -> jax.Array:
        """Returns each row's index in its group."""
        return jnp.arange(rows) % self.group

    def take(self, arrays: Any, start: int, stop: int) -> Any:
        """Returns the rows `start` to `stop` of each group. It slices a reshaped array, so no row changes device."""

        def take_rows(x: jax.Array) -> jax.Array:
            groups = x.reshape(-1, self.group, *x.shape[1:])
            return groups[:, start:stop].reshape(-1, *x.shape[1:])

        return jax.tree.map(take_rows, arrays)

    def put(self, x: jax.Array, start: int, stop: int) -> jax.Array:
        """Reverses `take`, and fills the other rows with zeros."""
        groups = x.reshape(-1, stop - start, *x.shape[1:])
        padding = [(0, 0)] * groups.ndim
        padding[1] = (start, self.group - stop)
        return jnp.pad(groups, padding).reshape(-1, *x.shape[1:])


class Draws(NamedTuple):
    """The random values that a batch's losses use."""

    t: jax.Array
    noise: jax.Array
    """`[B, S, D]`, unit normal."""
    conditioned: jax.Array
    """Whether the row is self-conditioned."""
    w: jax.Array
    """The self-guidance scale."""
    mix: jax.Array
    """`[B, S]`: the share of each token's latent that the decoder sees."""


def draw_times(options: Options, law: TimeLaw, key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
    if law == "uniform":
        return jax.random.uniform(key, shape)
    return jax.nn.sigmoid(options.denoiser_p_mean + options.denoiser_p_std * jax.random.normal(key, shape))


def scale_at(options: Options, share: jax.Array) -> jax.Array:
    """Returns the self-guidance scale w at the quantile `share`, where 1 + w is log-uniform between its bounds."""
    low, high = 1 + options.self_cond_cfg_min, 1 + options.self_cond_cfg_max
    return low * (high / low) ** share - 1


def draw(options: Options, split: Split, row_keys: jax.Array, shape: tuple[int, ...]) -> Draws:
    """Draws each row's random values from its key. `shape` is the shape of one row's latents."""
    # Only some denoising rows may be self-conditioned, so their probability is raised to keep the overall rate.
    self_cond_prob = options.self_cond_prob * split.denoisers / max(split.estimated, 1)

    def draw_row(key: jax.Array, index_in_group: jax.Array) -> Draws:
        keys = jax.random.split(key, 5)
        t = draw_times(options, options.time_schedule, keys[0])
        noise = jax.random.normal(keys[1], shape)
        conditioned = jax.random.bernoulli(keys[2], self_cond_prob) & (index_in_group < split.estimated)
        w = scale_at(options, jax.random.uniform(keys[3]))
        mix = jax.nn.sigmoid(options.decoder_p_mean + options.decoder_p_std * jax.random.normal(keys[4], shape[:1]))
        return Draws(t, noise, conditioned, w, mix)

    return jax.vmap(draw_row)(row_keys, split.places(len(row_keys)))


def losses(
    options: Options,
    network: Network,
    params: Any,
    split: Split,
    x: jax.Array,
    given: jax.Array,
    classes: jax.Array,
    draws: Draws,
    dropout_key: jax.Array | None = None,
) -> jax.Array:
    """Returns each token's loss, `[B, S]`.

    That is the velocity's squared error in a row that denoises, and the cross-entropy in a row that decodes.
    `x` holds the clean latents, and `given` marks the condition.
    """
    decodes = split.places(len(x)) >= split.denoisers
    t = draws.t[:, None, None]
    mix = draws.mix[..., None]
    conditioned = draws.conditioned[:, None, None]

    def with_clean_condition(y: Any) -> jax.Array:
        return jnp.where(given[..., None], x, y)

    def by_row(denoising: Any, decoding: Any) -> jax.Array:
        return jnp.where(decodes[:, None, None], decoding, denoising)

    z = by_row(
        with_clean_condition(t * x + (1 - t) * options.denoiser_noise_scale * draws.noise),
        mix * x + (1 - mix) * options.decoder_noise_scale * draws.noise,
    )

    def estimate(s: jax.Array) -> jax.Array:
        inputs = split.take((z, with_clean_condition(s), draws.t, draws.w), 0, split.estimated)
        denoised: Any = network.apply({"params": jax.lax.stop_gradient(params)}, *inputs, method="denoise")
        return split.put(denoised, 0, split.estimated)

    first_estimate = estimate(jnp.zeros_like(x)) if split.estimated else jnp.zeros_like(x)
    rngs = {"dropout": dropout_key} if dropout_key is not None and network.dropout else {}
    bound = network.bind({"params": params}, rngs=rngs)
    s = by_row(with_clean_condition(conditioned * first_estimate), 0)
    features = bound.features(z, s, jnp.where(decodes, 1, draws.t), draws.w, decodes)

    total = jnp.zeros(given.shape)
    if split.denoisers:
        denoiser_features = split.take(features, 0, split.denoisers)
        prediction = split.put(bound.latents(denoiser_features), 0, split.denoisers)
        target = x
        if split.estimated and network.learns_self_guidance:
            # Without dropout, the pass above is already the self-conditioned estimate.
            second_estimate = estimate(first_estimate) if rngs else jax.lax.stop_gradient(prediction)
            target += conditioned * (1 - 1 / draws.w[:, None, None]) * (second_estimate - first_estimate)
        velocity_error = (prediction - target) / jnp.maximum(1 - t, options.t_eps)
        total += by_row(jnp.square(velocity_error), 0).mean(-1)
    if split.denoisers < split.group:
        decoder_features, labels = split.take((features, classes), split.denoisers, split.group)
        cross_entropy = optax.softmax_cross_entropy_with_integer_labels(bound.logits(decoder_features), labels)
        total += split.put(cross_entropy, split.denoisers, split.group)
    return total
