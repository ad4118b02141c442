"""Asks Optuna what to try next, and whether to prune a trial.

The sweep's own files are its only state. Each question is put to a new study in memory, which is first told of all
trials so far. So a sweep needs no database, and lasts through a kill at any point.
"""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from elf.cli.sweep.definition import SweepConfig, Values
from elf.rundir.trials import Trial, place_of

_RANDOM_TRIALS = 6
_KEPT_ONE_IN = 3
_FIRST_CUT = 0.1
"""Trials are first compared after this share of their scores."""


def propose(sweep: SweepConfig, trials: Sequence[Trial], seed: int) -> Values:
    distributions = {key: _distribution(choices) for key, choices in sweep.vary.items()}
    study = _study(sweep, sampler=_sampler(sweep, seed + len(trials)))
    for trial in trials:
        params = {
            key: place_of(value, sweep.vary[key]) if isinstance(sweep.vary[key], list) else value
            for key, value in sweep.with_secrets(trial.values).items()
        }
        state, score = _outcome(sweep, trial)
        study.add_trial(optuna.create_trial(state=state, value=score, params=params, distributions=distributions))
    params = study.ask(distributions).params
    return {
        key: choices[params[key]] if isinstance(choices, list) else params[key] for key, choices in sweep.vary.items()
    }


def should_prune(sweep: SweepConfig, own: Sequence[float], others: Iterable[Sequence[float]], expected: int) -> bool:
    """Each sequence has a trial's scores so far. The `own` trial is going to have `expected` many.

    The pruner is asynchronous successive halving (Li et al., 2020).
    """
    first_cut = max(1, round(_FIRST_CUT * expected))
    cuts = [first_cut * _KEPT_ONE_IN**rung for rung in range(expected.bit_length())]
    if len(own) not in cuts or len(own) > expected / 2:  # After that, too little is left to save.
        return False
    study = _study(sweep, pruner=optuna.pruners.SuccessiveHalvingPruner(first_cut, _KEPT_ONE_IN))
    is_poor = False
    for scores in [*others, own]:
        trial = study.ask()
        for count in (cut for cut in cuts if cut <= len(scores)):
            trial.report(scores[count - 1], count)
            is_poor = trial.should_prune()
    return is_poor


def _study(sweep: SweepConfig, **parts: Any) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna.create_study(direction="minimize" if sweep.mode == "min" else "maximize", **parts)


def _sampler(sweep: SweepConfig, seed: int) -> optuna.samplers.BaseSampler:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        if sweep.grid_size:  # It never proposes a combination twice.
            return optuna.samplers.BruteForceSampler(seed)
        return optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS)


def _outcome(sweep: SweepConfig, trial: Trial) -> tuple[TrialState, float | None]:
    """Returns what the sampler is told of a trial. One that failed counts as the worst, to be avoided."""
    if trial.state is None and not sweep.grid_size:
        return TrialState.RUNNING, None
    if trial.state in ("finished", "pruned"):
        return TrialState.COMPLETE, trial.score
    return TrialState.COMPLETE, float("inf") if sweep.mode == "min" else float("-inf")


def _distribution(choices: list[Any] | Mapping[str, Any]) -> BaseDistribution:
    if isinstance(choices, list):  # Optuna takes no list or mapping as a value, so it chooses a place in the list.
        return CategoricalDistribution(list(range(len(choices))))
    ((kind, (low, high)),) = choices.items()
    if isinstance(low, int) and isinstance(high, int):
        return IntDistribution(low, high, log=kind == "log")
    return FloatDistribution(low, high, log=kind == "log")
