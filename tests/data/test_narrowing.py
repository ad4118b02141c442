"""A value reaches the loss as it is, or a warning names its field."""

import jax
import numpy as np
import pytest

import elf
from tests import runs, toys

ROWS = np.arange(64)
LAST = ROWS == 63


def train(workdir, values, evaluated=None):
    """Sees every row once. With this seed, the last one is not in the first batch."""
    data = {"x": np.ones((64, 1), np.float32), "extra": {"field": values}}
    eval_data = None if evaluated is None else data | {"extra": {"field": evaluated}}
    elf.train(runs.config(steps=8), workdir, task=toys.Linear(np.float32(0)), train_data=data, eval_data=eval_data)


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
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
def test_a_value_that_32_bits_change_is_named_once_in_whichever_batch_it_comes(tmp_path, values, change):
    with pytest.warns(elf.ElfWarning, match=f"'extra/field' .*{change}") as told:
        train(tmp_path, values)
    assert sum("extra/field" in str(warning.message) for warning in told) == 1


def test_evaluation_data_is_checked_too(tmp_path):
    with pytest.warns(elf.ElfWarning, match="'extra/field' .*wrap around"):
        train(tmp_path, ROWS, evaluated=np.where(LAST, 2**31, ROWS))


@pytest.mark.parametrize(
    "values",
    [
        np.where(LAST, 2**31 - 1, -(2**31)),
        np.random.default_rng(0).normal(size=64) * 1e5,
        np.resize([0.1, np.nan, -np.inf, -1e30, 1e-60], 64),
        np.resize([0.3, 0.1 + 0.2], 64),
    ],
)
def test_ordinary_rounding_gets_no_warning(tmp_path, values):
    train(tmp_path, values)


def test_with_64_bits_nothing_is_narrowed(tmp_path):
    before = jax.config.jax_enable_x64
    train(tmp_path / "narrow", ROWS)
    jax.config.update("jax_enable_x64", True)
    try:
        train(tmp_path / "wide", ROWS + 2**40)
    finally:
        jax.config.update("jax_enable_x64", before)
