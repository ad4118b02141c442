"""Runs a sweep of 16 trials on two workers and kills one, and then the same sweep with pruning.

An argument keeps the sweeps in that folder.
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from scripts.reproduce._shared import fresh_folder, read_lines

STEPS = 2000
SWEEP = {
    "metric": "eval/ema/loss",
    "mode": "min",
    "vary": {"optimizer.name": ["adamw", "muon"], "optimizer.learning_rate.base": {"log": [1e-4, 1e-1]}},
    "trials": 16,
}
CONFIG = {
    "extends": "fashion_mnist",
    "task": {"model": "mlp", "widths": [128]},
    "data": {"eval": "tfds:fashion_mnist@test[:5000]"},
    "steps": STEPS,
    "eval": {"every": "10%", "batch_size": 1000},
}


def start_worker(workdir: Path, *, prune: bool) -> subprocess.Popen[bytes]:
    config, sweep = workdir.with_suffix(".config.json"), workdir.with_suffix(".sweep.json")
    config.write_text(json.dumps(CONFIG))
    sweep.write_text(json.dumps(SWEEP | {"prune": prune}))
    command = [sys.executable, "-m", "elf", "sweep", f"--config={config}", f"--sweep={sweep}", f"--workdir={workdir}"]
    with workdir.with_suffix(".log").open("a") as log:
        return subprocess.Popen(command, stdout=log)


def wait_for(path: Path, worker: subprocess.Popen[bytes]) -> None:
    while not path.exists():
        assert worker.poll() is None, "the worker has ended early"
        time.sleep(0.01)


def with_a_kill(workdir: Path) -> list[dict[str, Any]]:
    """One worker dies in the middle of its first trial, and the same command then takes its place."""
    first = start_worker(workdir, prune=False)
    wait_for(workdir / "states/0.lock", first)
    second = start_worker(workdir, prune=False)
    wait_for(workdir / f"0/checkpoints/{STEPS // 5}", first)
    first.kill()
    first.wait()
    third = start_worker(workdir, prune=False)
    assert (second.wait(), third.wait()) == (0, 0)

    trials = read_lines(workdir / "trials.jsonl")
    assert [trial["trial"] for trial in trials] == list(range(16))
    assert len({json.dumps(trial["values"]) for trial in trials}) == 16
    starts = [[line["step"] for line in read_lines(workdir / trial["workdir"] / "history.jsonl")] for trial in trials]
    assert starts[1:] == [[0]] * 15 and starts[0][1] >= STEPS // 5, starts
    print(f"All 16 trials have ended once. The killed worker's was resumed at step {starts[0][1]}.", flush=True)
    return trials


def with_pruning(workdir: Path) -> list[dict[str, Any]]:
    first = start_worker(workdir, prune=True)
    wait_for(workdir / "states/0.lock", first)
    second = start_worker(workdir, prune=True)
    assert (first.wait(), second.wait()) == (0, 0)
    return read_lines(workdir / "trials.jsonl")


def main(folder: Path) -> None:
    sweeps = with_a_kill(folder / "whole"), with_pruning(folder / "pruned")
    best, best_pruned = (min(t["score"] for t in trials if t["state"] == "finished") for trials in sweeps)
    steps, steps_pruned = (sum(trial["step"] for trial in trials) for trials in sweeps)
    share = steps_pruned / steps
    print(f"The best loss is {best:.4f}. With pruning it is {best_pruned:.4f}, in {share:.0%} of the steps.")
    assert best_pruned < 1.01 * best and steps_pruned < steps / 2


if __name__ == "__main__":
    with fresh_folder() as temporary:
        main(Path(sys.argv[1]).resolve() if sys.argv[1:] else temporary)
