"""What a task has prepared is reused by any run with its `cache_key`, and without one only by the same run."""

import functools
import importlib
import linecache
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import elf
from elf.data import preparing
from elf.recipes.lm import LanguageModel
from tests import runs, toys
from tests.data.sources import column, entries, inputs, log_every, write, write_shards

EXPERIMENT = """
from tests import toys

class Scaled(toys.Linear):
    def describe(self, source):
        print("describing")
        return dict(rows=len(source))

    def prepare(self, source, *, train):
        print("preparing")
        return [dict(x=row["x"] * {factor}) for row in source]

{more}
"""
KEYED = "Scaled.cache_key = lambda self: dict(version={})"


@pytest.fixture(autouse=True)
def with_data(in_a_fresh_folder, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    np.savez("data.npz", x=np.float32([[1], [2]]))
    Path("factor.txt").write_text("2")
    yield
    sys.modules.pop("experiment", None)


def write_experiment(factor, more=""):
    Path("experiment.py").write_text(EXPERIMENT.format(factor=factor, more=more))
    linecache.clearcache()  # It goes by the date, which may not have moved on yet.


def imported(factor, more=""):
    write_experiment(factor, more)
    sys.modules.pop("experiment", None)
    importlib.invalidate_caches()
    return importlib.import_module("experiment").Scaled()


def in_a_notebook(factor, more=""):
    cell = {"__name__": "__main__"}
    exec(EXPERIMENT.format(factor=factor, more=more), cell)
    return cell["Scaled"]()


@pytest.fixture
def opened(capsys):
    """Gives the factor that a new run would see, and how many of the two methods had to run."""

    def opened(task):
        factor = column("data.npz", "x", task)[0][0]
        output = capsys.readouterr().out
        return factor, output.count("describing") + output.count("preparing")

    return opened


@pytest.mark.parametrize("make", [imported, in_a_notebook])
def test_any_run_reuses_the_results_until_the_key_the_data_or_the_text_of_the_methods_changes(opened, make):
    assert opened(make(2, KEYED.format(1))) == (2, 2)
    assert opened(make(2, KEYED.format(1) + "\nScaled.loss = lambda *_: 0")) == (2, 0)
    assert opened(make(2, KEYED.format(2))) == (2, 2)
    assert opened(make(3, KEYED.format(1))) == (3, 2)
    np.savez("data.npz", x=np.float32([[5], [2]]))
    assert opened(make(3, KEYED.format(1))) == (15, 2)


def test_code_that_was_edited_after_its_import_does_not_store_rows_for_the_new_text(opened):
    task = imported(2, KEYED.format(1))
    write_experiment(3, KEYED.format(1))
    assert [opened(task), opened(imported(3, KEYED.format(1)))] == [(2, 2), (3, 2)]


@pytest.mark.parametrize("key", [lambda: {1, 2}, {1, 2}])
def test_a_key_that_json_cannot_hold_is_refused(key):
    task = FromFile()
    task.cache_key = key
    with pytest.raises(elf.ConfigError, match=r"the task's cache_key is .* Make it"):
        inputs("data.npz", task)


class OtherLoss(LanguageModel):
    def loss(self, variables, batch, context):
        return super().loss(variables, batch, context)


class Shortened(LanguageModel):
    def prepare(self, source, *, train):
        for row in super().prepare(source, train=train):
            yield row | {"input_ids": row["input_ids"][: self.context]}


def test_a_subclass_shares_a_recipes_rows_unless_it_makes_its_own():
    glob = write_shards("a/{}.jsonl", [{"text": "some words"}] * 4, [2, 2])
    counts = []
    for kind, context in [(LanguageModel, 4), (OtherLoss, 3), (Shortened, 4), (Shortened, 4), (Shortened, 3)]:
        inputs(glob, kind(tokenizer="bytes", context=context), cache_dir="cache")
        counts.append(len(entries("cache")))
    assert counts == [2, 2, 4, 4, 6]


class FromFile(toys.Linear):
    """Nothing that elf can see shows that its rows depend on a file. At the row in `halt.txt`, it is preempted."""

    def prepare(self, source, *, train):
        print("preparing")
        if os.path.exists("halt.txt") and source[0]["x"][0] == int(Path("halt.txt").read_text()):
            signal.raise_signal(signal.SIGTERM)
        return [{"x": np.float32(row["x"]) * int(Path("factor.txt").read_text())} for row in source]

    def loss(self, variables, batch, context):
        return elf.Output(batch["x"][:, 0] + 0 * variables["params"]["w"].sum())


def config(**keys):
    return runs.config(**{"data": {"train": "data.npz", "workers": 0}, "batch_size": 2, "log": log_every(1)} | keys)


@pytest.fixture
def start(capsys):
    """Trains up to a step, and gives the factor that it saw and how often `prepare` had to run."""

    def start(workdir, stop, task=None, **keys):
        capsys.readouterr()
        runs.train(config(**keys), workdir, stop, task or FromFile())
        return runs.records(workdir)[-1]["train/loss"] / 1.5, capsys.readouterr().out.count("preparing\n")

    return start


def test_without_a_key_only_the_same_run_reuses_the_rows(start):
    assert start("run", 1) == (2, 1)
    shutil.move("run", "moved")
    Path("factor.txt").write_text("3")
    assert [start("run", 1), start("moved", 2)] == [(3, 1), (2, 0)]
    shutil.rmtree("run")
    Path("factor.txt").write_text("4")
    assert start("run", 1) == (4, 1)


def test_a_run_that_is_preempted_while_it_prepares_keeps_the_finished_shards(start):
    data = {"train": write_shards("a/{}.jsonl", [{"x": [1]}, {"x": [2]}], [1, 1]), "workers": 0}
    Path("halt.txt").write_text("2")
    with pytest.raises(elf.Stopped):
        start("run", 1, data=data)
    os.remove("halt.txt")
    for _ in range(6):  # Other commands come and go while it waits.
        inputs("data.npz", FromFile()).close()
    assert start("run", 1, data=data) == (2, 1)


def test_a_start_that_failed_leaves_nothing_behind_and_is_prepared_again_once_it_is_fixed(start):
    with pytest.raises(elf.ConfigError, match="not a multiple"):
        start("runs/new", 1, accumulation={"steps": 3})
    assert not os.path.exists("runs")
    Path("factor.txt").write_text("3")
    assert start("runs/new", 1) == (3, 1)
    before = runs.files(Path("runs/new"))
    with pytest.raises(elf.ConfigError, match="not a multiple"):
        start("runs/new", 2, accumulation={"steps": 3})
    assert runs.files(Path("runs/new")) == before
    assert start("runs/new", 2) == (3, 1)


def test_a_run_whose_directory_has_no_id_prepares_only_once(start):
    start("run", 1)
    os.remove("run/cache-id")
    assert [start("run", 2), start("run", 3)] == [(2, 1), (2, 0)]


def with_attribute(factor):
    task = imported("self.factor")
    task.factor = factor
    return task


@pytest.mark.parametrize(
    "make",
    [in_a_notebook, lambda factor: imported("FACTOR", f"FACTOR = {factor}"), with_attribute],
    ids=["cell", "constant", "attribute"],
)
def test_a_resume_sees_the_rows_of_an_edited_task(make):
    runs.train(config(), "run", 1, make(2))
    with pytest.raises(elf.ConfigError, match="not those that this run was started with"):
        runs.train(config(), "run", 2, make(3))


def test_the_rows_of_runs_that_have_ended_do_not_pile_up():
    held = inputs("data.npz", FromFile(), cache_dir="cache")
    for _ in range(7):
        inputs("data.npz", FromFile(), cache_dir="cache").close()
    assert len(entries("cache")) == len(list(Path("cache").glob("*.run"))) <= 6
    assert [row["x"] for row in held.train.source] == [2, 4]


def test_a_slow_start_names_the_key_if_there_is_none(monkeypatch, capsys):
    class AtOnce:
        def __init__(self, seconds, function, arguments):
            self.start, self.cancel = functools.partial(function, *arguments), lambda: None

    monkeypatch.setattr(preparing.threading, "Timer", AtOnce)
    for more, is_told in [("", True), (KEYED.format(1), False)]:
        inputs("data.npz", imported(2, more))
        assert ("give the task a `cache_key` method" in capsys.readouterr().out) == is_told


def test_elf_prepare_does_not_work_for_nothing(capsys):
    Path("run.yaml").write_text(runs.dump_yaml(config(task={"name": f"{__name__}:FromFile"})))
    assert runs.command("prepare", "--config=run.yaml", "--part=0/2") == 2
    output = capsys.readouterr()
    assert "has no `cache_key`" in output.err and "preparing" not in output.out
    assert runs.command("prepare", "--config=run.yaml") == 0
    assert "a run will call its `prepare` again" in capsys.readouterr().out


class Keyed(toys.Linear):
    def cache_key(self):
        return 1


class Centred(Keyed):
    def prepare(self, source, *, train):
        if train:
            self.mean = np.mean([row["x"] for row in source])
        return ({"x": row["x"] - self.mean} for row in source)


class FittedInDescribe(Keyed):
    def describe(self, source):
        self.mean = np.mean([row["x"] for row in source])
        return {}

    def prepare(self, source, *, train):
        return [{"x": row["x"] - self.mean} for row in source]


class FittedInInfo(Keyed):
    def describe(self, source):
        return {"mean": float(np.mean([row["x"] for row in source]))}

    def prepare(self, source, *, train):
        return [{"x": row["x"] - self.info["mean"]} for row in source]


class FittedInPlace(Keyed):
    def __init__(self):
        self.seen = {}

    def prepare(self, source, *, train):
        for row in source:
            if train:
                self.seen[row["x"]] = True
            yield {"x": row["x"] - np.mean(list(self.seen))}


@pytest.mark.parametrize("kind", [Centred, FittedInDescribe, FittedInInfo, FittedInPlace])
def test_evaluation_sees_what_the_task_learned_from_the_training_data(kind):
    np.savez("data.npz", x=np.arange(10.0))
    for train, mean in [("data.npz", 4.5), ("data.npz", 4.5), ("data.npz[:3]", 1)]:
        for held_out in (9, 8):
            found = inputs(train, kind(), eval=str(write(f"{held_out}.npz", [{"x": float(held_out)}])))
            assert [row["x"] for row in found.evals["eval"].source] == [held_out - mean]


class Lazy(Keyed):
    @functools.cached_property
    def factor(self):
        return 2

    def prepare(self, source, *, train):
        print("preparing")
        return [{"x": row["x"] * self.factor} for row in source]


@pytest.mark.parametrize("model", [toys.LinenNet, toys.nnx_task])
def test_a_cached_property_or_a_model_is_no_change_to_the_task(opened, model):
    tasks = [Lazy(), Lazy()]
    for task in tasks:
        task.model = model()
    assert list(map(opened, tasks)) == [(2, 1), (2, 0)]
