"""A resume refuses a changed task unless that is accepted, and never refuses one that nobody has changed."""

import dataclasses
import importlib.metadata
import itertools
import json
import re
import runpy
import shutil
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import elf
from elf.trainer import learner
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


def train(workdir, stop=None, task=None, eval_data=None, accept_changes=False, **keys):
    data = toys.line(), eval_data
    return runs.train(CONFIG | keys, workdir, stop, task or Knobs(), *data, accept_changes)


def refusal(workdir, **change):
    """The message with which a start is refused. No file may change."""
    before = runs.files(workdir)
    with pytest.raises(elf.ConfigError) as caught:
        train(workdir, **change)
    assert runs.files(workdir) == before
    return str(caught.value)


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


CHANGED_TASKS = {
    "loss": (Knobs(power=1), "loss", "the loss is not the one .* step 3, the loss goes from"),
    "model": (Knobs(activation=jax.nn.soft_sign), "loss", "the model, .* is not the one"),
    "slightly": (Knobs(power=2.001), "loss", "the loss is not the one"),
    "constants": (Knobs(table=(-1.0, -2.0, -3.0, -4.0)), "constants", "`constants` are not those"),
    "transform": (Knobs(noise=0.5), "loss", "`transform`.* is not the one"),
}


@pytest.mark.parametrize("change", CHANGED_TASKS)
def test_a_changed_task_is_refused(workdir, change):
    task, _, message = CHANGED_TASKS[change]
    assert re.search(f"{message}.*--accept_changes", refusal(workdir, task=task))


@pytest.mark.parametrize("change", ["loss", "constants"])
def test_a_changed_task_goes_on_once_it_is_accepted_and_the_old_model_stays(workdir, change):
    task, name, _ = CHANGED_TASKS[change]
    old_model = runs.bits(elf.load(workdir))
    keys = {"task": task, "checkpoint": {"every": 1, "keep": 1}}
    train(workdir, 4, accept_changes=True, **keys)
    train(workdir, **keys)
    assert [changes.keys() - {"checkpoint.every", "checkpoint.keep"} for _, changes in runs.history(workdir)] == [
        set(),
        {name},
        set(),
    ]
    assert runs.saved(workdir) == [3, 6] and runs.bits(elf.load(workdir, step=3)) == old_model


def test_accepting_no_change_keeps_nothing_more(workdir):
    train(workdir, accept_changes=True, checkpoint={"keep": 1})
    assert runs.saved(workdir) == [6]


def test_the_flag_and_iterate_accept_a_change_too(tmp_path):
    config = runs.config(task={"name": f"{__name__}:Knobs"}, data={"train": "python:tests.toys:line"})
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    words = ["train", f"--config={tmp_path}/config.yaml", f"--workdir={tmp_path}/run"]
    assert runs.command(*words, "--stop_after_step=1") == 0
    assert runs.command(*words, "--config.task.power=1", "--stop_after_step=2", "--accept_changes") == 0
    with elf.iterate(config, tmp_path / "run", accept_changes=True) as records:
        assert [record.step for record in records] == [4]
    assert runs.manifest(tmp_path / "run/checkpoints/4")["facts"]["kept_steps"] == [1, 2]


def test_scores_of_another_loss_do_not_compete_for_the_best_checkpoint(tmp_path):
    keys = {"eval": {"every": 1}, "checkpoint": {"keep": 1, "best": {"metric": "eval/raw/loss", "mode": "max"}}}
    keys["eval_data"] = toys.line(16, seed=1)
    train(tmp_path, 3, **keys)
    train(tmp_path, task=Knobs(power=0.5), accept_changes=True, **keys)
    later = max(runs.records(tmp_path)[3:], key=lambda record: record["eval/raw/loss"])["step"]
    assert runs.bits(elf.load(tmp_path, step="best")) == runs.bits(elf.load(tmp_path, step=later, weights="raw"))


def test_other_evaluation_data_gets_one_warning_and_a_line_of_history(tmp_path):
    workdir = tmp_path / "run"
    train(workdir, 3, eval_data=toys.line(16, seed=1))
    eval_data = toys.line(15, seed=1)
    with pytest.warns(UserWarning, match="evaluation data of eval/ is not .*16 examples then, 15 now") as caught:
        train(workdir, 4, eval_data=eval_data)
    assert len(caught) == 1
    train(workdir, eval_data=eval_data)
    assert [list(changes) for _, changes in runs.history(workdir)] == [[], ["eval/examples"], []]


def test_a_changed_loss_is_noticed_after_a_kill_too(tmp_path):
    def save_of_step_4(folder, names):
        # Deeper down, a data file's random name may begin with a 4 too.
        return [name for name in names if name.startswith("4")] if folder.endswith("checkpoints") else []

    config = CONFIG | {"steps": 6, "checkpoint": {"every": 2}, "log": runs.log(1)}
    given = {"task": Knobs(), "train_data": toys.line()}
    with pytest.raises(KeyboardInterrupt), elf.iterate(config, tmp_path / "killed", **given) as run:
        for record in run:
            if record.step == 5:  # The save of step 2 has landed, since that of step 4 has begun.
                shutil.copytree(tmp_path / "killed", tmp_path / "copy", ignore=save_of_step_4)
                raise KeyboardInterrupt
    with pytest.raises(elf.ConfigError, match="the loss is not the one"):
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
        {"task": Rewritten(), "steps": 9},
        {"precision": "bfloat16", "mesh": {"data": 4}},
    ],
    ids=["tidied", "rewritten", "precision and devices"],
)
def test_the_same_loss_raises_no_alarm(workdir, change):
    train(workdir, **change)
    assert not {"loss", "constants", "transform"} & runs.history(workdir)[-1][1].keys()


def test_an_upgrade_raises_no_alarm(workdir, upgraded, capsys):
    train(workdir, task=Rewritten())
    assert "-> 99.0" in capsys.readouterr().out
    assert runs.history(workdir)[-1] == (3, {})


def test_an_upgrade_hides_no_changed_loss(workdir, upgraded):
    assert "the loss is not the one" in refusal(workdir, task=Knobs(power=1))


@pytest.mark.parametrize(
    "keys",
    [{"steps": 9, "accumulation": {"steps": 2, "mode": "fused"}}, {"precision": "bfloat16", "mesh": {"data": 4}}],
)
def test_another_length_accumulation_precision_or_mesh_hides_no_changed_loss(workdir, keys):
    assert "the loss is not the one" in refusal(workdir, task=Knobs(power=1), **keys)


class Annealed(toys.Fit):
    """Its numbers depend on the run's length, and on how the batch is split."""

    def loss(self, variables, batch, context):
        noise = jax.random.normal(context.key, batch["y"].shape)
        return elf.Output(super().loss(variables, batch, context).loss * (2 - context.progress + noise**2))


def test_settings_that_move_the_loss_are_no_change_of_the_task(tmp_path):
    train(tmp_path, 3, Annealed())
    assert train(tmp_path, 4, Annealed(), steps=60).step == 4
    assert train(tmp_path, 5, Annealed(), steps=60, accumulation={"steps": 2, "mode": "fused"}).step == 5


def test_another_rate_is_no_change_of_a_task_with_phases(tmp_path):
    train(tmp_path, 3, toys.Game(), phases=toys.PHASES)
    assert train(tmp_path, task=toys.Game(), phases=toys.PHASES, optimizer={"learning_rate": 1}).step == 6


def test_a_run_at_its_minimum_may_move_although_its_numbers_are_only_rounding(tmp_path):
    class Reordered(toys.Fit):
        def loss(self, variables, batch, context):
            return elf.Output(((batch["x"] * variables["params"]["w"])[:, ::-1].cumsum(1)[:, -1] - batch["y"]) ** 2)

    data = toys.line() | {"y": 1000 * toys.line()["y"]}
    config = runs.config(steps=200, optimizer={"name": "sgd", "learning_rate": 0.2, "clip": None})
    runs.train(config, tmp_path / "calm", 150, toys.Fit(), data)
    assert runs.manifest(tmp_path / "calm/checkpoints/150")["facts"]["probe"][0] < 1e-6
    stored = runs.bits(elf.load(tmp_path / "calm", weights="raw"))
    assert (
        runs.bits(runs.train(config | {"mesh": {"data": 4}}, tmp_path / "calm", 150, Reordered(), data).params)
        == stored
    )


def test_checking_a_state_that_is_too_large_to_copy_leaves_its_bits(workdir, tmp_path, monkeypatch, upgraded):
    task = Knobs(power=1)
    small = train(shutil.copytree(workdir, tmp_path / "small"), task=task, accept_changes=True, steps=7)
    monkeypatch.setattr(learner, "_MOST_BYTES_TO_COPY", 0)
    assert runs.bits(train(workdir, task=task, accept_changes=True, steps=7)) == runs.bits(small)


def test_an_upgrade_of_any_library_that_moves_the_numbers_a_little_is_no_change(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "resizing", types.SimpleNamespace(__version__="1.0"))
    train(tmp_path, 3)
    assert "is not the one" in refusal(tmp_path, task=Knobs(noise=0.1005))
    sys.modules["resizing"].__version__ = "2.0"
    assert train(tmp_path, task=Knobs(noise=0.1005, table=(1.0, 2.0, 3.0, 4.0001))).step == 6


def test_an_upgrade_that_draws_other_random_numbers_is_no_change(tmp_path, monkeypatch, request):
    train(tmp_path, 3, Annealed())
    normal = jax.random.normal
    monkeypatch.setattr(jax.random, "normal", lambda key, shape: normal(jax.random.fold_in(key, 1), shape))
    assert "is not the one" in refusal(tmp_path, task=Annealed())
    request.getfixturevalue("upgraded")
    assert train(tmp_path, task=Annealed()).step == 6


def test_an_edited_comment_is_no_change(tmp_path, monkeypatch):
    code = """
import elf
from tests import toys
class Own(toys.Fit):
    def describe(self, source):
        return {"scale": 2}  # COMMENT
    def prepare(self, source, *, train):
        return (row | {"y": self.info["scale"] * row["y"]} for row in source)  # COMMENT
    def loss(self, variables, batch, context):
        return super().loss(variables, batch, context)  # COMMENT
"""
    for stop in (1, 2):
        (tmp_path / f"own{stop}.py").write_text(code.replace("COMMENT", "A remark. " * stop))
        assert train(tmp_path / "run", stop, runpy.run_path(tmp_path / f"own{stop}.py")["Own"]()).step == stop


def test_a_transform_with_random_numbers_of_its_own_resumes_and_says_that_it_is_not_exact(tmp_path):
    generator = np.random.default_rng(0)

    class Unseeded(Knobs):
        def transform(self, example, rng, *, train):
            return super().transform(example, generator, train=train)

    train(tmp_path, 3, Unseeded(), data={"workers": 0})
    with pytest.warns(elf.ElfWarning, match="not exact"):
        assert train(tmp_path, task=Unseeded(), data={"workers": 0}).step == 6


def test_a_loss_that_calls_back_is_checked_too_and_calls_back_only_for_its_steps(tmp_path):
    seen = []

    class Talking(Knobs):
        def loss(self, variables, batch, context):
            jax.debug.callback(lambda step: seen.append(int(step)), context.step)
            return super().loss(variables, batch, context)

    train(tmp_path, 3, Talking())
    assert "the loss is not the one" in refusal(tmp_path, task=Talking(power=1))
    train(tmp_path, task=Talking())
    assert seen == list(range(6))


def test_other_weights_to_start_from_are_refused_unless_they_have_only_moved(stopped, tmp_path):
    base, other = (shutil.copytree(stopped, tmp_path / name) for name in ("base", "other"))
    train(tmp_path / "run", 3, init={"from": str(base)})
    assert "init.from: it is" in refusal(tmp_path / "run", init={"from": str(other)})
    (tmp_path / "scratch").mkdir()
    assert train(tmp_path / "run", init={"from": str(base.rename(tmp_path / "scratch/base"))}).step == 6


def test_thirty_two_examples_are_compared_however_small_the_batch(tmp_path):
    rows = [{"x": np.float32([index])} for index in range(100)]
    config = runs.config(batch_size=2)
    runs.train(config, tmp_path, 2, toys.Linear(), rows)
    rows[runs.order(np.array(31), 100, seed=0)]["x"] += 0.5
    with pytest.raises(elf.ConfigError, match="not those that this run was started with"):
        elf.train(config, tmp_path, task=toys.Linear(), train_data=rows)


def test_a_finished_run_keeps_every_file_and_gives_its_weights_only_for_what_trained_them(workdir):
    weights = runs.bits(train(workdir))
    before = runs.files(workdir)
    assert "step 6, the loss goes from" in refusal(workdir, task=Knobs(power=1))
    for change in ({"optimizer": {"learning_rate": 0.5}}, {"ema": {"decay": 0.5}}):
        assert "this run is finished, and its weights were trained with" in refusal(workdir, **change)
    for change in ({"log": runs.log(2)}, {"task": Knobs(power=1), "accept_changes": True}):
        assert runs.bits(train(workdir, **change)) == weights and runs.files(workdir) == before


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


def test_a_vocabulary_in_another_order_is_no_change_and_the_run_keeps_its_own(tmp_path):
    class Words(toys.Fit):
        def __init__(self, words):
            self.words = words

        def describe(self, source):
            return {"ids": {word: number for number, word in enumerate(self.words)}}

    train(tmp_path, 3, Words(["a", "bc"]))
    reordered = Words(["bc", "a"])
    assert train(tmp_path, task=reordered).step == 6 and reordered.info == {"ids": {"a": 0, "bc": 1}}


def test_another_description_of_the_same_data_is_refused_and_a_random_one_is_not(tmp_path):
    class Scaled(toys.Fit):
        def __init__(self, scales):
            self.scales = scales

        def describe(self, source):
            return {"scale": next(self.scales)}

        def loss(self, variables, batch, context):
            return super().loss(variables, batch | {"y": self.info["scale"] * batch["y"]}, context)

    train(tmp_path / "run", 3, Scaled(itertools.repeat(2)))
    assert "`describe` gives other values" in refusal(tmp_path / "run", task=Scaled(itertools.repeat(3)))
    random = Scaled(itertools.count(5))
    assert train(tmp_path / "run", task=random).step == 6 and random.info == {"scale": 2}
