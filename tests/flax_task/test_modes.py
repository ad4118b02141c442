"""A model that FlaxTask cannot put in the right mode, or give the right keys, is named."""

import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import elf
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
def test_a_layer_that_stays_in_training_mode_in_evaluation_is_named(name):
    build, layer = STUCK[name]
    task = task_of(build())
    trace(task, train=True)
    with pytest.warns(elf.ElfWarning, match=f"evaluated with layers in training mode: .*{layer}.*call="):
        trace(task, train=False)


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
def test_a_model_that_never_enters_training_mode_is_named(model, switch):
    with pytest.warns(elf.ElfWarning, match=f"trains with .* in evaluation mode, and with .*{switch}"):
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


class UnlistedStream(nn.Module):
    @nn.compact
    def __call__(self, x):
        scan = nn.scan(linen_models.NoisyCell, variable_broadcast="params", split_rngs={"params": False}, length=3)
        return scan()(x, None)[0]


def test_a_stream_that_a_scan_does_not_list_is_named():
    with pytest.warns(elf.ElfWarning, match="'noise' inside nn.scan.*split_rngs"):
        trace(task_of(UnlistedStream()))


def test_layers_that_are_given_as_fields_have_owners_and_streams():
    task = task_of(nn.Sequential([nn.LayerNorm(), linen_models.StreamUnderScan(splits_noise=True)]))
    variables = task.init(jax.random.key(0), ONES)
    assert task.owners()["layers_0/scale"] is nn.LayerNorm
    x = np.arange(8.0).reshape(2, 4)
    expected = task.model.apply(variables, x, rngs={"noise": jax.random.key(0)})
    np.testing.assert_allclose(task.apply(variables, x), expected, rtol=1e-5)
