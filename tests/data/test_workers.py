"""Worker processes give the bits of threads, and their faults are errors with a name."""

import json
import os
import signal
import threading
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest

import elf
from elf.data import parallel
from elf.data.cache import reading
from tests import runs, toys
from tests.data.sources import write, write_shards

pytestmark = pytest.mark.usefixtures("in_a_fresh_folder")

ROWS = [{"x": [n / 7, 1.0], "id": n} for n in range(40)]
SHIFT = 0


class Noisy(toys.Linear):
    def __init__(self, fault=None):
        self.fault, self.start = fault, 0.0

    def transform(self, example, rng, *, train):
        early, late = runs.order([12, 36], 40, seed=0)
        if self.fault == "raises" and example["id"] == early:
            warnings.warn("an odd colour", UserWarning, stacklevel=1)
            os.kill(os.getpid(), signal.SIGTERM)
        if self.fault == "raises" and example["id"] == late:
            raise KeyError("no such colour")
        if self.fault == "dies" and example["id"] == late:
            os.kill(os.getpid(), signal.SIGKILL)
        value = np.asarray(example["x"] if "x" in example else example["image"].reshape(-1)[:2], np.float32)
        return {"x": value + rng.normal(size=2) + SHIFT}


def config(train, kind, **data):
    data = {"train": train, "worker_kind": kind, "workers": 1, **data}
    return runs.config(data=data, steps=12, batch_size=4, log={"tensorboard": False, "report": False})


@pytest.mark.slow
def test_processes_give_the_same_bits_as_threads_for_every_kind_of_source(monkeypatch):
    real = runs.ROOT / "tests/data"
    sources = [
        write_shards("a/{}.jsonl.zst", ROWS, [10, 30]),
        str(write("a.npz", ROWS)),
        f"{real}/written_by_tools/photos-*.tar",
        f"{real}/written_by_tools/photos-*.parquet",
        "tfds:squares@train",
        "python:tests.data.test_workers:rows",
    ]
    mixture = [{"name": str(number), "source": source} for number, source in enumerate(sources)]
    data = {"eval": sources[0], "tfds_dir": f"{real}/written_by_tensorflow"}
    before = psutil.Process().children()
    threads = elf.train(config(mixture, "threads", **data, workers=2), "threads", task=Noisy())
    runs.train(config(mixture, "processes", **data), "processes", 6, task=Noisy())
    monkeypatch.setattr(reading, "_SMALL_BYTES", 0)
    assert runs.bits(elf.train(config(mixture, "processes", **data), "processes", task=Noisy())) == runs.bits(threads)
    assert runs.records("processes") == runs.records("threads")
    assert psutil.Process().children() == before


def rows():
    return ROWS


@pytest.mark.slow
def test_a_worker_that_dies_is_an_error_and_the_steps_before_are_saved():
    with pytest.raises(elf.RunError, match=r"a data worker .* was killed by SIGKILL. .* out of memory") as caught:
        elf.train(config(str(write("a.jsonl", ROWS)), "processes"), "run", task=Noisy("dies"))
    assert "loading the batch of step" in "".join(caught.value.__notes__)
    assert 1 <= runs.saved("run")[-1] <= 9


@pytest.mark.slow
def test_a_workers_errors_and_warnings_arrive_and_a_signal_to_it_alone_does_nothing():
    with pytest.warns(UserWarning, match="an odd colour"), pytest.raises(KeyError, match="no such colour") as caught:
        elf.train(config(str(write("a.jsonl", ROWS)), "processes"), "run", task=Noisy("raises"))
    assert "in transform" in "".join(caught.value.__notes__) and runs.saved("run") == [9]


@pytest.mark.slow
def test_what_a_worker_cannot_have_is_named(monkeypatch):
    settings = config(str(write("a.jsonl", ROWS)), "processes")
    task = Noisy()
    task.lock = threading.Lock()
    with pytest.raises(elf.ConfigError, match=r"data.worker_kind: the task or the data cannot be pickled .*lock"):
        elf.train(settings, "locked", task=task)
    monkeypatch.setitem(globals(), "SHIFT", 1)
    with pytest.raises(elf.ConfigError, match="a worker process gives other examples"):
        elf.train(config("a.jsonl", "processes", workers=2), "shifted", task=Noisy())
    assert not runs.saved("shifted")  # No batch of either worker was trained on.


class Unloadable:
    def __reduce__(self):
        return open, ("no such file",)


def test_each_call_of_a_function_that_a_worker_cannot_load_names_the_cause():
    pool, function = parallel.Pool(1), parallel.Function(Unloadable())
    for _ in range(2):
        with pytest.raises(parallel.UnsendableError, match="no such file"):
            pool.call(function, None)
    assert pool.call(parallel.Function(abs), -3) == (3, [])
    pool.close()


SCRIPT = """
import json, sys, flax.linen, elf
print("the script begins")

class Task(elf.FlaxTask):
    def transform(self, example, rng, *, train):
        return {"x": example["x"] + rng.normal()}

task = Task(flax.linen.Dense(1), lambda out, batch: out[:, 0] ** 2, inputs="x")
elf.train(json.loads(sys.argv[1]), "run", task=task)
"""


@pytest.mark.slow
def test_a_script_needs_no_main_guard():
    Path("script.py").write_text(SCRIPT)
    code, output = runs.finish(runs.start("script.py", json.dumps(config(str(write("a.jsonl", ROWS)), "processes"))))
    assert code == 0 and output.count("the script begins") == 1, output
