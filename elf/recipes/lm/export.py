"""The files of a Hugging Face model folder, and those of a peft adapter."""

import collections
import dataclasses
import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

import elf
from elf import adapters
from elf.recipes.lm.tokens import Tokens
from elf.recipes.text import pretrained, tokenizers
from elf.recipes.text.huggingface import configs, layout
from elf.recipes.text.huggingface.layout import Place
from elf.recipes.text.huggingface.weights import VOCABULARY_AXES
from elf.recipes.text.pretrained import CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG
from elf.recipes.text.transformer import Shape, parameter_shapes

Files = dict[str, bytes | dict[str, np.ndarray]]
"""Each file's bytes or arrays, by its name. A folder does not load without the last one."""

_PEFT_PREFIX = "base_model.model."
_MERGE_INSTEAD = "Use --format=huggingface, which merges the adapters in."
# This class reads tokenizer.json as elf did. One that is named after a model splits text by rules of its own.
_TOKENIZER_CLASS = "PreTrainedTokenizerFast"


class Exporter:
    def __init__(self, shape: Shape, tokens: Tokens, params: Mapping[str, Any]) -> None:
        """In `params`, a weight with an adapter has its factors beside it. Any other network is refused."""
        self._shape = shape
        self._tokens = tokens
        self._params = params
        self._base = tokens.files.base
        expected = parameter_shapes(shape)
        found = {name: weight.shape for name, weight in adapters.removed(params).items()}
        if unequal := sorted(name for name in expected | found if expected.get(name) != found.get(name)):
            raise elf.ConfigError(
                f"the run's weights are not those of lm's transformer: they differ in {', '.join(unequal[:3])}. "
                "Leave out --format, to get one file of arrays."
            )

    def model(self) -> Files:
        """Returns the weights with any adapters merged in, their config and the tokenizer."""
        shape, config = (self._shape, self._tuned_config()) if self._base else self._new_config()
        arrays = layout.stored_arrays(shape, adapters.merged(self._params))
        return self._text_files() | {"model.safetensors": arrays, CONFIG: _json(config)}

    def adapter(self, frozen: Collection[str]) -> Files:
        """Returns the adapters, the modules and the tokens' rows that were trained in full, and the tokenizer."""
        base, shape, params = self._base, self._shape, self._params
        if not base:
            problem = "an adapter is loaded onto a pretrained model, and this run has none. Use --format=huggingface."
            raise elf.ConfigError(problem, "task.pretrained")
        if shape.vocabulary != configs.Reader.of(base).shape().vocabulary:
            raise elf.ConfigError(f"this run has more tokens than {base.name} has embeddings. {_MERGE_INSTEAD}")
        factors: dict[str, list[tuple[Place, Any]]] = collections.defaultdict(list)
        in_full: dict[str, str] = {}
        token_rows: dict[str, list[int]] = {}
        arrays = {}
        places = layout.places(shape)
        for name, where in places.items():
            is_adapted = isinstance(params[name], adapters.Adapted)
            if is_adapted and name in VOCABULARY_AXES and (rows := _trained_rows(name, params[name], frozen)):
                token_rows[where[0].module], values = rows
                arrays[f"{where[0].module}.token_adapter.trainable_tokens_delta"] = values
            elif name == "tokens/embedding" and shape.tied and (is_adapted or name not in frozen):
                problem = f"this run trains {name}, which is also the output layer. peft would change only one of them."
                raise elf.ConfigError(f"{problem} {_MERGE_INSTEAD}")
            elif is_adapted:
                for place, adapter in layout.by_layer(name, params[name], where):
                    factors[place.module].append((place, adapter))
            elif name not in frozen:
                in_full |= {place.module: name for place in where}
        if both := sorted(factors.keys() & in_full.keys()):
            problem = f"this run trains {in_full[both[0]]} in full, and peft cannot add an adapter to the same layer."
            raise elf.ConfigError(f"{problem} {_MERGE_INSTEAD}")

        if in_full:
            stored = layout.stored_arrays(shape, adapters.removed(params))
            arrays |= {name: array for name, array in stored.items() if name.rpartition(".")[0] in in_full}
        embeddings = {where[0].module for name, where in places.items() if name.endswith("/embedding")}
        ranks = {}
        for module, parts in factors.items():
            lora_a, lora_b = _joined_factors(parts)
            if module in embeddings:
                arrays |= {f"{module}.lora_embedding_A": lora_a, f"{module}.lora_embedding_B": lora_b}
            else:
                arrays |= {f"{module}.lora_A.weight": lora_a, f"{module}.lora_B.weight": lora_b}
            ranks[module] = len(lora_a)

        first_parts = next(iter(factors.values()))
        _, adapter = first_parts[0]  # All of a run's adapters have the same rank and scale.
        rank = adapter.lora_a.shape[-1]
        wider = {module: size for module, size in ranks.items() if size != rank}
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base.repository.id,
            "revision": base.commit,
            "r": rank,
            "lora_alpha": adapter.scale * rank,
            "lora_dropout": 0.0,
            "target_modules": sorted(factors),
            "modules_to_save": sorted(in_full) or None,
            "trainable_token_indices": token_rows or None,
            "rank_pattern": wider,
            "alpha_pattern": {module: adapter.scale * size for module, size in wider.items()},
            "fan_in_fan_out": shape.positions == "learned",
            "bias": "none",
            "inference_mode": True,
        }
        prefixed = {_PEFT_PREFIX + name: array for name, array in arrays.items()}
        return self._text_files() | {"adapter_model.safetensors": prefixed, "adapter_config.json": _json(config)}

    def _tuned_config(self) -> dict[str, Any]:
        assert self._base
        config = {name: value for name, value in self._base.config.items() if name != "auto_map"}
        # transformers loads the type that the config names, and 16 bits would round off much of what was learned.
        config |= {name: "float32" for name in ("dtype", "torch_dtype") if name in config}
        if self._tokens.is_template_borrowed:  # Some programs read only this file.
            config["eos_token_id"] = self._end_ids()
        return config | {"vocab_size": self._shape.vocabulary}

    def _new_config(self) -> tuple[Shape, dict[str, Any]]:
        """Returns the shape in which a model that was trained from scratch is stored, and its config."""
        shape, model = self._shape, self._tokens.files.model
        has_qwens_tokenizer = model and "Qwen2" in str(model.settings(TOKENIZER_CONFIG).get("tokenizer_class"))
        if shape.bias == "qkv" and not has_qwens_tokenizer:
            # transformers gives every Qwen2 model Qwen's tokenizer. A Llama with a zero bias more keeps its own.
            shape = dataclasses.replace(shape, bias="attention")
        config = configs.config_for(shape) | {"bos_token_id": None, "eos_token_id": self._end, "torch_dtype": "float32"}
        # The family may have biases that this model lacks. They are stored as zeros.
        return dataclasses.replace(shape, bias=configs.Reader(config, "the export", "").shape().bias), config

    def _text_files(self) -> Files:
        """Returns the tokenizer, the chat template, and the config that says where generating stops."""
        tokens = self._tokens
        files = self._pretrained_tokenizer(tokens.pretrained) if tokens.pretrained else self._simple_tokenizer()
        if tokens.files.own_template:
            files = {name: content for name, content in files.items() if not name.endswith(".jinja")}
            files[pretrained.TEMPLATE] = tokens.files.own_template.encode()
        generation = self._base.settings(GENERATION_CONFIG) if self._base else {}
        return files | {GENERATION_CONFIG: _json(generation | {"eos_token_id": self._end_ids()})}

    def _end_ids(self) -> int | list[int] | None:
        """A model whose texts end in a newline goes on past one, as its samples do."""
        tokens = self._tokens
        ends = tokens.end_ids(of_turns=True)
        if tokens.tokenizer.end is None and not (self._base or tokens.template):
            return None
        return ends[0] if len(ends) == 1 else ends or None

    @property
    def _end(self) -> int:
        """The token before and after a text. Programs that score a model need one."""
        return (self._tokens.tokenizer.ending or [0])[-1]

    def _pretrained_tokenizer(self, tokenizer: tokenizers.Pretrained) -> Files:
        model, beginning = tokenizer.model, self._tokens.beginning
        files: Files = {name: path.read_bytes() for name, path in model.files.items() if name != CONFIG}
        has_other_frame = tokenizer.frame != (beginning, [])
        if tokenizer.is_extended or has_other_frame:
            content = model.settings(TOKENIZER)
            ends = self._tokens.end_ids(of_turns=True)  # Decoding leaves a special token out of a reply.
            content["added_tokens"] = [
                {"id": number, **token, "special": token["special"] or number in ends}
                for number, token in sorted(tokenizer.added_tokens.items())
            ]
            if has_other_frame:
                content["post_processor"] = _prefixing({tokenizer.token_of(n): n for n in beginning})
            files[TOKENIZER] = _json(content)

        settings = model.settings(TOKENIZER_CONFIG)
        for name in ("auto_map", "add_bos_token", "add_eos_token"):  # Each would overrule tokenizer.json.
            settings.pop(name, None)
        if self._tokens.files.own_template:
            settings.pop("chat_template", None)
        if settings.get("tokenizer_class", _TOKENIZER_CLASS) != _TOKENIZER_CLASS:
            settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
        settings["tokenizer_class"] = _TOKENIZER_CLASS
        if "eos_token" not in tokenizer.named_tokens:
            settings["eos_token"] = tokenizer.token_of(self._end)
        return files | {TOKENIZER_CONFIG: _json(settings)}

    def _simple_tokenizer(self) -> Files:
        """Returns a tokenizer of bytes or of characters."""
        tokenizer = self._tokens.tokenizer
        is_bytes = isinstance(tokenizer, tokenizers.Bytes)
        end = tokenizer.token_of(self._end)
        vocabulary = {tokenizer.token_of(number): number for number in range(tokenizer.size)}
        # transformers would otherwise make the end token a special one, and leave it out of decoded text.
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
        decoders = [{"type": "ByteFallback"}, {"type": "Fuse"}] if is_bytes else [{"type": "Fuse"}]
        content: dict[str, Any] = {
            "version": "1.0",
            "added_tokens": [{"id": self._end, "content": end, **flags}],
            **dict.fromkeys(("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor")),
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": is_bytes},
        }
        return {
            TOKENIZER_CONFIG: _json({"tokenizer_class": _TOKENIZER_CLASS, "eos_token": end}),
            TOKENIZER: _json(content),
        }


def _prefixing(tokens: Mapping[str, int]) -> dict[str, Any] | None:
    """Returns the part of a tokenizer.json that puts these tokens before a text, and nothing after it."""
    if not tokens:
        return None
    single = [{"SpecialToken": {"id": token, "type_id": 0}} for token in tokens]
    single.append({"Sequence": {"id": "A", "type_id": 0}})
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {
            token: {"id": token, "ids": [number], "tokens": [token]} for token, number in tokens.items()
        },
    }


def _trained_rows(name: str, table: adapters.Adapted, frozen: Collection[str]) -> tuple[list[int], np.ndarray] | None:
    """Returns the ids and the values of a table's rows, if its adapter has a fixed factor that picks those."""
    axis = VOCABULARY_AXES[name]
    if f"{name}/{adapters.FACTORS[axis]}" not in frozen or f"{name}/{adapters.FACTORS[1 - axis]}" in frozen:
        return None
    picks = (table.lora_a, table.lora_b)[axis]
    if np.count_nonzero(picks) != picks.shape[1 - axis]:
        return None
    ids = picks.argmax(axis)
    return ids.tolist(), np.ascontiguousarray(np.moveaxis(table.merged(), axis, 0)[ids])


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
