"""The text side of a language model: its tokenizer, its chat template, and the tokens that begin and end a text."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import elf
from elf.recipes.text import chat_template, corpus, pretrained, tokenizers
from elf.recipes.text.chat_template import ChatTemplate
from elf.recipes.text.chats import Chat
from elf.recipes.text.pretrained import PretrainedModel
from elf.recipes.text.replies import ReplyFinder

_TEMPLATE_KEY = "task.chat_template"


@dataclasses.dataclass(frozen=True)
class TextFiles:
    """What the options name. It needs nothing from the data, so that it can give the cache's key."""

    tokenizer: str
    chat_template: str | None
    add_tokens: Sequence[str]
    base: PretrainedModel | None
    """The pretrained model that the run starts from, if there is one."""
    kept: Path | None
    """The folder in which a stored run keeps its copies."""

    @functools.cached_property
    def model(self) -> PretrainedModel | None:
        """The model whose files hold the tokenizer. It is None for characters and bytes."""
        if self.base and self.tokenizer == self.base.name:
            return self.base
        if self.tokenizer.lower() in ("char", "chars", "character", "byte"):
            raise elf.ConfigError(f"{self.tokenizer!r} is not valid. Write characters or bytes.", "task.tokenizer")
        if self.tokenizer in ("characters", "bytes"):
            return None
        return PretrainedModel(self.tokenizer, "task.tokenizer", self.kept)

    @functools.cached_property
    def own_template(self) -> str | None:
        """The text of `task.chat_template`."""
        return pretrained.read_text(self._template_file, _TEMPLATE_KEY) if self._template_file else self.chat_template

    @functools.cached_property
    def identity(self) -> Any:
        return [self.model.digests() if self.model else self.tokenizer, self.own_template, list(self.add_tokens)]

    def to_keep(self) -> dict[str, Path | bytes]:
        files: dict[str, Path | bytes] = {}
        for model in filter(None, (self.base, self.model)):
            files |= model.files_to_keep()
        if self.chat_template and self._template_file:
            files[pretrained.kept_name(self.chat_template)] = self._template_file
        return files

    @functools.cached_property
    def _template_file(self) -> Path | None:
        if not self.chat_template or re.search("{[{%]", self.chat_template):
            return None
        copy = self.kept / pretrained.kept_name(self.chat_template) if self.kept else None
        return copy if copy and copy.is_file() else Path(self.chat_template).expanduser()


@dataclasses.dataclass(frozen=True)
class Tokens:
    files: TextFiles
    characters: Callable[[], str | None]
    """Returns those of the training text, once they are known."""

    @functools.cached_property
    def tokenizer(self) -> tokenizers.Tokenizer:
        if self.pretrained:
            return self.pretrained
        if self.files.tokenizer == "bytes":
            return tokenizers.Bytes()
        if (characters := self.characters()) is None:
            raise elf.ConfigError("the characters come from the training text. Set this key.", "data.train")
        return tokenizers.Characters(characters)

    @functools.cached_property
    def pretrained(self) -> tokenizers.Pretrained | None:
        """The tokenizer, if it is one of Hugging Face."""
        model, base = self.files.model, self.files.base
        if not model:
            return None
        tokenizer = tokenizers.Pretrained(model, self.files.add_tokens, shows_special=True)
        if base and model is not base and pretrained.TOKENIZER in base.files:
            tokenizer.check_can_replace(tokenizers.Pretrained(base))
        return tokenizer

    @functools.cached_property
    def template(self) -> ChatTemplate | None:
        model = self.files.model
        named_tokens = self.pretrained.named_tokens if self.pretrained else {}
        if self.files.own_template:
            return ChatTemplate({"default": self.files.own_template}, named_tokens, "this run", _TEMPLATE_KEY)
        if model and (sources := chat_template.sources_of(model)):
            return ChatTemplate(sources, named_tokens, model.name, model.key)
        return None

    @property
    def is_template_borrowed(self) -> bool:
        """Whether the pretrained model has never seen this chat template."""
        base = self.files.base
        return bool(base and self.template and self.template.sources != chat_template.sources_of(base))

    @functools.cached_property
    def reply_finder(self) -> ReplyFinder | None:
        if not self.template:
            return None
        added = self._added_tokens.items()
        ends = self.end_ids(of_turns=True)
        return ReplyFinder(self.template, [token["content"] for n, token in added if token["special"] or n in ends])

    @property
    def beginning(self) -> list[int]:
        """The ids that a pretrained model has seen before each text."""
        return self.pretrained.frame[0] if self.files.base and self.pretrained else []

    def end_ids(self, *, of_turns: bool) -> list[int]:
        """Returns the ids that end a text. A base model's own need not be those that end a turn."""
        ends = [*(self.files.base.end_ids() if self.files.base else ()), *self.tokenizer.ending[-1:]]
        return list(dict.fromkeys(ends + self._turn_end_ids if of_turns else ends))

    def declared_ids(self) -> list[int]:
        """Returns the ids of `task.add_tokens`."""
        return [number for number, token in self._added_tokens.items() if token["content"] in self.files.add_tokens]

    def ids_needed(self) -> list[int]:
        """Returns the ids of the added tokens that the options, the template and the end of a text call for."""
        assert self.pretrained
        sources = [self.files.own_template or "", *chat_template.sources_of(self.pretrained.model).values()]
        added = self.pretrained.added_tokens.items()
        in_template = [number for number, token in added if any(token["content"] in source for source in sources)]
        return [*self.declared_ids(), *in_template, *self.beginning, *self.pretrained.ending]

    def prompt_ids(self, prompt: str, *, is_chat: bool) -> tuple[list[int], list[int]]:
        """Returns the ids that the model reads, and those of them that a sample shows."""
        if is_chat:
            return self.tokenizer.encode([self._chat_prompt(prompt)])[0].tolist(), []
        (ids,) = self.tokenizer.encode([prompt])
        # The model needs some token to start from.
        return corpus.begun(ids, self.beginning).tolist() or self.tokenizer.ending or [0], ids.tolist()

    @property
    def _added_tokens(self) -> dict[int, tokenizers.AddedToken]:
        return self.pretrained.added_tokens if self.pretrained else {}

    @functools.cached_property
    def _turn_end_ids(self) -> list[int]:
        if not (self.template and self.pretrained):
            return []
        ids = {token["content"]: number for number, token in self._added_tokens.items()}
        endings = ReplyFinder(self.template, ids).endings()
        found = [ids[ending] for ending in endings if ending in ids]
        if self.files.own_template and endings and not found and re.fullmatch(r"<\S+>", endings[0]):
            raise elf.ConfigError(
                f"it ends a reply with {endings[0]}, which is not a token, so generating could never stop. "
                "List the template's tokens in task.add_tokens.",
                _TEMPLATE_KEY,
            )
        return found

    def _chat_prompt(self, prompt: str) -> str:
        if not self.template:
            raise elf.ConfigError(f"--chat needs a chat template, and the tokenizer {self.files.tokenizer} has none.")
        try:
            return self.template.render(Chat([{"role": "user", "content": prompt}]), prompts_reply=True).text
        except ValueError as error:
            raise elf.ConfigError(f"the prompt cannot be used: {error}. --chat=false gives it as plain text.") from None
