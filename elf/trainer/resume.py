"""What a run takes over from the checkpoint that it starts at."""

import dataclasses
import functools

from elf.cluster import hosts
from elf.diagnostics import changes
from elf.meters import MetricAccumulator
from elf.monitor.divergence import Divergence
from elf.rundir import records
from elf.rundir.directory import RunDir
from elf.rundir.manifest import Manifest
from elf.step.guard import GuardState
from elf.step.spikes import Levels
from elf.storage import retries
from elf.trainer.build import Job
from elf.trainer.early_stopping import EarlyStopping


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
    if manifest.levels and (job.is_resume or _has_same_loss(job)):
        levels = Levels.from_json(manifest.levels)
    not_finite_steps = manifest.health["not_finite_steps"] if manifest.health else ()
    return guard.initial_state(manifest.accumulator.streak, levels, not_finite_steps)


def continued_early_stopping(job: Job, manifest: Manifest | None, rundir: RunDir) -> EarlyStopping:
    """Returns the stored count of evaluations, as long as their scores can be compared with those to come."""
    stop = job.config.stop
    if not (stop and manifest and job.is_resume):
        return EarlyStopping(stop)
    eval_set, _, _ = stop.metric.partition("/")
    if any(change.name == f"{eval_set}/examples" for change in changes.of_eval_sets(manifest.run, job.info)):
        return EarlyStopping(stop)
    early_stopping = EarlyStopping(stop, manifest.patience)
    if manifest.accumulator.is_pending(manifest.step):  # A stop put its evaluation off, so only the log can have that.
        log = rundir.metrics_file
        find = functools.partial(records.find, log, [manifest.step])
        logged = retries.retrying_any_error(log, find) if hosts.is_primary() else {}
        early_stopping.add(manifest.step, hosts.broadcast(logged.get(manifest.step, {})))
    return early_stopping


def continued_divergence(job: Job, manifest: Manifest | None) -> Divergence:
    """Returns the detector's stored state, as long as the earlier losses can be compared with those to come."""
    return Divergence(**manifest.divergence) if manifest and _has_same_loss(job) else Divergence()


def _has_same_loss(job: Job) -> bool:
    comparison = job.comparison
    has_same_sources = comparison.has_same_examples and len(comparison.sources) == len(job.info.data)
    return has_same_sources and not (comparison.changes or comparison.corrections)
