import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import elf
from tests import runs, toys
from tests.flax_task.calls import call


@pytest.mark.parametrize(("task", "library"), [(toys.linen_task, linen), (toys.nnx_task, nnx)])
def test_a_plain_module_learns_and_is_evaluated_without_dropout_on_its_running_statistics(tmp_path, task, library):
    task, test = task(), toys.blobs(seed=1)
    config = runs.config(steps=300, batch_size=32, optimizer={"learning_rate": 0.01})
    before = runs.bits(nnx.state(task.model)) if library is nnx else None
    elf.train(config, tmp_path, task=task, train_data=toys.blobs(), eval_data=test)
    variables = elf.load(tmp_path)
    assert sorted(variables) == ["batch_stats", "params"]
    p, stats = variables["params"], variables["batch_stats"]["norm"]
    hidden = (test["x"] @ p["hidden"]["kernel"] + p["hidden"]["bias"] - stats["mean"]) / np.sqrt(stats["var"] + 1e-5)
    logits = np.maximum(hidden * p["norm"]["scale"] + p["norm"]["bias"], 0) @ p["head"]["kernel"] + p["head"]["bias"]
    np.testing.assert_allclose(task.apply(variables, test["x"]), logits, atol=1e-5)
    if library is nnx:
        assert runs.bits(nnx.state(task.model)) == before  # Training leaves the module as it was.
        for tree in variables.values():
            nnx.update(task.model, tree)
        task.model.eval()
        np.testing.assert_allclose(task.model(test["x"]), logits, atol=1e-5)
    record = runs.records(tmp_path)[-1]
    assert record["eval/ema/loss"] == pytest.approx(toys.cross_entropy(logits, test).loss.mean().item(), rel=1e-4)
    assert record["eval/ema/accuracy"] > 0.8
    assert np.abs(stats["mean"]).max() > 0.1
    assert task.owners()["norm/scale"] is library.BatchNorm


class LinenDrops(linen.Module):
    @linen.compact
    def __call__(self, x, deterministic):
        self.sow("losses", "size", self.param("w", linen.initializers.ones, ()) * x.sum(1))
        return jnp.stack([linen.Dropout(0.5)(x, deterministic) for _ in range(2)], 1)


class Losses(nnx.Variable):
    pass


class NnxDrops(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.ones(()))
        self.drops = nnx.List([nnx.Dropout(0.5, rngs=nnx.Rngs(0)) for _ in range(2)])

    def __call__(self, x):
        self.sow(Losses, "size", self.w * x.sum(1))
        return jnp.stack([drop(x) for drop in self.drops], 1)


@pytest.mark.parametrize("model", [LinenDrops(), NnxDrops()], ids=["linen", "nnx"])
def test_dropout_masks_follow_the_key_and_differ_between_layers(model):
    task, batch = elf.FlaxTask(model, lambda out, batch: out, inputs="x"), {"x": jnp.ones((2, 32))}
    first, again, other = (call(task, batch, key=key).loss for key in (0, 0, 1))
    assert (first == again).all() and (first != other).any() and (first[:, 0] != first[:, 1]).any()
    assert (call(task, batch, train=False).loss == 1).all()


@pytest.mark.parametrize(("model", "name"), [(LinenDrops(), "losses"), (NnxDrops(), "Losses")], ids=["linen", "nnx"])
def test_a_sown_collection_reaches_the_loss_and_is_not_state(model, name):
    task = elf.FlaxTask(model, lambda out, batch, **sown: sown[name]["size"][0], inputs="x", collect=name)
    output = call(task, {"x": jnp.ones((2, 32))})
    assert (output.loss.tolist(), output.state) == ([32, 32], {})


@pytest.mark.parametrize("flag", ["train", "training", "is_training"])
def test_the_flag_that_a_call_declares_is_passed(flag):
    model = type("Model", (linen.Module,), {"__call__": eval(f"lambda self, x, y, {flag}=None: x * {flag} + y")})
    task, batch = elf.FlaxTask(model(), lambda out, batch: out, inputs=["x", "y"]), {"x": jnp.ones(1), "y": 10}
    assert (call(task, batch).loss, call(task, batch, train=False).loss) == (11, 10)


def test_bfloat16_reaches_floating_inputs_and_not_the_loss():
    seen = []

    class Model(linen.Module):
        def __call__(self, x, ids):
            seen.append((x.dtype, ids.dtype))
            return x

    task = elf.FlaxTask(Model(), lambda out, batch: out, inputs=["x", "ids"])
    output = call(task, {"x": jnp.ones((2, 9)), "ids": jnp.arange(2)}, dtype=jnp.bfloat16)
    assert (seen[-1], output.loss.dtype) == ((jnp.bfloat16, jnp.int32), jnp.float32)


def test_a_class_or_a_misspelt_input_is_named():
    with pytest.raises(elf.ConfigError, match="needs an instance"):
        elf.FlaxTask(toys.LinenNet, toys.cross_entropy, inputs="x")
    with pytest.raises(elf.ConfigError, match="Did you mean 'label'"):
        call(elf.FlaxTask(toys.LinenNet(), toys.cross_entropy, inputs="labels"), toys.blobs())
