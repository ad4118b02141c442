import shutil

import numpy as np
import pytest

import elf
from scripts.reproduce import chaos
from tests import runs, toys

RATE = {"schedule": "cosine", "base": 0.01, "warmup": 2}
CONFIG = runs.config(steps=12, log=runs.log(5), optimizer={"learning_rate": RATE})


def train(workdir, stop=None, task=toys.linen_task, data=None, eval_data=None, **keys):
    return runs.train(CONFIG | keys, workdir, stop, task(), data or toys.blobs(), eval_data)


@pytest.mark.parametrize(
    ("task", "keys"),
    [
        (
            toys.linen_task,
            {"optimizer": {"name": "muon"}, "accumulation": {"steps": 2, "mode": "fused"}, "mesh": {"data": 4}},
        ),
        (
            toys.nnx_task,
            {"accumulation": {"steps": 2, "mode": "multisteps"}, "precision": "bfloat16", "deterministic": True},
        ),
    ],
    ids=["linen", "nnx"],
)
def test_stopping_and_resuming_is_bitwise_equal_with_dropout_and_batch_norm(tmp_path, task, keys):
    calm = train(tmp_path / "calm", task=task, **keys)
    assert train(tmp_path / "stopped", 7, task, **keys).step == 7
    assert runs.bits(train(tmp_path / "stopped", task=task, **keys)) == runs.bits(calm)
    assert runs.records(tmp_path / "stopped") == runs.records(tmp_path / "calm")


@pytest.mark.slow
def test_a_run_killed_at_random_moments_ends_bitwise_equal_to_a_calm_one(tmp_path, monkeypatch):
    """Its processes get XLA as users have it. Most other tests switch the optimisations off."""
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "0")
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    assert "equal those of the calm run" in chaos.run(tmp_path, kills=4, seed=0)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("stopped")
    train(workdir, 7)
    return workdir


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    return train(tmp_path_factory.mktemp("calm"))


@pytest.fixture
def workdir(stopped, tmp_path):
    return shutil.copytree(stopped, tmp_path / "run")


def test_a_checkpoint_is_restored_bitwise_and_nothing_is_written(tmp_path):
    state = train(tmp_path, 7)
    before = runs.files(tmp_path)
    assert runs.bits(runs.restorer(CONFIG, tmp_path, toys.linen_task(), toys.blobs())()) == runs.bits(state)
    assert runs.files(tmp_path) == before


def test_a_change_of_rate_logging_or_length_goes_ahead_and_is_shown_and_recorded(workdir, capsys):
    train(workdir, steps=14, optimizer={"learning_rate": RATE | {"base": 0.5}}, log=runs.log(4))
    output = capsys.readouterr().out
    assert "steps: 12 -> 14" in output and "The learning rate jumps from 0.006545 to 0.3147" in output
    changes = {"steps": [12, 14], "optimizer.learning_rate.base": [0.01, 0.5], "log.every": [5, 4]}
    assert runs.history(workdir) == [(0, {}), (7, changes)]
    assert [record["step"] for record in runs.records(workdir)] == [5, 8, 12, 14]


def test_rules_may_regroup_the_parameters_and_each_keeps_its_own_state(workdir, calm):
    regrouped = [{"glob": "head/*", "value": RATE | {"offset": 0, "end": 1e-30}}, {"value": RATE}]
    train(workdir, 9, optimizer={"learning_rate": regrouped})
    np.testing.assert_allclose(train(workdir).params["hidden"]["kernel"], calm.params["hidden"]["kernel"], rtol=1e-5)


def test_sgd_may_gain_a_weight_decay(tmp_path):
    config, data = (
        runs.config(steps=2, optimizer={"name": "sgd", "momentum": 0.5, "learning_rate": 1}),
        {"x": np.ones((8, 1))},
    )
    runs.train(config, tmp_path, 1, toys.Linear(), data)
    config["optimizer"]["weight_decay"] = 0.25
    assert elf.train(config, tmp_path, task=toys.Linear(), train_data=data).params["w"][0] == -1 - (0.5 + 1 - 0.25)


def test_other_devices_go_on_with_the_same_run_and_say_so(workdir, calm, capsys):
    moved = train(workdir, mesh={"data": 4})
    assert "devices: 1 x cpu -> 4 x cpu" in capsys.readouterr().out
    np.testing.assert_allclose(moved.params["head"]["kernel"], calm.params["head"]["kernel"], atol=1e-5)


def test_a_run_may_be_cut_short_at_its_checkpoint_and_then_made_longer(workdir):
    train(workdir, steps=7, eval_data=toys.blobs(16))
    assert runs.records(workdir)[-1].keys() >= {"train/loss", "eval/ema/loss"}
    assert train(workdir, steps=9).step == 9
    assert [record["step"] for record in runs.records(workdir)] == [5, 7, 9]


def with_one_label_changed():
    data = toys.blobs()
    data["label"][50] = (data["label"][50] + 1) % 3
    return data


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed: .* 0, not 1.*init.from"),
        ({"batch_size": 16}, "batch_size: .* 8, not 16.*init.from"),
        ({"data": toys.blobs(90)}, "100 examples, not 90.*init.from"),
        ({"data": with_one_label_changed()}, "not those that this run was started with.*init.from"),
        (
            {"task": lambda: toys.linen_task(width=9)},
            r"head/kernel is float32\[8, 3\] there and float32\[9, 3\].*init.from",
        ),
        ({"optimizer": {"name": "sgd"}}, "this config has no optimizer/.*init.from"),
        ({"ema": {"decay": [0.9, 0.99]}}, "it lacks ema2/.*init.from"),
        ({"steps": 6}, "already at step 7"),
    ],
)
def test_a_change_that_would_make_it_another_run_is_refused_and_no_file_changes(workdir, change, message):
    before = runs.files(workdir)
    with pytest.raises(elf.ConfigError, match=message):
        train(workdir, **change)
    assert runs.files(workdir) == before


class Fragile(toys.Linear):
    """Its host hooks raise once each."""

    def __init__(self, failures):
        super().__init__()
        self.failures = failures

    def fail(self, hook):
        if self.failures[:1] == [hook]:
            raise KeyError(self.failures.pop(0))

    def summarize(self, means):
        self.fail("summarize")
        return {}

    def evaluate(self, variables, batches, key):
        self.fail("evaluate")
        return {"w": variables["params"]["w"][0]}


def test_an_exception_in_a_hook_saves_first_names_the_step_and_costs_no_record(tmp_path):
    config, data = runs.config(steps=20, log=runs.log(3), eval={"task_every": 10}), {"x": np.arange(16.0)[:, None]}
    task = Fragile(["summarize", "summarize", "evaluate"])
    for activity, saved in [("summarizing step 3", range(3, 7)), ("evaluating step 10", [10])]:
        with pytest.raises(KeyError) as caught:
            elf.train(config, tmp_path / "run", task=task, train_data=data)
        assert activity in caught.value.__notes__[0] and runs.saved(tmp_path / "run")[-1] in saved
    for name in ("run", "calm"):
        elf.train(config, tmp_path / name, task=task, train_data=data)
    assert runs.records(tmp_path / "run") == runs.records(tmp_path / "calm")


def test_an_exception_in_the_callers_block_saves(tmp_path):
    config = runs.config(steps=20, log=runs.log(3))
    with pytest.raises(KeyError), elf.iterate(config, tmp_path, task=toys.Linear(), train_data=toys.blobs()) as run:
        next(run).metrics["no such metric"]
    assert runs.saved(tmp_path) == [3]


class Encoding(toys.Linear):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def prepare(self, source, *, train):
        return ({"x": np.float32(self.factor * example["x"]), "label": example["label"]} for example in source)


def test_prepared_floats_may_differ_by_rounding_and_by_no_more(tmp_path, capsys):
    runs.train(runs.config(), tmp_path, 2, Encoding(1), toys.blobs())
    for factor in (1.01, -1):
        with pytest.raises(elf.ConfigError, match="not those that this run was started with"):
            elf.train(runs.config(), tmp_path, task=Encoding(factor), train_data=toys.blobs())
    assert elf.train(runs.config(), tmp_path, task=Encoding(1 + 1e-5), train_data=toys.blobs()).step == 4
    assert "the same only to rounding" in capsys.readouterr().out
