"""Parameter groups: the parameters that share an algorithm and all of its options."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import optax

from elf import selectors, trees
from elf.config.durations import Timeline
from elf.config.schema import show
from elf.errors import ConfigError, listing, under, warn
from elf.optim import factories, muon, rules, schedules
from elf.optim.config import OptimizerConfig
from elf.optim.layouts import Layout, layouts
from elf.selectors import Parameter


@dataclasses.dataclass(frozen=True)
class Group:
    algorithm: str
    factory: factories.Factory
    options: dict[str, Any]
    names: tuple[str, ...]

    def at(self, step: Any) -> optax.GradientTransformationExtraArgs:
        """Returns the group's transformation, with its options evaluated at `step`.

        Each update builds it again, so that no schedule needs a counter of its own.
        """
        values = {option: schedules.at(value, step) for option, value in self.options.items()}
        return optax.with_extra_args_support(self.factory(**values))

    def pick(self, flat: Mapping[str, Any] | None) -> Any:
        """Returns the entries of a flat dict that belong to this group."""
        return None if flat is None else {name: flat[name] for name in self.names}


@dataclasses.dataclass(frozen=True)
class Grouping:
    """What happens to each parameter: it is frozen, or in exactly one group."""

    parameters: list[Parameter]
    frozen: frozenset[str]
    groups: list[Group]
    matrices: dict[str, Layout]
    """The parameters that Muon takes."""
    learning_rate: schedules.Value
    """The learning rate of the default rule, which is logged as the run's rate."""


def make_grouping(
    config: OptimizerConfig,
    params: trees.Tree,
    parameters: list[Parameter],
    timeline: Timeline,
    already_frozen: frozenset[str],
) -> Grouping:
    """Applies `freeze`, the rules and the modifiers, and groups the parameters that end up with equal options."""
    with under("freeze"):
        frozen = frozen_names(config.freeze, parameters, already_frozen)

    options: rules.Options = {p.name: {} for p in parameters if p.name not in frozen}
    assignments = {}
    for key, option in config.options.items():
        if not _is_per_parameter(option):
            continue
        with under(key):
            assignments[key] = rules.assign(option, parameters, frozen, timeline)
        for value, names in assignments[key]:
            for name in names:
                options[name][key] = value
    for index, modifier in enumerate(config.modifiers):
        with under("modifiers", index):
            options = rules.apply_modifier(modifier, options, params, parameters, timeline)

    matrices = {}
    if config.name == "muon":
        with under("matrices"):
            matrices = _muon_layouts(config.options["matrices"], parameters, frozen)

    # If the modifiers left all parameters of the default rule with one rate, that is the rate to log.
    rate, default_names = assignments["learning_rate"][-1]
    modified_rates = {options[name]["learning_rate"] for name in default_names}
    if len(modified_rates) == 1:
        rate = modified_rates.pop()
    return Grouping(parameters, frozen, _make_groups(config, options, matrices), matrices, rate)


def joined(groupings: list[Grouping]) -> Grouping:
    """Returns the grouping of all phases together. Its learning rate is the first one's."""
    return dataclasses.replace(
        groupings[0],
        frozen=frozenset.intersection(*(grouping.frozen for grouping in groupings)),
        groups=[group for grouping in groupings for group in grouping.groups],
        matrices={name: layout for grouping in groupings for name, layout in grouping.matrices.items()},
    )


def _is_per_parameter(option: Any) -> bool:
    """Returns whether the option is a real number, a schedule or rules. Only those can differ between parameters."""
    return isinstance(option, float) or rules.is_rules(option) or schedules.is_schedule(option)


def frozen_names(selector: Any, parameters: list[Parameter], already_frozen: frozenset[str]) -> frozenset[str]:
    """Returns the names that the `freeze` selector picks, together with those that are already frozen."""
    frozen = frozenset(selectors.matching(selector, parameters) if selector else ())
    if selector and not frozen:
        raise ConfigError(f"{show(selector)} matches no parameter, so nothing would be frozen.")
    frozen |= already_frozen
    if len(frozen) == len(parameters):
        raise ConfigError("no parameter is left to train.")
    return frozen


def _muon_layouts(selector: Any, parameters: list[Parameter], frozen: frozenset[str]) -> dict[str, Layout]:
    """Returns the layout of each trainable parameter that Muon takes."""
    names = selectors.matching(selector, parameters) - frozen
    all_layouts = layouts(parameters)
    if not_matrices := sorted(names - all_layouts.keys()):
        raise ConfigError(
            f"{show(selector)} gives Muon arrays of fewer than two axes: {listing(not_matrices)}. Add `role: matrix`."
        )
    if not names:
        warn(f"optimizer.matrices ({show(selector)}) matches no trainable parameter, so AdamW takes them all.")
    return {name: all_layouts[name] for name in names}


def _make_groups(config: OptimizerConfig, options: rules.Options, matrices: dict[str, Layout]) -> list[Group]:
    if config.name == "muon":
        factory_of = {"muon": functools.partial(muon.muon, matrices), "adamw": optax.adamw}
    else:
        factory_of = {config.name: factories.with_weight_decay(factories.find(config.name))}

    settings: dict[Any, tuple[str, dict[str, Any]]] = {}
    members: dict[Any, list[str]] = {}
    for name, per_parameter in options.items():
        algorithm = config.name
        arguments = config.options | per_parameter
        if name in matrices:
            arguments = {key: arguments[key] for key in muon.MUON_OPTIONS}
        elif config.name == "muon":
            algorithm = "adamw"
            arguments = {optax_key: arguments[key] for key, optax_key in muon.ADAMW_OPTIONS.items()}
        # The other options are the same for all parameters, and may not be hashable.
        varying_keys = sorted(per_parameter.keys() & arguments.keys())
        identity = (algorithm, *(arguments[key] for key in varying_keys))
        settings.setdefault(identity, (algorithm, arguments))
        members.setdefault(identity, []).append(name)
    return [
        Group(algorithm, factory_of[algorithm], arguments, tuple(members[identity]))
        for identity, (algorithm, arguments) in settings.items()
    ]
