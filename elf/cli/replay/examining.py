"""Examines one step of a run: its rows, its parameters, and where any NaN was made."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from elf import console, trees
from elf.cli.replay.rebuilding import Rebuilder, Rebuilt, advance
from elf.cluster.sharding import replicated, to_host
from elf.config.schema import Count, validate
from elf.diagnostics.not_finite import Origin
from elf.errors import under, warn
from elf.meters import Mean, step_means
from elf.rundir import records
from elf.rundir.directory import RunDir
from elf.rundir.starts import Start
from elf.step import debugging
from elf.step.guard import NOT_FINITE, Verdict
from elf.step.loss import ROW_LOSSES
from elf.step.train import Carry
from elf.storage.paths import PathLike
from elf.task import Batch, Task
from elf.trainer import probe, skips
from elf.trainer.build import Job
from elf.trainer.inputs import Arguments
from elf.trainer.norms import Norms
from elf.trainer.triggers import NEVER


class Row(NamedTuple):
    source: str | None
    """The name of its source, in a mixture."""
    index: int  # type: ignore[assignment]
    where: str
    loss: float
    text: str | None


@dataclasses.dataclass(frozen=True)
class Examination:
    step: int
    loss: float
    rows: list[Row]
    phase: str | None
    """The phase whose losses the rows have."""
    parameters: dict[str, dict[str, float]]
    grad_norms_before: dict[str, float]
    """Those that the same weights have on the batch of the step before. There are none in a run's first step."""
    not_finite: Origin | None
    skip_reason: str | None
    checkpoint: int | None
    starts: list[Start]

    def to_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "loss": self.loss,
            "skipped": self.skip_reason,
            "rows": [row._asdict() for row in self.rows],
            "parameters": self.parameters,
            "not_finite": self.not_finite.to_json() if self.not_finite else None,
        }


def replay(workdir: PathLike, step: int, *, task: Task | None = None, train_data: Any = None) -> dict[str, Any]:
    """Makes a run's step again, and returns what happened in it. It changes nothing in the run, which may be live.

    `step` counts from 1. A run whose task or data was passed from Python needs `task` and `train_data` again.

    The result is a dict:

    - `step` and `loss`.
    - `skipped` is the reason why the guard skips the step, or None.
    - `rows` has each row's `source`, `index`, `where`, `loss` and `text`, from the worst row on.
    - `parameters` has each parameter's `norm`, `grad_norm` and `update_norm`, by its name.
    - `not_finite` has the `operation`, `file` and `line` that made the first NaN or infinity, and whether that was in
      the `backward` pass. It is None if the step is finite.
    """
    return examine(RunDir.open(workdir), step, Arguments(task, train_data)).to_dict()


def examine(rundir: RunDir, step: int, arguments: Arguments, overrides: Sequence[tuple[str, str]] = ()) -> Examination:
    with under("step"):
        step = validate(Count, step)
    with contextlib.ExitStack() as stack, debugging.unchecked():
        rebuilt = Rebuilder(rundir, arguments, overrides, stack).before(step)
        job, dispatcher = rebuilt.job, rebuilt.dispatcher
        learner = job.learner
        usual = dispatcher.measure(job.feed.chunk_of_step(step - 1)) if step > 1 else None
        batch = jax.tree.map(lambda column: column[0], job.feed.chunk_of_step(step).batches)
        phase, unreduced = _unreduced_losses(job, Carry(dispatcher.state, dispatcher.guard_state), batch, step)

        norms = Norms(learner, True, NEVER)
        before = norms.copy(dispatcher.state)
        (span,) = advance(dispatcher, step)
        measured = norms.measure(before, dispatcher.state).tolist()
        grad_norms = dict(zip(learner.trainable_names, span.statistics.grad_norms[0].tolist(), strict=True))
        parameters = {
            name: {"norm": _norm(array), "grad_norm": grad_norms[name], "update_norm": update}
            for name, array, (update, _) in zip(norms.names, before, measured, strict=True)
        }
        skip = next(skips.in_span(job, span), None)
        origin = None
        if skip and (skip.verdict in NOT_FINITE or skip.verdict is Verdict.PASSED_OVER):
            origin = learner.find_not_finite(dispatcher.state, batch)
        _warn_if_log_differs(rundir, rebuilt, step, float(span.losses[0]), skip)
        is_first_phase_due = step % learner.phases[0].every == 0
        loss = span.statistics.meters["loss" if is_first_phase_due else f"{phase}/loss"]
        return Examination(
            step=step,
            loss=float(step_means(loss)[0]),
            rows=_rows(job, step, unreduced),
            phase=phase,
            parameters=parameters,
            grad_norms_before=dict(zip(grad_norms, usual.grad_norms.tolist(), strict=True)) if usual else {},
            not_finite=origin,
            skip_reason=skip.reason if skip else None,
            checkpoint=rebuilt.checkpoint,
            starts=rebuilt.starts,
        )


def _norm(array: jax.Array) -> float:
    return float(jax.numpy.linalg.norm(array.ravel()))


def _unreduced_losses(job: Job, carry: Carry, batch: Batch, step: int) -> tuple[str | None, Mean]:
    """Returns the first phase whose loss is not finite, or else the first that is due, and its losses `[B, n]`."""
    learner = job.learner
    train_step = dataclasses.replace(
        learner.train_step, objective=dataclasses.replace(learner.objective, keeps_rows=True)
    )

    def meters_of(carry: Carry, constants: trees.Tree, batch: Batch) -> Any:
        meters = train_step.attempt(carry, constants, batch).findings.meters
        return [(meters[f"{prefix}loss"], meters[prefix + ROW_LOSSES]) for prefix in learner.objective.prefixes]

    with learner.context():
        program = job.config.arithmetic.program(meters_of, learner.mesh, out_shardings=replicated(learner.mesh))
        by_phase = to_host(program(carry, learner.constants.arrays, batch))
    results = zip(learner.phases, by_phase, strict=True)
    phase, (_, unreduced) = min(
        results, key=lambda result: (np.isfinite(result[1][0].total), step % result[0].every > 0)
    )
    return phase.name, unreduced


def _rows(job: Job, step: int, unreduced: Mean) -> list[Row]:
    """Returns the rows from the worst on. Those that are not finite lead, even if they have no weight."""
    loader, size = job.feed.loader, job.config.batch_size
    samples = loader.sampler.sample(loader.offset + (step - 1) * size + np.arange(size))
    rows = []
    for number, index, losses, weights in zip(
        samples.sources.tolist(), samples.indices.tolist(), unreduced.total, unreduced.weight, strict=True
    ):
        counted = np.where(weights != 0, losses, 0).astype(np.float64)
        loss = (counted * weights).sum() / weights.sum() if weights.any() else 0 * losses.sum()
        where, text = loader.readers[number].source.explain(index, counted)
        rows.append(Row(loader.names[number] if loader.names else None, index, where, float(loss), text))
    return sorted(rows, key=lambda row: -row.loss if math.isfinite(row.loss) else -math.inf)


def _warn_if_log_differs(rundir: RunDir, rebuilt: Rebuilt, step: int, loss: float, skip: skips.Skip | None) -> None:
    """The log has the worst loss of each window, and the skipped steps. They show what a fingerprint may miss."""
    losses = rebuilt.losses | {step: loss}
    tolerance = probe.loss_tolerance(is_same_platform=rebuilt.is_same_platform and rebuilt.is_deterministic)
    difference, at = None, step
    if not skip and records.find(rundir.skipped_file, [step]):
        difference = f"the run skipped step {step}, and the replay does not"
    for record in records.read(rundir.metrics_file):
        logged, worst = record.get("train/loss_max"), record.get("train/loss_max_step")
        if worst not in losses or logged is None:
            continue
        if not math.isclose(logged, losses[worst], rel_tol=tolerance, abs_tol=1e-6):
            at = worst
            difference = f"the run logged a loss of {logged:.6g} in step {at}, and the replay has {losses[at]:.6g}"
            break
    if not difference:
        return
    if not rebuilt.is_deterministic and at > min(losses):  # Only the first step starts from the run's own weights.
        console.say(f"This GPU run is not deterministic, so rounding has added up on the way: {difference}.")
        return
    cause = "" if rebuilt.is_same_platform else ", or rounding on these other devices has added up"
    warn(f"{difference}. The task or the data is no longer what the run had{cause}.")
