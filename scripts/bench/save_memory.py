"""How much memory a save on one host takes while the training goes on, in copies of the state. It needs Linux."""

import concurrent.futures
import multiprocessing
import tempfile
from pathlib import Path
from typing import Any

import jax

import elf
from scripts.bench._shared import problem, reporting, spread

# Each has 67M parameters, with two moments and an average of them.
SHAPES = {"64 arrays of 17 MB": (17, 2048), "4 arrays of 268 MB": (2, 8192)}
CONFIG = {"steps": 18, "batch_size": 8, "log": {"every": 1}, "checkpoint": {"every": 6, "keep": 1}}


def extra_copies(depth: int, width: int) -> float:
    """The peak of a run with three saves, less that of its steps before the first. It needs a process of its own."""
    peaks = []

    def summarize(means: Any) -> dict[str, float]:
        if not peaks:
            Path("/proc/self/clear_refs").write_text("5")  # This forgets the peak of the start.
        peaks.append(peak_bytes())
        return {}

    given = problem(depth, width)
    given["task"].summarize = summarize
    with tempfile.TemporaryDirectory() as folder, reporting():
        state = elf.train(CONFIG, Path(folder, "run"), **given)
    return (peak_bytes() - peaks[3]) / sum(array.nbytes for array in jax.tree.leaves(state))


def peak_bytes() -> int:
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) * 1024


if __name__ == "__main__":
    for name, shape in SHAPES.items():
        copies = []
        for _ in range(3):
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
                copies.append(fresh_process.submit(extra_copies, *shape).result())
        print(f"Saving 1.07 GB in {name}, extra copies of the state (at most 1): {spread(copies)}")
