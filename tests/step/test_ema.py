import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import elf
from tests import runs, toys

SGD = {"name": "sgd", "learning_rate": 1.0, "clip": None}


def test_each_average_follows_its_closed_form_with_warm_up(tmp_path):
    decays = [0.5, 0.99, {"schedule": "linear", "base": 0.1, "end": 0.7}]
    config = runs.config(steps=30, optimizer=SGD, ema={"decay": decays})
    state = elf.train(config, tmp_path, task=toys.Linear(start=3.0), train_data={"x": np.ones((8, 1))})
    for name, decay in [("ema", lambda t: 0.5), ("ema2", lambda t: 0.99), ("ema3", lambda t: 0.1 + 0.02 * (t - 1))]:
        average = 3.0
        for t in range(1, 31):
            d = min(decay(t), (1 + t) / (10 + t))
            average = d * average + (1 - d) * (3 - t)
        assert state.ema_params[name]["w"][0] == pytest.approx(average, rel=1e-5)
        assert elf.load(tmp_path, weights=name)["params"]["w"][0] == state.ema_params[name]["w"][0]


def test_a_slow_average_of_bfloat16_weights_still_moves():
    state = elf.TrainState.create(params={"w": jnp.ones((), jnp.bfloat16)}, tx=optax.sgd(0.0), ema_decay=0.9999)
    state = state.replace(params={"w": jnp.full((), 2, jnp.bfloat16)})
    state = jax.lax.fori_loop(0, 10_000, lambda _, s: s.apply_gradients(grads=s.params), state)
    assert state.params["w"].dtype == jnp.bfloat16
    assert state.ema_params["ema"]["w"] == pytest.approx(1.632, abs=1e-3)


def test_an_average_that_stays_mostly_initial_gets_a_warning(tmp_path):
    config = runs.config(steps=100, ema={"decay": 0.9999, "warmup": False})
    with pytest.warns(UserWarning, match="`ema` will still be 99% the initial ones"):
        elf.train(config, tmp_path, task=toys.Linear(), train_data={"x": np.ones((8, 1))})


def test_the_average_covers_batch_statistics(tmp_path):
    config = runs.config(log=runs.log(1), ema={"decay": 0.1})
    average = np.zeros(8)
    with elf.iterate(config, tmp_path, task=toys.linen_task(), train_data=toys.blobs()) as run:
        for record in run:
            average = 0.1 * average + 0.9 * np.array(record.state.model_state["batch_stats"]["norm"]["mean"])
    assert np.abs(average).max() > 1e-3
    np.testing.assert_allclose(elf.load(tmp_path)["batch_stats"]["norm"]["mean"], average, rtol=1e-5)


def test_a_train_state_alone_can_be_donated_and_keeps_its_average():
    state = elf.TrainState.create(params={"w": jnp.zeros(2)}, tx=optax.sgd(1.0), ema_decay=[0.5, 0.9])
    step = jax.jit(lambda s: s.apply_gradients(grads={"w": jnp.ones(2)}), donate_argnums=0)
    state = step(step(state))
    assert (state.step, state.params["w"][0], state.ema_params["ema"]["w"][0]) == (2, -2, -1.25)
    assert state.ema_params["ema2"]["w"][0] == pytest.approx(-0.29)


def test_without_an_average_the_raw_weights_are_evaluated_and_loaded(tmp_path):
    data = {"x": np.ones((8, 1))}
    state = elf.train(runs.config(ema=None), tmp_path, task=toys.Linear(), train_data=data, eval_data=data)
    assert state.ema_params == {}
    assert [name for name in runs.records(tmp_path)[-1] if name.startswith("eval")] == [
        "eval/raw/loss",
        "eval/examples",
    ]
    assert elf.load(tmp_path)["params"]["w"] == state.params["w"]


class Student(toys.Linear):
    def loss(self, variables, batch, context):
        gap = variables["params"]["w"] - context.ema["ema"]["params"]["w"]
        return elf.Output((batch["x"] * (gap**2 / 2 + variables["params"]["w"])).sum(-1))


def test_the_average_serves_as_a_teacher_without_a_gradient(tmp_path):
    config = runs.config(steps=2, optimizer=SGD, ema={"decay": 0.1})
    state = elf.train(config, tmp_path, task=Student(), train_data={"x": np.ones((8, 1))})
    assert state.params["w"][0] == pytest.approx(-1 - (1 + (-1 + 0.9)))
