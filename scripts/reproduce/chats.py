"""Compares the ids and the trained tokens of generated chats with those of transformers and TRL.

    python -m scripts.reproduce.chats [TEMPLATE ...]

It needs all three libraries in one environment. The templates are those in TRL's package, by default one of each of
twenty families. Each is tried as its makers wrote it, and in TRL's form with `{% generation %}` marks.
"""

import collections
import contextlib
import copy
import dataclasses
import datetime
import io
import json
import logging
import random
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import pyarrow
import pyarrow.parquet
import transformers
import trl

import elf
from elf.cli.main import main
from elf.cluster.signals import StopSignals
from elf.recipes.lm import LanguageModel
from scripts.reproduce._shared import fresh_folder

FAMILIES = """
cohere2 deepseek_r1_distill deepseekv3 gemma3 glm4moe gptoss lfm2 llama3 llama3_1 mistral_7b_v0_3 mistral_nemo
nemotron_3_nano olmo3_instruct phi3 phi4_mini qwen2_5 qwen3 smollm2 smollm3 tinyllama
""".split()  # noqa: SIM905
TEMPLATES = Path(trl.__file__).with_name("chat_templates")
CHATS = 60
SPECIAL = re.compile(r"<\|[^<>\s]+>|<[^<>\s]+\|>|<｜[^<>\s]+>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]")  # noqa: RUF001
WORDS = [
    "the",
    "lamp",
    "Übermaß",
    "日本",
    "12345",
    "a",
    "assistant",
    "it's",
    '"so"',
    "x\n\ny",
    "1 < 2",
    "{{ 7 }}",
    "\\",
    "🙂",
]
ARGUMENTS = {"lamp": {"level": 3}, "wait": {"why": "tea time", "minutes": 2.5}, "paint": {"colours": ["red", "blue"]}}
JSON_TYPES = {int: "integer", float: "number", str: "string", list: "array"}

Example = tuple[list[int], list[int]]
"""Ids, and the places of those that are trained on."""


def generated_chat(rng: random.Random) -> dict[str, Any]:
    def text() -> str:
        return " ".join(rng.choices(WORDS, k=rng.randint(1, 9))) + rng.choice([".", "", "?"])

    def reply(**fields: Any) -> dict[str, Any]:
        return {"role": "assistant", **fields} | (
            {reasoning: text()} if reasoning in ("reasoning_content", "thinking") else {}
        )

    reasoning = rng.choice([None, None, None, "reasoning_content", "thinking", "in the content"])
    has_tools = rng.random() < 0.3
    messages = [{"role": "system", "content": f"Be {text()}"}] if rng.random() < 0.3 else []
    for turn in range(rng.choice([1, 1, 2, 3, 12])):
        messages.append({"role": "user", "content": text()})
        if has_tools and rng.random() < 0.7:
            name, call_id = rng.choice(list(ARGUMENTS)), f"call{turn:05}"
            call = {"type": "function", "id": call_id, "function": {"name": name, "arguments": ARGUMENTS[name]}}
            messages.append(reply(content="", tool_calls=[call]))
            messages.append({"role": "tool", "name": name, "tool_call_id": call_id, "content": text()})
        thought = f"<think>\n{text()}\n</think>\n\n" if reasoning == "in the content" else ""
        messages.append(reply(content=thought + text()))
    return {"messages": messages, "tools": list(map(tool, ARGUMENTS)) if has_tools else None}


def tool(name: str) -> dict[str, Any]:
    properties = {key: {"type": JSON_TYPES[type(value)], "description": key} for key, value in ARGUMENTS[name].items()}
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": f"Use the {name}.", "parameters": parameters}}


def stored(rows: list[dict[str, Any]], folder: Path) -> dict[str, Path]:
    """Arrow's structs would change the order of a message's keys, which no template here prints."""
    files = {"JSON lines": folder / "rows.jsonl", "Parquet": folder / "rows.parquet", "save_to_disk": folder / "table"}
    files["JSON lines"].write_text("".join(json.dumps(row) + "\n" for row in rows))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), files["Parquet"])
    datasets.Dataset.from_list(rows, on_mixed_types="use_json").save_to_disk(files["save_to_disk"])
    return files


def write_tokenizer(template: str, folder: Path) -> Any:
    """It has SmolLM2's ordinary tokens, and the template's own special ones."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_tokens(sorted(set(SPECIAL.findall(template))), special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer


@dataclasses.dataclass(kw_only=True)
class Recorded(LanguageModel):
    """It prepares each row alone, and keeps the example, or the reason for refusing it."""

    results = []

    def cache_key(self):
        return None

    def describe(self, source):
        return {}

    def prepare(self, source, *, train):
        self.results.clear()
        for index in range(len(source)):
            try:
                (row,) = super().prepare(source.part(range(index, index + 1)), train=train)
            except elf.ConfigError as error:
                self.results.append(str(error))
            else:
                spans = row["marks"][1:].reshape(-1, 2)
                self.results.append((row["input_ids"].tolist(), [n for span in spans for n in range(*span)]))
        return [{"input_ids": [1, 2]}]

    def examples(self, source, *, train):
        return source


def of_elf(tokenizer: Path, file: Path) -> list[Example | str]:
    config = {"task": {"name": f"{__spec__.name}:Recorded", "tokenizer": str(tokenizer)}, "steps": 1, "batch_size": 1}
    config["data"] = {"train": str(file), "workers": 0}
    (tokenizer / "run.json").write_text(json.dumps(config))
    with contextlib.redirect_stdout(io.StringIO()):
        assert main(["prepare", f"--config={tokenizer}/run.json"], StopSignals()) == 0
    return list(sys.modules[__spec__.name].Recorded.results)


def of_trl(tokenizer: Any, rows: list[dict[str, Any]], folder: Path, **options: Any) -> list[Example]:
    """Returns what TRL's trainer makes of the rows."""
    shape = transformers.LlamaConfig(
        vocab_size=len(tokenizer), hidden_size=2, num_hidden_layers=0, num_attention_heads=1
    )
    settings = trl.SFTConfig(str(folder), max_length=None, use_cpu=True, bf16=False, report_to=[], **options)
    dataset = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    trainer = trl.SFTTrainer(transformers.LlamaForCausalLM(shape), settings, None, dataset, processing_class=tokenizer)
    return [
        (row["input_ids"], [n for n, label in enumerate(row["labels"]) if label != -100])
        for row in trainer.train_dataset
    ]


def templated(tokenizer: Any, row: dict[str, Any], template: str) -> list[int] | None:
    try:
        return tokenizer.apply_chat_template(row["messages"], row["tools"], chat_template=template)["input_ids"]
    except Exception:  # The template refuses the chat.
        return None


def is_really_dropped(tokenizer: Any, row: dict[str, Any], template: str, refusal: str) -> bool:
    """Returns whether transformers gives the same ids when the part that elf has missed is another one."""
    changed = copy.deepcopy(row)
    part, number = re.search(r"leaves out the (.*?)(?: of message (\d+) .*?)?:", refusal).groups()
    message = changed["messages"][int(number or 1) - 1]
    if part.endswith("`tools`"):
        changed["tools"] = [tool("lamp") | {"function": tool("lamp")["function"] | {"name": "other"}}]
    elif part.startswith("tool call"):
        message["tool_calls"][0]["function"]["arguments"] = {"other": 1}
    elif part == "reasoning":
        message |= {name: "Other" for name in ("reasoning_content", "thinking") if name in message}
        message["content"] = message["content"].replace("<think>", "<think>Other")
    else:
        message["content"] += "Other"
    return templated(tokenizer, changed, template) == templated(tokenizer, row, template)


def verdict(ours: Example | str, ids: list[int] | None, theirs: Example | None, tokenizer: Any, first: int = 0) -> str:
    """`theirs` is TRL's example, of which the tokens from `first` on are compared."""
    if isinstance(ours, str):
        dropped = re.search(r"leaves out (.*?):", ours)
        if dropped:
            return "refused, since the template drops " + re.sub(r" of message \d+", "", dropped[1])
        return "refused, as by transformers" if ids is None else f"WRONG: {ours}"
    if ids is None:
        return "taken, although transformers fails on it"
    if ours[0] not in (ids, [*ids, tokenizer.eos_token_id]):  # A row is stored with an end token.
        return "WRONG ids"
    if not theirs or theirs[0] != ids:
        return "equal ids, and TRL has no mask for them"
    trained = {place for place in ours[1] if place >= first}
    if trained == set(theirs[1]):
        return "equal ids and mask"
    left_out = tokenizer.decode([ids[place] for place in sorted(set(theirs[1]) - trained)])
    if trained < set(theirs[1]) and not left_out.replace(tokenizer.eos_token, "").strip():
        return "equal ids and mask, but for what follows the token that ends a turn"
    added = tokenizer.decode([ids[place] for place in sorted(trained - set(theirs[1]))])
    return f"OTHER mask: only TRL trains on {left_out!r:.60}, and only elf on {added!r:.60}"


def compared(
    family: str, rows: list[dict[str, Any]], files: dict[str, Path], folder: Path
) -> Iterator[tuple[str, str]]:
    """Yields the kind of template and a verdict, for each row in each file."""
    original = (TEMPLATES / f"{family}.jinja").read_text()
    tokenizer = write_tokenizer(original, folder)
    marked = trl.get_training_chat_template(tokenizer, require_prefix_preservation=False) or original
    expected = {template: [templated(tokenizer, row, template) for row in rows] for template in (original, marked)}
    usable = [number for number, ids in enumerate(expected[marked]) if ids]
    masks = dict(
        zip(usable, of_trl(tokenizer, [rows[n] for n in usable], folder, assistant_only_loss=True), strict=True)
    )

    # Where TRL's form of a template writes another text, TRL's mask for a prompt and a completion has the last reply.
    others = [n for n, ids in enumerate(expected[original]) if ids and ids != expected[marked][n]]
    split = [
        {"prompt": rows[n]["messages"][:-1], "completion": rows[n]["messages"][-1:], "tools": rows[n]["tools"]}
        for n in others
    ]
    last_replies = dict(zip(others, of_trl(tokenizer, split, folder) if split else [], strict=True))

    for kind, template in {"as written": original, "with marks": marked}.items():
        (folder / "chat_template.jinja").write_text(template)
        for file in files.values():
            for number, ours in enumerate(of_elf(folder, file)):
                theirs, first = masks.get(number), 0
                if kind == "as written" and number in last_replies:
                    theirs = last_replies[number]
                    first = theirs[1][0]
                if isinstance(ours, str) and "leaves out" in ours:
                    assert is_really_dropped(tokenizer, rows[number], template, ours), ours
                yield kind, verdict(ours, expected[template][number], theirs, tokenizer, first)


class FixedDay(datetime.datetime):
    """elf tells each template the same date."""

    @classmethod
    def now(cls, tz=None):
        return cls(2024, 7, 26)


if __name__ == "__main__":
    transformers.utils.chat_template_utils.datetime = FixedDay
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    logging.disable(logging.WARNING)
    totals: collections.Counter[tuple[str, str]] = collections.Counter()
    with fresh_folder() as root:
        chats = [generated_chat(random.Random(seed)) for seed in range(CHATS)]
        chat_files = stored(chats, root)
        for name in sys.argv[1:] or FAMILIES:
            counts = collections.Counter(compared(name, chats, chat_files, root / name))
            totals += counts
            for (form, text), count in counts.items():
                if text.startswith(("WRONG", "OTHER")):
                    print(f"{name}, {form}: {count} x {text}", flush=True)
    merged: collections.Counter[tuple[str, str]] = collections.Counter()
    for (form, text), count in totals.items():
        merged[form, text.partition(":")[0]] += count
    for (form, text), count in sorted(merged.items()):
        print(f"{form}: {count:5,} {text}")
    assert not any(text.startswith("WRONG") for _, text in merged)
