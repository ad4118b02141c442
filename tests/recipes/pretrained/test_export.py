"""Folders for transformers and for peft. scripts/reproduce/exports.py has those libraries load them."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import elf
from elf.recipes.lm import LanguageModel
from tests import runs, toys
from tests.data.sources import write
from tests.recipes.pretrained.models import CONFIG, END, arrays, config, starting_scores, write_model

SMALL = {"name": "lm", "tokenizer": "bytes", "context": 16, "layers": 1, "heads": 2, "width": 16}
LLAMA = {"positions": "rope", "norm": "rms", "activation": "swiglu"}


def export(form, out="out", workdir="run"):
    return runs.command("export", f"--workdir={workdir}", f"--format={form}", f"--out={out}")


def from_scratch(**task):
    path = str(write("a.jsonl", [{"input_ids": list(b"some text\n"), "labels": list(b"some text\n")}] * 4))
    settings = {"data": {"train": path, "eval": path}, "optimizer": {"learning_rate": 0.05}, "batch_size": 2}
    return runs.config(task=SMALL | {"packing": "documents"} | task, ema=None, sample=None, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("scan", [False, True])
def test_an_adapter_adds_up_to_the_merged_model_which_has_the_runs_loss(scan, capsys):
    lora = {"rank": 2, "alpha": 6, "train": {"glob": "final_norm/*"}}
    elf.train(config(write_model(), task={"scan": scan}, lora=lora), "run")
    assert export("huggingface") == export("peft", "adapter") == 0
    assert json.loads(Path("out/config.json").read_text()) == CONFIG | {"torch_dtype": "float32"}
    scores = starting_scores(config("out"), capsys)
    assert scores["loss"] == pytest.approx(runs.records("run")[-1]["eval/raw/loss"], abs=1e-4)

    settings = json.loads(Path("adapter/adapter_config.json").read_text())
    stored = safetensors.numpy.load_file("adapter/adapter_model.safetensors")
    stored = {name.removeprefix("base_model.model."): array for name, array in stored.items()}
    expected = arrays() | {"model.norm.weight": stored["model.norm.weight"]}
    assert len(settings["target_modules"]) == 14 and settings["modules_to_save"] == ["model.norm"]
    for module in settings["target_modules"]:
        change = stored[f"{module}.lora_B.weight"] @ stored[f"{module}.lora_A.weight"]
        assert abs(change).max() > 1e-3
        expected[f"{module}.weight"] += settings["lora_alpha"] / settings["r"] * change
    for name, array in safetensors.numpy.load_file("out/model.safetensors").items():
        np.testing.assert_allclose(array, expected[name], atol=1e-6, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "family"),
    [
        ({}, "gpt2"),
        (LLAMA | {"kv_heads": 1}, "llama"),
        (LLAMA | {"bias": "qkv"}, "llama"),
        (LLAMA | {"bias": "qkv", "tokenizer": "qwen"}, "qwen2"),
        (LLAMA | {"qk_norm": True}, "qwen3"),
    ],
)
def test_a_model_from_scratch_becomes_one_of_its_family_with_the_same_loss(task, family, capsys):
    Path(write_model("qwen"), "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    settings = from_scratch(**task)
    elf.train(settings, "run")
    assert export("huggingface") == 0
    assert json.loads(Path("out/config.json").read_text())["model_type"] == family
    scores = starting_scores(settings | {"task": {"name": "lm", "pretrained": "out"}}, capsys)
    assert scores["loss"] == pytest.approx(runs.records("run")[-1]["eval/raw/loss"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "form", "message"),
    [
        ({"norm": "rms"}, "huggingface", "task.norm: rms has no Hugging Face model"),
        (LLAMA | {"activation": "gelu"}, "huggingface", "task.activation: gelu has no Hugging Face model"),
        ({}, "peft", "this run has no `lora`"),
    ],
)
def test_what_stands_in_the_way_of_an_export_is_named(task, form, message, capsys):
    elf.train(from_scratch(**task), "run")
    assert export(form) == 2
    assert message in capsys.readouterr().err and not Path("out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["huggingface", "peft"])
def test_a_tokenizer_that_leaves_its_own_config_behind_says_what_it_took_from_that(form):
    """GPT-2's names neither its class nor its end token."""
    Path(write_model(), "tokenizer_config.json").write_text('{"model_max_length": 9}')
    task = {"tokenizer": "model"} if form == "huggingface" else {}
    settings = from_scratch(**task) if task else config(rows=[{"text": "a" * 60}] * 2, lora={})
    elf.train(settings, "run")
    assert export(form) == 0
    expected = {"model_max_length": 9, "tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>"}
    assert json.loads(Path("out/tokenizer_config.json").read_text()) == expected


def settings_in(file):
    return json.loads(Path(file).read_text())


class Bigram(LanguageModel):
    def init(self, key, batch):
        return {"params": {"table": jax.random.normal(key, (256, 256))}}

    def loss(self, variables, batch, context):
        return elf.Output(variables["params"]["table"][batch["ids"]].sum(-1) ** 2)


def test_a_subclass_with_a_network_of_its_own_is_refused(capsys):
    elf.train(from_scratch(name=f"{__name__}:Bigram") | {"steps": 1, "sample": None}, "run")
    assert export("huggingface") == 2
    assert "not those of lm's transformer" in capsys.readouterr().err


def test_a_task_from_python_is_exported_with_the_tokenizer_that_it_read_and_without_a_first_token_that_it_never_saw():
    Path(write_model(adds_first=True), "tokenizer_config.json").write_text(
        '{"tokenizer_class": "GPT2Tokenizer", "add_bos_token": true, "additional_special_tokens": ["<new>"]}'
    )
    task = LanguageModel(tokenizer="model", layers=1, heads=2, width=16, context=16)
    elf.train(runs.config(steps=1, batch_size=1, ema=None), "run", task=task, train_data=[{"text": "a<new>"}])
    shutil.rmtree("model")
    assert export("huggingface") == 0
    tokenizer, its_settings = settings_in("out/tokenizer.json"), settings_in("out/tokenizer_config.json")
    assert tokenizer["post_processor"] is None and tokenizer["added_tokens"][-1]["content"] == "<new>"
    assert its_settings["tokenizer_class"] == "PreTrainedTokenizerFast" and "add_bos_token" not in its_settings
    assert its_settings["eos_token"] == "<|end|>" and settings_in("out/config.json")["eos_token_id"] == END


def test_a_model_on_bytes_names_an_end_token_but_does_not_stop_at_each_line():
    elf.train(from_scratch() | {"steps": 1}, "run")
    assert export("huggingface") == 0
    assert settings_in("out/tokenizer_config.json")["eos_token"] == "\n"
    assert [settings_in(f"out/{name}.json")["eos_token_id"] for name in ("config", "generation_config")] == [10, None]


def test_an_adapter_is_refused_after_a_warm_start_even_if_a_resume_has_forgotten_that(capsys):
    elf.train(config(write_model(), steps=1), "first")
    runs.train(config(lora={}, steps=2, init={"from": "first"}), "run", 1)
    elf.train(config(lora={}, steps=2), "run")
    Path("run/history.jsonl").unlink()
    assert export("peft") == 2 and "took its weights from init.from" in capsys.readouterr().err


def test_another_task_and_an_unknown_format_are_refused(capsys):
    elf.train(runs.config(task={"name": "tests.toys:Fit"}), "run", train_data=toys.line())
    assert export("huggingface") == export("hugginface") == 2
    said = capsys.readouterr().err
    assert "is for the recipe lm" in said and "Did you mean 'huggingface'" in said


@pytest.mark.slow
def test_an_export_replaces_an_earlier_one_and_nothing_else(capsys):
    elf.train(config(write_model(), task={"scan": True}, lora={}), "run")
    before = runs.files(Path("model"))
    assert export("huggingface", "model") == 2
    assert "which elf did not export" in capsys.readouterr().err and runs.files(Path("model")) == before
    assert export("peft") == 0
    Path("out/README.md").write_text("mine")
    assert export("huggingface") == 0
    assert Path("out/README.md").read_text() == "mine" and not list(Path("out").glob("adapter*"))
