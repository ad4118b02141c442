"""`--out` writes a new file or replaces its own earlier one, and never touches what a run reads."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

import elf
from tests import runs, toys

COMMANDS = {
    "export": ["export", "--workdir=run"],
    "predict": ["predict", "--workdir=run", "--data=new/*.parquet"],
    "replay": ["replay", "--workdir=run", "--step=1"],
    "plan": ["plan", "--config=a.json"],
    "report": ["report", "--workdir=run"],
    "folder": ["export", "--workdir=tuned", "--format=huggingface"],
}
LM = {"name": "lm", "tokenizer": "bytes", "context": 16, "layers": 1, "heads": 2, "width": 16}


class Fit(toys.Fit):
    def predict(self, variables, batch, context):
        return {"y": batch["x"] @ variables["params"]["w"]}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A run that starts from an export, and a language model that is tuned from an exported folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("project"))
        table = pa.table({name: column.tolist() for name, column in toys.line().items()})
        for name in ("train", "new"):
            os.mkdir(name)
            pq.write_table(table, f"{name}/0.parquet")
        np.savez("eval.npz", **toys.line(seed=1))
        config = runs.config(task={"name": f"{__name__}:Fit"}, data={"train": "train", "eval": "eval.npz[:50%]"})
        elf.train(config, "base")
        assert runs.command("export", "--workdir=base", "--out=start.safetensors") == 0
        Path("a.json").write_text(json.dumps(config | {"init": {"from": "start.safetensors"}}))
        elf.train("a.json", "run")

        Path("text.txt").write_text("some text " * 50)
        config |= {"data": {"train": "text.txt"}, "steps": 1, "sample": None, "ema": None}
        elf.train(config | {"task": LM}, "lm")
        assert runs.command("export", "--workdir=lm", "--format=huggingface", "--out=model") == 0
        elf.train(config | {"task": {"name": "lm", "pretrained": "./model"}}, "tuned")
    return folder


@pytest.fixture(autouse=True)
def project(original, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "project"))
    return Path.cwd()


@pytest.mark.parametrize(
    ("command", "out"),
    [
        ("export", "start.safetensors"),
        ("export", "link.safetensors"),
        ("export", "eval.npz"),
        ("export", "theirs.safetensors"),
        ("export", "model/model.safetensors"),
        ("export", "run/checkpoints/4/a.npz"),
        ("predict", "new/more.parquet"),
        ("predict", "train/more.parquet"),
        ("predict", "alias/more.parquet"),
        ("predict", "elsewhere.parquet"),
        ("replay", "run/metrics.jsonl"),
        ("replay", "run/skipped.jsonl"),
        ("replay", "a.json"),
        ("plan", "a.json"),
        ("plan", "run/task.json"),
        ("report", "index.html"),
        ("folder", "model"),
        ("folder", "model/inner"),
        ("folder", "tuned/pretrained/new"),
    ],
)
def test_no_command_writes_over_or_into_an_input_or_a_file_of_another_kind(project, capsys, command, out):
    Path("link.safetensors").symlink_to("start.safetensors")
    Path("alias").symlink_to("train")
    Path("elsewhere.parquet").touch()
    Path("new/1.parquet").symlink_to("../elsewhere.parquet")
    Path("index.html").write_text("mine")
    safetensors.numpy.save_file({"w": np.ones(1)}, "theirs.safetensors")
    before = runs.files(project)
    assert runs.command(*COMMANDS[command], f"--out={out}") == 2
    assert "cannot write" in capsys.readouterr().err and runs.files(project) == before


def test_a_runs_base_model_is_known_from_another_folder_too(project, monkeypatch):
    shutil.move("tuned", project.parent)
    monkeypatch.chdir(project.parent)
    before = runs.files(project)
    assert runs.command(*COMMANDS["folder"], "--out=project/model") == 2 and runs.files(project) == before


@pytest.mark.parametrize(
    ("command", "out"),
    [
        ("export", "run/a.npz"),
        ("export", "new/a.safetensors"),
        ("predict", "a.parquet"),
        ("replay", "step.json"),
        ("plan", "plan.json"),
        ("report", "run/report.html"),
        ("folder", "model-tuned"),
    ],
)
def test_a_command_replaces_its_own_earlier_output(command, out):
    assert not Path(out).exists()
    assert runs.command(*COMMANDS[command], f"--out={out}") == runs.command(*COMMANDS[command], f"--out={out}") == 0


def test_an_export_that_fails_leaves_the_earlier_one_whole(project, monkeypatch):
    def fill_the_disk(arrays, path, notes):
        Path(path).write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    before = runs.files(project)
    assert runs.command("export", "--workdir=lm", "--format=huggingface", "--out=model") == 2
    assert runs.command("export", "--workdir=base", "--out=start.safetensors") == 2
    assert runs.files(project) == before
