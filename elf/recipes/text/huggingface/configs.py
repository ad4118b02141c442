"""Translates between a model's config.json and a `Shape`. A feature that a `Transformer` lacks is refused by name."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn, Self

import elf
from elf.recipes.depth import MOST_LAYERS
from elf.recipes.text.pretrained import PretrainedModel
from elf.recipes.text.rope import DEFAULT_BASE, RopeScaling
from elf.recipes.text.transformer import Bias, Shape

Config = Mapping[str, Any]

_ARCHITECTURES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
_GELUS: dict[str, Any] = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}

# A config.json may leave out any key that has transformers' default for its family.
_ROTARY = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "rms_norm_eps": 1e-6}
_QWEN = _ROTARY | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_DEFAULTS: dict[str, Config] = {
    "gpt2": {
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
    },
    "llama": _ROTARY | {"vocab_size": 32000, "intermediate_size": 11008, "max_position_embeddings": 2048},
    "mistral": {
        **_ROTARY,
        "vocab_size": 32000,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}


class Reader:
    """One model's config.json. Errors name the `model`, under the option `key`."""

    def __init__(self, config: Config, model: str, key: str) -> None:
        self._model = model
        self._key = key
        self._family = config.get("model_type")
        if not isinstance(self._family, str) or self._family not in _ARCHITECTURES:
            families = ", ".join(_ARCHITECTURES)
            problem = f"{model} has the model_type {self._family!r}, and the ones that are implemented are {families}."
            raise elf.ConfigError(problem, key)
        self._config = {**_DEFAULTS[self._family], **config}

    @classmethod
    def of(cls, model: PretrainedModel) -> Self:
        return cls(model.config, model.name, model.key)

    def shape(self) -> Shape:
        """Returns the model's shape, with the longest context that it takes."""
        if self._config.get("quantization_config"):
            self._refuse("quantization_config", "quantisation", "Use the model that it was made from.")
        return self._gpt2_shape() if self._family == "gpt2" else self._rotary_shape()

    def sliding_window(self) -> int | None:
        """Returns how many tokens attention sees, if any layer limits that."""
        config = self._config
        is_used = self._family == "mistral"
        if self._family in ("qwen2", "qwen3") and config.get("use_sliding_window"):
            is_used = self._count("num_hidden_layers") > config["max_window_layers"]
            if config.get("layer_types"):
                is_used = "sliding_attention" in config["layer_types"]
        return self._count("sliding_window") if is_used and config["sliding_window"] else None

    def _gpt2_shape(self) -> Shape:
        self._require("scale_attn_weights", True, "attention without a scale")
        self._require("scale_attn_by_inverse_layer_idx", False, "a scale for each layer")
        self._require("add_cross_attention", False, "cross-attention")
        if str(self._config["activation_function"]) not in _GELUS:
            self._refuse("activation_function", "that activation")
        width, heads = self._count("n_embd"), self._count("n_head")
        return Shape(
            vocabulary=self._count("vocab_size"),
            context=self._count("n_positions"),
            layers=self._layers("n_layer"),
            heads=heads,
            kv_heads=heads,
            width=width,
            head_width=width // heads,
            mlp_width=self._count("n_inner", 4 * width),
            activation=_GELUS[self._config["activation_function"]],
            norm_epsilon=self._positive(self._config["layer_norm_epsilon"], "layer_norm_epsilon"),
            bias=True,
            tied=bool(self._config["tie_word_embeddings"]),
        )

    def _rotary_shape(self) -> Shape:
        config = self._config
        self._require("hidden_act", "silu", "that activation")
        self._require("partial_rotary_factor", 1, "RoPE on a part of each head")
        width, heads = self._count("hidden_size"), self._count("num_attention_heads")
        rope_base, rope_scaling = self._rope()
        return Shape(
            vocabulary=self._count("vocab_size"),
            context=self._count("max_position_embeddings"),
            layers=self._layers("num_hidden_layers"),
            heads=heads,
            kv_heads=self._count("num_key_value_heads", heads),
            width=width,
            head_width=self._count("head_dim", width // heads),
            mlp_width=self._count("intermediate_size"),
            activation="swiglu",
            norm="rms",
            norm_epsilon=self._positive(config["rms_norm_eps"], "rms_norm_eps"),
            qk_norm=self._family == "qwen3",
            positions="rope",
            rope_base=rope_base,
            rope_scaling=rope_scaling,
            bias=self._bias(),
            tied=bool(config.get("tie_word_embeddings")),
        )

    def _rope(self) -> tuple[float, RopeScaling | None]:
        """Returns RoPE's base and its scaling.

        Newer configs keep both in `rope_parameters`, and older ones in `rope_theta` and `rope_scaling`.
        """
        name = "rope_scaling" if self._config.get("rope_scaling") else "rope_parameters"
        rope = self._config.get(name) or {}
        if not isinstance(rope, dict) or rope.get("partial_rotary_factor") not in (None, 1):
            self._refuse(name, "that kind of RoPE")
        base = self._positive(rope.get("rope_theta", self._config.get("rope_theta", DEFAULT_BASE)), "rope_theta")
        kind = rope.get("rope_type", rope.get("type", "default"))
        if kind == "default":
            return base, None
        if kind != "llama3":
            self._refuse(name, f"the RoPE scaling {kind!r}", "The only one is llama3.")
        return base, RopeScaling.parse({key: rope[key] for key in RopeScaling._fields if key in rope}, self._key)

    def _bias(self) -> Bias:
        if self._family == "qwen2":
            return "qkv"
        in_attention = self._family != "mistral" and self._config.get("attention_bias")
        if self._family == "llama" and self._config.get("mlp_bias"):
            if not in_attention:
                self._refuse("mlp_bias", "a model with biases in the MLP alone")
            return True
        return "attention" if in_attention else False

    def _count(self, name: str, default: int | None = None) -> int:
        value = self._config.get(name)
        if value is None and default:
            return default
        if type(value) is not int or value < 1:
            self._reject_value(name, value, "a positive integer")
        return value

    def _layers(self, name: str) -> int:
        layers = self._count(name)
        if layers > MOST_LAYERS:
            self._reject_value(name, layers, f"at most {MOST_LAYERS:,}, since more layers would take too much memory")
        return layers

    def _positive(self, value: Any, name: str) -> float:
        if type(value) not in (int, float) or not value > 0:
            self._reject_value(name, value, "a positive number")
        return float(value)

    def _reject_value(self, name: str, value: Any, expected: str) -> NoReturn:
        problem = f"the config.json of {self._model} has {name}: {json.dumps(value)}. It must be {expected}."
        raise elf.ConfigError(problem, self._key)

    def _require(self, name: str, value: Any, otherwise: str) -> None:
        if self._config.get(name) not in (None, value):
            self._refuse(name, otherwise)

    def _refuse(self, name: str, feature: str, advice: str = "") -> NoReturn:
        setting = f"{name}: {json.dumps(self._config[name]):.200}"
        problem = f"{self._model} has {setting}, and {feature} is not implemented. {advice}"
        raise elf.ConfigError(problem.strip(), self._key)


def config_for(shape: Shape) -> dict[str, Any]:
    """Returns the config.json of a model that computes what this shape does. It may have more biases."""
    if shape.positions == "learned":
        family, settings = "gpt2", _gpt2_config(shape)
    else:
        family, settings = _rotary_config(shape)
    return {
        "architectures": [_ARCHITECTURES[family]],
        "model_type": family,
        "vocab_size": shape.vocabulary,
        "tie_word_embeddings": shape.tied,
        **settings,
    }


def _gpt2_config(shape: Shape) -> dict[str, Any]:
    kv_heads, head_width = shape.kv_shape
    _check_options(
        "the only family with learned positions is GPT-2",
        norm=(shape.norm, ["layer"]),
        activation=(shape.activation, ["gelu", "gelu_tanh"]),
        kv_heads=(kv_heads, [shape.heads]),
        head_width=(head_width, [shape.width / shape.heads]),
        qk_norm=(shape.qk_norm, [False]),
    )
    return {
        "n_positions": shape.context,
        "n_layer": shape.layers,
        "n_head": shape.heads,
        "n_embd": shape.width,
        "n_inner": shape.mlp_width,
        "activation_function": "gelu" if shape.activation == "gelu" else "gelu_new",
        "layer_norm_epsilon": shape.norm_epsilon,
        "embd_pdrop": shape.dropout,
        "resid_pdrop": shape.dropout,
        "attn_pdrop": 0.0,
    }


def _rotary_config(shape: Shape) -> tuple[str, dict[str, Any]]:
    _check_options(
        "the families with rotary positions are Llama and its kin",
        norm=(shape.norm, ["rms"]),
        activation=(shape.activation, ["swiglu"]),
    )
    if shape.qk_norm:
        _check_options("the only family with qk_norm is Qwen3", bias=(shape.bias, [False, "qkv", "attention"]))
        family, biases = "qwen3", {"attention_bias": bool(shape.bias)}
    elif shape.bias == "qkv":
        family, biases = "qwen2", {}
    else:
        if shape.width % shape.heads:
            problem = f"{shape.width} is no multiple of the {shape.heads} heads, and Llama's width must be."
            raise elf.ConfigError(f"{problem} Export it as a .safetensors file.", "task.width")
        family, biases = "llama", {"attention_bias": bool(shape.bias), "mlp_bias": shape.bias is True}
    kv_heads, head_width = shape.kv_shape
    return family, {
        "max_position_embeddings": shape.context,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": kv_heads,
        "hidden_size": shape.width,
        "head_dim": head_width,
        "intermediate_size": shape.mlp_width,
        "hidden_act": "silu",
        "rms_norm_eps": shape.norm_epsilon,
        # Every release of transformers reads this older layout.
        "rope_theta": shape.rope_base,
        "rope_scaling": {"rope_type": "llama3", **shape.rope_scaling._asdict()} if shape.rope_scaling else None,
        **biases,
    }


def _check_options(reason: str, **options: tuple[Any, list[Any]]) -> None:
    """Raises for an option that the family cannot express. Each comes as its value and the allowed values."""

    def text(value: Any) -> str:
        return f"{value:g}" if isinstance(value, float) else str(value).lower()

    for name, (value, allowed) in options.items():
        if value not in allowed:
            raise elf.ConfigError(
                f"{text(value)} has no Hugging Face model: {reason}, which needs {' or '.join(map(text, allowed))}. "
                "Export this run as a .safetensors file.",
                f"task.{name}",
            )
