"""What every child process promises. This file imports nothing slow, since the children import it too."""

import os
import signal
import time

import psutil
import pytest

from elf.cluster import children
from elf.cluster.signals import StopSignals


def speaks_and_ends(parent, end):
    parent.send("last words")
    end()


@pytest.mark.parametrize(
    ("end", "how"),
    [
        (lambda: os._exit(3), "exited with code 3"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed by SIGKILL"),
    ],
)
def test_a_childs_last_message_arrives_and_then_its_end_is_named(end, how):
    child = children.Child(f"{__name__}:speaks_and_ends", end)
    assert child.wait(60) and child.receive() == "last words"
    with pytest.raises(children.Exited, match=how):
        child.receive()


def catches_late(parent):
    parent.receive()
    with children.catching(signals := StopSignals()):
        parent.send(signals.is_requested)


def test_a_stop_signal_waits_until_the_child_can_catch_it():
    child = children.Child(f"{__name__}:catches_late")
    child.terminate()
    assert child.receive(0.01) is None
    child.send("go on")
    assert child.receive() is True and child.wait(60)


def hangs(parent, file):
    parent.clean_up = file.touch
    parent.send(os.getpid())
    time.sleep(600)


def has_a_child(parent, file):
    child = children.Child(f"{__name__}:hangs", file)
    parent.send(child.receive())
    time.sleep(600)


@pytest.mark.parametrize("own_group", [False, True])
def test_after_sigkill_an_orphan_cleans_up_and_exits_and_a_killed_group_leaves_none(tmp_path, own_group):
    child = children.Child(f"{__name__}:has_a_child", tmp_path / "clean", own_group=own_group)
    grandchild = psutil.Process(child.receive())
    children.kill_all([child])
    deadline = time.monotonic() + 60
    while is_alive(grandchild):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert (tmp_path / "clean").exists() == (not own_group)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
