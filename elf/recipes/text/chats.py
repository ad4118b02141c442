"""A chat as data sets store it, checked and brought into the one form that a chat template expects."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_SET_BY_ELF = ("messages", "add_generation_prompt")


@dataclasses.dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    tools: list[Any] | None = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Further variables for the template, such as `enable_thinking`."""
    untrained: frozenset[int] = frozenset()
    """The indices of the messages that are only read, although they may be the assistant's."""

    @classmethod
    def of_row(cls, row: Mapping[str, Any], prompt: Any, rest: Any) -> Self:
        """Returns the chat of the messages `prompt`, which are not trained on, and `rest`. It raises a ValueError."""
        rest = _parsed(rest, "messages")
        if not is_chat(rest):
            raise ValueError(f"its messages are {rest!r:.80}. They must be a list, each with a role and a content")
        messages = [_message(message) for message in _plain([*prompt, *rest])]
        roles = [message["role"] for message in messages]
        if "assistant" not in roles and (unknown := [role for role in roles if role not in _ROLES]):
            raise ValueError(f"it has the role {unknown[-1]!r}, and no reply to train on. Call those 'assistant'")
        untrained = {index for index, message in enumerate(messages) if index < len(prompt) or not _weight(message)}

        options = _plain(_parsed(row.get("chat_template_kwargs", {}), "chat_template_kwargs"))
        if not isinstance(options, dict) or not options.keys().isdisjoint(_SET_BY_ELF):
            raise ValueError(f"its chat_template_kwargs are {options!r:.80}. They must be the template's own variables")
        options = {name: value for name, value in options.items() if value is not None}  # A table has null for a gap.
        tools = _objects(_plain(options.pop("tools", row.get("tools"))), "tools")
        return cls(messages, tools or None, options, frozenset(untrained))

    @property
    def replies(self) -> list[int]:
        """The indices of the assistant's messages."""
        return [index for index, message in enumerate(self.messages) if message["role"] == "assistant"]

    def first(self, count: int) -> Self:
        """Returns the chat as far as its first `count` messages."""
        return dataclasses.replace(self, messages=self.messages[:count])

    def with_arguments_as_text(self) -> Self:
        """Returns the chat with each tool call's arguments as JSON text, which is all that some templates take."""
        messages = _plain(self.messages)
        for function in (function for message in messages for function in functions_called(message)):
            function["arguments"] = json.dumps(function.get("arguments", {}), ensure_ascii=False)
        return dataclasses.replace(self, messages=messages)


def is_chat(value: Any) -> bool:
    return isinstance(value, list | tuple | np.ndarray) and len(value) > 0 and isinstance(value[0], Mapping)


def function_of(tool: dict[str, Any]) -> dict[str, Any]:
    """Returns the part of a tool, or of a call, that has its name. OpenAI's format puts that under `function`."""
    return tool["function"] if isinstance(tool.get("function"), dict) else tool


def functions_called(message: Message) -> list[dict[str, Any]]:
    return [function_of(call) for call in message.get("tool_calls", ())]


def _message(given: Any) -> Message:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise ValueError(f"it has the message {given!r:.80}. Each needs a `role` and a `content`")
    role = given["role"]
    meant = role.strip(" .").lower()
    if role != meant and meant in _ROLES:  # A template would take it for another.
        raise ValueError(f"it has the role {role!r}. Write {meant!r}")
    message = {name: value for name, value in given.items() if value is not None}

    calls = _objects(message.pop("tool_calls", None), "tool_calls")
    if not calls and "function_call" in message:  # This is OpenAI's older name for a single call.
        calls = [{"type": "function", "function": _parsed(message.pop("function_call"), "function_call")}]
    if calls:
        message["tool_calls"] = calls
    for function in functions_called(message):
        function["arguments"] = _parsed(function.get("arguments") or {}, "arguments")

    # Templates know the reasoning by either of the first two names.
    if reasoning := next((message[name] for name in _REASONING_FIELDS if message.get(name)), None):
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    return message | {"content": _content(message)}


def _content(message: Message) -> Any:
    content: Any = message.get("content", "" if "tool_calls" in message or "reasoning_content" in message else None)
    if is_chat(content) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        return "".join(part["text"] for part in content)
    is_result = message["role"] == "tool" and content is not None  # A tool may give any value.
    if not (isinstance(content, str) or is_result):
        raise ValueError(f"the content of a message from {message['role']!r} is {content!r:.80}, and must be text")
    return content


def _weight(message: Message) -> Any:
    weight = message.get("weight", 1)
    if weight not in (0, 1):
        raise ValueError(f"a message has the weight {weight!r:.80}. It must be 0 or 1")
    return weight


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    """Returns a list of objects. The list, or each object, may be JSON text."""
    items = _parsed(value or [], name) or []
    if isinstance(items, list):
        items = [_parsed(item, name) for item in items]
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        raise ValueError(f"its {name} are {value!r:.80}. They must be a list of objects")
    return items


def _parsed(value: Any, name: str) -> Any:
    """Tables often hold such a value as JSON text, since its keys differ from row to row."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError:
        raise ValueError(f"its {name} are the text {value!r:.80}, which is not JSON") from None


def _plain(value: Any) -> Any:
    """Returns a copy that is made of JSON's types, since a template could call the methods of any other."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):  # TFDS gives text as bytes.
        return value.decode()
    if not (value is None or isinstance(value, str | int | float)):
        raise ValueError(f"it holds a {type(value).__name__}, and a chat can hold only text, numbers, lists and dicts")
    return value
