"""Checks a sweep's values, runs a trial, and reads its score. The first two may crash, so a child does them."""

import contextlib
import dataclasses
import itertools
import math
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path

from elf import console
from elf.cli.main import show_warning
from elf.cli.sweep import search
from elf.cli.sweep.search import SweepConfig, Values, describe, with_values
from elf.cluster import children
from elf.cluster.joining import ALONE
from elf.cluster.signals import ProcessStopSignals, StopSignals
from elf.config.layers import Layers
from elf.diagnostics.out_of_memory import OutOfMemory
from elf.errors import ConfigError, RunError, suggest
from elf.rundir import records, saver, weights
from elf.rundir.directory import RunDir
from elf.rundir.manifest import RunInfo
from elf.rundir.saver import NotFiniteError
from elf.rundir.trials import SweepDir, Trial
from elf.storage import access, paths
from elf.trainer.api import running
from elf.trainer.build import Job, build
from elf.trainer.config import checked_config
from elf.trainer.inputs import Arguments
from elf.trainer.parts import TrainingError
from elf.trainer.start import read_warm_start

_MOST_COMBINATIONS_CHECKED = 1000


class _SweepError(ConfigError):
    """Every other trial would meet it too."""


def main(parent: children.Parent, sweep: SweepConfig, config: Layers, workdir: str, number: int | None) -> None:
    """Runs the trial of this number and sends it back. Without a number, it checks the sweep's values.

    An error that must end the whole sweep is sent instead.
    """
    warnings.showwarning = show_warning
    signals = ProcessStopSignals()
    try:
        with children.catching(signals):
            if number is None:
                with signals.interruptible():
                    check_values(sweep, config)
            else:
                parent.send(_attempt(sweep, config, SweepDir(paths.parse(workdir)), number, signals))
    except RunError as error:
        parent.send(RunError(str(error)))
    except ConfigError as error:
        parent.send(ConfigError(str(error)))


def _attempt(sweep: SweepConfig, config: Layers, folder: SweepDir, number: int, signals: StopSignals) -> Trial:
    """Returns the trial with its result. If it is not known whose fault an error is, it has only that error."""
    trial = folder.read_trial(number)
    try:
        return _train(sweep, config, folder, trial, signals)
    except (TrainingError, NotFiniteError) as error:
        return failed(folder, trial, str(error))
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        is_foreseen = isinstance(error, ConfigError | RunError)
        if not is_foreseen:
            traceback.print_exc()
        if _is_outside_fault(error, sweep, config, trial):
            console.say(f"Trial {number} is left unfinished. It goes on when you run the sweep again.")
            raise (error if is_foreseen else RunError(cause)) from None
        console.say(f"Trial {number} has met an error: {cause}")
        return dataclasses.replace(trial, error=cause)


def _train(sweep: SweepConfig, config: Layers, folder: SweepDir, trial: Trial, signals: StopSignals) -> Trial:
    """Runs or resumes a trial, and returns it with its result."""
    rundir = folder.run(trial.trial)
    is_pruned = False
    trial_config = with_values(config, sweep.with_secrets(trial.values))
    # Under srun, each worker runs trials of its own.
    training = running(trial_config, rundir.path, Arguments(), signals, rendezvous=ALONE, yields_records=sweep.prune)
    with training as (started, run):
        job = started.job
        _check_same_data(sweep, config, folder, trial, job)
        resumed = job.start.checkpoint if job.start.is_resume else None
        if not (resumed and trial.scored_on):
            trial = dataclasses.replace(trial, scored_on=_scored_on(sweep, resumed.run if resumed else job.info))
            folder.write_trial(trial)
        own = list(_logged(rundir, sweep.metric).values())
        for record in run:
            if sweep.metric in record.metrics and record.step < job.timeline.total_steps:
                own.append(record.metrics[sweep.metric])
                numbers = (other.trial for other in folder.read_trials() if other.trial != trial.trial)
                others = (list(_logged(folder.run(number), sweep.metric).values()) for number in numbers)
                if is_pruned := search.should_prune(sweep, own, others, _expected_scores(sweep, job)):
                    break
    return _with_result(sweep, folder, trial, job.info, is_pruned=is_pruned)


def _check_same_data(sweep: SweepConfig, config: Layers, folder: SweepDir, trial: Trial, job: Job) -> None:
    """Refuses a trial whose evaluation data is not what the others were scored on."""
    now = _scored_on(sweep, job.info)
    others = [other for other in folder.read_trials() if other.trial != trial.trial and other.state != "failed"]
    comparable = [other for other in others if other.scored_on and other.scored_on["version"] == now["version"]]
    earlier = min(comparable, key=lambda other: not other.state, default=None)
    if not earlier or earlier.scored_on == now:
        return
    # The values may explain it, as a longer context does. Then the earlier trial's values still give its digest.
    if _scored_on(sweep, _set_up(sweep, config, earlier.values).info) != earlier.scored_on:
        raise _SweepError(
            f"the evaluation data is not what trial {earlier.trial} was scored on, so the trials could not be ranked "
            "together. Put that data back, or choose another workdir.",
            "data.eval",
        )


def _is_outside_fault(error: Exception, sweep: SweepConfig, config: Layers, trial: Trial) -> bool:
    """Returns whether the error is known to come from a disk, the network, the data or the sweep's definition."""
    if isinstance(error, OutOfMemory):
        return False
    if isinstance(error, OSError | RunError | _SweepError):
        return True
    if not isinstance(error, ConfigError):
        return isinstance(access.root_cause(error), OSError)
    try:  # A mistake in the values also shows without the trial's folder, and before the first step.
        _set_up(sweep, config, trial.values)
    except ConfigError:
        return False
    return True


def _with_result(sweep: SweepConfig, folder: SweepDir, trial: Trial, run: RunInfo, *, is_pruned: bool) -> Trial:
    """Returns the trial with the score of its best checkpoint if it keeps one, and otherwise with its last score."""
    rundir = folder.run(trial.trial)
    scores = _logged(rundir, sweep.metric)
    if not scores:
        names = {name for record in records.read(rundir.metrics_file) for name in record}
        hint = suggest(sweep.metric, sorted(names))
        raise _SweepError(f"trial {trial.trial} has logged no {sweep.metric!r}. {hint}")
    best_step = None if is_pruned else _best_step(sweep, rundir, run)
    step = best_step if best_step and best_step in scores else max(scores)
    if not math.isfinite(scores[step]):
        return dataclasses.replace(trial, state="failed", score=None, step=step, error=f"{sweep.metric} is not finite.")
    return dataclasses.replace(trial, state="pruned" if is_pruned else "finished", step=step, score=scores[step])


def failed(folder: SweepDir, trial: Trial, error: str) -> Trial:
    run = folder.run(trial.trial)
    step = max([0, *run.checkpoints.steps(), *(record["step"] for record in records.read(run.metrics_file))])
    return dataclasses.replace(trial, state="failed", step=step, error=error)


def _best_step(sweep: SweepConfig, rundir: RunDir, run: RunInfo) -> int | None:
    goal = saver.goal_of(run)
    if not goal or (sweep.metric.startswith("train/") and sweep.metric != goal.metric):
        return None
    has_score = any(map(math.isfinite, _logged(rundir, goal.metric).values()))
    return weights.best_step(rundir) if has_score else None


def check_values(sweep: SweepConfig, config: Layers) -> None:
    """Validates the combinations of values, and sets up a run with each value once, as `elf plan` does."""
    for values in itertools.islice(sweep.combinations(), _MOST_COMBINATIONS_CHECKED):
        with _naming(values), checked_config(with_values(config, values)):
            pass
    eval_sets = []
    for values in sweep.covering_values():
        job = _set_up(sweep, config, values)
        named = job.config.data.eval_sources, job.config.eval.max_examples
        eval_sets.append((named, _scored_on(sweep, job.info)))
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
    names = job.config.evaluated_weights
    if not (sweep.metric.startswith("train/") or job.evaluator.may_give(sweep.metric, names)):
        hint = suggest(sweep.metric, ["train/loss", *job.evaluator.metric_names(names)])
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


def _logged(run: RunDir, metric: str) -> dict[int, float]:
    """Returns the metric by step. The log has null for a value that is not finite."""
    values = {record["step"]: record[metric] for record in records.read(run.metrics_file) if metric in record}
    return {step: value if isinstance(value, int | float) else math.nan for step, value in values.items()}


def _scored_on(sweep: SweepConfig, run: RunInfo) -> dict[str, str | None]:
    """Identifies the evaluation set of the sweep's metric. The digest is None for a metric that has none."""
    eval_set = run.eval_sets.get(sweep.metric.partition("/")[0])
    return {"version": run.version, "digest": eval_set["digest"] if eval_set else None}
