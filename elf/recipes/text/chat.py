"""A model's own chat template: it turns messages into text, and shows which parts of that the assistant wrote."""

import datetime
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self

import jinja2
import jinja2.ext
import jinja2.sandbox

import elf
from elf.recipes.text import pretrained

Message = Mapping[str, Any]

_MARKER = "\ue000\ue001"  # These are private-use characters, so no template treats them specially.
_TODAY = datetime.date(2024, 7, 26)  # A run must get the same examples on any day. This is Llama 3's own default.
_TOKEN_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


class ChatTemplate:
    """A chat template. It runs in Jinja's sandbox, with the settings and the helpers that transformers gives it."""

    def __init__(self, sources: Mapping[str, str], tokens: Mapping[str, str], model: str, key: str) -> None:
        """`sources` has the template `default`, and may have another, `tool_use`."""
        self._arguments = sources, tokens, model, key
        self._tokens = tokens
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_raise, strftime_now=_TODAY.strftime)
        try:
            self._templates = {name: environment.from_string(source) for name, source in sources.items()}
        except jinja2.TemplateSyntaxError as error:
            problem = f"line {error.lineno} of the chat template of {model} is not valid: {error.message}"
            raise elf.ConfigError(problem, key) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    @classmethod
    def find(cls, model: str, key: str) -> Self | None:
        """Returns the template in a tokenizer's files, if it has one."""
        settings = pretrained.optional_json(model, "tokenizer_config.json", key)
        file = pretrained.find(model, "chat_template.jinja")
        given = pretrained.read_text(file, key) if file else settings.get("chat_template")
        if isinstance(given, list):
            sources = {entry.get("name"): entry.get("template") for entry in given if isinstance(entry, dict)}
        else:
            sources = {"default": given}
        sources = {name: sources[name] for name in ("default", "tool_use") if isinstance(sources.get(name), str)}
        if not sources.get("default"):
            return None
        named = pretrained.optional_json(model, "special_tokens_map.json", key) | settings
        tokens = {name: named[name] for name in _TOKEN_NAMES if named.get(name)}
        texts = {name: token.get("content") if isinstance(token, dict) else token for name, token in tokens.items()}
        return cls(sources, texts, model, key)  # type: ignore[arg-type]

    def render(self, messages: Sequence[Message], tools: Any = None, *, prompts_reply: bool = False) -> str:
        """Returns the chat as text. It raises a ValueError with the template's own complaint."""
        template = self._templates.get("tool_use" if tools else "default", self._templates["default"])
        try:
            return template.render(
                messages=messages, tools=tools, documents=None, add_generation_prompt=prompts_reply, **self._tokens
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise ValueError(f"the chat template fails on it ({type(error).__name__}: {error})") from None

    def replies(self, messages: Sequence[Message], tools: Any, first: int) -> tuple[str, list[tuple[int, int]]]:
        """Returns the chat as text, and the start and the stop in it of each assistant's turn from message `first` on.

        Few templates mark those. So each is found as the part that changes when that turn is given another content.
        """
        text = self.render(messages, tools)
        spans = []
        for number, message in enumerate(messages[first:], first):
            if message["role"] != "assistant":
                continue
            changed = [*messages[:number], {"role": "assistant", "content": _MARKER}, *messages[number + 1 :]]
            before, marker, after = self.render(changed, tools).partition(_MARKER)
            if not marker:
                raise ValueError(f"the chat template leaves out message {number + 1}, which is the assistant's")
            start = _shared_length(text, before)
            tail = _shared_length(text[start:][::-1], after[::-1])
            spans.append((start, len(text) - tail))
        return text, spans

    def after_reply(self) -> str:
        """Returns the text that follows the content of an assistant's turn."""
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARKER}]
        return self.render(chat).partition(_MARKER)[2]


class _GenerationTag(jinja2.ext.Extension):
    """Some templates put `{% generation %}` around the assistant's turns. It changes no text."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _shared_length(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 - characters are meant, and not paths.


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would sort the keys, and escape the text for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
