"""The config's `optimizer` section."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import pydantic

from elf.config.imports import keywords, with_defaults
from elf.config.schema import Count, Positive, Section, show, validate
from elf.errors import ConfigError, suggest, under
from elf.optim import factories, rules, schedules
from elf.optim.modifiers import Modifier
from elf.optim.muon import MuonConfig
from elf.selectors import Selector

_DECAYS = ("b1", "b2", "b3", "momentum")


class ClipConfig(Section):
    method: Literal["global_norm", "adaptive", "value", "block_rms"] = "global_norm"
    """What is limited: the gradient's norm, each unit's norm over its weights', each entry, or each array's RMS."""
    value: Positive = 1.0
    """The limit."""


class OptimizerConfig(Section):
    """Any other key is an option of the optimizer that `name` picks."""

    model_config = pydantic.ConfigDict(extra="allow")

    name: str = "adamw"
    """`muon`, an optimizer of optax or optax.contrib, or `module:function`."""
    learning_rate: rules.Option = 1e-3
    """A number, a schedule or rules. An optimizer that sets its own rate, such as `prodigy`, keeps its default."""
    weight_decay: rules.Option = 0.0
    """A number, a schedule or rules."""
    clip: ClipConfig | None = ClipConfig()
    """Limits the gradient of the trainable parameters. null for none."""
    freeze: Selector | None = None
    """Parameters that get no gradient, optimizer state or EMA copy."""
    modifiers: list[Modifier] = []
    """Applied in order, after the rules."""

    @property
    def options(self) -> dict[str, Any]:
        return {"learning_rate": self.learning_rate, "weight_decay": self.weight_decay, **(self.model_extra or {})}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _own_options(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        with under("name"):
            name = validate(str, given.get("name", "adamw"))
            factory = None if name == "muon" else factories.find(name)
        own = {key: value for key, value in given.items() if key not in cls.model_fields}
        if factory is None:
            _refuse_unknown(own, name, [*cls.model_fields, *MuonConfig.model_fields])
            return {**given, **validate(MuonConfig, own).plain()}
        supplied = ("learning_rate", *factories.DECAY_NAMES, *factories.MASK_NAMES)
        declared = {key: p.default for key, p in keywords(factory).items()}
        if ":" not in name:
            _refuse_unknown(own, name, [*cls.model_fields, *(key for key in declared if key not in supplied)])
        options = with_defaults(factory, own, name, supplied)
        for key, value in own.items():
            with under(key):
                options[key] = _like(declared.get(key), value)
        rate = {"learning_rate": declared["learning_rate"]} if isinstance(declared["learning_rate"], float) else {}
        return {**rate, **given, **options}

    @pydantic.model_validator(mode="after")
    def _ranges(self) -> Self:
        for option in ("learning_rate", "weight_decay", *_DECAYS):
            for key, value in rules.values(self.options.get(option)).items():
                with under(option, key):
                    _check_range(option, value)
        return self


def _refuse_unknown(own: Mapping[str, Any], name: str, keys: list[str]) -> None:
    for key in own.keys() - set(keys):
        hint = "Give `weight_decay` rules instead." if key in factories.MASK_NAMES else suggest(key, keys)
        raise ConfigError(f"unknown option of {name} (set to {show(own[key])}). {hint}", key)


def _like(default: Any, value: Any) -> Any:
    """Checks an option against the kind of its default, since optax's annotations admit nearly anything."""
    if value is None or value == "None":
        return None
    if isinstance(default, bool):
        return validate(bool, value)
    if isinstance(default, float) or rules.is_rules(value) or (isinstance(value, Mapping) and "schedule" in value):
        return rules.check_option(value)
    return (
        validate(Count, value)
        if isinstance(default, int) and isinstance(value, float) and value % 1 == 0 < value
        else value
    )


def _check_range(option: str, value: Any) -> None:
    for number in [] if value is None else schedules.extremes(schedules.check_value(value)):
        if number < 0 or (option in _DECAYS and number >= 1):
            raise ConfigError(f"{number} is not valid: it should be at least 0{' and below 1' * (option in _DECAYS)}.")
    is_cosine = isinstance(value, Mapping) and value["schedule"] == "cosine"
    if option == "learning_rate" and is_cosine and value["end"] > value["base"]:
        raise ConfigError(
            f"`end` ({value['end']}) is above `base` ({value['base']}), so the rate would climb. Lower `end`.", "end"
        )
