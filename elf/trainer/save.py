"""Decides when to save and what a checkpoint holds. The Saver does the writing."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Protocol

from elf import trees
from elf.cluster import distributed
from elf.cluster.signals import StopSignals
from elf.metrics import Metrics
from elf.monitor.progress import Stopwatch
from elf.rundir.manifest import Manifest, RunInfo
from elf.rundir.saver import Saver
from elf.step.state import average_names, variables
from elf.trainer import state_arrays
from elf.trainer.build import Job
from elf.trainer.dispatch import Dispatcher
from elf.trainer.log import Logger

_SLOWEST_PROBE_AFTER_STOP_SECONDS = 5.0


class Stateful(Protocol):
    """A part of the trainer that a checkpoint carries on. `start` lists them all, by name."""

    def state_dict(self) -> Any:
        """Returns a JSON value that is the same on all hosts, and that the part will not change. None saves nothing."""

    def load_state_dict(self, state: Any) -> None:
        """Goes on from such a value. It is called before the first step, and only if the checkpoint has one."""


@dataclasses.dataclass(kw_only=True)
class Checkpointer:
    job: Job
    info: RunInfo
    parts: Mapping[str, Stateful]
    dispatcher: Dispatcher
    logger: Logger
    saver: Saver
    signals: StopSignals
    stopwatch: Stopwatch
    _last_saved_at: float = 0.0

    def is_due(self) -> bool:
        """Returns whether the step or the clock calls for a checkpoint. A fork also starts with one of its own."""
        dispatcher = self.dispatcher
        minutes = self.job.config.checkpoint.every_minutes
        is_overdue = minutes is not None and dispatcher.clock - self._last_saved_at > 60 * minutes
        return is_overdue or self.job.triggers.saves(dispatcher.step) or dispatcher.step == dispatcher.first_step

    def add_scores(self, metrics: Metrics) -> bool:
        """Takes in the present step's metrics, and returns whether they are the best so far.

        The primary host decides, since a task's own score might differ between hosts.
        """
        step = self.dispatcher.step
        if not self.job.triggers.needs_state(step):
            return False
        is_best = self.saver.add_scores(step, metrics)
        return bool(self.job.config.best) and distributed.broadcast(is_best)

    def save_snapshot_if_due(self) -> None:
        step = self.dispatcher.step
        if step in self.job.triggers.snapshot and step > self.saver.snapshot_step:
            with self.stopwatch.timing("saving"):
                self.saver.save_snapshot(step, state_arrays.to_snapshot(self.dispatcher.state))

    def save(self, *, is_state_shared: bool) -> None:
        dispatcher = self.dispatcher
        with self.stopwatch.timing("saving"):
            self.logger.sync()
            probe = self._probe(is_state_shared=is_state_shared)
            grouping = self.job.learner.optimizer.grouping
            arrays = state_arrays.to_arrays(dispatcher.state, grouping)
            self.saver.save(self._manifest(probe), arrays, state_arrays.frozen_names(grouping))
        self._last_saved_at = dispatcher.clock

    def _manifest(self, probe: list[float] | None) -> Manifest:
        state = self.dispatcher.state
        raw = variables(state, "raw")
        return Manifest(
            step=self.dispatcher.step,
            weights=["raw", *average_names(state)],
            variables=[path for path, _ in trees.paths(raw)],
            literal_keys=trees.literal_keys(raw),
            parameters=state_arrays.stored_parameters(self.job.learner.optimizer.grouping),
            run=self.info,
            state_dicts={name: part.state_dict() for name, part in self.parts.items()},
            probe=probe,
        )

    def _probe(self, *, is_state_shared: bool) -> list[float] | None:
        """A probe costs one step, which must not hold up the save of a preempted run for long."""
        dispatcher = self.dispatcher
        is_slow = dispatcher.clock > _SLOWEST_PROBE_AFTER_STOP_SECONDS * (dispatcher.step - dispatcher.first_step)
        if self.signals.reason and is_slow:
            return None
        numbers = dispatcher.probe(is_state_shared=is_state_shared)
        return numbers if numbers and all(map(math.isfinite, numbers)) else None
