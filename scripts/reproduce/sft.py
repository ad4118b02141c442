"""Runs the preset `sft` on Multi30k as chats, German to English, and races it against transformers with peft."""

import statistics
from pathlib import Path

from scripts.reproduce._shared import elf, fresh_folder, in_torch, multi30k, read_lines, train, write_chats

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RACED_CHATS = 70
TORCH_BATCH = 7  # So many chats fill the preset's batch.


def translations(german: list[str], *flags: str) -> list[str]:
    options = ["--temperature=0", "--num_samples=1", "--length=40"]
    return [elf("sample", *flags, *options, f"--prompt={text}").strip() for text in german]


def fine_tune(folder: Path) -> None:
    held_out = multi30k("val")[:100]
    chats = write_chats(folder / "chats.jsonl", multi30k("train") + held_out)
    keys = {"data.train": f"{chats}[:-100]", "data.eval": f"{chats}[-100:]"}
    start = ["--config=sft", *(f"--config.{key}={value}" for key, value in keys.items())]
    before = float(elf("eval", *start).splitlines()[-1].split()[1])
    last, took = train("sft", folder / "run", keys)
    print(f"In {took}, the held-out loss goes from {before:.3f} to {last['eval/raw/loss']:.3f}.")
    german = [text for text, _ in held_out[:3]]
    made = translations(german, *start), translations(german, f"--workdir={folder}/run")
    for (text, english), first, later in zip(held_out, *made, strict=False):
        print(f"  {text}\n    before: {first!r}\n    after: {later!r}\n    reference: {english!r}", flush=True)
    assert last["eval/raw/loss"] < before


def speed(workdir: Path, chats: Path) -> float:
    """Returns the trained tokens a second over one epoch, but for its first step."""
    train("sft", workdir, {"data.train": str(chats), "data.eval": None, "steps": None, "epochs": 1, "log.every": 1})
    records = read_lines(workdir / "metrics.jsonl")[1:]
    return sum(r["train/tokens"] for r in records) / sum(1 / r["perf/steps_per_second"] for r in records)


def race(folder: Path) -> None:
    chats = write_chats(folder / "raced.jsonl", multi30k("train")[:RACED_CHATS])
    turns = []
    for turn in range(3):
        ours = speed(folder / f"race{turn}", chats)
        theirs = (in_torch("speed", name=MODEL, file=chats, batch_size=TORCH_BATCH, is_sorted=s) for s in (False, True))
        turns.append((ours, *theirs))
    print(f"elf trains on {statistics.median(turn[0] for turn in turns):.1f} tokens a second.")
    for side, what in enumerate(["in the file's order (at least 1.3)", "sorted by length, so with no padding"], 1):
        ratios = sorted(turn[0] / turn[side] for turn in turns)
        print(f"elf / transformers with peft, on chats {what}: {ratios[1]:.2f} ({ratios[0]:.2f} to {ratios[2]:.2f})")


if __name__ == "__main__":
    with fresh_folder() as root:
        race(root)
        fine_tune(root)
