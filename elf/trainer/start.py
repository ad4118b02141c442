"""Gets a job ready for the loop: it restores the state, checks it, opens the run's directory and makes the parts."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

from elf import console
from elf.cluster import distributed, malloc
from elf.cluster.signals import StopSignals
from elf.data.feed import Chunks
from elf.diagnostics import programs
from elf.monitor.progress import Profiler, Progress, Stopwatch, Throughput, peak_flops
from elf.redaction import redacted
from elf.rundir.best import Scoreboard
from elf.rundir.manifest import RunInfo
from elf.rundir.saver import Saver
from elf.rundir.workdir import Workdir
from elf.step.state import TrainState
from elf.task import tasks_within
from elf.trainer import changes, out_of_memory, overview, resume
from elf.trainer.build import Job
from elf.trainer.changes import Comparison
from elf.trainer.datasets import FROM_PYTHON
from elf.trainer.dispatch import Dispatcher
from elf.trainer.health import EarlyStopping, GuardMemory, Health
from elf.trainer.learner import choose_accumulation, is_accumulation_open
from elf.trainer.log import Logger
from elf.trainer.loop import Run
from elf.trainer.probe import Prober
from elf.trainer.resume import Restored, read_initial_weights, restore
from elf.trainer.save import Checkpointer, Stateful


def start(job: Job, workdir: Workdir, signals: StopSignals, stopwatch: Stopwatch, stack: contextlib.ExitStack) -> Run:
    """Returns the run, whose parts `stack` closes. Every host must call this."""
    rundir = workdir.rundir
    stack.callback(job.inputs.close)
    out_of_memory.check_state_fits(job.learner)
    if job.learner.platform == "cpu":
        malloc.keep_large_blocks()

    # 1. Restore the state. The step compiles in the background, until something needs it.
    with signals.interruptible(), distributed.barrier(signals):
        initial_weights = {} if job.is_resume else read_initial_weights(job)
    compiler = _Compiler(signals, stopwatch, stack)
    compiler.begin(job)
    with signals.interruptible(), stopwatch.timing("starting" if job.expected_step else "compiling"):
        restored = restore(job, rundir, initial_weights=initial_weights)
        del initial_weights  # They may be large, and the devices have them now.
        comparison = job.compare(restored.manifest, is_resume=job.is_resume)
        constants = changes.digest_of_constants(job.learner.constants.arrays)
    job.check_reaches(restored.step)
    signals.check()  # A stop that broke off the restore must not pass for damage.
    has_ended = bool(resume.early_stopping(job, comparison, rundir).reason_to_end)
    is_finished = has_ended or restored.step == job.timeline.total_steps
    steps = range(restored.step, restored.step if has_ended else job.triggers.stop)
    if steps:
        with signals.interruptible(), stopwatch.timing("compiling"):
            job = _with_chosen_accumulation(job, restored.state)
        compiler.begin(job)
        overview.show(job)

    # 2. Check the task against the checkpoint. A refusal must come before anything is written.
    state = restored.state
    if restored.manifest:
        compiler.wait(evaluates=bool(steps))
        with signals.interruptible(), stopwatch.timing("starting"):
            read_chunk = functools.partial(job.feed.last_chunk, comparison.data_state, restored.step)
            info = job.compiled_info(constants)
            prober = Prober(job.learner, restored.manifest, info, state, read_chunk)
            comparison = resume.compare_task(job, info, comparison, prober)
            state = prober.state
        resume.refuse_changes(job, comparison, is_finished=is_finished)
    changed = resume.history_entry(job, comparison)

    # 3. Open the directory, and take it back to the checkpoint.
    saved_step = restored.step if job.is_resume else 0
    progress = stack.enter_context(contextlib.closing(Progress(steps.start, job.timeline.total_steps)))
    logger = Logger(job, workdir, Throughput(stopwatch, job.config.batch_size, _peak_steps_per_second(job)), progress)
    stack.callback(logger.close)
    with distributed.barrier(signals):
        if distributed.is_primary():
            workdir.claim()
            resume.show_start(job, comparison, rundir, steps, is_finished=is_finished)
            _prepare_directory(job, workdir, restored, saved_step)
            logger.open(saved_step)

    # 4. Make the stateful parts. Checkpoints hold the state of each under its name.
    chunks = stack.enter_context(contextlib.closing(Chunks(job.feed, steps)))
    guard = GuardMemory(job.learner.train_step.guard)
    health = Health(job, workdir.given, changed, has_steps=bool(steps))
    early_stopping = EarlyStopping(job.config.stop)
    parts: dict[str, Stateful] = {
        "data": chunks,
        "metrics": logger,
        "guard": guard,
        "health": health,
        "divergence": health.divergence,
        "early_stopping": early_stopping,
    }
    saved_states = resume.state_dicts(job, comparison, rundir, has_steps=bool(steps))
    for name, part in parts.items():
        if name in saved_states:
            part.load_state_dict(saved_states[name])

    # 5. Finish compiling, and note this start in the run's history.
    has_work = bool(steps or logger.accumulator.pending or not job.is_resume)
    compiler.wait(evaluates=has_work)
    if steps and (line := job.program.determinism.describe()):
        console.say(line)
    dispatcher = Dispatcher(job.learner, state, guard.state, chunks, signals, stopwatch, job.norms)
    info = resume.with_accepted_changes(job.compiled_info(constants), comparison)
    with distributed.barrier(signals):
        if distributed.is_primary():
            if job.is_resume and has_work:
                _record_start(job, workdir, steps.start, changed, keeps_config=not steps)
            elif changed:
                console.say("  No step is made, so the run keeps the config that trained it.")
            if has_work:
                logger.open_wandb()
            workdir.push()
        saver = _open_saver(job, workdir, info, comparison, stack)

    traced_steps = job.triggers.profile if distributed.is_primary() else range(0)
    profiler = stack.enter_context(contextlib.closing(Profiler(workdir.local.tensorboard, traced_steps)))
    checkpointer = Checkpointer(
        job=job,
        info=info,
        parts=parts,
        dispatcher=dispatcher,
        logger=logger,
        saver=saver,
        signals=signals,
        stopwatch=stopwatch,
    )
    return Run(
        job=job,
        workdir=workdir,
        signals=signals,
        stopwatch=stopwatch,
        chunks=chunks,
        dispatcher=dispatcher,
        logger=logger,
        checkpointer=checkpointer,
        saver=saver,
        profiler=profiler,
        progress=progress,
        early_stopping=early_stopping,
        health=health,
        guard=guard,
    )


def _with_chosen_accumulation(job: Job, state: TrainState) -> Job:
    """Returns the job with `accumulation.mode: auto` decided, which takes running the loss."""
    if not (is_accumulation_open(job.config) and job.info.mixes_rows is None):
        return job
    learner = choose_accumulation(job.learner, state)
    info = dataclasses.replace(job.info, mixes_rows=learner is not job.learner)
    evaluator = job.evaluator if learner is job.learner else job.evaluator.with_config(learner.config)
    return dataclasses.replace(job, config=learner.config, learner=learner, evaluator=evaluator, info=info)


class _Compiler:
    """Compiles a job's step on a thread."""

    def __init__(self, signals: StopSignals, stopwatch: Stopwatch, stack: contextlib.ExitStack) -> None:
        self._signals = signals
        self._stopwatch = stopwatch
        self._thread = stack.enter_context(concurrent.futures.ThreadPoolExecutor(1, "elf-compile"))

    def begin(self, job: Job) -> None:
        self._job = job
        self._compiling = self._thread.submit(job.program.compile)

    def wait(self, *, evaluates: bool) -> None:
        """Every program is compiled before the first step, so that a stop never waits for that with steps unsaved."""
        with self._signals.interruptible(), distributed.barrier(self._signals), self._stopwatch.timing("compiling"):
            if evaluates:
                self._job.evaluator.compile()
            self._compiling.result()
            self._job.program.compile_probe()


def _prepare_directory(job: Job, workdir: Workdir, restored: Restored, saved_step: int) -> None:
    """Writes the files that every run has, and clears what came after the step that the run has saved."""
    if restored.manifest and job.is_resume:
        workdir.write_config(redacted(restored.manifest.run.config), job.task.info, replace=False)
    else:
        _record_start(job, workdir, restored.step, {}, keeps_config=False)
    for task in tasks_within(job.task):
        workdir.keep_task_files(task.files_to_keep(), replace=not job.is_resume)
    if job.info.config["task"]["name"] == FROM_PYTHON and (section := job.task.config_section()):
        workdir.keep_task_files({"task.json": json.dumps(section).encode()}, replace=True)
    workdir.clear_after(saved_step, restored.damaged)
    workdir.check_before_logging()


def _record_start(job: Job, workdir: Workdir, step: int, changed: Mapping[str, Any], *, keeps_config: bool) -> None:
    """Adds a line to the run's history, and stores the config."""
    workdir.record_start(step, job.info, changed, overview.describe_groups(job.learner))
    if not keeps_config:
        workdir.write_config(job.info.config, job.task.info, replace=True)


def _open_saver(
    job: Job, workdir: Workdir, info: RunInfo, comparison: Comparison, stack: contextlib.ExitStack
) -> Saver:
    own_checkpoint = comparison.checkpoint if comparison.is_resume else None
    scoreboard = Scoreboard(workdir.rundir, job.config.best if distributed.is_primary() else None, info)
    compiled = job.program.compile()
    memory = compiled.memory_analysis() if compiled else None
    saver = Saver(
        workdir.rundir,
        job.config.checkpoint,
        job.timeline,
        own_checkpoint.step if own_checkpoint else 0,
        scoreboard,
        workdir.check_owner,
        upload_logs=workdir.push,
        resumed_from=own_checkpoint,
        kept_steps=info.kept_steps,
        step_bytes=memory.temp_size_in_bytes if memory else 0,
    )
    return stack.enter_context(contextlib.closing(saver))


def _peak_steps_per_second(job: Job) -> float | None:
    """Returns the speed at which the model's own FLOPs would reach the devices' peak, where that is known."""
    mesh = job.learner.mesh
    peak = peak_flops(mesh.devices.flat[0].device_kind)
    if not (peak and job.program.traced):
        return None
    model_flops = programs.count_flops(job.program.traced.jaxpr)[programs.MODEL]
    return peak * mesh.size / model_flops if model_flops else None
