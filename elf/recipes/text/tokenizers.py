"""Converts text to ids and back: by characters, by bytes, or with a Hugging Face tokenizer."""

import concurrent.futures
import functools
import warnings
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

import elf
from elf.recipes.text import end_token, pretrained

# With tokenizer.json, these decide the ids of a text or a chat.
_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "config.json", "chat_template.jinja")


class Tokenizer(Protocol):
    size: int

    @property
    def ending(self) -> list[int]:
        """The ids that follow a document: the end-of-text token, or else a newline."""

    @property
    def special_ids(self) -> frozenset[int]:
        """The ids of the tokens that were added to those learned from text, such as the ones that mark turns."""

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Returns the ids of each text, without adding special tokens."""

    def decode(self, ids: Sequence[int]) -> str: ...


class Characters:
    special_ids: frozenset[int] = frozenset()

    def __init__(self, characters: str) -> None:
        """`characters` is the vocabulary, which must be sorted by code point."""
        self._characters = characters
        self._code_points = _code_points(characters)
        self.size = len(characters)
        self.ending = [characters.index("\n")] if "\n" in characters else []
        self._reported: set[str] = set()

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        unknown = set().union(*texts) - set(self._characters) - self._reported
        if unknown:
            self._reported |= unknown
            warnings.warn(
                f"the training text has no {''.join(sorted(unknown))!r:.200}, so these characters are left out. "
                "task.tokenizer: bytes reads any text.",
                elf.ElfWarning,
                stacklevel=1,
            )
        return [self._encode_known(text) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self._characters[token_id] for token_id in ids)

    def _encode_known(self, text: str) -> np.ndarray:
        code_points = _code_points(text)
        known = code_points[np.isin(code_points, self._code_points)]
        return self._code_points.searchsorted(known)


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


class Bytes:
    size = 256
    ending = [ord("\n")]
    special_ids: frozenset[int] = frozenset()

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(errors="replace"), np.uint8) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(list(ids)).decode(errors="replace")


def digests(model: str, key: str) -> dict[str, str]:
    """Returns a digest of each file of a model's tokenizer, by its name. They are the same wherever the files lie."""
    paths = {"tokenizer.json": pretrained.fetch(model, "tokenizer.json", key)}
    with concurrent.futures.ThreadPoolExecutor(
        len(_SETTINGS_FILES)
    ) as pool:  # Without a network, each has to time out.
        found = pool.map(functools.partial(pretrained.find, model), _SETTINGS_FILES)
    paths |= {name: path for name, path in zip(_SETTINGS_FILES, found, strict=True) if path}
    return {name: pretrained.digest(path) for name, path in paths.items()}


class Pretrained:
    def __init__(self, model: str, key: str, *, shows_special: bool = False) -> None:
        """`key` is the option that named the model."""
        library = pretrained.need("tokenizers")
        path = pretrained.fetch(model, "tokenizer.json", key)
        try:
            self._tokenizer = library.Tokenizer.from_file(str(path)).compile()
        except Exception as error:  # The library raises a plain Exception.
            raise elf.ConfigError(f"cannot read {path}: {error}.", key) from None
        self._model = model
        self._key = key
        self._shows_special = shows_special
        self.size = max(self._tokenizer.get_vocab().values()) + 1

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Pretrained, shows_special=self._shows_special), (self._model, self._key)

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        return digests(self._model, self._key)

    @functools.cached_property
    def declared_end(self) -> int | None:
        """The id of the end token that the tokenizer's files name, if they do."""
        return end_token.declared(self._model, self._tokenizer.get_vocab(), self._key)

    @functools.cached_property
    def ending(self) -> list[int]:
        end = self.declared_end
        if end is None:
            end = end_token.guessed(self._model, self._tokenizer.get_vocab(), self._key)
        return self.encode(["\n"])[0].tolist() if end is None else [end]

    @functools.cached_property
    def beginning(self) -> list[int]:
        """The ids that the tokenizer itself would put before a text."""
        (encoding,) = self._tokenizer.encode_batch(["a"], add_special_tokens=True, padding=None, truncation=None)
        with_special = encoding.ids
        plain = self.encode(["a"])[0].tolist()
        return with_special[: with_special.index(plain[0])] if plain else []

    @functools.cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(self._tokenizer.added_tokens)

    def check_can_replace(self, original: "Pretrained") -> None:
        """Refuses to stand in for a model's own tokenizer, unless it gives the same ids to all ordinary tokens."""
        mine = self._tokenizer.get_vocab()
        theirs = sorted(original._tokenizer.get_vocab().items(), key=lambda item: item[1])
        for token, number in theirs:
            if mine.get(token) != number and number not in original.special_ids:
                raise elf.ConfigError(
                    f"{self._model} has another vocabulary than the pretrained model, in which {token!r} has the id "
                    f"{number}. Remove this key.",
                    self._key,
                )

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        options = {"add_special_tokens": False, "padding": None, "truncation": None}
        try:
            encodings = self._tokenizer.encode_batch(list(texts), **options)
        except (TypeError, UnicodeError):  # JSON can hold half of a surrogate pair, which is not valid text.
            valid_texts = [text.encode(errors="replace").decode() for text in texts]
            encodings = self._tokenizer.encode_batch(valid_texts, **options)
        # Going through a list of Python integers would take four times as long as the tokenizer itself.
        return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=not self._shows_special)
