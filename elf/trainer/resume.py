"""What a run takes over from the checkpoint that it starts at, and how it differs from the run that saved it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from elf.cluster import hosts
from elf.config.imports import keywords
from elf.config.schema import Section
from elf.diagnostics import changes
from elf.diagnostics.changes import Change
from elf.meters import MetricAccumulator
from elf.monitor.divergence import Divergence
from elf.rundir import records
from elf.rundir.directory import RunDir
from elf.rundir.manifest import Manifest, RunInfo
from elf.step.guard import GuardState
from elf.step.spikes import Levels
from elf.storage import retries
from elf.trainer.build import Job
from elf.trainer.config import Config
from elf.trainer.early_stopping import EarlyStopping


@dataclasses.dataclass(frozen=True)
class Differences:
    """How a resumed run differs from the one that saved its checkpoint."""

    config: Mapping[str, list[Any]] = dataclasses.field(default_factory=dict)
    """[before, now] by dotted key."""
    others: Sequence[Change] = ()

    def by_key(self) -> dict[str, list[Any]]:
        return {**self.config, **{change.key: [change.before, change.now] for change in self.others}}

    def include(self, *keys: str) -> bool:
        return not self.by_key().keys().isdisjoint(keys)


def config_changes(job: Job, manifest: Manifest) -> dict[str, list[Any]]:
    defaults = Config.model_construct().plain()
    for key, section in job.config:
        if isinstance(section, Section) and defaults.get(key) is None:  # It is switched off by default.
            defaults[key] = section.model_construct().plain()
    if type(job.task).__module__.startswith("elf.recipes."):
        defaults["task"] = {name: parameter.default for name, parameter in keywords(type(job.task)).items()}
    return changes.of_config(manifest.run, job.info, defaults)


def compare(job: Job, manifest: Manifest, probe: Callable[[], Sequence[float] | None]) -> Differences:
    """Compares the job with its own checkpoint. Every host must call this, since `probe` runs a step."""
    then, now = manifest.run, job.info
    config = config_changes(job, manifest)
    others = [*job.data_changes, *changes.of_eval_sets(then, now), *changes.of_constants(then, now)]
    if manifest.step < job.triggers.stop:  # The rest matters only to steps that are still to be made.
        if not job.data_changes:
            others += changes.of_transform(then, now, job.feed.loader)
        others += changes.of_loss(manifest, now, list(config), job.learner.loss_fingerprint, probe)
        others += changes.of_release(then, now, job.task)
    return Differences(config, others)


def continued_accumulator(job: Job, manifest: Manifest | None, last_logged_step: int) -> MetricAccumulator:
    """Returns the checkpoint's sums, with those of its pending records that the run's log still lacks."""
    if not manifest:
        return MetricAccumulator()
    stored = manifest.accumulator
    pending = [record for record in stored.pending if job.is_resume and record.step > last_logged_step]
    accumulator = dataclasses.replace(stored, pending=tuple(pending))
    was_shortened_to_end_here = last_logged_step < manifest.step == job.timeline.total_steps
    if was_shortened_to_end_here and not accumulator.is_pending(manifest.step):
        return accumulator.with_pending_record(ends_window=True)
    return accumulator


def continued_guard(job: Job, manifest: Manifest | None) -> GuardState:
    """Returns the guard's stored state. A fork with another loss or other data has to learn its own level."""
    guard = job.learner.train_step.guard
    if not manifest:
        return guard.initial_state(0)
    levels = None
    if manifest.levels and (job.is_resume or _loss_and_data(manifest.run) == _loss_and_data(job.info)):
        levels = Levels.from_json(manifest.levels)
    not_finite_steps = manifest.health["not_finite_steps"] if manifest.health else ()
    return guard.initial_state(manifest.accumulator.streak, levels, not_finite_steps)


def continued_early_stopping(job: Job, manifest: Manifest | None, rundir: RunDir) -> EarlyStopping:
    """Returns the stored count of evaluations, as long as their scores can be compared with those to come."""
    stop = job.config.stop
    if not (stop and manifest and job.is_resume):
        return EarlyStopping(stop)
    eval_set, _, _ = stop.metric.partition("/")
    if any(change.key == f"{eval_set}/examples" for change in changes.of_eval_sets(manifest.run, job.info)):
        return EarlyStopping(stop)
    early_stopping = EarlyStopping(stop, manifest.patience)
    if manifest.accumulator.is_pending(manifest.step):  # A stop put its evaluation off, so only the log can have that.
        log = rundir.metrics_file
        find = functools.partial(records.find, log, [manifest.step])
        logged = retries.retrying_any_error(log, find) if hosts.is_primary() else {}
        early_stopping.add(manifest.step, hosts.broadcast(logged.get(manifest.step, {})))
    return early_stopping


def continued_divergence(job: Job, manifest: Manifest | None, differences: Differences) -> Divergence:
    """Returns the detector's stored state, as long as the earlier losses can be compared with those to come."""
    if not manifest:
        return Divergence()
    if job.is_resume:
        is_comparable = not differences.include("loss", "constants", "transform", "version", "data.train")
    else:
        is_comparable = _loss_and_data(manifest.run) == _loss_and_data(job.info)
    return Divergence(**manifest.divergence) if is_comparable else Divergence()


def _loss_and_data(run: RunInfo) -> tuple[Any, ...]:
    return run.loss, run.constants, run.transform, run.data
