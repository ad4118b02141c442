"""Saves checkpoints in the background, and removes old ones once their successor is safe.

The newest ones are kept, and so are the milestones and the best one. Each checkpoint has a scores.json, with its
metrics and the data that they were measured on.
"""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import jax

from elf.cluster import distributed, malloc
from elf.cluster.sharding import bytes_on_device, to_host
from elf.config.schema import Count, Interval, Positive, Section, Timeline
from elf.errors import ConfigError, RunError, listing, warn
from elf.rundir import checkpoints, upgrade
from elf.rundir.checkpoints import Damaged, not_finite, read_array_manifest, read_manifest
from elf.rundir.directory import RunDir, StepDir
from elf.rundir.manifest import ArrayManifest, FrozenArrays, Manifest, RunInfo
from elf.storage import access, files, for_orbax

_USABLE_MEMORY_SHARE = 0.9


class BestConfig(Section):
    metric: str
    """A name in metrics.jsonl, such as `eval/ema/accuracy`."""
    mode: Literal["max", "min"]
    """Whether more or less is better."""

    @property
    def weights(self) -> str:
        """The weights that the metric is measured with."""
        prefix, *rest = self.metric.split("/")
        return rest[0] if prefix.startswith("eval") and len(rest) > 1 else "raw"

    def score(self, record: Mapping[str, Any]) -> float | None:
        """Returns the metric so that higher is better, or None where the record has no finite number."""
        value = record.get(self.metric)
        if not isinstance(value, int | float) or not math.isfinite(value):
            return None
        return value if self.mode == "max" else -value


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


class Scores(NamedTuple):
    """The content of a checkpoint's scores.json."""

    metrics: Mapping[str, float]
    eval_sets: Mapping[str, str]
    """A digest of each evaluation set, by the prefix of its metrics."""

    def write(self, folder: StepDir) -> None:
        files.replace(folder.scores_file, json.dumps(self._asdict()))


class Scoreboard:
    """The scores of a run's checkpoints. Two are compared only if they were measured on the same evaluation set."""

    def __init__(self, rundir: RunDir, config: BestConfig | None, run: RunInfo) -> None:
        """`run` describes the run as it is now. Without `config`, no step is best, and nothing is read."""
        self._rundir = rundir
        self._config = config
        self._run = run
        self._eval_sets = {prefix: fingerprint["digest"] for prefix, fingerprint in run.eval_sets.items()}
        self._scores: dict[int, Scores] = {}
        self._unscored: set[int] = set()
        self.upgraded: dict[int, Scores] = {}
        """The scores that were found elsewhere than in scores.json. The run that holds the lock stores them there."""
        for step in rundir.checkpoints.steps() if config else ():
            self._load(rundir.checkpoints.at(step))

    def add(self, step: int, metrics: Mapping[str, Any]) -> bool:
        """Takes in the metrics of a step, and returns whether it is the best so far."""
        if not metrics:
            return False
        self._scores = {best: self._scores[best] for best in self._best_by_set().values()}
        self._scores[step] = Scores(_finite_numbers(metrics), self._eval_sets)
        return self.best_step() == step

    def scores(self, step: int) -> Scores:
        """Returns the scores of the step that was added last. They are empty for a later one."""
        return self._scores.get(step, Scores({}, self._eval_sets))

    def best_step(self) -> int | None:
        """Returns the best step on the present evaluation set."""
        return self._best_by_set().get(self._deciding_set(self._eval_sets))

    def steps_to_keep(self) -> set[int]:
        """Returns the best step on each evaluation set that the run has had, and any step whose scores are unknown."""
        return {*self._best_by_set().values(), *self._unscored}

    def _best_by_set(self) -> dict[str | None, int]:
        """Returns the best step by the digest of its evaluation set. The earliest step wins among equals."""
        best: dict[str | None, tuple[float, int]] = {}
        for step, scores in sorted(self._scores.items()):
            value = self._config.score(scores.metrics) if self._config else None
            eval_set = self._deciding_set(scores.eval_sets)
            if value is not None and (eval_set not in best or value > best[eval_set][0]):
                best[eval_set] = value, step
        return {eval_set: step for eval_set, (_, step) in best.items()}

    def _deciding_set(self, digests: Mapping[str, str]) -> str | None:
        """Returns the digest of the set that the metric is measured on."""
        return digests.get(self._config.metric.partition("/")[0]) if self._config else None

    def _load(self, folder: StepDir) -> None:
        try:
            read_array_manifest(folder)
            scores = checkpoints.reading(folder.path, "scores", lambda: self._read(folder))
        except Damaged as damage:
            scores = None
            if folder.step in self._rundir.checkpoints.steps():  # Otherwise a live run has just removed it.
                warn(f"{folder} is damaged, so it cannot count as the best checkpoint: {damage}.")
        if scores:
            self._scores[folder.step] = scores
        else:
            self._unscored.add(folder.step)

    def _read(self, folder: StepDir) -> Scores | None:
        if folder.scores_file.exists() or not upgrade.predates_scores_file(folder.manifest_file):
            return Scores(**json.loads(folder.scores_file.read_bytes()))
        found = upgrade.scores(folder.manifest_file, self._rundir.metrics_file, self._run.config, self._eval_sets)
        if found:
            metrics, eval_sets = found
            self.upgraded[folder.step] = Scores(_finite_numbers(metrics), eval_sets)
        return self.upgraded.get(folder.step)


@dataclasses.dataclass(frozen=True)
class _Save:
    folder: StepDir
    manifest: ArrayManifest
    arrays: dict[str, Any]
    scores: Scores | None = None
    """A checkpoint has them. A snapshot and the frozen parameters do not."""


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
        self._upload_logs = upload_logs
        self._writer = for_orbax.Writer(rundir.path)
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "elf-save")
        self._commits: collections.deque[concurrent.futures.Future[None]] = collections.deque()
        for old_step, scores in scoreboard.upgraded.items():
            with contextlib.suppress(OSError):  # The next start finds them again.
                scores.write(rundir.checkpoints.at(old_step))

    def add_scores(self, step: int, metrics: Mapping[str, Any]) -> bool:
        """Takes in the metrics of a step that can still be saved, and returns whether it is the best so far."""
        is_best = self._scoreboard.add(step, metrics)
        # The step is saved already if a stop has put its evaluation off.
        if metrics and step == self.step and distributed.is_primary():
            self.wait()
            folder = self._rundir.checkpoints.at(step)
            with self._saving(folder):
                self._scoreboard.scores(step).write(folder)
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
        manifest = dataclasses.replace(manifest, milestone=self._is_milestone(step))
        self._enqueue(_Save(self._rundir.checkpoints.at(step), manifest, dict(arrays), self._scoreboard.scores(step)))
        self.step = step

    def save_snapshot(self, step: int, averages: Mapping[str, Any]) -> None:
        self._enqueue(_Save(self._rundir.snapshots.at(step), ArrayManifest(step=step), dict(averages)))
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
        if not self._has_failed and distributed.is_primary():
            with self._saving(self._rundir.checkpoints.at(self.step)):
                self._remove_old(self._scoreboard.steps_to_keep(), self._steps_to_go_back_to)

    def close(self) -> None:
        self._thread.shutdown(wait=not self._commits)

    def _save_frozen_once(self, step: int, arrays: dict[str, Any]) -> None:
        self._wait_for_earlier(step)
        stored = self._frozen if self._frozen and self._frozen.names == arrays.keys() else None
        if stored and distributed.broadcast(distributed.is_primary() and self._frozen_still_opens(stored.step, step)):
            return
        folder = self._rundir.frozen.at(step)
        with self._explaining(folder):
            self._frozen_described = checkpoints.describe(arrays)
        self._frozen = FrozenArrays(step, frozenset(arrays))
        self._enqueue(_Save(folder, ArrayManifest(step=step), arrays))

    def _frozen_still_opens(self, frozen_step: int, step: int) -> bool:
        """Without them no checkpoint is of any use, and while the run lives it can store them again."""
        folder = self._rundir.frozen.at(frozen_step)
        with self._saving(self._rundir.checkpoints.at(step)):
            try:
                checkpoints.check_opens(folder)
                return True
            except Damaged as damage:
                problem = f"{folder} is damaged: {damage}."
        warn(f"{problem} The frozen parameters are stored again, for the checkpoints from step {step} on.")
        return False

    def _wait_for_earlier(self, step: int) -> None:
        """The host holds the arrays of one step at most, but the saves of one step need not wait for each other."""
        if distributed.is_multihost() or step != self._enqueued_step:
            self.wait()

    def _enqueue(self, save: _Save) -> None:
        self._wait_for_earlier(save.folder.step)
        self._enqueued_step = save.folder.step
        if self._has_failed:
            return
        if distributed.is_multihost():
            # No host has whole arrays, so the devices compute the checksums. Only this thread may ask that of them.
            self._start_write(save)
            save.arrays.clear()  # Orbax has its own copy now.
        else:
            with self._explaining(save.folder):
                save.arrays.update(_copy(save.arrays, self._step_bytes))
        # What to keep is settled now, so that it does not depend on how long the save takes.
        remove_old = functools.partial(self._remove_old, self._scoreboard.steps_to_keep(), self._steps_to_go_back_to)
        self._commits.append(self._thread.submit(self._commit, save, remove_old))
        self._thread.submit(malloc.release_unused)  # The host's copy is dropped by then.

    def _start_write(self, save: _Save) -> None:
        with self._saving(save.folder):
            # The step itself guards the model's other collections, where a mask may hold infinities.
            prefixes = ("raw/params/", "optimizer/")
            learned = {name: array for name, array in save.arrays.items() if name.startswith(prefixes)}
            if bad := not_finite(learned):
                raise FloatingPointError(
                    f"an update left values that are not finite in {listing(bad, 3)}. Lower the learning rate"
                )
            before_commit = functools.partial(self._before_commit, save.folder, save.scores)
            checkpoints.write(self._writer, save.folder, save.manifest, save.arrays, before_commit)

    def _before_commit(self, folder: StepDir, scores: Scores | None) -> None:
        """A checkpoint is never without its scores, and never ahead of the logs."""
        if scores:
            scores.write(folder.while_saving())
        self._upload_logs()

    def _commit(self, save: _Save, remove_old: Callable[[], None]) -> None:
        if self._has_failed:
            return
        folder = save.folder
        if not distributed.is_multihost():
            with self._explaining(folder):
                save.arrays.update(to_host(save.arrays))  # The devices get their memory back.
            self._start_write(save)
        with self._saving(folder):
            self._writer.wait()
        if distributed.is_primary():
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
        except (Damaged, ConfigError):  # A checkpoint that cannot be read may still be of use.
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
            with for_orbax.without_repeated_errors():
                yield
        except Exception as error:  # Orbax raises every kind.
            self._has_failed = True
            self._check_owner()
            earlier = []
            with contextlib.suppress(ConfigError):
                earlier = [step for step in self._rundir.checkpoints.steps() if step < folder.step]
            kept = f" The checkpoint of step {earlier[-1]} is kept." if earlier else ""
            cause = access.explain(error).rstrip(".")
            kind = NotFiniteError if isinstance(error, FloatingPointError) else RunError
            raise kind(f"Saving {folder} failed: {cause}.{kept} Fix that, and run again to resume.") from None


def goal_of(run: RunInfo) -> BestConfig | None:
    """Returns what decides which checkpoint of a stored run is the best."""
    section = run.config["checkpoint"]["best"] or run.config.get("stop")
    return BestConfig(metric=section["metric"], mode=section["mode"]) if section else None


def _copy(arrays: Mapping[str, Any], step_bytes: int) -> dict[str, Any]:
    """Returns a save's own copy of the arrays. The loop waits for it, since the next step overwrites the state.

    The copy stays on the devices if they have room beside the step, since that is faster. Else it goes to the host.
    """
    on_devices = {name: array for name, array in arrays.items() if isinstance(array, jax.Array)}
    needed = bytes_on_device(on_devices) + step_bytes
    devices = {device for array in on_devices.values() for device in array.devices()}
    if any(needed > _free_bytes(device) for device in devices):
        return dict(jax.device_get(arrays))
    shardings = {name: array.sharding for name, array in on_devices.items()}
    return dict(arrays) | jax.device_put(on_devices, shardings, may_alias=False)


def _free_bytes(device: Any) -> float:
    """A CPU device reports none, and its copy to the host is free anyway."""
    statistics = device.memory_stats() or {}
    return float(_USABLE_MEMORY_SHARE * statistics.get("bytes_limit", 0) - statistics.get("bytes_in_use", 0))


def _finite_numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    scores = {name: value for name, value in metrics.items() if name.startswith(("train/", "eval"))}
    return {name: value for name, value in scores.items() if isinstance(value, int | float) and math.isfinite(value)}
