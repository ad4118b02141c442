"""The ways to call a model: `call=`, `apply`, and models that hold only shapes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import elf
from tests import runs, toys
from tests.flax_task import linen_models, nnx_models
from tests.flax_task.calls import ONES, call, task_of, trace


class LinenDecoder(nn.Module):
    def setup(self):
        self.gain = self.param("gain", nn.initializers.constant(2.0), ())

    def __call__(self, x):
        return self.gain * x

    def decode(self, x, train, shift=0):
        return self.gain * x + shift + 100 * train

    def draw(self):
        return jax.random.normal(self.make_rng("sample"))


class NnxDecoder(nnx.Module):
    def __init__(self):
        self.gain = nnx.Param(jnp.float32(2))
        self.rngs = nnx.Rngs(sample=0)

    def __call__(self, x):
        return self.gain * x

    def decode(self, x, train, shift=0):
        return self.gain * x + shift + 100 * train

    def draw(self):
        return jax.random.normal(self.rngs.sample())


both_libraries = pytest.mark.parametrize("kind", [LinenDecoder, NnxDecoder])


@both_libraries
def test_apply_takes_another_method_keywords_and_a_key(kind):
    task, variables = task_of(kind()), {"params": {"gain": 3.0}}
    assert task.apply(variables, 1.0, method="decode", shift=10) == 13
    assert task.apply(variables, 1.0, method=kind.decode, train=True) == 103
    assert task.apply(variables, method=lambda model, x: model(model(x)), x=1.0) == 9
    first, again, other = (task.apply(variables, method="draw", key=jax.random.key(seed)) for seed in (1, 1, 2))
    assert first == again != other
    with pytest.raises(elf.ConfigError, match="Did you mean 'decode'"):
        task.apply(variables, 1.0, method="decoder")


@both_libraries
def test_call_gets_the_mode_and_a_batch_that_is_not_cast(kind):
    task = task_of(kind(), call=lambda model, batch, train: model.decode(x=0.0, train=train, shift=batch["x"]))
    batch = {"x": jnp.array([999.25])}
    assert [call(task, batch, train=train, dtype=jnp.bfloat16).loss for train in (True, False)] == [1099.25, 999.25]


class Noise(nnx.Module):
    def __call__(self, x, *, rngs):
        return x + jax.random.normal(rngs.noise(), x.shape)


@pytest.mark.parametrize(
    "layer",
    [nnx.Dropout(0.5), nnx.Dropout(0.5, rngs=nnx.Rngs(0)), nnx.Sequential(nnx.Dropout(0.5)), Noise()],
    ids=["dropout", "dropout with its own", "nested", "required"],
)
def test_an_nnx_sequential_hands_its_rngs_to_the_layers_that_take_them(layer):
    task, batch = task_of(nnx.Sequential(nnx.relu, layer)), {"x": jnp.ones((2, 32))}
    assert (call(task, batch, key=0).loss != call(task, batch, key=1).loss).any()


@pytest.mark.parametrize(("options", "got"), [({}, "neither"), ({"inputs": "x", "call": print}, "both")])
def test_exactly_one_of_inputs_and_call_is_needed(options, got):
    with pytest.raises(elf.ConfigError, match=f"exactly one of `inputs` and `call`, and got {got}"):
        elf.FlaxTask(LinenDecoder(), toys.cross_entropy, **options)


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        (linen_models.OwnConventions(), "x", "no method '__call__'.*call="),
        (LinenDecoder(), ["x", "x"], "cannot be called with 2 input.*call="),
        (nn.BatchNorm(False, axis_name="batch", axis_index_groups=[[0], [1]]), "x", "axis_index_groups"),
    ],
)
def test_a_model_that_cannot_be_called_so_says_what_to_change(model, inputs, message):
    with pytest.raises(elf.ConfigError, match=message):
        trace(task_of(model, inputs=inputs), ONES)


def test_named_axes_give_statistics_over_the_rows_of_all_devices(tmp_path):
    data = toys.blobs(8)
    task = elf.FlaxTask(nnx_models.Dropping(nnx.Rngs(0), axis_name="batch"), toys.cross_entropy, inputs="x")
    state = elf.train(runs.config(steps=1, mesh={"data": 4}), tmp_path, task=task, train_data=data)
    np.testing.assert_allclose(state.model_state["batch_stats"]["norm"]["var"], 0.99 + 0.01 * data["x"].var(0), 1e-5)


def test_an_abstract_nnx_model_needs_weights_to_start_from(tmp_path):
    task = elf.FlaxTask(nnx.eval_shape(lambda: nnx.Linear(4, 3, rngs=nnx.Rngs(0))), toys.cross_entropy, inputs="x")
    config = runs.config(optimizer={"learning_rate": 0})
    with pytest.raises(elf.ConfigError, match=r"abstract, and has no values for params/bias.*init\.from"):
        elf.train(config, tmp_path / "run", task=task, train_data=toys.blobs())
    np.savez(tmp_path / "start.npz", kernel=np.full((4, 3), 7.0), bias=np.zeros(3))
    config["init"] = {"from": str(tmp_path / "start.npz")}
    assert (elf.train(config, tmp_path / "run", task=task, train_data=toys.blobs()).params["kernel"] == 7).all()


class Keyed(toys.Linear):
    def init(self, key, batch):
        table = {"pairs": {(0, "a"): {"n": 1.0}}, "texts": {"(0, 'a')": 2.0}, "numbers": {3: 3.0}, "digits": {"3": 4.0}}
        return super().init(key, batch) | {"batch_stats": table}


def test_loaded_weights_have_the_keys_that_the_model_gave_them(tmp_path):
    elf.train(runs.config(), tmp_path, task=Keyed(), train_data=toys.blobs())
    assert elf.load(tmp_path)["batch_stats"] == Keyed().init(None, ONES)["batch_stats"]
