"""What a report shows of a sweep: the ranked trials, and the score against each varied key."""

from typing import Any, NamedTuple

from elf.errors import ConfigError
from elf.report import charts
from elf.rundir.directory import RunDir
from elf.rundir.trials import SweepDir, Trial, place_of, ranked, value_text

COLOURS = {"finished": "#2563eb", "pruned": "#8a8f98", "failed": charts.SKIP}


class Plot(NamedTuple):
    key: str
    choices: list[str]
    """The values of a list. The axis has their numbers, from 1."""
    svg: str


class Sweep(NamedTuple):
    name: str
    metric: str
    trials: list[Trial]
    header: list[str]
    rows: list[list[Any]]
    plots: list[Plot]
    runs: list[RunDir]
    """The runs of the trials that have a score, the best first. Those that were deleted are left out."""


def read(folder: SweepDir) -> Sweep:
    definition = (folder.read_definition() or {})["sweep"]
    trials = ranked(folder.read_trials(), definition["mode"])
    if all(trial.score is None for trial in trials):
        raise ConfigError(f"no trial in {folder.path} has a score yet.")
    varied = definition["vary"]
    rows = []
    for trial in trials:
        score = trial.error if trial.score is None else f"{trial.score:.6g}"
        rows.append(
            [trial.trial, trial.state, f"{trial.step:,}", *(value_text(trial.values[key]) for key in varied), score]
        )
    header = ["trial", "state", "step", *varied, definition["metric"]]
    plots = [_plot(key, choices, trials) for key, choices in varied.items()]
    runs = [folder.run(trial.trial) for trial in trials if trial.score is not None and folder.has_run(trial.trial)]
    if not runs:
        raise ConfigError(f"the runs of the trials in {folder.path} are gone. Run the sweep again, to train the best.")
    return Sweep(folder.path.name, definition["metric"], trials, header, rows, plots, runs)


def _plot(key: str, choices: Any, trials: list[Trial]) -> Plot:
    is_list = isinstance(choices, list)
    places = [place_of(trial.values[key], choices) + 1 if is_list else trial.values[key] for trial in trials]
    points = [charts.Point(x, trial.score, COLOURS[str(trial.state)]) for x, trial in zip(places, trials, strict=True)]
    svg = charts.scatter(points, is_log="log" in choices and not is_list, categories=len(choices) if is_list else 0)
    return Plot(key, list(map(value_text, choices)) if is_list else [], svg)
