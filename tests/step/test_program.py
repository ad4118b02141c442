"""The compiled program: how often the loss is traced for it, and its loops and branches on each kind of device."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import elf
from tests import accelerators, runs, toys


class Counted(toys.Game):
    def __init__(self):
        self.traces = collections.Counter()

    def loss(self, variables, batch, context):
        self.traces[context.phase] += 1
        return super().loss(variables, batch, context)


@pytest.mark.parametrize(
    ("keys", "traces"),
    [
        ({"accumulation": {"steps": 2, "mode": "fused"}}, {None: 1}),
        ({"phases": [toys.PHASES[0], toys.PHASES[1] | {"every": 2}]}, {"critic": 1, "generator": 1}),
    ],
)
def test_a_run_traces_each_loss_once(tmp_path, keys, traces):
    task = Counted()
    elf.train(runs.config(**keys), tmp_path, task=task, train_data=toys.line())
    assert task.traces == traces


def test_each_shape_of_chunk_gets_one_program(tmp_path):
    task = Counted()
    learner = runs.job(runs.config(), tmp_path, task, toys.line()).learner

    def program(steps, rows):
        return learner.program({"x": np.ones((steps, rows, 4), "f"), "y": np.ones((steps, rows), "f")})

    assert program(2, 8) is program(2, 8) is not program(3, 8)
    assert task.traces[None] == 1
    assert program(2, 16) is program(2, 16) is not program(2, 8)
    assert task.traces[None] == 2


class Convolving(toys.Linear):
    def __init__(self, wrap):
        super().__init__()
        self.wrap = wrap

    def loss(self, variables, batch, context):
        convolve = self.wrap(lambda x: jax.lax.conv(x[:, None], jnp.ones((1, 1, 1)), (1,), "SAME")[:, 0])
        return super().loss(variables, {"x": convolve(batch["x"])}, context)


@pytest.mark.parametrize(
    ("platform", "task", "is_short", "loops", "branches"),
    [
        ("cpu", toys.Fit(), False, 2, True),
        ("cpu", Convolving(jax.jit), True, 0, True),
        ("cpu", Convolving(jax.checkpoint), True, 0, True),
        ("gpu", Convolving(jax.jit), True, 2, False),
        ("gpu", toys.Fit(), False, 1, False),
        ("tpu", toys.Fit(), False, 2, False),
    ],
)
def test_each_device_gets_only_the_loops_and_branches_that_are_fast_on_it(
    tmp_path, monkeypatch, platform, task, is_short, loops, branches
):
    """The two possible loops are over the steps and over the micro-batches."""
    accelerators.choose_as_on(platform, monkeypatch)
    monkeypatch.setattr("elf.trainer.step_program.SHORT_STEP_FLOPS", np.inf if is_short else 0)
    lowered = runs.lowered(runs.config(accumulation={"steps": 2, "mode": "fused"}), tmp_path, task, toys.line())
    # Random keys that nothing uses would have loops of their own, and compiling drops those.
    text = lowered.compile().as_text()
    assert (text.count(" while("), " conditional(" in text) == (loops, branches)
