"""The whole optimizer. It clips the gradient, and then runs the optax transformation of each parameter group.

With `phases`, each phase has such an optimizer for its own parameters, and they share one state.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import DictKey, GetAttrKey, keystr

from elf import selectors, trees
from elf.config.schema import Timeline, show
from elf.errors import ConfigError, listing, refuse, under, warn
from elf.optim import muon, rules, schedules
from elf.optim.config import (
    NEEDS_LOSS,
    ClipConfig,
    Factory,
    OptimizerConfig,
    PhaseConfig,
    find_factory,
    refusal,
    with_weight_decay,
)
from elf.selectors import Layout, Parameter, layouts

_CLIPS = {
    "global_norm": optax.clip_by_global_norm,
    "adaptive": optax.adaptive_grad_clip,
    "value": optax.clip,
    "block_rms": optax.clip_by_block_rms,
}


@dataclasses.dataclass(frozen=True)
class Group:
    """The parameters that share an algorithm and all of its options."""

    algorithm: str
    factory: Factory
    options: dict[str, Any]
    names: list[str]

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
    """The learning rate of the default rule, which is logged as the run's own."""


class OptimizerState(NamedTuple):
    step: jax.Array
    groups: dict[str, Any]
    """Each group's optax state, under the name of its first parameter."""

    def merged_into(self, whole: "OptimizerState") -> "OptimizerState":
        """Returns the state of all phases, with that of one replaced."""
        return OptimizerState(self.step, whole.groups | self.groups)


class Optimizer:
    """An `optimizer` section, applied to one model's parameters and one run's length."""

    def __init__(self, grouping: Grouping, clip: ClipConfig | None) -> None:
        self.grouping = grouping
        self._clip = _CLIPS[clip.method](clip.value) if clip else optax.identity()
        self.logged = _logged_options(grouping)
        """The values to log, by their metric's name."""

    def transformation(self, multisteps: int = 1) -> optax.GradientTransformationExtraArgs:
        """Returns the optax transformation. A frozen parameter's update is zero, or None if its gradient is None."""
        inner: Any = optax.GradientTransformationExtraArgs(self._init, self._update)  # type: ignore[arg-type]
        if multisteps > 1:
            inner = optax.MultiSteps(inner, multisteps)

        def init(params: Any) -> Any:
            return inner.init(self.trainable(params))

        @jax.named_scope("optimizer")  # Profiles and the FLOP count find the optimizer by this name.
        def update(grads: Any, state: Any, params: Any = None, *, step: Any = None, **_: Any) -> tuple[Any, Any]:
            params = None if params is None else self.trainable(params)
            clipped, _state = self._clip.update(self.trainable(grads), optax.EmptyState(), params)
            updates, state = inner.update(clipped, state, params, step=step)

            def update_or_zero(name: str, grad: Any) -> Any:
                return updates[name] if name in updates else jnp.zeros_like(grad)

            return trees.map_named(update_or_zero, grads), state

        return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]

    def trainable(self, tree: trees.Tree) -> dict[str, Any]:
        """Returns the leaves that are not frozen, by name."""
        return {name: leaf for name, leaf in trees.flatten(tree).items() if name not in self.grouping.frozen}

    def own_state(self, state: OptimizerState) -> OptimizerState:
        """Returns this optimizer's part of a state that also holds the groups of other phases."""
        firsts = (group.names[0] for group in self.grouping.groups)
        return OptimizerState(state.step, {first: state.groups[first] for first in firsts})

    def _init(self, params: dict[str, Any]) -> OptimizerState:
        states = {group.names[0]: group.at(0).init(group.pick(params)) for group in self.grouping.groups}
        return OptimizerState(jnp.zeros((), jnp.int32), states)

    def _update(self, grads: Any, state: OptimizerState, params: Any, *, step: Any) -> tuple[Any, OptimizerState]:
        step = state.step if step is None else jnp.asarray(step, jnp.int32)
        updates: dict[str, Any] = {}
        states = {}
        for group in self.grouping.groups:
            first = group.names[0]
            transformation = group.at(step)
            group_updates, states[first] = transformation.update(
                group.pick(grads), state.groups[first], group.pick(params)
            )
            updates |= group_updates
        return updates, OptimizerState(step + 1, optax.tree.cast_like(states, state.groups))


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


def make_phases(
    configs: Sequence[PhaseConfig] | None,
    run: OptimizerConfig,
    parameters: list[Parameter],
    already_frozen: frozenset[str],
    make: Callable[[OptimizerConfig, frozenset[str]], Optimizer],
) -> list[Phase]:
    """Returns the run's phases, each with its optimizer.

    `make` takes a section, and the names of the parameters that it must leave alone.
    """
    if not configs:
        with under("optimizer"):
            return [Phase(None, make(run, already_frozen))]
    with under("optimizer.freeze"):
        frozen = _frozen_names(run.freeze, parameters, already_frozen)
    phase_of = _assign_phases(configs, parameters, frozen)
    phases = []
    for number, config in enumerate(configs):
        others = frozenset(p.name for p in parameters if phase_of.get(p.name) != config.name)
        with config.locating_errors(number):
            optimizer = make(config.merged_optimizer(run), others)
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


def make_optimizer(
    config: OptimizerConfig,
    params: trees.Tree,
    parameters: list[Parameter],
    timeline: Timeline,
    already_frozen: frozenset[str] = frozenset(),
    *,
    strict: bool = True,
) -> Optimizer:
    """Returns the optimizer that the section describes for these parameters, once it is known to run."""
    grouping = _make_grouping(config, params, parameters, timeline, already_frozen)
    shapes = {p.name: jax.ShapeDtypeStruct(p.shape, jnp.float32) for p in parameters}
    traced_kinds = set()
    for group in grouping.groups:
        kind = (group.algorithm, *map(callable, group.options.values()))
        if ":" in group.algorithm:
            _check_by_tracing(group, group.pick(shapes), strict=strict)
        elif kind not in traced_kinds:  # For an optimizer of optax, one parameter of each kind of group is enough.
            _check_by_tracing(group, {group.names[0]: shapes[group.names[0]]}, strict=strict)
        traced_kinds.add(kind)
    return Optimizer(grouping, config.clip)


def _make_grouping(
    config: OptimizerConfig,
    params: trees.Tree,
    parameters: list[Parameter],
    timeline: Timeline,
    already_frozen: frozenset[str],
) -> Grouping:
    """Applies `freeze`, the rules and the modifiers, and groups the parameters that end up with equal options."""
    with under("freeze"):
        frozen = _frozen_names(config.freeze, parameters, already_frozen)

    options: rules.Options = {p.name: {} for p in parameters if p.name not in frozen}
    assignments = {}
    for key, option in config.options.items():
        if not (isinstance(option, float) or rules.is_rules(option) or schedules.is_schedule(option)):
            continue  # Only those can differ between parameters.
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

    # If the modifiers left all parameters of the default rule with one learning rate, that is the one to log.
    rate, default_names = assignments["learning_rate"][-1]
    modified_rates = {options[name]["learning_rate"] for name in default_names}
    if len(modified_rates) == 1:
        rate = modified_rates.pop()
    return Grouping(parameters, frozen, _make_groups(config, options, matrices), matrices, rate)


def _frozen_names(selector: Any, parameters: list[Parameter], already_frozen: frozenset[str]) -> frozenset[str]:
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
        factory_of = {config.name: with_weight_decay(find_factory(config.name))}

    groups: dict[Any, Group] = {}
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
        groups.setdefault(identity, Group(algorithm, factory_of[algorithm], arguments, [])).names.append(name)
    return list(groups.values())


def _logged_options(grouping: Grouping) -> dict[str, schedules.Value]:
    """Returns each group's learning rate and weight decay, and any option that is scheduled or differs by group."""
    real_options = []
    distinct_values: dict[str, set[Any]] = {}
    for index, group in enumerate(grouping.groups):
        for key, value in group.options.items():
            if callable(value) or isinstance(value, float):
                real_options.append((index, key, value))
                distinct_values.setdefault(key, set()).add(value)

    logged = {"train/learning_rate": grouping.learning_rate}
    for index, key, value in real_options:
        if key in ("learning_rate", "weight_decay") or callable(value) or len(distinct_values[key]) > 1:
            logged[f"group/{index}/{key}"] = value
    return logged


def _check_by_tracing(group: Group, params: dict[str, Any], *, strict: bool) -> None:
    """Traces one update, so that a wrong result, or an option that is rejected or ignored, fails before training."""
    scheduled = [key for key, value in group.options.items() if callable(value)]

    def update(values: list[Any], params: Any) -> Any:
        options = group.options | dict(zip(scheduled, values, strict=True))
        transformation = optax.with_extra_args_support(group.factory(**options))
        return transformation.update(params, group.at(0).init(params), params)

    scalars = [jax.ShapeDtypeStruct((), jnp.float32) for _ in scheduled]
    try:
        traced, (updates, _) = jax.make_jaxpr(update, return_shape=True)(scalars, params)
    except jax.errors.ConcretizationTypeError:
        raise ConfigError(f"{group.algorithm} needs a fixed number, not a schedule, for one of {scheduled}.") from None
    except (TypeError, ValueError, AttributeError) as error:
        if needs_loss := re.search(r"(\w+)(\.<locals>\.\w+)?\(\) missing .* keyword-only .*'value'", str(error)):
            raise refusal(needs_loss[1], NEEDS_LOSS, "name") from None
        if ":" in group.algorithm:
            raise  # The error is in the user's code, so keep its traceback.
        options = ", ".join(f"{key}={value}" for key, value in group.options.items())
        raise ConfigError(f"optax cannot run {group.algorithm}({options}): {error}") from None
    used = {id(variable) for equation in traced.jaxpr.eqns for variable in equation.invars}
    for key, variable in zip(scheduled, traced.jaxpr.invars, strict=False):
        if id(variable) not in used:
            raise ConfigError(f"{group.algorithm} reads this at most once, at the start. Give it a number.", key)
    # An update of another shape would be broadcast, so that many weights get the same one.
    wrong = [
        f"{jnp.shape(given)} for {name} {params[name].shape}"
        for name, given in updates.items()
        if given is not None and jnp.shape(given) != params[name].shape
    ]
    if wrong:
        refuse(
            f"{group.algorithm} gives updates of other shapes than their parameters: {listing(wrong, 3)}. "
            "An optimizer gets the gradient of the whole batch, with no axis of examples, and must keep its shapes.",
            "name",
            strict=strict,
        )


def slot_names(state: OptimizerState, groups: list[Group]) -> OptimizerState:
    """Returns a tree like `state` that holds a name `SLOT/PARAMETER` for each array, such as `mu/head/kernel`.

    The names depend neither on how parameters are grouped nor on positions in an optax chain. An array that a whole
    group shares, such as `count`, is named after the group's first parameter.
    """
    names = {group.names[0]: _group_slot_names(state.groups[group.names[0]], group) for group in groups}
    return OptimizerState("step", names)  # type: ignore[arg-type]


def _group_slot_names(state: Any, group: Group) -> Any:
    members = set(group.names)
    slot_paths: dict[str, list[Any]] = {}

    def split(path: Any) -> tuple[Any, Any, Any]:
        """Returns the path down to the slot, the parameter's name, and the path below the parameter."""
        for index, key in enumerate(path):
            if isinstance(key, DictKey) and key.key in members:
                return path[:index], key.key, path[index + 1 :]
        return path, group.names[0], ()

    def name(path: Any, _: Any) -> str:
        slot_path, parameter, inner_path = split(path)
        fields = [key.name for key in slot_path if isinstance(key, GetAttrKey)]
        slot = fields[-1] if fields else "state"
        # A chain may hold the same slot twice, so repeats are numbered: `mu`, `mu_2`.
        seen = slot_paths.setdefault(slot, [])
        if slot_path not in seen:
            seen.append(slot_path)
        occurrence = seen.index(slot_path) + 1
        if occurrence > 1:
            slot += f"_{occurrence}"
        for key in inner_path:
            slot += f"_{keystr((key,), simple=True)}"
        return f"{slot}/{parameter}"

    return jax.tree.map_with_path(name, state)
