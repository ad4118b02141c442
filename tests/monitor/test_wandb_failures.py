"""The real client of Weights & Biases, where no server can be reached."""

import json
import sys

import pytest

from tests import isolated, runs

pytestmark = pytest.mark.slow

CONFIG = runs.config(task={"name": "tests.toys:Linear"}, data={"train": "python:tests.toys:blobs"})
OUTAGE = {"WANDB_API_KEY": "a" * 40}
# This is what `Run.step` raises when wandb's own process is too busy to answer.
BUSY = """
import wandb
def time_out(run):
    raise TimeoutError("Timed out waiting for response")
wandb.Run.step = property(time_out)
"""


def train(folder, variables, before=""):
    (folder / "a.json").write_text(
        json.dumps(CONFIG | {"log": {"tensorboard": False, "report": False, "wandb": {"project": "tries"}}})
    )
    env = {f"WANDB_{name}_DIR": str(folder / "home") for name in ("CONFIG", "CACHE", "DATA")}
    env |= {"WANDB_BASE_URL": "http://127.0.0.1:9", "WANDB_INIT_TIMEOUT": "1", "WANDB_API_KEY": ""}
    env |= {"NETRC": str(folder / "netrc")}
    script = f"{before}\nfrom elf.cli.main import script\nscript('train')"
    flags = [f"--config={folder}/a.json", f"--workdir={folder}/run"]
    return isolated.run(sys.executable, "-c", script, *flags, env=env | variables)


@pytest.mark.parametrize(("variables", "expected"), [({}, 2), (OUTAGE, 1)], ids=["no key", "outage"])
def test_a_new_run_exits_with_2_only_if_a_restart_cannot_help(tmp_path, variables, expected):
    code, output = train(tmp_path, variables)
    assert code == expected and "log.wandb: cannot start Weights & Biases" in output, output


def test_a_resume_warns_and_trains_on(tmp_path):
    runs.train(CONFIG, tmp_path / "run", 2)
    code, output = train(tmp_path, {"WANDB_MODE": "offline"}, BUSY)
    assert code == 0 and "warning: cannot start Weights & Biases" in output, output
    assert runs.saved(tmp_path / "run") == [2, 4]
