"""The training loop: dispatch, collect, evaluate, sample, log, save."""

import contextlib
import dataclasses
from collections.abc import Generator

from elf.cluster import distributed
from elf.cluster.signals import StopSignals
from elf.data.feed import Chunks
from elf.diagnostics import not_finite
from elf.errors import ConfigError, RunError, during, on_all_hosts, warn
from elf.metrics import Metrics
from elf.monitor.progress import Profiler, Progress, Stopwatch
from elf.rundir.saver import Saver
from elf.rundir.workdir import Workdir
from elf.step import debugging
from elf.step.guard import NOT_FINITE, Verdict
from elf.step.state import variables
from elf.trainer import dispatch, out_of_memory
from elf.trainer.build import Job
from elf.trainer.dispatch import Dispatcher, Skip
from elf.trainer.health import EarlyStopping, GuardMemory, Health
from elf.trainer.log import Additions, Logger, Record
from elf.trainer.save import Checkpointer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    """A job and its live parts, as `start` opens them."""

    job: Job
    workdir: Workdir
    signals: StopSignals
    stopwatch: Stopwatch
    chunks: Chunks
    dispatcher: Dispatcher
    logger: Logger
    checkpointer: Checkpointer
    saver: Saver
    profiler: Profiler
    progress: Progress
    early_stopping: EarlyStopping
    health: Health
    guard: GuardMemory


def loop(run: Run, *, yields_records: bool) -> Generator[Record, None, None]:
    """Trains up to the job's stop. Yielding records makes the devices wait at each log step, so it is optional."""
    job, dispatcher, logger, checkpointer = run.job, run.dispatcher, run.logger, run.checkpointer
    triggers = job.triggers
    is_debugged = debugging.raises_on_nan() or debugging.is_eager()  # Each step is then looked at before the next.
    until = dispatcher.step  # The first pass makes no step. It does what a stop had put off, such as an evaluation.
    while True:
        with out_of_memory.explained(job.learner, out_of_memory.for_training):
            dispatcher.dispatch(until)
            step = dispatcher.step
            is_save_due = checkpointer.is_due()
            needs_state = is_save_due or triggers.needs_state(step) or (yields_records and step in triggers.log)
            collect(run, wait=needs_state or is_debugged)
        _check_health(run)

        scores = evaluate(run) if logger.awaits_evaluation(step) else {}
        metrics = logger.log(step, scores, dispatcher.steps_done)
        run.profiler.update(step)
        is_last = step >= triggers.stop or bool(run.early_stopping.reason_to_end)
        is_best = checkpointer.add_scores(metrics) or step == run.early_stopping.best_step
        if step >= job.timeline.total_steps or run.early_stopping.reason_to_end:
            run.health.end(step, logger.accumulator.streak)

        # The save follows the user's turn, so that a kill cannot lose what that adds to the logs.
        additions = Additions()
        try:
            if yields_records and metrics:
                yield Record(step, dispatcher.state, metrics, additions)
        finally:
            additions.is_open = False
            logger.end_record(additions.values)
        save(run, is_due=is_save_due or is_best)

        _check_health(run)
        run.signals.check()
        run.saver.check()
        if is_last:
            return
        until = step + 1 if is_debugged else triggers.next_after(step)


def finish(run: Run, *, is_state_shared: bool) -> None:
    """Collects the steps that are still on the devices, and saves. It runs however the loop has ended."""
    dispatcher, logger = run.dispatcher, run.logger
    try:
        collect(run, wait=True)
    finally:
        with contextlib.suppress(Exception):  # A record that is not written now stays pending for the resume.
            logger.log_before(dispatcher.step, dispatcher.steps_done)
            if not logger.awaits_evaluation(dispatcher.step):
                logger.log(dispatcher.step, {}, dispatcher.steps_done)
                logger.end_record({})
        save_last(run, is_state_shared=is_state_shared)


def save(run: Run, *, is_due: bool, is_state_shared: bool = False) -> None:
    """Saves any snapshot that is due, and a checkpoint if one is due. The user's loop may hold a shared state."""
    run.saver.keep_newest_up_to([run.early_stopping.best_step or 0, *run.health.steps_to_go_back_to()])
    run.checkpointer.save_snapshot_if_due()
    if is_due and run.dispatcher.step > run.saver.step:
        run.chunks.advance_to(run.dispatcher.step)  # An error may have kept the last results from being collected.
        run.guard.state = run.dispatcher.guard_state
        run.checkpointer.save(is_state_shared=is_state_shared)


def save_last(run: Run, *, is_state_shared: bool) -> None:
    """Saves the present step, unless the state is lost, and waits for all saves."""
    if not run.dispatcher.has_failed:
        save(run, is_due=True, is_state_shared=is_state_shared)
    with run.stopwatch.timing("saving"):
        run.saver.finish()


def collect(run: Run, *, wait: bool) -> None:
    """Takes in the results of finished steps. Without `wait`, the newest span is left to keep the devices busy."""
    for span in run.dispatcher.collect(wait=wait):
        run.chunks.advance_to(span.last_step)
        run.logger.add(span, run.job.feed.data.metrics(run.chunks.state_dict()))
        run.health.add(span)
        skipped = list(dispatch.skipped_steps(run.job.learner, span))
        for skip in skipped:
            _report_skip(run, skip)
        if run.dispatcher.has_halted(span):
            run.health.halt(skipped[-1])
            _check_health(run)


def evaluate(run: Run) -> Metrics:
    """Returns the scores that are due at the present step, and draws any samples.

    A stop breaks this off, and the resume does it again.
    """
    step, triggers = run.dispatcher.step, run.job.triggers
    run.logger.log_before(step, run.dispatcher.steps_done)  # Earlier records need not wait for this.
    scores = _score(run, with_loss=step in triggers.eval, with_task=step in triggers.task_eval)
    watched = _watched_score(run.job, scores)
    ends_early = run.early_stopping.would_end(step, watched)
    if ends_early:  # This is now the last step, so it also gets whatever was not due.
        scores |= _score(run, with_loss=triggers.eval.skips(step), with_task=triggers.task_eval.skips(step))
    if step in triggers.sample or (ends_early and triggers.sample.skips(step)):
        sample(run)
    run.early_stopping.add(step, watched)  # From here on nothing breaks off, so no evaluation counts twice.
    if ends_early:
        run.logger.end_window()
    return scores


def sample(run: Run) -> None:
    """Draws and stores the present step's samples. They are only to look at, so a failure does not end the run."""
    config, step = run.job.config, run.dispatcher.step
    assert config.sample
    name = "ema" if config.ema else "raw"
    request = config.sample.request(config.seed)
    distributed.check_signals(run.signals)
    try:
        with run.signals.interruptible(), run.stopwatch.timing("sampling"):
            weights = variables(run.dispatcher.state, name)
            drawn = request.draw(run.job.task, weights, run.job.learner.constants, config.arithmetic)
        run.logger.add_samples(step, name, drawn)
    except RunError:
        raise
    except Exception as error:
        warn(f"the run goes on, but sampling failed: {type(error).__name__}: {error}")


def _score(run: Run, *, with_loss: bool, with_task: bool) -> Metrics:
    """Returns the metrics of the loss on the evaluation sets, those of the task's own `evaluate`, or both."""
    state = run.dispatcher.state
    weights = {name: variables(state, name) for name in run.job.config.evaluated_weights}
    scores: Metrics = {}
    with (
        run.signals.interruptible(),
        run.stopwatch.timing("evaluating"),
        out_of_memory.explained(run.job.learner, out_of_memory.for_evaluation),
        during(f"evaluating step {run.dispatcher.step}"),
    ):
        if with_loss:
            scores |= run.job.evaluator.loss_metrics(state, weights)
        if with_task:
            scores |= run.job.evaluator.task_metrics(state, weights)
    return scores


def _watched_score(job: Job, scores: Metrics) -> Metrics:
    """Returns the metric of `stop`, if it is there. It is the primary host's, since a task's own score might differ."""
    stop = job.config.stop
    if not stop or stop.metric not in scores:
        return {}
    if not isinstance(scores[stop.metric], int | float):
        raise on_all_hosts(ConfigError(f"{stop.metric!r} is not a number, so it cannot improve.", "stop.metric"))
    return {stop.metric: distributed.broadcast(scores[stop.metric])}


def _report_skip(run: Run, skip: Skip) -> None:
    if skip.verdict is Verdict.PASSED_OVER:  # The config says so, and the run has printed that at its start.
        return
    run.logger.add_skip(skip.step, skip.reason)
    command = dispatch.replay_command(run.workdir.given, skip.step)
    message = f"step {skip.step} was skipped: {skip.reason}. To look at it, run: {command}"
    if debugging.raises_on_nan() and skip.verdict in NOT_FINITE:
        # With that switch on, no step has followed this one yet.
        origin = run.job.learner.find_not_finite(run.dispatcher.state, run.dispatcher.last_batch)
        raise not_finite.as_error(origin, message)
    warn(message)


def _check_health(run: Run) -> None:
    if run.health.has_failed:
        run.saver.wait()
        raise run.health.error(run.workdir.rundir.checkpoints.steps())
