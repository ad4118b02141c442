"""The training loop."""

import dataclasses
from collections.abc import Generator

import numpy as np

from elf.errors import RunError, during, warn
from elf.monitor import meters
from elf.monitor.writers import Metrics
from elf.run import stored
from elf.run.assemble import Run
from elf.run.evaluation import summarized
from elf.run.stepper import Span
from elf.step.state import TrainState


@dataclasses.dataclass(frozen=True)
class Record:
    step: int
    state: TrainState
    """Valid until the next record."""
    metrics: Metrics


def loop(run: Run, *, hooked: bool) -> Generator[Record, None, None]:
    """Trains to the calendar's stop. Only a `hooked` loop yields, since that makes the device wait at log steps."""
    stepper, calendar = run.stepper, run.calendar
    metrics = _catch_up(run)
    while True:
        if hooked and metrics:
            yield Record(stepper.step, stepper.state, metrics)
        if stepper.step >= calendar.stop:
            return
        stepper.dispatch(until=calendar.next_after(stepper.step))
        pause = calendar.needs_state(stepper.step) or (hooked and stepper.step in calendar.log)
        metrics = {}
        for span in stepper.finished(wait=pause):
            _count(run, span)
            metrics = _report(run, span.end)
        if stepper.step in calendar.save:
            _save(run)


def finish(run: Run) -> None:
    """However the loop ended: takes in the steps still on the device, and saves."""
    try:
        for span in run.stepper.finished(wait=True):
            _count(run, span)
            if not run.calendar.evaluates(span.end):  # else the record waits for the resume
                _report(run, span.end)
    finally:
        _save(run)
        run.saver.wait()


def _catch_up(run: Run) -> Metrics:
    """Makes the record of the step that the run resumes at, if a stop came before it."""
    step, last = run.stepper.step, run.log.last
    if last["step"] < step:
        return _report(run, step)
    if "train/loss" in last:
        run.tally.window = {}
    return {}


def _count(run: Run, span: Span) -> None:
    tally, limit = run.tally, run.config.guard.max_skipped
    is_first_skip = not tally.skipped and span.streaks.any()
    tally.add(span.meters, span.streaks, span.applied)
    loss = span.meters["loss"]
    latest = meters.Mean(loss.total[-1], loss.weight[-1]).compute()  # type: ignore[attr-defined]
    run.progress.show(span.end, latest, float(tally.window["loss"].compute()), span.applied["train/learning_rate"])
    if is_first_skip:
        step = span.end - len(span.streaks) + 1 + int(np.flatnonzero(span.streaks)[0])
        warn(
            f"step {step} was skipped: its loss or gradient is not finite, or it has no weight. "
            "train/skipped counts such steps."
        )
    if tally.streak > limit:
        raise RunError(
            f"Stopped at step {span.end}: more than guard.max_skipped ({limit}) steps in a row had a loss or gradient "
            f"that is not finite, or no weight. The last good state is saved in {run.path}. "
            "Lower the learning rate, or look for NaN in the data."
        )


def _report(run: Run, step: int) -> Metrics:
    """Writes the step's record, if it has one."""
    metrics: Metrics = {}
    logs = step in run.calendar.log and bool(run.tally.window)
    if logs:
        metrics |= _training_metrics(run, step) | run.progress.speed(step)
    with during(f"evaluating step {step}"):
        if step in run.calendar.eval:
            metrics |= run.evaluator.losses(run.stepper.state)
        if step in run.calendar.task_eval:
            metrics |= run.evaluator.scores(run.stepper.state)
    if metrics:
        run.log.write(step, metrics)
        if logs:
            run.tally.window = {}
        run.progress.record(step, metrics)
    return metrics


def _training_metrics(run: Run, step: int) -> Metrics:
    means = meters.compute(run.tally.window)
    norm = means.pop("grad_norm")
    assert run.timeline.steps_per_epoch
    own = {"grad_norm": norm, "skipped": run.tally.skipped, "epoch": float(step / run.timeline.steps_per_epoch)}
    with during(f"summarizing step {step}"):
        means = summarized(run.task, means)
    return {**{f"train/{name}": value for name, value in (means | own).items()}, **run.tally.applied}


def _save(run: Run) -> None:
    step = run.stepper.step
    if step > run.saver.step:
        run.log.sync()
        run.saver.save(
            stored.to_checkpoint(run.stepper.state, step, run.plan, run.facts | {"tally": run.tally.to_json()})
        )
