"""What a run leaves to look at when it ends. It is saved by then, so a failure here is only a warning."""

from elf import console
from elf.cluster import hosts
from elf.errors import warn
from elf.monitor.writers import LogConfig
from elf.trainer.loop import Runtime


def wrap_up(runtime: Runtime, config: LogConfig) -> None:
    """Prints the summary and writes the report."""
    rundir, recorder = runtime.workdir.rundir, runtime.recorder
    step = runtime.dispatcher.step
    has_trained = step > runtime.dispatcher.first_step
    try:
        hosts.check_signals(runtime.signals)
    finally:
        runtime.progress.show_summary(
            step,
            recorder.accumulator.skipped,
            recorder.last_record,
            runtime.stopwatch.read(),
            rundir.checkpoints.at(step) if step else None,
            runtime.early_stopping.reason_to_end,
        )
    if config.report and hosts.is_primary() and (has_trained or not rundir.report_file.exists()):
        try:
            _write_report(runtime)
        except Exception as error:
            warn(f"the run is saved, but writing the report failed: {type(error).__name__}: {error}")


def _write_report(runtime: Runtime) -> None:
    from elf.report import page  # Its plotting library is slow to import.

    rundir = runtime.workdir.rundir
    runtime.recorder.sync()
    runtime.workdir.push()
    rundir.check_report_place()
    page.write([rundir], rundir.report_file)
    console.say(f"The report is {rundir.report_file}.")
