import json

import numpy as np
import pytest

import elf
from elf.diagnostics import programs
from tests import runs, toys

pytestmark = pytest.mark.filterwarnings("ignore:step .* was skipped")
DATA = {"x": np.random.default_rng(0).normal(1, 0.1, size=(400, 2)).astype(np.float32)}


class Scripted(toys.Linear):
    """Its loss is about 5 and its gradient's norm about 1.4, but for the factors that it is given by step."""

    def __init__(self, loss=(), gradient=()):
        super().__init__()
        self.factors = np.ones((2, 401), np.float32)
        for row, factors in zip(self.factors, (dict(loss), dict(gradient)), strict=True):
            row[list(factors)] = list(factors.values())

    def constants(self):
        return {"factors": self.factors}  # So all scripts share one compiled program.

    def loss(self, variables, batch, context):
        of_loss, of_gradient = variables["constants"]["factors"][:, context.step + 1]
        return elf.Output(5 * of_loss * batch["x"][:, 0] + of_gradient * super().loss(variables, batch, context).loss)


def train(workdir, task, stop=None, steps=120, **guard):
    optimizer = {"name": "sgd", "learning_rate": 1e-7}
    config = runs.config(steps=steps, guard={"spike": 6, "divergence": False} | guard, optimizer=optimizer)
    return runs.train(config, workdir, stop, task, DATA)


@pytest.mark.parametrize(
    ("task", "skipped"),
    [
        (Scripted(loss={30: 3}, gradient={60: 3}), [30, 60]),
        (Scripted(loss={30: 1e6, 31: 2, 33: 2}), [30, 31, 33]),
        (Scripted(loss={2: 1e6, 4: 1e6, 6: 9}, gradient={2: 1e6, 4: 1e6, 6: 9}), [2, 4]),
        (Scripted(loss={1: 1e4, 3: 1e5, 5: 1e4, 8: 1e4, 12: 5e3, 40: 3}), [12, 40]),
        (Scripted(loss={1: 1e6, 4: 5e3}, gradient={1: 1e6, 4: 5e3}), [4]),
        (Scripted(loss={30: 0.1}), []),
        (Scripted(loss=dict.fromkeys(range(50, 121), 10) | {90: 30}), [*range(50, 60), 90]),
        (Scripted(loss={30: np.nan, 31: 3}), [30, 31]),
    ],
    ids=[
        "either",
        "one hides no other",
        "early",
        "nor many at the start",
        "nor the first step",
        "low",
        "a new level, and a spike above it",
        "after NaN",
    ],
)
def test_spikes_are_skipped_and_counted(tmp_path, task, skipped):
    train(tmp_path, task)
    assert list(runs.skipped(tmp_path)) == skipped
    assert runs.records(tmp_path)[-1]["train/skipped"] == len(skipped)


def test_rare_spikes_are_skipped_for_ever_and_frequent_ones_become_the_level(tmp_path):
    train(tmp_path / "rare", Scripted(loss=dict.fromkeys(range(20, 401, 20), 3)), steps=400)
    assert list(runs.skipped(tmp_path / "rare")) == list(range(20, 401, 20))
    train(tmp_path / "many", Scripted(loss=dict.fromkeys(range(20, 401, 5), 100)), steps=400)
    assert list(runs.skipped(tmp_path / "many")) == list(range(20, 401, 5))
    train(tmp_path / "frequent", Scripted(loss=dict.fromkeys(range(20, 401, 2), 3)), steps=400)
    assert max(runs.skipped(tmp_path / "frequent")) < 100


def test_a_resume_in_a_run_of_spikes_is_exact(tmp_path):
    task = Scripted(loss=dict.fromkeys(range(50, 121), 10) | {20: 3, 80: 30})
    calm = train(tmp_path / "calm", task)
    for stop in (15, 54):
        train(tmp_path / "stopped", task, stop)
        json.loads((tmp_path / f"stopped/checkpoints/{stop}/manifest/metadata").read_text(), parse_constant=pytest.fail)
    assert runs.bits(train(tmp_path / "stopped", task)) == runs.bits(calm)
    for read in (runs.records, runs.skipped):
        assert read(tmp_path / "stopped") == read(tmp_path / "calm")
    assert "a loss of 1" in runs.skipped(tmp_path / "calm")[20]


def test_looking_for_spikes_adds_few_kernels_to_a_step(tmp_path):
    """On a small model, starting them is the guard's whole cost."""

    def kernels(spike):
        lowered = runs.lowered(runs.config(guard={"spike": spike}), tmp_path, toys.Linear(), DATA)
        return sum(
            line.opcode == "fusion" for line in programs.parse_hlo(lowered.compile().as_text(), 1).instructions()
        )

    assert 0 < kernels(6) - kernels(None) <= 24


def test_a_spike_in_a_rare_phase_counts(tmp_path):
    class Spiking(toys.Game):
        def loss(self, variables, batch, context):
            output = super().loss(variables, batch, context)
            is_spike = (context.step == 59) & (context.phase == "generator")
            return elf.Output(output.loss + 100 * is_spike, state=output.state)

    phases = [toys.PHASES[0], toys.PHASES[1] | {"every": 3}]
    config = runs.config(steps=70, batch_size=64, guard={"spike": 6}, phases=phases)
    elf.train(config, tmp_path, task=Spiking(), train_data=toys.line())
    assert list(runs.skipped(tmp_path)) == [60] and "a generator loss of 10" in runs.skipped(tmp_path)[60]


@pytest.mark.filterwarnings("error:step .* was skipped")
def test_skip_steps_pass_over_their_data_without_stopping_the_run(tmp_path):
    guard = {"spike": None, "max_skipped": 0, "skip_steps": [[2, 4], [7, 7]]}
    states = [train(tmp_path, Scripted(loss={3: np.nan}), stop, steps=8, **guard) for stop in (1, 4, None)]
    first, fourth, last = (runs.bits((state.params, state.opt_state, state.ema_params)) for state in states)
    assert first == fourth != last and runs.records(tmp_path)[-1]["train/skipped"] == 4


@pytest.mark.parametrize(
    ("guard", "message"),
    [
        ({"skip_steps": [[4, 2]]}, r"guard.skip_steps.0: \[4, 2\] is not a range"),
        ({"skip_steps": [3, 4]}, r"guard.skip_steps.0: 3 is not valid"),
        ({"skip_steps": [[0, 4]]}, r"guard.skip_steps.0.0: 0 is not valid"),
        ({"spike": 6, "max_skipped": 0}, r"guard.max_skipped: it is 0, so guard.spike could skip no step"),
    ],
)
def test_a_guard_that_cannot_work_is_refused(guard, message):
    with pytest.raises(elf.ConfigError, match=message):
        runs.checked(runs.config(guard=guard))


def test_the_worst_step_of_each_window_is_named_across_a_stop(tmp_path):
    for stop in (30, None):
        train(tmp_path, Scripted(loss={17: 100, 51: 3, 119: 2}), stop, spike=None)
    records = runs.records(tmp_path)
    assert [record["train/loss_max_step"] for record in records] == [17, 51, 119]
    assert [record["train/loss_max"] for record in records] == pytest.approx([500, 15, 10], rel=0.1)
