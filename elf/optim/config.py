"""The config's sections `optimizer` and `phases`, and the optimizers that they can name.

Those are optax's, optax.contrib's, Muon, and the user's own.
"""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

import optax
import pydantic
from pydantic import AfterValidator

from elf.config import layers
from elf.config.imports import find_function, keywords, with_defaults
from elf.config.schema import Count, Positive, Section, show, validate
from elf.errors import ConfigError, suggest, under
from elf.optim import rules, schedules
from elf.optim.muon import MuonConfig
from elf.optim.rules import Modifier
from elf.selectors import Selector

_DECAYS = ("b1", "b2", "b3", "momentum")


_RUN_WIDE_KEYS = ("freeze", "freeze_statistics")

_KEPT_BY_ANOTHER_OPTIMIZER = ("clip", "learning_rate")
Factory = Callable[..., optax.GradientTransformation]

DECAY_NAMES = ("weight_decay", "weight_decay_rate")
_MASK_NAMES = ("mask", "weight_decay_mask")  # Rules for `weight_decay` replace these.

NEEDS_LOSS = "needs the loss as well as its gradient"
_REFUSED = {
    **dict.fromkeys(("lbfgs", "polyak_sgd", "momo", "momo_adam", "reduce_on_plateau"), NEEDS_LOSS),
    **dict.fromkeys(
        ("schedule_free", "schedule_free_adamw", "schedule_free_sgd"),
        "must be evaluated at other weights than those it trains",
    ),
    **dict.fromkeys(("lookahead", "mechanize", "sam"), "wraps another optimizer"),
    "dpsgd": "needs each example's own gradient",
    "sophia": "needs the loss function, to estimate curvature",
}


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
    freeze_statistics: bool = True
    """A layer whose parameters are all frozen keeps its state. In a `FlaxTask`, its BatchNorm also uses that state."""
    modifiers: list[Modifier] = []
    """Applied in order, after the rules."""

    @property
    def options(self) -> dict[str, Any]:
        return {"learning_rate": self.learning_rate, "weight_decay": self.weight_decay, **(self.model_extra or {})}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _resolve_options(cls, given: Any) -> Any:
        """Checks the options of the optimizer that `name` picks, and writes out its defaults."""
        if not isinstance(given, Mapping):
            return given
        with under("name"):
            name = validate(str, given.get("name", "adamw"))
            factory = None if name == "muon" else find_factory(name)
        extra = {key: value for key, value in given.items() if key not in cls.model_fields}
        if factory is None:
            _refuse_unknown(extra, name, [*cls.model_fields, *MuonConfig.model_fields])
            return {**given, **validate(MuonConfig, extra).plain()}

        supplied = ("learning_rate", *DECAY_NAMES, *_MASK_NAMES)
        defaults = {key: parameter.default for key, parameter in keywords(factory).items()}
        if ":" not in name:
            settable = [key for key in defaults if key not in supplied]
            _refuse_unknown(extra, name, [*cls.model_fields, *settable])
        options = with_defaults(factory, extra, name, supplied)
        for key, value in extra.items():
            with under(key):
                options[key] = _check_against_default(value, defaults.get(key))
        if isinstance(defaults["learning_rate"], float):
            return {"learning_rate": defaults["learning_rate"], **given, **options}
        return {**given, **options}

    @pydantic.model_validator(mode="after")
    def _check_ranges(self) -> Self:
        for option in ("learning_rate", "weight_decay", *_DECAYS):
            for key, value in rules.values(self.options.get(option)).items():
                with under(option, key):
                    _check_range(option, value)
        return self


def _check_phase_name(name: str) -> str:
    if not re.fullmatch(r"[\w-]+", name):
        raise ConfigError(f"{show(name)} cannot be part of a metric's name. Use only letters, digits, _ and -.")
    return name


class PhaseConfig(Section):
    name: Annotated[str, AfterValidator(_check_phase_name)]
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

    @contextlib.contextmanager
    def locating_errors(self, number: int) -> Iterator[None]:
        """Gives an error the key that the user wrote, which is in this phase's `optimizer` or in the run's."""
        try:
            yield
        except ConfigError as error:
            option = error.key.partition(".")[0]
            is_inherited = option not in self.optimizer and "name" not in self.optimizer
            with under("optimizer" if is_inherited else f"phases.{number}.optimizer"):
                raise


def check_phases(configs: Sequence[PhaseConfig], run: OptimizerConfig) -> None:
    """Makes the checks that need no model."""
    for number, config in enumerate(configs):
        if config.name in [other.name for other in configs[:number]]:
            raise ConfigError(f"two phases are named {config.name!r}. Rename one.", f"phases.{number}.name")
        with config.locating_errors(number):
            config.merged_optimizer(run)


def catalogue() -> dict[str, Factory]:
    """Returns the optimizers of optax and optax.contrib that elf can run, by name."""
    optimizers = {}
    for module in (optax.contrib, optax):
        for name, value in vars(module).items():
            if name.startswith(("scale_by", "_")) or name in _REFUSED:
                continue
            is_function = inspect.isfunction(value) or name.startswith("nadam")  # nadam and nadamw are partials.
            if is_function and "learning_rate" in keywords(value):
                optimizers[name] = value
    return optimizers


def find_factory(name: str) -> Factory:
    """Returns the factory for an optimizer's name or a `module:function`."""
    if ":" in name:
        factory = find_function(name)
        if "learning_rate" not in keywords(factory):
            raise ConfigError(f"{name} must take `learning_rate`, and return an optax transformation.")
        return factory
    if name in _REFUSED:
        raise refusal(name, _REFUSED[name])
    known = catalogue()
    if name not in known:
        raise ConfigError(f"{name!r} is not an optimizer. {suggest(name, sorted(known))}")
    return known[name]


def refusal(name: str, reason: str, key: str = "") -> ConfigError:
    advice = f" {schedules.INSTEAD_OF_PLATEAU}" if "plateau" in name else ""
    return ConfigError(f"{name!r} {reason}. elf runs optimizers that need only gradients and parameters.{advice}", key)


def with_weight_decay(factory: Factory) -> Factory:
    """Returns a factory that takes `weight_decay`.

    The decay goes to the optimizer's own option if it has one. Otherwise it is added to the gradient.
    """
    decay_name = next((name for name in DECAY_NAMES if name in keywords(factory)), None)

    def decayed(weight_decay: Any, **options: Any) -> optax.GradientTransformation:
        if decay_name:
            return factory(**{decay_name: weight_decay}, **options)
        if isinstance(weight_decay, float) and weight_decay == 0:
            return factory(**options)
        return optax.chain(optax.add_decayed_weights(weight_decay), factory(**options))

    return decayed


def _refuse_unknown(options: Mapping[str, Any], name: str, valid_keys: list[str]) -> None:
    for key, value in options.items():
        if key not in valid_keys:
            hint = "Give `weight_decay` rules instead." if key in _MASK_NAMES else suggest(key, valid_keys)
            raise ConfigError(f"unknown option of {name} (set to {show(value)}). {hint}", key)


def _check_against_default(value: Any, default: Any) -> Any:
    """Returns an option, checked against the type of its default, since optax's annotations admit nearly anything."""
    if value is None or value == "None":
        return None
    if isinstance(default, bool):
        return validate(bool, value)
    if isinstance(default, float) or rules.is_rules(value) or schedules.is_schedule(value):
        return rules.check_option(value)
    if isinstance(default, int) and isinstance(value, float) and value.is_integer() and value > 0:
        return validate(Count, value)  # YAML reads 1e3 as a float.
    return value


def _check_range(option: str, value: Any) -> None:
    if value is None:
        return
    is_decay = option in _DECAYS
    for number in schedules.extremes(schedules.check_value(value)):
        if number < 0 or (is_decay and number >= 1):
            valid_range = "at least 0 and below 1" if is_decay else "at least 0"
            raise ConfigError(f"{number} is not valid: it should be {valid_range}.")
    is_cosine = isinstance(value, Mapping) and value["schedule"] == "cosine"
    if option == "learning_rate" and is_cosine and value["end"] > value["base"]:
        raise ConfigError(
            f"`end` ({value['end']}) is above `base` ({value['base']}), so the learning rate would rise. Lower `end`.",
            "end",
        )
