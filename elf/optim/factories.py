"""Optimizers by name, from optax, optax.contrib or the user's code, all taking the same weight decay."""

import inspect
from collections.abc import Callable
from typing import Any

import optax

from elf.config.imports import find_function, keywords
from elf.errors import ConfigError, suggest

Factory = Callable[..., optax.GradientTransformation]

DECAY_NAMES = ("weight_decay", "weight_decay_rate")
MASK_NAMES = ("mask", "weight_decay_mask")  # rules do their job

_REFUSED = {
    **dict.fromkeys(("lbfgs", "polyak_sgd", "momo", "momo_adam"), "needs the loss as well as its gradient"),
    **dict.fromkeys(
        ("schedule_free", "schedule_free_adamw", "schedule_free_sgd"),
        "must be evaluated at other weights than those it trains",
    ),
    **dict.fromkeys(("lookahead", "mechanize", "sam"), "wraps another optimizer"),
    "dpsgd": "needs each example's own gradient",
    "sophia": "needs the loss function, to estimate curvature",
}


def catalogue() -> dict[str, Factory]:
    return {
        name: function
        for module in (optax.contrib, optax)
        for name, function in vars(module).items()
        if inspect.isfunction(function) or name.startswith("nadam")  # those two are partials
        if "learning_rate" in keywords(function) and not name.startswith(("scale_by", "_")) and name not in _REFUSED
    }


def find(name: str) -> Factory:
    if ":" in name:
        factory = find_function(name)
        if "learning_rate" not in keywords(factory):
            raise ConfigError(f"{name} must take `learning_rate`, and return an optax transformation.")
        return factory
    if name in _REFUSED:
        raise ConfigError(f"{name!r} {_REFUSED[name]}. elf runs optimizers that need only gradients and parameters.")
    known = catalogue()
    if name not in known:
        raise ConfigError(f"{name!r} is not an optimizer. {suggest(name, sorted(known))}")
    return known[name]


def with_weight_decay(factory: Factory) -> Factory:
    """Uses the optimizer's own decay where it has one, and else adds it to the gradient."""
    own = next((name for name in DECAY_NAMES if name in keywords(factory)), None)

    def decayed(weight_decay: Any, **options: Any) -> optax.GradientTransformation:
        if own:
            return factory(**{own: weight_decay}, **options)
        if isinstance(weight_decay, float) and weight_decay == 0:
            return factory(**options)
        return optax.chain(optax.add_decayed_weights(weight_decay), factory(**options))

    return decayed
