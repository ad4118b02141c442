"""A trial's result, as read from its run."""

import dataclasses
import math

from elf.cli.sweep.definition import SweepConfig
from elf.errors import ConfigError, MachineError, suggest
from elf.rundir import best, checkpoints, records, weights
from elf.rundir.directory import RunDir
from elf.rundir.manifest import RunInfo, read_manifest
from elf.rundir.trials import SweepDir, Trial


class NoMetricError(ConfigError):
    """Every other trial would lack it too."""


def logged(run: RunDir, metric: str) -> dict[int, float]:
    """Returns the metric by step. The log has null for a value that is not finite."""
    values = {record["step"]: record[metric] for record in records.read(run.metrics_file) if metric in record}
    return {step: value if isinstance(value, int | float) else math.nan for step, value in values.items()}


def scored_on(sweep: SweepConfig, run: RunInfo) -> dict[str, str | None]:
    """Identifies the evaluation set of the sweep's metric. The digest is None for a metric that has none."""
    eval_set = run.eval_sets.get(sweep.metric.partition("/")[0])
    return {"version": run.version, "digest": eval_set["digest"] if eval_set else None}


def ended(sweep: SweepConfig, folder: SweepDir, trial: Trial, run: RunInfo, *, is_pruned: bool) -> Trial:
    """Returns the trial with the score of its best checkpoint if it keeps one, and otherwise with its last score."""
    rundir = folder.run(trial.trial)
    scores = logged(rundir, sweep.metric)
    if not scores:
        names = {name for record in records.read(rundir.metrics_file) for name in record}
        hint = suggest(sweep.metric, sorted(names))
        raise NoMetricError(f"trial {trial.trial} has logged no {sweep.metric!r}. {hint}")
    best_step = None if is_pruned else _best_step(sweep, rundir, run)
    step = best_step if best_step and best_step in scores else max(scores)
    if not math.isfinite(scores[step]):
        return dataclasses.replace(trial, state="failed", score=None, step=step, error=f"{sweep.metric} is not finite.")
    return dataclasses.replace(trial, state="pruned" if is_pruned else "finished", step=step, score=scores[step])


def read_again(sweep: SweepConfig, folder: SweepDir, trial: Trial) -> Trial:
    """Returns a finished trial with the result that its run gives. If that has been deleted, the trial is unchanged."""
    try:
        manifest, _ = checkpoints.read_newest(folder.run(trial.trial), read_manifest)
        if not manifest:
            return trial
        trial = dataclasses.replace(trial, scored_on=scored_on(sweep, manifest.run))
        return ended(sweep, folder, trial, manifest.run, is_pruned=False)
    except MachineError:
        raise
    except ConfigError:
        return trial


def failed(folder: SweepDir, trial: Trial, error: str) -> Trial:
    run = folder.run(trial.trial)
    step = max([0, *run.checkpoints.steps(), *(record["step"] for record in records.read(run.metrics_file))])
    return dataclasses.replace(trial, state="failed", step=step, error=error)


def _best_step(sweep: SweepConfig, rundir: RunDir, run: RunInfo) -> int | None:
    goal = best.goal_of(run)
    if not goal or (sweep.metric.startswith("train/") and sweep.metric != goal.metric):
        return None
    has_score = any(map(math.isfinite, logged(rundir, goal.metric).values()))
    return weights.best_step(rundir) if has_score else None
