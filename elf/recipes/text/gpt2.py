"""Loads a pretrained GPT-2 as the shape and the parameters of a `Transformer`."""

from typing import Any

import numpy as np

import elf
from elf.recipes.text import pretrained
from elf.recipes.text.transformer import Shape


def shape(model: str, key: str) -> Shape:
    config = pretrained.settings(model, "gpt2", key)
    return Shape(
        vocabulary=config["vocab_size"],
        context=config["n_positions"],
        layers=config["n_layer"],
        heads=config["n_head"],
        width=config["n_embd"],
        mlp_width=config.get("n_inner") or 4 * config["n_embd"],
        activation="gelu_tanh",
        bias=True,
        scan=True,
    )


def load(model: str, key: str) -> dict[str, Any]:
    """Returns the model's weights as the parameters of a `Transformer`, with the blocks stacked for `scan`."""
    arrays = {name.removeprefix("transformer."): array for name, array in pretrained.weights(model, key).items()}
    layers = range(shape(model, key).layers)

    def stacked(name: str, weight_name: str = "kernel") -> dict[str, np.ndarray]:
        return {
            weight_name: np.stack([arrays[f"h.{layer}.{name}.weight"] for layer in layers]),
            "bias": np.stack([arrays[f"h.{layer}.{name}.bias"] for layer in layers]),
        }

    try:
        # GPT-2 keeps the query, key and value projections side by side in one layer.
        qkv = stacked("attn.c_attn")
        kernels = np.split(qkv["kernel"], 3, -1)
        biases = np.split(qkv["bias"], 3, -1)
        return {
            "tokens": {"embedding": arrays["wte.weight"]},
            "positions": {"embedding": arrays["wpe.weight"]},
            "blocks": {
                "query": {"kernel": kernels[0], "bias": biases[0]},
                "key": {"kernel": kernels[1], "bias": biases[1]},
                "value": {"kernel": kernels[2], "bias": biases[2]},
                "out": stacked("attn.c_proj"),
                "up": stacked("mlp.c_fc"),
                "down": stacked("mlp.c_proj"),
                "attention_norm": stacked("ln_1", "scale"),
                "mlp_norm": stacked("ln_2", "scale"),
            },
            "final_norm": {"scale": arrays["ln_f.weight"], "bias": arrays["ln_f.bias"]},
        }
    except KeyError as error:
        raise elf.ConfigError(f"the weights of {model} lack {error}.", key) from None
