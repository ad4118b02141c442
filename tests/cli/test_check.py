"""`elf train --check`, with real processes and signals."""

import json
import re
import signal

import pytest

import elf
from tests import runs, toys
from tests.cluster import pod

CHECKS = [
    "join",
    "devices",
    "collective",
    "workdir",
    "config",
    "batch",
    "compile",
    "steps",
    "save",
    "restore",
    "cleanup",
]
CONFIG = runs.config(
    task={"name": "tests.cli.failing_host:Task"}, data={"train": "python:tests.toys:blobs"}, steps=1000, mesh={}
)


def passed(output):
    return re.findall(r"^(\w+) +ok +[\d.]+ s  ", output, re.M)


def failed(output):
    return "\n".join(f"{check} {cause}" for check, cause in re.findall(r"^(\w+) +FAILED +[\d.]+ s  (.*)", output, re.M))


def check(folder, workdir, *flags, config=CONFIG):
    (folder / "a.json").write_text(json.dumps(config))
    return runs.command("train", "--check", f"--config={folder}/a.json", f"--workdir={workdir}", *flags)


@pytest.mark.slow
def test_beside_a_live_run_it_prints_a_line_for_each_check_and_changes_nothing(tmp_path, monkeypatch, capsys):
    workdir = tmp_path / "run"
    (tmp_path / "wandb").mkdir()
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_DIR", str(tmp_path / "wandb"))
    config = runs.config(log={"every": 2, "report": False})
    runs.train(config, workdir, 1, toys.Linear(), toys.blobs())
    with elf.iterate(config, workdir, task=toys.Linear(), train_data=toys.blobs()) as records:
        next(records)
        before = sorted(workdir.rglob("*")), runs.files(workdir), (workdir / ".lock").read_text()
        capsys.readouterr()
        flags = ["--config.log.wandb={project: p}", "--config.guard.skip_steps=[[1, 20]]"]  # Such skips are no failure.
        assert check(tmp_path, workdir, *flags) == 0
        output = capsys.readouterr().out
        assert (sorted(workdir.rglob("*")), runs.files(workdir), (workdir / ".lock").read_text()) == before
        assert next(records).step == 4
    assert passed(output) == CHECKS and len(output.splitlines()) == len(CHECKS)
    assert not list((tmp_path / "wandb").iterdir())


@pytest.mark.slow
def test_two_hosts_pass_with_a_sharded_state_and_leave_no_workdir(tmp_path):
    results = pod.train(tmp_path / "run", pod.config(mesh={"data": 1, "fsdp": 2, "tensor": 2}), "--check")
    pod.assert_ends(results, 0, 0)
    assert [passed(output) for _, output in results] == [CHECKS, []]
    assert "4 x cpu, 2 on each host" in results[0][1]
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("last_env", "flag", "line"),
    [
        ({"TROUBLE": "dies"}, "", r"on host 1 \(.*\): its process was killed"),
        ({"TROUBLE": "stalls"}, "", r"steps on host 1 \(.*\): Stalled: .* for the data loader"),
        ({"JAX_NUM_CPU_DEVICES": "2"}, "", "devices .* host 1 has 2 x cpu, and host 0 has 1 x cpu"),
        ({}, "--workdir={}/elsewhere/run", "workdir on host 1 .* is not shared"),
    ],
    ids=["dies", "stalls", "other devices", "other workdir"],
)
def test_a_failure_on_one_host_ends_both_with_its_cause_and_leaves_nothing(tmp_path, last_env, flag, line):
    config = CONFIG | {"guard": {"stall_seconds": 3}} if last_env.get("TROUBLE") == "stalls" else CONFIG
    last_flags = [flag.format(tmp_path)] if flag else []
    results = pod.train(tmp_path / "run", config, "--check", devices=1, last_env=last_env, last_flags=last_flags)
    pod.assert_ends(results, 1, 1)
    for _, output in results:
        assert re.search(line, failed(output)), output
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]


@pytest.mark.slow
@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 1), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_signal_ends_a_check_that_is_stuck_and_the_scratch_folder_goes(tmp_path, number, code):
    (process,) = pod.start(tmp_path / "run", CONFIG, "--check", hosts=1, devices=1, env={"TROUBLE": "stalls"})
    assert any("stuck" in line for line in process.stdout)  # Several threads print it, so it may share a line.
    assert list(tmp_path.glob("run/check-*"))
    process.send_signal(number)
    assert runs.finish(process)[0] == code  # This also waits for the worker, which holds the same pipe.
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trouble", "flag", "line"),
    [
        ("", "--config.batch_size=many", "config .*batch_size"),
        ("raises", "--config.seed=1", "steps .*OSError: the disk is gone"),
        ("other bits", "--config.seed=1", "restore .* step came back with other bits"),
    ],
)
def test_a_mistake_in_the_config_an_error_or_a_changed_bit_fails_with_1(
    tmp_path, monkeypatch, capsys, trouble, flag, line
):
    monkeypatch.setenv("TROUBLE", trouble)
    assert check(tmp_path, tmp_path / "new/run", flag) == 1
    assert re.search(line, failed(capsys.readouterr().out))
    assert not (tmp_path / "new").exists()


def test_a_host_whose_peers_never_come_fails_the_join(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("elf.cli.check._LIMIT_SECONDS", 0.3)
    flags = [f"--coordinator=127.0.0.1:{pod.free_port()}", "--num_processes=2", "--process_id=1"]
    assert check(tmp_path, tmp_path / "run", *flags) == 1
    assert re.match("join on host 1 .* Start the same command on every host", failed(capsys.readouterr().out))
