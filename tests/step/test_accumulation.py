import jax
import jax.numpy as jnp
import numpy as np
import pytest

import elf
from tests import runs, toys

SGD = {"name": "sgd", "learning_rate": 1.0, "clip": None}


class Regression(elf.Task):
    """Squared errors `[B, T]`, with a weight for each token."""

    def init(self, key, batch):
        return {"params": {"w": jnp.array([0.5, -1.0, 2.0])}}

    def loss(self, variables, batch, context):
        return elf.Output((batch["x"] @ variables["params"]["w"] - batch["y"]) ** 2, batch["weight"])


@pytest.mark.parametrize(("parts", "devices"), [(1, 1), (4, 4)])
def test_accumulation_with_unequal_token_weights_equals_one_batch(tmp_path, parts, devices):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(32, 6, 3)), rng.normal(size=(32, 6))
    weight = (np.arange(6) < rng.integers(7, size=(32, 1))) * rng.uniform(0.5, 2, size=(32, 6))
    optimizer = SGD | {"learning_rate": 0.1}
    config = runs.config(
        steps=3,
        batch_size=32,
        accumulation={"steps": parts, "mode": "fused"},
        mesh={"data": devices},
        optimizer=optimizer,
    )
    config["log"]["every"] = 1
    state = elf.train(config, tmp_path, task=Regression(), train_data={"x": x, "y": y, "weight": weight})

    w = np.array([0.5, -1.0, 2.0])
    for record in runs.records(tmp_path):
        error = x @ w - y
        gradient = np.einsum("bt,btd->d", 2 * error * weight, x) / weight.sum()
        assert record["train/loss"] == pytest.approx((error**2 * weight).sum() / weight.sum(), rel=1e-5)
        assert record["train/grad_norm"] == pytest.approx(np.linalg.norm(gradient), rel=1e-5)
        w -= 0.1 * gradient
    np.testing.assert_allclose(state.params["w"], w, rtol=1e-5)


@pytest.mark.parametrize(("mode", "moved"), [("fused", -0.1), ("multisteps", 0.1)])
def test_fused_clips_the_mean_and_multisteps_clips_each_micro_gradient(tmp_path, mode, moved):
    data = {"x": np.array([[10, 0], [-0.5, 0.1], [-0.5, 0.1], [-0.5, 0.1]])}
    config = runs.config(
        steps=1, batch_size=4, accumulation={"steps": 4, "mode": mode}, optimizer={"learning_rate": 0.1}
    )
    state = elf.train(config, tmp_path, task=toys.Linear(), train_data=data)
    assert state.params["w"][0] == pytest.approx(moved, rel=1e-4)


@pytest.mark.parametrize("mode", ["fused", "multisteps"])
def test_the_schedule_the_log_and_the_average_all_count_updates(tmp_path, mode):
    config = runs.config(
        accumulation={"steps": 4, "mode": mode},
        optimizer=SGD | {"learning_rate": {"schedule": "linear", "base": 1.0}},
        ema={"decay": 0.5, "warmup": False},
        log=runs.log(1),
    )
    with pytest.warns(UserWarning, match="initial ones"):
        state = elf.train(config, tmp_path, task=toys.Linear(), train_data={"x": np.ones((8, 1))})
    rates, average = [1.0, 0.75, 0.5, 0.25], 0.0
    for w in -np.cumsum(rates):
        average = (average + w) / 2
    assert [(r["step"], r["train/learning_rate"]) for r in runs.records(tmp_path)] == list(enumerate(rates, 1))
    assert (state.step, state.params["w"][0], state.ema_params["ema"]["w"][0]) == (4, -2.5, average)


class Noisy(toys.Linear):
    def loss(self, variables, batch, context):
        noise = jax.vmap(lambda key: jax.random.normal(key, (2,)))(context.row_keys)
        return super().loss(variables, {"x": batch["x"] * noise}, context)


def test_a_rows_key_does_not_depend_on_accumulation_or_devices(tmp_path):
    def train(name, **keys):
        config = runs.config(batch_size=16, optimizer=SGD, **keys)
        return elf.train(config, tmp_path / name, task=Noisy(), train_data={"x": np.arange(40.0).reshape(20, 2)})

    plain, split = train("plain"), train("split", accumulation={"steps": 2, "mode": "fused"}, mesh={"data": 4})
    assert np.abs(plain.params["w"]).min() > 0.1
    np.testing.assert_allclose(split.params["w"], plain.params["w"], rtol=1e-5)


class Neighbours(toys.Linear):
    """Keeps the rows of each micro-batch, in turn."""

    row_group = 2

    def init(self, key, batch):
        return super().init(key, batch) | {"seen": {"rows": jnp.zeros(8)}}

    def loss(self, variables, batch, context):
        rows = jnp.concatenate([variables["seen"]["rows"][4:], batch["x"][:, 0]])
        return elf.Output(super().loss(variables, batch, context).loss, state={"seen": {"rows": rows}})


def test_group_j_of_rows_goes_to_micro_batch_j_mod_k(tmp_path):
    config = runs.config(steps=1, accumulation={"steps": 2, "mode": "fused"})
    state = elf.train(config, tmp_path, task=Neighbours(), train_data={"x": np.arange(8.0)[:, None]})
    batch = runs.order(np.arange(8), 8, seed=0)
    assert state.model_state["seen"]["rows"].tolist() == batch[[0, 1, 4, 5, 2, 3, 6, 7]].tolist()


def test_a_batch_that_cannot_be_split_is_refused_with_a_size_that_can(tmp_path):
    config = runs.config(batch_size=30, accumulation={"steps": 2}, mesh={"data": 4})
    with pytest.raises(elf.ConfigError, match=r"batch_size: 30 .* 2 micro-batches x 4 devices\. Use 32"):
        elf.train(config, tmp_path, task=toys.linen_task(), train_data=toys.blobs())
