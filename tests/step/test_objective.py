import jax
import jax.numpy as jnp
import numpy as np
import pytest

import elf
from tests import runs, toys

ONES = {"x": np.ones((8, 1))}


class Custom(toys.Linear):
    def __init__(self, output):
        super().__init__(start=1.0)
        self.output = output

    def loss(self, variables, batch, context):
        return self.output(super().loss(variables, batch, context).loss, batch, context)


def test_metrics_are_weighted_means_or_sums_and_what_has_no_weight_adds_nothing(tmp_path):
    values = np.arange(16.0).reshape(8, 2)
    values[0] = np.nan

    def output(loss, batch, context):
        metrics = {
            "tokens": batch["values"],
            "rows": batch["values"][:, 0],
            "own": (batch["weight"], batch["weight"] > 5),
            "count": elf.metrics.Sum(batch["weight"]),
        }
        return elf.Output(loss[:, None] + batch["values"], batch["weight"], metrics=metrics)

    data = ONES | {"values": values, "weight": np.arange(8)}
    elf.train(runs.config(steps=1), tmp_path, task=Custom(output), train_data=data)
    (record,) = runs.records(tmp_path)
    tokens = np.average(values[1:].mean(1), weights=range(1, 8))
    found = [record[f"train/{name}"] for name in ("loss", "tokens", "rows", "own", "count", "skipped")]
    assert found == pytest.approx([1 + tokens, tokens, tokens - 0.5, 6.5, 28, 0])


def test_counts_past_2_to_the_24_and_bfloat16_metrics_are_exact(tmp_path):
    def output(loss, batch, context):
        metrics = {
            "count": elf.metrics.Sum(jnp.full(8, 2**30 + 1)),
            "ones": elf.metrics.Sum(jnp.ones((8, 125), jnp.bfloat16)),
            "mean": jnp.ones((8, 125), jnp.bfloat16),
        }
        return elf.Output(loss, metrics=metrics)

    elf.train(runs.config(steps=3), tmp_path, task=Custom(output), train_data=ONES)
    (record,) = runs.records(tmp_path)
    assert (record["train/count"], record["train/ones"], record["train/mean"]) == (24 * (2**30 + 1), 3000, 1)


def test_the_weight_gets_no_gradient(tmp_path):
    config = runs.config(steps=1, optimizer={"name": "sgd", "learning_rate": 1, "clip": None})
    task = Custom(lambda loss, batch, context: elf.Output(loss, loss))
    state = elf.train(config, tmp_path, task=task, train_data={"x": np.tile([[1.0], [3.0]], (4, 1))})
    assert state.params["w"][0] == pytest.approx(1 - 10 / 4)


def test_the_context_tells_the_step_and_gives_fresh_keys(tmp_path):
    def output(loss, batch, context):
        seen = {"at": context.step, "progress": context.progress, "key": jax.random.uniform(context.key)}
        return elf.Output(loss, metrics=seen | {"train": float(context.train)})

    config = runs.config(log=runs.log(1))
    elf.train(config, tmp_path, task=Custom(output), train_data=ONES, eval_data=ONES)
    log = runs.records(tmp_path)
    assert [(r["train/at"], r["train/progress"], r["train/train"]) for r in log] == [(t, t / 4, 1) for t in range(4)]
    assert len({r["train/key"] for r in log}) == 4
    assert (log[-1]["eval/raw/at"], log[-1]["eval/raw/train"]) == (4, 0)


class WithConstants(toys.Linear):
    def constants(self):
        return {"scale": np.float32(2), "ids": np.arange(3)}

    def loss(self, variables, batch, context):
        self.types = jax.tree.map(lambda x: x.dtype, variables), context.dtype
        return elf.Output(variables["constants"]["scale"] * super().loss(variables, batch, context).loss)


def test_bfloat16_casts_what_the_loss_sees_and_constants_are_neither_trained_nor_saved(tmp_path):
    task, config = WithConstants(start=1.0), runs.config(steps=1, precision="bfloat16")
    config["optimizer"] = {"name": "sgd", "learning_rate": 1e-4, "clip": None}
    state = elf.train(config, tmp_path, task=task, train_data=ONES)
    half = jnp.bfloat16
    assert task.types == ({"params": {"w": half}, "constants": {"scale": half, "ids": jnp.int32}}, half)
    assert state.params["w"][0] == pytest.approx(0.9998)  # which bfloat16 cannot hold
    assert list(elf.load(tmp_path)) == ["params"]


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (lambda loss: loss, "must return elf.Output"),
        (lambda loss: elf.Output(loss.mean()), "Leave out the mean"),
        (lambda loss: elf.Output(loss, jnp.ones((8, 3))), "more axes"),
        (lambda loss: elf.Output(loss, jnp.ones(3)), "do not fit 8 rows"),
        (lambda loss: elf.Output(loss, metrics={"loss": loss}), "another name"),
        (lambda loss: elf.Output(loss, metrics={"loss_max": loss}), "another name"),
        (lambda loss: elf.Output(loss, metrics={"n": elf.metrics.Sum(1)}), "each of the batch's 8 rows"),
        (lambda loss: elf.Output(loss, state={"batch_stats": {}}), "not a collection"),
    ],
)
def test_a_wrong_output_is_named_before_the_run_directory_is_made(tmp_path, output, message):
    with pytest.raises(elf.ConfigError, match=message):
        elf.train(runs.config(), tmp_path / "run", task=Custom(lambda loss, *_: output(loss)), train_data=ONES)
    assert not (tmp_path / "run").exists()
