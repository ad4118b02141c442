"""Turns rows into ids and marks: plain text, chats, prompts with completions, and ids with masks.

The result does not depend on the context or on the packing, so that one cache serves them all.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import elf
from elf.recipes.lm import marks
from elf.recipes.text import corpus, masks, offsets
from elf.recipes.text.chat_template import Span
from elf.recipes.text.chats import Chat, is_chat
from elf.recipes.text.corpus import Field
from elf.recipes.text.replies import ReplyFinder
from elf.recipes.text.tokenizers import Tokenizer

_MARKING_FIELDS = frozenset(("messages", "completion", *masks.FIELDS))
_OTHER_FIELDS = (*sorted(_MARKING_FIELDS), "prompt", "tools", "chat_template_kwargs")
_HINT = "Set task.text_key, or give `messages`, or a `prompt` and a `completion`."
_ROWS_LOOKED_AT = 100


class _Completion(NamedTuple):
    prompt: str
    completion: str


class _Masked(NamedTuple):
    ids: np.ndarray
    is_trained: np.ndarray


class _ChatText(NamedTuple):
    text: str
    replies: list[Span]


@dataclasses.dataclass
class RowReader:
    """Reads a source's rows as texts, or as ids with their marks."""

    source: Any
    text_key: str
    reply_finder: Callable[[], ReplyFinder | None]
    """It is asked only for a chat, so that a broken template does not stop a run on plain text."""

    def starts_with_marks(self) -> bool:
        """Returns whether any of the first rows keeps tokens out of the loss."""
        if self.source.is_one_text:
            return False
        first_rows = itertools.islice(self.source.numbered([*self._names, *_OTHER_FIELDS]), _ROWS_LOOKED_AT)
        return any(self._has_marks(index, row) for index, row in first_rows)

    def texts(self) -> Iterator[tuple[int, str | None]]:
        """Yields each row's index with its whole text, which is None if the row is tokenised already."""
        for index, content in self._read(self.source.numbered([*self._names, *_OTHER_FIELDS]), self._rendered):
            if isinstance(content, _ChatText):
                yield index, content.text
            else:
                yield index, "".join(content) if isinstance(content, str | _Completion) else None

    def prepared(self, tokenizer: Tokenizer, beginning: Sequence[int]) -> Iterator[dict[str, np.ndarray]]:
        """Yields the rows to cache. A document gets the ids `beginning` before it, and the tokenizer's ending."""
        dtype = np.min_scalar_type(tokenizer.size - 1)
        if self.source.is_one_text:
            for ids in corpus.stream(self.source, tokenizer, dtype):
                yield {"input_ids": ids, marks.FIELD: marks.NONE}
            return
        waiting: collections.deque[np.ndarray] = collections.deque()  # Rows are read well ahead of their ids.

        def fields() -> Iterator[tuple[int, Field]]:
            for index, content in self._read(corpus.checked(self.source, self._names, _OTHER_FIELDS), self._rendered):
                if isinstance(content, str | np.ndarray):
                    waiting.append(marks.NONE)
                    yield index, content
                else:
                    ids, row_marks = _tokenised(content, tokenizer, beginning)
                    waiting.append(row_marks)
                    yield index, ids

        for ids in corpus.ended(self.source, fields(), tokenizer, dtype, beginning):
            yield {"input_ids": ids, marks.FIELD: waiting.popleft()}

    @property
    def _names(self) -> tuple[str, str]:
        """The fields that hold a row's text, and its ids."""
        text_field = "text" if self.source.is_one_text else self.text_key
        return text_field, "input_ids"

    def _has_marks(self, index: int, row: Mapping[str, Any]) -> bool:
        try:
            content = self._content(index, row)
        except (elf.ConfigError, ValueError):  # Only `prepare` judges rows, since a subclass's may read other kinds.
            return False
        is_partly_trained = isinstance(content, _Masked) and not content.is_trained.all()
        return is_partly_trained or isinstance(content, Chat | _Completion)

    def _read(
        self, rows: Iterator[tuple[int, Mapping[str, Any]]], read: Callable[[int, Mapping[str, Any]], Any]
    ) -> Iterator[tuple[int, Any]]:
        """Yields each row's index with its content. A row that has no usable content counts as unreadable."""
        key, _ = self._names
        for index, row in rows:
            try:
                is_plain = type(row.get(key)) is str and _MARKING_FIELDS.isdisjoint(row)
                content = row[key] if is_plain else read(index, row)
            except elf.ConfigError as error:
                self.source.reject(index, error)
            except ValueError as error:
                self.source.reject(index, elf.ConfigError(f"{self.source.where(index)} cannot be used: {error}."))
            else:
                yield index, content

    def _content(self, index: int, row: Mapping[str, Any]) -> Field | _Masked | _Completion | Chat:
        """A field that says which tokens to train on comes before `text`, which is often made from it."""
        present = {name: value for name, value in row.items() if value is not None}  # A table has null for a gap.
        if is_chat(present.get(self.text_key)):
            return Chat.of_row(present, [], present[self.text_key])
        if self.text_key not in ("text", "input_ids") and self.text_key in present:
            return corpus.field(self.source, index, row, [self.text_key])
        wanted_masks = masks.that_matter(present)
        has_text = self.text_key in present
        if "input_ids" in present and (wanted_masks or self.text_key == "input_ids"):
            return self._ids(index, present)
        if is_chat(present.get("messages")) or ("messages" in present and not has_text):
            return Chat.of_row(present, [], present["messages"])
        if "prompt" in present and "completion" in present:
            return _completion(present)
        if wanted_masks:
            raise ValueError(f"it has {wanted_masks[0]!r}, and no `input_ids` to which that could belong")
        if "input_ids" in present and not has_text:
            return self._ids(index, present)
        return corpus.field(self.source, index, row, self._names, _HINT)

    def _ids(self, index: int, row: Mapping[str, Any]) -> Field | _Masked:
        ids = corpus.field(self.source, index, row, ["input_ids"])
        if isinstance(ids, str):
            return ids
        ids, is_trained = masks.applied(row, ids)
        return ids if is_trained is None else _Masked(ids, is_trained)

    def _rendered(self, index: int, row: Mapping[str, Any]) -> Field | _Masked | _Completion | _ChatText:
        content = self._content(index, row)
        if not isinstance(content, Chat):
            return content
        finder = self.reply_finder()
        if not finder:
            raise ValueError(
                "it is a chat, and the tokenizer has no chat template. Set task.tokenizer to one that has, such as "
                "the model's Instruct version, or set task.chat_template"
            )
        return _ChatText(*finder.find(content))


def _completion(row: Mapping[str, Any]) -> _Completion | Chat:
    prompt, completion = row["prompt"], row["completion"]
    if is_chat(prompt) and is_chat(completion):
        return Chat.of_row(row, prompt, completion)
    prompt, completion = (text.decode() if isinstance(text, bytes) else text for text in (prompt, completion))
    if not (isinstance(prompt, str) and isinstance(completion, str)):
        raise ValueError(
            f"its prompt is {prompt!r:.60} and its completion {completion!r:.60}. "
            "Both must be text, or both lists of messages"
        )
    return _Completion(prompt, completion)


def _tokenised(
    content: _Masked | _Completion | _ChatText, tokenizer: Tokenizer, beginning: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids of a fine-tuning example, and its marks."""
    if isinstance(content, _Masked):
        bounds = np.flatnonzero(np.diff(content.is_trained, prepend=False, append=False))
        return content.ids, marks.encoded(bounds.reshape(-1, 2).tolist(), is_whole=bool(content.is_trained.all()))
    if isinstance(content, _ChatText):  # A chat template writes its own beginning.
        (ids,) = tokenizer.encode([content.text])
        return ids, marks.encoded(offsets.token_spans(content.text, ids, content.replies, tokenizer))
    whole, prompt = tokenizer.encode([content.prompt + content.completion, content.prompt])
    ids = corpus.begun(whole, beginning)
    start = len(ids) - len(whole) + offsets.shared_length(whole, prompt)
    return ids, marks.encoded([(start, len(ids) + len(corpus.missing_ending(ids, tokenizer)))])
