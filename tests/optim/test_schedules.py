import math

import jax.numpy as jnp
import numpy as np
import pytest

import elf
from elf.config.schema import Timeline
from elf.optim import schedules


def values(spec, steps, **timeline):
    schedule = elf.optim.schedule(spec, **{"total_steps": 10} | timeline)
    return pytest.approx([float(schedule(step)) for step in steps], abs=1e-6)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"schedule": "constant"}, [0, 1, 2, 2, 2, 2, 2]),
        ({"schedule": "linear", "end": 1, "warmup_from": 1}, [1, 1.5, 2, 1.5, 1.125, 1, 1]),
        ({"schedule": "linear", "from_start": True}, [0, 1, 1.6, 0.8, 0.2, 0, 0]),
        ({"schedule": "linear", "offset": 1}, [1, 2, 1.75, 0.75, 0, 0, 0]),
        ({"schedule": "cosine", "end": 1}, [0, 1, 2, 1.5, 1.5 + math.cos(7 / 8 * math.pi) / 2, 1, 1]),
        ({"schedule": "step", "decay_rate": 0.5, "every": 3, "end": 0.1}, [0, 1, 2, 0.5, 0.25, 0.25, 0.1]),
        ({"schedule": "piecewise", "at": {"90%": 5, 6: 3, 99: 0}}, [0, 1, 2, 3, 5, 5, 5]),
        ({"schedule": "wsd"}, [0, 1, 2, 2, 1, 0, 0]),
        ({"schedule": "rsqrt"}, [0, 1, 2, *(2 * math.sqrt(2 / t) for t in (6, 9, 10, 20))]),
    ],
)
def test_each_kind_follows_its_formula_and_a_decay_holds_at_its_end(keys, expected):
    assert values({"base": 2, "warmup": "20%"} | keys, [0, 1, 2, 6, 9, 10, 20]) == expected
    on_host = schedules.on_host(schedules.check_value({"base": 2, "warmup": "20%"} | keys), Timeline(10))
    assert on_host(np.array([0, 1, 2, 6, 9, 10, 20])) == pytest.approx(expected, abs=1e-12)


def test_a_warm_up_longer_than_an_epoch_finishes():
    spec = {"schedule": "step", "base": 1, "decay_rate": 0.5, "warmup": "2 epochs"}
    assert values(spec, range(7), steps_per_epoch=2) == [0, 0.25, 0.5, 0.75, 0.25, 0.25, 0.125]


def traceable(progress):
    return jnp.where(progress < 0.5, 1, progress)


def plain_python(progress):
    return 1 if progress < 0.5 else progress


@pytest.mark.parametrize("name", ["traceable", "plain_python"])
def test_a_users_function_of_the_progress_gives_the_value(name):
    assert values({"schedule": f"tests.optim.test_schedules:{name}"}, [0, 4, 5, 9, 30]) == [1, 1, 0.5, 0.9, 1]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"warmup": -1}, "`warmup` is -1.*`steps`"),
        ({"warmup": 10}, "`warmup` is 10 and `steps` is 10"),
        ({"warmup": "150%"}, r"150% \(15 steps\)"),
        ({"warmup": "1 epoch"}, "steps_per_epoch must be given"),
        ({"warm_up": 1}, "Did you mean 'warmup'"),
        ({"schedule": "wsd", "warmup": 9}, "overlap"),
        ({"schedule": "rsqrt"}, "at least one step"),
        ({"schedule": "step"}, "decay_rate: this key is required"),
        ({"schedule": "piecewise", "at": {5: 1, "50%": 2}}, "at: 50% is step 5, for which there is another value"),
        ({"schedule": "piecewise", "at": {1: 2}, "warmup": 3}, "before the end of the warm-up"),
        ({"schedule": "piecewise", "at": {"soon": 2}}, "'soon' is not a duration"),
        ({"schedule": "math:cos"}, "takes no other key"),
    ],
)
def test_nonsense_is_an_error_that_names_its_keys(keys, message):
    with pytest.raises(elf.ConfigError, match=message):
        elf.optim.schedule({"schedule": "cosine", "base": 1} | keys, total_steps=10)


def test_a_constant_that_never_ends_its_warm_up_gets_a_warning():
    with pytest.warns(UserWarning, match="never reaches its base"):
        assert values({"schedule": "constant", "base": 1, "warmup": 20}, [10]) == [0.5]
