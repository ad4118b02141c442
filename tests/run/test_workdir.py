import os
import re
import signal

import pytest

import elf
from tests import runs, toys
from tests.cluster import trouble


def test_a_second_run_on_a_live_workdir_is_refused_and_a_reader_is_not(tmp_path):
    config = runs.config(steps=40, checkpoint={"every": 2, "keep": 1}, log=runs.log(4))
    with elf.iterate(config, tmp_path, task=toys.Linear(), train_data=toys.blobs()) as run:
        next(run)
        with pytest.raises(elf.ConfigError, match=f"another run is using .*process {os.getpid()} on "):
            elf.train(config | {"steps": 5}, tmp_path, task=toys.Linear(), train_data=toys.blobs())
        assert all(elf.load(tmp_path)["params"]["w"].any() for _ in run)
    assert "steps: 40" in (tmp_path / "config.yaml").read_text()


def test_of_two_runs_that_start_together_on_a_new_workdir_one_is_refused(tmp_path):
    class Overtaken(toys.Linear):
        def describe(self, source):
            elf.train(runs.config(), tmp_path, task=toys.Linear(), train_data=toys.blobs())
            return {}

    with pytest.raises(elf.ConfigError, match="another run has just used"):
        elf.train(runs.config(), tmp_path, task=Overtaken(), train_data=toys.blobs())


def test_a_killed_run_leaves_no_lock_even_if_its_worker_lives_on(tmp_path):
    def train():
        return elf.train(runs.config(), tmp_path, task=toys.Linear(), train_data=trouble.ones())

    process, output = trouble.start(tmp_path, "fork")
    try:
        with pytest.raises(elf.ConfigError, match=f"process {process.pid} on"):
            train()
        process.kill()
        process.wait()
        assert train().step == 4
    finally:
        process.kill()
        os.kill(int(re.search(r"worker (\d+)", output)[1]), signal.SIGTERM)
    runs.finish(process)  # its output ends only if the worker did, which elf's own handlers must not prevent
