"""A run of each stored format, stopped at step 7, and the weights that the same code reached at step 12.

`python -m tests.checkpoint.test_formats` makes that of the present format. A released one is never made again.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

import elf
from elf.rundir.manifest import FORMAT
from tests import runs

FORMATS = Path(__file__).parent / "formats"
CONFIG = {
    "task": {"name": "tests.toys:linen_task", "width": 4},
    "data": {"train": "python:tests.toys:blobs"},
    "steps": 12,
    "batch_size": 8,
    "mesh": {"data": 1},
    # Before BatchNorm a bias has a gradient of rounding errors alone, which Adam would blow up.
    "optimizer": {"name": "muon", "learning_rate": 0.05, "freeze": {"glob": "hidden/bias"}},
    "lora": {"rank": 2, "train": {"not": {"glob": "hidden/*"}}},
    "checkpoint": {"every": None},
    "log": {"every": 5, "tensorboard": False},
}


def weights(workdir):
    return runs.flatten({name: elf.load(workdir, weights=name) for name in ("raw", "ema")})


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_run_opens_and_resumes_to_what_its_own_release_reached(tmp_path, version):
    workdir, expected = shutil.copytree(FORMATS / str(version), tmp_path / "run"), np.load(FORMATS / f"{version}.npz")
    assert elf.load(workdir)["params"]["head"]["kernel"].shape == (4, 3)
    assert (
        runs.command("train", f"--config={workdir}/config.yaml", f"--workdir={workdir}", "--config.log.report=false")
        == 0
    )
    found = weights(workdir) | {"losses": [record["train/loss"] for record in runs.records(workdir)]}
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-4, err_msg=name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        runs.train(CONFIG, folder, 7)
        shutil.rmtree(FORMATS / str(FORMAT), ignore_errors=True)
        shutil.copytree(folder, FORMATS / str(FORMAT), ignore=shutil.ignore_patterns(".lock", "report.html"))
        for note in (FORMATS / str(FORMAT)).rglob("commit_success.txt"):
            note.write_text("")  # it holds the path that it was saved at
        elf.train(CONFIG, folder)
        losses = [record["train/loss"] for record in runs.records(folder)]
        np.savez(FORMATS / f"{FORMAT}.npz", **weights(folder), losses=losses)
