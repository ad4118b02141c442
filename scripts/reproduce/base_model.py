"""Tunes SmolLM2-135M on chats with its Instruct version's template, and uses the exports in the same environment.

It also has lm-eval score two models that were trained from scratch.
"""

import json
import math
from pathlib import Path
from typing import Any

import lm_eval
import peft
import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from scripts.reproduce._shared import elf, fresh_folder, multi30k, train, write_chats

BASE, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
LONGEST_REPLY = 60


def greedy_reply(model: Any, folder: Path, question: str) -> tuple[str, bool]:
    """Returns the reply of transformers, and whether it has stopped by itself."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=LONGEST_REPLY)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(ids, skip_special_tokens=True), len(ids) < LONGEST_REPLY


def tune_base_model(folder: Path) -> None:
    chats = write_chats(folder / "chats.jsonl", multi30k("train")[:400])
    keys = {"task.pretrained": BASE, "task.tokenizer": INSTRUCT, "steps": 30, "optimizer.learning_rate.base": 3e-3}
    last, took = train("sft", folder / "run", keys | {"data.train": f"{chats}[:-10]", "data.eval": f"{chats}[-10:]"})
    print(f"In {took}, the base model reaches a held-out loss of {last['eval/raw/loss']:.3f}.")
    for form in ("huggingface", "peft"):
        elf("export", f"--workdir={folder}/run", f"--format={form}", f"--out={folder}/{form}")
    base = transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    base.generation_config = transformers.GenerationConfig.from_pretrained(folder / "peft")
    models = {
        "huggingface": transformers.AutoModelForCausalLM.from_pretrained(folder / "huggingface"),
        "peft": peft.PeftModel.from_pretrained(base, folder / "peft"),
    }
    for question, _ in multi30k("val")[:2]:
        options = ["--temperature=0", "--num_samples=1", f"--length={LONGEST_REPLY}", f"--prompt={question}"]
        ours = elf("sample", f"--workdir={folder}/run", *options).removesuffix("\n")
        for form, model in models.items():
            theirs, has_stopped = greedy_reply(model, folder / form, question)
            print(f"  {question}\n    elf: {ours!r}\n    {form}: {theirs!r}", flush=True)
            assert ours == theirs and has_stopped


def score_from_scratch(folder: Path, name: str, tokenizer: str) -> None:
    texts = [english for _, english in multi30k("val")[:16]]
    file = folder / f"{name}.jsonl"
    rows = [{"prompt": text.split()[0], "completion": text.removeprefix(text.split()[0])} for text in texts]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = {"name": "lm", "tokenizer": tokenizer, "context": 192, "layers": 1, "heads": 2, "width": 16}
    keys = {"task": task | {"packing": "auto"}, "data.train": str(file), "data.eval": str(file), "ema": None}
    last, _ = train("shakespeare", folder / name, keys | {"steps": 110, "batch_size": 1})
    elf("export", f"--workdir={folder / name}", "--format=huggingface", f"--out={folder / name}.model")

    model = HFLM(f"{folder / name}.model", device="cpu")
    end = model.tokenizer.eos_token
    requests = [Instance("loglikelihood", {}, (row["prompt"], row["completion"] + end), 0) for row in rows]
    theirs = -sum(score for score, _ in model.loglikelihood(requests, disable_tqdm=True)) / last["eval/raw/tokens"]
    (whole,) = model.loglikelihood_rolling([Instance("loglikelihood_rolling", {}, (texts[0],), 0)], disable_tqdm=True)
    print(
        f"On {name}, elf's loss is {last['eval/raw/loss']:.5f}, and that of lm-eval {lm_eval.__version__} {theirs:.5f}."
    )
    assert abs(theirs - last["eval/raw/loss"]) < 1e-4 and math.isfinite(whole)


if __name__ == "__main__":
    with fresh_folder() as root:
        score_from_scratch(root, "bytes", "bytes")
        score_from_scratch(root, "tokens", INSTRUCT)
        tune_base_model(root)
