"""A made-up corpus for the benchmarks of data, and a way to run a command on it and see what that cost."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import numpy as np

MODEL = "distilbert/distilgpt2"  # It has GPT-2's vocabulary.
SHARD_TOKENS = 12_500_000
_WORDS = 300_000


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int
    """That of the largest process."""
    output: str


def tokenizer_file() -> str:
    return huggingface_hub.hf_hub_download(MODEL, "tokenizer.json")


def write_shards(folder: Path, count: int) -> None:
    """Writes JSON lines of about `SHARD_TOKENS` each, with documents of about 700 tokens, as FineWeb's are.

    Words follow Zipf's law. The common ones are one token, and the rare ones two or three.
    """
    vocabulary = json.loads(Path(tokenizer_file()).read_text())["model"]["vocab"]
    tokens = [token for token in sorted(vocabulary, key=vocabulary.get) if token.lstrip("Ġ").isascii()]
    starts = [token[1:] for token in tokens if token[0] == "Ġ" and token[1:].isalpha()]
    endings = [token for token in tokens if token.isalpha() and token.islower() and token[0] != "Ġ"]
    rng = np.random.default_rng(0)
    pairs = rng.integers([len(starts), len(endings)], size=(_WORDS - len(starts), 2)).tolist()
    words = np.array([*starts, *(starts[start] + endings[end] for start, end in pairs)], object)
    chances = 1 / np.arange(3, _WORDS + 3)
    folder.mkdir(parents=True)
    for number in range(count):
        drawn = rng.choice(words, int(SHARD_TOKENS / 1.25), p=chances / chances.sum())
        ends = rng.lognormal(5.83, 1, len(drawn) // 400).astype(int).cumsum()
        documents = np.split(drawn, ends[ends < len(drawn)])
        rows = ({"text": " ".join(words) + ".", "id": f"{number}-{row}"} for row, words in enumerate(documents))
        (folder / f"{number:05}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def config(train: object, cache: object, context: int = 1024, batch_size: int = 8, **data: Any) -> dict[str, Any]:
    """A model so small that the data is all that costs anything."""
    shape = {"context": context, "layers": 1, "heads": 1, "width": 4}
    return {
        "task": {"name": "lm", "tokenizer": MODEL, "packing": "stream", **shape},
        "data": {"train": str(train), "cache_dir": str(cache), **data},
        "steps": 10**6,
        "batch_size": batch_size,
        "log": {"tensorboard": False},
    }


def elf(command: str, settings: dict[str, Any], folder: Path, *flags: str) -> Cost:
    (folder / "config.json").write_text(json.dumps(settings))
    return python("-m", "elf", command, f"--config={folder}/config.json", *flags)


def python(*arguments: object) -> Cost:
    """The command is started by a small process, since a child's peak memory would count this one's too."""
    started = time.perf_counter()
    command = [sys.executable, "-c", _MEASURE, sys.executable, *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    output, _, kilobytes = result.stdout.rstrip().rpartition("\n")
    return Cost(time.perf_counter() - started, 1024 * int(kilobytes), output)


_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
