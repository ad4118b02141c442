"""Each parameter's optimizer options. Rules assign them, and modifiers then rewrite them.

An option is a number, a schedule, or a list of rules. A rule is a selector with a value. A modifier is a function
that takes the options of all parameters and returns new ones.
"""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import PlainValidator

from elf import selectors, trees
from elf.config.imports import find_function, keywords, typed, with_defaults
from elf.config.schema import Positive, Timeline, show
from elf.config.syntax import plain
from elf.errors import ConfigError, listing, suggest, under
from elf.optim import schedules
from elf.selectors import Parameter

Options = dict[str, dict[str, Any]]
"""Parameter name -> option -> a number, or a function of the step."""

_RULE_KEYS = ("value", *selectors.KEYS)


def is_rules(option: Any) -> bool:
    """Returns whether the option is a list of rules. A list such as `betas: [0.9, 0.99]` is a plain value."""
    return isinstance(option, list) and (not option or any(isinstance(item, Mapping) for item in option))


def check_option(option: Any) -> Any:
    """Returns a number, a schedule or a list of rules, checked and with its defaults written out."""
    if not is_rules(option):
        return schedules.check_value(option)
    if not option:
        raise ConfigError("an empty list has no rule for any parameter.")
    rules = []
    for index, rule in enumerate(option):
        with under(index):
            rules.append(_check_rule(rule))
    defaults = [index for index, rule in enumerate(rules) if not _selector(rule)]
    if len(defaults) > 1:
        raise ConfigError(f"rules {listing(defaults)} have no selector, but only one rule can take the rest.")
    return rules


Option = Annotated[Any, PlainValidator(check_option)]


def values(option: Any) -> dict[str, Any]:
    """Returns the numbers and schedules in a checked option, by their dotted keys below it."""
    if not is_rules(option):
        return {"": option}
    return {f"{index}.value": rule["value"] for index, rule in enumerate(option)}


def assign(
    option: Any, parameters: list[Parameter], frozen: frozenset[str], timeline: Timeline
) -> list[tuple[schedules.Value, set[str]]]:
    """Returns each rule's value, with the trainable parameters that it is the first to match.

    The default rule comes last, wherever it is listed.
    """
    unassigned = {p.name for p in parameters}
    if not is_rules(option):
        return [(schedules.resolve(option, timeline), unassigned - frozen)]
    assignments = []
    default_last = sorted(enumerate(option), key=lambda item: not _selector(item[1]))
    for index, rule in default_last:
        with under(index):
            matched = selectors.matching(_selector(rule), parameters)
            taken = matched & unassigned
            if not taken:
                reason = "other rules take all that it matches" if matched else "it matches none"
                raise ConfigError(f"the rule {show(rule)} is left with no parameter: {reason}. Remove or move it.")
            with under("value"):
                value = schedules.resolve(rule["value"], timeline)
        assignments.append((value, taken - frozen))
        unassigned -= taken
    if uncovered := sorted(unassigned - frozen):
        raise ConfigError(f"no rule covers {listing(uncovered)}. Add a rule that has only a `value`.")
    return assignments


def _selector(rule: Mapping[str, Any]) -> dict[str, Any]:
    return {key: item for key, item in rule.items() if key != "value"}


def _check_rule(rule: Any) -> dict[str, Any]:
    if not isinstance(rule, Mapping):
        raise ConfigError(f"expected a rule, such as {{role: bias, value: 0}}, got {show(rule)}.")
    for key, value in rule.items():
        if key not in _RULE_KEYS:
            raise ConfigError(f"unknown key of a rule (set to {show(value)}). {suggest(key, _RULE_KEYS)}", key)
    if "value" not in rule:
        raise ConfigError(f"the rule {show(rule)} has no `value`.")
    selector = selectors.check_selector(_selector(rule)) if _selector(rule) else {}
    with under("value"):
        return selector | {"value": schedules.check_value(rule["value"])}


def _modifier_function(name: Any) -> Callable[..., Options]:
    with under("name"):
        if isinstance(name, str) and ":" in name:
            return find_function(name)
        if name != "layer_decay":
            raise ConfigError(f"{show(name)} is not a modifier. {suggest(name, ['layer_decay', 'module:function'])}")
    return layer_decay


def _modifier_arguments(modifier: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in modifier.items() if key != "name"}


def _check_modifier(modifier: Any) -> dict[str, Any]:
    if not isinstance(modifier, Mapping):
        raise ConfigError(f"expected a modifier, such as {{name: layer_decay, ...}}, got {show(modifier)}.")
    function = _modifier_function(modifier.get("name"))
    supplied = list(keywords(function))[:2]  # elf passes the options and the parameters itself.
    arguments = with_defaults(function, _modifier_arguments(modifier), modifier["name"], supplied)
    typed(function, arguments)  # This only checks the types. The config keeps the plain values.
    return {"name": modifier["name"]} | arguments


Modifier = Annotated[Any, PlainValidator(_check_modifier)]


def apply_modifier(
    modifier: Mapping[str, Any], options: Options, params: trees.Tree, parameters: list[Parameter], timeline: Timeline
) -> Options:
    """Calls a modifier on a copy of the options, and returns its result after checking it."""
    function = _modifier_function(modifier["name"])
    arguments = typed(function, _modifier_arguments(modifier))
    copies = {name: dict(parameter_options) for name, parameter_options in options.items()}
    # layer_decay selects by role and owner, which the arrays alone do not tell.
    model_parameters = parameters if function is layer_decay else params
    result = function(copies, model_parameters, **arguments)
    if not isinstance(result, Mapping) or result.keys() != options.keys():
        raise ConfigError(f"{modifier['name']} must return the options of the same parameters that it was given.")
    checked: Options = {}
    for name, after in result.items():
        before = options[name]
        if changed := after.keys() ^ before.keys():
            option = next(iter(changed))
            hint = suggest(option, before) if option in after else "It must be kept."
            raise ConfigError(f"{modifier['name']} added or removed the option {option!r} of {name}. {hint}")
        with under(name):
            checked[name] = {key: _modified_value(value, before[key], timeline) for key, value in after.items()}
    return checked


def _modified_value(value: Any, before: Any, timeline: Timeline) -> Any:
    """Returns a value that a modifier set, as a number or a Schedule."""
    if value is before or isinstance(value, schedules.Schedule):
        return value
    if callable(value):
        # Schedules compare by label, so the label must tell different functions apart.
        label = f"{getattr(value, '__name__', 'function')} at {id(value):#x}"
        return schedules.Schedule(label, value)
    return schedules.resolve(schedules.check_value(plain(value)), timeline)


def layer_decay(
    options: Options, parameters: list[Parameter], *, rate: Positive, regex: str, stem: selectors.Selector | None = None
) -> Options:
    """Multiplies the learning rate by `rate` for each layer from the top, as in BEiT (arXiv 2106.08254).

    `regex` captures a layer's number. The factor is `rate` for the top layer, `rate**2` for the next one, and so on.
    `stem` counts as one layer below the lowest. Any other parameter, such as the head, keeps its learning rate.
    """
    with under("regex"):
        layers = _layer_numbers(regex, parameters)
    top = max(layers.values()) + 1
    if stem:
        with under("stem"):
            below = selectors.matching(stem, parameters) - layers.keys()
            if not below:
                raise ConfigError(f"{show(stem)} matches no parameter outside the numbered layers.")
        layers |= dict.fromkeys(below, min(layers.values()) - 1)
    decayed = {}
    for name, parameter_options in options.items():
        depth = top - layers.get(name, top)
        decayed[name] = parameter_options | {"learning_rate": parameter_options["learning_rate"] * rate**depth}
    return decayed


def _layer_numbers(regex: str, parameters: list[Parameter]) -> dict[str, int]:
    """Returns the number that the regex captures in each name that it matches."""
    pattern = selectors.compile_regex(regex)
    captured = {}
    for p in parameters:
        if pattern.groups and (match := pattern.search(p.name)):
            captured[p.name] = match[1]
    if not captured or not all(text and text.isdecimal() for text in captured.values()):
        names = listing(p.name for p in parameters)
        raise ConfigError(
            f"{regex!r} must capture a layer's number, as 'blocks_(\\d+)' does, in names such as {names}."
        )
    return {name: int(text) for name, text in captured.items()}
