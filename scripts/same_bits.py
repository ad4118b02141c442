"""Runs each preset and example on another commit and on this checkout, and compares what they store.

    python -m scripts.same_bits COMMIT [CASE ...]

Each run is stopped midway and resumed. A warning from this checkout counts as a failure too.
"""

import concurrent.futures
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
from PIL import Image
from sklearn.datasets import load_digits

from scripts.reproduce._shared import data

ROOT = Path(__file__).parents[1]
SHORT = ["--config.steps=20", "--config.log.every=4", "--config.checkpoint.every=10", "--config.eval.every=10"]
FEW_EVALUATED = "--config.eval.max_examples=64"
TEXT = ["--config.data.train=text.txt[:90%]", "--config.data.eval=text.txt[90%:]", FEW_EVALUATED]
FINE_TUNING = """
import elf
task = {"name": "classify", "model": "resnet", "widths": [8, 16]}
elf.train({"task": task, "data": {"train": "tfds:digits@train"}, "steps": 2, "batch_size": 8}, "base")
config = {
    "task": task | {"image_size": 28, "grayscale": True},
    "data": {"train": "photos[:80%]", "eval": "photos[80%:]"},
    "init": {"from": "base", "skip": {"glob": "head/*"}},
    "epochs": 3,
    "batch_size": 32,
    "optimizer": {"modifiers": [{"name": "layer_decay", "rate": 0.7, "regex": "blocks_([0-9]+)"}]},
    "eval": {"every": "1 epoch"},
    "checkpoint": {"best": {"metric": "eval/ema/loss", "mode": "min"}},
}
with elf.iterate(config, "fine_tuning") as run:
    next(run)
elf.train(config, "fine_tuning")
"""
# The example keeps no checkpoint, so its last state is taken from its step.
OWN_LOOP = """
import os, jax, numpy, own_loop
plain_step, last = own_loop.step, []
def step(*arguments):
    last[:] = [plain_step(*arguments)]
    return last[0]
own_loop.step = step
own_loop.main()
os.mkdir("own_loop")
numpy.savez("own_loop/state.npz", *jax.tree.leaves((last[0].params, last[0].ema_params, last[0].opt_state)))
"""
# These presets need accelerators or downloads, so they run at the size of their tests.
SHRUNKEN = """
import pathlib, sys, elf
from tests import presets, runs
name = sys.argv[1]
(folder := pathlib.Path(f"for_{name}")).mkdir()
config, data = presets.small(name, folder)
config |= {"log": {"every": 1, "report": False}, "ema": {"decay": 0.1}}
runs.train(config, name, 1, train_data=data)
elf.train(config, name, train_data=data)
"""
DPO_FILES = """
from tests.data.sources import write
from tests.recipes.pretrained.models import write_model
write_model()
write("preferences.jsonl", [{"prompt": f"{n}?", "chosen": " yes", "rejected": " no"} for n in range(200)])
"""


def stopped_and_resumed(name: str, config: str, *flags: str) -> list[list[str]]:
    command = ["-m", "elf", "train", f"--config={config}", f"--workdir={name}", *SHORT, *flags]
    return [[*command, "--stop_after_step=7"], command]


TRAINED = {
    "digits": ["digits"],
    "digits_accumulated": [
        "digits",
        "--config.accumulation.steps=2",
        "--config.precision=bfloat16",
        "--config.ema.posthoc_every=5",
        "--config.checkpoint.best={metric: eval/ema/loss, mode: min}",
    ],
    "digits_multisteps": ["digits", "--config.accumulation={steps: 2, mode: multisteps}", "--config.task.model=resnet"],
    "fashion_mnist": ["fashion_mnist", FEW_EVALUATED],
    "shakespeare": ["shakespeare", *TEXT, "--config.optimizer.learning_rate.warmup=5"],
    "shakespeare_muon": ["shakespeare_muon", *TEXT],
    "flow_small": ["flow_small", *TEXT, "--config.task.num_samples=2"],
    "diffusion": ["diffusion.py", FEW_EVALUATED],
    "distillation": ["distillation.py", "--config.ema.decay={schedule: cosine, base: 0.5, end: 0.8}"],
    "gan": ["gan.py", "--config.task.width=8"],
    "simclr": ["simclr.py", "--config.task.width=8", "--config.batch_size=64", FEW_EVALUATED],
    "dpo": ["dpo.py", "--config.task.pretrained=model", "--config.task.context=16", "--config.task.end_token=<|end|>"],
}
CASES = {name: stopped_and_resumed(name, *arguments) for name, arguments in TRAINED.items()}
CASES["dpo"].insert(0, ["-c", DPO_FILES])
CASES |= {name: [["-c", SHRUNKEN, name]] for name in ("gpt2_small", "sft", "flow_owt", "flow_wmt14", "flow_xsum")}
CASES |= {"fine_tuning": [["-c", FINE_TUNING]], "own_loop": [["-c", OWN_LOOP]]}


def make_project(code: Path, folder: Path) -> None:
    """Fills a user's folder with the examples, a text and some photos."""
    shutil.copytree(code / "examples", folder)
    text = (data("tinyshakespeare") / "input.txt").read_text()
    (folder / "text.txt").write_text(text[:30_000])
    digits = load_digits()
    for number in range(100):
        class_folder = folder / "photos" / str(digits.target[number])
        class_folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(15 * digits.images[number])).save(class_folder / f"{number}.png")


def run_case(name: str, code: Path, folder: Path) -> list[str]:
    """Runs a case with the elf in `code`, and returns the warnings that it printed."""
    models = os.environ.get("HF_HOME") or Path.home() / ".cache/huggingface"
    places = {
        "PYTHONPATH": code,
        "XDG_CACHE_HOME": folder / "cache",
        "TFDS_DATA_DIR": folder / "tfds",
        "HF_HOME": models,
    }
    environment = os.environ | {key: str(place) for key, place in places.items()}
    warnings = []
    for arguments in CASES[name]:
        result = subprocess.run(
            [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True, check=False
        )
        if result.returncode:
            raise SystemExit(f"{name} failed in {code}:\n{result.stderr}")
        warnings += [line for line in result.stderr.splitlines() if "warning" in line.lower()]
    return warnings


def stored(run: Path) -> dict[str, object]:
    """Returns every array of a run by its bytes, and its other files without their times."""
    found: dict[str, object] = {}
    for folder in run.glob("*/*/arrays"):
        for name, array in ocp.PyTreeCheckpointHandler().restore(folder).items():
            found[f"{folder.relative_to(run)}/{name}"] = np.asarray(array).tobytes()
    for file in run.glob("*.npz"):
        found |= {name: array.tobytes() for name, array in np.load(file).items()}
    for file in run.glob("*/*/manifest/metadata"):  # The rest describes the run, in a form that may change.
        found[str(file.relative_to(run))] = json.loads(file.read_bytes())["arrays"]
    for pattern in ("config.yaml", "task.json", "samples/*"):
        for file in run.glob(pattern):
            found[str(file.relative_to(run))] = file.read_bytes().replace(bytes(run.parent), b"")
    for file in run.glob("*.jsonl"):
        records = map(json.loads, file.read_text().splitlines())
        found[file.name] = [[item for item in record.items() if not is_time(item[0])] for record in records]
    return found


def is_time(key: str) -> bool:
    return key == "time" or key.startswith("perf/")


def main(commit: str, names: list[str]) -> bool:
    """Prints a line for each case, and returns whether all were the same."""
    all_same = True
    with tempfile.TemporaryDirectory() as temporary, concurrent.futures.ThreadPoolExecutor(2) as pool:
        old_code, old_folder, new_folder = (Path(temporary, name) for name in ("code", "old", "new"))
        old_code.mkdir()
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "--extract"], input=archive, cwd=old_code, check=True)
        make_project(old_code, old_folder)
        make_project(ROOT, new_folder)
        for name in names:
            _, warnings = pool.map(run_case, [name, name], [old_code, ROOT], [old_folder, new_folder])
            old, new = stored(old_folder / name), stored(new_folder / name)
            different = sorted(key for key in old | new if old.get(key) != new.get(key))
            print(
                f"{name}: {len(new)} arrays and files, of which {len(different)} differ.", *different[:10], flush=True
            )
            for warning in warnings:
                print(f"  {warning}")
            all_same &= bool(new) and not different and not warnings
    return all_same


if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= CASES.keys():
        sys.exit(f"{__doc__}\nThe cases are: {', '.join(CASES)}.")
    sys.exit(0 if main(sys.argv[1], sys.argv[2:] or list(CASES)) else 1)
