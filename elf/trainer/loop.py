"""The training loop: dispatch, collect, evaluate, sample, log, save."""

import contextlib
import dataclasses
from collections.abc import Generator

from elf.cluster import hosts
from elf.cluster.signals import StopSignals
from elf.diagnostics import not_finite
from elf.errors import ConfigError, RunError, during, on_all_hosts, warn
from elf.meters import Metrics
from elf.monitor.progress import Progress
from elf.monitor.timing import Profiler, Stopwatch
from elf.rundir.workdir import Workdir
from elf.step import debugging
from elf.step.guard import NOT_FINITE, Verdict
from elf.step.state import variables
from elf.trainer import out_of_memory, skips
from elf.trainer.build import Job
from elf.trainer.checkpointer import Checkpointer
from elf.trainer.dispatch import Dispatcher
from elf.trainer.early_stopping import EarlyStopping
from elf.trainer.health import Health
from elf.trainer.record import Additions, Record
from elf.trainer.recorder import Recorder
from elf.trainer.skips import Skip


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
    early_stopping: EarlyStopping
    health: Health


def loop(job: Job, runtime: Runtime, *, yields_records: bool) -> Generator[Record, None, None]:
    """Trains up to the job's stop. Yielding records makes the devices wait at each log step, so it is optional."""
    dispatcher, recorder, checkpointer = runtime.dispatcher, runtime.recorder, runtime.checkpointer
    triggers = job.triggers
    is_debugged = debugging.raises_on_nan() or debugging.is_eager()  # Each step is then looked at before the next.
    until = dispatcher.step  # The first pass makes no step. It does what a stop had put off, such as an evaluation.
    while True:
        with out_of_memory.explained(job, out_of_memory.for_training):
            dispatcher.dispatch(until)
            step = dispatcher.step
            is_save_due = checkpointer.is_due()
            needs_state = is_save_due or triggers.needs_state(step) or (yields_records and step in triggers.log)
            collect(job, runtime, wait=needs_state or is_debugged)
        _check_health(runtime)

        scores = evaluate(job, runtime) if recorder.awaits_evaluation(step) else {}
        metrics = recorder.log(step, scores, dispatcher.steps_done)
        runtime.profiler.update(step)
        is_last = step >= triggers.stop or bool(runtime.early_stopping.reason_to_end)
        is_best = checkpointer.add_scores(metrics)
        if step >= job.timeline.total_steps or runtime.early_stopping.reason_to_end:
            runtime.health.end(step, recorder.accumulator.streak)

        # The save follows the user's turn, so that a kill cannot lose what that adds to the logs.
        additions = Additions()
        try:
            if yields_records and metrics:
                yield Record(step, dispatcher.state, metrics, additions)
        finally:
            additions.is_open = False
            recorder.end_record(additions.values)
        checkpointer.save(is_due=is_save_due or is_best)

        _check_health(runtime)
        runtime.signals.check()
        checkpointer.check()
        if is_last:
            return
        until = step + 1 if is_debugged else triggers.next_after(step)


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
                recorder.end_record({})
        runtime.checkpointer.save_last(is_state_shared=is_state_shared)


def collect(job: Job, runtime: Runtime, *, wait: bool) -> None:
    """Takes in the results of finished steps. Without `wait`, the newest span is left to keep the devices busy."""
    for span in runtime.dispatcher.collect(wait=wait):
        runtime.recorder.add(span)
        runtime.health.add(span)
        skipped = list(skips.in_span(job, span))
        for skip in skipped:
            _report_skip(job, runtime, skip)
        if runtime.dispatcher.has_halted(span):
            runtime.health.halt(skipped[-1])
            _check_health(runtime)


def evaluate(job: Job, runtime: Runtime) -> Metrics:
    """Returns the scores that are due at the present step, and draws any samples.

    A stop breaks this off, and the resume does it again.
    """
    step, triggers = runtime.dispatcher.step, job.triggers
    runtime.recorder.log_before(step, runtime.dispatcher.steps_done)  # Earlier records need not wait for this.
    scores = _score(job, runtime, with_loss=step in triggers.eval, with_task=step in triggers.task_eval)
    watched = _watched_score(job, scores)
    ends_early = runtime.early_stopping.would_end(step, watched)
    if ends_early:  # This is now the last step, so it also gets whatever was not due.
        scores |= _score(job, runtime, with_loss=triggers.eval.skips(step), with_task=triggers.task_eval.skips(step))
    if step in triggers.sample or (ends_early and triggers.sample.skips(step)):
        sample(job, runtime)
    runtime.early_stopping.add(step, watched)  # From here on nothing breaks off, so no evaluation counts twice.
    if ends_early:
        runtime.recorder.end_window()
    return scores


def sample(job: Job, runtime: Runtime) -> None:
    """Draws and stores the present step's samples. They are only to look at, so a failure does not end the run."""
    config, step = job.config, runtime.dispatcher.step
    assert config.sample
    name = "ema" if config.ema else "raw"
    request = config.sample.request(config.seed)
    hosts.check_signals(runtime.signals)
    try:
        with runtime.signals.interruptible(), runtime.stopwatch.timing("sampling"):
            weights = variables(runtime.dispatcher.state, name)
            drawn = request.draw(job.task, weights, job.learner.constants, config.arithmetic)
        runtime.recorder.add_samples(step, name, drawn)
    except RunError:
        raise
    except Exception as error:
        warn(f"the run goes on, but sampling failed: {type(error).__name__}: {error}")


def _score(job: Job, runtime: Runtime, *, with_loss: bool, with_task: bool) -> Metrics:
    """Returns the metrics of the loss on the evaluation sets, those of the task's own `evaluate`, or both."""
    state = runtime.dispatcher.state
    weights = {name: variables(state, name) for name in job.config.evaluated_weights}
    scores: Metrics = {}
    with (
        runtime.signals.interruptible(),
        runtime.stopwatch.timing("evaluating"),
        out_of_memory.explained(job, out_of_memory.for_evaluation),
        during(f"evaluating step {runtime.dispatcher.step}"),
    ):
        if with_loss:
            scores |= job.evaluator.loss_metrics(state, weights)
        if with_task:
            scores |= job.evaluator.task_metrics(state, weights)
    return scores


def _watched_score(job: Job, scores: Metrics) -> Metrics:
    """Returns the metric of `stop`, if it is there. It is the primary host's, since a task's own score might differ."""
    stop = job.config.stop
    if not stop or stop.metric not in scores:
        return {}
    if not isinstance(scores[stop.metric], int | float):
        raise on_all_hosts(ConfigError(f"{stop.metric!r} is not a number, so it cannot improve.", "stop.metric"))
    return {stop.metric: hosts.broadcast(scores[stop.metric])}


def _report_skip(job: Job, runtime: Runtime, skip: Skip) -> None:
    if skip.verdict is Verdict.PASSED_OVER:  # The config says so, and the run has printed that at its start.
        return
    runtime.recorder.add_skip(skip.step, skip.reason)
    command = skips.replay_command(runtime.workdir.given, skip.step)
    message = f"step {skip.step} was skipped: {skip.reason}. To look at it, run: {command}"
    if debugging.raises_on_nan() and skip.verdict in NOT_FINITE:
        # With that switch on, no step has followed this one yet.
        origin = job.learner.find_not_finite(runtime.dispatcher.state, runtime.dispatcher.last_batch)
        raise not_finite.as_error(origin, message)
    warn(message)


def _check_health(runtime: Runtime) -> None:
    if runtime.health.has_failed:
        raise runtime.health.error(runtime.checkpointer.saved_steps())
