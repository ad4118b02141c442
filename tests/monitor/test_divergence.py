"""A loss that blows up gets a warning that names the step, and a healthy one never does."""

import jax.numpy as jnp
import numpy as np
import pytest

import elf
from tests import runs, toys

STEPS = 300
RNG = np.random.default_rng(0)
FALLING = 0.01 + 2 * np.exp(-np.arange(STEPS) / 20)


class Scripted(toys.Linear):
    """Its loss at each step is given."""

    def __init__(self, losses):
        super().__init__()
        self.losses = np.float32(losses)

    def constants(self):
        return {"losses": self.losses}

    def loss(self, variables, batch, context):
        return elf.Output(jnp.full(len(batch["x"]), variables["constants"]["losses"][context.step]))


def train(workdir, losses, stop=None, **keys):
    return runs.train(runs.config(steps=STEPS, **keys), workdir, stop, Scripted(losses), toys.line())


def changed(losses, first_step, last_step, value):
    steps = np.arange(1, STEPS + 1)
    return np.where((first_step <= steps) & (steps <= last_step), value, losses)


@pytest.mark.parametrize(
    "losses",
    [changed(FALLING, 201, STEPS, 1e8), changed(FALLING, 201, STEPS, 2), changed(FALLING - 5, 201, STEPS, 1e4)],
    ids=["explosion", "back at the start", "negative loss"],
)
def test_a_divergence_is_named_and_the_checkpoint_before_it_is_kept(tmp_path, losses):
    with pytest.warns(UserWarning, match="diverged since step 201:.*checkpoint of step 200 is kept") as caught:
        train(tmp_path, losses, checkpoint={"every": 50, "keep": 1})
    assert (len(caught), runs.saved(tmp_path)) == (1, [200, STEPS])


def test_a_stop_changes_neither_the_verdict_nor_what_is_kept(tmp_path):
    losses, keys = changed(FALLING, 201, STEPS, 2), {"checkpoint": {"every": 100, "keep": 1}}
    train(tmp_path, losses, 230, **keys)
    for stop in (270, None):
        with pytest.warns(UserWarning, match="diverged since step 201"):
            train(tmp_path, losses, stop, **keys)
    assert runs.saved(tmp_path) == [200, STEPS]


@pytest.mark.parametrize(
    "losses",
    [
        changed(FALLING, 150, 151, 1e4),
        changed(FALLING, 100, 130, 3),
        changed(1e-6 * FALLING**6, 200, STEPS, 1e-9),
        RNG.lognormal(0, 1.5, STEPS),
        RNG.normal(size=STEPS),
        np.linspace(0.2, 0.7, STEPS),
    ],
    ids=["spike", "restart of the rate", "noise near zero", "heavy tail", "around zero", "a term that warms up"],
)
def test_a_healthy_loss_raises_no_alarm(tmp_path, losses):
    train(tmp_path, losses, checkpoint={"every": 100, "keep": 1})
    assert runs.saved(tmp_path) == [STEPS]


def test_a_rate_that_grows_too_large_is_caught(tmp_path):
    rate = {"schedule": "linear", "base": 0.01, "end": 2}
    config = runs.config(steps=80, optimizer={"name": "sgd", "learning_rate": rate, "clip": None})
    with pytest.warns(UserWarning, match=r"diverged since step \d+"):
        elf.train(config, tmp_path, task=toys.Fit(), train_data=toys.line())
