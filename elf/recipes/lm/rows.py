"""Turns rows into ids and marks: plain text, chats, prompts with completions, and ids with labels.

The result does not depend on the context or on the packing, so that one cache serves them all.
"""

import collections
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import elf
from elf.recipes.lm import marks
from elf.recipes.lm.marks import Kind
from elf.recipes.text import corpus, masks
from elf.recipes.text.chat import ChatTemplate, Message
from elf.recipes.text.corpus import Field
from elf.recipes.text.tokenizers import Tokenizer

_FINE_TUNING_FIELDS = ("labels", "messages", "prompt", "completion", "tools")
_HINT = "Set task.text_key, or give `messages`, or a `prompt` and a `completion`."


class _Text(NamedTuple):
    """A fine-tuning example before it is tokenised."""

    kind: Kind
    text: str
    spans: list[tuple[int, int]]
    """The characters that are trained on."""


@dataclasses.dataclass
class RowReader:
    """Reads a source's rows as texts, or as ids with their marks."""

    source: Any
    text_key: str
    find_template: Callable[[], ChatTemplate | None]
    _reported: set[str] = dataclasses.field(default_factory=set)

    def texts(self) -> Iterator[tuple[int, Field]]:
        """Yields each row's index with its whole text, or with its ids. It gives no warnings."""
        rows = self.source.numbered([*self._names, *_FINE_TUNING_FIELDS])
        for index, _, value in self._read(rows):
            yield index, value.text if isinstance(value, _Text) else value

    def prepared(self, tokenizer: Tokenizer, beginning: Sequence[int]) -> Iterator[dict[str, np.ndarray]]:
        """Yields the rows to cache. A document gets the ids `beginning` before it, and the tokenizer's ending."""
        dtype = np.min_scalar_type(tokenizer.size - 1)
        if self.source.is_one_text:
            for ids in corpus.stream(self.source, tokenizer, dtype):
                yield {"input_ids": ids, marks.FIELD: marks.NONE}
            return
        waiting: collections.deque[np.ndarray] = collections.deque()  # Rows are read well ahead of their ids.

        def fields() -> Iterator[tuple[int, Field]]:
            for index, row, value in self._read(corpus.checked(self.source, self._names, _FINE_TUNING_FIELDS)):
                if isinstance(value, _Text):
                    ids, spans = _tokenised(value, tokenizer, beginning)
                    waiting.append(marks.encoded(value.kind, spans))
                    yield index, ids
                else:
                    is_plain = row.keys().isdisjoint(_FINE_TUNING_FIELDS)
                    waiting.append(marks.NONE if is_plain else self._marks_of_labels(index, row, value))
                    yield index, value

        for ids in corpus.ended(self.source, fields(), tokenizer, dtype, beginning):
            yield {"input_ids": ids, marks.FIELD: waiting.popleft()}

    @property
    def _names(self) -> tuple[str, str]:
        """The fields that hold a row's text, and its ids."""
        text_field = "text" if self.source.is_one_text else self.text_key
        return text_field, "input_ids"

    def _read(self, rows: Iterator[tuple[int, Mapping[str, Any]]]) -> Iterator[tuple[int, Any, Field | _Text]]:
        """Yields each row with its index and its content. A row that has no usable content counts as unreadable."""
        key, _ = self._names
        for index, row in rows:
            try:
                value = row[key] if type(row.get(key)) is str else self._value(index, row)
            except elf.ConfigError as error:
                self.source.reject(index, error)
            else:
                yield index, row, value

    def _value(self, index: int, row: Mapping[str, Any]) -> Field | _Text:
        """Returns a row's text or ids, or the fine-tuning example that it holds."""
        present = {name: value for name, value in row.items() if value is not None}  # A table has null for a gap.
        try:
            if _is_chat(present.get(self.text_key)):
                return self._chat([], present[self.text_key], present.get("tools"))
            if present.keys().isdisjoint(self._names):
                if "messages" in present:
                    return self._chat([], present["messages"], present.get("tools"))
                if "prompt" in present and "completion" in present:
                    return self._completion(present["prompt"], present["completion"], present.get("tools"))
                present = dict(row)  # The nulls go back in, so that the error below can name one.
        except elf.ConfigError:
            raise
        except ValueError as error:
            raise elf.ConfigError(f"{self.source.where(index)} cannot be used: {error}.") from None
        return corpus.field(self.source, index, present, self._names, _HINT)

    def _completion(self, prompt: Any, completion: Any, tools: Any) -> _Text:
        if _is_chat(prompt) and _is_chat(completion):
            return self._chat(prompt, completion, tools)
        prompt, completion = (text.decode() if isinstance(text, bytes) else text for text in (prompt, completion))
        if not (isinstance(prompt, str) and isinstance(completion, str)):
            raise ValueError(
                f"its prompt is {prompt!r:.60} and its completion {completion!r:.60}. "
                "Both must be text, or both lists of messages"
            )
        return _Text(Kind.COMPLETION, prompt + completion, [(len(prompt), len(prompt + completion))])

    def _chat(self, prompt: Any, rest: Any, tools: Any) -> _Text:
        if not _is_chat(rest):
            raise ValueError(f"its messages are {rest!r:.80}. They must be a list, each with a role and a content")
        messages = [_message(message) for message in (*prompt, *rest)]
        template = self.find_template()
        if not template:
            raise ValueError(
                "it is a chat, and the tokenizer has no chat template. Set task.tokenizer to one that has, such as "
                "the model's Instruct version, or give each row a `prompt` and a `completion`"
            )
        text, spans = template.replies(messages, tools, first=len(prompt))
        return _Text(Kind.MESSAGES, text, spans)

    def _marks_of_labels(self, index: int, row: Mapping[str, Any], value: Field) -> np.ndarray:
        """Returns the marks of a row whose text or ids are used. It warns of any other field that would choose some."""
        labels = row.get("labels")
        uses_input_ids = self.text_key == "input_ids" or row.get(self.text_key) is None
        if uses_input_ids and isinstance(value, np.ndarray) and masks.is_per_token(labels):
            return _labelled(value, np.asarray(labels))
        for name in ("labels", "messages", "completion"):
            matters = masks.changes_the_loss(name, row) if name == "labels" else row.get(name) is not None
            if matters and name not in (*self._reported, self.text_key):
                self._reported.add(name)
                used = "input_ids" if uses_input_ids else self.text_key
                warnings.warn(
                    f"{self.source.where(index)} has {name!r}, which is ignored: every token of its {used!r} is "
                    f"trained on, prompts too. Delete one of the two fields, or choose with task.text_key.",
                    elf.ElfWarning,
                    stacklevel=1,
                )
        return marks.NONE


def _is_chat(value: Any) -> bool:
    return isinstance(value, list | tuple | np.ndarray) and len(value) > 0 and isinstance(value[0], Mapping)


def _message(given: Any) -> Message:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise ValueError(f"it has the message {given!r:.80}. Each needs a `role` and a `content`")
    role = given["role"]
    meant = role.strip(" .").lower()
    if role != meant and meant in ("system", "user", "assistant", "tool"):  # A template would take it for another.
        raise ValueError(f"it has the role {role!r}. Write {meant!r}")
    message = {name: value for name, value in given.items() if value is not None}
    content: Any = message.get("content", "" if "tool_calls" in message else None)
    if _is_chat(content) and all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f"the content of a message from {message['role']!r} is {content!r:.80}, and must be text")
    return message | {"content": content}


def _labelled(ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns the marks of a row that has a label for each of its ids."""
    is_trained = labels != masks.SKIPPED_LABEL
    if labels.shape != ids.shape or (labels != ids)[is_trained].any():
        return marks.encoded(Kind.OTHER_LABELS, [])
    bounds = np.flatnonzero(np.diff(is_trained, prepend=False, append=False))
    kind = Kind.ALL_LABELS if is_trained.all() else Kind.LABELS
    return marks.encoded(kind, bounds.reshape(-1, 2).tolist())


def _tokenised(
    example: _Text, tokenizer: Tokenizer, beginning: Sequence[int]
) -> tuple[np.ndarray, list[tuple[int, int]]]:
    """Returns the ids of the whole text, and the spans in those. Each span takes in the token that ends it.

    Tokenizers give no offsets here, so a place in the text is found by tokenising all that comes before it.
    """
    prefix_texts = [example.text[:bound] for span in example.spans for bound in span]
    ids, *prefixes = tokenizer.encode([example.text, *prefix_texts])
    if example.kind == Kind.COMPLETION:  # A chat template writes its own beginning.
        start = len(beginning) + _shared_length(ids, prefixes[0])
        ids = np.concatenate([np.array(beginning, np.int64), ids])
        return ids, [(start, len(ids) + len(tokenizer.ending))]
    spans: list[tuple[int, int]] = []
    for before, through in zip(prefixes[::2], prefixes[1::2], strict=True):
        previous_stop = spans[-1][1] if spans else 0
        start = max(_shared_length(ids, before), previous_stop)
        stop = _end_of_turn(ids, _shared_length(ids, through), tokenizer) + 1
        spans.append((start, max(start, stop)))
    return ids, spans


def _shared_length(ids: np.ndarray, prefix: np.ndarray) -> int:
    size = min(len(ids), len(prefix))
    unequal = np.flatnonzero(ids[:size] != prefix[:size])
    return int(unequal[0]) if len(unequal) else size


def _end_of_turn(ids: np.ndarray, content_end: int, tokenizer: Tokenizer) -> int:
    """Returns the place of the token that ends a turn: the special one after any white space, or else the next."""
    for place, token in enumerate(ids[content_end:].tolist(), content_end):
        if token in tokenizer.special_ids:
            return place
        if place > content_end and tokenizer.decode([token]).strip():
            break
    return content_end
