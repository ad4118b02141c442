"""A resume says what has changed, also where the config does not show it, and is silent about all else."""

import dataclasses
import importlib.metadata
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import elf
from tests import runs, toys

CONFIG = runs.config(steps=6, optimizer={"learning_rate": 0.1})


@dataclasses.dataclass
class Knobs(toys.Fit):
    activation: object = jnp.tanh
    power: float = 2
    weight: float = 1
    table: tuple = (1.0, 2.0, 3.0, 4.0)
    noise: float = 0.1

    def constants(self):
        return {"table": np.float32(self.table)}

    def transform(self, example, rng, *, train):
        return example | {"x": example["x"] + np.float32(self.noise * rng.normal(size=4))}

    def loss(self, variables, batch, context):
        guess = self.activation(batch["x"] * variables["constants"]["table"]) @ variables["params"]["w"]
        return elf.Output(abs(guess - batch["y"]) ** self.power, jnp.where(batch["y"] > 0, self.weight, 1))


def train(workdir, stop=None, task=None, eval_data=None, **keys):
    return runs.train(CONFIG | keys, workdir, stop, task or Knobs(), toys.line(), eval_data or toys.line(16, seed=1))


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("stopped")
    train(workdir, 3)
    return workdir


@pytest.fixture
def workdir(stopped, tmp_path):
    return shutil.copytree(stopped, tmp_path / "run")


@pytest.fixture
def upgraded(monkeypatch):
    version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "99.0" if name == "flax" else version(name))


@pytest.mark.parametrize(
    ("change", "key", "message"),
    [
        ({"task": Knobs(power=1)}, "loss", "the model or the loss is not the one.*the loss goes from"),
        ({"task": Knobs(weight=2)}, "loss", "the model or the loss is not the one"),
        ({"task": Knobs(activation=jax.nn.soft_sign)}, "loss", "the model or the loss is not the one"),
        ({"task": Knobs(table=(1.0, 2.0, 4.0, 3.0))}, "constants", "`constants` are not those"),
        ({"task": Knobs(noise=0.5)}, "transform", "`transform` gives other examples"),
        ({"eval_data": toys.line(16, seed=2)}, "eval/examples", "evaluation data of eval/ is not"),
        ({"eval_data": toys.line(15, seed=1)}, "eval/examples", "16 examples then, 15 now"),
    ],
)
def test_a_change_outside_the_config_gets_one_warning_and_a_line_of_history(workdir, change, key, message):
    with pytest.warns(UserWarning, match=message) as caught:
        train(workdir, 4, **change)
    assert len(caught) == 1
    train(workdir, **change)
    assert [list(changes) for _, changes in runs.history(workdir)] == [[], [key], []]


def test_a_changed_loss_is_noticed_after_a_kill_too(tmp_path):
    def save_of_step_4(folder, names):
        # Deeper down, a data file's random name may begin with a 4 too.
        return [name for name in names if name.startswith("4")] if folder.endswith("checkpoints") else []

    config = CONFIG | {"steps": 6, "checkpoint": {"every": 2}, "log": {"every": 1}}
    given = {"task": Knobs(), "train_data": toys.line()}
    with pytest.raises(KeyboardInterrupt), elf.iterate(config, tmp_path / "killed", **given) as run:
        for record in run:
            if record.step == 5:  # The save of step 2 has landed, since that of step 4 has begun.
                shutil.copytree(tmp_path / "killed", tmp_path / "copy", ignore=save_of_step_4)
                raise KeyboardInterrupt
    with pytest.warns(UserWarning, match="the model or the loss is not the one"):
        elf.train(config, tmp_path / "copy", **given | {"task": Knobs(power=1)})


class Tidied(Knobs):
    """The same loss, with other names, comments, lines and metrics."""

    def loss(self, variables, batch, context):
        weights = jnp.where(batch["y"] > 0, self.weight, 1)  # It comes first now.
        with jax.named_scope("features"):
            features = jnp.tanh(batch["x"] * variables["constants"]["table"])
        error = abs(features @ variables["params"]["w"] - batch["y"])
        return elf.Output(error**self.power, weights, metrics={"error": error})


class Rewritten(Knobs):
    """The same numbers from other operations, as after an upgrade of a library."""

    activation = staticmethod(lambda x: 2 * jax.nn.sigmoid(2 * x) - 1)

    def __init__(self):
        pass


@pytest.mark.parametrize(
    "change",
    [
        {"task": Tidied()},
        {"task": Rewritten()},
        {"steps": 9, "accumulation": {"steps": 2}},
        {"precision": "bfloat16"},
        {"mesh": {"data": 4}},
    ],
    ids=["tidied", "rewritten", "accumulation", "precision", "devices"],
)
def test_the_same_loss_raises_no_alarm(workdir, change):
    train(workdir, **change)
    assert not {"loss", "constants", "transform"} & runs.history(workdir)[-1][1].keys()


def test_an_upgrade_raises_no_alarm(workdir, upgraded, capsys):
    train(workdir, task=Rewritten())
    assert "-> 99.0" in capsys.readouterr().out
    assert runs.history(workdir)[-1] == (3, {})


def test_an_upgrade_hides_no_changed_loss(workdir, upgraded):
    with pytest.warns(UserWarning, match="the model or the loss is not the one"):
        train(workdir, task=Knobs(power=1))


def test_thirty_two_examples_are_compared_however_small_the_batch(tmp_path):
    rows = [{"x": np.float32([index])} for index in range(100)]
    config = runs.config(batch_size=2)
    runs.train(config, tmp_path, 2, toys.Linear(), rows)
    rows[runs.order(np.array(31), 100, seed=0)]["x"] += 0.5
    with pytest.raises(elf.ConfigError, match="not those that this run was started with"):
        elf.train(config, tmp_path, task=toys.Linear(), train_data=rows)


@pytest.mark.parametrize(
    "change", [{"optimizer": {"learning_rate": 0.5}}, {"ema": {"decay": 0.5}}, {"task": Knobs(power=1)}]
)
def test_a_finished_run_keeps_every_file_whatever_it_is_started_with(workdir, change):
    train(workdir)
    before = runs.files(workdir)
    train(workdir, **change)
    assert runs.files(workdir) == before


def test_a_start_that_makes_no_step_keeps_the_config_that_trained_the_run(workdir, capsys):
    before = (workdir / "config.yaml").read_text()
    train(workdir, 3, optimizer={"learning_rate": 0.5})
    assert "keeps the config that trained it" in capsys.readouterr().out
    assert (workdir / "config.yaml").read_text() == before


def test_a_fork_shows_a_jump_in_the_rate(stopped, tmp_path, capsys):
    train(tmp_path, init={"from": str(stopped), "state": "all"}, optimizer={"learning_rate": 0.5})
    assert "The learning rate jumps from 0.1 to 0.5." in capsys.readouterr().out


RATE = 0.1


def own_schedule(progress):
    return RATE


def test_a_jump_in_the_rate_is_shown_when_only_the_schedules_code_has_changed(tmp_path, capsys, monkeypatch):
    optimizer = {"learning_rate": {"schedule": f"{__name__}:own_schedule"}}
    train(tmp_path, 3, optimizer=optimizer)
    monkeypatch.setitem(globals(), "RATE", 0.5)
    train(tmp_path, optimizer=optimizer)
    assert "The learning rate jumps from 0.1 to 0.5." in capsys.readouterr().out


class Counting(toys.Linear):
    """With plain SGD, each weight ends as minus the number of times that its example was seen."""

    def loss(self, variables, batch, context):
        return elf.Output(len(batch["x"]) * batch["x"] @ variables["params"]["w"])


def train_counting(workdir, stop=None, **keys):
    config = runs.config(optimizer={"name": "sgd", "learning_rate": 1, "clip": None}, ema=None, **keys)
    config = {key: value for key, value in config.items() if key != "steps" or "epochs" not in keys}
    return runs.train(config, workdir, stop, Counting(), {"x": np.eye(48, dtype=np.float32)})


@pytest.mark.parametrize(("first", "second", "third"), [(4, 8, 2), (8, 2, 4)])
def test_forks_with_other_batch_sizes_see_each_example_once_an_epoch(tmp_path, first, second, third):
    train_counting(tmp_path / "a", 16 // first, batch_size=first, epochs=1)
    steps = 16 // first + 16 // second
    train_counting(tmp_path / "b", steps, batch_size=second, epochs=1, init={"from": f"{tmp_path}/a", "state": "all"})
    last = {"batch_size": third, "epochs": 1, "init": {"from": f"{tmp_path}/b", "state": "all"}}
    train_counting(tmp_path / "c", steps + 1, **last)
    assert (train_counting(tmp_path / "c", **last).params["w"] == -1).all()
    assert json.loads((tmp_path / "c/metrics.jsonl").read_text().splitlines()[-1])["train/epoch"] == 1
