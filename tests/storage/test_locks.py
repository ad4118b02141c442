"""File systems whose locks are missing or local, as the manuals of Lustre and NFS describe them."""

import errno
import fcntl
import os
import threading
import types

import psutil
import pytest

import elf
from elf.storage import locks
from tests.data.sources import column


@pytest.fixture
def without_flock(tmp_path, monkeypatch):
    """Below `tmp_path`, as on Lustre with `noflock`."""
    flock = fcntl.flock

    def unsupported(file, operation):
        if str(tmp_path) in os.fspath(file.name):
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
        flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", unsupported)


def test_the_cache_works_without_flock(tmp_path, without_flock):
    (tmp_path / "rows.jsonl").write_text('{"x": 1}\n')
    assert column(tmp_path / "rows.jsonl", "x", cache_dir=str(tmp_path / "cache")) == [1]
    assert list(tmp_path.glob("cache/*/index.json"))


def test_without_flock_one_process_at_a_time_still_builds(tmp_path, without_flock):
    has_entered = threading.Event()

    def enter():
        with locks.exclusive(tmp_path / "lock"):
            has_entered.set()

    with locks.exclusive(tmp_path / "lock"):
        threading.Thread(target=enter).start()
        assert not has_entered.wait(0.2)
    assert has_entered.wait(60)


@pytest.mark.parametrize("options", ["rw,localflock,lazystatfs", "rw,vers=3,nolock", "rw,local_lock=flock"])
def test_a_lock_that_holds_on_one_machine_only_gets_a_warning(tmp_path, monkeypatch, options):
    mounts = {"/": "rw", str(tmp_path / "local"): options, str(tmp_path / "local" / "inner"): "rw,local_lock=none"}
    table = [types.SimpleNamespace(mountpoint=place, opts=opts) for place, opts in mounts.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: table)
    with pytest.warns(elf.ElfWarning, match="holds only on this machine"):
        locks.take(tmp_path / "local" / "lock", tmp_path).close()
    locks.take(tmp_path / "local" / "inner" / "lock", tmp_path).close()
