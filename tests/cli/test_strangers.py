"""Somebody else's run directory."""

import shutil
import sys
from pathlib import Path

import pytest

import elf
from tests import runs

THEIRS = """
import pathlib, optax
from tests.toys import Linear, blobs
pathlib.Path("imported").touch()
def rate(progress): return 0.1
def sgd(learning_rate): return optax.sgd(learning_rate)
def same(options, params): return options
def weights(): return {"w": blobs()["x"][0]}
"""


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Its config names their code wherever code can be named, and that code lies in the directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("theirs"))
        Path("theirs.py").write_text(THEIRS)
        config = runs.config(
            task={"name": "theirs:Linear"},
            data={"train": "python:theirs:blobs"},
            init={"from": "theirs:weights"},
            ema={"posthoc_every": 1},
            checkpoint={"best": {"metric": "train/loss", "mode": "min"}},
            optimizer={
                "name": "theirs:sgd",
                "learning_rate": {"schedule": "theirs:rate"},
                "modifiers": [{"name": "theirs:same"}],
            },
        )
        elf.train(config, ".")
        Path("imported").unlink()
    del sys.modules["theirs"]
    return folder


@pytest.fixture(autouse=True)
def inside_a_copy(original, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "run"))


def test_load_export_and_report_run_none_of_its_code():
    Path("config.yaml").write_text("extends: theirs.py\n" + Path("config.yaml").read_text())
    assert elf.load(".", weights="posthoc:0.1", step="best")["params"]["w"].shape == (4,)
    assert runs.command("export", "--workdir=.", "--out=a.npz") == runs.command("report", "--workdir=.") == 0
    assert not Path("imported").exists()


def test_a_yaml_tag_that_would_call_python_is_refused(capsys):
    Path("config.yaml").write_text("a: !!python/object/apply:os.mkdir [imported]")
    assert runs.command("report", "--workdir=.") == 2
    assert "config.yaml:1" in capsys.readouterr().err and not Path("imported").exists()


def test_a_report_is_not_written_through_a_link(tmp_path):
    (tmp_path / "profile").write_text("mine")
    Path("report.html").unlink()
    Path("report.html").symlink_to(tmp_path / "profile")
    assert runs.command("report", "--workdir=.") == 0
    assert (tmp_path / "profile").read_text() == "mine"
