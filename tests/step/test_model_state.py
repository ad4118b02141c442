"""What `optimizer.freeze_statistics` and `ema.collections` do to a model's state."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import elf
from tests import runs, toys

DATA = {"x": 5 + toys.blobs(8)["x"]}


class LinenNorms(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.BatchNorm(not train, name="old")(x) + nn.BatchNorm(name="new")(x, not train)


class NnxNorms(nnx.Module):
    def __init__(self):
        self.old = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
        self.new = nnx.BatchNorm(4, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.old(x) + self.new(x)


@pytest.mark.parametrize(("kind", "keeps"), [(LinenNorms, True), (NnxNorms, True), (LinenNorms, False)])
def test_a_frozen_batch_norm_keeps_and_uses_its_statistics_only_if_asked_to(tmp_path, kind, keeps):
    # The other layer has a trainable parameter left, so it is not frozen.
    optimizer = {"freeze": {"glob": ["old/*", "new/scale"]}, "freeze_statistics": keeps}
    task = elf.FlaxTask(kind(), lambda outputs, batch: outputs, inputs="x")
    state = elf.train(runs.config(steps=1, optimizer=optimizer), tmp_path, task=task, train_data=DATA)
    statistics = state.model_state["batch_stats"]
    assert (statistics["old"]["mean"] == 0).all() == keeps
    assert (statistics["new"]["mean"] > 0).all()
    # A batch's own statistics centre it, and the initial running ones leave it as it is.
    assert runs.records(tmp_path)[0]["train/loss"] == pytest.approx(DATA["x"].mean() if keeps else 0, abs=1e-3)


class Spectral(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        for name in ("old", "new"):
            x = nn.SpectralNorm(nn.Dense(4, name=name), name=f"around_{name}")(x, update_stats=train)
        return x


def test_a_frozen_layers_spectral_norm_keeps_its_state(tmp_path):
    optimizer = {"freeze": {"glob": "old/*"}, "freeze_statistics": True}
    task = elf.FlaxTask(Spectral(), lambda outputs, batch: outputs, inputs="x")
    config = runs.config(steps=2, optimizer=optimizer, checkpoint={"every": 1})
    elf.train(config, tmp_path, task=task, train_data=DATA)
    first, second = (elf.load(tmp_path, weights="raw", step=step)["batch_stats"] for step in (1, 2))
    assert runs.bits(first["around_old"]) == runs.bits(second["around_old"])
    assert runs.bits(first["around_new"]) != runs.bits(second["around_new"])


class Counting(elf.Task):
    """Each of its arrays of state counts the steps."""

    def init(self, key, batch):
        layers = {"old": {"w": jnp.zeros(())}, "new": {"w": jnp.zeros(())}}
        return {"params": layers, "batch_stats": layers, "queue": {"new": {"w": jnp.zeros(())}}}

    def loss(self, variables, batch, context):
        count = {"w": context.step + 1.0}
        state = {"batch_stats": {"old": count, "new": count}, "queue": {"new": count}}
        return elf.Output(batch["x"] * variables["params"]["new"]["w"], state=state)


def test_any_tasks_frozen_layer_keeps_its_state(tmp_path):
    optimizer = {"freeze": {"glob": "old/*"}, "freeze_statistics": True}
    state = elf.train(runs.config(optimizer=optimizer), tmp_path, task=Counting(), train_data=DATA)
    assert state.model_state["batch_stats"] == {"old": {"w": 0}, "new": {"w": 4}}


@pytest.mark.filterwarnings("ignore:posthoc.* is rough")
@pytest.mark.parametrize("collections", [None, ["batch_stats"], []])
def test_the_ema_copies_the_collections_that_it_does_not_average(tmp_path, capsys, collections):
    ema = {"decay": 0.5, "collections": collections, "posthoc_every": 2}
    elf.train(runs.config(ema=ema), tmp_path, task=Counting(), train_data=DATA)
    assert ("The EMA also averages the state in 'queue'" in capsys.readouterr().out) == (collections is None)
    raw = elf.load(tmp_path, weights="raw")
    for weights in ("ema", "posthoc:0.2"):
        found = elf.load(tmp_path, weights=weights)
        copied = {name for name in found if np.isclose(found[name]["new"]["w"], raw[name]["new"]["w"], atol=0)}
        assert copied == (set() if collections is None else {"batch_stats", "queue"} - set(collections))


def test_a_misspelt_collection_is_named(tmp_path):
    with pytest.raises(elf.ConfigError, match=r"ema\.collections: .*Did you mean 'batch_stats'"):
        elf.train(runs.config(ema={"collections": ["batch_stat"]}), tmp_path, task=Counting(), train_data=DATA)
