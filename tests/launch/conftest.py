import json
import os
import shlex
import sys

import pytest

import elf
from tests import runs
from tests.cluster import pod
from tests.launch import gcloud, programs


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python3").symlink_to(os.path.realpath(sys.executable))  # It has none of elf's packages.
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    """The folder of the stand-in for gcloud. The user has a new home, and no ssh agent."""
    for name in ("cloud", "project", "home"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("CLOUD", str(tmp_path / "cloud"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    programs.program("bin/gcloud", f'exec {shlex.join([sys.executable, "-I", "-S", gcloud.__file__])} "$@"')
    yield tmp_path / "cloud"
    gcloud.power_off(tmp_path / "cloud")


@pytest.fixture(scope="session")
def calm(tmp_path_factory):
    """The weights and the records of a run on two hosts of one device each, through the GPU launcher."""
    folder, port = tmp_path_factory.mktemp("calm"), pod.free_port()
    (folder / "config.json").write_text(json.dumps(programs.CONFIG))
    flags = [f"--python={sys.executable}", f"--coordinator=localhost:{port}", "--num_processes=2", "--max_restarts=0"]
    train = ["--", f"--config={folder}/config.json", f"--workdir={folder}/run"]
    processes = [runs.start_program(programs.GPU, *flags, f"--process_id={n}", *train) for n in (0, 1)]
    pod.assert_ends([runs.finish(process) for process in processes], 0, 0)
    return runs.bits(elf.load(folder / "run")), runs.records(folder / "run")
