"""Trains each preset as a new user does, with empty caches, and checks its EMA accuracy."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RUNS = [("digits", [], 0.97), ("digits", ["--config.optimizer.name=muon"], 0.97), ("fashion_mnist", [], 0.925)]

if __name__ == "__main__":
    for preset, flags, target in RUNS:
        with tempfile.TemporaryDirectory() as folder:
            env, started = os.environ | {"XDG_CACHE_HOME": folder, "TFDS_DATA_DIR": f"{folder}/tfds"}, time.monotonic()
            command = [sys.executable, "-m", "elf", "train", f"--config={preset}", f"--workdir={folder}/run", *flags]
            subprocess.run(command, env=env, stdout=subprocess.DEVNULL, check=True)
            last = json.loads(Path(folder, "run/metrics.jsonl").read_text().splitlines()[-1])
        accuracy, seconds = last["eval/ema/accuracy"], time.monotonic() - started
        print(
            preset,
            *flags,
            f"reaches {accuracy:.4f} on {last['eval/examples']} examples in {seconds:.0f} s.",
            flush=True,
        )
        assert accuracy >= target, f"the target is {target}"
