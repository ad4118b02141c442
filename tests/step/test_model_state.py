"""A model's state is frozen with its layer, averaged only where that makes sense, or overwritten by its gradient."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from flax.training import train_state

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


class ByHand(elf.Task):
    def init(self, key, batch):
        return LinenNorms().init(key, batch["x"], True)

    def loss(self, variables, batch, context):
        outputs, state = LinenNorms().apply(variables, batch["x"], context.train, mutable=["batch_stats"])
        return elf.Output(outputs, state=state)


def task_of(model):
    return elf.FlaxTask(model, lambda outputs, batch: outputs, inputs="x")


@pytest.mark.parametrize(
    ("task", "keeps"),
    [(task_of(LinenNorms()), True), (task_of(NnxNorms()), True), (ByHand(), True), (task_of(LinenNorms()), False)],
    ids=["linen", "nnx", "by hand", "switched off"],
)
def test_a_frozen_batch_norm_keeps_and_uses_its_statistics(tmp_path, task, keeps):
    # The other layer has a trainable parameter left, so it is not frozen.
    optimizer = {"freeze": {"glob": ["old/*", "new/scale"]}} | ({} if keeps else {"freeze_statistics": False})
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
    optimizer = {"freeze": {"glob": "old/*"}}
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
    optimizer = {"freeze": {"glob": "old/*"}}
    state = elf.train(runs.config(optimizer=optimizer), tmp_path, task=Counting(), train_data=DATA)
    assert state.model_state["batch_stats"] == {"old": {"w": 0}, "new": {"w": 4}}


@pytest.mark.filterwarnings("ignore:posthoc.* is rough")
@pytest.mark.parametrize(
    ("keys", "expected"),
    [({}, {"queue"}), ({"collections": None}, set()), ({"collections": []}, {"batch_stats", "queue"})],
)
def test_the_ema_copies_the_collections_that_it_does_not_average(tmp_path, keys, expected):
    ema = {"decay": 0.5, "posthoc_every": 2, **keys}
    elf.train(runs.config(ema=ema), tmp_path, task=Counting(), train_data=DATA)
    raw = elf.load(tmp_path, weights="raw")
    for weights in ("ema", "posthoc:0.2"):
        found = elf.load(tmp_path, weights=weights)
        copied = {name for name in found if np.isclose(found[name]["new"]["w"], raw[name]["new"]["w"], atol=0)}
        assert copied == expected


def test_a_misspelt_collection_is_named(tmp_path):
    with pytest.raises(elf.ConfigError, match=r"ema\.collections: .*Did you mean 'batch_stats'"):
        elf.train(runs.config(ema={"collections": ["batch_stat"]}), tmp_path, task=Counting(), train_data=DATA)


class Queueing(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.Dense(4, name="dense")(x)
        x = nn.BatchNorm(not train, name="norm")(x) + nn.BatchNorm(not train, use_scale=False, use_bias=False)(x)
        queue = self.variable("queue", "keys", jnp.zeros, 4)
        if not self.is_initializing():
            queue.value = x[0]
        return x


def test_lora_freezes_batch_statistics_and_lets_other_state_follow_the_adapters(tmp_path):
    state = elf.train(runs.config(lora={"rank": 2}), tmp_path, task=task_of(Queueing()), train_data=DATA)
    assert not any(layer["mean"].any() for layer in state.model_state["batch_stats"].values())
    assert state.model_state["queue"]["keys"].any()


def test_frozen_statistics_that_a_warm_start_lacks_are_refused(tmp_path):
    params = LinenNorms().init(jax.random.key(0), DATA["x"], True)["params"]
    np.savez(tmp_path / "start.npz", **runs.flatten(params))
    config = runs.config(init={"from": str(tmp_path / "start.npz")}, optimizer={"freeze": {"glob": "old/*"}})
    with pytest.raises(elf.ConfigError, match=r"lacks batch_stats/old/mean.*freeze_statistics"):
        elf.train(config, tmp_path / "run", task=ByHand(), train_data=DATA)


SCALES = "_overwrite_with_gradient"
SMALL = {"x": 1e-3 * toys.blobs(8)["x"]}


def fp8_layer(name):
    return nn.Dense(4, dot_general_cls=functools.partial(nn.Fp8DirectDotGeneralOp, 4), name=name)


class Fp8(nn.Module):
    @nn.compact
    def __call__(self, x):
        return fp8_layer("head")(fp8_layer("body")(x) + 1)


def fp8_task(model):
    return elf.FlaxTask(model, lambda outputs, batch: outputs**2, inputs="x")


@pytest.mark.parametrize("mode", ["fused", "multisteps", "whole"])
def test_fp8_scales_are_those_of_flaxs_own_train_state(tmp_path, mode):
    optimizer = {"name": "sgd", "learning_rate": 0.1, "clip": None}
    start = Fp8().init(jax.random.key(1), SMALL["x"])
    np.savez(tmp_path / "start.npz", **runs.flatten(start))
    config = runs.config(steps=3, optimizer=optimizer, init={"from": str(tmp_path / "start.npz")})
    config |= {"accumulation": {"steps": 2, "mode": mode}}
    elf.train(config, tmp_path / "run", task=fp8_task(Fp8()), train_data=SMALL)

    state = train_state.TrainState.create(apply_fn=None, params=start, tx=optax.sgd(0.1))
    gradient = jax.jit(jax.grad(lambda variables: (Fp8().apply(variables, SMALL["x"]) ** 2).mean()))
    for _ in range(3):
        state = state.apply_gradients(grads=gradient(state.params))
    found = runs.flatten(elf.load(tmp_path / "run", weights="raw"))
    for name, expected in runs.flatten(state.params).items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-4, err_msg=name)
    assert runs.bits(elf.load(tmp_path / "run")[SCALES]) == runs.bits(elf.load(tmp_path / "run", weights="raw")[SCALES])


class OddFp8(nn.Module):
    @nn.compact
    def __call__(self, x):
        fp8_layer("unused")(x)
        twice = fp8_layer("twice")
        return fp8_layer("head")(twice(x) + twice(2 * x))


def test_fp8_scales_survive_freezing_sharing_and_skipped_steps(tmp_path):
    keys = {"optimizer": {"freeze": {"glob": "twice/*"}}, "guard": {"skip_steps": [[2, 2]]}, "precision": "bfloat16"}
    state = elf.train(runs.config(steps=3, **keys), tmp_path, task=fp8_task(OddFp8()), train_data=SMALL)
    twice, unused = (state.model_state[SCALES][name]["Fp8DirectDotGeneralOp_0"] for name in ("twice", "unused"))
    largest = 2 * abs(SMALL["x"]).max()
    assert sorted(twice["input_amax_history"]) == pytest.approx([0, 0, largest, largest], rel=0.01)
    assert unused["input_scale"] == 1


@jax.custom_vjp
def recording(x, largest):
    return x


recording.defvjp(lambda x, largest: (x, x.max()), lambda largest, gradient: (gradient, largest))


class Recording(toys.Linear):
    def init(self, key, batch):
        return super().init(key, batch) | {SCALES: {"largest": jnp.float32(100)}}

    def loss(self, variables, batch, context):
        def model(x):
            return recording(x, variables[SCALES]["largest"]) * variables["params"]["w"]

        return elf.Output(context.in_parts(model, batch["x"]))


@pytest.mark.parametrize("mode", ["fused", "whole"])
def test_any_overwritten_variable_gets_the_maximum_over_the_micro_batches(tmp_path, mode):
    config = runs.config(accumulation={"steps": 4, "mode": mode})
    state = elf.train(config, tmp_path, task=Recording(), train_data=DATA)
    assert state.model_state[SCALES]["largest"] == DATA["x"].max()
