"""Decides when to save and what a checkpoint holds. The Saver does the writing."""

import dataclasses
import math
from typing import Any

from elf import trees
from elf.cluster import hosts
from elf.cluster.signals import StopSignals
from elf.meters import Metrics
from elf.monitor.timing import Stopwatch
from elf.rundir.directory import RunDir
from elf.rundir.manifest import Manifest
from elf.rundir.saver import Saver
from elf.step.state import average_names, variables
from elf.trainer import mixture, state_arrays
from elf.trainer.build import Job
from elf.trainer.dispatch import Dispatcher
from elf.trainer.early_stopping import EarlyStopping
from elf.trainer.health import Health
from elf.trainer.recorder import Recorder

_SLOWEST_PROBE_AFTER_STOP_SECONDS = 5.0


class Checkpointer:
    def __init__(
        self,
        job: Job,
        rundir: RunDir,
        saver: Saver,
        dispatcher: Dispatcher,
        probe_program: Any,
        recorder: Recorder,
        health: Health,
        early_stopping: EarlyStopping,
        signals: StopSignals,
        stopwatch: Stopwatch,
    ) -> None:
        self._job = job
        self._rundir = rundir
        self._saver = saver
        self._dispatcher = dispatcher
        self._probe_program = probe_program
        self._recorder = recorder
        self._health = health
        self._early_stopping = early_stopping
        self._signals = signals
        self._stopwatch = stopwatch
        self._last_saved_at = 0.0

    def is_due(self) -> bool:
        """Returns whether the step or the clock calls for a checkpoint. A fork also starts with one of its own."""
        dispatcher = self._dispatcher
        minutes = self._job.config.checkpoint.every_minutes
        is_overdue = minutes is not None and dispatcher.clock - self._last_saved_at > 60 * minutes
        return is_overdue or self._job.triggers.saves(dispatcher.step) or dispatcher.step == dispatcher.first_step

    def add_scores(self, metrics: Metrics) -> bool:
        """Takes in the present step's metrics, and returns whether they are the best so far, by any watched metric.

        The primary host decides, since a task's own score might differ between hosts.
        """
        step = self._dispatcher.step
        if not (self._job.config.best and self._job.triggers.needs_state(step)):
            return False
        return hosts.broadcast(self._saver.add_scores(step, metrics)) or step == self._early_stopping.best_step

    def save(self, *, is_due: bool) -> None:
        """Saves any snapshot that is due, and a checkpoint if one is due."""
        self._save_snapshot_if_due()
        if is_due:
            self._save_checkpoint()

    def save_last(self, *, is_state_shared: bool) -> None:
        """Saves the present step, unless the state is lost, and waits for all saves."""
        if not self._dispatcher.has_failed:
            self._save_snapshot_if_due()
            self._save_checkpoint(is_state_shared=is_state_shared)
        with self._stopwatch.timing("saving"):
            self._saver.finish()

    def check(self) -> None:
        """Raises if a save in the background has failed."""
        self._saver.check()

    def saved_steps(self) -> list[int]:
        """Waits for all saves, and returns the steps that have a checkpoint."""
        self._saver.wait()
        return self._rundir.checkpoints.steps()

    def _steps_to_go_back_to(self) -> list[int]:
        """Returns the best step of `stop`, and the last steps before a rise of the loss."""
        steps = [self._early_stopping.best_step or 0]
        if self._health.first_bad_step:
            # The first of these has the last good weights. The second has those to replay the rise with.
            steps += [self._health.first_bad_step - 2, self._health.first_bad_step - 1]
        return steps

    def _save_snapshot_if_due(self) -> None:
        step = self._dispatcher.step
        self._saver.keep_newest_up_to(self._steps_to_go_back_to())
        if step in self._job.triggers.snapshot and step > self._saver.snapshot_step:
            with self._stopwatch.timing("saving"):
                self._saver.save_snapshot(step, state_arrays.to_snapshot(self._dispatcher.state))

    def _save_checkpoint(self, *, is_state_shared: bool = False) -> None:
        dispatcher = self._dispatcher
        if dispatcher.step <= self._saver.step:
            return
        with self._stopwatch.timing("saving"):
            self._recorder.sync()
            probe = self._probe(is_state_shared=is_state_shared)
            grouping = self._job.learner.optimizer.grouping
            arrays = state_arrays.to_arrays(dispatcher.state, grouping)
            self._saver.save(self._manifest(probe), arrays, state_arrays.frozen_names(grouping))
        self._last_saved_at = dispatcher.clock

    def _manifest(self, probe: list[float] | None) -> Manifest:
        state = self._dispatcher.state
        raw = variables(state, "raw")
        levels = self._dispatcher.guard_state.levels
        return Manifest(
            step=self._dispatcher.step,
            weights=["raw", *average_names(state)],
            variables=[path for path, _ in trees.paths(raw)],
            literal_keys=trees.literal_keys(raw),
            parameters=state_arrays.stored_parameters(self._job.learner.optimizer.grouping),
            run=self._job.info,
            accumulator=self._recorder.accumulator,
            divergence=dataclasses.asdict(self._health.divergence),
            health=self._health.stored(),
            probe=probe,
            levels=levels.to_json() if levels else None,
            patience=self._early_stopping.stored(),
            mixture=mixture.stored_progress(self._job.feed.loader, self._dispatcher.step),
        )

    def _probe(self, *, is_state_shared: bool) -> list[float] | None:
        """A probe costs one step, which must not hold up the save of a preempted run for long."""
        dispatcher = self._dispatcher
        is_slow = dispatcher.clock > _SLOWEST_PROBE_AFTER_STOP_SECONDS * (dispatcher.step - dispatcher.first_step)
        if not self._probe_program or (self._signals.reason and is_slow):
            return None
        numbers = dispatcher.probe(self._probe_program, is_state_shared=is_state_shared)
        return numbers if numbers and all(map(math.isfinite, numbers)) else None
