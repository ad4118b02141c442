"""A whole run's time and peak memory, at ten times the examples, the parameter arrays and the steps."""

import concurrent.futures
import multiprocessing
import resource
import tempfile
from pathlib import Path

import numpy as np

from scripts.bench._shared import problem, reporting, seconds, spread

BASE = {"examples": 20_000, "arrays": 12, "steps": 5000}


def cost(examples: int, arrays: int, steps: int) -> tuple[float, int]:
    """With empty caches, and without the imports."""
    import jax

    import elf.report.page
    import elf.trainer.api

    jax.config.update("jax_enable_compilation_cache", False)
    with tempfile.TemporaryDirectory() as folder, reporting():
        x = np.random.default_rng(0).random((examples, 16), np.float32)
        np.savez(Path(folder, "data.npz"), x=x, y=x[:, :10].argmax(1))
        config = {"steps": steps, "batch_size": 32, "data": {"train": f"{folder}/data.npz", "cache_dir": folder}}
        took = seconds(lambda: elf.train(config, Path(folder, "run"), task=problem(arrays // 2, 16)["task"]))
    return took, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    cases = [BASE, *(BASE | {name: 10 * size} for name, size in BASE.items())]
    with concurrent.futures.ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as fresh:
        costs = np.array([[fresh.submit(cost, **case).result() for case in cases] for _ in range(3)])
    for name, (times, memories) in zip(BASE, (costs[:, 1:] / costs[:, :1]).transpose(1, 2, 0), strict=True):
        print(f"At 10 times the {name} (at most 10): time {spread(times)}, peak memory {spread(memories)}")
