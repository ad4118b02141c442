"""What `guard.spike` saves on poisoned data, and how many steps it skips on the clean presets.

Names of presets as arguments choose among them.
"""

import itertools
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from flax import linen

import elf
from scripts.bench._shared import reporting
from scripts.reproduce._shared import data, fresh_folder, train

PRESETS = ("digits", "shakespeare", "shakespeare_muon", "fashion_mnist", "flow_small")
ROWS = 100_000
POISONED_ROWS = 30
POISON = 9999.0  # as a table might mark a missing value


def regression(rows: int, seed: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 8)).astype(np.float32)
    return {"x": x, "y": np.sin(x[:, 0]) + np.tanh(x[:, 1] * x[:, 2]) + rng.normal(0, 0.2, rows).astype(np.float32)}


def final_record(
    folder: Path, seed: int, clip: dict[str, float] | None, *, is_poisoned: bool, spike: float | None
) -> dict[str, Any]:
    rows = regression(ROWS, seed)
    if is_poisoned:
        rows["y"][:POISONED_ROWS] = POISON
    model = linen.Sequential([linen.Dense(64), linen.relu, linen.Dense(64), linen.relu, linen.Dense(1)])
    task = elf.FlaxTask(model, lambda outputs, batch: (outputs[:, 0] - batch["y"]) ** 2, inputs="x")
    guard = {"spike": spike, "divergence": False}
    config = {"seed": seed, "steps": 4000, "batch_size": 128, "guard": guard, "ema": None}
    config["optimizer"] = {"learning_rate": {"schedule": "cosine", "base": 3e-3, "warmup": "5%"}, "clip": clip}
    workdir = folder / f"{seed}-{bool(clip)}-{is_poisoned}-{spike}"
    with elf.iterate(config, workdir, task=task, train_data=rows, eval_data=regression(20_000, 99)) as run:
        return [record.metrics for record in run][-1]


def poisoned_runs(folder: Path) -> None:
    for clip, seed in itertools.product([{"value": 1.0}, None], range(3)):
        with reporting(), warnings.catch_warnings(action="ignore", category=elf.ElfWarning):
            clean = final_record(folder, seed, clip, is_poisoned=False, spike=None)
            poisoned = [final_record(folder, seed, clip, is_poisoned=True, spike=spike) for spike in (6, None)]
        guarded, unguarded = (record["eval/raw/loss"] / clean["eval/raw/loss"] - 1 for record in poisoned)
        print(
            f"Seed {seed}, clip {clip}: against the clean run's loss, the poisoned one ends at {guarded:+.2%} "
            f"with the guard, which skips {poisoned[0]['train/skipped']} steps, and at {unguarded:+.2%} without.",
            flush=True,
        )
        assert abs(guarded) < 0.01 < unguarded


def clean_preset(folder: Path, preset: str) -> None:
    keys: dict[str, Any] = {"guard.spike": 6, "data.eval": None, "sample": None}
    if preset not in ("digits", "fashion_mnist"):
        keys["data.train"] = f"{data('tinyshakespeare') / 'input.txt'}[:90%]"
    last, _ = train(preset, folder / preset, keys)
    share = last["train/skipped"] / last["step"]
    print(f"{preset}: the guard skips {last['train/skipped']} of {last['step']:,} steps, or {share:.2%}.", flush=True)
    assert share < 0.005


if __name__ == "__main__":
    with fresh_folder() as temporary:
        poisoned_runs(temporary)
        for name in sys.argv[1:] or PRESETS:
            clean_preset(temporary, name)
