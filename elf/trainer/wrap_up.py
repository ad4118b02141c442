"""What a run leaves to look at when it ends. It is saved by then, so a failure here is only a warning."""

import contextlib
from collections.abc import Iterator

from elf import console
from elf.cluster import hosts
from elf.errors import warn
from elf.rundir import samples
from elf.step.state import variables
from elf.task import hook
from elf.trainer.build import Job
from elf.trainer.loop import Runtime
from elf.trainer.sample import SampleRequest


def wrap_up(job: Job, runtime: Runtime) -> None:
    """Makes the samples, prints the summary and writes the report."""
    rundir = runtime.workdir.rundir
    step = runtime.dispatcher.step
    has_trained = step > runtime.dispatcher.first_step
    needs_report = has_trained or not hosts.any_of(hosts.is_primary() and rundir.report_file.exists())
    try:
        hosts.check_signals(runtime.signals)
        if needs_report and step == job.timeline.total_steps and hook(job.task, "sample"):
            with _warning_on_failure("sampling"):
                _write_samples(job, runtime)
    finally:
        recorder = runtime.recorder
        checkpoint = rundir.checkpoints.at(step) if step else None
        seconds = runtime.stopwatch.read()
        runtime.progress.show_summary(step, recorder.accumulator.skipped, recorder.last_record, seconds, checkpoint)
    if needs_report and hosts.is_primary():
        with _warning_on_failure("writing the report"):
            _write_report(runtime)


def _write_samples(job: Job, runtime: Runtime) -> None:
    config = job.config
    name = "ema" if config.ema else "raw"
    with runtime.signals.interruptible(), runtime.stopwatch.timing("sampling"):
        weights = variables(runtime.dispatcher.state, name)
        drawn = SampleRequest(config.seed).draw(job.task, weights, job.learner.constants, config.arithmetic)
        if hosts.is_primary():
            runtime.workdir.check_owner()
            samples.write(runtime.workdir.rundir.samples, f"{runtime.dispatcher.step}-{name}", drawn)
    runtime.recorder.add_time_to_last_record()


def _write_report(runtime: Runtime) -> None:
    from elf.report import page  # Its plotting library is slow to import.

    rundir = runtime.workdir.rundir
    runtime.recorder.sync()
    runtime.workdir.push()
    rundir.check_report_place()
    page.write([rundir], rundir.report_file)
    console.say(f"The report is {rundir.report_file}.")


@contextlib.contextmanager
def _warning_on_failure(activity: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn(f"the run is saved, but {activity} failed: {type(error).__name__}: {error}")
