"""Finds the token that ends a text. `tokenizer.json` does not say, so the answer comes from the files beside it."""

import warnings
from typing import Any

import elf
from elf.recipes.text import pretrained

_USUAL = ("<|endoftext|>", "</s>", "<|end_of_text|>", "<eos>", "[SEP]")
_NAMING_FILES = ("tokenizer_config.json", "special_tokens_map.json")


def declared(model: str, vocabulary: dict[str, int], key: str) -> int | None:
    """Returns the id of the tokenizer's `eos_token`, or else the model's `eos_token_id`, if there is either."""

    def setting(file: str, name: str) -> Any:
        # If the first file could not be downloaded, there is no network, and each further try would wait again.
        is_offline = file != _NAMING_FILES[0] and pretrained.is_out_of_reach(model, _NAMING_FILES[0])
        if is_offline and pretrained.is_out_of_reach(model, file):
            return None
        return pretrained.optional_json(model, file, key).get(name)

    for file in _NAMING_FILES:
        token = setting(file, "eos_token")
        if isinstance(token, dict):  # An added token is stored with its settings.
            token = token.get("content")
        if isinstance(token, str) and token in vocabulary:
            return vocabulary[token]
        if token is not None:
            warnings.warn(
                f"{key}: {file} of {model} has the eos_token {token!r}, which its vocabulary lacks, so it is ignored.",
                elf.ElfWarning,
                stacklevel=1,
            )
    ids = setting("config.json", "eos_token_id")
    first = ids[0] if ids and isinstance(ids, list) else ids
    return first if first in vocabulary.values() else None


def usual(vocabulary: dict[str, int]) -> list[str]:
    """Returns the vocabulary's tokens that other tokenizers end a text with."""
    return [token for token in _USUAL if token in vocabulary]


def guessed(model: str, vocabulary: dict[str, int], key: str) -> int | None:
    """Returns the id of a usual end token, for a tokenizer that declares none. A doubtful choice gets a warning."""
    tokens = usual(vocabulary)
    choice = repr(tokens[0]) if tokens else "a newline"
    if pretrained.is_out_of_reach(model, _NAMING_FILES[0]):
        warnings.warn(
            f"{key}: {_NAMING_FILES[0]} of {model} cannot be downloaded from the hub, so the end token is taken to be "
            f"{choice}. If that is wrong, give a folder that holds this file too.",
            elf.ElfWarning,
            stacklevel=1,
        )
    elif len(tokens) > 1:
        warnings.warn(
            f"{key}: {model} names no end token and has {', '.join(tokens)}, so it is taken to be {choice}. "
            f'Name it as "eos_token" in {_NAMING_FILES[0]}.',
            elf.ElfWarning,
            stacklevel=1,
        )
    return vocabulary[tokens[0]] if tokens else None
