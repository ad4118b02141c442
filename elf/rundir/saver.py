"""Saves checkpoints in the background, and removes old ones once their successor is safe."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from elf.cluster import hosts, malloc
from elf.config.durations import Interval, Timeline
from elf.config.schema import Count, Positive, Section
from elf.errors import ConfigError, RunError, listing, warn
from elf.rundir import checkpoints, copies, faults, writer
from elf.rundir.best import BestConfig, Scoreboard
from elf.rundir.checkpoints import Checkpoint
from elf.rundir.checksums import not_finite
from elf.rundir.directory import RunDir, StepDir
from elf.rundir.manifest import ArrayManifest, FrozenArrays, Manifest, read_manifest
from elf.storage import files, for_orbax, retries


class CheckpointConfig(Section):
    every: Interval | None = "10%"
    """How often to save. The last step is always saved."""
    every_minutes: Positive | None = 30.0
    """Also saves when this long has passed since the last save."""
    keep: Count | None = 3
    """How many of the newest checkpoints to keep. null keeps all."""
    keep_every: Interval | None = None
    """Also saves at this interval, and keeps those for good."""
    best: BestConfig | None = None
    """Also saves when an evaluation improves this metric, and keeps the best. By default it is that of `stop`."""


class NotFiniteError(RunError):
    """A save was refused, because of the values that it would have stored."""


class Saver:
    """A save is enqueued by the caller's thread, and then written, verified and committed by one other thread.

    Saves commit in order, so a checkpoint that exists has its frozen parameters and every snapshot before it. After a
    failure, no save follows.
    """

    def __init__(
        self,
        rundir: RunDir,
        config: CheckpointConfig,
        timeline: Timeline,
        step: int,
        scoreboard: Scoreboard,
        check_owner: Callable[[], None],
        upload_logs: Callable[[], None] = lambda: None,
        resumed_from: ArrayManifest | None = None,
        kept_steps: Collection[int] = (),
        step_bytes: int = 0,
    ) -> None:
        """`step` is the newest checkpoint's. `check_owner` raises if the directory is no longer this run's.

        `upload_logs` runs in the background just before a save is committed, so no checkpoint is ahead of the logs.
        `resumed_from` is the newest checkpoint's manifest. Later checkpoints share its frozen parameters.
        `kept_steps` are checkpoints that are never removed.
        `step_bytes` is the memory on each device that a save has to leave for the next step.
        """
        self.step = step
        """The step of the last checkpoint that was enqueued."""
        self.snapshot_step = step
        self._enqueued_step = step
        self._frozen = resumed_from.frozen if resumed_from else None
        self._frozen_described = resumed_from.arrays if resumed_from else {}
        self._rundir = rundir
        self._step_bytes = step_bytes
        self._keep = config.keep
        self._milestone_interval = timeline.interval(config.keep_every) if config.keep_every else None
        self._scoreboard = scoreboard
        self._check_owner = check_owner
        self._steps_to_go_back_to: Collection[int] = ()
        self._kept_for_good = set(kept_steps)
        self._has_failed = False
        self._orbax = writer.make(rundir, before_commit=upload_logs)
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "elf-save")
        self._commits: collections.deque[concurrent.futures.Future[None]] = collections.deque()

    def add_scores(self, step: int, metrics: Mapping[str, Any]) -> bool:
        """Takes in the metrics of a step that can still be saved, and returns whether it is the best so far."""
        is_best = self._scoreboard.add(step, metrics)
        if is_best and step == self.step and hosts.is_primary():  # A stop put the evaluation off until now.
            self.wait()
            with self._saving(self._rundir.checkpoints.at(step)):
                self._scoreboard.attach(step)
        return is_best

    def keep_newest_up_to(self, steps: Collection[int]) -> None:
        """Keeps the newest checkpoint up to each of these steps, until this is called with others."""
        self._steps_to_go_back_to = steps

    def save(self, manifest: Manifest, arrays: Mapping[str, Any], frozen: Collection[str] = ()) -> None:
        """Enqueues a checkpoint, and returns once it has its own copy of the arrays. The `frozen` ones never change."""
        step = manifest.step
        if frozen:
            self._save_frozen_once(step, {name: arrays[name] for name in sorted(frozen)})
            described = {name: self._frozen_described[name] for name in sorted(frozen)}
            manifest = dataclasses.replace(manifest, arrays=described, frozen=self._frozen)
            arrays = {name: array for name, array in arrays.items() if name not in described}
        manifest = dataclasses.replace(
            manifest, milestone=self._is_milestone(step), scores=self._scoreboard.scores(step)
        )
        self._enqueue(self._rundir.checkpoints.at(step), Checkpoint(manifest, dict(arrays)))
        self.step = step

    def save_snapshot(self, step: int, averages: Mapping[str, Any]) -> None:
        self._enqueue(self._rundir.snapshots.at(step), Checkpoint(ArrayManifest(step=step), dict(averages)))
        self.snapshot_step = step

    def check(self) -> None:
        """Raises if a save in the background has failed."""
        while self._commits and self._commits[0].done():
            self._commits.popleft().result()

    def wait(self) -> None:
        while self._commits:
            self._commits.popleft().result()

    def finish(self) -> None:
        """Waits for all saves, and removes any old checkpoints that an earlier process did not get to."""
        self.wait()
        if not self._has_failed and hosts.is_primary():
            with self._saving(self._rundir.checkpoints.at(self.step)):
                self._remove_old(self._scoreboard.steps_to_keep(), self._steps_to_go_back_to)

    def close(self) -> None:
        self._thread.shutdown(wait=not self._commits)

    def _save_frozen_once(self, step: int, arrays: dict[str, Any]) -> None:
        self._wait_for_earlier(step)
        stored = self._frozen if self._frozen and self._frozen.names == arrays.keys() else None
        if stored and hosts.broadcast(hosts.is_primary() and self._frozen_still_opens(stored.step, step)):
            return
        folder = self._rundir.frozen.at(step)
        with self._explaining(folder):
            self._frozen_described = checkpoints.describe(arrays)
        self._frozen = FrozenArrays(step, frozenset(arrays))
        self._enqueue(folder, Checkpoint(ArrayManifest(step=step), arrays))

    def _frozen_still_opens(self, frozen_step: int, step: int) -> bool:
        """Without them no checkpoint is of any use, and while the run lives it can store them again."""
        folder = self._rundir.frozen.at(frozen_step)
        with self._saving(self._rundir.checkpoints.at(step)):
            try:
                checkpoints.check_opens(folder)
            except faults.Damaged as damage:
                problem = f"{folder} is damaged: {damage}."
            else:
                return True
        warn(f"{problem} The frozen parameters are stored again, for the checkpoints from step {step} on.")
        return False

    def _wait_for_earlier(self, step: int) -> None:
        """The host holds the arrays of one step at most, but the saves of one step need not wait for each other."""
        if hosts.is_multihost() or step != self._enqueued_step:
            self.wait()

    def _enqueue(self, folder: StepDir, checkpoint: Checkpoint) -> None:
        self._wait_for_earlier(folder.step)
        self._enqueued_step = folder.step
        if self._has_failed:
            return
        copy = None
        if hosts.is_multihost():
            # No host has whole arrays, so the devices compute the checksums. Only this thread may ask that of them.
            self._start_write(folder, checkpoint)
        else:
            with self._explaining(folder):
                copy = checkpoint._replace(arrays=copies.make(checkpoint.arrays, self._step_bytes))
        # What to keep is settled now, so that it does not depend on how long the save takes.
        remove_old = functools.partial(self._remove_old, self._scoreboard.steps_to_keep(), self._steps_to_go_back_to)
        self._commits.append(self._thread.submit(self._commit, folder, copy, remove_old))
        self._thread.submit(malloc.release_unused)  # The host's copy is dropped by then.

    def _start_write(self, folder: StepDir, checkpoint: Checkpoint) -> None:
        with self._saving(folder):
            # The step itself guards the model's other collections, where a mask may hold infinities.
            prefixes = ("raw/params/", "optimizer/")
            learned = {name: array for name, array in checkpoint.arrays.items() if name.startswith(prefixes)}
            if bad := not_finite(learned):
                raise FloatingPointError(
                    f"an update left values that are not finite in {listing(bad, 3)}. Lower the rate"
                )
            self._orbax.save(for_orbax.path(folder.path), args=checkpoints.save_arguments(checkpoint))

    def _commit(self, folder: StepDir, unwritten: Checkpoint | None, remove_old: Callable[[], None]) -> None:
        if self._has_failed:
            return
        if unwritten:
            with self._explaining(folder):
                copies.move_to_host(unwritten.arrays)
            self._start_write(folder, unwritten)
        # What follows cannot be Orbax's post_finalization_callback, which runs before the folder gets its name.
        with self._saving(folder):
            self._orbax.wait_until_finished()
        if hosts.is_primary():
            with self._saving(folder):
                files.sync(folder.path)
                checkpoints.check_opens(folder)
                if folder == self._rundir.checkpoints.at(folder.step):
                    self._rundir.mark_saved()
                    remove_old()

    def _remove_old(self, best_steps: set[int], steps_to_go_back_to: Collection[int]) -> None:
        if not self._keep:
            return
        steps = self._rundir.checkpoints.steps()
        nearest = [max((step for step in steps if step <= limit), default=0) for limit in steps_to_go_back_to]
        for step in steps[: -self._keep]:
            if step not in {*best_steps, *nearest, *self._kept_for_good} and self._may_remove(step):
                self._check_owner()
                self._rundir.checkpoints.at(step).remove()

    def _may_remove(self, step: int) -> bool:
        if self._is_milestone(step):
            return False
        folder = self._rundir.checkpoints.at(step)
        try:
            # Its own mark counts too, since `keep_every: 10%` moves when a run is made longer.
            is_kept = read_manifest(folder).milestone
        except (faults.Damaged, ConfigError):  # A checkpoint that cannot be read may still be of use.
            is_kept = True
        if not is_kept and (foreign := folder.foreign_files()):
            warn(f"the checkpoint of step {step} is kept, since it holds {listing(foreign)}, which elf did not write.")
            is_kept = True
        if is_kept:
            self._kept_for_good.add(step)
        return not is_kept

    def _is_milestone(self, step: int) -> bool:
        return bool(self._milestone_interval and step % self._milestone_interval == 0)

    @contextlib.contextmanager
    def _saving(self, folder: StepDir) -> Iterator[None]:
        """Like `_explaining`, but it first makes sure that the directory is still this run's."""
        with self._explaining(folder):
            self._check_owner()
            yield

    @contextlib.contextmanager
    def _explaining(self, folder: StepDir) -> Iterator[None]:
        """Turns any failure into one RunError, which says what is still kept."""
        try:
            with faults.without_repeated_errors():
                yield
        except Exception as error:  # Orbax raises every kind.
            self._has_failed = True
            faults.hide_late_errors()
            self._check_owner()
            earlier = []
            with contextlib.suppress(ConfigError):
                earlier = [step for step in self._rundir.checkpoints.steps() if step < folder.step]
            kept = f" The checkpoint of step {earlier[-1]} is kept." if earlier else ""
            cause = retries.explain(error).rstrip(".")
            kind = NotFiniteError if isinstance(error, FloatingPointError) else RunError
            raise kind(f"Saving {folder} failed: {cause}.{kept} Fix that, and run again to resume.") from None
