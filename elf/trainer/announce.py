"""What a run prints before its first step."""

from collections.abc import Iterator

import jax

from elf import console
from elf.diagnostics import changes, overview
from elf.diagnostics.fingerprints import Match
from elf.errors import listing, warn
from elf.flax_task.task import notes
from elf.optim import schedules
from elf.rundir.directory import RunDir
from elf.rundir.manifest import Manifest
from elf.trainer import check_inputs, data_summary
from elf.trainer.build import Job
from elf.trainer.check_task import changed_eval_sets, config_changes


def show_overview(job: Job) -> None:
    """Prints the parameters, the run's length, and anything about its arithmetic or state that may surprise."""
    config, learner = job.config, job.learner
    device = learner.mesh.devices.flat[0]
    length = overview.describe_length(job.timeline, config.batch_size, job.info.offset)
    lines: list[str | None] = [
        parameter_table(job),
        f"{length} {config.precision} on {learner.mesh.size} x {device.device_kind}.",
        lora_line(job),
        *phase_lines(job),
        *data_summary.lines(job),
    ]
    if config.precision == "float32":
        setting = config.matmul_precision or jax.default_matmul_precision.value
        lines.append(overview.describe_float32_products(device, setting))
    if learner.objective.frozen_state:
        frozen_state = listing(sorted(learner.objective.frozen_state), 3)
        lines.append(f"State of frozen layers, kept as it is: {frozen_state}.")
    if config.guard.skip_steps:
        ranges = [f"{first} to {last}" if last > first else first for first, last in config.guard.skip_steps]
        lines.append(f"guard.skip_steps passes over the data of these steps: {listing(ranges)}.")
    if not job.traced_step:
        lines.append("jax.disable_jit is on, so the steps run eagerly, and slowly.")
    lines += notes(job.task)
    console.say("\n".join(filter(None, lines)))
    overview.warn_if_ema_is_slow(learner.abstract_state._averages, job.timeline.total_steps)


def lora_line(job: Job) -> str | None:
    config, learner = job.config, job.learner
    if not (config.lora and learner.lora):
        return None
    line = f"LoRA of rank {config.lora.rank} adapts {console.count_text(len(learner.lora.adapted), 'weight')}."
    if learner.lora.new_rows:
        line += f" The untrained rows of {', '.join(learner.lora.new_rows)} are trained too."
    if config.init or job.is_resume or learner.initializer.brings_values:
        return line
    return f"{line} They are frozen at random values. To start from trained ones, set init.from."


def phase_lines(job: Job) -> Iterator[str]:
    groups = job.learner.optimizer.grouping.groups
    for phase in job.learner.phases:
        if phase.name:
            left_alone = phase.optimizer.grouping.frozen
            numbers = [number for number, group in enumerate(groups) if group.names[0] not in left_alone]
            when = "every step" if phase.every == 1 else f"one step out of {phase.every}"
            yield f"Phase {phase.name} trains {'groups' if len(numbers) > 1 else 'group'} {listing(numbers)} in {when}."


def parameter_table(job: Job) -> str:
    learner = job.learner
    params = learner.abstract_state.params
    return overview.parameter_table(learner.optimizer.grouping, params, is_sharded=learner.mesh.size > 1)


def show_start(job: Job, manifest: Manifest | None, rundir: RunDir, *, has_ended: bool) -> None:
    """Says where the run starts from, and what has changed since that checkpoint."""
    if manifest and job.is_resume:
        if has_ended or manifest.step == job.timeline.total_steps:
            console.say(f"The run in {rundir} is already finished, at step {manifest.step}.")
        else:
            console.say(f"Resuming from step {manifest.step}.")
        changes.show_config(config_changes(job, manifest))
        _show_comparison(job, manifest)
    else:
        if rundir.history_file.exists():
            console.say(f"The run in {rundir} has no checkpoint, so it starts over.")
        if job.config.init:
            what = f"step {manifest.step}" if manifest else "the weights"
            console.say(f"Starting from {what} of {job.config.init.source}.")
    if manifest and manifest.step < job.triggers.stop:
        if not _has_same_schedule(job, manifest):  # Evaluating one compiles programs, which would slow every restart.
            changes.show_rate(manifest, job.learner.optimizer.grouping.learning_rate)
        changes.show_platform(manifest.run, job.info)


def _show_comparison(job: Job, manifest: Manifest) -> None:
    comparison, kept = job.comparison, f"The checkpoint of step {manifest.step} is kept for good."
    for change in comparison.changes:
        console.say(f"  Accepted: {change.key}{': ' if change.key else ''}{change.problem} {kept}")
    for change in comparison.corrections:
        warn(
            f"{change.problem} elf {manifest.run.version} saved it, so the cause may be one of the corrections in "
            f"elf's changelog, and the run goes on. {kept}"
        )
    if comparison.has(Match.ROUNDED):
        console.say("  The training examples are rounded otherwise here, so the run is the same only to rounding.")
    if check_inputs.is_sampled_only(comparison, job.info):
        console.say("  The training data was not read whole, so only its length and a sample of it were compared.")
    for change in changed_eval_sets(job, manifest):
        warn(change.problem)


def _has_same_schedule(job: Job, manifest: Manifest) -> bool:
    """Returns whether the config alone decides the learning rate's schedule, and is that of the checkpoint."""
    rate = job.learner.optimizer.grouping.learning_rate
    is_from_config = schedules.is_built_in(rate) and not job.config.optimizer.modifiers
    return is_from_config and job.is_resume and not config_changes(job, manifest)
