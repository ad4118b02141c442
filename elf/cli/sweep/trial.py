"""The process that checks a sweep, or runs one of its trials. A crash then ends only that trial.

It reads its request from stdin, and ends as soon as that is closed, since its worker has then died.
"""

import contextlib
import dataclasses
import itertools
import math
import os
import pickle
import sys
import tempfile
import threading
import traceback
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from elf import console
from elf.cli.main import show_warning
from elf.cli.sweep import proposals
from elf.cli.sweep.definition import SweepConfig, describe, with_values
from elf.cluster.joining import Rendezvous
from elf.cluster.signals import ProcessStopSignals, StopSignals
from elf.config.layers import Layers
from elf.config.schema import validate
from elf.errors import ConfigError, MachineError, RunError, suggest
from elf.rundir import records
from elf.rundir.directory import RunDir
from elf.rundir.trials import SweepDir, Trial
from elf.storage import paths
from elf.storage.locks import TakenError
from elf.trainer.api import iterating
from elf.trainer.build import Job, build
from elf.trainer.config import checked_config
from elf.trainer.inputs import Arguments
from elf.trainer.restore import read_warm_start

_MOST_COMBINATIONS_CHECKED = 1000
_ALONE = Rendezvous("localhost:1", 1, 0)  # Under srun, each worker runs trials of its own.


class Request(NamedTuple):
    workdir: str
    sweep: dict[str, Any]
    config: Layers
    number: int | None
    """The trial to run, or None to check the sweep."""


def check(sweep: SweepConfig, config: Layers) -> None:
    """Validates the combinations of values, and sets up a run with each value once, as `elf plan` does."""
    validated = zip(itertools.islice(sweep.combinations(), _MOST_COMBINATIONS_CHECKED), itertools.repeat(False))
    for values, is_built in [*validated, *zip(sweep.covering_values(), itertools.repeat(True))]:
        try:
            with checked_config(with_values(config, values)) as checked, tempfile.TemporaryDirectory() as empty:
                if is_built:
                    job = build(checked, Arguments(), RunDir(Path(empty)), StopSignals())
                    with contextlib.closing(job.inputs):
                        read_warm_start(job)
                        _check_metric(sweep, job)
        except ConfigError as error:
            error.problem += f" This is with {describe(values)}."
            raise


def _check_metric(sweep: SweepConfig, job: Job) -> None:
    weights = job.config.evaluated_weights
    if not (sweep.metric.startswith("train/") or job.evaluator.may_give(sweep.metric, weights)):
        hint = suggest(sweep.metric, ["train/loss", *job.evaluator.metric_names(weights)])
        raise ConfigError(f"no evaluation gives the sweep's metric {sweep.metric!r}. {hint}")
    if sweep.prune and _expected_scores(sweep, job) < 2:
        raise ConfigError("the sweep is to prune, but a trial has a score only at its end. Set this key.", "eval.every")


def _expected_scores(sweep: SweepConfig, job: Job) -> int:
    triggers = job.triggers
    if sweep.metric.startswith("train/"):
        return triggers.log.count()
    is_from_loss = (
        sweep.metric in job.evaluator.metric_names(job.config.evaluated_weights) or not triggers.task_eval.last
    )
    return (triggers.eval if is_from_loss else triggers.task_eval).count()


def _scores(run: RunDir, metric: str) -> dict[int, float]:
    """Returns the metric by step. The log has null for a value that is not finite."""
    logged = {record["step"]: record[metric] for record in records.read(run.metrics_file) if metric in record}
    return {step: value if isinstance(value, int | float) else math.nan for step, value in logged.items()}


def run(sweep: SweepConfig, config: Layers, folder: SweepDir, trial: Trial, signals: StopSignals) -> Trial:
    """Runs or resumes a trial, and returns it with its result."""
    rundir = folder.run(trial.trial)
    is_pruned = False
    trial_config = with_values(config, sweep.with_secrets(trial.values))
    with iterating(trial_config, rundir.path, Arguments(), signals, _ALONE, yields_records=sweep.prune) as (job, run):
        own = list(_scores(rundir, sweep.metric).values())
        for record in run:
            if sweep.metric in record.metrics and record.step < job.timeline.total_steps:
                own.append(record.metrics[sweep.metric])
                numbers = (other.trial for other in folder.read_trials() if other.trial != trial.trial)
                others = (list(_scores(folder.run(number), sweep.metric).values()) for number in numbers)
                if is_pruned := proposals.should_prune(sweep, own, others, _expected_scores(sweep, job)):
                    break
    scores = _scores(rundir, sweep.metric)
    if not scores:
        names = {name for record in records.read(rundir.metrics_file) for name in record}
        raise _NoMetricError(
            f"trial {trial.trial} has logged no {sweep.metric!r}. {suggest(sweep.metric, sorted(names))}"
        )
    step, score = max(scores.items())
    if not math.isfinite(score):
        return dataclasses.replace(trial, state="failed", step=step, error=f"{sweep.metric} is not finite.")
    return dataclasses.replace(trial, state="pruned" if is_pruned else "finished", step=step, score=score)


class _NoMetricError(ConfigError):
    """Every other trial would lack it too."""


def failed(folder: SweepDir, trial: Trial, error: str) -> Trial:
    run = folder.run(trial.trial)
    step = max([0, *run.checkpoints.steps(), *(record["step"] for record in records.read(run.metrics_file))])
    return dataclasses.replace(trial, state="failed", step=step, error=error)


def _serve(request: Request, signals: StopSignals) -> None:
    sweep, config = validate(SweepConfig, request.sweep), request.config
    if request.number is None:
        with signals.interruptible():
            check(sweep, config)
        return
    folder = SweepDir(paths.parse(request.workdir))
    trial = folder.read_trial(request.number)
    try:
        trial = run(sweep, config, folder, trial, signals)
    except (MachineError, TakenError, _NoMetricError):  # These are not the fault of the trial's values.
        raise
    except Exception as error:
        if not isinstance(error, ConfigError | RunError):
            traceback.print_exc()
        trial = failed(folder, trial, f"{type(error).__name__}: {error}")
    folder.write_trial(trial)


def _exit_with_the_worker() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> int:
    console.tolerate_closed_streams()
    warnings.showwarning = show_warning
    request = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_the_worker, daemon=True).start()
    signals = ProcessStopSignals()
    try:
        with signals.caught():
            _serve(request, signals)
    except (ConfigError, RunError) as error:
        print(f"elf: error: {error}", file=sys.stderr)
        return SWEEP_CANNOT_GO_ON[isinstance(error, RunError)]
    return 0


SWEEP_CANNOT_GO_ON = (102, 101)
"""The exit codes for an error that ends the worker too. It exits with 100 less. A crash is unlikely to give these."""

if __name__ == "__main__":
    sys.exit(main())
