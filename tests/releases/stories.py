"""The runs that each release leaves as fixtures, and the script that records them.

At a release, `python -m tests.releases.stories VERSION` writes VERSION.zip. It holds the inputs, each run stopped
midway, and what the same code reached when it resumed that run. The archive of a release is never made again.
"""

import contextlib
import json
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from PIL import Image

import elf
from tests import runs, toys
from tests.recipes.flow import models

FOLDER = Path(__file__).parent
STOP = 7
BRACKETS = "widths=[8,8]"

BASE = {
    "task": {"name": "tests.toys:linen_task", "width": 4},
    "data": {"train": "blobs.npz[:80%]", "eval": "blobs.npz[80%:]"},
    "steps": 12,
    "batch_size": 8,
    "mesh": {"data": 1},
    # Before BatchNorm a bias has a gradient of rounding errors alone, which Adam would blow up.
    "optimizer": {"learning_rate": 0.05, "freeze": {"glob": "hidden/bias"}},
    "checkpoint": {"every": None},
    "eval": {"every": None},
    "log": {"every": 5, "tensorboard": False},
}
SGD = {"name": "sgd", "learning_rate": 0.1, "momentum": 0.9}
LM = {"name": "lm", "context": 8, "layers": 1, "heads": 2, "width": 8, "dropout": 0.1}
FLOW = {
    "name": "flow",
    "encoder": "./t5",
    "depth": 1,
    "width": 16,
    "heads": 2,
    "bottleneck_dim": 8,
    "max_length": 4,
    "row_group": 2,
    "num_samples": 0,
    "num_time_tokens": 1,
    "num_self_cond_cfg_tokens": 1,
    "num_model_mode_tokens": 1,
}
CONFIGS = {
    # The highest loss counts as best, so that the best checkpoint is an early one which nothing else keeps.
    "kept": BASE
    | {
        "ema": {"decay": [0.9, 0.5], "posthoc_every": 2},
        "eval": {"every": 2},
        "checkpoint": {"every": 3, "keep": 1, "keep_every": 5, "best": {"metric": "eval/raw/loss", "mode": "max"}},
    },
    "muon": BASE | {"optimizer": BASE["optimizer"] | {"name": "muon"}, "accumulation": {"steps": 2}},
    "fork": BASE | {"batch_size": 16, "ema": {"decay": [0.9, 0.5], "posthoc_every": 2}},
    "nnx": BASE | {"task": {"name": "tests.toys:nnx_task"}},
    "spectral": BASE | {"task": {"name": "tests.releases.stories:spectral_task"}, "optimizer": SGD},
    "classify": BASE
    | {"task": {"name": "classify", "model": "mlp", "widths": [4], "image_key": "x"}, "optimizer": SGD},
    "lm": BASE | {"task": LM, "data": {"train": "words.txt[:90%]", "eval": "words.txt[90%:]"}, "optimizer": SGD},
    "lm_tokens": BASE | {"task": LM | {"tokenizer": "./t5"}, "data": {"train": "rows.jsonl"}, "optimizer": SGD},
    "lm_own_ending": BASE | {"task": LM | {"tokenizer": "./ending"}, "data": {"train": "rows.jsonl"}, "optimizer": SGD},
    "flow": BASE | {"task": FLOW, "data": {"train": "words.txt"}, "optimizer": SGD},
    BRACKETS: BASE,
}
CONFIGS["fork"]["init"] = {"from": "runs/kept", "step": 5, "state": "all"}
OF_0_1 = list(CONFIGS)
LINE = BASE | {"data": {"train": "line.npz"}, "optimizer": {"name": "sgd", "learning_rate": 0.05}}
CONFIGS |= {
    "lora": CONFIGS["lm"] | {"init": {"from": "runs/lm"}, "lora": {"rank": 2}},
    "mixture": LINE
    | {
        "task": {"name": "tests.toys:Fit"},
        "data": {"train": [{"name": "a", "source": "line.npz"}, {"name": "b", "source": "shards", "weight": 2}]},
    },
    "phases": LINE | {"task": {"name": "tests.toys:Game"}, "phases": toys.PHASES},
    "windows": CONFIGS["lm_tokens"] | {"task": LM | {"packing": "windows"}},
    "documents": CONFIGS["lm_tokens"] | {"task": LM | {"packing": "documents"}},
    "frozen_norm": BASE | {"init": {"from": "runs/kept"}, "optimizer": SGD | {"freeze": {"not": {"glob": "head/*"}}}},
    "queue": LINE | {"task": {"name": "tests.releases.stories:Queue"}},
    "watched": LINE
    | {
        "task": {"name": "tests.toys:Fit"},
        "data": {"train": "shards[:80%]", "eval": "shards[80%:]"},
        "eval": {"every": 2},
        "guard": {"spike": 6},
        "stop": {"metric": "eval/raw/loss", "mode": "min", "patience": 4},
    },
    "images": CONFIGS["classify"]
    | {"task": {"name": "classify", "model": "mlp", "widths": [4]}, "data": {"train": "photos"}},
}
SWEEP = {"metric": "eval/raw/loss", "mode": "min", "vary": {"optimizer.learning_rate": [0.001, 0.1, 0.01]}}


class Queue(toys.Fit):
    """It has constants, a transform, and state that is no statistic."""

    def init(self, key, batch):
        return super().init(key, batch) | {"queue": {"last": batch["x"][0] * 0}}

    def constants(self):
        return {"scale": np.float32([1, 2, 1, 0.5])}

    def transform(self, example, rng, *, train):
        return example | {"x": example["x"] + np.float32(0.1 * rng.normal(size=4))}

    def loss(self, variables, batch, context):
        scaled = batch | {"x": batch["x"] * variables["constants"]["scale"]}
        return elf.Output(super().loss(variables, scaled, context).loss, state={"queue": {"last": batch["x"][0]}})


class Spectral(nnx.Module):
    """The keys of its statistics are tuples."""

    def __init__(self, rngs):
        self.layer = nnx.SpectralNorm(nnx.Linear(4, 3, rngs=rngs), rngs=rngs)

    def __call__(self, x):
        return self.layer(x)


def spectral_task():
    return elf.FlaxTask(Spectral(nnx.Rngs(0)), toys.cross_entropy, inputs="x")


def write_inputs():
    np.savez("blobs.npz", **toys.blobs())
    lines = [" ".join(words) for words in np.random.default_rng(0).choice(models.WORDS[3:], (120, 6))]
    Path("words.txt").write_text("".join(f"{line}\n" for line in lines))
    Path("rows.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))
    np.savez("line.npz", **toys.line())
    Path("shards").mkdir()
    for shard in range(2):
        points = zip(*toys.line(40, seed=shard + 1).values(), strict=True)
        rows = [{"name": f"point {n}", "x": x.tolist(), "y": float(y)} for n, (x, y) in enumerate(points)]
        Path(f"shards/{shard}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(20, 2, 2, 3), dtype=np.uint8)):
        Path("photos", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"photos/{'ab'[number % 2]}/{number}.png")
    models.write_t5(Path("t5"))
    # This tokenizer has the usual </s>, but its own end token is another one.
    Path("ending").mkdir()
    shutil.copy("t5/tokenizer.json", "ending")
    Path("ending/tokenizer_config.json").write_text(json.dumps({"eos_token": "<pad>"}))


def weights(workdir):
    """Returns the raw and averaged weights by name, and those of the kinds that only some runs have."""
    kinds = {"raw": elf.load(workdir, weights="raw"), "ema": elf.load(workdir)}
    if Path(workdir).name == "kept":
        kinds["posthoc"] = elf.load(workdir, weights="posthoc:0.1")
        kinds["best"] = elf.load(workdir, weights="ema", step="best")
    leaves = jax.tree.leaves_with_path(kinds)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): array for path, array in leaves}


def record(name):
    config, workdir = CONFIGS[name], Path("runs", name)
    runs.train(config, workdir, STOP)
    # elf 0.1 could not open what it wrote under such a name, so an equal run under a plain one stands in.
    resumed = Path("scratch", "plain" if name == BRACKETS else name)
    if name == BRACKETS:
        runs.train(config, resumed, STOP)
    else:
        shutil.copytree(workdir, resumed)
    np.savez(f"expected/{name}.stopped.npz", **weights(resumed))
    elf.train(config, resumed)
    np.savez(f"expected/{name}.finished.npz", **weights(resumed))
    ending = {"records": runs.records(resumed), "saved": runs.saved(resumed)}
    Path(f"expected/{name}.json").write_text(json.dumps(ending))


def sweep(workdir):
    return runs.command("sweep", "--config=trial.yaml", "--sweep=sweep.yaml", f"--workdir={workdir}")


class Interrupted(toys.Fit):
    """While the file `interrupt` is there, it stops the second trial of a sweep midway, as a scheduler would."""

    def evaluate(self, variables, batches, key, step):
        if Path("interrupt").exists() and Path("runs/sweep/1").exists() and step > 4:
            signal.raise_signal(signal.SIGTERM)
        return {}


def record_sweep():
    task = {"name": "tests.releases.stories:Interrupted"}
    data = {"train": "line.npz[:80%]", "eval": "line.npz[80%:]"}
    Path("trial.yaml").write_text(json.dumps(LINE | {"task": task, "data": data, "eval": {"task_every": 3}}))
    Path("sweep.yaml").write_text(json.dumps(SWEEP))
    Path("interrupt").touch()
    with contextlib.suppress(elf.Stopped):
        sweep("runs/sweep")
    Path("interrupt").unlink()
    assert sweep(shutil.copytree("runs/sweep", "scratch/sweep")) == 0
    shutil.copy("scratch/sweep/trials.jsonl", "expected")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_inputs()
        Path("expected").mkdir()
        for name in CONFIGS:
            record(name)
        record_sweep()
        shutil.rmtree("scratch")
        for note in Path().rglob("commit_success.txt"):
            note.write_text("")  # It holds the path that it was saved at.
        for lock in Path().rglob("*.lock"):
            lock.write_text("process 1 on localhost, 00000000")  # It names this machine.
        shutil.make_archive(str(FOLDER / sys.argv[1]), "zip")
