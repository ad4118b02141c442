"""An option is a number, a schedule, or a list of rules: each a selector with a value."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import PlainValidator

from elf import selectors
from elf.config.durations import Timeline
from elf.config.schema import show
from elf.errors import ConfigError, listing, suggest, under
from elf.optim import schedules
from elf.roles import Parameter


def is_rules(option: Any) -> bool:
    """Not any list: `betas: [0.9, 0.99]` is a plain value."""
    return isinstance(option, list) and (not option or any(isinstance(item, Mapping) for item in option))


def check_option(option: Any) -> Any:
    if not is_rules(option):
        return schedules.check_value(option)
    if not option:
        raise ConfigError("an empty list has no rule for any parameter.")
    rules = []
    for place, rule in enumerate(option):
        with under(place):
            rules.append(_check_rule(rule))
    defaults = [place for place, rule in enumerate(rules) if not _selector(rule)]
    if len(defaults) > 1:
        raise ConfigError(f"rules {listing(defaults)} have no selector, but only one rule can take the rest.")
    return rules


Option = Annotated[Any, PlainValidator(check_option)]


def values(option: Any) -> dict[str, Any]:
    """The numbers and schedules in a checked option, by their keys below it."""
    return {f"{i}.value": rule["value"] for i, rule in enumerate(option)} if is_rules(option) else {"": option}


def assign(
    option: Any, parameters: list[Parameter], frozen: frozenset[str], timeline: Timeline
) -> list[tuple[schedules.Value, set[str]]]:
    """Each rule's value and the trainable parameters that it is the first to match. The default rule is last."""
    left = {p.name for p in parameters}
    if not is_rules(option):
        return [(schedules.resolve(option, timeline), left - frozen)]
    shares = []
    for place, rule in sorted(enumerate(option), key=lambda item: not _selector(item[1])):
        with under(place):
            matched = selectors.matching(_selector(rule), parameters)
            if not matched & left:
                why = "other rules take all that it matches" if matched else "it matches none"
                raise ConfigError(f"the rule {show(rule)} is left with no parameter: {why}. Remove or move it.")
            with under("value"):
                shares.append((schedules.resolve(rule["value"], timeline), (matched & left) - frozen))
        left -= matched
    if left - frozen:
        raise ConfigError(f"no rule covers {listing(sorted(left - frozen))}. Add a rule that has only a `value`.")
    return shares


def _selector(rule: Mapping[str, Any]) -> dict[str, Any]:
    return {key: item for key, item in rule.items() if key != "value"}


def _check_rule(rule: Any) -> dict[str, Any]:
    if not isinstance(rule, Mapping):
        raise ConfigError(f"expected a rule, such as {{role: bias, value: 0}}, got {show(rule)}.")
    keys = ("value", *selectors.KEYS)
    for key in rule.keys() - set(keys):
        raise ConfigError(f"unknown key of a rule (set to {show(rule[key])}). {suggest(key, keys)}", key)
    if "value" not in rule:
        raise ConfigError(f"the rule {show(rule)} has no `value`.")
    selector = selectors.check_selector(_selector(rule)) if _selector(rule) else {}
    with under("value"):
        return selector | {"value": schedules.check_value(rule["value"])}
