"""The examples, copied to an empty folder and run as their docstrings say, but smaller."""

import runpy
import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

import elf
from tests import runs
from tests.data.sources import write
from tests.recipes.pretrained.models import write_model

SMALL = ["--config.mesh.data=1", "--config.checkpoint.every=null", "--config.eval.every=50%"]


pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(runs.ROOT / "examples", tmp_path / "mine"))


def test_diffusion_learns_and_its_report_shows_samples_of_the_ema(tmp_path):
    data = "--config.data={train: tfds:digits@train, eval: tfds:digits@test}"
    flags = ["--config.task.width=8", "--config.steps=60", "--config.optimizer.name=adamw", data, *SMALL]
    assert runs.command("train", "--config=diffusion.py", "--workdir=run", *flags) == 0
    assert runs.records("run")[-1]["eval/ema/loss"] < 1.3  # a model that says 0 scores 1.7
    assert Image.open("run/samples/60-ema.png").size == (4 * 10, 10)
    assert 'alt="step 60-ema"' in (tmp_path / "mine/run/report.html").read_text()


def test_distillation_follows_its_teacher():
    def train(workdir, *flags):
        flags = ["--config=distillation.py", f"--workdir={workdir}", "--config.steps=300", *SMALL, *flags]
        assert runs.command("train", *flags) == 0
        return elf.load(workdir, weights="raw")

    taught = train("taught")
    assert runs.records("taught")[-1]["eval/ema/accuracy"] > 0.7
    assert runs.bits(taught) != runs.bits(train("steady", "--config.ema.decay.end=0.9"))


def test_fine_tuning_starts_from_an_export_and_stops_early(tmp_path):
    example, digits = runpy.run_path("fine_tuning.py"), load_digits()
    for number, image in enumerate(digits.images[:40]):  # with labels that cannot be learned
        (folder := tmp_path / "photos" / "abc"[number % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(15 * image)).save(folder / f"{number}.png")
    network = {"name": "classify", "model": "resnet", "widths": [4, 4], "depth": 1}
    elf.train(runs.config(task=network, data={"train": "tfds:digits@train"}), "base")
    assert runs.command("export", "--workdir=base", "--out=base.safetensors") == 0
    config = example["config"]("base.safetensors", tmp_path / "photos") | {"mesh": {"data": 1}}
    best = example["fine_tune"](config | {"task": config["task"] | network | {"image_size": 8}}, "tuned")
    losses = {record["step"]: record["eval/ema/loss"] for record in runs.records("tuned")}
    assert max(losses) == min(losses, key=losses.get) + example["PATIENCE"] < 100
    assert runs.bits(best) == runs.bits(elf.load("tuned", step=min(losses, key=losses.get)))
    assert best["params"]["head"]["kernel"].shape == (4, 3)


def test_the_own_loop_learns():
    assert runpy.run_path("own_loop.py")["main"]() > 0.88


def test_dpo_starts_level_with_its_reference_and_learns_the_preference(tmp_path):
    write_model()
    write("preferences.jsonl", [{"prompt": f"{n}?", "chosen": " yes", "rejected": " no"} for n in range(40)])
    flags = ["--config.task.pretrained=model", "--config.task.context=16", "--config.task.end_token=<|end|>"]
    flags += ["--config.optimizer.learning_rate=0.01", "--config.steps=30", "--config.log.every=1", *SMALL]
    assert runs.command("train", "--config=dpo.py", "--workdir=run", *flags) == 0
    first, *_, last = runs.records("run")
    assert first["train/loss"] == pytest.approx(np.log(2), abs=1e-5)
    assert last["eval/raw/loss"] < 0.5 and last["eval/raw/accuracy"] == 1
    assert runs.command("export", "--workdir=run", "--format=peft", "--out=adapter") == 0
