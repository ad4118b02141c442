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
from elf.optim import factories, modifiers, muon, rules, schedules
from elf.optim.config import OptimizerConfig
from elf.optim.layouts import Layout, layouts
from elf.roles import Parameter


@dataclasses.dataclass(frozen=True)
class Group:
    algorithm: str
    factory: factories.Factory
    options: dict[str, Any]
    names: tuple[str, ...]

    def at(self, step: Any) -> optax.GradientTransformationExtraArgs:
        """Made anew inside each update, from that step's values: so no schedule has a counter of its own."""
        values = {option: schedules.at(value, step) for option, value in self.options.items()}
        return optax.with_extra_args_support(self.factory(**values))

    def pick(self, flat: Mapping[str, Any] | None) -> Any:
        return None if flat is None else {name: flat[name] for name in self.names}


@dataclasses.dataclass(frozen=True)
class Plan:
    """What happens to each parameter: it is frozen, or in exactly one group."""

    parameters: list[Parameter]
    frozen: frozenset[str]
    groups: list[Group]
    matrices: dict[str, Layout]
    """The parameters that Muon takes."""
    learning_rate: schedules.Value
    """That of the default rule."""


def plan(config: OptimizerConfig, params: trees.Tree, parameters: list[Parameter], timeline: Timeline) -> Plan:
    with under("freeze"):
        frozen = _frozen(config.freeze, parameters)
    options: modifiers.Options = {p.name: {} for p in parameters if p.name not in frozen}
    real = {key: option for key, option in config.options.items() if _is_real(option)}
    shares = {}
    for key, option in real.items():
        with under(key):
            shares[key] = rules.assign(option, parameters, frozen, timeline)
        for value, names in shares[key]:
            for name in names:
                options[name][key] = value
    for place, modifier in enumerate(config.modifiers):
        with under("modifiers", place):
            options = modifiers.apply(modifier, options, params, parameters, timeline)
    with under("matrices"):
        matrices = _matrices(config.options["matrices"], parameters, frozen) if config.name == "muon" else {}
    rate, names = shares["learning_rate"][-1]
    modified = {options[name]["learning_rate"] for name in names}
    rate = modified.pop() if len(modified) == 1 else rate
    return Plan(parameters, frozen, _groups(config, options, matrices), matrices, rate)


def _is_real(option: Any) -> bool:
    return isinstance(option, float) or rules.is_rules(option) or (isinstance(option, Mapping) and "schedule" in option)


def _frozen(selector: Any, parameters: list[Parameter]) -> frozenset[str]:
    frozen = frozenset(selectors.matching(selector, parameters) if selector else ())
    if selector and not frozen:
        raise ConfigError(f"{show(selector)} matches no parameter, so nothing would be frozen.")
    if len(frozen) == len(parameters):
        raise ConfigError("no parameter is left to train.")
    return frozen


def _matrices(selector: Any, parameters: list[Parameter], frozen: frozenset[str]) -> dict[str, Layout]:
    names, known = selectors.matching(selector, parameters) - frozen, layouts(parameters)
    if names - known.keys():
        flat = listing(sorted(names - known.keys()))
        raise ConfigError(f"{show(selector)} gives Muon arrays of fewer than two axes: {flat}. Add `role: matrix`.")
    if not names:
        warn(f"optimizer.matrices ({show(selector)}) matches no trainable parameter, so AdamW takes them all.")
    return {name: known[name] for name in names}


def _groups(config: OptimizerConfig, options: modifiers.Options, matrices: dict[str, Layout]) -> list[Group]:
    if config.name == "muon":
        factory = {"muon": functools.partial(muon.muon, matrices), "adamw": optax.adamw}
    else:
        factory = {config.name: factories.with_weight_decay(factories.find(config.name))}
    members: dict[Any, tuple[dict[str, Any], list[str]]] = {}
    for name, real in options.items():
        algorithm, own = config.name, config.options | real
        if name in matrices:
            own = {key: own[key] for key in muon.MUON_OPTIONS}
        elif config.name == "muon":
            algorithm, own = "adamw", {theirs: own[ours] for ours, theirs in muon.ADAMW_OPTIONS.items()}
        identity = (algorithm, *(own[key] for key in sorted(real.keys() & own.keys())))
        members.setdefault(identity, (own, []))[1].append(name)
    return [Group(key[0], factory[key[0]], own, tuple(names)) for key, (own, names) in members.items()]
