import json
import os
import re
import shlex
import shutil
import signal
import sys
import time

import pytest

import elf
from tests import isolated, runs
from tests.cluster import pod
from tests.launch import gcloud

GPU, SLURM, TPU = LAUNCHERS = [runs.ROOT / "scripts" / f"launch_{name}.sh" for name in ("gpu", "slurm", "tpu")]
AWKWARD = ["--a=two words", "--b='single' \"double\"", "--c=$HOME $(touch no) `touch no` \\ & *", "--d=é\nEND", ""]
STOPPABLE = (
    "trap 'echo signal >>signals; sleep 0.3; exit 75' TERM INT USR1\ntouch started\nwhile :; do sleep 0.05; done"
)


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")


def program(path, text):
    with open(path, "w") as file:
        file.write(f"#!/bin/bash\n{text}\n")
    os.chmod(path, 0o755)
    return os.path.abspath(path)


def launch(*command, **options):
    return runs.finish(runs.start_program(*command, **options))


def wait_for(happened, process):
    deadline = time.monotonic() + 200
    while not happened():
        assert process.poll() is None and time.monotonic() < deadline, runs.finish(process)
        time.sleep(0.02)


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    (tmp_path / "cloud").mkdir()
    monkeypatch.setenv("CLOUD", str(tmp_path / "cloud"))
    program("bin/gcloud", f'exec {shlex.join([sys.executable, "-S", gcloud.__file__])} "$@"')
    (tmp_path / "project").mkdir()
    yield tmp_path / "cloud"
    gcloud.power_off(tmp_path / "cloud")


def on_tpu(python, *flags):
    install = f"--install=mkdir -p venv/bin && cp {shlex.quote(python)} venv/bin/python"
    return runs.start_program(TPU, "--poll_seconds=0", "--spot", "--zone=z", install, "--", *flags, cwd="project")


@pytest.mark.parametrize("launcher", LAUNCHERS, ids=lambda path: path.stem)
def test_help_a_dry_run_and_a_wrong_flag_start_nothing(launcher):
    for name in ("sbatch", "gcloud", "python"):
        program(f"bin/{name}", "touch started")
    code, output = launch(launcher, "--help")
    assert code == 0 and output.startswith("Usage: ") and "--dry_run" in output
    code, output = launch(launcher, "--dry_run", "--", "--workdir=gs://bucket/a", "--config.a=b c")
    assert code == 0 and "train.py --workdir=gs://bucket/a '--config.a=b c'" in output
    for flags, message in [(["--config=digits"], "go after --"), (["--max_restarts=x", "--", "a"], "whole number")]:
        code, output = launch(launcher, *flags)
        assert code == 2 and message in output
    assert os.listdir() == ["bin"]


@pytest.mark.parametrize("launcher", LAUNCHERS, ids=lambda path: path.stem)
def test_arguments_arrive_intact(tmp_path, cloud, launcher):
    python = program("my python", f"printf '%s\\0' \"${{@:2}}\" > {tmp_path}/arguments")
    flags = [*AWKWARD, f"--workdir={tmp_path}/run"]
    program("bin/sbatch", "exec bash")
    program("bin/srun", 'while [[ $1 == --* ]]; do shift; done; exec "$@"')
    process = (
        on_tpu(python, *flags) if launcher == TPU else runs.start_program(launcher, "--python", python, "--", *flags)
    )
    code, output = runs.finish(process)
    assert code == 0, output
    assert (tmp_path / "arguments").read_text().split("\0")[:-1] == flags
    assert not list(tmp_path.rglob("no"))


@pytest.mark.parametrize(("exits", "code", "starts"), [("75 75 0", 0, 3), ("75 1 0", 1, 2), ("75 75 75 0", 75, 3)])
def test_the_gpu_launcher_restarts_only_on_75_and_only_so_often(tmp_path, exits, code, starts):
    python = program("python", f'codes=(_ {exits}); echo >>starts; exit "${{codes[$(wc -l <starts)]}}"')
    assert launch(GPU, f"--python={python}", "--max_restarts=2", "--", "--flag")[0] == code
    assert len((tmp_path / "starts").read_text()) == starts


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_the_gpu_launcher_passes_a_signal_on_once_and_waits_for_the_save(tmp_path, number):
    process = runs.start_program(
        GPU, f"--python={program('python', STOPPABLE)}", "--", "--flag", start_new_session=True
    )
    wait_for((tmp_path / "started").exists, process)
    os.killpg(process.pid, number)  # as a terminal does
    assert (runs.finish(process)[0], (tmp_path / "signals").read_text()) == (75, "signal\n")


def test_the_tpu_is_deleted_after_a_failure_and_after_a_stop_that_is_passed_on(tmp_path, cloud):
    code, output = runs.finish(on_tpu(program("python", "echo broken; exit 1"), "--workdir=gs://bucket/a"))
    assert code == 1 and "broken\n" in output
    process = on_tpu(program("python", f"cd {tmp_path}\n{STOPPABLE}"), "--workdir=gs://bucket/a")
    wait_for((cloud / "worker1/elf-run/pid").exists, process)
    wait_for((tmp_path / "started").exists, process)
    process.terminate()
    assert runs.finish(process)[0] == 75
    assert (cloud / "calls").read_text().split() == ["create", "delete"] * 2


def test_a_workdir_that_would_be_deleted_with_the_tpu_is_refused(cloud):
    code, output = launch(TPU, "--", "--config=digits", "--workdir", "runs/a")
    assert code == 2 and "Use gs://" in output and not list(cloud.iterdir())


CONFIG = pod.config(steps=120, accumulation={}, checkpoint={"every": 40}, eval={"every": None}, log={"every": 10})
CONFIG["optimizer"] = {"name": "sgd", "momentum": 0.9, "learning_rate": 0.003}


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    """Two hosts of one device each, through the GPU launcher."""
    folder, port = tmp_path_factory.mktemp("calm"), pod.free_port()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    flags = [f"--python={sys.executable}", f"--coordinator=localhost:{port}", "--num_processes=2"]
    train = ["--", f"--config={folder}/config.json", f"--workdir={folder}/run"]
    processes = [runs.start_program(GPU, *flags, f"--process_id={n}", *train) for n in (0, 1)]
    pod.assert_ends([runs.finish(process) for process in processes], 0, 0)
    return runs.bits(elf.load(folder / "run")), runs.records(folder / "run")


@pytest.mark.slow
def test_a_preempted_tpu_is_made_again_and_its_run_ends_as_a_calm_one(tmp_path, cloud, calm):
    (tmp_path / "project" / "my config.json").write_text(json.dumps(CONFIG))
    joining = f"--coordinator=127.0.0.1:{pod.free_port()} --num_processes=2 --process_id=$WORKER"
    (tmp_path / "hold").touch()
    python = program("python", f'HOLD={tmp_path}/hold exec {shlex.quote(sys.executable)} "$@" {joining}')
    process = on_tpu(python, "--config=my config.json", f"--workdir={tmp_path}/run")
    try:
        wait_for(lambda: runs.saved(tmp_path / "run"), process)
        (cloud / "state").write_text("SUSPENDING")
        gcloud.power_off(cloud)
        (tmp_path / "hold").unlink()
        (cloud / "state").write_text("SUSPENDED")
    finally:
        code, output = runs.finish(process)
    assert code == 0 and re.search("was preempted.*Resuming from step.*Finished at step 120", output, re.S), output
    assert (cloud / "calls").read_text().split() == ["create", "delete"] * 2
    assert (runs.bits(elf.load(tmp_path / "run")), runs.records(tmp_path / "run")) == calm


@pytest.mark.skipif(not shutil.which("slurmctld", path="/usr/sbin"), reason="Slurm is not installed")
@pytest.mark.slow
def test_a_signalled_slurm_job_is_requeued_and_ends_as_a_calm_one(tmp_path, request):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    program("stoppable", STOPPABLE)
    job = [f"--python={sys.executable}", "--gpus_per_node=0", "--tasks_per_node=2", "--time=60"]
    script, env = runs.ROOT / "tests/launch/slurm.sh", {"PATH": f"{os.environ['PATH']}:/usr/sbin"}
    code, output = isolated.run(script, tmp_path, SLURM, *job, "--", "--config=config.json", "--workdir=run", env=env)
    assert code == 0, output
    assert re.findall(r"JobState=(\w+).*?Restarts=(\d)", output, re.S) == [("COMPLETED", "1"), ("CANCELLED", "0")], (
        output
    )
    assert (runs.bits(elf.load(tmp_path / "run")), runs.records(tmp_path / "run")) == request.getfixturevalue("calm")
