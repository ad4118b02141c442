"""Integrates the learnt flow from noise to latents, and decodes those."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from elf.recipes.flow.network import Network
from elf.recipes.flow.objective import draw_times
from elf.recipes.flow.options import Options, Sampler

State = tuple[jax.Array, jax.Array]
"""The noisy latents, and the latest estimate of the clean ones."""


def grid(options: Options, sampler: Sampler, key: jax.Array) -> jax.Array:
    """Returns the `sampler.steps + 1` times that the sampler visits, from 0 to 1."""
    if sampler.time_schedule == "uniform":
        return jnp.linspace(0, 1, sampler.steps + 1, dtype=jnp.float32)
    inner = jnp.sort(draw_times(options, "logit_normal", key, (sampler.steps - 1,)))
    return jnp.concatenate([jnp.zeros(1), inner, jnp.ones(1)], dtype=jnp.float32)


@dataclasses.dataclass(frozen=True)
class Path:
    """The trajectory of one batch from noise to text. `x` is read only where `given` marks the condition."""

    options: Options
    sampler: Sampler
    network: Network
    params: Any
    x: jax.Array
    given: jax.Array
    times: jax.Array
    noise: Callable[[Any], jax.Array]
    """Returns unit normal noise. `noise(0)` is the starting point, and step k uses `noise(k + 1)`."""

    def ids(self) -> jax.Array:
        """Runs every step, and returns the decoder's most likely class at each position."""
        z, _ = jax.lax.fori_loop(0, self.sampler.steps, self.step, self.start())
        w = self._per_row(self.sampler.self_guidance)
        logits: Any = self.network.apply({"params": self.params}, z, w, method="decode")
        return logits.argmax(-1)

    def start(self) -> State:
        z = self._with_condition(self.x, self.options.denoiser_noise_scale * self.noise(0))
        s = self._with_condition(self.x, 0)
        return z, s

    def step(self, number: Any, state: State) -> State:
        """Returns the state after one Euler step, from `times[number]` to the next time."""
        z, s = state
        t = self.times[number]
        t_next = self.times[number + 1]
        if self.sampler.method == "sde":  # Every step but the last first moves back toward noise.
            noise_share = self.sampler.gamma * (t_next - t)
            is_before_last = number < self.sampler.steps - 1
            kept = jnp.clip(1 - noise_share * is_before_last, 0, 1)
            noised = kept * z + (1 - kept) * self.options.denoiser_noise_scale * self.noise(number + 1)
            z = self._with_condition(self.x, noised)
            t *= kept
        clean = self._estimate(self.x, z, s, t)
        if self.sampler.guidance != 1:
            unconditional = self._estimate(0, z, s, t)
            clean = unconditional + self.sampler.guidance * (clean - unconditional)
        clean = self._with_condition(self.x, clean)
        return z + (t_next - t) * (clean - z) / jnp.maximum(1 - t, self.options.t_eps), clean

    def _estimate(self, condition: Any, z: jax.Array, s: jax.Array, t: jax.Array) -> jax.Array:
        """Returns the estimate of the clean latents, with self-guidance."""
        w = self.sampler.self_guidance

        def denoise(s: Any) -> Any:
            return self.network.apply(
                {"params": self.params},
                self._with_condition(condition, z),
                self._with_condition(condition, s),
                self._per_row(t),
                self._per_row(w),
                method="denoise",
            )

        if self.network.learns_self_guidance or not self.network.self_conditioned or w == 1:
            return denoise(s)
        # The network did not learn this guidance, so it takes a second pass.
        without_estimate = denoise(0)
        return without_estimate + w * (denoise(s) - without_estimate)

    def _with_condition(self, condition: Any, y: Any) -> jax.Array:
        """Returns `y` with `condition` at the positions that `given` marks."""
        return jnp.where(self.given[..., None], condition, jnp.broadcast_to(y, self.x.shape)).astype(jnp.float32)

    def _per_row(self, value: Any) -> jax.Array:
        return jnp.full(len(self.x), value, jnp.float32)
