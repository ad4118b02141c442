"""A model that FlaxTask cannot put in the right mode, or give the right keys, is refused."""

import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import elf
from elf.flax_task.task import set_strict
from tests import runs, toys
from tests.flax_task import linen_models, nnx_models
from tests.flax_task.calls import ONES, task_of, trace


class OtherName(nn.Module):
    @nn.compact
    def __call__(self, x, noisy=True):
        return nn.Dropout(0.5, deterministic=not noisy, name="drop")(x)


class DropPath(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x * jax.random.bernoulli(self.make_rng("depth"))


class StochasticDepth(DropPath):
    pass


class NnxOtherName(nnx_models.Dropping):
    def __call__(self, x, noisy=True):
        return self.dropout(x, deterministic=not noisy)


class NnxBatchStatistics(nnx_models.Dropping):
    def __call__(self, x):
        return self.norm(x, use_running_average=False)


STUCK = {
    "another flag": (OtherName, "dropout in drop"),
    "a layer in a field": (lambda: nn.Sequential([nn.Dropout(0.5, deterministic=False)]), "dropout in layers_0"),
    "attention": (lambda: nn.Sequential([nn.MultiHeadAttention(2, dropout_rate=0.5, deterministic=False)]), "layers_0"),
    "its own dropout": (DropPath, "dropout in the model itself"),
    "stochastic depth": (StochasticDepth, "dropout in the model itself"),
    "nnx flag": (lambda: NnxOtherName(nnx.Rngs(0)), "dropout in dropout"),
    "nnx BatchNorm": (lambda: NnxBatchStatistics(nnx.Rngs(0)), "BatchNorm in norm"),
}


@pytest.mark.parametrize("name", STUCK)
def test_a_layer_that_stays_in_training_mode_in_evaluation_is_refused_unless_it_goes_through_call(name):
    build, layer = STUCK[name]
    task = task_of(build())
    trace(task, train=True)
    with pytest.raises(elf.ConfigError, match=f"evaluated with layers in training mode: .*{layer}.*call="):
        trace(task, train=False)
    trace(
        elf.FlaxTask(build(), lambda outputs, batch: outputs, call=lambda model, batch, _: model(batch["x"])),
        train=False,
    )


class Noisy(nn.Module):
    @nn.compact
    def __call__(self, x, noisy=True):
        return OtherName()(nn.Dense(3)(x), noisy)


def test_a_run_with_such_a_layer_is_refused_at_its_start(tmp_path):
    with pytest.raises(elf.ConfigError, match="training mode"):
        elf.train(runs.config(), tmp_path, task=task_of(Noisy()), train_data=toys.blobs(), eval_data=toys.blobs(8))


def test_a_run_that_began_without_that_check_is_warned_once():
    set_strict(task := task_of(Noisy()), strict=False)
    variables = task.init(jax.random.key(0), ONES)
    with pytest.warns(elf.ElfWarning, match="training mode") as caught:
        jax.eval_shape(lambda: [task.apply(variables, ONES["x"]) for _ in range(2)])
    assert len(caught) == 1


def test_a_linen_batch_norm_that_stays_in_training_mode_is_refused():
    with pytest.raises(elf.ConfigError, match=r"changes its state in evaluation.*call="):
        trace(task_of(nn.BatchNorm(use_running_average=False)), train=False)


class OffByDefault(nn.Module):
    @nn.compact
    def __call__(self, x, noisy=False):
        return OtherName()(x, noisy)


class HiddenFlag(nn.Module):
    @nn.compact
    def __call__(self, x, **options):
        return OtherName()(x, options.get("train", False))


@pytest.mark.parametrize(
    ("model", "switch"),
    [
        (linen_models.ModeField(training=False), "training=False"),
        (OffByDefault(), "noisy=False"),
        (HiddenFlag(), r"\*\*options"),
    ],
)
def test_a_model_that_never_enters_training_mode_is_refused(model, switch):
    with pytest.raises(elf.ConfigError, match=f"trains with .* in evaluation mode, and with .*{switch}"):
        trace(task_of(model))


class KeepsDropping(nnx_models.Dropping):
    def eval(self):
        self.norm.eval()


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential([nn.BatchNorm(use_running_average=True), nn.Dropout(0.0, deterministic=False)]),
        linen_models.StreamUnderVmap,
        lambda: KeepsDropping(nnx.Rngs(0)),
    ],
    ids=["fixed layers", "noise that is no dropout", "its own eval"],
)
def test_a_mode_that_is_plainly_meant_gets_no_warning(build, recwarn):
    for train in (True, False):
        trace(task_of(build()), train=train)
    assert not [warning for warning in recwarn if warning.category is elf.ElfWarning]


class Looping(nn.Module):
    """`wrap` makes a loop over the rows from a cell."""

    wrap: object
    stream: str

    @nn.compact
    def __call__(self, x):
        return self.wrap(Cell)(self.stream)(0.0, x)[1]


class Cell(nn.Module):
    stream: str

    @nn.compact
    def __call__(self, carry, x):
        return carry, x + jax.random.normal(self.make_rng(self.stream))


def scan(cell, **split_rngs):
    return nn.scan(cell, split_rngs=split_rngs)


@pytest.mark.parametrize("stream", ["dropout", "noise"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda cell: scan(cell, params=False),
        lambda cell: scan(nn.remat(cell), params=False),
        lambda cell: nn.remat(scan(cell, params=False)),
        lambda cell: nn.vmap(cell, in_axes=(None, 0), variable_axes={}, split_rngs={"params": False}),
        lambda cell: scan(scan(cell, params=False), params=True),
        lambda cell: scan(scan(cell, params=True), params=False),
    ],
    ids=["scan", "remat inside", "remat outside", "vmap", "inner loop", "outer loop"],
)
def test_a_stream_that_a_loop_would_repeat_is_refused(wrap, stream):
    with pytest.raises(elf.ConfigError, match=f"'{stream}' inside nn.scan.*split_rngs"):
        trace(task_of(Looping(wrap, stream)))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda cell: scan(cell, params=True),
        lambda cell: scan(nn.remat(cell), params=True),
        lambda cell: nn.vmap(cell, in_axes=(None, 0), variable_axes={}, split_rngs={"params": True}),
        lambda cell: scan(cell, params=False, noise=False),
    ],
    ids=["it follows params", "with remat", "vmap", "it is meant"],
)
def test_a_stream_that_differs_or_is_meant_to_repeat_is_not_refused(wrap):
    trace(task_of(Looping(wrap, "noise")))


def test_layers_that_are_given_as_fields_have_owners_and_streams():
    task = task_of(nn.Sequential([nn.LayerNorm(), linen_models.StreamUnderVmap()]))
    variables = jax.jit(task.init)(jax.random.key(0), ONES)
    assert task.owners()["layers_0/scale"] is nn.LayerNorm
    x = np.arange(8.0).reshape(2, 4)
    expected = jax.jit(task.model.apply)(variables, x, rngs={"noise": jax.random.key(0)})
    np.testing.assert_allclose(jax.jit(task.apply)(variables, x), expected, rtol=1e-5)
