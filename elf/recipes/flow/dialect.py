"""Translates a config file of the original ELF code into an elf config. Absent keys take that code's defaults."""

import dataclasses
import difflib
import itertools
import math
import warnings
from pathlib import Path
from typing import Any, Literal

import pydantic
from pydantic import PositiveInt
from ruamel.yaml import YAML, YAMLError

import elf
from elf.recipes.flow.options import Options

# These are the task options whose defaults in the original code differ from the recipe's.
_ORIGINAL_DEFAULTS = {
    "latent_std": 1.0,
    "denoiser_p_mean": 0.8,
    "denoiser_noise_scale": 1.0,
    "decoder_prob": 0.5,
    "decoder_noise_scale": 1.0,
    "truncate": True,
}
_WITHOUT_EFFECT = {"attn_dropout", "encoder_checkpoint", "num_workers", "output_dir", "use_compile", "wandb_resume"}
_ADVICE = {"resume": "To go on from that checkpoint, set init.from."}
_PUBLISHED_SAMPLERS = {
    "uncond_sampling_configs.yml": [
        {"method": "sde", "steps": 32, "gamma": 1.5, "self_guidance": 3},
        {"method": "sde", "steps": 64, "gamma": 1, "self_guidance": 3},
    ],
    "cond_sampling_configs.yml": [{"method": "ode", "steps": 64, "guidance": 2}],
}


class _Settings(pydantic.BaseModel):
    """The original's keys that need translating. Its other keys are task options of the same name."""

    data_path: str | None = None
    eval_data_path: str | None = None
    encoder_model_name: str = "t5-small"
    tokenizer_name: str | None = None
    epochs: float = 200
    warmup_steps: int = 5000
    warmup_epochs: float | None = None
    global_batch_size: PositiveInt | None = 512
    batch_size: PositiveInt | None = None
    grad_accum_steps: PositiveInt = 1
    lr: float | None = None
    blr: float = 5e-5
    min_lr: float = 0.0
    lr_schedule: Literal["constant", "cosine"] = "constant"
    optimizer: Literal["muon", "adamw"] = "muon"
    weight_decay: float = 0.0
    adam_b1: float = 0.9
    adam_b2: float = 0.95
    ema_decay1: float = 0.9999
    sampling_configs_path: str | None = None
    online_eval: bool = True
    eval_ppl_model: str = "gpt2-large"
    eval_ppl_batch_size: int = 64
    eval_ppl_max_length: int = 1024
    log_freq: int = 100
    eval_freq: float = 10
    save_freq: float = 100
    use_wandb: bool = False
    wandb_project: str = "ELF"
    wandb_entity: str | None = None
    wandb_run_name: str | None = None
    wandb_tag: str | None = None
    hf_repo_id: str | None = None
    seed: int = 0
    use_bf16: bool = False  # Only the PyTorch port's files have this key.
    gradient_checkpointing: bool = False


class _Samplers(pydantic.BaseModel):
    sampling_method: str = "ode"
    num_sampling_steps: list[int] = [50]
    cfgs: list[float] = [1]
    self_cond_cfg_scales: list[float] = [1]
    time_schedule: str = "logit_normal"
    sde_gamma: float = 0.0


def translate(values: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the elf config for an ELF config, or None if `values` is not one."""
    has_elf_key = "data_path" in values or "encoder_model_name" in values
    has_elf_model = str(values.get("model")).startswith("ELF-")
    if not (has_elf_key or has_elf_model):
        return None
    settings = _parse(_Settings, values, "")
    option_names = {field.name for field in dataclasses.fields(Options)}
    _refuse_unknown_keys(values, {*option_names, *_Settings.model_fields, *_WITHOUT_EFFECT})
    if settings.hf_repo_id:
        _warn("the key 'hf_repo_id' of an ELF config is ignored. elf uploads nothing.")
    micro_batch_size = settings.global_batch_size
    if not micro_batch_size:
        raise elf.ConfigError("elf's batch does not depend on the devices. Set this key.", "global_batch_size")
    task = {
        "name": "flow",
        "encoder": _hub_name(settings.encoder_model_name),
        "tokenizer": settings.tokenizer_name and _hub_name(settings.tokenizer_name),
        "remat": settings.gradient_checkpointing,
        "row_group": max(2, math.gcd(micro_batch_size, Options.row_group)),
        "samplers": _samplers(settings.sampling_configs_path),
        "scorer": _hub_name(settings.eval_ppl_model) if settings.online_eval else None,
        "scorer_max_length": settings.eval_ppl_max_length,
        "sample_batch_size": settings.eval_ppl_batch_size,
    }
    options = {key: value for key, value in values.items() if key in option_names}
    eval_every = f"{settings.eval_freq} epochs" if settings.eval_freq > 0 else None
    save_every = f"{settings.save_freq} epochs" if settings.save_freq > 0 else None
    return {
        "task": task | _ORIGINAL_DEFAULTS | options,
        "data": {"train": settings.data_path, "eval": settings.eval_data_path},
        "seed": settings.seed,
        "epochs": settings.epochs,
        "batch_size": micro_batch_size * settings.grad_accum_steps,
        "accumulation": {"steps": settings.grad_accum_steps, "mode": "multisteps"},
        "optimizer": _optimizer(settings, micro_batch_size),
        "ema": {"decay": settings.ema_decay1, "warmup": False},
        "precision": "bfloat16" if settings.use_bf16 else "float32",
        "checkpoint": {"every": save_every, "keep": 10},
        "eval": {"every": eval_every, "task_every": eval_every, "weights": ["ema"]},
        "log": {"every": max(1, settings.log_freq // settings.grad_accum_steps), **_tracking(settings)},
    }


def _optimizer(settings: _Settings, micro_batch_size: int) -> dict[str, Any]:
    common = {"name": settings.optimizer, "learning_rate": _learning_rate(settings, micro_batch_size)}
    if settings.optimizer == "adamw":
        return common | {"weight_decay": settings.weight_decay, "b1": settings.adam_b1, "b2": settings.adam_b2}
    if settings.weight_decay:
        _warn(f"ELF's Muon ignores weight_decay ({settings.weight_decay}), and so does this run.")
    return common | {"matrices": {"ndim": 2}, "scale": "width", "adam_nesterov": True}


def _learning_rate(settings: _Settings, micro_batch_size: int) -> dict[str, Any]:
    schedule: dict[str, Any] = {"schedule": settings.lr_schedule}
    if settings.lr and settings.lr > 0:
        schedule["base"] = settings.lr
    else:
        schedule["base"] = settings.blr * micro_batch_size * settings.grad_accum_steps / 256
    if settings.warmup_steps >= 0:
        schedule["warmup"] = settings.warmup_steps // settings.grad_accum_steps
    else:
        schedule["warmup"] = f"{settings.warmup_epochs or 0} epochs"
    if settings.lr_schedule == "cosine":
        schedule["end"] = settings.min_lr
    return schedule


def _tracking(settings: _Settings) -> dict[str, Any]:
    if not settings.use_wandb:
        return {}
    tags = [tag.strip() for tag in (settings.wandb_tag or "").split(",")]
    section = {
        "project": settings.wandb_project,
        "entity": settings.wandb_entity,
        "name": settings.wandb_run_name,
        "tags": [tag for tag in tags if tag],
    }
    return {"wandb": section}


def _samplers(name: str | None) -> list[Any]:
    """Returns a sampler for each combination of steps and guidance scales that the file `name` lists."""
    if not name:
        return []
    key = "sampling_configs_path"
    path = Path(name).expanduser()
    if not path.exists() and path.name in _PUBLISHED_SAMPLERS:
        _warn(f"there is no file {name}, so the published samplers of that name are used.")
        return _PUBLISHED_SAMPLERS[path.name]
    try:
        entries = YAML(typ="safe", pure=True).load(path.read_bytes())
    except (OSError, YAMLError) as error:
        raise elf.ConfigError(f"cannot read {name}: {' '.join(str(error).split())}.", key) from None
    if not isinstance(entries, list):
        raise elf.ConfigError(f"{name} must be a list of samplers.", key)
    samplers = []
    for values in entries:
        entry = _parse(_Samplers, values, key)
        _refuse_unknown_keys(values, set(_Samplers.model_fields))
        common = {"method": entry.sampling_method, "gamma": entry.sde_gamma, "time_schedule": entry.time_schedule}
        combinations = itertools.product(entry.num_sampling_steps, entry.cfgs, entry.self_cond_cfg_scales)
        for steps, guidance, self_guidance in combinations:
            samplers.append(common | {"steps": steps, "guidance": guidance, "self_guidance": self_guidance})
    return samplers


def _parse(schema: Any, values: Any, key: str) -> Any:
    try:
        return schema.model_validate(values)
    except pydantic.ValidationError as errors:
        error = errors.errors()[0]
        where = ".".join(str(part) for part in (key, *error["loc"]) if part)
        raise elf.ConfigError(f"{error['input']!r} is not valid: {error['msg']}.", where) from None


def _refuse_unknown_keys(values: dict[str, Any], known: set[str]) -> None:
    """The original code ignores such a key, so that a misspelt one leaves its setting at the default."""
    for key, value in values.items():
        matches = difflib.get_close_matches(str(key), known, 1)
        if key in known or (value is None and (key in _ADVICE or not matches)):
            continue
        advice = _ADVICE.get(key, f"Did you mean {matches[0]!r}?" if matches else "")
        raise elf.ConfigError(f"elf does not read this key of an ELF config. Remove it. {advice}".strip(), key)


def _warn(message: str) -> None:
    warnings.warn(message, elf.ElfWarning, stacklevel=1)


def _hub_name(name: str) -> str:
    """Returns a model's current name on the hub, which has moved some models under their organisations."""
    organisations = {"t5-": "google-t5", "gpt2": "openai-community", "distilgpt2": "distilbert"}
    for prefix, organisation in organisations.items():
        if name.startswith(prefix) and "/" not in name and not Path(name).exists():
            return f"{organisation}/{name}"
    return name
