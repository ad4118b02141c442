"""Rebuilds a run as it was before one of its steps. It goes from the nearest checkpoint, and writes nothing."""

import contextlib
import dataclasses
import functools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from elf import console
from elf.cluster import malloc
from elf.cluster.mesh import MeshConfig, make_mesh
from elf.cluster.sharding import row_shards
from elf.cluster.signals import StopSignals
from elf.config import imports
from elf.config.layers import Layers
from elf.errors import ConfigError, warn
from elf.meters import MetricAccumulator
from elf.monitor.timing import Stopwatch
from elf.rundir import faults, starts
from elf.rundir.directory import RunDir
from elf.rundir.manifest import Manifest, StoredArray, read_manifest
from elf.rundir.starts import Start
from elf.step.state import TrainState
from elf.trainer import check_task, mixture, resume, state_arrays
from elf.trainer.build import Job, build, starting_from, with_constants
from elf.trainer.config import checked_config
from elf.trainer.dispatch import Dispatcher, Span
from elf.trainer.inputs import Arguments
from elf.trainer.probe import Prober
from elf.trainer.restore import Restored, read_checkpoint, restore


@dataclasses.dataclass
class Rebuilt:
    job: Job
    dispatcher: Dispatcher
    """Its next step is the one that was asked for."""
    checkpoint: int | None
    """The run's own checkpoint that it began at, if there was one."""
    starts: list[Start]
    """The starts of the run that made the steps since then."""
    losses: dict[int, float]
    """The loss of each step that was made on the way."""
    is_same_platform: bool
    is_deterministic: bool
    """Whether the run's steps and the replay's both add up in a fixed order. Otherwise the two drift apart."""


class Rebuilder:
    def __init__(
        self, rundir: RunDir, arguments: Arguments, overrides: Sequence[tuple[str, str]], stack: contextlib.ExitStack
    ) -> None:
        """`stack` closes the loaders."""
        self._rundir = rundir
        self._arguments = arguments
        self._stack = stack
        self._starts = starts.read(rundir, overrides)
        self._code = Layers({}, {}, rundir.read_config().code).overridden(overrides).code
        stack.enter_context(imports.using(self._code, self._starts[-1].config))
        self._jobs: list[tuple[Mapping[str, Any], Job, Any]] = []
        self._reference: Manifest | None = None
        """The checkpoint nearest to the step. It says what the task and the data were."""

    def before(self, step: int) -> Rebuilt:
        if step <= self._starts[0].step:
            origin = self._starts[0].config["init"]["from"]
            raise ConfigError(f"this run was forked at step {self._starts[0].step}. Replay {step} in {origin}.", "step")
        restored, is_own = self._restore_nearest(step)
        legs = [start for start in self._starts if start.step < step]
        legs = legs[sum(start.step <= restored.step for start in legs) - 1 :]
        last_job, _ = self._job(legs[-1])
        if step > (last := last_job.timeline.total_steps):
            raise ConfigError(f"{step} is beyond the run's {console.count_text(last, 'step')}.", "step")
        origin = f"the checkpoint of step {restored.step}" if restored.manifest else "the seed"
        console.say(f"Rebuilding from {origin}: {console.count_text(step - 1 - restored.step, 'step')} to make.")

        manifest, state = restored.manifest, restored.state
        losses: dict[int, float] = {}
        ends = [*(start.step for start in legs[1:]), step - 1]
        for start, end in zip(legs, ends, strict=True):
            job, compile_step = self._job(start)
            with_reference = job.comparison
            job = starting_from(dataclasses.replace(job, is_resume=is_own or start is not legs[0]), manifest)
            if manifest and start is not legs[0]:
                state = self._fitted(state, manifest, job)
            first = manifest.step if manifest else 0
            chunks = self._stack.enter_context(
                contextlib.closing(job.feed.chunks(range(first, end + (start is legs[-1]))))
            )
            guard_state = resume.continued_guard(job, manifest)
            program, determinism = compile_step()
            job = job.with_determinism(determinism)
            if start is legs[0]:
                state = self._checked(dataclasses.replace(job, comparison=with_reference), program, restored)
            dispatcher = Dispatcher(job.learner, program, state, guard_state, chunks, StopSignals(), Stopwatch())
            for span in advance(dispatcher, end):
                losses |= dict(enumerate(span.losses.tolist(), span.first_step))
            if start is not legs[-1]:
                manifest, state = self._as_checkpoint(job, dispatcher)
        is_same_platform = not self._reference or self._reference.run.platform == job.info.platform
        is_deterministic = job.info.is_deterministic and (not self._reference or self._reference.run.is_deterministic)
        made = [Start(start.step, self._pinned(start.config)) for start in legs]
        return Rebuilt(
            job, dispatcher, restored.step if is_own else None, made, losses, is_same_platform, is_deterministic
        )

    def _restore_nearest(self, step: int) -> tuple[Restored, bool]:
        """Returns the latest state before the step, and whether it comes from a checkpoint of the run's own."""
        saved = self._rundir.checkpoints.steps()
        for candidate in sorted(saved, key=lambda other: (other >= step, abs(other - step))):
            folder = self._rundir.checkpoints.at(candidate)
            try:
                self._reference = read_manifest(folder)
                if candidate >= step:
                    break
                return read_checkpoint(self._job(self._start_of(candidate + 1))[0], folder, is_own=True), True
            except faults.Damaged as damage:
                if candidate in self._rundir.checkpoints.steps():  # Otherwise a live run has just removed it.
                    warn(f"{folder} is damaged, so the replay does without it: {damage}.")
        return restore(self._job(self._starts[0])[0], self._rundir, 0), False

    def _start_of(self, step: int) -> Start:
        return [start for start in self._starts if start.step < step][-1]

    def _pinned(self, config: dict[str, Any]) -> dict[str, Any]:
        """Returns a fork's config with the step that it was forked at. Its source may have moved on since."""
        if config.get("init") and config["init"]["state"] == "all":
            return config | {"init": config["init"] | {"step": self._starts[0].step}}
        return config

    def _job(self, start: Start) -> tuple[Job, Any]:
        """Returns the job, and a function that gives its compiled step. Starts with one config share both."""
        for known, job, program in self._jobs:
            if known == start.config:
                return job, program
        values = self._pinned(start.config) | {"mesh": _mesh_for_this_machine(start.config)}
        with checked_config(Layers(values, {}, self._code)) as config:
            job = build(config, self._arguments, self._rundir, StopSignals(), replayed=self._reference)
        self._stack.enter_context(contextlib.closing(job.inputs))
        if job.learner.platform == "cpu":
            malloc.keep_large_blocks()
        job = with_constants(job)
        self._jobs.append((start.config, job, functools.cache(job.compile)))
        return self._jobs[-1][1:]

    def _checked(self, job: Job, program: Any, restored: Restored) -> TrainState:
        """Warns if the task or the data is no longer the run's. It returns the state, which the probe may take."""
        reference = self._reference
        if not reference:
            return restored.state
        prober = None
        if reference.run.config["task"] == json.loads(json.dumps(job.info.config["task"])):
            if restored.step == reference.step:
                prober = Prober(job, reference, job.compile_probe(program), restored.state)
            job = check_task.compared(job, reference, prober)
        own_settings = check_task.config_changes(job, reference)  # Each start is replayed with its own config.
        for change in (*job.comparison.changes, *job.comparison.corrections):
            if change.key not in own_settings:
                warn(f"{change.problem} It is no longer what the run had, so this replay may differ from it.")
        return prober.state if prober else restored.state

    def _as_checkpoint(self, job: Job, dispatcher: Dispatcher) -> tuple[Manifest, Any]:
        """Returns the manifest and the arrays that the run saved here, for its next start to go on from."""
        grouping = job.learner.optimizer.grouping
        arrays = state_arrays.to_arrays(dispatcher.state, grouping)
        streak, levels, _ = dispatcher.guard_state
        manifest = Manifest(
            step=dispatcher.step,
            arrays={name: StoredArray(array.shape, str(array.dtype), 0) for name, array in arrays.items()},
            weights=[],
            variables=[],
            literal_keys=None,
            parameters=state_arrays.stored_parameters(grouping),
            run=job.info,
            accumulator=MetricAccumulator(dispatcher.step, streak=int(streak)),
            divergence={},
            levels=levels.to_json() if levels else None,
            mixture=mixture.stored_progress(job.feed.loader, dispatcher.step),
        )
        return manifest, arrays

    def _fitted(self, arrays: Any, manifest: Manifest, job: Job) -> TrainState:
        abstract, grouping = job.learner.abstract_state, job.learner.optimizer.grouping
        shardings = state_arrays.shardings_to_read(manifest, abstract, grouping)
        placed = {name: jax.device_put(arrays[name], sharding) for name, sharding in shardings.items()}
        return state_arrays.from_arrays(placed, manifest, abstract, grouping)


def advance(dispatcher: Dispatcher, until: int) -> Iterator[Span]:
    """Makes the steps up to this one, and yields their results."""
    with console.bar(initial=dispatcher.step, total=until, unit=" steps", delay=1) as bar:
        while dispatcher.step < until:
            dispatcher.dispatch(until)
            for span in dispatcher.collect(wait=dispatcher.step == until):
                if span.last_step < until and dispatcher.has_halted(span):
                    raise ConfigError(f"the guard halts the run at step {span.last_step}. Replay that one.", "step")
                bar.update(span.last_step - bar.n)
                yield span


def _mesh_for_this_machine(config: Mapping[str, Any]) -> dict[str, int]:
    """Returns the run's own mesh if that fits here, or else as many devices as can share a micro-batch."""
    rows = config["batch_size"] // config["accumulation"]["steps"]
    with contextlib.suppress(ConfigError):
        if rows % row_shards(make_mesh(MeshConfig(**config["mesh"]))) == 0:
            return config["mesh"]
    return {"data": 1, "fsdp": math.gcd(rows, jax.device_count())}
