"""Gets a job ready for the loop: it restores the state, compiles, opens the run's directory and starts the threads."""

import concurrent.futures
import contextlib
import dataclasses
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from elf import console
from elf.cluster import hosts, malloc
from elf.cluster.signals import StopSignals
from elf.diagnostics import overview, programs
from elf.errors import ConfigError, warn
from elf.monitor.progress import Progress
from elf.monitor.timing import Profiler, Stopwatch, Throughput, peak_flops
from elf.monitor.writers import TensorBoardWriter, WandbWriter, Writer
from elf.redaction import redacted
from elf.rundir import records
from elf.rundir.best import Scoreboard
from elf.rundir.records import MetricsLog
from elf.rundir.saver import Saver
from elf.rundir.workdir import Workdir
from elf.task import tasks_within
from elf.trainer import accumulation, announce, check_task, out_of_memory, resume
from elf.trainer.build import Job, starting_from, with_constants
from elf.trainer.checkpointer import Checkpointer
from elf.trainer.datasets import FROM_PYTHON
from elf.trainer.dispatch import Dispatcher
from elf.trainer.health import Health
from elf.trainer.loop import Runtime
from elf.trainer.recorder import Recorder
from elf.trainer.restore import Restored, read_initial_weights, restore


class _Compiled(NamedTuple):
    job: Job
    """It says whether the step has come out deterministic."""
    step: Any
    probe: Any


def launch(
    job: Job, workdir: Workdir, signals: StopSignals, stopwatch: Stopwatch, stack: contextlib.ExitStack
) -> tuple[Job, Runtime]:
    """Returns the job as it will run, and the loop's parts, which `stack` closes. Every host must call this."""
    config, rundir = job.config, workdir.rundir

    def closed_later(part: Any) -> Any:
        return stack.enter_context(contextlib.closing(part))

    closed_later(job.inputs)
    out_of_memory.check_state_fits(job)
    if job.learner.platform == "cpu":
        malloc.keep_large_blocks()

    # The step compiles in the background, while the state is restored and the directory is opened.
    with signals.interruptible(), hosts.barrier(signals):
        initial_weights = {} if job.is_resume else read_initial_weights(job)
    compiler = stack.enter_context(concurrent.futures.ThreadPoolExecutor(1, "elf-compile"))
    compiling = compiler.submit(job.compile)
    with signals.interruptible(), stopwatch.timing("starting" if job.expected_step else "compiling"):
        start = restore(job, rundir, initial_weights=initial_weights)
        del initial_weights  # They may be large, and the devices have them now.
        job = with_constants(starting_from(job, start.manifest))
    job.check_reaches(start.step)
    signals.check()  # A stop that broke off the restore must not pass for damage.
    early_stopping = resume.continued_early_stopping(job, start.manifest, rundir)
    if early_stopping.reason_to_end:
        job = dataclasses.replace(job, triggers=dataclasses.replace(job.triggers, stop=start.step))
    steps = range(start.step, job.triggers.stop)
    if steps:
        with signals.interruptible(), stopwatch.timing("compiling"):  # Its program compiles while the step does.
            learner, job = job.learner, accumulation.settled(job, start.state)
        if job.learner is not learner:
            compiling = compiler.submit(job.compile)
        announce.show_overview(job)
    compiled = None
    if start.manifest:  # The probe needs the step, and a refusal must come before anything is written.
        compiled = _finish_compiling(job, compiling, signals, stopwatch, evaluates=bool(steps))
        with signals.interruptible(), stopwatch.timing("starting"):
            job, state = check_task.checked(compiled.job, start.manifest, compiled.probe, start.state)
        start = dataclasses.replace(start, state=state)
        if steps:  # An accepted change starts its count anew.
            early_stopping = resume.continued_early_stopping(job, start.manifest, rundir)

    newest_saved_step = start.step if job.is_resume else 0
    metrics_log = None
    writers: list[Writer] = []
    with hosts.barrier(signals):
        if hosts.is_primary():
            _open_directory(job, start, workdir, newest_saved_step, has_ended=bool(early_stopping.reason_to_end))
            metrics_log = MetricsLog(workdir.local.metrics_file, newest_saved_step)
            records.drop_after(workdir.local.skipped_file, newest_saved_step)
            if config.log.tensorboard:
                writers.append(closed_later(TensorBoardWriter(workdir.local.tensorboard, metrics_log.last["step"] + 1)))
        scoreboard = Scoreboard(rundir, config.best if hosts.is_primary() else None, job.info)
        scoreboard.attach_logged()
    chunks = closed_later(job.feed.chunks(steps))
    progress = closed_later(Progress(start.step, job.timeline.total_steps))
    last_logged_step = hosts.broadcast(metrics_log.last["step"] if metrics_log else 0)
    accumulator = resume.continued_accumulator(job, start.manifest, last_logged_step)
    has_work = bool(steps or accumulator.pending or not job.is_resume)

    if not compiled:
        compiled = _finish_compiling(job, compiling, signals, stopwatch, evaluates=True)
        job = compiled.job
    elif has_work and not steps:  # Only an evaluation that a stop has put off is left to do.
        _finish_compiling(job, compiling, signals, stopwatch, evaluates=True)
    program = compiled.step
    if steps and (line := job.determinism.describe()):
        console.say(line)
    guard_state = resume.continued_guard(job, start.manifest)
    dispatcher = Dispatcher(job.learner, program, start.state, guard_state, chunks, signals, stopwatch, job.norms)

    changed = check_task.history_entry(job, start.manifest) if start.manifest and job.is_resume else {}
    with hosts.barrier(signals):
        if hosts.is_primary():
            if job.is_resume and has_work:
                _record_start(job, start.step, workdir, changed)
            elif changed:
                console.say("  No step is made, so the run keeps the config that trained it.")
            if config.log.wandb and has_work and (wandb_writer := _open_wandb(job, workdir)):
                writers.append(closed_later(wandb_writer))
            workdir.push()

    throughput = Throughput(stopwatch, config.batch_size, _peak_steps_per_second(job))
    recorder = Recorder(job, accumulator, writers, metrics_log, workdir, throughput, progress)
    traced_steps = job.triggers.profile if hosts.is_primary() else range(0)
    profiler = closed_later(Profiler(workdir.local.tensorboard, traced_steps))
    saver = Saver(
        rundir,
        config.checkpoint,
        job.timeline,
        newest_saved_step,
        scoreboard,
        workdir.check_owner,
        upload_logs=workdir.push,
        resumed_from=start.manifest if job.is_resume else None,
        kept_steps=job.info.kept_steps,
        step_bytes=program.memory_analysis().temp_size_in_bytes if job.lowered_step else 0,
    )
    closed_later(saver)
    divergence = resume.continued_divergence(job, start.manifest)
    health = Health(job, workdir.given, start.manifest, divergence, changed)
    checkpointer = Checkpointer(
        job, rundir, saver, dispatcher, compiled.probe, recorder, health, early_stopping, signals, stopwatch
    )
    return job, Runtime(
        workdir, signals, stopwatch, dispatcher, recorder, checkpointer, profiler, progress, early_stopping, health
    )


def _finish_compiling(
    job: Job, compiling: concurrent.futures.Future[Any], signals: StopSignals, stopwatch: Stopwatch, *, evaluates: bool
) -> _Compiled:
    """Every program is compiled before the first step, so that a stop never waits for that while steps are unsaved."""
    with signals.interruptible(), hosts.barrier(signals), stopwatch.timing("compiling"):
        if evaluates:
            job.evaluator.compile()
        program, determinism = compiling.result()
        job = job.with_determinism(determinism)
        return _Compiled(job, program, job.compile_probe(program))


def _open_directory(job: Job, start: Restored, workdir: Workdir, newest_saved_step: int, *, has_ended: bool) -> None:
    """Takes the directory back to this step. Only the primary host does so."""
    workdir.claim()
    announce.show_start(job, start.manifest, workdir.rundir, has_ended=has_ended)
    if start.manifest and job.is_resume:
        workdir.write_config(redacted(start.manifest.run.config), job.task.info, replace=False)
    else:
        _record_start(job, start.step, workdir, {})
    for task in tasks_within(job.task):
        workdir.keep_task_files(task._files_to_keep(), replace=not job.is_resume)
    if job.info.config["task"]["name"] == FROM_PYTHON and (section := job.task._config_section()):
        workdir.keep_task_files({"task.json": json.dumps(section).encode()}, replace=True)
    workdir.clear_after(newest_saved_step, start.damaged)
    workdir.check_before_logging()


def _record_start(job: Job, step: int, workdir: Workdir, changed: Mapping[str, Any]) -> None:
    """Adds a line to the run's history. The stored config is replaced only by one that is going to train."""
    groups = overview.describe_groups(job.learner.optimizer.grouping, job.learner.abstract_state.params)
    workdir.record_start(step, job.info, changed, groups)
    if step < job.triggers.stop or not job.is_resume:
        workdir.write_config(job.info.config, job.task.info, replace=True)


def _open_wandb(job: Job, workdir: Workdir) -> WandbWriter | None:
    """A resume goes on without it if it cannot start, since nobody may be there to start the run again."""
    assert job.config.log.wandb
    try:
        return WandbWriter(
            job.config.log.wandb,
            job.info.config,
            default_name=workdir.given.name,
            id_file=workdir.local.wandb_id_file,
            folder=workdir.scratch,
        )
    except ConfigError as error:
        if not job.is_resume:
            raise
        warn(f"{error.problem} The run goes on without it until its next start.")
        return None


def _peak_steps_per_second(job: Job) -> float | None:
    """Returns the speed at which the model's own FLOPs would reach the devices' peak, where that is known."""
    mesh = job.learner.mesh
    peak = peak_flops(mesh.devices.flat[0].device_kind)
    if not (peak and job.traced_step):
        return None
    model_flops = programs.count_flops(job.traced_step.jaxpr)[programs.MODEL]
    return peak * mesh.size / model_flops if model_flops else None
