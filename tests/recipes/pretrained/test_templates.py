"""What a chat template makes of a chat. scripts/reproduce/chats.py compares real templates with TRL."""

import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

import elf
from elf.recipes.text.tokenizers import Pretrained
from tests.data.sources import write
from tests.recipes.pretrained.models import chat, marked, write_model

BODY = (
    "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "<|over|>"
)
TOOLS = "{% for t in tools or [] %}{{ t | tojson }};{% endfor %}"
PROMPT = "{% if add_generation_prompt %}assistant:{% endif %}"
PLAIN = TOOLS + "{% for m in messages %}{{ m.role }}:" + BODY + "{% endfor %}" + PROMPT
MARKED = PLAIN.replace(
    BODY,
    "{% if m.role == 'assistant' %}{% generation %}" + BODY + "{% endgeneration %}{% else %}" + BODY + "{% endif %}",
)
BY_INDEX = PLAIN.replace("for m in messages %}", "for i in range(messages | length) %}{% set m = messages[i] %}")
IN_A_MACRO = "{% macro all() %}" + PLAIN + "{% endmacro %}{{ all() }}"
ALTERNATING = (
    "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
    "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('out of order') }}{% endif %}{% endfor %}"
)
# Like Qwen3's, it keeps only the last reply's reasoning, and can end the generation prompt with an empty one.
THINKING = PLAIN.replace(
    "{{ m.content }}",
    "{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}",
).replace("assistant:{% endif %}", "assistant:{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}")


def user(text):
    return {"role": "user", "content": text}


def reply(text="", **fields):
    return {"role": "assistant", "content": text, **fields}


def calling(name, arguments):
    return reply(tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}])


def texts(template, *messages, **fields):
    return marked([{"messages": messages, **fields}], write_model(template=template))


@pytest.mark.parametrize("template", [PLAIN, MARKED, BY_INDEX, IN_A_MACRO, ALTERNATING + PLAIN], ids=range(5))
def test_each_reply_is_trained_on_but_for_one_of_weight_zero(template):
    result = {"role": "tool", "content": "ok"}
    messages = user("go"), calling("lamp", {"n": 3}), result, reply("no", weight=0), user("assistant:"), reply("go")
    assert texts(template, *messages) == [
        'user:go<|over|>assistant:[lamp{"n": 3}<|over|>]tool:ok<|over|>assistant:no<|over|>'
        "user:assistant:<|over|>assistant:[go<|over|>]"
    ]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            MARKED.replace("{% generation %}", "{% generation %}>").replace(">{% endg", ">.{% endg"),
            "{u}assistant:[>b<|over|>.]{u}assistant:[>c<|over|>.]",
        ),
        (PLAIN.replace(PROMPT, ""), "{u}[assistant:b<|over|>]{u}[assistant:c<|over|>]"),
        (
            PLAIN.replace(PROMPT, "{% if messages[-1].role == 'user' %}assistant:{% endif %}"),
            "{u}assistant:[b<|over|>]{u}assistant:[c<|over|>]",
        ),
        (
            PLAIN.replace(PROMPT, "").replace(BODY, BODY + "{% if loop.last %}" + PROMPT + "{% endif %}"),
            "{u}assistant:[b<|over|>]{u}assistant:[c<|over|>]",
        ),
        (
            PLAIN.replace(BODY, BODY + "{% if not loop.last %}##{% endif %}").replace("%}assistant:", "%}##assistant:"),
            "{u}##assistant:[b<|over|>]##{u}##assistant:[c<|over|>]",
        ),
        (
            PLAIN.replace("<|over|>", "").replace("{{ m.role }}:", "<|turn|>").replace("assistant:", "<|turn|>"),
            "<|turn|>a<|turn|>[b<|turn|>]a<|turn|>[c]",
        ),
    ],
    ids=["marks", "no prompt", "prompt unasked", "prompt in the loop", "separator", "next turn ends it"],
)
def test_a_reply_is_what_is_marked_or_else_what_follows_the_generation_prompt(template, expected):
    assert texts(template, *chat("a", "b", "a", "c")["messages"]) == [expected.format(u="user:a<|over|>")]


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_is_trained_on_from_its_opening_tag_and_may_be_dropped_from_earlier_turns(field):
    messages = user("a"), reply("b", **{field: "old"}), user("c"), reply("d", **{field: "hm"})
    expected = "user:a<|over|>assistant:[b<|over|>]user:c<|over|>assistant:[<think>hm</think>d<|over|>]"
    assert texts(THINKING, *messages) == [expected]


@pytest.mark.parametrize("options", [{"enable_thinking": False}, '{"enable_thinking": false}'])
def test_a_rows_options_reach_the_template_and_its_generation_prompt(options):
    found = texts(THINKING, user("a"), reply("b"), chat_template_kwargs=options)
    assert found == ["user:a<|over|>assistant:<think></think>[b<|over|>]"]


RESULT = {"role": "tool", "content": "level 3"}


@pytest.mark.parametrize("template", [PLAIN, MARKED], ids=["plain", "marked"])
@pytest.mark.parametrize(
    ("old", "new", "messages", "message"),
    [
        ("m.tool_calls", "[]", [user("lamp"), calling("lamp", {"level": 3}), RESULT], "the tool call of message 2"),
        ("c.function.arguments", "1", [user("3"), calling("lamp", {"level": 3}), RESULT], "tool call's arguments"),
        ("in messages", "in messages if m.role != 'tool'", [user("a"), calling("f", {}), RESULT], "message 3 .tool"),
        (
            "in messages",
            "in messages[1:]",
            [{"role": "system", "content": "Be brief."}, user("a"), reply("b")],
            "message 1 .system",
        ),
        ("m.content", "m.content.split('</think>')[-1]", [user("a"), reply("<think>hm</think>b")], "the reasoning"),
        ("", "", [user("a"), reply("b", thinking="hm")], "the reasoning of message 2"),
        ("m.content", "m.content[:4]", [user("a"), reply("too long")], "the content of message 2"),
        ("tools or []", "[]", [user("a"), reply("b")], "the row's `tools`"),
    ],
)
def test_a_template_that_drops_a_part_of_a_chat_is_refused(template, old, new, messages, message):
    with pytest.raises(elf.ConfigError, match=rf"rows\.jsonl:1 .*leaves out .*{message}.*task\.chat_template"):
        texts(template.replace(old, new), *messages, tools=[{"name": "switch"}])


def test_a_template_may_trim_and_escape_a_text():
    template = PLAIN.replace("m.content", "m.content | trim | tojson")
    assert texts(template, user(' "a"\n\\n'), reply("b"))[0].endswith('assistant:["b"<|over|>]')


def test_arguments_stay_text_for_a_template_that_takes_nothing_else():
    template = PLAIN.replace("c.function.arguments | tojson", "' ' + c.function.arguments")
    assert texts(template, user("a"), calling("f", {"n": 1}))[0].endswith('[f {"n": 1}<|over|>]')


@pytest.mark.parametrize("is_given_as", ["text", "file", "tool_use"])
def test_where_a_template_comes_from(is_given_as):
    write_model()
    Path("model/additional_chat_templates").mkdir()
    file = Path("model/additional_chat_templates/tool_use.jinja" if is_given_as == "tool_use" else "mine.jinja")
    file.write_text(PLAIN)
    template = {"text": PLAIN, "file": "mine.jinja", "tool_use": None}[is_given_as]
    found = marked([chat("a", "b") | {"tools": [{"name": "f"}]}], chat_template=template)
    assert found == ['{"name": "f"};user:a<|over|>assistant:[b<|over|>]']


def test_a_template_of_ones_own_needs_a_token_that_ends_a_turn():
    options = {"model": write_model(), "chat_template": PLAIN.replace("<|over|>", "<stop>")}
    with pytest.raises(elf.ConfigError, match=r"<stop>, which is not a token.*task\.add_tokens"):
        marked([chat("a", "b")], **options)
    assert marked([chat("a", "b")], add_tokens=["<stop>"], **options) == ["user:a<stop>assistant:[b<stop>]"]


ROWS = [
    {"tools": [{"name": "f", "needs": {"n": "int"}}], "messages": [user("a"), calling("f", {"n": 3})]},
    {"tools": [{"name": "g", "needs": {"why": "str"}}], "messages": [user("b"), calling("g", {"why": "tea"})]},
    {"tools": None, "messages": [user("c"), reply("d")]},
]


def with_json_text(row):
    messages = json.loads(json.dumps(row["messages"]))
    for call in messages[1].get("tool_calls", ()):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return {"tools": json.dumps(row["tools"]), "messages": messages}


def with_json_type(depth):
    """`datasets` gives Arrow's JSON type to the values whose keys differ."""
    rows = list(map(with_json_text, ROWS))
    text = pyarrow.json_()
    if depth == "messages":
        kind, column = pyarrow.list_(text), [list(map(json.dumps, row["messages"])) for row in ROWS]
    else:
        function = pyarrow.struct({"name": pyarrow.string(), "arguments": text})
        calls = pyarrow.list_(pyarrow.struct({"type": pyarrow.string(), "function": function}))
        kind = pyarrow.list_(
            pyarrow.struct({"role": pyarrow.string(), "content": pyarrow.string(), "tool_calls": calls})
        )
        column = [row["messages"] for row in rows]
    tools = pyarrow.array([row["tools"] for row in rows]).cast(text)
    return pyarrow.table({"tools": tools, "messages": pyarrow.array(column).cast(kind)})


@pytest.mark.parametrize("form", ["structs", "JSON text", "messages", "arguments"])
def test_a_table_gives_the_examples_of_json_lines(form):
    expected = marked(ROWS, write_model(template=PLAIN))
    if form in ("structs", "JSON text"):
        write("rows.parquet", ROWS if form == "structs" else list(map(with_json_text, ROWS)))
    else:
        pyarrow.parquet.write_table(with_json_type(form), "rows.parquet")
    assert marked([], source="rows.parquet") == expected


def test_a_null_that_the_data_really_has_is_kept():
    assert texts(PLAIN, user("a"), calling("f", {"n": None}))[0].endswith('[f{"n": null}<|over|>]')


@pytest.mark.parametrize("template", [PLAIN, MARKED, THINKING], ids=range(3))
def test_the_text_that_is_tokenised_grows_with_a_chats_length_and_not_with_its_square(template, monkeypatch):
    encode, characters = Pretrained.encode, []
    monkeypatch.setattr(
        Pretrained, "encode", lambda self, texts: characters.extend(map(len, texts)) or encode(self, texts)
    )
    (text,) = marked(
        [chat(*["word " * 20] * 400)], write_model(template=template, max_position_embeddings=50_000), context=50_000
    )
    assert text.count("[") == 200 and sum(characters) < 4 * len(text)
