import threading
import time

import numpy as np
import pytest

import elf
from elf import RunError
from tests import runs, toys
from tests.cluster import trouble


class DeadShare:
    """It hangs at the batch of step 6."""

    def __init__(self):
        self.back = threading.Event()

    def __len__(self):
        return 80

    def __getitem__(self, index):
        if index == runs.order(np.array(40), 80, seed=0):
            self.back.wait(30)
        return {"x": np.ones(1)}


@pytest.mark.parametrize(("data", "saved"), [({"workers": 0, "prefetch": 0}, 1), ({"workers": 2}, 5)])
@pytest.mark.slow
def test_a_stalled_loader_is_named_with_its_stack_and_its_good_steps_are_saved(tmp_path, capsys, data, saved):
    config, share = runs.config(steps=10, guard={"stall_seconds": 2}, data=data), DeadShare()
    with pytest.raises(RunError, match=rf"waited over 2 s .* for the data loader's batches from step {saved + 1} on"):
        elf.train(config, tmp_path, task=toys.Linear(), train_data=share)
    share.back.set()
    assert "self.back.wait(30)" in capsys.readouterr().err
    assert runs.saved(tmp_path)[-1] in range(saved, 6)


class Hanging(toys.Linear):
    """It hangs in one of its hooks, once `is_armed` says so."""

    def __init__(self, place, is_armed):
        super().__init__()
        self.place, self.is_armed, self.back = place, is_armed, threading.Event()

    def at(self, place):
        if place == self.place and self.is_armed():
            self.back.wait(30)

    def transform(self, example, rng, *, train):
        self.at("training" if train else "evaluation")
        return example

    def evaluate(self, variables, batches, key):
        if self.place == "evaluate":
            self.place = "evaluation"
        return {"rows": sum(len(batch["x"]) for batch in batches)}


@pytest.mark.parametrize(
    ("place", "is_late", "awaited", "saved"),
    [
        ("training", False, "the first training", []),
        ("evaluation", False, "the first batch of eval", []),
        ("evaluation", True, "a batch of eval", [2]),
        ("evaluate", True, "a batch of eval", [4]),
    ],
)
@pytest.mark.slow
def test_every_wait_for_data_is_timed(tmp_path, capsys, place, is_late, awaited, saved):
    task = Hanging(place, lambda: not is_late or (tmp_path / "history.jsonl").exists())
    config = runs.config(guard={"stall_seconds": 1}, eval={"every": 2, "task_every": 4}, ema=None)
    with pytest.raises(RunError, match=f"waited over 1 s .* for {awaited}"):
        elf.train(config, tmp_path, task=task, train_data=toys.blobs(), eval_data=toys.blobs(8))
    task.back.set()
    assert "self.back.wait(30)" in capsys.readouterr().err
    assert runs.saved(tmp_path) == saved


class DeadFromTheStart(DeadShare):
    def __getitem__(self, index):
        time.sleep(30)


def dead_share():
    return DeadFromTheStart()


@pytest.mark.slow
def test_a_source_that_hangs_at_its_first_example_is_named_in_training_and_in_elf_eval(tmp_path):
    data = {"train": "python:tests.toys:blobs"}
    config = runs.config(task={"name": "tests.toys:Linear"}, data=data, guard={"stall_seconds": 1})
    dead = "python:tests.cluster.test_stalls:dead_share"
    with pytest.raises(RunError, match="waited over 1 s"):
        elf.train(config | {"data": {"train": dead}}, tmp_path)
    elf.train(config, tmp_path)
    code, output = runs.finish(runs.start("-m", "elf", "eval", f"--workdir={tmp_path}", f"--config.data.eval={dead}"))
    assert code == 1 and "error: Stalled: waited over 1 s" in output


@pytest.mark.slow
def test_a_stalled_device_is_named_and_the_process_exits(tmp_path):
    process, _ = trouble.start(tmp_path, "device", "--config.guard.stall_seconds=1")
    code, output = runs.finish(process)
    assert code == 1 and "for the device to finish step" in output and "MainThread:" in output


class Slow(toys.Linear):
    def evaluate(self, variables, batches, key):
        time.sleep(1.5)
        return {}


@pytest.mark.slow
def test_a_slow_evaluation_is_no_stall(tmp_path):
    config = runs.config(guard={"stall_seconds": 1}, ema=None, eval={"task_every": 3})
    assert elf.train(config, tmp_path, task=Slow(), train_data=toys.blobs()).step == 4
