"""Measures the disk space of ten LoRA checkpoints against that of one."""

import json

from scripts.reproduce._shared import elf, fresh_folder, multi30k, write_chats

GPT2 = {"name": "lm", "pretrained": "distilbert/distilgpt2", "context": 128}
CASES = {
    "distilgpt2, rank 8 on queries and values (under 1.1)": {
        "task": GPT2,
        "lora": {"params": {"glob": ["*/query/kernel", "*/value/kernel"]}},
    },
    "distilgpt2, rank 8 on every matrix": {"task": GPT2, "lora": {}},
    "the preset sft": {"extends": "sft"},
}

if __name__ == "__main__":
    with fresh_folder() as folder:
        pairs = multi30k("val")[:50]
        chats, completions = write_chats(folder / "chats.jsonl", pairs), folder / "completions.jsonl"
        completions.write_text("".join(json.dumps({"prompt": a, "completion": b}) + "\n" for a, b in pairs))
        for number, (name, config) in enumerate(CASES.items()):
            data = {"train": str(chats if "extends" in config else completions), "eval": None}
            settings = {"data": data, "steps": 10, "batch_size": 1, "checkpoint": {"every": 1, "keep": 10}}
            (folder / "config.json").write_text(json.dumps(config | settings))
            workdir = folder / str(number)
            elf("train", f"--config={folder}/config.json", f"--workdir={workdir}")

            def megabytes(*parts, workdir=workdir):
                files = (path for part in parts for path in (workdir / part).rglob("*") if path.is_file())
                return sum(file.stat().st_size for file in files) / 1e6

            assert len(list(workdir.glob("checkpoints/*"))) == 10
            one, ten = megabytes("frozen", "checkpoints/10"), megabytes("frozen", "checkpoints")
            own = megabytes("checkpoints/10")
            print(f"{name}: {ten / one:.3f}, from {ten:.0f} MB / {one:.0f} MB. Each has {own:.1f} MB of its own.")
