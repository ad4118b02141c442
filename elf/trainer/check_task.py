"""Completes the check against the checkpoint with what needs the devices: the constants and the probe."""

import dataclasses
from typing import Any

from elf import console
from elf.config.imports import keywords
from elf.config.schema import Section, show
from elf.diagnostics import changes
from elf.diagnostics.changes import Change
from elf.diagnostics.fingerprints import Match
from elf.errors import ConfigError, on_all_hosts, warn
from elf.rundir import upgrade
from elf.rundir.manifest import Manifest
from elf.step.state import TrainState
from elf.task import hook
from elf.trainer import check_inputs, probe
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
        check_inputs.refuse(job.comparison.changes, manifest, is_resume=job.is_resume)
        _refuse_if_finished_otherwise(job, manifest)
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
    has_same_examples = comparison.has_same_examples or corrections
    has_same_batch = has_same_examples and then.config["batch_size"] == job.config.batch_size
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
    has_ended_early = EarlyStopping(job.config.stop, manifest.patience).reason_to_end
    is_finished = job.is_resume and (has_ended_early or manifest.step == job.timeline.total_steps)
    if not is_finished:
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
