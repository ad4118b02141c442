"""Finds the parts of a chat's text that the model has to write, and checks that the template has dropped nothing."""

import bisect
import os
import re
from collections.abc import Collection, Iterator
from typing import Any

from elf.recipes.text import chats
from elf.recipes.text.chat_template import ChatTemplate, Rendered, Span
from elf.recipes.text.chats import Chat, Message

_QUESTION, _ANSWER = {"role": "user", "content": "Ready?"}, {"role": "assistant", "content": "Yes"}
_OPEN_TAG = re.compile(r"<[^<>\s]*\Z")
_SWITCHES = re.compile(r"</?think>|/(?:no_?)?think")  # A template may take these out, or write them in its own way.
_NOT_COMPARED = re.compile(r"\\[nrtbf]|\\u00[01].|[\s\\\"']")  # A template may trim a text, or write it as JSON.
_ANCHOR_CHARACTERS = 16
_WRITE_IT = "Set task.chat_template to one that writes it, or take it out of the data"
_MARK_REPLIES = "Set task.chat_template to one that has {% generation %} and {% endgeneration %} around each reply"


class ReplyFinder:
    def __init__(self, template: ChatTemplate, special_tokens: Collection[str]) -> None:
        """`special_tokens` are those that may end a turn."""
        self._template = template
        any_token = "|".join(map(re.escape, sorted(special_tokens, key=len, reverse=True))) or "(?!)"
        self._token = re.compile(any_token)
        self._token_next = re.compile(rf"\s*(?:{any_token})")

    def find(self, chat: Chat) -> tuple[str, list[Span]]:
        """Returns the chat's text, and the spans of it that are trained on. It raises a ValueError for a bad chat.

        Those are what the template marks with `{% generation %}`. Without such marks, a reply starts where the
        generation prompt ends, and stops after the token that ends the turn.
        """
        rendered = self._template.render(chat)
        text, replies = rendered.text, chat.replies
        if rendered.marks and chat.untrained.isdisjoint(replies):
            _check_nothing_dropped(chat, rendered, rendered.turns or [(0, len(text))] * len(replies))
            return text, rendered.marks

        turns = rendered.turns or self._turns_by_prefixes(chat, text)
        _check_nothing_dropped(chat, rendered, turns)
        if rendered.marks:
            starts = [start for start, _ in turns]
            spans = [(replies[max(bisect.bisect(starts, start) - 1, 0)], start, stop) for start, stop in rendered.marks]
        else:
            starts = self._reply_starts(chat, text, turns) if rendered.turns else [start for start, _ in turns]
            stops = [self._end_of_reply(text, start, stop) for start, (_, stop) in zip(starts, turns, strict=True)]
            spans = list(zip(replies, starts, stops, strict=True))
        return text, [(start, stop) for index, start, stop in spans if index not in chat.untrained]

    def endings(self) -> list[str]:
        """Returns how the template ends a reply: with these special tokens, or else with this plain text."""
        try:
            text, spans = self.find(Chat([_QUESTION, _ANSWER, _QUESTION, _ANSWER]))
        except ValueError:  # It takes only chats of a special kind.
            return []
        endings = []
        for start, stop in spans:
            ending = text[start : self._end_of_reply(text, start, stop)].rpartition(_ANSWER["content"])[2]
            endings += self._token.findall(ending)[-1:] or [ending.strip()]
        return list(dict.fromkeys(endings))

    def _reply_starts(self, chat: Chat, text: str, turns: list[Span]) -> list[int]:
        """Returns where the generation prompt ends in each of the assistant's turns."""
        starts = []
        prompts: dict[str, str] = {}  # Rendering one for each reply would take the square of the time.
        for index, (start, stop) in zip(chat.replies, turns, strict=True):
            previous_role = chat.messages[index - 1]["role"] if index else ""
            if previous_role not in prompts:
                prompts[previous_role] = self._generation_prompt(chat, index)
            starts.append(min(_end_of_prompt(text, start, prompts[previous_role]), stop))
        return starts

    def _generation_prompt(self, chat: Chat, index: int) -> str:
        """Returns what the template adds to the messages before this one, in order to ask for a reply."""
        before = chat.first(index) if index else Chat([_QUESTION], chat.tools, chat.options)
        prompted = self._template.render(before, prompts_reply=True)
        if prompted.text[prompted.loop_end :].strip():
            return prompted.text[prompted.loop_end :]
        return prompted.text[_shared_length(prompted.text, self._template.render(before).text) :]

    def _end_of_reply(self, text: str, start: int, stop: int) -> int:
        """Returns the place after the token that ends a turn. Some templates leave that to the next turn's first."""
        token_ends = [token.end() for token in self._token.finditer(text, start, stop)]
        if token_ends and not re.search(r"\w", text[token_ends[-1] : stop]):
            return token_ends[-1]
        following = self._token_next.match(text, stop)
        return following.end() if following else stop

    def _turns_by_prefixes(self, chat: Chat, text: str) -> list[Span]:
        """Returns the replies under a template that has no plain loop. It renders the chat again for each of them."""
        turns = []
        for index in chat.replies:
            before = self._template.render(chat.first(index)).text
            prompted = self._template.render(chat.first(index), prompts_reply=True).text
            start = _shared_length(text, prompted)
            if start < _shared_length(before, prompted):
                raise ValueError(f"the chat template does not show where message {index + 1} starts. {_MARK_REPLIES}")
            stop = _shared_length(text, self._template.render(chat.first(index + 1)).text)
            turns.append((start, max(start, stop)))
        return turns


def _end_of_prompt(text: str, start: int, prompt: str) -> int:
    """Returns how far the text follows the generation prompt, from a turn's `start`. The prompt may begin earlier."""
    if text.startswith(prompt, start):
        return start + len(prompt)
    end = start
    for cut in range(len(prompt)):
        if text.endswith(prompt[max(cut - _ANCHOR_CHARACTERS, 0) : cut], 0, start):
            end = max(end, start + _shared_length(prompt[cut:], text[start : start + len(prompt)]))
    return end


def _shared_length(one: str, other: str) -> int:
    """Returns the length of the start that two texts share. `<think>` and `<tool_call>` share none."""
    shared = os.path.commonprefix([one, other])  # noqa: RUF071 - characters are meant, and not paths.
    return len(shared if shared in (one, other) else _OPEN_TAG.sub("", shared))


def _check_nothing_dropped(chat: Chat, rendered: Rendered, turns: list[Span]) -> None:
    """Raises unless each part of a reply is in its turn, and each other part between the replies around it."""
    text = rendered.text
    # With marks, a tool's result may stand in the turn that called it, and yet not be trained on.
    gap_starts = [0, *(start if rendered.marks else stop for start, stop in turns)]
    gap_stops = [*(stop if rendered.marks else start for start, stop in turns), len(text)]
    gaps = [text[start:stop] for start, stop in zip(gap_starts, gap_stops, strict=True)]
    last_reply = _last_reply(chat)

    replies_seen = 0
    for index, message in enumerate(chat.messages):
        if message["role"] == "assistant":
            places = [text[slice(*turns[replies_seen])]]
            replies_seen += 1
        else:  # A template may move the system's message to any question.
            places = gaps if message["role"] in ("system", "developer") else [gaps[replies_seen]]
        for name, part in _parts(message, with_reasoning=index == last_reply):
            if _is_in(part, places):
                continue
            what = f"the {name} of message {index + 1} ({message['role']})"
            if message["role"] == "tool" and replies_seen and _is_in(part, [text[slice(*turns[replies_seen - 1])]]):
                raise ValueError(f"the chat template writes {what} within the assistant's turn. {_MARK_REPLIES}")
            raise ValueError(f"the chat template leaves out {what}: {part.strip()!r:.60}. {_WRITE_IT}")
    for name in (str(chats.function_of(tool).get("name", "")) for tool in chat.tools or ()):
        if not _is_in(name, gaps):
            raise ValueError(f"the chat template leaves out the row's `tools`: {name!r:.60}. {_WRITE_IT}")


def _last_reply(chat: Chat) -> int | None:
    """Returns the index of the reply whose reasoning must be kept. It is normal to drop that of earlier ones."""
    for index, message in reversed(list(enumerate(chat.messages))):
        if message["role"] in ("user", "assistant"):
            return index if message["role"] == "assistant" and index not in chat.untrained else None
    return None


def _parts(message: Message, *, with_reasoning: bool) -> Iterator[tuple[str, str]]:
    """Yields each text that a message holds, with the words for it."""
    content = message["content"]
    if message["role"] == "assistant":
        reasoning, _, content = content.rpartition("</think>")
        if with_reasoning:
            yield from (("reasoning", part) for part in _texts([reasoning, message.get("reasoning_content")]))
    yield from (("content", part) for part in _texts(content))
    for function in chats.functions_called(message):
        yield "tool call", str(function.get("name", ""))
        yield from (("tool call's arguments", part) for part in _texts(function["arguments"]))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif value is not None:
        yield str(value)


def _is_in(part: str, places: list[str]) -> bool:
    for piece in _SWITCHES.split(part):
        is_verbatim = any(piece.strip() in place for place in places)
        if not (is_verbatim or any(_compared(piece) in _compared(place) for place in places)):
            return False
    return True


def _compared(text: str) -> str:
    return _NOT_COMPARED.sub("", text).casefold()
