"""Where each parameter of a `Transformer` lies among a Hugging Face model's arrays."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import linen, traverse_util

from elf.recipes.text.transformer import Shape, abstract_variables

HEAD = "lm_head"
_QKV = ("query", "key", "value")
_GPT2_MODULES = {
    "tokens": "transformer.wte",
    "positions": "transformer.wpe",
    "blocks": "transformer.h",
    "attention_norm": "ln_1",
    **dict.fromkeys(_QKV, "attn.c_attn"),
    "out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
    "final_norm": "transformer.ln_f",
}
_LLAMA_MODULES = {
    "tokens": "model.embed_tokens",
    "blocks": "model.layers",
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
    "final_norm": "model.norm",
}


class Place(NamedTuple):
    """Where one layer's parameter is stored."""

    module: str
    leaf: str
    """It is `weight` or `bias`."""
    shape: tuple[int, ...]
    """The shape of the whole stored array, in the parameter's order of axes."""
    is_transposed: bool
    columns: np.ndarray
    """For each index along the parameter's last axis, the index in the stored array."""

    @property
    def name(self) -> str:
        return f"{self.module}.{self.leaf}"

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.shape[::-1] if self.is_transposed else self.shape


def places(shape: Shape) -> dict[str, list[Place]]:
    """Returns the places of each parameter, by its name. One that `scan` stacks has a place for each layer."""
    params = linen.unbox(abstract_variables(dataclasses.replace(shape, scan=True))["params"])
    found = {}
    for name, array in traverse_util.flatten_dict(params, sep="/").items():
        if not name.startswith("blocks/"):
            found[name] = [_place(shape, name, None, array.shape)]
            continue
        inner = name.removeprefix("blocks/")
        layers = [_place(shape, inner, layer, array.shape[1:]) for layer in range(shape.layers)]
        if shape.scan:
            found[name] = layers
        else:
            found |= {f"blocks_{layer}/{inner}": [place] for layer, place in enumerate(layers)}
    return found


def is_stacked(name: str) -> bool:
    return name.startswith("blocks/")


def by_layer(name: str, parameter: Any, where: list[Place]) -> Iterator[tuple[Place, Any]]:
    """Yields each place of a parameter, with the part of it that goes there. It may be a tree of arrays."""
    if not is_stacked(name):
        yield where[0], parameter
        return
    for layer, place in enumerate(where):
        yield place, jax.tree.map(lambda array, layer=layer: array[layer], parameter)


def stored_arrays(shape: Shape, params: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the parameters as Hugging Face stores them. Any that `params` lacks, such as a bias, are zeros."""
    arrays: dict[str, np.ndarray] = {}
    for name, where in places(shape).items():
        for place in where:
            arrays.setdefault(place.name, np.zeros(place.stored_shape, np.float32))
        if name not in params:
            continue
        for place, values in by_layer(name, params[name], where):
            stored = arrays[place.name]
            view = stored.T if place.is_transposed else stored
            view[..., place.columns] = values
    return arrays


def _place(shape: Shape, name: str, layer: int | None, size: tuple[int, ...]) -> Place:
    is_gpt2 = shape.positions == "learned"
    modules = _GPT2_MODULES if is_gpt2 else _LLAMA_MODULES
    part, _, leaf = name.partition("/")
    columns = np.arange(size[-1])
    if part == "head":
        return Place(HEAD, "weight", size, True, columns)
    if is_gpt2 and part in _QKV:  # GPT-2 keeps the three side by side in one layer.
        columns += _QKV.index(part) * size[-1]
        size = (*size[:-1], 3 * size[-1])
    elif part in ("query", "key", "query_norm", "key_norm"):
        # RoPE pairs adjacent channels here. There it pairs each channel with the one half a head further on.
        columns = columns.reshape(-1, 2, shape.kv_shape[1] // 2).swapaxes(1, 2).ravel()
    module = modules[part] if layer is None else f"{modules['blocks']}.{layer}.{modules[part]}"
    stored_leaf = "bias" if leaf == "bias" else "weight"
    is_transposed = leaf == "kernel" and not is_gpt2
    return Place(module, stored_leaf, size, is_transposed, columns)
