import jax
import jax.numpy as jnp
import numpy as np
import pytest

import elf
from elf import RunError
from tests import accelerators, runs, toys


def spoiled(when, how):
    """A network with BatchNorm, whose batch goes bad at the steps (from 0) that `when` picks."""

    def preprocess(batch, context):
        bad = when(context.step)
        x = jnp.where(bad & (how == "nan input"), jnp.nan, batch["x"])
        return batch | {"x": x, "bad": bad}

    def loss(logits, batch):
        losses, bad = toys.cross_entropy(logits, batch).loss, batch["bad"]
        if how == "nan gradient":  # the loss itself stays finite
            losses += jnp.sqrt(0 * losses + jnp.where(bad, 0, 1))
        losses += jnp.where(bad & (how == "infinite loss"), jnp.inf, 0)
        return elf.Output(losses, jnp.where(bad & (how == "no weight"), 0, jnp.ones(len(losses))))

    return elf.FlaxTask(toys.LinenNet(), loss, inputs="x", preprocess=preprocess)


def learned(state):
    return runs.bits([state.params, state.opt_state, state.model_state, state.ema_params, state.ema_state])


@pytest.mark.parametrize(
    ("how", "mode"),
    [("nan gradient", "multisteps"), ("infinite loss", "fused"), ("no weight", "fused")],
)
def test_a_bad_step_is_counted_and_leaves_the_state_bit_for_bit(tmp_path, how, mode):
    config = runs.config(
        optimizer={"weight_decay": 0.1},
        accumulation={"steps": 2, "mode": mode},
        log=runs.log(1),
    )
    with (
        pytest.warns(UserWarning, match="step 3 was skipped"),
        elf.iterate(config, tmp_path, task=spoiled(lambda step: step == 2, how), train_data=toys.blobs()) as run,
    ):
        first, second, third, fourth = (learned(record.state) for record in run)
    assert first != second == third != fourth
    log = runs.records(tmp_path)
    assert [r["train/skipped"] for r in log] == [0, 0, 1, 1]
    assert [r["train/loss"] is None for r in log] == [False, False, True, False]


@pytest.mark.filterwarnings("ignore:step 3 was skipped")
def test_an_accelerator_skips_a_bad_step_and_makes_the_same_run(tmp_path, monkeypatch):
    platform, mode = "gpu", "multisteps"
    config = runs.config(optimizer={"name": "muon"}, accumulation={"steps": 2, "mode": mode})
    config["log"]["every"] = 1
    arguments = {"task": spoiled(lambda step: step == 2, "nan input"), "train_data": toys.blobs()}
    branching = elf.train(config, tmp_path / "cpu", **arguments)
    accelerators.choose_as_on(platform, monkeypatch)
    monkeypatch.setattr("elf.trainer.step_program.SHORT_STEP_FLOPS", 0)  # A GPU then makes one step in each call.
    with elf.iterate(config, tmp_path / platform, **arguments) as run:
        first, second, third, fourth = (learned(record.state) for record in run)
    assert first != second == third != fourth
    assert [record["train/skipped"] for record in runs.records(tmp_path / platform)] == [0, 0, 1, 1]
    kernel = elf.load(tmp_path / platform, weights="raw")["params"]["hidden"]["kernel"]
    np.testing.assert_allclose(kernel, branching.params["hidden"]["kernel"], atol=1e-6)


@pytest.mark.filterwarnings("ignore:step [6-9] was skipped")
def test_too_many_bad_steps_in_a_row_stop_the_run_with_its_last_good_state(tmp_path, monkeypatch):
    accelerators.choose_as_on("gpu", monkeypatch)  # There no branch skips the update. Other tests halt on a CPU.
    config, data = runs.config(steps=200, guard={"max_skipped": 3}), toys.blobs()
    with pytest.raises(RunError, match=r"step 9: more than guard.max_skipped \(3\)"):
        elf.train(config, tmp_path / "bad", task=spoiled(lambda step: step >= 5, "nan input"), train_data=data)
    good = elf.train(
        config | {"steps": 5}, tmp_path / "good", task=spoiled(lambda step: step >= 5, "nan input"), train_data=data
    )
    assert runs.bits(elf.load(tmp_path / "bad", weights="raw")["params"]) == runs.bits(good.params)

    given = {"task": spoiled(lambda step: step < 0, "nan input"), "train_data": data}
    with pytest.raises(RunError, match="After mending the task, give --accept_changes"):
        elf.train(config, tmp_path / "bad", **given)
    mended = elf.train(config, tmp_path / "bad", accept_changes=True, **given)
    assert (mended.step, runs.records(tmp_path / "bad")[-1]["train/skipped"]) == (200, 4)


@pytest.mark.filterwarnings("ignore:step .* was skipped")
def test_a_few_bad_steps_that_are_not_in_a_row_do_not_stop_the_run(tmp_path):
    config = runs.config(steps=8, guard={"max_skipped": 1})
    elf.train(config, tmp_path, task=spoiled(lambda step: step % 2 == 0, "nan input"), train_data=toys.blobs())
    (record,) = runs.records(tmp_path)
    assert record["train/skipped"] == 4
    assert np.isfinite(record["train/loss"])


class Masked(toys.Linear):
    def init(self, key, batch):
        return super().init(key, batch) | {"buffers": {"mask": jnp.array([0, -jnp.inf])}}


def test_a_mask_of_infinities_in_the_models_state_is_no_bad_step(tmp_path):
    elf.train(runs.config(), tmp_path, task=Masked(), train_data=toys.blobs())
    assert runs.records(tmp_path)[-1]["train/skipped"] == 0
    assert elf.load(tmp_path, weights="ema")["buffers"]["mask"].tolist() == [0, -np.inf]


class Raising(toys.Linear):
    def loss(self, variables, batch, context):
        jax.debug.callback(lambda step: 1 / int(step - 6), context.step)
        return super().loss(variables, batch, context)


def test_an_error_on_the_device_names_its_steps_and_keeps_the_last_checkpoint(tmp_path):
    with pytest.raises(Exception, match="division by zero") as caught:
        elf.train(runs.config(steps=9, checkpoint={"every": 5}), tmp_path, task=Raising(), train_data=toys.blobs())
    assert "while running step" in caught.value.__notes__[-1]
    assert runs.saved(tmp_path) == [5]
