"""An accelerator with room to spare keeps a save's copy itself, so the loop does not wait for the host."""

import threading

import jax
import pytest

import elf
from elf.cluster import sharding
from elf.rundir import saver
from tests import runs, toys

CONFIG = runs.config(
    steps=6,
    checkpoint={"every": 3},
    log={"every": 1, "tensorboard": False, "report": False},
    lora={"rank": 2},
    mesh={"data": 2, "fsdp": 2},
)
GIVEN = {"task": toys.linen_task(), "train_data": toys.blobs()}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("plain")
    elf.train(CONFIG, workdir, **GIVEN)
    return workdir


@pytest.mark.parametrize("free_bytes", [10**9, 100])
def test_a_save_holds_its_own_step_wherever_its_copy_waits(tmp_path, monkeypatch, plain, free_bytes):
    has_gone_on, to_host, on_devices = threading.Event(), sharding.to_host, set()

    def move_late(copy):
        assert has_gone_on.wait(60)
        on_devices.update(isinstance(array, jax.Array) for array in copy.values())
        return to_host(copy)

    monkeypatch.setattr(saver, "_free_bytes", lambda device: free_bytes)
    monkeypatch.setattr(saver, "to_host", move_late)
    with elf.iterate(CONFIG, tmp_path, **GIVEN) as records:
        for record in records:
            if record.step == 5:
                has_gone_on.set()
    assert on_devices == {free_bytes > 100}
    for step in (3, 6):
        assert runs.bits(elf.load(tmp_path, step=step)) == runs.bits(elf.load(plain, step=step))
