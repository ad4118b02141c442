import re
import threading

import numpy as np
import pytest

import elf
from tests import runs, toys

SGD = {"name": "sgd", "learning_rate": 1.0, "clip": None}


def test_330_steps_make_330_updates_and_the_last_is_logged_evaluated_and_saved(tmp_path):
    data = {"x": np.ones((40, 1))}
    config = runs.config(steps=330, optimizer=SGD, checkpoint={"every": 100, "keep": None}, eval={"every": 200})
    config["log"]["every"] = 150
    state = elf.train(config, tmp_path, task=toys.Linear(), train_data=data, eval_data=data)
    assert (state.step, state.params["w"][0]) == (330, -330)
    assert runs.saved(tmp_path) == [100, 200, 300, 330]
    assert elf.load(tmp_path, weights="raw", step=200)["params"]["w"] == -200
    found = [
        (r["step"], r.get("train/loss"), r.get("train/epoch"), r.get("eval/raw/loss")) for r in runs.records(tmp_path)
    ]
    assert found == [(150, -74.5, 30, None), (200, None, None, -200), (300, -224.5, 60, None), (330, -314.5, 66, -330)]


def test_how_often_a_run_logs_evaluates_saves_or_prefetches_changes_no_bit(tmp_path):
    def train(name, **keys):
        config = runs.config(steps=24, **keys)
        return elf.train(
            config, tmp_path / name, task=toys.linen_task(), train_data=toys.blobs(), eval_data=toys.blobs(8)
        )

    busy = train("busy", log=runs.log(1), eval={"every": 5}, checkpoint={"every": 11}, data={"prefetch": 0})
    assert runs.bits(busy) == runs.bits(train("calm")) != runs.bits(train("other", seed=1))


def test_four_devices_give_the_same_run_as_one_to_rounding(tmp_path):
    def train(devices):
        config = runs.config(steps=10, batch_size=16, mesh={"data": devices}, optimizer=SGD | {"learning_rate": 0.1})
        return elf.train(config, tmp_path / str(devices), task=toys.linen_task(), train_data=toys.blobs())

    one, four = train(1), train(4)
    assert len(four.params["head"]["kernel"].devices()) == 4
    np.testing.assert_allclose(four.params["head"]["kernel"], one.params["head"]["kernel"], atol=1e-5)


def test_epochs_set_the_length_and_batches_run_across_their_ends(tmp_path):
    config = runs.config(steps=None, epochs=4, optimizer=SGD)
    state = elf.train(config, tmp_path, task=toys.Linear(), train_data={"x": np.eye(10)})
    assert state.step == 5
    assert state.params["w"].tolist() == [-4 / 8] * 10


def test_fewer_examples_than_a_batch_still_train_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="batch_size is 8 and there are only 3"):
        state = elf.train(
            runs.config(steps=3, optimizer=SGD), tmp_path, task=toys.Linear(), train_data={"x": np.eye(3)}
        )
    assert state.params["w"].tolist() == [-1, -1, -1]


def test_a_break_saves_and_leaves_no_thread_of_ours(tmp_path):
    config = runs.config(steps=1000, optimizer=SGD, log=runs.log(10), eval={"every": 15})
    data, steps = {"x": np.ones((8, 1))}, []
    with elf.iterate(config, tmp_path, task=toys.Linear(), train_data=data, eval_data=data) as run:
        for record in run:
            steps.append((record.step, float(record.state.params["w"][0]), "train/loss" in record.metrics))
            if record.step == 20:
                break
    assert steps == [(10, -10, True), (15, -15, False), (20, -20, True)]
    assert runs.saved(tmp_path) == [20]
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("elf")]


class Failing:
    def __init__(self, reads):
        self.reads = reads

    def __len__(self):
        return 64

    def __getitem__(self, index):
        if index == runs.order(np.array(self.reads), 64, seed=0):
            raise OSError("the share is gone")
        return {"x": np.ones(1)}


@pytest.mark.parametrize("data", [{"workers": 0, "prefetch": 0}, {"workers": 3}])
def test_a_loader_that_raises_gets_its_good_steps_saved_and_the_step_named(tmp_path, data):
    config = runs.config(steps=8, optimizer=SGD, data=data)
    with pytest.raises(OSError, match="the share is gone") as caught:
        elf.train(config, tmp_path, task=toys.Linear(), train_data=Failing(reads=20))
    assert "loading the batch of step 3" in "".join(caught.value.__notes__)
    assert "__getitem__" in [entry.name for entry in caught.traceback]
    assert (runs.saved(tmp_path), elf.load(tmp_path, weights="raw")["params"]["w"]) == ([2], -2)


def test_a_count_of_one_is_printed_in_the_singular(tmp_path, capsys):
    data = {"x": np.ones((1, 2), np.float32)}
    elf.train(runs.config(steps=1, batch_size=1), tmp_path, task=toys.Linear(), train_data=data, eval_data=data)
    assert runs.command("export", f"--workdir={tmp_path}", f"--out={tmp_path}/weights.npz") == 0
    output = capsys.readouterr().out
    assert "1 step of 1 example" in output and not re.search(r"(?<![\d.,/])1 (step|example|epoch|array)s", output)
