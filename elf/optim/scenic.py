"""Translates a Scenic config's optimizer into an `optimizer` section."""

import inspect
from collections.abc import Mapping
from typing import Any

from elf.config.imports import keywords
from elf.config.schema import validate
from elf.config.syntax import plain
from elf.errors import ConfigError, listing, suggest, under, warn
from elf.optim.config import DECAY_NAMES, OptimizerConfig, catalogue, find_factory

_SKIP = "skip_scale_and_bias_regularization"
_FREEZE = "freeze_params_reg_exp"
# The keys that an old-style config has at its top level, and their new-style names.
_OUTER = {_SKIP: _SKIP, "grad_clip_configs": "grad_clip"}
_RENAMED = {"beta1": "b1", "beta2": "b2", "epsilon": "eps", "weight_decay_rate": "weight_decay"}
# The keys that Scenic reads only inside `optimizer_configs`.
_INNER = ("weight_decay", "momentum", "nesterov", "b1", "b2", "eps", "grad_clip", _FREEZE, *_RENAMED)
_CLIPS = {
    "clip_by_global_norm": "global_norm",
    "adaptive_grad_clip": "adaptive",
    "clip": "value",
    "clip_by_block_rms": "block_rms",
}
_MASKED = ("sgd", "adamw", "lamb", "adamaxw", "lars")  # Scenic's skip setting affects only these.


def from_scenic(config: Mapping[str, Any], *, learning_rate: Any = None) -> dict[str, Any]:
    """Returns the `optimizer` section, as a dict, that corresponds to a Scenic config.

    - `config` is a whole Scenic config, in the old style or the new, or its `optimizer_configs` alone.
    - `learning_rate` is a number, a schedule or a list of rules. Without it, the config's `lr_configs` are translated.

    It warns of each setting for which elf's results would differ from Scenic's.
    """
    options = _settings(config)
    name = options.pop("optimizer")
    skips_vectors = bool(options.pop(_SKIP, None))
    frozen = options.pop(_FREEZE, None)
    clip = _clip(options.pop("grad_clip", None))
    if clip and options.get("weight_decay") and name == "sgd":
        warn(
            "Results will differ: Scenic clips SGD's weight decay along with the gradient, and elf the gradient alone."
        )
    clip = _with_max_grad_norm(clip, plain(config.get("max_grad_norm")))
    options["weight_decay"] = _decay(name, options.get("weight_decay"), skips_vectors=skips_vectors)
    if penalty := plain(config.get("l2_decay_factor")):
        options["weight_decay"] = _with_l2_penalty(name, options["weight_decay"], penalty, is_clipped=bool(clip))
    if explicit := config.get("explicit_weight_decay"):
        warn(
            f"explicit_weight_decay ({explicit}) is left out, because only some of Scenic's trainers apply it. "
            "If yours does, give the kernels that weight_decay, with an optimizer such as adamw."
        )
    if clip and frozen and clip["method"] == "global_norm":
        warn("Results will differ: Scenic counts frozen parameters' gradients in the clipped norm, and elf does not.")
    if name == "sgd" and options.get("nesterov") and not options.get("momentum"):
        warn("nesterov has no momentum, so this is plain SGD, as it is in Scenic. Set momentum, such as 0.9.")
    if learning_rate is None and config.get("lr_configs"):
        with under("lr_configs"):
            learning_rate = _learning_rate(plain(config["lr_configs"]))
    section = {"name": name, **options, "clip": clip}
    if learning_rate is not None:
        section["learning_rate"] = plain(learning_rate)
    if frozen is not None:
        section["freeze"] = {"regex": frozen}
    with under("optimizer_configs"):
        validate(OptimizerConfig, section)
    return section


def _settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the optimizer's settings as one flat mapping in Scenic's new style."""
    inner = plain(config.get("optimizer_configs") or {})
    outer = {key: plain(config[key]) for key in _OUTER if key in config}
    if "optimizer_configs" in config or not _is_section(config):
        _warn_of_misplaced(config)
    if "optimizer" in inner:
        if "optimizer" in config:
            raise ConfigError("the optimizer is named here and in optimizer_configs too. Keep one.", "optimizer")
        if outer:
            warn(f"Scenic ignores {listing(outer)} beside a new-style optimizer_configs, and so does elf. Move it in.")
        return _renamed(inner)
    if "optimizer" not in config:
        raise ConfigError("the config names no optimizer, here or in optimizer_configs.", "optimizer")
    name = config["optimizer"]
    if "optimizer_configs" not in config and _is_section(config):
        inner = {key: plain(config[key]) for key in config if key not in _OUTER}
    old_names = {
        "momentum": {"optimizer": "sgd", "momentum": inner.get("momentum", 0.9)},
        "nesterov": {"optimizer": "sgd", "nesterov": True},
        "adam": {"optimizer": "adamw" if "weight_decay" in inner else "adam"},
    }
    algorithm = old_names.get(name, {"optimizer": name})
    moved_in = {_OUTER[key]: value for key, value in outer.items()}
    return _renamed(inner | algorithm | moved_in)


def _is_section(config: Mapping[str, Any]) -> bool:
    """Returns whether the mapping holds only optimizer settings. A whole config also has a model and data."""
    options = {option for factory in catalogue().values() for option in keywords(factory)}
    return set(config) <= {"optimizer", "grad_clip", _FREEZE, *_OUTER, *_RENAMED, *options}


def _warn_of_misplaced(config: Mapping[str, Any]) -> None:
    if misplaced := [key for key in _INNER if config.get(key)]:
        warn(f"Scenic ignores {listing(misplaced)} outside optimizer_configs, and so does elf. Move it in.")


def _renamed(settings: dict[str, Any]) -> dict[str, Any]:
    return {_RENAMED.get(key, key): value for key, value in settings.items()}


def _clip(settings: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Returns the `clip` section for Scenic's `grad_clip`, or None if Scenic would not clip."""
    if not settings:
        return None
    method = settings.get("clip_method")
    value = settings.get("clip_value")
    if method is None or value is None:
        if any(item is not None for item in settings.values()):
            warn(f"grad_clip is {settings}. Without both clip_method and clip_value, neither Scenic nor elf clips.")
        return None
    if method not in _CLIPS:
        raise ConfigError(
            f"{method!r} is not a clipping method, so Scenic did not clip. {suggest(method, _CLIPS)}", "clip_method"
        )
    return {"method": _CLIPS[method], "value": value}


def _with_max_grad_norm(clip: dict[str, Any] | None, norm: float | None) -> dict[str, Any] | None:
    """Returns one `clip` section for two limits: Scenic's trainers clip to `max_grad_norm`, and then apply `clip`."""
    if not norm:
        return clip
    if clip and clip["method"] != "global_norm":
        warn(f"max_grad_norm ({norm}) is left out, because elf clips in one way only, and grad_clip names another.")
        return clip
    return {"method": "global_norm", "value": min(norm, clip["value"]) if clip else norm}


def _decay_parameter(name: str) -> inspect.Parameter | None:
    """Returns the optimizer's parameter for weight decay. Where it has none, elf adds the decay to the gradient."""
    with under("optimizer"):
        declared = keywords(find_factory(name))
    return next((declared[key] for key in DECAY_NAMES if key in declared), None)


def _decay(name: str, decay: float | None, *, skips_vectors: bool) -> Any:
    """Returns the `weight_decay` option: a number, or rules if vectors are exempt."""
    parameter = _decay_parameter(name)
    if decay is None:  # Scenic uses optax's default, and then makes no exception for biases.
        return parameter.default if parameter and parameter.default else 0.0
    if not (decay and skips_vectors):
        return decay
    if name not in _MASKED:
        warn(f"Results will differ: Scenic ignores {_SKIP} for {name}, and elf applies it.")
    return [{"ndim": 1, "value": 0.0}, {"value": decay}]


def _with_l2_penalty(name: str, decay: Any, factor: float, *, is_clipped: bool) -> Any:
    """Returns the `weight_decay` option with `l2_decay_factor` added, if the optimizer allows that.

    Scenic's models add factor / 2 x the squares of all arrays of two or more axes to the loss.
    """
    if _decay_parameter(name):
        warn(
            f"l2_decay_factor ({factor}) is left out, because the weight_decay of {name} is not an L2 penalty. "
            "Add the penalty to your task's loss."
        )
        return decay
    if is_clipped:
        warn("Results will differ: Scenic clips the gradient of l2_decay_factor too, and elf adds it after clipping.")
    if isinstance(decay, list):
        vector_decay, matrix_decay = (rule["value"] for rule in decay)
    else:
        vector_decay = matrix_decay = decay
    return [{"ndim": [0, 1], "value": vector_decay}, {"value": matrix_decay + factor}]


def _learning_rate(settings: Mapping[str, Any]) -> Any:
    """Returns the `learning_rate` option for `lr_configs`. A curve that no schedule gives exactly is an error.

    A decay is assumed to last for the whole run.
    """
    factors = settings.get("factors", "") if "learning_rate_schedule" in settings else "constant"
    names = {factor.strip() for factor in factors.split("*")}
    base = settings.get("base_learning_rate")
    warmup = settings.get("warmup_steps", 0)
    if base is not None and names == {"constant"}:
        return base
    if base is not None and "constant" in names and ("linear_warmup" in names or not warmup):
        start = {"base": base, "warmup": warmup, "warmup_from": base * settings.get("warmup_alpha", 0)}
        decay = names - {"constant", "linear_warmup"}
        if not decay:
            return {"schedule": "constant", **start}
        if decay == {"linear_decay"}:
            return {"schedule": "linear", **start, "end": settings.get("end_learning_rate", 0.0)}
        cycle = settings.get("steps_per_cycle")
        is_one_cycle = settings.get("total_steps", cycle) == cycle and not settings.get("start_decay_step")
        if decay == {"cosine_decay"} and is_one_cycle:
            return {"schedule": "cosine", **start, "end": base * settings.get("alpha", 0)}
    raise ConfigError(f"elf has no schedule that equals {factors!r} with these settings. Pass `learning_rate=`.")
