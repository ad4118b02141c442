"""`init.layout: torch`, against PyTorch's formulas in NumPy. scripts/reproduce/resnet.py has PyTorch itself."""

import numpy as np
import pytest
import safetensors.numpy
from flax import linen, nnx
from numpy.lib.stride_tricks import sliding_window_view

import elf
from tests import runs

RNG = np.random.default_rng(0)
SHAPES = {
    "stem.weight": (5, 3, 2, 3),
    "stem.bias": (5,),
    **{f"bn.{name}": (5,) for name in ("weight", "bias", "running_mean", "running_var")},
    "table.weight": (5, 5),
    "blocks.0.weight": (5, 5),
    "blocks.0.bias": (5,),
    "norm.weight": (5,),
    "norm.bias": (5,),
}
STATE = {name: np.float32(RNG.uniform(0.1, 1, shape)) for name, shape in SHAPES.items()}
STATE["bn.num_batches_tracked"] = np.array(7)
IMAGES = np.float32(RNG.normal(size=(8, 4, 4, 3)))


def in_torch(images, w=STATE):
    windows = sliding_window_view(images, (2, 3), (1, 2))
    x = np.einsum("bhwiyx,oiyx->bhwo", windows, w["stem.weight"]) + w["stem.bias"]
    x = (x - w["bn.running_mean"]) / np.sqrt(w["bn.running_var"] + 1e-5) * w["bn.weight"] + w["bn.bias"]
    x = (x.mean((1, 2)) + w["table.weight"][1]) @ w["blocks.0.weight"].T + w["blocks.0.bias"]
    return (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True) * w["norm.weight"] + w["norm.bias"]


class InLinen(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(not train, name="bn")(linen.Conv(5, (2, 3), padding="VALID", name="stem")(x))
        x = x.mean((1, 2)) + linen.Embed(5, 5, name="table")(np.array([1]))
        return linen.LayerNorm(name="norm")(linen.Dense(5, name="blocks_0")(x))


class InNnx(nnx.Module):
    def __init__(self, rngs):
        self.stem = nnx.Conv(3, 5, (2, 3), padding="VALID", rngs=rngs)
        self.bn = nnx.BatchNorm(5, rngs=rngs)
        self.table = nnx.Embed(5, 5, rngs=rngs)
        self.blocks = nnx.Sequential(nnx.Linear(5, 5, rngs=rngs))
        self.norm = nnx.LayerNorm(5, rngs=rngs)

    def __call__(self, x):
        return self.norm(self.blocks(self.bn(self.stem(x)).mean((1, 2)) + self.table(np.array([1]))))


def error_after_loading(folder, model, state=STATE, **init):
    """The mean distance from PyTorch's outputs, after a step that changes nothing."""
    safetensors.numpy.save_file(state, folder / "model.safetensors")
    unchanged = {"learning_rate": 0, "freeze": {"glob": "bn/*"}, "freeze_statistics": True}
    settings = runs.config(steps=1, optimizer=unchanged, init={"from": str(folder), "layout": "torch"} | init)
    task = elf.FlaxTask(model, lambda y, batch: elf.Output(abs(y - batch["y"]).mean(-1)), inputs="x")
    data = {"x": IMAGES, "y": in_torch(IMAGES)}
    elf.train(settings, folder / "run", task=task, train_data=data, eval_data=data)
    return runs.records(folder / "run")[-1]["eval/raw/loss"]


def test_kernels_embeddings_norms_and_statistics_give_pytorchs_outputs(tmp_path):
    assert error_after_loading(tmp_path, InNnx(nnx.Rngs(0))) < 1e-4


def test_they_do_so_in_linen_too_and_renames_come_first(tmp_path):
    state = {f"module.{name.replace('stem', 'conv1')}": array for name, array in STATE.items()}
    assert error_after_loading(tmp_path, InLinen(), state, rename={r"^module\.": "", "conv1": "stem"}) < 1e-4


def test_mistakes_are_named(tmp_path):
    file = str(tmp_path / "model.safetensors")
    with pytest.raises(elf.ConfigError, match=r"set init\.layout to torch"):
        error_after_loading(tmp_path, InLinen(), **{"from": file, "layout": "flax"})
    with pytest.raises(elf.ConfigError, match=r"stem/kernel is \(3, 3, 3, 5\) there and \(2, 3, 3, 5\) here"):
        error_after_loading(tmp_path, InLinen(), STATE | {"stem.weight": np.ones((5, 3, 3, 3), "f")})
    with pytest.raises(elf.ConfigError, match="is a pickle"):
        error_after_loading(tmp_path, InLinen(), **{"from": "model.pt"})
