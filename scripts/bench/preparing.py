"""`elf prepare` against the bare tokenizer on 200M tokens, the cache's size, and the cost of ten times as much."""

import json
import re
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

from scripts.bench import _corpus
from scripts.bench._shared import ratio

SHARDS = 16
BESIDE_TRANSFORMERS = Path(".venv-transformers/bin/python")  # `make reproduce` installs it.
# It reads the same files, and has the library encode a thousand documents at a time on all cores. It stores nothing.
BARE = """
import glob, itertools, json, sys, numpy, tokenizers
tokenizer = tokenizers.Tokenizer.from_file(sys.argv[1]).compile()
count = 0
for path in sorted(glob.glob(sys.argv[2] + "/*")):
    with open(path) as file:
        while texts := [json.loads(line)["text"] for line in itertools.islice(file, 1000)]:
            for encoding in tokenizer.encode_batch(texts, add_special_tokens=False):
                count += len({ids})
print(count)
"""
ROLES = ("user", "assistant")
WAYS = {"arrays": "numpy.from_dlpack(encoding.ids_dlpack)", "lists": "encoding.ids"}


def prepare(source: Path, folder: Path) -> _corpus.Cost:
    shutil.rmtree(folder / "cache", ignore_errors=True)
    return _corpus.elf("prepare", _corpus.config(source, folder / "cache"), folder)


def with_older_tokenizers(source: Path, folder: Path) -> float:
    with mock.patch.object(sys, "executable", str(BESIDE_TRANSFORMERS)):
        return prepare(source, folder).seconds


def longer_chats(folder: Path) -> None:
    costs = []
    for turns in (1000, 10_000):
        messages = [{"role": role, "content": f"Turn {n}." + " word" * 100} for n in range(turns) for role in ROLES]
        (folder / "chat.jsonl").write_text(json.dumps({"messages": messages}) + "\n")
        shutil.rmtree(folder / "cache", ignore_errors=True)
        config = _corpus.config(folder / "chat.jsonl", folder / "cache", batch_size=1)
        config["task"] |= {"tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct", "packing": "documents", "truncate": True}
        costs.append(_corpus.elf("prepare", config, folder))
    report("the turns of a chat", *costs)


def bare(way: str, source: Path) -> _corpus.Cost:
    return _corpus.python("-c", BARE.format(ids=WAYS[way]), _corpus.tokenizer_file(), source)


def main(folder: Path) -> None:
    corpus, large = folder / "corpus", folder / "large"
    _corpus.write_shards(corpus, SHARDS)
    tokens = int(bare("arrays", corpus).output)
    for way in WAYS:
        speed = ratio(lambda way=way: bare(way, corpus).seconds, lambda: prepare(corpus, folder).seconds, turns=3)
        print(f"Speed on {tokens:,} tokens, elf / the bare tokenizer giving {way} (at least 0.7): {speed}", flush=True)
    if BESIDE_TRANSFORMERS.exists():
        speed = ratio(lambda: prepare(corpus, folder).seconds, lambda: with_older_tokenizers(corpus, folder), turns=1)
        print(f"Speed with tokenizers 0.23 / with 1: {speed}", flush=True)
    small = prepare(corpus, folder)
    size = sum(path.stat().st_size for path in (folder / "cache").rglob("*") if path.is_file())
    print(f"Cache bytes a token (at most 2.1): {size / tokens:.3f}", flush=True)

    large.mkdir()
    for copy in range(10):
        for shard in corpus.iterdir():
            (large / f"{copy}-{shard.name}").hardlink_to(shard)
    tenfold = prepare(large, folder)
    assert re.search(r"Preparing 160 of", tenfold.output)
    report("the shards and the tokens", small, tenfold)
    print(
        f"  Speed there, elf / the bare tokenizer giving arrays: {bare('arrays', large).seconds / tenfold.seconds:.2f}"
    )

    shutil.rmtree(large)
    texts = [shard.read_bytes() for shard in sorted(corpus.iterdir())[:10]]
    for name in ("one.jsonl", "one.txt"):
        costs = []
        for count in (1, 10):
            (folder / name).write_bytes(b"".join(texts[:count]))
            costs.append(prepare(folder / name, folder))
        report(f"the tokens in {name}", *costs)


def report(what: str, small: _corpus.Cost, large: _corpus.Cost) -> None:
    time = f"{large.seconds / small.seconds:.2f} ({large.seconds:.0f} s)"
    memory = f"{large.peak_bytes / small.peak_bytes:.2f} ({large.peak_bytes / 1e6:.0f} MB)"
    print(f"Ten times {what}: time {time}, peak memory {memory}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
        longer_chats(Path(temporary))
