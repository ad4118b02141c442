"""A fork is checked as a resume is, and takes from its checkpoint whatever gave the weights their meaning."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import elf
from tests import runs, toys
from tests.run.test_changes import Knobs

FORK = {"init": {"from": "main", "state": "all"}}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Counting(toys.Linear):
    """With plain SGD, each weight ends as minus the number of times that its example was seen."""

    def loss(self, variables, batch, context):
        return elf.Output(len(batch["x"]) * batch["x"] @ variables["params"]["w"])


def train_counting(workdir, stop=None, **keys):
    config = runs.config(optimizer={"name": "sgd", "learning_rate": 1, "clip": None}, ema=None, **keys)
    config = {key: value for key, value in config.items() if key != "steps" or "epochs" not in keys}
    return runs.train(config, workdir, stop, Counting(), {"x": np.eye(48, dtype=np.float32)})


def test_forks_with_other_batch_sizes_see_each_example_once_an_epoch(tmp_path):
    first, second, third = 4, 8, 2
    train_counting(tmp_path / "a", 16 // first, batch_size=first, epochs=1)
    steps = 16 // first + 16 // second
    train_counting(tmp_path / "b", steps, batch_size=second, epochs=1, init={"from": f"{tmp_path}/a", "state": "all"})
    last = {"batch_size": third, "epochs": 1, "init": {"from": f"{tmp_path}/b", "state": "all"}}
    train_counting(tmp_path / "c", steps + 1, **last)
    assert (train_counting(tmp_path / "c", **last).params["w"] == -1).all()
    assert json.loads((tmp_path / "c/metrics.jsonl").read_text().splitlines()[-1])["train/epoch"] == 1


def test_a_fork_announces_the_examples_and_epochs_that_it_then_logs(capsys):
    batch_size = 24
    train_counting("main", steps=6)
    capsys.readouterr()
    train_counting("fork", steps=12, batch_size=batch_size, **FORK)
    seen, epochs = re.search(r"(\d+) in all: ([\d.]+) epoch", capsys.readouterr().out).groups()
    assert int(seen) == 48 + 6 * batch_size and float(epochs) == runs.records("fork")[-1]["train/epoch"]


def test_a_fork_may_have_other_data_and_another_seed_and_another_task_only_if_that_is_accepted():
    elf.train(runs.config(), "main", task=Knobs(), train_data=toys.line())
    for task in (Knobs(table=(4.0, 3.0, 2.0, 1.0)), Knobs(power=1)):
        with pytest.raises(elf.ConfigError, match="--accept_changes"):
            elf.train(runs.config(steps=8, **FORK), "fork", task=task, train_data=toys.line())
        assert not Path("fork").exists()
    assert runs.train(runs.config(steps=8, **FORK), "fork", None, task, toys.line(), accept_changes=True).step == 8
    assert elf.train(runs.config(steps=8, **FORK), "data", task=Knobs(), train_data=toys.line(seed=1)).step == 8
    assert elf.train(runs.config(steps=8, seed=1, **FORK), "seed", task=Knobs(), train_data=toys.line()).step == 8


def write_colours(folder, names):
    for name in names:
        Path(folder, name).mkdir(parents=True)
        for number in range(4):
            Image.new("RGB", (2, 2), name).point(lambda value, n=number: value - n).save(
                f"{folder}/{name}/{number}.png"
            )


def test_classes_keep_their_numbers_whatever_the_order_of_the_sources():
    for folder, names in {"a": ["lime", "red"], "b": ["blue", "red"], "all": ["blue", "lime", "red"]}.items():
        write_colours(folder, names)
    a, b = ({"name": name, "source": name} for name in "ab")
    config = runs.config(task={"name": "classify", "model": "mlp", "widths": [8]}, optimizer={"learning_rate": 0.05})
    elf.train(config | {"steps": 30, "data": {"train": [a, b], "eval": "all"}}, "main")
    for name, init, sources in [("fork", {"state": "all"}, [b, a]), ("warm", {"weights": "raw"}, "all")]:
        frozen = {"steps": 31, "optimizer": {"learning_rate": 0}, "init": {"from": "main"} | init}
        for stop in (30, None):
            runs.train(config | frozen | {"data": {"train": sources, "eval": "all"}}, name, stop)
        assert runs.records(name)[-1]["eval/raw/accuracy"] == 1


def test_a_fork_onto_another_text_keeps_the_vocabulary():
    Path("main.txt").write_text("abcd" * 30)
    Path("other.txt").write_text("cd" * 60)
    config = runs.config(task={"name": "lm", "context": 4, "layers": 1, "heads": 1, "width": 8}, sample=None)
    elf.train(config | {"data": {"train": "main.txt"}}, "main")
    elf.train(config | FORK | {"steps": 6, "data": {"train": "other.txt"}}, "fork")
    assert json.loads(Path("fork/task.json").read_text())["characters"] == "abcd"


def test_a_fork_keeps_the_scale_of_its_adapters():
    data = {"task": toys.linen_task(), "train_data": toys.blobs()}
    lora = runs.config(lora={"rank": 2, "alpha": 4})
    elf.train(lora, "main", **data)
    for workdir, keys in (("fork", FORK), ("main", {})):
        with pytest.raises(elf.ConfigError, match=r"lora.alpha: the adapters were trained with 4, and 8 would"):
            elf.train(lora | keys | {"steps": 8, "lora": {"rank": 2, "alpha": 8}}, workdir, **data)
    unwritten = elf.train(lora | FORK | {"steps": 8, "lora": {"rank": 2}}, "fork", **data)
    assert runs.bits(unwritten) == runs.bits(elf.train(lora | {"steps": 8}, "main", **data))
