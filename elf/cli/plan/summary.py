"""What `elf plan` says of a run as a whole: its parameters, length, schedules, FLOPs and disk space."""

from collections.abc import Iterator

import jax

from elf import console, trees
from elf.console import bytes_text
from elf.diagnostics import overview, programs
from elf.optim import schedules
from elf.rundir import posthoc
from elf.trainer import announce, data_summary, state_arrays
from elf.trainer.build import Job

_SHOWN_PROGRESS = (0, 0.01, 0.05, 0.25, 0.5, 0.75, 0.9, 1)


def lines(job: Job) -> Iterator[str]:
    mesh = " x ".join(f"{axis} {size}" for axis, size in job.learner.mesh.shape.items())
    yield announce.parameter_table(job)
    length = overview.describe_length(job.timeline, job.config.batch_size, job.info.offset)
    yield f"{length} {job.config.precision} on a mesh of {mesh}."
    yield from filter(None, [announce.lora_line(job)])
    yield from announce.phase_lines(job)
    yield from data_summary.lines(job)
    yield from data_summary.marked_example(job)
    if job.is_resume:
        yield f"It would resume from step {job.expected_step:,}."
    yield "\n" + _schedule_table(job)
    yield from _flop_lines(job)
    yield from _disk_lines(job)


def _schedule_table(job: Job) -> str:
    """Returns the learning rate, every other schedule and each EMA's decay, at a few steps."""
    steps = sorted({round(progress * (job.timeline.total_steps - 1)) for progress in _SHOWN_PROGRESS})
    hyperparameters = job.learner.optimizer.logged
    rates = [value for name, value in hyperparameters.items() if name.startswith("train/")]
    rows = []
    for name, value in hyperparameters.items():
        if name.startswith("train/") or (callable(value) and value not in rates):
            rows.append([name.removeprefix("train/"), *(f"{float(schedules.at(value, step)):.4g}" for step in steps)])
    for average in job.learner.abstract_state._averages:
        if average.name not in posthoc.TRACKED:
            rows.append([f"{average.name} decay", *(f"{1 - float(average.share(step)):.6g}" for step in steps)])
    return console.table(["step", *(f"{step + 1:,}" for step in steps)], rows)


def _flop_lines(job: Job) -> Iterator[str]:
    flops = programs.count_flops(job.traced_step.jaxpr)
    total = flops.total()
    kinds = {"the model": programs.MODEL, "rematerialisation": programs.RECOMPUTED, "the optimizer": programs.OPTIMIZER}
    yield f"\nFLOPs a step, on all devices, in products, convolutions and kernels: {total:.4g}"
    yield "  " + ", ".join(f"{label} {flops[kind]:.4g}" for label, kind in kinds.items() if flops[kind])
    yield f"  {total / job.config.batch_size:.4g} an example, and {total * job.timeline.total_steps:.4g} in all."


def _disk_lines(job: Job) -> Iterator[str]:
    config, triggers, state = job.config.checkpoint, job.triggers, job.learner.abstract_state
    newest = min(config.keep or job.timeline.total_steps, triggers.save.count())
    being_written = 1  # An old checkpoint is removed only once the next one is safe.
    best = 1 if job.config.best else 0
    milestones = triggers.milestone.count() - 1  # The last step is already among the newest.
    count = newest + being_written + best + milestones
    grouping = job.learner.optimizer.grouping
    frozen = _total_bytes([array for name, array in trees.flatten(state.params).items() if name in grouping.frozen])
    size = _total_bytes(state) - frozen
    yield f"\nA checkpoint takes {bytes_text(size)}. About {count:,} at once take {bytes_text(count * size)}."
    if frozen:
        yield f"The frozen parameters take {bytes_text(frozen)}, and are stored once."
    if count := triggers.snapshot.count():
        size = _total_bytes(state_arrays.to_snapshot(state))
        yield f"A post-hoc EMA snapshot takes {bytes_text(size)}. All {count:,} take {bytes_text(count * size)}."


def _total_bytes(tree: trees.Tree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))
