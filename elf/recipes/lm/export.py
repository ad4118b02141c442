"""The files of a Hugging Face model folder, and those of a peft adapter."""

import collections
import dataclasses
import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

import elf
from elf.recipes.text import tokenizers
from elf.recipes.text.huggingface import configs, layout
from elf.recipes.text.huggingface.layout import Place
from elf.recipes.text.huggingface.model import (
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    PretrainedModel,
)
from elf.recipes.text.transformer import Shape

Files = dict[str, bytes | dict[str, np.ndarray]]
"""Each file's bytes or arrays, by its name. A folder does not load without the last one."""

OPTIONS_FILE = "lm.json"
"""A run keeps the task's options under this name, for the export of one that was passed from Python."""

_PEFT_PREFIX = "base_model.model."
_MERGE_INSTEAD = "Use --format=huggingface, which merges the adapters in."


def tokenizer_files(tokenizer: tokenizers.Tokenizer, source: PretrainedModel | None) -> Files:
    """Returns files that need no config.json beside them. `source` is where a Hugging Face tokenizer came from."""
    # transformers would otherwise take these from the model's family, which need not be the tokenizer's.
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    if source:
        if tokenizer.ending[-1] in tokenizer.special_ids:
            settings["eos_token"] = tokenizer.decode(tokenizer.ending[-1:])
        own = source.tokenizer_config
        missing = {name: value for name, value in settings.items() if not own.get(name)}
        files = copied_tokenizer(source)
        if missing:
            files[TOKENIZER_CONFIG] = _json(own | missing)
        return files
    is_bytes = isinstance(tokenizer, tokenizers.Bytes)
    tokens = [f"<0x{n:02X}>" if is_bytes else tokenizer.decode([n]) for n in range(tokenizer.size)]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    decoders = [{"type": "ByteFallback"}, {"type": "Fuse"}] if is_bytes else [{"type": "Fuse"}]
    content: dict[str, Any] = {
        "version": "1.0",
        "added_tokens": [],
        **dict.fromkeys(("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor")),
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": is_bytes},
    }
    return {TOKENIZER_CONFIG: _json(settings), "tokenizer.json": _json(content)}


def copied_tokenizer(source: PretrainedModel) -> Files:
    return {name: path.read_bytes() for name, path in source.files.items() if name in TOKENIZER_FILES}


def tuned_model_files(shape: Shape, params: Mapping[str, np.ndarray], base: PretrainedModel) -> Files:
    """Returns the weights, with the configs of the model that they began as."""
    files: Files = {name: path.read_bytes() for name, path in base.files.items() if name == GENERATION_CONFIG}
    config = {name: value for name, value in base.config.items() if name != "auto_map"}
    # transformers loads the type that the config names, and 16 bits would round off much of what was learned.
    config |= {name: "float32" for name in ("dtype", "torch_dtype") if name in config}
    return files | {"model.safetensors": layout.stored_arrays(shape, params), CONFIG: _json(config)}


def new_model_files(
    shape: Shape, params: Mapping[str, np.ndarray], tokenizer: tokenizers.Tokenizer, source: PretrainedModel | None
) -> Files:
    """Returns the weights and a config for a model that was trained from scratch."""
    has_qwens_tokenizer = source and "Qwen2" in str(source.tokenizer_config.get("tokenizer_class"))
    if shape.bias == "qkv" and not has_qwens_tokenizer:
        # transformers gives every Qwen2 model Qwen's tokenizer. A Llama with one more bias, of zeros, keeps its own.
        shape = dataclasses.replace(shape, bias="attention")
    end = tokenizer.ending[-1] if source else None
    config = configs.config_for(shape) | {"bos_token_id": None, "eos_token_id": end, "torch_dtype": "float32"}
    # The family may have biases that this model lacks. They are stored as zeros.
    family_bias = configs.Reader(config, "the export", "").shape().bias
    shape = dataclasses.replace(shape, bias=family_bias)
    return {"model.safetensors": layout.stored_arrays(shape, params), CONFIG: _json(config)}


def adapter_files(shape: Shape, params: Mapping[str, Any], frozen: Collection[str], base: PretrainedModel) -> Files:
    """Returns the adapters, and the modules that were trained in full. `params` has a weight's factors beside it."""
    adapters: dict[str, list[tuple[Place, Any]]] = collections.defaultdict(list)
    in_full: dict[str, str] = {}
    places = layout.places(shape)
    for name, where in places.items():
        is_adapted = hasattr(params[name], "lora_a")
        if name == "tokens/embedding" and shape.tied and (is_adapted or name not in frozen):
            problem = f"this run trains {name}, which is also the output layer. peft would change only one of the two."
            raise elf.ConfigError(f"{problem} {_MERGE_INSTEAD}")
        if is_adapted:
            for place, adapter in layout.by_layer(name, params[name], where):
                adapters[place.module].append((place, adapter))
        elif name not in frozen:
            in_full |= {place.module: name for place in where}
    if both := sorted(adapters.keys() & in_full.keys()):
        problem = f"this run trains {in_full[both[0]]} in full, and peft cannot add an adapter to the same layer."
        raise elf.ConfigError(f"{problem} {_MERGE_INSTEAD}")

    arrays = {}
    if in_full:
        stored = layout.stored_arrays(shape, {name: getattr(value, "weight", value) for name, value in params.items()})
        arrays = {name: array for name, array in stored.items() if name.rpartition(".")[0] in in_full}
    embeddings = {where[0].module for name, where in places.items() if name.endswith("/embedding")}
    ranks = {}
    for module, parts in adapters.items():
        lora_a, lora_b = _joined_factors(parts)
        if module in embeddings:
            arrays |= {f"{module}.lora_embedding_A": lora_a, f"{module}.lora_embedding_B": lora_b}
        else:
            arrays |= {f"{module}.lora_A.weight": lora_a, f"{module}.lora_B.weight": lora_b}
        ranks[module] = len(lora_a)

    first_parts = next(iter(adapters.values()))
    _, adapter = first_parts[0]  # All of a run's adapters have the same rank and scale.
    rank = adapter.lora_a.shape[-1]
    wider = {module: size for module, size in ranks.items() if size != rank}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "r": rank,
        "lora_alpha": adapter.scale * rank,
        "lora_dropout": 0.0,
        "target_modules": sorted(adapters),
        "modules_to_save": sorted(in_full) or None,
        "rank_pattern": wider,
        "alpha_pattern": {module: adapter.scale * size for module, size in wider.items()},
        "fan_in_fan_out": shape.positions == "learned",
        "bias": "none",
        "inference_mode": True,
    }
    prefixed = {_PEFT_PREFIX + name: array for name, array in arrays.items()}
    return {"adapter_model.safetensors": prefixed, "adapter_config.json": _json(config)}


def _joined_factors(parts: list[tuple[Place, Any]]) -> tuple[np.ndarray, np.ndarray]:
    """Returns a module's factors, `[rank, inputs]` and `[outputs, rank]`.

    GPT-2 has one module for the queries, the keys and the values. Their adapters become one of the summed rank.
    """
    blocks = []
    for place, adapter in parts:
        block = np.zeros((place.shape[-1], len(adapter.lora_b)), np.float32)
        block[place.columns] = adapter.lora_b.T
        blocks.append(block)
    lora_a = np.concatenate([adapter.lora_a.T for _, adapter in parts])
    return np.ascontiguousarray(lora_a), np.concatenate(blocks, 1)


def _json(content: Mapping[str, Any]) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"
