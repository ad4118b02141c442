"""A tiny Llama with random weights, in the files that the hub would have, and rows to train it on."""

import itertools
import json
from pathlib import Path

import numpy as np
import safetensors.numpy
import tokenizers
from tokenizers import decoders, models

from elf.recipes.lm import LanguageModel
from tests import runs
from tests.data.sources import inputs, write

SPECIAL = ["<|end|>", "<|turn|>", "<|over|>"]
END, TURN, OVER = range(256, 259)
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content | trim }}<|over|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant: {% endif %}"
)
CONFIG = {
    "model_type": "llama",
    "vocab_size": 264,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "rope_theta": 500.0,
    "torch_dtype": "bfloat16",
    "eos_token_id": END,
}
LAYER = {
    "input_layernorm": (16,),
    "self_attn.q_proj": (16, 16),
    "self_attn.k_proj": (8, 16),
    "self_attn.v_proj": (8, 16),
    "self_attn.o_proj": (16, 16),
    "post_attention_layernorm": (16,),
    "mlp.gate_proj": (24, 16),
    "mlp.up_proj": (24, 16),
    "mlp.down_proj": (16, 24),
}


def arrays():
    shapes = {"model.embed_tokens": (264, 16), "model.norm": (16,), "lm_head": (264, 16)}
    shapes |= {f"model.layers.{number}.{name}": shape for number in range(2) for name, shape in LAYER.items()}
    rng = np.random.default_rng(0)
    return {f"{name}.weight": np.float32(rng.normal(len(shape) == 1, 0.3, shape)) for name, shape in shapes.items()}


def write_model(folder="model", weights=None, template=TEMPLATE, adds_first=False, **config):
    """Its tokens are the 256 bytes, and then the special ones."""
    folder = Path(folder)
    folder.mkdir()
    tokenizer = tokenizers.Tokenizer(models.BPE({f"<0x{n:02X}>": n for n in range(256)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(SPECIAL)
    content = json.loads(tokenizer.to_str())
    if adds_first:  # The two releases of the library take other arguments for this, and read the same JSON.
        single = [{"SpecialToken": {"id": "<|turn|>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        content["post_processor"] = {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<|turn|>": {"id": "<|turn|>", "ids": [TURN], "tokens": ["<|turn|>"]}},
        }
    (folder / "tokenizer.json").write_text(json.dumps(content))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": SPECIAL[0], "chat_template": template}))
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    safetensors.numpy.save_file(weights or arrays(), folder / "model.safetensors")
    return str(folder)


def chat(*contents):
    """The user speaks first."""
    return {"messages": [{"role": ["user", "assistant"][n % 2], "content": text} for n, text in enumerate(contents)]}


def marked(rows, model="model", source=None, **options):
    """Each example as text, with its trained tokens in brackets."""
    task, texts = LanguageModel(pretrained=str(model), **options), []
    words = [*map(chr, range(256)), *SPECIAL, *task.add_tokens]
    for row in inputs(source or write("rows.jsonl", rows), task).train.source:
        for places in np.split(np.arange(row["length"]), np.flatnonzero(row["starts"])[1:]):
            text = ""
            for is_trained, run in itertools.groupby(places, row["trained"].__getitem__):
                part = "".join(words[number] for number in row["ids"][list(run)].tolist())
                text += f"[{part}]" if is_trained else part
            texts.append(text)
    return sorted(texts)


def config(model="model", rows=None, task=None, **keys):
    path = str(write("chats.jsonl", rows or [chat(f"say {word}", word) for word in ("a", "bb", "ccc", "dd", "e")]))
    settings = {"task": {"name": "lm", "pretrained": str(model), "context": 64, **(task or {})}, "batch_size": 2}
    settings |= {"data": {"train": path, "eval": path}, "optimizer": {"learning_rate": 0.02}, "ema": None}
    settings |= {"sample": None}
    return runs.config(**settings | keys)


def command(name, settings, *flags):
    Path("config.json").write_text(json.dumps(settings))
    return runs.command(name, "--config=config.json", *flags)


def starting_scores(settings, capsys):
    """What `elf eval --config` prints."""
    capsys.readouterr()
    assert command("eval", settings) == 0
    *_, names, values = capsys.readouterr().out.strip().splitlines()
    return {name: float(value) for name, value in zip(names.split()[1:], values.split()[1:], strict=True)}
