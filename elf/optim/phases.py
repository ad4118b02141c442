"""The config's `phases`: which parameters each one trains, and with which optimizer."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator

from elf import selectors
from elf.config import layers
from elf.config.schema import Count, Section, show, validate
from elf.errors import ConfigError, listing, under
from elf.optim.config import OptimizerConfig
from elf.optim.optimizer import Optimizer, frozen_names
from elf.selectors import Parameter, Selector

_RUN_WIDE_KEYS = ("freeze", "freeze_statistics")
_KEPT_BY_ANOTHER_OPTIMIZER = ("clip", "learning_rate")


def _check_name(name: str) -> str:
    if not re.fullmatch(r"[\w-]+", name):
        raise ConfigError(f"{show(name)} cannot be part of a metric's name. Use only letters, digits, _ and -.")
    return name


class PhaseConfig(Section):
    name: Annotated[str, AfterValidator(_check_name)]
    """The loss gets it as `context.phase`, and it is part of the names of the phase's metrics."""
    params: Selector
    """The parameters that the phase trains. Each trainable parameter belongs to exactly one phase."""
    every: Count = 1
    """With n, the phase runs on steps n, 2n, ..."""
    optimizer: dict[str, Any] = {}
    """It is merged over the run's. With another `name`, it keeps only the run's `clip` and `learning_rate`."""

    def merged_optimizer(self, run: OptimizerConfig) -> OptimizerConfig:
        """Returns the phase's whole `optimizer` section: its own keys, merged over those of the run."""
        for key in _RUN_WIDE_KEYS:
            if key in self.optimizer:
                raise ConfigError(f"this holds for the whole run. Move it to optimizer.{key}.", key)
        inherited = {key: value for key, value in run.plain().items() if key not in _RUN_WIDE_KEYS}
        if self.optimizer.get("name", run.name) != run.name:
            inherited = {key: inherited[key] for key in _KEPT_BY_ANOTHER_OPTIMIZER}
        return validate(OptimizerConfig, layers.merge(inherited, self.optimizer))


@dataclasses.dataclass(frozen=True)
class Phase:
    """One loss, and the optimizer that follows its gradient. A run without `phases` has one, which has no name."""

    name: str | None
    optimizer: Optimizer
    """It takes the parameters of all other phases as frozen."""
    every: int = 1

    @property
    def trainable_names(self) -> list[str]:
        return [name for group in self.optimizer.grouping.groups for name in group.names]


def check_phases(configs: Sequence[PhaseConfig], run: OptimizerConfig) -> None:
    """Makes the checks that need no model."""
    for number, config in enumerate(configs):
        if config.name in [other.name for other in configs[:number]]:
            raise ConfigError(f"two phases are named {config.name!r}. Rename one.", f"phases.{number}.name")
        with _locating_errors(number, config):
            config.merged_optimizer(run)


def make_phases(
    configs: Sequence[PhaseConfig] | None,
    run: OptimizerConfig,
    parameters: list[Parameter],
    already_frozen: frozenset[str],
    make_optimizer: Callable[[OptimizerConfig, frozenset[str]], Optimizer],
) -> list[Phase]:
    """Returns the run's phases, each with its optimizer.

    `make_optimizer` takes a section, and the names of the parameters that it must leave alone.
    """
    if not configs:
        with under("optimizer"):
            return [Phase(None, make_optimizer(run, already_frozen))]
    with under("optimizer.freeze"):
        frozen = frozen_names(run.freeze, parameters, already_frozen)
    phase_of = _assign_phases(configs, parameters, frozen)
    phases = []
    for number, config in enumerate(configs):
        others = frozenset(p.name for p in parameters if phase_of.get(p.name) != config.name)
        with _locating_errors(number, config):
            optimizer = make_optimizer(config.merged_optimizer(run), others)
        phases.append(Phase(config.name, optimizer, config.every))
    return phases


def joined(phases: Sequence[Phase], run: OptimizerConfig) -> Optimizer:
    """Returns one optimizer with the groups of all phases. Its state is the one that a run holds and stores."""
    if phases[0].name is None:
        return phases[0].optimizer
    groupings = [phase.optimizer.grouping for phase in phases]
    grouping = dataclasses.replace(
        groupings[0],  # The run's learning rate is the first phase's.
        frozen=frozenset.intersection(*(each.frozen for each in groupings)),
        groups=[group for each in groupings for group in each.groups],
        matrices={name: layout for each in groupings for name, layout in each.matrices.items()},
    )
    optimizer = Optimizer(grouping, run.clip)
    for phase in phases:
        optimizer.logged[f"train/{phase.name}/learning_rate"] = phase.optimizer.grouping.learning_rate
    return optimizer


def _assign_phases(
    configs: Sequence[PhaseConfig], parameters: list[Parameter], frozen: frozenset[str]
) -> dict[str, str]:
    """Returns the phase of each trainable parameter."""
    trainable = [p.name for p in parameters if p.name not in frozen]
    phase_of: dict[str, str] = {}
    for number, config in enumerate(configs):
        with under("phases", number, "params"):
            names = selectors.matching(config.params, parameters) - frozen
            if not names:
                raise ConfigError(f"{show(config.params)} matches no trainable parameter, of {listing(trainable)}.")
            if taken := sorted(names & phase_of.keys()):
                raise ConfigError(
                    f"{show(config.params)} also matches {listing(taken, 3)}, which the phase {phase_of[taken[0]]!r} "
                    "trains. A parameter belongs to one phase, so narrow one of the selectors."
                )
        phase_of |= dict.fromkeys(names, config.name)
    if left := [name for name in trainable if name not in phase_of]:
        raise ConfigError(f"no phase trains {listing(left)}. Add them to one, or to optimizer.freeze.", "phases")
    return phase_of


@contextlib.contextmanager
def _locating_errors(number: int, config: PhaseConfig) -> Iterator[None]:
    """Gives an error the key that the user wrote, which is in the phase's `optimizer` or in the run's."""
    try:
        yield
    except ConfigError as error:
        option = error.key.partition(".")[0]
        is_inherited = option not in config.optimizer and "name" not in config.optimizer
        with under("optimizer" if is_inherited else f"phases.{number}.optimizer"):
            raise
