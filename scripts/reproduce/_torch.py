"""The other side of the comparisons with PyTorch. It runs in an environment of its own, which has no elf.

Its argument is a JSON list: a function's name and keywords. It prints the result as JSON, on the last line.
"""

import json
import sys
import time
from pathlib import Path

import huggingface_hub
import peft
import safetensors.torch
import torch
import transformers
from torch.nn import functional


def example(tokenizer, row):
    """Returns the ids and the labels of a text, or of a chat that has one reply."""
    if "text" in row:
        ending = [tokenizer.eos_token_id] if tokenizer.eos_token else tokenizer("\n").input_ids
        ids = tokenizer(row["text"]).input_ids + ending
        return ids, ids
    asked = tokenizer.apply_chat_template(row["messages"][:-1], add_generation_prompt=True)["input_ids"]
    ids = tokenizer.apply_chat_template(row["messages"])["input_ids"]
    reply = ids[len(asked) : ids.index(tokenizer.eos_token_id, len(asked)) + 1]
    return asked + reply, [-100] * len(asked) + reply


def examples(tokenizer, file):
    return [example(tokenizer, json.loads(line)) for line in Path(file).read_text("utf-8").splitlines()]


@torch.no_grad()
def losses(folders):
    """Returns the loss of each export on its file, with each example scored alone."""
    results = []
    for folder, file in folders:
        if Path(folder, "adapter_config.json").exists():
            base = json.loads(Path(folder, "adapter_config.json").read_text())["base_model_name_or_path"]
            model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
            model = peft.PeftModel.from_pretrained(model, folder)
        else:
            model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
            assert not any(report.values()), report
        total = count = 0
        for ids, labels in examples(transformers.AutoTokenizer.from_pretrained(folder), file):
            logits = model(torch.tensor([ids])).logits[0, :-1]
            total += functional.cross_entropy(logits, torch.tensor(labels[1:]), reduction="sum").item()
            count += sum(label != -100 for label in labels[1:])
        results.append(total / count)
    return results


def speed(name, file, batch_size, is_sorted):
    """Returns the trained tokens a second over one epoch, but for its first step. Each batch is padded by itself."""
    rows = examples(transformers.AutoTokenizer.from_pretrained(name), file)
    if is_sorted:
        rows.sort(key=lambda row: len(row[0]))
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")).train()
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, 1e-3, weight_decay=0)

    def padded(lists, fill):
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, lists)), batch_first=True, padding_value=fill)

    tokens = 0
    for start in range(0, len(rows), batch_size):
        if start == batch_size:
            tokens, started = 0, time.perf_counter()
        ids, labels = zip(*rows[start : start + batch_size], strict=True)
        # The padding comes last, so causal attention needs no mask, and can use its fastest kernel.
        model(padded(ids, 0), labels=padded(labels, -100), use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tokens += sum(label != -100 for row in labels for label in row)
    return tokens / (time.perf_counter() - started)


@torch.no_grad()
def resnet_logits(name, file):
    """Returns the logits of a ResNet-18 that has torchvision's names, for the `images` in a safetensors file."""
    weights = safetensors.torch.load_file(huggingface_hub.hf_hub_download(name, "model.safetensors"))

    def normed(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        parts = (weights[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(x, *parts)

    x = safetensors.torch.load_file(file)["images"].permute(0, 3, 1, 2)
    x = functional.max_pool2d(normed(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
        halves = f"{block}.downsample.0.weight" in weights
        y = normed(x, f"{block}.conv1", f"{block}.bn1", 2 if halves else 1).relu()
        shortcut = normed(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if halves else x
        x = (normed(y, f"{block}.conv2", f"{block}.bn2") + shortcut).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"]).tolist()


if __name__ == "__main__":
    function, keywords = json.loads(sys.argv[1])
    print(json.dumps(globals()[function](**keywords)))
