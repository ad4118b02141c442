"""A run fails if its loss blows up or many of its steps are not finite, and a healthy one never does."""

import jax.numpy as jnp
import numpy as np
import pytest

import elf
from elf.monitor.divergence import Divergence
from tests import runs, toys

pytestmark = pytest.mark.filterwarnings("ignore:step .* was skipped")
DIVERGED = pytest.mark.filterwarnings("ignore:the loss has diverged")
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
    return runs.train(runs.config(steps=len(losses), **keys), workdir, stop, Scripted(losses), toys.line())


def changed(losses, first_step, last_step, value):
    steps = np.arange(1, len(losses) + 1)
    return np.where((first_step <= steps) & (steps <= last_step), value, losses)


def failure(workdir, losses, stop=None, **keys):
    with pytest.raises(elf.RunError) as caught:
        train(workdir, losses, stop, **keys)
    return str(caught.value).replace(str(workdir), "")


def detect(losses):
    """Whether the detector has raised an alarm at any step, and the step of a rise that would fail the run."""
    detector, has_alarmed = Divergence(), False
    for step, loss in enumerate(losses, 1):
        detector.add(step, [loss], 8, may_rebound=False)
        has_alarmed |= bool(detector.diverged_at)
    return has_alarmed, detector.bad_since(may_rebound=False)


@pytest.mark.parametrize(("losses", "value"), [(FALLING, 1e8), (FALLING, 2), (FALLING - 5, 1e4)])
def test_an_explosion_a_return_to_the_start_and_the_rise_of_a_negative_loss_are_detected(losses, value):
    assert detect(changed(losses, 211, STEPS, value)) == (True, 211)


@DIVERGED
@pytest.mark.parametrize(
    "losses",
    [changed(FALLING, 211, STEPS, 1e8), changed(FALLING, 211, STEPS, 50)[:220]],
    ids=["explosion", "just before the end"],
)
def test_a_diverged_run_fails_and_keeps_the_checkpoint_before_the_rise(tmp_path, losses):
    message = failure(tmp_path, losses, checkpoint={"every": 50, "keep": 1})
    assert "since step 211" in message and "last good step is 209, and the checkpoint of step 200 is kept" in message
    assert runs.saved(tmp_path) == [200, len(losses)]


@DIVERGED
def test_a_rate_that_is_too_large_fails_the_run_and_the_step_that_it_names_has_good_weights(tmp_path):
    rate = {"schedule": "piecewise", "base": 0.05, "at": {60: 1e4}}
    optimizer = {"name": "sgd", "learning_rate": rate, "clip": None}
    config = runs.config(steps=64, optimizer=optimizer, checkpoint={"every": 2, "keep": 1})
    data = toys.line()
    data["y"] += RNG.normal(0, 0.1, 64).astype(np.float32)
    with pytest.raises(elf.RunError, match="last good step is 60, and the checkpoint of step 60 is kept"):
        elf.train(config, tmp_path, task=toys.Fit(), train_data=data)
    np.testing.assert_allclose(elf.load(tmp_path, step=60, weights="raw")["params"]["w"], [1, -2, 3, 0.5], atol=0.5)


@DIVERGED
@pytest.mark.parametrize(
    ("losses", "verdict", "meant"),
    [
        (changed(FALLING, 211, STEPS, 2), "has not recovered by step 300", {"divergence": False}),
        (changed(np.ones(1500), 211, 1500, 1e3), "has not recovered by step 1300", {"divergence": False}),
        (np.r_[np.ones(200), np.tile([1, 1, np.nan], 40)], "step 236: 12 of the last 236 steps", {"max_skipped": 50}),
        (changed(FALLING, 290, STEPS, np.nan), "step 300: more than guard.max_skipped (10)", {"max_skipped": 11}),
    ],
    ids=["diverged at the end", "diverged for long", "a third is NaN", "NaN up to the last step"],
)
def test_neither_restarts_nor_logging_change_a_failure_and_only_a_setting_lifts_it(tmp_path, losses, verdict, meant):
    message = failure(tmp_path / "calm", losses)
    assert verdict in message
    keys = {"log": {"every": 70, "tensorboard": False, "report": False}}
    train(tmp_path / "stopped", losses, 230, **keys)
    assert failure(tmp_path / "stopped", losses, **keys) == message
    saved = runs.saved(tmp_path / "stopped")
    assert failure(tmp_path / "stopped", losses) == message and runs.saved(tmp_path / "stopped") == saved
    assert train(tmp_path / "stopped", losses, guard=meant).step == len(losses)


@pytest.mark.parametrize(
    ("losses", "verdict"),
    [(np.tile([1, np.nan], 8), "8 of the last 16 steps"), (np.full(3, np.nan), "every step was skipped")],
)
def test_a_short_run_with_many_skipped_steps_fails_at_its_end(tmp_path, losses, verdict):
    assert verdict in failure(tmp_path, losses)


@pytest.mark.parametrize(
    "losses",
    [
        pytest.param(changed(FALLING, 100, 130, 3), id="restart of the learning rate"),
        pytest.param(changed(1e-6 * FALLING**6, 200, STEPS, 1e-9), id="noise near zero"),
        pytest.param(RNG.lognormal(0, 1.5, STEPS), id="heavy tail"),
        pytest.param(np.r_[1e-3, -1e-3, 0, 0, RNG.normal(0, 30, STEPS)], id="around zero"),
        pytest.param(-np.sin(np.linspace(0, 4, STEPS)), id="negative and back"),
        pytest.param(np.linspace(1e-9, 0.7, STEPS), id="a term that warms up"),
    ],
)
def test_a_healthy_loss_raises_no_alarm(losses):
    assert detect(losses) == (False, None)


@pytest.mark.parametrize(
    "losses",
    [changed(FALLING, 150, 151, 1e4), [1, 1, np.nan, 1], np.tile(changed(np.ones(25), 9, 9, np.nan), 48)],
    ids=["spike", "one NaN", "4% NaN"],
)
def test_a_run_succeeds_despite_a_spike_or_a_few_skipped_steps(tmp_path, losses):
    train(tmp_path, losses, checkpoint={"every": 100, "keep": 1})
    assert runs.saved(tmp_path) == [len(losses)]


def test_a_run_that_recovers_just_before_its_end_succeeds(tmp_path):
    with pytest.warns(elf.ElfWarning, match="diverged since step 270: .* fails unless it recovers"):
        train(tmp_path, changed(FALLING, 270, 280, 1e6)[:290], checkpoint={"every": 100, "keep": 1})
    assert runs.saved(tmp_path) == [290]


def rows_of(value):
    return {"x": np.full((64, 1), value, np.float32)}


def easy():
    return rows_of(1)


def hard():
    return rows_of(1000)


class Scaled(Scripted):
    def loss(self, variables, batch, context):
        return elf.Output(super().loss(variables, batch, context).loss * batch["x"][:, 0])


@DIVERGED
def test_a_mixture_may_shift_to_a_harder_source_and_still_fails_if_it_diverges(tmp_path):
    sources = [
        {
            "source": f"python:{__name__}:{name}",
            "name": name,
            "weight": {"schedule": "piecewise", "base": a, "at": {50: b}},
        }
        for name, a, b in (("easy", 1, 0.1), ("hard", 1e-9, 1))
    ]
    config = runs.config(steps=STEPS, data={"train": sources})
    elf.train(config, tmp_path / "healthy", task=Scaled(FALLING))
    assert runs.records(tmp_path / "healthy")[-1]["train/loss"] > 4 * FALLING[0]
    with pytest.raises(elf.RunError, match="diverged since step 251"):
        elf.train(config, tmp_path / "diverged", task=Scaled(changed(FALLING, 251, STEPS, 100)))
