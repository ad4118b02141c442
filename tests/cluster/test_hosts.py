"""Real processes on loopback, with JAX's compilation cache on.

scripts/reproduce/elastic.py moves a run between devices for every kind of mesh.
"""

import numpy as np
import pytest

import elf
from tests import runs
from tests.cluster import pod

pytestmark = pytest.mark.slow

MESH = {"data": 1, "fsdp": 2, "tensor": 2}


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("calm")
    elf.train(pod.config(mesh={"data": 1}), workdir)
    return workdir


def test_two_hosts_read_their_own_rows_stop_together_and_resume_on_any_devices(tmp_path, calm):
    config, whole, stopped = pod.config(mesh=MESH), tmp_path / "whole", tmp_path / "stopped"
    results = pod.train(whole, config, env={"READS": str(tmp_path / "reads")})
    pod.assert_ends(results, 0, 0)
    pod.assert_same_to_rounding(whole, calm)
    assert runs.records(whole)[-1]["eval/ema/ids"] == sum(range(37))
    assert ["Finished at step" in output for _, output in results] == [True, False]
    rows = runs.order(np.arange(24 * 16), 400, seed=0).reshape(24, 2, 8)
    for host in (0, 1):
        assert set(np.loadtxt(tmp_path / f"reads{host}")) == set(rows[:, host].flat)

    pod.assert_ends(pod.train(stopped, config, last_env={"EVENT": "SIGTERM 2"}), 75, 75)
    assert runs.saved(stopped)[0] in range(4, 12)
    pod.assert_ends(pod.train(stopped, config, "--stop_after_step=16"), 0, 0)
    assert runs.records(stopped) == [record for record in runs.records(whole) if record["step"] <= 16]
    elf.train(pod.config(mesh={"data": 2, "fsdp": 2}), stopped)
    pod.assert_same_to_rounding(stopped, calm)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.seed=1", "different configs: seed is 0 on host 0 and 1 on host 1"),
        ("--workdir={}/elsewhere", "elsewhere is not shared: host 1"),
    ],
)
def test_hosts_that_do_not_start_alike_are_all_refused(tmp_path, flag, message):
    results = pod.train(tmp_path / "run", pod.config(), last_flags=[flag.format(tmp_path)])
    pod.assert_ends(results, 2, 2)
    assert all(message in output and "Traceback" not in output for _, output in results)


def test_hosts_whose_files_differ_are_refused(tmp_path):
    for host in (0, 1):
        (tmp_path / str(host)).mkdir()
        np.savez(tmp_path / str(host) / "data.npz", **pod.data() | {"id": np.arange(400) + host})
    config = pod.config(data={"train": "~/data.npz"})
    results = pod.train(tmp_path / "run", config, env={"HOME": f"{tmp_path}/0"}, last_env={"HOME": f"{tmp_path}/1"})
    pod.assert_ends(results, 2, 2)
    assert "the hosts have different data" in results[0][1]


@pytest.mark.parametrize(
    ("event", "message"),
    [("mistake 2", "while running as host 1"), ("stall 0", "Stalled: host 1"), ("SIGKILL 2", "")],
)
def test_when_one_host_raises_stalls_or_dies_the_other_exits_too(tmp_path, event, message):
    config = pod.config(steps=10**6, guard={"stall_seconds": 5}, log={"every": 20, "tensorboard": False})
    del config["data"]["eval"]
    (other, _), (code, output) = pod.train(tmp_path / "run", config, devices=1, last_env={"EVENT": event})
    assert not {other, code} & {0, 75} and message in output


@pytest.mark.parametrize("file", ["4/manifest/metadata", "4/arrays/_METADATA"])
def test_a_checkpoint_that_one_host_cannot_read_stops_all_and_stays(tmp_path, file):
    config, workdir = pod.config(steps=6, checkpoint={"every": 2}), tmp_path / "run"
    runs.train(config, workdir, 4)
    before = runs.files(workdir)
    results = pod.train(workdir, config, devices=1, last_env={"UNREADABLE": file})
    pod.assert_ends(results, 1, 1)
    assert "on host 1" in results[0][1]
    for _, output in results:
        assert "cannot read" in output and "Traceback" not in output, output
    assert runs.files(workdir) == before
