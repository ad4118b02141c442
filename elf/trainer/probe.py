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
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from elf import trees
from elf.cluster import hosts, stalls
from elf.cluster.signals import StopSignals
from elf.config.schema import validate
from elf.diagnostics import changes
from elf.errors import ElfWarning
from elf.monitor.timing import Stopwatch
from elf.rundir.manifest import Manifest, RunInfo
from elf.step import compiler
from elf.step.state import TrainState
from elf.trainer import accumulation, mixture
from elf.trainer.build import Job
from elf.trainer.config import Config
from elf.trainer.dispatch import Dispatcher
from elf.trainer.learner import Learner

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

    def __init__(self, job: Job, manifest: Manifest, program: Any, state: TrainState) -> None:
        """`state` is that of the checkpoint, and `program` is that of `Job.compile_probe`."""
        self._job = job
        self._manifest = manifest
        self._learner = job.learner
        self._program = program
        self._state = state
        self.is_random = False
        """Whether the batch has turned out to be another one each time that it is read."""

    @property
    def state(self) -> TrainState:
        return _laid_out_like(self._job.learner, self._state)

    def difference(self, *, is_data_rounded: bool) -> tuple[Sequence[float], Sequence[float]] | None:
        """Returns the stored probe and today's, if they differ by more than rounding. Every host must call this."""
        before, then, now = self._manifest.probe, self._manifest.run, self._job.info
        if not before:
            raise CannotTellError("the checkpoint has no numbers to compare them by")
        if not self._program:
            raise CannotTellError("this run cannot run its loss without training")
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
        feed = self._job.feed
        if self._job.config.data.mixture:
            names = self._job.comparison.sources
            feed = feed.with_loader(mixture.as_saved(feed.loader, self._job.config, self._manifest, names))
        with stalls.waiting(f"the batch of step {step}"):
            chunk = feed.chunk_of_step(step)
        guard_state = self._learner.train_step.guard.initial_state(0)
        given = state if dropout_rng is None else state.replace(dropout_rng=dropout_rng)
        dispatcher = Dispatcher(self._learner, self._program, given, guard_state, None, StopSignals(), Stopwatch())
        numbers = dispatcher.probe(self._program, chunk)
        self._state = dispatcher.state
        if dropout_rng is not None:
            self._state = self._state.replace(dropout_rng=state.dropout_rng)
        assert numbers
        return numbers

    def _measure_with_noise(self, trial: int) -> list[float]:
        """Measures with the lowest bits of each weight flipped. Flipping them again gives the weights back."""
        then, now = self._manifest.run, self._job.info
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
        shardings = jax.tree.map(lambda shape: shape.sharding, self._learner.abstract_state.params)
        return jax.jit(_flipped, donate_argnums=0, out_shardings=shardings)

    def _take_stored_settings(self) -> bool:
        """Goes over to the step as the checkpoint's config had it. It returns False if that is the present one."""
        job, then = self._job, self._manifest.run
        keys = ["accumulation", "precision", "matmul_precision"]
        if len(job.config.phases or ()) > 1:  # A later phase sees the update of an earlier one.
            keys += ["optimizer", "phases"]
        timeline = dataclasses.replace(job.timeline, total_steps=then.total_steps or job.timeline.total_steps)
        changed = changes.of_config(then, job.info, {})
        has_same_mode = then.mixes_rows in (None, job.info.mixes_rows)
        if timeline == job.timeline and has_same_mode and not any(key.partition(".")[0] in keys for key in changed):
            return False
        program = None
        # The run no longer needs those settings, so whatever goes wrong with them must not stop it.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore", category=ElfWarning):
            config = validate(Config, job.config.plain() | {key: then.config.get(key) for key in keys})
            config = accumulation.resolved(config, accumulation.known_mixing(then))
            roles = {name: parameter.role for name, parameter in self._manifest.parameters.items()}
            mesh, batch = job.learner.mesh, job.feed.first_batch
            learner = Learner(config, job.task, timeline, mesh, batch, roles, job.info.new_rows, strict=False)
            state = _laid_out_like(learner, self._state)
            program = learner.compile(
                learner.lower(learner.trace(job.feed.chunk_shapes(), quiet=True)), job.determinism
            )
        room = job.device_bytes or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if hosts.any_of(program is None or compiler.memory_bytes(program) > room):
            raise CannotTellError("the step cannot run here with the checkpoint's settings")
        self._learner, self._program, self._state = learner, program, state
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
