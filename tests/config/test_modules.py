"""A config's own folder is searched for its modules, also by later commands."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests import runs

MODULE = """
from tests import toys
class Shifted(toys.Fit):
    def transform(self, example, rng, *, train):
        import beside_helper
        return beside_helper.shift(example)
def make(): return Shifted()
def rows(): return toys.line()
"""
CONFIG = runs.config(
    task={"name": "beside:make"},
    data={
        "train": "python:beside:rows[8:]",
        "eval": "python:beside:rows[:8]",
        "workers": 1,
        "worker_kind": "threads",
    },
)


def command(*words):
    """As a new process would, it starts without the modules."""
    try:
        return runs.command(*words)
    finally:
        for name in ("beside", "beside_helper"):
            sys.modules.pop(name, None)


def test_a_config_and_its_run_work_from_any_folder(tmp_path, monkeypatch, capsys):
    for folder in ("code", "work"):
        (tmp_path / folder).mkdir()
    (tmp_path / "code/beside.py").write_text(f"{MODULE}def get_config(): return {CONFIG}")
    (tmp_path / "code/beside_helper.py").write_text("def shift(example): return example | {'y': example['y'] + 1}")
    (tmp_path / "code/a.yaml").write_text(json.dumps(CONFIG))
    monkeypatch.chdir(tmp_path / "work")
    path = list(sys.path)
    assert command("train", "--config=../code/a.yaml", "--workdir=run", "--stop_after_step=2") == 0
    assert command("train", "--config=run/config.yaml", "--workdir=run") == 0
    assert command("eval", "--workdir=run", "--config.data.worker_kind=processes") == 0
    assert command("prepare", "--config=../code/beside.py") == 0
    assert runs.history("run") == [(0, {}), (2, {})] and sys.path == path

    shutil.move("../code", "../moved")
    assert command("eval", "--workdir=run") == 2 and str(Path("../code").resolve()) in capsys.readouterr().err
    assert command("eval", "--workdir=run", "--config.python_path=../moved") == 0


@pytest.mark.slow
def test_a_sweeps_trials_find_them_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("code").mkdir()
    Path("code/beside.py").write_text(f"{MODULE}def get_config(): return {CONFIG}")
    Path("code/beside_helper.py").write_text("def shift(example): return example")
    Path("sweep.json").write_text(json.dumps({"metric": "train/loss", "mode": "min", "vary": {"seed": [1]}}))
    assert command("sweep", "--config=code/beside.py", "--sweep=sweep.json", "--workdir=s") == 0
    assert command("eval", "--workdir=s/0") == 0
