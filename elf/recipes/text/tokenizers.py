"""Converts text to ids and back: by characters, by bytes, or with a Hugging Face tokenizer."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

import elf
from elf.recipes.text import pretrained
from elf.recipes.text.pretrained import PretrainedModel

AddedToken = dict[str, Any]
"""A token's `content` and its flags, as the files of Hugging Face have them."""

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_USUAL_ENDS = ("<|endoftext|>", "</s>", "<|end_of_text|>", "<eos>", "[SEP]")


class Tokenizer(Protocol):
    size: int

    @property
    def end(self) -> int | None:
        """The id of the end-of-text token, if there is one."""

    @property
    def ending(self) -> list[int]:
        """The ids that follow a document: the end-of-text token, or else a newline."""

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Returns the ids of each text, without adding special tokens."""

    def decode(self, ids: Sequence[int]) -> str: ...

    def token_of(self, number: int) -> str:
        """Returns a token as the vocabulary of Hugging Face writes it."""


class Characters:
    end = None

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

    def token_of(self, number: int) -> str:
        return self._characters[number]

    def _encode_known(self, text: str) -> np.ndarray:
        code_points = _code_points(text)
        known = code_points[np.isin(code_points, self._code_points)]
        return self._code_points.searchsorted(known)


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


class Bytes:
    size = 256
    end = None
    ending = [ord("\n")]

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(errors="replace"), np.uint8) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(list(ids)).decode(errors="replace")

    def token_of(self, number: int) -> str:
        return "\n" if [number] == self.ending else f"<0x{number:02X}>"


class Pretrained:
    """It is what `tokenizer.json` describes, with the tokens that the files beside that add, and with `new_tokens`."""

    def __init__(self, model: PretrainedModel, new_tokens: Sequence[str] = (), shows_special: bool = False) -> None:
        self.model = model
        self._new_tokens = new_tokens
        self._shows_special = shows_special
        settings = [
            *model.settings("special_tokens_map.json").items(),
            *model.settings(pretrained.TOKENIZER_CONFIG).items(),
        ]
        self._settings = {name: value for name, value in settings if value is not None}
        self._load([])
        missing = self._missing_tokens()
        self.is_extended = bool(missing)
        """Whether it has other tokens than `tokenizer.json` alone."""
        if missing:
            self._load(missing)
        self.size = max(self._tokenizer.get_vocab().values()) + 1

    def __reduce__(self) -> tuple[Any, ...]:
        return Pretrained, (self.model, self._new_tokens, self._shows_special)

    @functools.cached_property
    def named_tokens(self) -> dict[str, str]:
        """The text of tokens by names such as `bos_token`."""
        extra = self._settings.get("extra_special_tokens")
        named = {name: token for name, token in self._settings.items() if name.endswith("_token")}
        contents = {
            name: _content(token) for name, token in (named | (extra if isinstance(extra, dict) else {})).items()
        }
        return {name: content for name, content in contents.items() if content}

    @functools.cached_property
    def declared_end(self) -> int | None:
        """The id of the tokenizer's `eos_token`, or else the model's `eos_token_id`, if there is either."""
        if token := self.named_tokens.get("eos_token"):
            return self.id_of(token)
        given = self.model.settings(pretrained.CONFIG).get("eos_token_id")
        first = given[0] if given and isinstance(given, list) else given
        return first if type(first) is int and 0 <= first < self.size else None

    @functools.cached_property
    def end(self) -> int | None:
        """The id of the token that ends a text. If the files declare none, it is one that other tokenizers use."""
        if self.declared_end is not None:
            return self.declared_end
        usual = [token for token in _USUAL_ENDS if self.id_of(token) is not None]
        if len(usual) > 1:
            warnings.warn(
                f"{self.model.key}: {self.model.name} names no end token and has {', '.join(usual)}, so it is taken to "
                f'be {usual[0]!r}. Name it as "eos_token" in {pretrained.TOKENIZER_CONFIG}.',
                elf.ElfWarning,
                stacklevel=1,
            )
        return self.id_of(usual[0]) if usual else None

    @functools.cached_property
    def ending(self) -> list[int]:
        return self.encode(["\n"])[0].tolist() if self.end is None else [self.end]

    @functools.cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer itself would put before a text, and after it."""
        framed = list(self._tokenizer.encode("a").ids)
        plain = self.encode(["a"])[0].tolist()
        start = framed.index(plain[0]) if plain else 0
        return framed[:start], framed[start + len(plain) :]

    def id_of(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def token_of(self, number: int) -> str:
        return self._tokenizer.id_to_token(number)

    def check_can_replace(self, original: "Pretrained") -> None:
        """Refuses to stand in for a model's own tokenizer, unless it gives the same ids to all ordinary tokens."""
        mine = self._tokenizer.get_vocab()
        theirs = sorted(original._tokenizer.get_vocab().items(), key=lambda item: item[1])
        for token, number in theirs:
            if mine.get(token) != number and number not in original.added_tokens:
                raise elf.ConfigError(
                    f"{self.model.name} has another vocabulary than the pretrained model, in which {token!r} has the "
                    f"id {number}. Remove this key.",
                    self.model.key,
                )

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        try:
            return self._encode(list(texts))
        except (TypeError, UnicodeError):  # JSON can hold half of a surrogate pair, which is not valid text.
            return self._encode([text.encode(errors="replace").decode() for text in texts])

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=not self._shows_special)

    def _encode(self, texts: list[str]) -> list[np.ndarray]:
        if self._is_compiled:
            # Going through a list of Python integers would take four times as long as the tokenizer itself.
            encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False)
            return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.int64) for encoding in encodings]

    def _load(self, extra_tokens: Sequence[AddedToken]) -> None:
        """Release 1 of the library compiles a tokenizer, and the one that transformers needs does not."""
        library = pretrained.need("tokenizers")
        path = self.model.file(pretrained.TOKENIZER)
        self._is_compiled = hasattr(library.Tokenizer, "compile")
        try:
            tokenizer = library.Tokenizer.from_file(str(path))
            tokenizer.add_tokens([library.AddedToken(**token) for token in extra_tokens])
            if self._is_compiled:
                tokenizer.padding = tokenizer.truncation = None
                tokenizer = tokenizer.compile()
            else:
                tokenizer.no_padding()
                tokenizer.no_truncation()
        except Exception as error:  # The library raises a plain Exception.
            problem = f"tokenizers {library.__version__} cannot read {path}: {error}."
            raise elf.ConfigError(problem, self.model.key) from None
        added = tokenizer.added_tokens if self._is_compiled else tokenizer.get_added_tokens_decoder()
        self._tokenizer = tokenizer
        self.added_tokens: dict[int, AddedToken] = {
            number: {name: getattr(token, name) for name in ("content", *_FLAGS)} for number, token in added.items()
        }
        """The tokens that are matched in a text before the rest is split, by their ids."""

    def _missing_tokens(self) -> list[AddedToken]:
        """Returns the tokens to add, in the order in which transformers gives them their ids."""
        present = {token["content"]: token for token in self.added_tokens.values()}
        described = self._settings.get("added_tokens_decoder") or {
            number: {"content": content}
            for content, number in self.model.settings("added_tokens.json").items()
            if content not in present
        }
        special = list(self.named_tokens.values())
        for name in ("additional_special_tokens", "extra_special_tokens"):
            if isinstance(self._settings.get(name), list):
                special += filter(None, map(_content, self._settings[name]))

        missing = {}
        for number in sorted(described, key=int):
            token = {name: value for name, value in described[number].items() if name in ("content", *_FLAGS)}
            if not token.items() <= present.get(token["content"], {}).items():
                missing[token["content"]] = token
        for content in (*special, *self._new_tokens):
            if content not in present:
                missing.setdefault(content, {"content": content, "special": content in special, "normalized": False})
        return list(missing.values())


def _content(token: Any) -> str | None:
    """A token is stored as its text, or with its flags."""
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None
