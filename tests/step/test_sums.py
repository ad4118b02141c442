"""Long sums of 16-bit numbers are done in float32, in any task."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

import elf
from elf.step import rewriting
from tests import accelerators, runs, toys

COUNT = 1024  # Added one by one in bfloat16, ones would stop at 256.


def in_a_loop(step, *, remat=False):
    def total(w):
        def turn(x, _):
            return x + step(w).astype(jnp.float32), None

        return jax.lax.scan(jax.checkpoint(turn) if remat else turn, 0.0, length=COUNT)[0]

    return total


def per_device(function, w):
    replicated = jax.sharding.PartitionSpec()
    return jax.shard_map(function, in_specs=replicated, out_specs=replicated)(w)


# Each uses its weight COUNT times.
USES = {
    "lookups": lambda w: w[jnp.zeros(COUNT, int)],
    "a bias": lambda w: jnp.zeros(COUNT, w.dtype) + w,
    "running sums": lambda w: jnp.cumsum(jnp.pad(w, (0, COUNT - 1))),
    "average pooling": lambda w: COUNT * linen.avg_pool(w[:, None], (COUNT,), padding=[(COUNT - 1,) * 2]),
    "max pooling": lambda w: linen.max_pool(w[:, None], (COUNT,), padding=[(COUNT - 1,) * 2]),
    "a loop": in_a_loop(lambda w: w[0]),
    "a loop that is computed again": in_a_loop(lambda w: w[0], remat=True),
    "a loop that uses it twice": in_a_loop(lambda w: (w[0] + w.sum()) / 2),
    "a loop in a shard_map": lambda w: per_device(in_a_loop(lambda w: w[0]), w),
    "lookups in a branch": lambda w: jax.lax.cond(
        w[0] > 0, lambda: w[jnp.zeros(COUNT, int)], lambda: jnp.zeros(COUNT, w.dtype)
    ),
}


class Uses(elf.Task):
    def __init__(self, use):
        self.use = use

    def init(self, key, batch):
        return {"params": {"w": jnp.ones(1)}}

    def loss(self, variables, batch, context):
        total = self.use(variables["params"]["w"]).astype(jnp.float32).sum()
        return elf.Output(jnp.full(len(batch["x"]), total))


def narrow_sums(text):
    """The lines of a lowered program that add up 16-bit numbers in a scatter, a reduction or a window."""
    regions = re.findall(r"stablehlo.add %arg\d+, %arg\d+ : tensor<b?f16>", text)
    return regions + re.findall(r"applies stablehlo.add across .*b?f16>", text)


def test_a_weight_that_is_used_many_times_gets_its_whole_gradient(tmp_path):
    class AllUses(elf.Task):
        def init(self, key, batch):
            return {"params": dict.fromkeys(USES, jnp.ones(1))}

        def loss(self, variables, batch, context):
            total = sum(use(variables["params"][kind]).astype(jnp.float32).sum() for kind, use in USES.items())
            return elf.Output(jnp.full(len(batch["x"]), total))

    config = runs.config(steps=1, precision="bfloat16", optimizer={"name": "sgd", "learning_rate": 1, "clip": None})
    assert not narrow_sums(runs.lowered(config, tmp_path, AllUses(), toys.blobs()).as_text())
    assert elf.train(config, tmp_path, task=AllUses(), train_data=toys.blobs()).params == dict.fromkeys(USES, 1 - COUNT)


def test_the_check_for_narrow_sums_can_fail():
    for kind in ("lookups", "a bias", "max pooling"):
        gradient = jax.grad(lambda w, kind=kind: USES[kind](w).astype(jnp.float32).sum())
        assert narrow_sums(jax.jit(gradient).lower(jnp.ones(1, jnp.bfloat16)).as_text())


def test_a_sum_in_the_forward_pass_is_whole_in_an_evaluation_too(tmp_path):
    task = Uses(lambda w: jax.ops.segment_sum(jnp.ones(4096, jnp.float16), jnp.zeros(4096, int), 1) + 0 * w)
    elf.train(runs.config(steps=1), tmp_path, task=task, train_data=toys.blobs(), eval_data=toys.blobs())
    assert runs.records(tmp_path)[-1]["eval/raw/loss"] == 4096  # One by one, float16 would stop at 2,048.


def test_a_value_that_a_loop_also_reads_keeps_its_type_and_its_gradient(tmp_path):
    def stays_at_one(w):
        return jax.lax.scan(lambda x, _: (x * x + x - 1, None), w, length=9)[0]

    config = runs.config(steps=1, precision="bfloat16", optimizer={"name": "sgd", "learning_rate": 1, "clip": None})
    assert elf.train(config, tmp_path, task=Uses(stays_at_one), train_data=toys.blobs()).params["w"] == pytest.approx(
        1 - 3**9, rel=0.02
    )


def test_a_plain_model_with_a_gpus_choices_on_a_mesh_is_the_float32_run(tmp_path, monkeypatch):
    given = {"task": toys.every_sum_task(), "train_data": toys.sentences()}
    config = runs.config(steps=1, batch_size=64, optimizer={"name": "sgd", "learning_rate": 1, "clip": None})
    plain = elf.train(config, tmp_path / "plain", **given)
    accelerators.run_as_on("gpu", monkeypatch)
    config |= {"precision": "bfloat16", "mesh": {"data": 2, "fsdp": 2}, "accumulation": {"steps": 2, "mode": "fused"}}
    narrow = elf.train(config, tmp_path / "narrow", **given)
    assert runs.distance(plain.params, narrow.params) < 0.03 * runs.records(tmp_path / "plain")[0]["train/grad_norm"]


@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [
        ((2, 2), (2, 2), "VALID"),
        ((3, 3), (2, 2), "SAME"),
        ((3, 2), (1, 1), "SAME"),
        ((2, 2), (3, 4), "VALID"),
        ((3, 3), (2, 2), [(1, 1), (2, 0)]),
    ],
)
def test_a_gpus_gradient_of_max_pooling_is_jaxs_own_even_with_ties(window, strides, padding):
    images = np.random.default_rng(0).integers(-3, 0, size=(2, 9, 10, 3)).astype(np.float32)

    def gradient(images):
        pooled, pull_back = jax.vjp(lambda x: linen.max_pool(x, window, strides, padding), images)
        return pull_back(jnp.arange(pooled.size, dtype=pooled.dtype).reshape(pooled.shape))

    rewritten = jax.jit(lambda x: rewriting.call_rewritten(rewriting.max_pool_without_scatter, gradient, x))
    assert "scatter" not in str(rewritten.trace(images).jaxpr)
    np.testing.assert_array_equal(rewritten(images), gradient(images))
