"""Whole runs of the text recipes with the choices that an accelerator gets."""

import importlib.util
import json
import re
import sys

import pytest

import elf
from tests import accelerators, isolated, runs
from tests.recipes.flow import models

TEXT = [{"text": "a b c d i " * 40}] * 20
LM = {"name": "lm", "tokenizer": "bytes", "context": 136, "layers": 2, "heads": 4, "kv_heads": 2, "width": 32}
LM |= {"positions": "rope", "scan": True, "loss_chunk": 34}
MESHES = {"lm": {"data": 1, "fsdp": 2, "tensor": 2}, "flow": {"data": 2, "fsdp": 2}}


def task_keys(recipe, folder):
    if recipe == "lm":
        return LM
    sizes = {"depth": 1, "width": 32, "heads": 2, "bottleneck_dim": 16, "max_length": 136, "row_group": 2}
    return {"name": "flow", "encoder": models.write_t5(folder / "t5"), "num_samples": 0, "truncate": True, **sizes}


@pytest.mark.parametrize("remat", [True, "attention"])
@pytest.mark.parametrize("recipe", ["lm", pytest.param("flow", marks=pytest.mark.slow)])
def test_the_whole_step_lowers_for_a_tpu_with_kernels_and_without_scores(tmp_path, monkeypatch, recipe, remat):
    accelerators.choose_as_on("tpu", monkeypatch)
    task = task_keys(recipe, tmp_path) | {"remat": remat}
    config = runs.config(task=task, precision="bfloat16", mesh=MESHES[recipe])
    text = runs.lowered_for("tpu", config | {"optimizer": {"name": "muon"}}, tmp_path / "run", TEXT, monkeypatch)
    assert all(f"splash_mha_{kernel}" in text for kernel in ("fwd", "dq", "dkv"))
    scores = re.findall(r"tensor<(?:\d+x){2,}(1\d\d|256)x\1x(?:f32|bf16)>", text)
    assert not scores
    assert "stablehlo.case" not in text


def test_a_sharded_step_with_cudnn_holds_no_address_that_would_change_its_cache_key(tmp_path, monkeypatch):
    accelerators.choose_as_on("gpu", monkeypatch)
    accelerators.trace_real_cudnn(monkeypatch)
    config = runs.config(task=LM | {"layers": 1}, precision="bfloat16", mesh=MESHES["lm"])
    text = runs.lowered_for("cuda", config, tmp_path / "run", TEXT, monkeypatch)
    assert "__cudnn$fmha" in text and "CustomSPMDPartitioning" not in text


def config_file(recipe, folder):
    (folder / "a.txt").write_text("a b c d i " * 800)
    keys = {"task": task_keys(recipe, folder), "data": {"train": f"{folder}/a.txt"}, "mesh": MESHES[recipe]}
    (folder / "a.yaml").write_text(runs.dump_yaml(runs.config(precision="bfloat16", **keys)))
    return folder / "a.yaml"


@pytest.mark.parametrize("recipe", ["lm", "flow"])
@pytest.mark.slow
def test_a_plan_in_bfloat16_is_traced_with_kernels_on_a_sharded_mesh(tmp_path, capsys, recipe):
    assert runs.command("plan", f"--config={config_file(recipe, tmp_path)}") == 0
    assert "takes attention to be fused" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="a TPU's compiler is in the extra `tpu`")
@pytest.mark.parametrize("recipe", ["lm", "flow"])
def test_the_whole_step_compiles_for_a_tpu(tmp_path, recipe):
    flags = [f"--config={config_file(recipe, tmp_path)}", "--target=v5e", "--devices=4", f"--out={tmp_path}/a.json"]
    code, output = isolated.run(sys.executable, "-m", "elf", "plan", *flags, env={})
    assert code == 0, output
    assert json.loads((tmp_path / "a.json").read_text())["sent_bytes"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "platform", "remat"), [("lm", "tpu", "attention"), ("lm", "gpu", "dots"), ("flow", "tpu", "dots")]
)
def test_a_sharded_run_with_kernels_is_the_plain_run_on_one_device(tmp_path, monkeypatch, recipe, platform, remat):
    precision, tolerance = ("bfloat16", 0.05) if platform == "gpu" else ("float32", 1e-3)
    task = task_keys(recipe, tmp_path)
    config = runs.config(task=task, steps=3, precision=precision, optimizer={"name": "sgd", "learning_rate": 0.1})
    start = elf.train(config | {"optimizer": {"name": "sgd", "learning_rate": 0}}, tmp_path / "start", train_data=TEXT)
    plain = elf.train(config, tmp_path / "plain", train_data=TEXT)
    calls = accelerators.run_as_on(platform, monkeypatch)
    config |= {"task": task | {"remat": remat}, "mesh": MESHES[recipe]}
    fused = elf.train(config, tmp_path / "fused", train_data=TEXT)
    assert calls
    assert runs.distance(plain.params, fused.params) < tolerance * runs.distance(plain.params, start.params)
