"""What a sweep varies, which values it tries next, and which trials it prunes.

The sweep's own files are its only state. Each question is put to a new Optuna study in memory, which is first told of
all trials so far. So a sweep needs no database, and lasts through a kill at any point.
"""

import itertools
import json
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Self

import optuna
import pydantic
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState
from pydantic import Field, PlainValidator

from elf.config import layers
from elf.config.schema import Count, Real, show, validate
from elf.errors import ConfigError, under
from elf.redaction import redacted
from elf.rundir.saver import BestConfig
from elf.rundir.trials import Trial, exact_text, place_of, value_text

Values = dict[str, Any]
"""One trial's value for each varied key."""
_MOST_TRIALS = 10_000
_KINDS = "Give a list of values, {range: [a, b]} or {log: [a, b]}."
_RANDOM_TRIALS = 6
_KEPT_ONE_IN = 3
_FIRST_CUT = 0.1
"""Trials are first compared after this share of their scores."""


def _check_varied(given: Any) -> dict[str, Any]:
    varied = validate(dict[str, Any], given)
    if not varied:
        raise ConfigError("there is no key to vary. Add one, such as `optimizer.name: [adamw, muon]`.")
    for key, choices in varied.items():
        with under(key):
            _check_choices(choices)
    for earlier, later in itertools.combinations(varied, 2):
        if earlier.startswith(f"{later}."):
            raise ConfigError(f"it would replace the value of {earlier}. Put it before that key.", later)
        if {earlier, later} == {"steps", "epochs"}:
            raise ConfigError(f"it would replace the value of {earlier}. Vary only one of them.", later)
    return varied


def _check_choices(choices: Any) -> None:
    if isinstance(choices, list) and choices:
        if len(set(map(exact_text, choices))) < len(choices):
            raise ConfigError(f"{show(choices)} has a value twice. Remove one.")
        if len({json.dumps(redacted(value), sort_keys=True) for value in choices}) < len(choices):
            raise ConfigError("two addresses differ only in a login or a signed query, which a sweep does not store.")
        return
    if not isinstance(choices, Mapping) or list(choices) not in (["range"], ["log"]):
        raise ConfigError(f"{show(choices)} is not valid. {_KINDS}")
    ((kind, ends),) = choices.items()
    is_pair = isinstance(ends, list) and len(ends) == 2 and all(type(end) in (int, float) for end in ends)
    if not is_pair or not validate(Real, ends[0]) < validate(Real, ends[1]):
        raise ConfigError(f"{show(ends)} is not valid. Give two numbers, the lower one first.", kind)
    if kind == "log" and ends[0] <= 0:
        raise ConfigError(f"{ends[0]} is not valid: a logarithmic range must start above 0.", kind)


class SweepConfig(BestConfig):
    vary: Annotated[Any, PlainValidator(_check_varied)]
    """By dotted key: a list of values, `{range: [a, b]}` or `{log: [a, b]}`."""
    trials: Annotated[Count, Field(le=_MOST_TRIALS)] | None = None
    """How many to run. If all keys have lists, the default is every combination."""
    prune: bool = False
    """Stops poor trials early."""

    @property
    def grid_size(self) -> int | None:
        """How many combinations there are, or None if any key has a range."""
        is_grid = all(isinstance(choices, list) for choices in self.vary.values())
        return math.prod(map(len, self.vary.values())) if is_grid else None

    @property
    def trial_count(self) -> int:
        return min(count for count in (self.trials, self.grid_size) if count)

    def extremes(self, key: str) -> list[Any]:
        """Returns a key's whole list, or the ends of its range."""
        choices = self.vary[key]
        return choices if isinstance(choices, list) else next(iter(choices.values()))

    def with_secrets(self, stored: Values) -> Values:
        """Returns a stored trial's values as the sweep's file has them, with the secrets of their addresses."""
        return {
            key: next((choice for choice in self.extremes(key) if choice != value == redacted(choice)), value)
            for key, value in stored.items()
        }

    def combinations(self) -> Iterator[Values]:
        return (dict(zip(self.vary, each, strict=True)) for each in itertools.product(*map(self.extremes, self.vary)))

    def covering_values(self) -> Iterator[Values]:
        """Yields the fewest trials in which each of the `extremes` appears."""
        for turn in range(max(len(self.extremes(key)) for key in self.vary)):
            yield {key: self.extremes(key)[turn % len(self.extremes(key))] for key in self.vary}

    @pydantic.model_validator(mode="after")
    def _check_count(self) -> Self:
        if not (self.trials or self.grid_size):
            raise ConfigError("a sweep over a range needs a number of trials, such as 16.", "trials")
        if self.trial_count > _MOST_TRIALS:
            problem = f"the grid has {self.grid_size:,} combinations, and a sweep has at most {_MOST_TRIALS:,} trials."
            raise ConfigError(f"{problem} Say how many to try, or shorten the lists.", "trials")
        return self


def with_values(config: layers.Layers, values: Values) -> layers.Layers:
    """Returns the config as the flags `--config.KEY=VALUE` would make it."""
    return config.overridden((key, json.dumps(value, ensure_ascii=False)) for key, value in values.items())


def describe(values: Values) -> str:
    return ", ".join(f"{key}={value_text(value)}" for key, value in values.items())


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
