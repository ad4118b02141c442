"""Tells by numbers whether a task is still the one that saved a checkpoint.

Each checkpoint stores a probe: the loss and the gradient's norm of its own state, on the batch of its last step. Any
edit of the model, the loss or the `transform` that matters shows in those, and an edit of a comment does not.
"""

import contextlib
import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from elf import trees
from elf.cluster import distributed, stalls
from elf.config.schema import validate
from elf.data.feed import Chunk
from elf.errors import ElfWarning
from elf.rundir.manifest import Manifest, RunInfo
from elf.step import compiler
from elf.step.state import TrainState
from elf.trainer import changes
from elf.trainer.config import Config
from elf.trainer.dispatch import dry_run, losses_and_norms
from elf.trainer.learner import Learner, known_mixing, with_accumulation_mode

_NOISY_TRIALS = 6
# A probe that is this many times farther off than the noisy trials are apart is no chance.
_NOISE_FACTOR = 5


def loss_tolerance(*, is_same_platform: bool) -> float:
    """Returns by what share rounding may move a loss. Other libraries or devices move it more."""
    return 1e-5 if is_same_platform else 2e-2


class CannotTellError(Exception):
    """The probe cannot be compared. The message says why, as part of a longer sentence."""


class Prober:
    """It holds the state while it measures, since a step takes the buffers of a large one."""

    def __init__(
        self,
        learner: Learner,
        manifest: Manifest,
        info: RunInfo,
        state: TrainState,
        read_chunk: Callable[[], Chunk | None],
    ) -> None:
        """`learner` and `info` are today's, and `state` is the checkpoint's.

        `read_chunk` reads the chunk with the checkpoint's last batch, anew at each call.
        """
        self._todays_learner = learner
        self._learner = learner
        """The one that measures. It may come to have the checkpoint's settings."""
        self._manifest = manifest
        self._info = info
        self._state = state
        self._read_chunk = read_chunk
        self.is_random = False
        """Whether the batch has turned out to be another one each time that it is read."""

    @property
    def state(self) -> TrainState:
        return _laid_out_like(self._todays_learner, self._state)

    def difference(self, *, is_data_rounded: bool) -> tuple[Sequence[float], Sequence[float]] | None:
        """Returns the stored probe and today's, if they differ by more than rounding. Every host must call this."""
        before, then, now = self._manifest.probe, self._manifest.run, self._info
        if not before:
            raise CannotTellError("the checkpoint has no numbers to compare them by")
        is_exact = then.is_deterministic and now.is_deterministic and not is_data_rounded
        tolerance = loss_tolerance(is_same_platform=is_exact and not changes.has_moved(then, now))
        after = self._measure()
        if _are_close(before, after, tolerance):
            return None
        if self._take_stored_settings():
            after = self._measure()
            if _are_close(before, after, tolerance):
                return None
        if len(before) != len(after) or not np.isfinite(after).all():
            return before, after
        # Near a minimum, the numbers are mostly rounding errors. So the noise is measured, and not assumed.
        self.is_random = is_exact and self._measure() != after
        noise = np.ptp([after, *map(self._measure_with_noise, range(_NOISY_TRIALS))], axis=0)
        return None if _are_close(before, after, tolerance, _NOISE_FACTOR * noise) else (before, after)

    def _measure(self, dropout_rng: jax.Array | None = None) -> list[float]:
        step, state = self._manifest.step, self._state
        given = state if dropout_rng is None else state.replace(dropout_rng=dropout_rng)
        self._state, statistics = dry_run(self._learner, given, self._chunk(), step)
        if dropout_rng is not None:
            self._state = self._state.replace(dropout_rng=state.dropout_rng)
        if not statistics:
            raise CannotTellError("this run cannot run its loss without training")
        return losses_and_norms(self._learner, statistics)

    def _chunk(self) -> Chunk:
        with stalls.waiting(f"the batch of step {self._manifest.step}"):
            chunk = self._read_chunk()
        if not chunk:
            raise CannotTellError("the checkpoint's last batch cannot be read again")
        return chunk

    def _measure_with_noise(self, trial: int) -> list[float]:
        """Measures with the lowest bits of each weight flipped. Flipping them again gives the weights back."""
        then, now = self._manifest.run, self._info
        low_bits = 0xF if _computes_in_float32(then) and _computes_in_float32(now) else 0xFFFF
        dropout_rng = None
        if any(then.platform[name] != now.platform[name] for name in ("jax", "flax")):
            # Another release may draw other numbers from the same key.
            dropout_rng = jax.random.fold_in(self._state.dropout_rng, trial)
        self._flip(trial, low_bits)
        numbers = self._measure(dropout_rng)
        self._flip(trial, low_bits)
        return numbers

    def _flip(self, trial: int, low_bits: int) -> None:
        self._state = self._state.replace(params=self._flipping(self._state.params, trial, low_bits))

    @functools.cached_property
    def _flipping(self) -> Any:
        return jax.jit(_flipped, donate_argnums=0, out_shardings=self._learner.train_step.shardings.params)

    def _take_stored_settings(self) -> bool:
        """Goes over to the step as the checkpoint's config had it. It returns False if that is the present one."""
        today, then, now = self._todays_learner, self._manifest.run, self._info
        keys = ["accumulation", "precision", "matmul_precision"]
        if len(today.phases) > 1:  # A later phase sees the update of an earlier one.
            keys += ["optimizer", "phases"]
        timeline = dataclasses.replace(today.timeline, total_steps=then.total_steps or today.timeline.total_steps)
        changed = changes.of_config(then, now, {})
        has_same_mode = then.mixes_rows in (None, now.mixes_rows)
        if timeline == today.timeline and has_same_mode and not any(key.partition(".")[0] in keys for key in changed):
            return False
        chunk = self._chunk()
        program = None
        # The run no longer needs those settings, so whatever goes wrong with them must not stop it.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore", category=ElfWarning):
            config = validate(Config, today.config.plain() | {key: then.config.get(key) for key in keys})
            config = with_accumulation_mode(config, known_mixing(then))
            roles = {name: parameter.role for name, parameter in self._manifest.parameters.items()}
            learner = Learner(
                config,
                today.task,
                timeline,
                today.mesh,
                today.first_batch,
                roles,
                now.new_rows,
                strict=False,
                device_bytes=today.device_bytes,
            )
            state = _laid_out_like(learner, self._state)
            program = learner.program(chunk.batches).compile_probe()
        room = today.device_bytes or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if distributed.any_of(program is None or compiler.memory_bytes(program) > room):
            raise CannotTellError("the step cannot run here with the checkpoint's settings")
        self._learner, self._state = learner, state
        return True


def describe(before: Sequence[float], after: Sequence[float]) -> str:
    """Each phase has two numbers. It gives those of the first phase that differs."""
    if len(before) != len(after):
        return "it has another number of phases"
    starts = range(0, len(before), 2)
    at = next(at for at in starts if not _are_close(before[at : at + 2], after[at : at + 2], 1e-5))
    return (
        f"the loss goes from {before[at]:.6g} to {after[at]:.6g}, "
        f"and the gradient's norm from {before[at + 1]:.6g} to {after[at + 1]:.6g}"
    )


def _are_close(before: Sequence[float], after: Sequence[float], tolerance: float, noise: Any = 0.0) -> bool:
    if len(before) != len(after):
        return False
    rows = zip(before, after, np.broadcast_to(np.nan_to_num(noise), len(after)), strict=True)
    return all(math.isclose(old, new, rel_tol=tolerance, abs_tol=allowed) for old, new, allowed in rows)


def _computes_in_float32(run: RunInfo) -> bool:
    """An accelerator multiplies float32 matrices with fewer bits."""
    return run.config["precision"] == "float32" and "cpu" in run.platform["devices"]


def _flipped(params: trees.Tree, trial: jax.Array, low_bits: jax.Array) -> trees.Tree:
    def flip(weight: jax.Array) -> jax.Array:
        flips = jax.random.bits(jax.random.key(trial), weight.shape, jnp.uint32) & low_bits.astype(jnp.uint32)
        return (weight.view(jnp.uint32) ^ flips).view(weight.dtype)

    return jax.tree.map(flip, params)


def _laid_out_like(learner: Learner, state: TrainState) -> TrainState:
    """Returns the same arrays as this learner's state, whose static fields are its own."""
    laid_out: TrainState = jax.tree.unflatten(jax.tree.structure(learner.abstract_state), jax.tree.leaves(state))
    return laid_out
