"""A value reaches the loss as it is, or the run is refused, naming its field."""

import functools

import jax
import numpy as np
import pytest

import elf
from elf.rundir import manifest
from elf.trainer import build
from tests import runs, toys

ROWS = np.arange(64)
LAST = ROWS == 63


class Reading(toys.Linear):
    """It reads the field in training, in evaluation, or in neither."""

    def __init__(self, when=(True, False)):
        self.when, self.start = when, np.float32(0)

    def loss(self, variables, batch, context):
        # The whole batch goes into a call, which need not read all of it.
        field = jax.jit(lambda batch: batch["extra"]["field"] if context.train in self.when else batch["x"][:, 0])(
            batch
        )
        return elf.Output(super().loss(variables, batch, context).loss, metrics={"is_set": field != 0})

    def predict(self, variables, batch, context):
        return {"field": batch["extra"]["field"]}


def rows(values):
    """They are read one at a time, so that no check sees them all at the start."""
    return [{"x": np.ones(1, np.float32), "extra": {"field": value}} for value in values]


def train(workdir, values, evaluated=None, task=None, stop=None):
    """Sees every row once. With this seed, the last one is not in the first batch."""
    eval_data = None if evaluated is None else rows(evaluated)
    runs.train(runs.config(steps=8), workdir, stop, task or Reading(), rows(values), eval_data)


@pytest.mark.parametrize(
    ("values", "change"),
    [
        (np.where(LAST, 3_000_000_000, ROWS), "3000000000 becomes -1294967296"),
        (np.where(LAST, 2**32 + 1, ROWS).astype(np.uint64), "4294967297 becomes 1"),
        (np.where(LAST, 1.7e9 + 30, 0), "1700000030.0 becomes 1700000000"),
        (np.where(LAST, 1e300, 0), "becomes inf"),
        (1 + 1e-9 * ROWS, "becomes 1.0"),
    ],
)
def test_a_value_that_32_bits_change_is_refused_in_whichever_batch_it_comes(tmp_path, values, change):
    with pytest.raises(elf.ConfigError, match=f"'extra/field' .*{change}"):
        train(tmp_path, values)


def test_starting_again_does_not_get_past_it(tmp_path):
    for _ in range(2):
        with pytest.raises(elf.ConfigError, match="wrap around"):
            train(tmp_path, np.where(LAST, 2**31, ROWS))


def test_arrays_are_checked_whole_before_the_first_step(tmp_path):
    data = {"x": np.ones((64, 1), np.float32), "extra": {"field": np.where(LAST, 2**31, ROWS)}}
    with pytest.raises(elf.ConfigError, match="wrap around"):
        elf.train(runs.config(steps=8), tmp_path, task=Reading(), train_data=data)
    assert not runs.saved(tmp_path)


def test_a_field_that_is_not_read_is_no_reason_to_refuse(tmp_path):
    train(tmp_path / "never", ROWS + 2**40, evaluated=np.full(64, 1e300), task=Reading(when=()))
    train(tmp_path / "in training", ROWS, evaluated=ROWS + 2**40, task=Reading(when=[True]))


def test_evaluation_and_prediction_are_checked_too(tmp_path):
    too_large = np.where(LAST, 2**31, ROWS)
    with pytest.raises(elf.ConfigError, match=r"'extra/field' .*wrap around"):
        train(tmp_path, ROWS, evaluated=too_large, task=Reading(when=[False]))
    with pytest.raises(elf.ConfigError, match=r"'extra/field' .*wrap around"):
        elf.predict(tmp_path, rows(too_large), task=Reading())


def test_a_run_that_began_without_the_check_goes_on_with_a_warning(tmp_path, monkeypatch):
    values = np.where(LAST, 2**31, ROWS)
    with monkeypatch.context() as patch:
        patch.setattr(build, "RunInfo", functools.partial(manifest.RunInfo, is_strict=False))
        train(tmp_path, values, stop=1)
    with pytest.warns(elf.ElfWarning, match="wrap around"):
        train(tmp_path, values)
    assert runs.saved(tmp_path)[-1] == 8


@pytest.mark.parametrize(
    "values",
    [
        np.where(LAST, 2**31 - 1, -(2**31)),
        np.random.default_rng(0).normal(size=64) * 1e5,
        np.resize([0.1, np.nan, -np.inf, -1e30, 1e-60], 64),
        np.resize([0.3, 0.1 + 0.2], 64),
    ],
)
def test_ordinary_rounding_is_accepted(tmp_path, values):
    train(tmp_path, values)


def test_with_64_bits_nothing_is_narrowed(tmp_path):
    before = jax.config.jax_enable_x64
    train(tmp_path / "narrow", ROWS)
    jax.config.update("jax_enable_x64", True)
    try:
        train(tmp_path / "wide", ROWS + 2**40)
    finally:
        jax.config.update("jax_enable_x64", before)
