"""Gives a job its state at a step: from a checkpoint, from other weights, or from the seed. It writes nothing.

What a run does with its checkpoint, once that is restored: it checks the task, and takes over the parts' states.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Mapping
from typing import Any

import jax

from elf import console
from elf.cluster import distributed
from elf.config.schema import show
from elf.data.comparing import Match
from elf.errors import ConfigError, on_all_hosts, under, warn
from elf.optim import schedules
from elf.rundir import checkpoints, records, upgrade, weights
from elf.rundir.directory import RunDir, StepDir
from elf.rundir.manifest import Manifest, RunInfo, read_manifest, read_on_all_hosts
from elf.rundir.warm_start import warm_start
from elf.step.state import TrainState
from elf.storage import access
from elf.task import hook
from elf.trainer import changes, log, probe, state_arrays
from elf.trainer.build import Job, check_fit, read_starting_checkpoint
from elf.trainer.changes import Change, Comparison
from elf.trainer.health import EarlyStopping
from elf.trainer.probe import Prober


@dataclasses.dataclass(frozen=True)
class Restored:
    state: TrainState
    manifest: Manifest | None = None
    """The manifest of the checkpoint that the state comes from, if it comes from one."""
    damaged: Mapping[int, str] = dataclasses.field(default_factory=dict)
    """What is wrong with each newer checkpoint of the run, by step."""

    @property
    def step(self) -> int:
        return self.manifest.step if self.manifest else 0


def restore(
    job: Job, rundir: RunDir, step: int | None = None, *, initial_weights: Mapping[str, Any] | None = None
) -> Restored:
    """Returns the state at a saved step, or by default at the newest good one. Every host must call this.

    Step 0 stands for the state that the run began with, which is also the default for a run without a checkpoint.
    `initial_weights` are those of `read_initial_weights`, for a caller that has read them already.
    """
    if step:
        return weights.read_step(rundir.path, step, functools.partial(read_checkpoint, job, is_own=True))
    is_own = step is None and bool(rundir.checkpoints.steps())
    read = functools.partial(read_checkpoint, job, is_own=is_own)
    restored, damaged = read_starting_checkpoint(job.config, rundir, read, is_resume=is_own)
    if restored:
        return dataclasses.replace(restored, damaged=damaged)
    if initial_weights is None:
        initial_weights = read_initial_weights(job)
    return Restored(job.learner.initial_state(initial_weights))


def read_initial_weights(job: Job) -> dict[str, Any]:
    """Returns the arrays that a new run takes from `init` and from a pretrained model. A fork takes none."""
    if job.config.init and job.config.init.state == "all":
        return {}
    given = read_warm_start(job)
    return given | job.learner.initializer.read_pretrained(unless=given)


def read_warm_start(job: Job) -> dict[str, Any]:
    """Returns the arrays of a warm start, checked against the model. It is empty for any other start."""
    init, learner = job.config.init, job.learner
    if init and init.state == "all":
        return {}
    given = {}
    if init:
        with under("init"):
            shapes, frozen_state = learner.initializer.shapes, learner.objective.frozen_state
            given = warm_start(init, shapes, learner.task_parameters, frozen_state)
    learner.check_lora_base(given)
    return given


def read_checkpoint(job: Job, folder: StepDir, *, is_own: bool) -> Restored:
    """Reads a checkpoint of this run, or one that it is forked from, straight to where the step needs each array."""
    learner = job.learner
    manifest = read_on_all_hosts(folder.path, distributed.all_gather, lambda: read_manifest(folder), same_files=True)
    shardings = check_fit(manifest, learner, is_resume=is_own)
    arrays = checkpoints.read_arrays(folder, manifest, shardings, distributed.all_gather)
    state = state_arrays.from_arrays(arrays, manifest, learner.abstract_state, learner.optimizer.grouping)
    if not is_own:  # A fork has its own seed.
        make_key = jax.jit(jax.random.key, out_shardings=learner.abstract_state.dropout_rng.sharding)
        state = state.replace(dropout_rng=make_key(job.config.seed))
    return Restored(state, manifest)


# A finished run makes no step, so it would give its old weights back for other values of these sections.
_TRAINING_SECTIONS = ("optimizer", "phases", "ema", "lora")


def compare_task(job: Job, info: RunInfo, comparison: Comparison, prober: Prober | None) -> Comparison:
    """Returns the comparison with any change of the constants, and any that the probe finds.

    `info` has the digest of the constants. Every host must call this.
    """
    assert comparison.checkpoint
    then = comparison.checkpoint.run
    found = [*comparison.changes, *changes.of_constants(then, info)]
    corrections = list(comparison.corrections)
    has_same_examples = comparison.has_same_examples or corrections
    has_same_batch = has_same_examples and then.config["batch_size"] == job.config.batch_size
    if prober and has_same_batch and not found:
        is_affected = bool(job.learner.objective.frozen_state) or job.inputs.train.uses_global_generators
        is_corrected = upgrade.may_compute_otherwise(then.version, then.config, is_affected=is_affected)
        (corrections if is_corrected else found).extend(_of_loss(job, comparison, comparison.checkpoint.step, prober))
    return dataclasses.replace(comparison, changes=found, corrections=corrections)


def refuse_changes(job: Job, comparison: Comparison, *, is_finished: bool) -> None:
    """Refuses another task, and a finished run whose weights would have been trained otherwise."""
    if job.accepts_changes:
        return
    changes.refuse(comparison)
    if not (is_finished and comparison.is_resume):
        return
    for key, (before, now) in config_changes(job, comparison).items():
        if key.partition(".")[0] in _TRAINING_SECTIONS:
            problem = (
                f"this run is finished, and its weights were trained with {show(before)}, not {show(now)}. "
                "Use a new workdir, or raise `steps` to train on with the new value."
            )
            raise on_all_hosts(ConfigError(problem, key))


def with_accepted_changes(info: RunInfo, comparison: Comparison) -> RunInfo:
    """Returns what the checkpoints to come say of the run. The one from before a change is kept for good."""
    info = dataclasses.replace(info, eval_sets=comparison.eval_sets)
    if not (comparison.checkpoint and comparison.is_resume and (comparison.changes or comparison.corrections)):
        return info
    step = comparison.checkpoint.step
    info = dataclasses.replace(info, kept_steps=[*info.kept_steps, step])
    if not _has_other_scores(comparison):
        return info
    renamed = {prefix: {**each, "digest": f"{each['digest']}@{step}"} for prefix, each in info.eval_sets.items()}
    return dataclasses.replace(info, eval_sets=renamed)


def config_changes(job: Job, comparison: Comparison) -> dict[str, list[Any]]:
    """Returns [before, now] for each key of the config that has changed since the checkpoint."""
    assert comparison.checkpoint
    return changes.of_config(comparison.checkpoint.run, job.info, changes.default_config(job.config, job.info))


def history_entry(job: Job, comparison: Comparison) -> dict[str, list[Any]]:
    """Returns a resume's `config_changes`, and [before, now] for each change that the config does not show."""
    if not comparison.is_resume:
        return {}
    others = [*comparison.changes, *comparison.corrections, *comparison.changed_eval_sets]
    return config_changes(job, comparison) | {change.name: [change.before, change.now] for change in others}


def state_dicts(job: Job, comparison: Comparison, rundir: RunDir, *, has_steps: bool) -> dict[str, Any]:
    """Returns the state that each part goes on from, by its name. A part that has none starts anew."""
    counts_anew = has_steps and _has_other_scores(comparison)
    count = None if counts_anew else early_stopping(job, comparison, rundir).state_dict()
    states = carried_over(comparison) | {"early_stopping": count}
    return {name: state for name, state in states.items() if state is not None}


def carried_over(comparison: Comparison) -> dict[str, Any]:
    """Returns the checkpoint's states, without what they know of losses that those to come cannot be compared with."""
    states = dict(comparison.checkpoint.state_dicts) if comparison.checkpoint else {}
    states["data"] = comparison.data_state
    if not comparison.has_same_loss:
        states.pop("divergence", None)
    if "guard" in states and not (comparison.is_resume or comparison.has_same_loss):
        states["guard"] = states["guard"] | {"levels": None}
    return states


def early_stopping(job: Job, comparison: Comparison, rundir: RunDir) -> EarlyStopping:
    """Returns the run's count of evaluations up to its checkpoint. Every host must call this."""
    stop, checkpoint = job.config.stop, comparison.checkpoint
    counter = EarlyStopping(stop)
    if not (stop and checkpoint and comparison.is_resume):
        return counter
    eval_set, _, _ = stop.metric.partition("/")
    if any(change.name == f"{eval_set}/examples" for change in comparison.changed_eval_sets):
        return counter
    if state := checkpoint.state_dicts.get("early_stopping"):
        counter.load_state_dict(state)
    if log.saved_sums(checkpoint).is_pending(checkpoint.step):  # A stop put its evaluation off. The log may have it.
        find = functools.partial(records.find, rundir.metrics_file, [checkpoint.step])
        logged = access.retrying_any_error(rundir.metrics_file, find) if distributed.is_primary() else {}
        counter.add(checkpoint.step, distributed.broadcast(logged.get(checkpoint.step, {})))
    return counter


def show_start(job: Job, comparison: Comparison, rundir: RunDir, steps: range, *, is_finished: bool) -> None:
    """Says where the run starts from, and what has changed since that checkpoint."""
    checkpoint = comparison.checkpoint
    if checkpoint and comparison.is_resume:
        finished = f"The run in {rundir} is already finished, at step {steps.start}."
        console.say(finished if is_finished else f"Resuming from step {steps.start}.")
        _show_changes(job, comparison, checkpoint)
    else:
        if rundir.history_file.exists():
            console.say(f"The run in {rundir} has no checkpoint, so it starts over.")
        if job.config.init:
            what = f"step {steps.start}" if checkpoint else "the weights"
            console.say(f"Starting from {what} of {job.config.init.source}.")
    if not (checkpoint and steps):
        return
    _show_jump_in_learning_rate(job, comparison, checkpoint)
    if moved := changes.differences(checkpoint.run.platform, job.info.platform):
        listed = ", ".join(f"{name}: {old} -> {new}" for name, (old, new) in moved.items())
        console.say(f"  {listed}. The run goes on the same to rounding, not to the bit.")


def _show_changes(job: Job, comparison: Comparison, checkpoint: Manifest) -> None:
    for key, (old, new) in config_changes(job, comparison).items():
        console.say(f"  {key}: {json.dumps(old, ensure_ascii=False)} -> {json.dumps(new, ensure_ascii=False)}")
    kept = f"The checkpoint of step {checkpoint.step} is kept for good."
    for change in comparison.changes:
        console.say(f"  Accepted: {change.key}{': ' if change.key else ''}{change.problem} {kept}")
    for change in comparison.corrections:
        warn(
            f"{change.problem} elf {checkpoint.run.version} saved it, so the cause may be one of the corrections in "
            f"elf's changelog, and the run goes on. {kept}"
        )
    if Match.ROUNDED in comparison.matches:
        console.say("  The training examples are rounded otherwise here, so the run is the same only to rounding.")
    if comparison.is_sampled_only:
        console.say("  The training data was not read whole, so only its length and a sample of it were compared.")
    for change in comparison.changed_eval_sets:
        warn(change.problem)


def _show_jump_in_learning_rate(job: Job, comparison: Comparison, checkpoint: Manifest) -> None:
    """Says so if the schedule would not have given the learning rate that the checkpoint's last step applied."""
    schedule = job.learner.optimizer.grouping.learning_rate
    is_from_config = schedules.is_built_in(schedule) and not job.config.optimizer.modifiers
    if is_from_config and comparison.is_resume and not config_changes(job, comparison):
        return  # Evaluating a schedule compiles programs, which would slow every restart.
    last, step = log.saved_sums(checkpoint).hyperparameters.get("train/learning_rate"), checkpoint.step
    if last is not None and not math.isclose(last, float(schedules.at(schedule, step - 1)), rel_tol=1e-4):
        console.say(f"  The learning rate jumps from {last:.4g} to {float(schedules.at(schedule, step)):.4g}.")


def _has_other_scores(comparison: Comparison) -> bool:
    """Another loss gives other scores on the same examples, so each evaluation set then counts as a new one."""
    return any(not change.name.startswith("train/") for change in comparison.changes)


def _of_loss(job: Job, comparison: Comparison, step: int, prober: Prober) -> list[Change]:
    try:
        difference = prober.difference(is_data_rounded=Match.ROUNDED in comparison.matches)
    except probe.CannotTellError as reason:
        doubt = f"elf cannot tell whether the model and the loss are still the same, since {reason}."
        if job.accepts_changes:
            return [Change("loss", None, None, doubt)]
        console.say(doubt)
        return []
    if prober.is_random or Match.RANDOM in comparison.matches:
        warn(
            "the training examples are other ones each time that they are read, so the resume is not exact. "
            "Draw random numbers from the `rng` of the task's `transform`."
        )
    if not difference:
        return []
    parts = ["the model", *(f"the task's `{name}`" for name in ("transform", "constants") if hook(job.task, name))]
    problem = (
        f"{', '.join(parts)} or the loss is not the one that this run had before: "
        f"on the batch of step {step}, {probe.describe(*difference)}."
    )
    return [Change("loss", *difference, problem)]
