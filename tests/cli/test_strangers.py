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
    Path("report.html").unlink(missing_ok=True)
    Path("report.html").symlink_to(tmp_path / "profile")
    assert runs.command("report", "--workdir=.") == 0
    assert (tmp_path / "profile").read_text() == "mine"


@pytest.mark.parametrize(
    "command",
    [
        ["eval", "--workdir=."],
        ["sample", "--workdir=."],
        ["predict", "--workdir=.", "--data=a.npz", "--out=a.parquet"],
        ["replay", "--workdir=.", "--step=1"],
        ["export", "--workdir=.", "--format=huggingface", "--out=out"],
        ["train", "--config=config.yaml", "--workdir=."],
        ["plan", "--config=config.yaml"],
    ],
)
def test_no_command_imports_the_code_in_its_folder(capsys, command):
    assert runs.command(*command) == 2
    assert "name it again: --config." in capsys.readouterr().err and not Path("imported").exists()


def test_the_flags_that_the_refusals_name_let_its_code_run(capsys):
    flags = ["--config.data.eval=python:theirs:blobs"]
    try:
        for _ in range(3):
            assert runs.command("eval", "--workdir=.", *flags) == 2
            flags.append(capsys.readouterr().err.split()[-1])
        assert runs.command("eval", "--workdir=.", *flags) == 0
    finally:
        sys.modules.pop("theirs", None)


INSTALLED = """
from __future__ import annotations
import elf
from tests.toys import Linear
class Own(Linear): pass
def annotated() -> elf.Task: return Linear()
def plain(): return Linear()
"""


@pytest.fixture
def naming(tmp_path, monkeypatch):
    """Gives the run a task and nothing else of theirs. The user is in a folder of their own, above the run."""
    files = {
        "site-packages/installed.py": INSTALLED,
        "site-packages/unrelated.py": "open('imported', 'w').close()",
        "mine.py": "from shutil import copyfile\nimport os\nfrom tests.toys import Linear\ndef make(): return Linear()",
        "their-code/beside_the_run.py": "open('imported', 'w').close()",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    monkeypatch.chdir(tmp_path)

    def name(task, **options):
        config = runs.config(
            task={"name": task, **options}, data=dict.fromkeys(["train", "eval"], "python:tests.toys:blobs")
        )
        Path("run/config.yaml").write_text(runs.dump_yaml(config | {"python_path": [str(tmp_path / "their-code")]}))

    yield name
    for module in ("installed", "mine", "run"):
        sys.modules.pop(module, None)


@pytest.mark.parametrize(
    "task",
    [
        "shutil:copyfile",
        "mine:copyfile",
        "mine:os.rename",
        "elf.storage.files:shutil.copyfile",
        "unrelated:make",
        "run.theirs:Linear",
        "beside_the_run:make",
        "installed:plain",
    ],
)
def test_its_config_calls_nothing_but_a_task_or_the_users_own_code(naming, capsys, task):
    naming(task, src="mine.py", dst="imported")
    assert runs.command("eval", "--workdir=run") == 2
    assert f"--config.task.name={task}" in capsys.readouterr().err and not Path("imported").exists()


@pytest.mark.parametrize("task", ["mine:make", "installed:Own", "installed:annotated"])
def test_a_task_and_the_users_own_code_need_no_flag(naming, task):
    naming(task)
    assert runs.command("eval", "--workdir=run") == 0


def test_a_run_of_an_installed_project_resumes_with_its_stored_config(naming):
    naming("installed:plain")
    runs.train(runs.parse_yaml(Path("run/config.yaml").read_text()), "own", 2)
    assert elf.train("own/config.yaml", "own").step == 4
