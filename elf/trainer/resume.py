"""What a run takes over from the checkpoint that it starts at, and how it differs from the run that saved it."""

import dataclasses
import functools
from typing import Any

from elf import console
from elf.cluster import hosts
from elf.config.imports import keywords
from elf.config.schema import Section, show
from elf.diagnostics import changes
from elf.diagnostics.changes import Change
from elf.diagnostics.fingerprints import Match
from elf.errors import ConfigError, on_all_hosts, warn
from elf.meters import MetricAccumulator
from elf.monitor.divergence import Divergence
from elf.rundir import records, upgrade
from elf.rundir.directory import RunDir
from elf.rundir.manifest import Manifest
from elf.step.guard import GuardState
from elf.step.spikes import Levels
from elf.step.state import TrainState
from elf.storage import retries
from elf.task import hook
from elf.trainer import checking, probe
from elf.trainer.build import Job
from elf.trainer.config import Config
from elf.trainer.early_stopping import EarlyStopping
from elf.trainer.probe import Prober

# A finished run makes no step, so it would give its old weights back for other values of these sections.
_TRAINING_SECTIONS = ("optimizer", "phases", "ema", "lora")


def config_changes(job: Job, manifest: Manifest) -> dict[str, list[Any]]:
    defaults = Config.model_construct().plain()
    for key, section in job.config:
        if isinstance(section, Section) and defaults.get(key) is None:  # It is switched off by default.
            defaults[key] = section.model_construct().plain()
    if type(job.task).__module__.startswith("elf.recipes."):
        defaults["task"] = {name: parameter.default for name, parameter in keywords(type(job.task)).items()}
    return changes.of_config(manifest.run, job.info, defaults)


def checked(job: Job, manifest: Manifest, program: Any, state: TrainState) -> tuple[Job, TrainState]:
    """Refuses a task that is not the checkpoint's, unless changes are accepted. Every host must call this.

    It returns the job with all of its changes, and the state, whose buffers the probe may have taken.
    """
    prober = Prober(job, manifest, program, state)
    job = compared(job, manifest, prober)
    if not job.accepts_changes:
        _refuse_if_finished_otherwise(job, manifest)
        checking.refuse(job.comparison.changes, manifest, is_resume=job.is_resume)
    if not (job.is_resume and (job.comparison.changes or job.comparison.corrections)):
        return job, prober.state
    info = dataclasses.replace(job.info, kept_steps=[*job.info.kept_steps, manifest.step])
    if any(not change.name.startswith("train/") for change in job.comparison.changes):
        # Another loss gives other scores on the same examples, so each set now counts as a new one.
        eval_sets = {prefix: eval_set.copy() for prefix, eval_set in info.eval_sets.items()}
        for eval_set in eval_sets.values():
            eval_set["digest"] += f"@{manifest.step}"
        info = dataclasses.replace(info, eval_sets=eval_sets)
    return dataclasses.replace(job, info=info), prober.state


def compared(job: Job, manifest: Manifest, prober: Prober | None) -> Job:
    """Returns the job with any change of its constants, and any that the probe finds."""
    then, comparison = manifest.run, job.comparison
    found = [*comparison.changes, *changes.of_constants(then, job.info)]
    corrections = list(comparison.corrections)
    has_same_batch = then.config["batch_size"] == job.config.batch_size and bool(
        comparison.has_same_examples or corrections
    )
    if prober and has_same_batch and not found:
        is_affected = bool(job.learner.objective.frozen_state) or job.feed.loader.global_generators.are_used
        is_corrected = upgrade.may_compute_otherwise(then.version, then.config, is_affected=is_affected)
        (corrections if is_corrected else found).extend(_of_loss(job, manifest, prober))
    return dataclasses.replace(job, comparison=dataclasses.replace(comparison, changes=found, corrections=corrections))


def _of_loss(job: Job, manifest: Manifest, prober: Prober) -> list[Change]:
    try:
        difference = prober.difference(is_data_rounded=job.comparison.has(Match.ROUNDED))
    except probe.CannotTellError as reason:
        doubt = f"elf cannot tell whether the model and the loss are still the same, since {reason}."
        if job.accepts_changes:
            return [Change("loss", None, None, doubt)]
        console.say(doubt)
        return []
    if prober.is_random or job.comparison.has(Match.RANDOM):
        warn(
            "the training examples are other ones each time that they are read, so the resume is not exact. "
            "Draw random numbers from the `rng` of the task's `transform`."
        )
    if not difference:
        return []
    parts = ["the model", *(f"the task's `{name}`" for name in ("transform", "constants") if hook(job.task, name))]
    problem = (
        f"{', '.join(parts)} or the loss is not the one that this run had before: "
        f"on the batch of step {manifest.step}, {probe.describe(*difference)}."
    )
    return [Change("loss", *difference, problem)]


def _refuse_if_finished_otherwise(job: Job, manifest: Manifest) -> None:
    if not job.is_resume or job.comparison.changes or job.triggers.stop > manifest.step:
        return
    if manifest.step < job.timeline.total_steps and not job.config.stop:  # It is only told to stop here.
        return
    for key, (before, now) in config_changes(job, manifest).items():
        if key.partition(".")[0] in _TRAINING_SECTIONS:
            problem = (
                f"this run is finished, and its weights were trained with {show(before)}, not {show(now)}. "
                "Use a new workdir, or raise `steps` to train on with the new value."
            )
            raise on_all_hosts(ConfigError(problem, key))


def history_entry(job: Job, manifest: Manifest) -> dict[str, list[Any]]:
    """Returns [before, now] for each key of the config that has changed, and for each change that it does not show."""
    others = [*job.comparison.changes, *job.comparison.corrections, *changed_eval_sets(job, manifest)]
    return config_changes(job, manifest) | {change.name: [change.before, change.now] for change in others}


def changed_eval_sets(job: Job, manifest: Manifest) -> list[Change]:
    """Returns the evaluation sets whose examples have changed."""
    found = changes.of_eval_sets(manifest.run, job.info)
    return [change for change in found if change.now != f"{change.before}@{manifest.step}"]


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
