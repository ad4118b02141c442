"""The process that checks a sweep, or runs one of its trials. A crash then ends only that trial.

It reads its request from stdin, and ends as soon as that is closed, since its worker has then died.
"""

import contextlib
import dataclasses
import itertools
import os
import pickle
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from elf import console
from elf.cli.main import show_warning
from elf.cli.sweep import proposals, scores
from elf.cli.sweep.definition import SweepConfig, Values, describe, with_values
from elf.cluster.joining import Rendezvous
from elf.cluster.signals import ProcessStopSignals, StopSignals
from elf.config.layers import Layers
from elf.config.schema import validate
from elf.errors import ConfigError, RunError, suggest
from elf.rundir.directory import RunDir
from elf.rundir.saver import NotFiniteError
from elf.rundir.trials import SweepDir, Trial
from elf.storage import paths, retries
from elf.trainer.api import iterating
from elf.trainer.build import Job, build
from elf.trainer.config import checked_config
from elf.trainer.health import TrainingError
from elf.trainer.inputs import Arguments
from elf.trainer.out_of_memory import OutOfMemory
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
    for values in itertools.islice(sweep.combinations(), _MOST_COMBINATIONS_CHECKED):
        with _naming(values), checked_config(with_values(config, values)):
            pass
    eval_sets = []
    for values in sweep.covering_values():
        job = _set_up(sweep, config, values)
        named = job.config.data.eval_sources, job.config.eval.max_examples
        eval_sets.append((named, scores.scored_on(sweep, job.info)))
        # A task's options may shape the same examples otherwise, so other digests alone are no mistake.
        if all(first != this for first, this in zip(eval_sets[0], eval_sets[-1], strict=True)):
            raise ConfigError(
                f"the trials would be scored on different data, so {sweep.metric} could not rank them. "
                "Do not vary data.eval or eval.max_examples. To score several sets, give each a name in data.eval."
            )


def _set_up(sweep: SweepConfig, config: Layers, values: Values) -> Job:
    """Returns the job that a new trial with these values would have. Its data is closed, so it cannot run."""
    with (
        _naming(values),
        checked_config(with_values(config, values)) as checked,
        tempfile.TemporaryDirectory() as empty,
    ):
        job = build(checked, Arguments(), RunDir(Path(empty)), StopSignals())
        with contextlib.closing(job.inputs):
            read_warm_start(job)
            _check_metric(sweep, job)
    return job


@contextlib.contextmanager
def _naming(values: Values) -> Iterator[None]:
    try:
        yield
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


def run(sweep: SweepConfig, config: Layers, folder: SweepDir, trial: Trial, signals: StopSignals) -> Trial:
    """Runs or resumes a trial, and returns it with its result."""
    rundir = folder.run(trial.trial)
    is_pruned = False
    trial_config = with_values(config, sweep.with_secrets(trial.values))
    with iterating(trial_config, rundir.path, Arguments(), signals, _ALONE, yields_records=sweep.prune) as (job, run):
        _check_same_data(sweep, config, folder, trial, job)
        if not job.is_resume:
            trial = dataclasses.replace(trial, scored_on=scores.scored_on(sweep, job.info))
            folder.write_trial(trial)
        own = list(scores.logged(rundir, sweep.metric).values())
        for record in run:
            if sweep.metric in record.metrics and record.step < job.timeline.total_steps:
                own.append(record.metrics[sweep.metric])
                numbers = (other.trial for other in folder.read_trials() if other.trial != trial.trial)
                others = (list(scores.logged(folder.run(number), sweep.metric).values()) for number in numbers)
                if is_pruned := proposals.should_prune(sweep, own, others, _expected_scores(sweep, job)):
                    break
    return scores.ended(sweep, folder, trial, job.info, is_pruned=is_pruned)


class _OtherDataError(ConfigError):
    """The evaluation data has changed since an earlier trial."""


def _check_same_data(sweep: SweepConfig, config: Layers, folder: SweepDir, trial: Trial, job: Job) -> None:
    """Refuses a trial whose evaluation data is not what the others were scored on."""
    now = scores.scored_on(sweep, job.info)
    others = [other for other in folder.read_trials() if other.trial != trial.trial and other.state != "failed"]
    comparable = [other for other in others if other.scored_on and other.scored_on["version"] == now["version"]]
    earlier = min(comparable, key=lambda other: not other.state, default=None)
    if not earlier or earlier.scored_on == now:
        return
    # The values may explain it, as a longer context does. Then the earlier trial's values still give its digest.
    if scores.scored_on(sweep, _set_up(sweep, config, earlier.values).info) != earlier.scored_on:
        raise _OtherDataError(
            f"the evaluation data is not what trial {earlier.trial} was scored on, so the trials could not be ranked "
            "together. Put that data back, or choose another workdir.",
            "data.eval",
        )


def _is_outside_fault(error: Exception, sweep: SweepConfig, config: Layers, trial: Trial) -> bool:
    """Returns whether the error is known to come from a disk, the network, the data or the sweep's definition."""
    if isinstance(error, OutOfMemory):
        return False
    if isinstance(error, OSError | RunError | scores.NoMetricError | _OtherDataError):
        return True
    if not isinstance(error, ConfigError):
        return isinstance(retries.root_cause(error), OSError)
    try:  # A mistake in the values also shows without the trial's folder, and before the first step.
        _set_up(sweep, config, trial.values)
    except ConfigError:
        return False
    return True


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
    except (TrainingError, NotFiniteError) as error:
        trial = scores.failed(folder, trial, str(error))
    except Exception as error:
        trial = folder.read_trial(trial.trial)
        cause = f"{type(error).__name__}: {error}"
        if not isinstance(error, ConfigError | RunError):
            traceback.print_exc()
        if _is_outside_fault(error, sweep, config, trial):
            console.say(f"Trial {trial.trial} is left unfinished. It goes on when you run the sweep again.")
            if isinstance(error, ConfigError | RunError):
                raise
            raise RunError(cause) from None
        console.say(f"Trial {trial.trial} has met an error: {cause}")
        trial = dataclasses.replace(trial, error=cause)  # The worker finds whose fault it is.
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
