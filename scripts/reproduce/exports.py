"""Has transformers and peft load each kind of export, and compares their loss with the run's own."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from scripts.reproduce._shared import elf, fresh_folder, in_torch, multi30k, write_chats

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = {"context": 128, "layers": 2, "heads": 4, "width": 32, "packing": "documents"}
LLAMA = {"positions": "rope", "norm": "rms", "activation": "swiglu", "kv_heads": 2, "tokenizer": GPT2}
SCALING = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 16}
FROM_SCRATCH = {
    "gpt2 on characters": {},
    "gpt2 on bytes, with biases": {"tokenizer": "bytes", "bias": True, "activation": "gelu_tanh", "tied": False},
    "llama, scanned": LLAMA | {"rope_scaling": SCALING, "scan": True, "tied": False, "pad_vocabulary": True},
    "llama with biases": LLAMA | {"bias": True, "tokenizer": "bytes", "rope_base": 500, "norm_epsilon": 1e-3},
    "qwen2's shape on characters": LLAMA | {"bias": "qkv", "tokenizer": "characters"},
    "qwen3": LLAMA | {"qk_norm": True, "head_width": 16},
}
EVERYTHING = {"params": {"role": ["matrix", "embedding", "head"]}, "train": {"role": "norm"}}


class Case(NamedTuple):
    name: str
    export: Path
    file: Path
    loss: float


def trained(
    folder: Path, name: str, file: Path, task: dict[str, Any], lora: dict[str, Any] | None = None
) -> Iterator[Case]:
    """A high learning rate moves the weights far enough for a wrong export to show."""
    workdir = folder / name
    config = {"task": {"name": "lm", **task}, "lora": lora, "data": {"train": str(file), "eval": str(file)}}
    rate = 1e-3 if task.get("pretrained") in (GPT2, SMOL) else 1e-2
    config |= {"steps": 6, "batch_size": 2, "optimizer": {"learning_rate": rate}, "eval": {"every": None}}
    (folder / "config.json").write_text(json.dumps(config))
    elf("train", f"--config={folder}/config.json", f"--workdir={workdir}")
    loss = json.loads((workdir / "metrics.jsonl").read_text().splitlines()[-1])["eval/ema/loss"]
    for form in ["huggingface"] if lora is None else ["huggingface", "peft"]:
        elf("export", f"--workdir={workdir}", f"--format={form}", f"--out={workdir}.{form}")
        yield Case(f"{name}, as {form}", Path(f"{workdir}.{form}"), file, loss)


def edited(original: Path, copy: Path, file: str, **settings: Any) -> str:
    shutil.copytree(original, copy)
    (copy / file).write_text(json.dumps(json.loads((original / file).read_text()) | settings))
    return str(copy)


def cases(folder: Path) -> Iterator[Case]:
    pairs = [pair for pair in multi30k("val") if len(pair[0]) < 70][:8]  # No context here cuts these.
    chats, texts = write_chats(folder / "chats.jsonl", pairs), folder / "texts.jsonl"
    texts.write_text("".join(json.dumps({"text": german}) + "\n" for german, _ in pairs))
    for name, task in FROM_SCRATCH.items():
        yield from trained(folder, name, texts, SMALL | task)

    llama = folder / "llama, scanned.huggingface"
    yield from trained(folder, "LoRA on all of that llama", texts, {"pretrained": str(llama), "scan": True}, EVERYTHING)
    yield from trained(folder, "LoRA on that qwen3", texts, {"pretrained": str(folder / "qwen3.huggingface")}, {})
    mistral = edited(
        llama, folder / "mistral", "config.json", model_type="mistral", architectures=["MistralForCausalLM"]
    )
    yield from trained(folder, "all of a mistral", texts, {"pretrained": mistral})
    # On these sentences, Qwen's rules for splitting text give the same tokens as GPT-2's.
    qwens = edited(llama, folder / "tokenizer", "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    yield from trained(folder, "qwen2", texts, SMALL | LLAMA | {"bias": "qkv", "tokenizer": qwens})

    yield from trained(folder, "LoRA on distilgpt2", texts, {"pretrained": GPT2, "context": 64}, {})
    two = {"rank": 4, "params": {"glob": ["*/query/kernel", "*/value/kernel"]}}
    yield from trained(folder, "LoRA on its queries and values", texts, {"pretrained": GPT2, "context": 64}, two)
    yield from trained(folder, "LoRA on SmolLM2", chats, {"pretrained": SMOL, "context": 128, "scan": True}, {})


if __name__ == "__main__":
    with fresh_folder() as root:
        found = list(cases(root))
        theirs = in_torch("losses", folders=[(case.export, case.file) for case in found])
    differences = [abs(case.loss - loss) for case, loss in zip(found, theirs, strict=True)]
    for case, difference in zip(found, differences, strict=True):
        print(f"{case.name}: a loss of {case.loss:.6f}, from which theirs differs by {difference:.1e}")
    assert max(differences) < 1e-4, "the target is 1e-4"
