import threading
import time

import numpy as np
import pytest

import elf
from elf.data.order import shuffled
from elf.errors import RunError
from tests import runs, toys
from tests.cluster import trouble


class DeadShare:
    """It hangs at the batch of step 6."""

    def __init__(self):
        self.back = threading.Event()

    def __len__(self):
        return 80

    def __getitem__(self, index):
        if index == shuffled(np.array(40), 80, seed=0):
            self.back.wait(30)
        return {"x": np.ones(1)}


@pytest.mark.parametrize(("data", "saved"), [({"workers": 0, "prefetch": 0}, 1), ({"workers": 2}, 5)])
def test_a_stalled_loader_is_named_with_its_stack_and_its_good_steps_are_saved(tmp_path, capsys, data, saved):
    config, share = runs.config(steps=10, guard={"stall_seconds": 2}, data=data), DeadShare()
    with pytest.raises(RunError, match=rf"waited over 2 s .* for the data loader's batches from step {saved + 1} on"):
        elf.train(config, tmp_path, task=toys.Linear(), train_data=share)
    share.back.set()
    assert "self.back.wait(30)" in capsys.readouterr().err
    assert runs.saved(tmp_path)[-1] in range(saved, 6)


def test_a_stalled_device_is_named_and_the_process_exits(tmp_path):
    process, _ = trouble.start(tmp_path, "device", "--config.guard.stall_seconds=1")
    code, output = runs.finish(process)
    assert code == 1 and "for the device to finish step" in output and "MainThread:" in output


class Slow(toys.Linear):
    def evaluate(self, variables, batches, key):
        time.sleep(1.5)
        return {}


def test_a_slow_evaluation_is_no_stall(tmp_path):
    config = runs.config(guard={"stall_seconds": 1}, ema=None, eval={"task_every": 3})
    assert elf.train(config, tmp_path, task=Slow(), train_data=toys.blobs()).step == 4
