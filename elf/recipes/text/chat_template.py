"""A model's chat template: it turns a chat into text, and tells which part of that each turn has written."""

import collections
import dataclasses
import datetime
import itertools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
import jinja2.visitor
from jinja2 import nodes

import elf
from elf.recipes.text import pretrained
from elf.recipes.text.chats import Chat
from elf.recipes.text.pretrained import PretrainedModel

Span = tuple[int, int]
"""A start and a stop."""

_TODAY = datetime.date(2024, 7, 26)  # A run must get the same examples on any day. This is Llama 3's own default.
_RECORDER = "elf_recorder"


@dataclasses.dataclass(frozen=True)
class Rendered:
    text: str
    marks: list[Span]
    """The parts that the template has put between `{% generation %}` and `{% endgeneration %}`."""
    turns: list[Span] | None
    """What the template's loop over the messages wrote for each of the assistant's. None if it has no such loop."""
    loop_end: int
    """Where the last loop over the messages ended."""


class ChatTemplate:
    """It runs in Jinja's sandbox, with the settings and the helpers that transformers gives it."""

    def __init__(self, sources: Mapping[str, str], tokens: Mapping[str, str], owner: str, key: str) -> None:
        """`sources` has the template `default`, and may have `tool_use`. `tokens` are variables such as `bos_token`."""
        self.sources = sources
        self._arguments = sources, tokens, owner, key
        self._tokens = tokens
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_raise, strftime_now=_TODAY.strftime)
        try:
            trees = {name: _LoopRecording().visit(environment.parse(source)) for name, source in sources.items()}
            self._templates = {
                name: environment.from_string(tree.set_environment(environment)) for name, tree in trees.items()
            }
        except jinja2.TemplateSyntaxError as error:
            problem = f"line {error.lineno} of the chat template of {owner} is not valid: {error.message}"
            raise elf.ConfigError(problem, key) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    def render(self, chat: Chat, *, prompts_reply: bool = False) -> Rendered:
        """Raises a ValueError with the template's own complaint."""
        failures = []
        for make_chat in (lambda: chat, chat.with_arguments_as_text):
            try:
                return self._render(make_chat(), prompts_reply)
            except Exception as error:  # A template is a program, and may raise anything.
                failures.append(f"{type(error).__name__}: {error}")
        raise ValueError(f"the chat template fails on it ({failures[0]})")

    def _render(self, chat: Chat, prompts_reply: bool) -> Rendered:
        template = self._templates.get("tool_use" if chat.tools else "default", self._templates["default"])
        recorder = _Recorder()
        variables = {"documents": None, **self._tokens, **chat.options, _RECORDER: recorder}
        variables |= {"messages": chat.messages, "tools": chat.tools, "add_generation_prompt": prompts_reply}
        pieces = []
        for piece in template.generate(variables):  # The template runs only as far as its text is asked for.
            pieces.append(piece)
            recorder.length += len(piece)
        return recorder.result("".join(pieces), len(chat.replies))


def sources_of(model: PretrainedModel) -> dict[str, str]:
    """Returns the templates in a tokenizer's files, by their names. It is empty if there is no default one."""
    given = model.settings(pretrained.TOKENIZER_CONFIG).get("chat_template")
    if isinstance(given, list):
        sources = {entry.get("name"): entry.get("template") for entry in given if isinstance(entry, dict)}
    else:
        sources = {"default": given}
    for name, file in model.files.items():
        if name.endswith(".jinja"):
            sources["default" if name == pretrained.TEMPLATE else Path(name).stem] = pretrained.read_text(
                file, model.key
            )
    used = {name: source for name in ("default", "tool_use") if isinstance(source := sources.get(name), str)}
    return used if used.get("default") else {}


class _Recorder:
    """A running template tells it where each loop's turns and each marked part begin."""

    def __init__(self) -> None:
        self.length = 0
        """The number of characters written so far."""
        self._marked: list[tuple[int, str]] = []
        self._steps: dict[int, list[tuple[int, Any]]] = collections.defaultdict(list)

    def step(self, loop: int, item: Any) -> None:
        """Notes that a loop goes on to this item. The item is None at the loop's end."""
        self._steps[loop].append((self.length, item.get("role") if isinstance(item, dict) else None))

    def mark(self, caller: Callable[[], str]) -> str:
        text = caller()
        self._marked.append((self.length, text))
        return text

    def result(self, text: str, replies: int) -> Rendered:
        # A macro's text is written only when it returns, so a part that is marked in one may come later.
        starts = [text.find(part, earliest) for earliest, part in self._marked]
        marks = [(start, start + len(part)) for start, (_, part) in zip(starts, self._marked, strict=True)]

        # Other loops over the messages only look for something, such as the last question, and write nothing.
        loops = [steps for steps in self._steps.values() if any(role for _, role in steps)]
        writing = [steps for steps in loops if steps[-1][0] > steps[0][0]]
        all_turns = [
            [(start, stop) for (start, role), (stop, _) in itertools.pairwise(steps) if role == "assistant"]
            for steps in writing
        ]
        complete = [turns for turns in all_turns if len(turns) == replies]
        turns = max(complete, key=lambda turns: sum(stop - start for start, stop in turns), default=None)
        loop_end = max((steps[-1][0] for steps in writing), default=len(text))
        return Rendered(text, marks if -1 not in starts else [], turns, loop_end)


def _call_recorder(method: str, *arguments: nodes.Expr) -> nodes.Call:
    return nodes.Call(nodes.Getattr(nodes.Name(_RECORDER, "load"), method, "load"), list(arguments), [], None, None)


class _LoopRecording(jinja2.visitor.NodeTransformer):
    """Makes each loop of a template report to the recorder. That changes no text."""

    def __init__(self) -> None:
        self._numbers = itertools.count()

    def visit_For(self, loop: nodes.For) -> list[nodes.Node]:
        self.generic_visit(loop)
        if not isinstance(loop.target, nodes.Name):
            return [loop]
        number = nodes.Const(next(self._numbers))
        begin = nodes.ExprStmt(_call_recorder("step", number, nodes.Name(loop.target.name, "load")))
        end = nodes.ExprStmt(_call_recorder("step", number, nodes.Const(None)))
        loop.body.insert(0, begin.set_lineno(loop.lineno))
        return [loop, end.set_lineno(loop.lineno)]


class _GenerationTag(jinja2.ext.Extension):
    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(_call_recorder("mark"), [], [], body).set_lineno(line)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would sort the keys, and escape the text for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
