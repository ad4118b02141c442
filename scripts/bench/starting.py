"""The time and the memory of a whole `elf train` of one step, at the start and on a resume, on very large data."""

import json
import tempfile
from pathlib import Path

from scripts.bench import _corpus


def measure(what: str, source: Path, folder: Path) -> None:
    config = _corpus.config(source, folder / "cache", context=64, batch_size=1)
    workdir = f"--workdir={folder}/{source.name}.run"
    for step, verb in enumerate(("Start", "Resume"), 1):
        cost = _corpus.elf("train", config, folder, workdir, f"--stop_after_step={step}")
        print(f"{verb} on {what}: {cost.seconds:.1f} s and {cost.peak_bytes / 1e6:.0f} MB", flush=True)


def main(folder: Path) -> None:
    print("The aim is under 15 s and 1 GB, for 100 billion tokens and for 10,000 shards.")
    for tokens in (10**6, 10**11, 10**12):
        with (folder / f"{tokens}.bin").open("wb") as file:
            file.truncate(2 * tokens)
        measure(f"a sparse .bin of {tokens:,} tokens", folder / f"{tokens}.bin", folder)
    for count in (10_000, 100_000):
        shards = folder / str(count)
        shards.mkdir()
        for number in range(count):
            (shards / f"{number:06}.jsonl").write_text(json.dumps({"text": f"This is shard {number}. " * 30}))
        cost = _corpus.elf("prepare", _corpus.config(shards, folder / "cache"), folder)
        print(f"Preparing {count:,} tiny shards: {cost.seconds:.0f} s and {cost.peak_bytes / 1e6:.0f} MB", flush=True)
        measure(f"{count:,} prepared shards", shards, folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
