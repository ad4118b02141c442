"""Finds optimizers by name, in optax, optax.contrib or the user's code, and gives each a `weight_decay` option."""

import inspect
from collections.abc import Callable
from typing import Any

import optax

from elf.config.imports import find_function, keywords
from elf.errors import ConfigError, suggest

Factory = Callable[..., optax.GradientTransformation]

DECAY_NAMES = ("weight_decay", "weight_decay_rate")
MASK_NAMES = ("mask", "weight_decay_mask")  # Rules for `weight_decay` replace these.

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


def find(name: str) -> Factory:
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
    advice = " Use a schedule, and `stop` to end a run that no longer improves." if "plateau" in name else ""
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
