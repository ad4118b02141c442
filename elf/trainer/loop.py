"""The training loop: dispatch, collect, evaluate, log, save."""

import contextlib
import dataclasses
from collections.abc import Generator

import numpy as np

from elf.cluster.signals import StopSignals
from elf.errors import RunError, during, on_all_hosts, warn
from elf.meters import Metrics
from elf.monitor.progress import Progress
from elf.monitor.timing import Profiler, Stopwatch
from elf.rundir.workdir import Workdir
from elf.step.state import TrainState, variables
from elf.trainer import out_of_memory
from elf.trainer.build import Job
from elf.trainer.checkpointer import Checkpointer
from elf.trainer.dispatch import Dispatcher, Span
from elf.trainer.recorder import Recorder


@dataclasses.dataclass(frozen=True)
class Runtime:
    """The live parts of a run, as `launch` opens them."""

    workdir: Workdir
    signals: StopSignals
    stopwatch: Stopwatch
    dispatcher: Dispatcher
    recorder: Recorder
    checkpointer: Checkpointer
    profiler: Profiler
    progress: Progress


@dataclasses.dataclass(frozen=True)
class Record:
    """What `elf.iterate` yields."""

    step: int
    state: TrainState
    """It is valid until the next record."""
    metrics: Metrics


def loop(job: Job, runtime: Runtime, *, yields_records: bool) -> Generator[Record, None, None]:
    """Trains up to the job's stop. Yielding records makes the devices wait at each log step, so it is optional."""
    dispatcher, recorder, checkpointer = runtime.dispatcher, runtime.recorder, runtime.checkpointer
    triggers = job.triggers
    until = dispatcher.step  # The first pass makes no step. It does what a stop had put off, such as an evaluation.
    while True:
        with out_of_memory.explained(job, out_of_memory.for_training):
            dispatcher.dispatch(until)
            step = dispatcher.step
            is_save_due = checkpointer.is_due()
            needs_state = is_save_due or triggers.needs_state(step) or (yields_records and step in triggers.log)
            collect(job, runtime, wait=needs_state)

        scores = evaluate(job, runtime) if recorder.awaits_evaluation(step) else {}
        metrics = recorder.log(step, scores, dispatcher.steps_done)
        runtime.profiler.update(step)
        checkpointer.save(metrics, is_due=is_save_due)

        if yields_records and metrics:
            yield Record(step, dispatcher.state, metrics)
        runtime.signals.check()
        checkpointer.check()
        if step >= triggers.stop:
            return
        until = triggers.next_after(step)


def finish(job: Job, runtime: Runtime, *, is_state_shared: bool) -> None:
    """Collects the steps that are still on the devices, and saves. It runs however the loop has ended."""
    dispatcher, recorder = runtime.dispatcher, runtime.recorder
    try:
        collect(job, runtime, wait=True)
    finally:
        with contextlib.suppress(Exception):  # A record that is not written now stays pending for the resume.
            recorder.log_before(dispatcher.step, dispatcher.steps_done)
            if not recorder.awaits_evaluation(dispatcher.step):
                recorder.log(dispatcher.step, {}, dispatcher.steps_done)
        runtime.checkpointer.save_last(is_state_shared=is_state_shared)


def collect(job: Job, runtime: Runtime, *, wait: bool) -> None:
    """Takes in the results of finished steps. Without `wait`, the newest span is left to keep the devices busy."""
    for span in runtime.dispatcher.collect(wait=wait):
        had_skipped = bool(runtime.recorder.accumulator.skipped)
        runtime.recorder.add(span)
        runtime.checkpointer.watch_loss(span)
        if span.streaks.any() and not had_skipped:
            _warn_of_skipped_step(span)
        if job.learner.train_step.guard.has_halted(span.streaks[-1]):
            raise _halted_error(job, runtime, span)


def evaluate(job: Job, runtime: Runtime) -> Metrics:
    """Returns the scores that are due at the present step. A stop breaks this off, and the resume does it again."""
    step, state = runtime.dispatcher.step, runtime.dispatcher.state
    runtime.recorder.log_before(step, runtime.dispatcher.steps_done)  # They need not wait for a long evaluation.
    weights = {name: variables(state, name) for name in job.config.evaluated_weights}
    scores: Metrics = {}
    with (
        runtime.signals.interruptible(),
        runtime.stopwatch.timing("evaluating"),
        out_of_memory.explained(job, out_of_memory.for_evaluation),
        during(f"evaluating step {step}"),
    ):
        if step in job.triggers.eval:
            scores |= job.evaluator.loss_metrics(state, weights)
        if step in job.triggers.task_eval:
            scores |= job.evaluator.task_metrics(state, weights)
    return scores


def _warn_of_skipped_step(span: Span) -> None:
    step = span.first_step + int(np.flatnonzero(span.streaks)[0])
    warn(
        f"step {step} was skipped: its loss or gradient is not finite, or it has no weight. "
        "train/skipped counts such steps."
    )


def _halted_error(job: Job, runtime: Runtime, span: Span) -> Exception:
    error = RunError(
        f"Stopped at step {span.last_step}: more than guard.max_skipped ({job.config.guard.max_skipped}) steps in a "
        "row had a loss or gradient that is not finite, or no weight. "
        f"The last good state is saved in {runtime.workdir.rundir}. "
        "Lower the learning rate, or look for NaN in the data."
    )
    return on_all_hosts(error)
