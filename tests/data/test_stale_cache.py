"""What `prepare` made is reused exactly as long as it would make the same again."""

import functools
import importlib
import os
import random
import sqlite3
import sys
import threading
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

import elf
from tests import runs, toys
from tests.data.sources import column, inputs

# It returns a list, of which no rows are made again. So only the key and the side files can notice a change.
EXPERIMENT = """
import argparse, dataclasses, functools, os, sqlite3, types
import jax, numpy as np, pyarrow.parquet
from tests import toys

class Scaled(toys.Linear):
    def prepare(self, source, *, train):
        print("preparing")
        return [dict(x=np.float32(row["x"] * {factor})) for row in source]

def make(files=()):
    task = Scaled()
    task.files = files
    {in_factory}
    return task

{setup}
"""


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    np.savez("data.npz", x=np.float32([[1], [2]]))
    yield
    forget_modules()


def forget_modules():
    for name in ("experiment", "helper"):
        sys.modules.pop(name, None)
    importlib.invalidate_caches()


def write_experiment(factor, setup="", in_factory=""):
    Path("experiment.py").write_text(EXPERIMENT.format(factor=factor, setup=setup, in_factory=in_factory))
    forget_modules()


@pytest.fixture
def start(capsys):
    """Gives the factor that a new run would see, and whether `prepare` had to run."""

    def start(task=None, files=(), **data):
        task = task or importlib.import_module("experiment").make(files)
        return column("data.npz", "x", task, **data)[0][0], "preparing" in capsys.readouterr().out

    return start


def test_a_new_run_trains_on_what_the_edited_factory_prepares():
    config = runs.config(task={"name": "experiment:make"}, data={"train": "data.npz"}, steps=1, batch_size=2)
    config["optimizer"] = {"name": "sgd", "learning_rate": 1.0}
    weights = []
    for factor in (0.25, -0.5):
        write_experiment("self.factor", in_factory=f"task.factor = {factor}")
        weights.append(float(elf.train(config, f"run{factor}").params["w"][0]))
    assert weights == pytest.approx([-0.375, 0.75])


VALUES = {
    "constant": ("VALUE", ""),
    "argparse": ("args.scale", "args = argparse.Namespace(scale=VALUE)"),
    "argparse passed whole": ("read(args)", "args = argparse.Namespace(scale=VALUE)\nread = lambda a: a.scale"),
    "dataclass": ("flags.scale", "@dataclasses.dataclass\nclass Flags: scale: int = VALUE\nflags = Flags()"),
    "nested global": ("TABLE['a'][0]", "TABLE = {'a': [VALUE]}"),
    "array": ("TABLE[1]", "TABLE = np.array([0, VALUE])"),
    "function": ("outer()", "inner = lambda: VALUE\nouter = lambda: inner()"),
    "default": ("scale()", "def scale(by=VALUE): return by"),
    "closure": ("scale()", "scale = (lambda by: lambda: by)(VALUE)"),
    "partial": ("scale()", "scale = functools.partial(abs, VALUE)"),
    "jitted": ("int(scale())", "scale = jax.jit(lambda: VALUE)"),
    "memoised": ("scale()", "scale = functools.cache(lambda: VALUE)"),
    "class attribute": ("self.scale", "Scaled.scale = VALUE"),
    "property": ("self.scale", "Scaled.scale = property(lambda self: VALUE)"),
    "getattr": ("getattr(self, 'sca' + str('le'))", "Scaled.scale = VALUE"),
    "other module": ("helper.scale()", "import helper"),
    "late import": ("scale()", "def scale():\n from helper import scale\n return scale()"),
    "environment": ("int(os.environ['ELF_TEST_SCALE'])", ""),
}


@pytest.mark.parametrize(("factor", "setup"), VALUES.values(), ids=VALUES)
def test_prepare_runs_again_when_any_value_that_it_reads_changes(start, monkeypatch, factor, setup):
    def start_with(value):
        if "environ" in factor:
            monkeypatch.setenv("ELF_TEST_SCALE", value)
        Path("helper.py").write_text(f"def scale(): return {value}")
        write_experiment(factor.replace("VALUE", value), setup.replace("VALUE", value))
        return start()

    assert [start_with(value) for value in "2232"] == [(2, True), (2, False), (3, True), (2, False)]


FILES = {
    "in a list": ("int(open(self.files[0]).read())", ["side/3.txt"]),
    "by a computed name": ("np.loadtxt('/'.join(['si' + str('de'), str(3) + '.txt']))", []),
    "opened in C, in a folder of the options": (
        "pyarrow.parquet.read_table(self.files[0] + '/3.' + str('pq'))[0][0].as_py()",
        ["side"],
    ),
    "opened in C, named in two parts": ("pyarrow.parquet.read_table(os.path.join('side', '3.pq'))[0][0].as_py()", []),
    "in a database": ("connection().execute('pragma user_version').fetchone()[0]", []),
}


def write_side_files(value):
    """All keep their size and date, as in an image whose dates are all zero."""
    os.makedirs("side", exist_ok=True)
    Path("side/3.txt").write_text(str(value))
    pyarrow.parquet.write_table(pyarrow.table({"factor": [value]}), "side/3.pq")
    database = sqlite3.connect("side/3")
    database.execute(f"pragma user_version = {value}")
    database.close()
    for path in Path("side").iterdir():
        os.utime(path, (0, 0))


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize(("factor", "files"), FILES.values(), ids=FILES)
def test_prepare_runs_again_when_a_file_that_it_reads_changes(start, factor, files):
    write_experiment(factor, "connection = lambda: sqlite3.connect(f'side/{int(3)}')")
    found = []
    for value in (2, None, 3, None):
        if value:
            write_side_files(value)
        found.append(start(files=files, cache_dir="."))
    assert found == [(2, True), (2, False), (3, True), (3, False)]


def test_a_file_that_prepare_wrote_itself_counts_once_it_is_edited(start):
    setup = "def scale():\n if not os.path.exists('s.txt'): np.savetxt('s.txt', [2])\n return np.loadtxt('s.txt')"
    write_experiment("scale()", setup)
    assert [start(), start()] == [(2, True), (2, False)]
    np.savetxt("s.txt", [3])
    assert start() == (3, True)


def test_comments_the_loss_and_values_that_prepare_does_not_read_keep_the_cache(start):
    write_experiment("args.scale", "args = argparse.Namespace(scale=2, rate=0.1)")
    assert start() == (2, True)
    write_experiment("args.scale", "# New.\nargs = argparse.Namespace(scale=2, rate=0.5)\nScaled.loss = lambda *_: 0")
    assert start() == (2, False)


@pytest.mark.parametrize("model", ["toys.LinenNet()", "toys.nnx_task()"])
def test_a_task_that_holds_a_flax_model_keeps_its_cache(start, model):
    write_experiment(2, in_factory=f"task.model = {model}")
    assert [start(), start()] == [(2, True), (2, False)]


@pytest.mark.slow
def test_another_process_reuses_the_cache():
    write_experiment("len(NAMES)", "NAMES = {'a', 'b', 'c', 'd'}")
    Path("run.yaml").write_text("{task: {name: 'experiment:make'}, data: {train: data.npz}, steps: 1, batch_size: 1}")
    flags = ["prepare", "--config=run.yaml"]
    assert runs.command(*flags) == 0
    code, output = runs.finish(runs.start("-m", "elf", *flags))
    assert code == 0 and "preparing" not in output, output


def test_what_cannot_be_compared_is_not_reused(capsys):
    write_experiment("(self.lock.locked() + 2)")
    task = importlib.import_module("experiment").make()
    task.lock = threading.Lock()
    assert column("data.npz", "x", task) == [[2], [4]]
    with task.lock:
        assert column("data.npz", "x", task) == [[3], [6]]
    assert "is not reused" in capsys.readouterr().out


class Hidden(toys.Linear):
    """It reads a library's own state, which no key covers."""

    def prepare(self, source, *, train):
        factor = sys.getrecursionlimit() % 10
        for row in source:
            print("preparing")
            yield {"x": row["x"] * factor}


def test_a_few_rows_are_made_again_to_catch_what_the_key_cannot(capsys):
    np.savez("data.npz", x=np.ones(100))
    limit, found = sys.getrecursionlimit(), []
    try:
        for factor in (2, 2, 3):
            sys.setrecursionlimit(5000 + factor)
            found.append((set(column("data.npz", "x", Hidden())), capsys.readouterr().out.count("preparing") >= 100))
    finally:
        sys.setrecursionlimit(limit)
    assert found == [({2}, True), ({2}, False), ({3}, True)]


class Noisy(toys.Linear):
    def prepare(self, source, *, train):
        return ({"x": random.random()} for _ in range(20))


def test_a_prepare_that_draws_random_numbers_keeps_its_first_result():
    assert column("data.npz", "x", Noisy()) == column("data.npz", "x", Noisy())


class Centred(toys.Linear):
    def prepare(self, source, *, train):
        if train:
            self.mean = np.mean([row["x"] for row in source])
        return ({"x": row["x"] - getattr(self, "mean", 0)} for row in source)


class CentredAtOnce(Centred):
    def prepare(self, source, *, train):
        return list(super().prepare(source, train=train))


class Numbered(toys.Linear):
    def __init__(self):
        self.numbers = {}

    def prepare(self, source, *, train):
        return ({"x": self.numbers.setdefault(float(row["x"]), len(self.numbers))} for row in source)


@pytest.mark.parametrize(("kind", "expected"), [(Centred, [4.5]), (CentredAtOnce, [4.5]), (Numbered, [9])])
def test_evaluation_sees_what_prepare_learned_from_the_training_data(kind, expected):
    np.savez("data.npz", x=np.arange(10.0))
    for _ in ("cold", "warm"):
        found = inputs("data.npz", kind(), eval="data.npz[9:]")
        assert [row["x"] for row in found.evals["eval"].source] == expected


class Lazy(toys.Linear):
    @functools.cached_property
    def factor(self):
        return 2

    def prepare(self, source, *, train):
        print("preparing")
        return [{"x": row["x"] * self.factor} for row in source]


def test_a_cached_property_is_no_change_to_the_task(start):
    assert [start(Lazy()), start(Lazy())] == [(2, True), (2, False)]


def test_what_describe_found_in_a_text_is_kept_until_its_inputs_change(capsys):
    Path("a.txt").write_text("text\n")
    found = []
    for value in (2, 2, 3):
        describe = "Scaled.describe = lambda self, source: print('describing') or {'size': args.size}"
        write_experiment(1, f"args = argparse.Namespace(size={value})\n{describe}\ndel Scaled.prepare")
        task = importlib.import_module("experiment").make()
        found.append((inputs("a.txt", task).task.info["size"], "describing" in capsys.readouterr().out))
    assert found == [(2, True), (2, False), (3, True)]
