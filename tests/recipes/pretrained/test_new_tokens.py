"""A model that gets a template or tokens that it was not pretrained with learns them, and its export stops."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import elf
from elf.recipes.lm import LanguageModel
from tests import runs
from tests.recipes.pretrained.models import END, OVER, TEMPLATE, TURN, arrays, command, config, write_model

TABLES = "model.embed_tokens.weight", "lm_head.weight"


def exported(form="huggingface"):
    assert runs.command("export", "--workdir=run", f"--format={form}", f"--out={form}") == 0
    (file,) = Path(form).glob("*.safetensors")
    return safetensors.numpy.load_file(file), json.loads(Path(form, "generation_config.json").read_text())


def changed_rows(table, before):
    return np.flatnonzero((table[: len(before)] != before).any(1)).tolist()


def with_an_untrained_end():
    weights = arrays()
    weights["lm_head.weight"][OVER:] = weights["lm_head.weight"][OVER]
    return weights


def test_lora_trains_the_rows_of_a_borrowed_templates_tokens_and_both_exports_stop_at_the_end_of_a_turn():
    settings = config(write_model(template=None), task={"tokenizer": write_model("instruct")}, lora={})
    runs.train(settings, "run", 1)
    shutil.rmtree("instruct")
    elf.train(settings, "run")
    (merged, generation), (adapter, adapters_generation) = exported(), exported("peft")
    assert generation["eos_token_id"] == adapters_generation["eos_token_id"] == [END, OVER]
    indices = json.loads(Path("peft/adapter_config.json").read_text())["trainable_token_indices"]
    for name in TABLES:
        module = name.removesuffix(".weight")
        assert changed_rows(merged[name], arrays()[name]) == indices[module] == [TURN, OVER]
        rows = adapter[f"base_model.model.{module}.token_adapter.trainable_tokens_delta"]
        np.testing.assert_array_equal(rows, merged[name][[TURN, OVER]])


@pytest.mark.parametrize(
    ("weights", "rows"), [(arrays(), []), (with_an_untrained_end(), [OVER])], ids=["all", "but one"]
)
def test_under_its_own_template_lora_trains_only_the_rows_that_pretraining_has_left_alike(weights, rows):
    elf.train(config(write_model(weights=weights), lora={}, steps=1), "run")
    assert changed_rows(exported()[0]["lm_head.weight"], weights["lm_head.weight"]) == rows


def test_freezing_a_table_with_untrained_rows_is_refused():
    settings = config(write_model(weights=with_an_untrained_end()), optimizer={"freeze": {"glob": "head"}})
    with pytest.raises(elf.ConfigError, match=r"optimizer\.freeze: it selects head.*never trained"):
        elf.train(settings, "run")


def test_a_plan_for_lora_needs_no_weights():
    Path(write_model(), "model.safetensors").unlink()
    assert command("plan", config(lora={})) == 0


def small_model():
    """Its tables have no spare row."""
    weights = arrays() | {name: arrays()[name][: OVER + 1] for name in TABLES}
    return write_model(weights=weights, vocab_size=OVER + 1), weights


def test_a_new_token_starts_as_the_mean_of_the_others():
    model, weights = small_model()
    params = LanguageModel(pretrained=model, add_tokens=["<a>", "<b>"]).init(jax.random.key(0), {})["params"]
    for table, name in zip((params["tokens"]["embedding"].value, params["head"].value.T), TABLES, strict=True):
        np.testing.assert_allclose(table, [*weights[name], *[weights[name].mean(0)] * 2], atol=1e-6)


def test_new_tokens_and_a_template_from_a_file_are_trained_kept_and_exported(capsys):
    model, weights = small_model()
    Path("mine.jinja").write_text(template := TEMPLATE.replace("<|over|>", "<stop>"))
    elf.train(config(model, task={"add_tokens": ["<stop>"], "chat_template": "mine.jinja"}, lora={}), "run")
    Path("mine.jinja").unlink()
    merged, generation = exported()
    assert generation["eos_token_id"] == [END, OVER + 1]
    assert not np.allclose(merged["lm_head.weight"][OVER + 1], weights["lm_head.weight"].mean(0), atol=1e-3)
    assert Path("huggingface/chat_template.jinja").read_text() == template
    assert runs.command("export", "--workdir=run", "--format=peft", "--out=peft") == 2
    assert "more tokens than model has embeddings" in capsys.readouterr().err

    again = config("huggingface", steps=1, optimizer={"learning_rate": 0})
    elf.train(again, "again")
    assert runs.records("again")[-1]["eval/raw/loss"] == pytest.approx(runs.records("run")[-1]["eval/raw/loss"], 1e-5)


class Penalised(LanguageModel):
    def loss(self, variables, batch, context):
        output = super().loss(variables, batch, context)
        return elf.Output(output.loss + 0 * variables["params"]["blocks_0"]["up"]["kernel"][0, 0], output.weight)


def test_a_subclass_with_another_loss_sees_merged_weights_and_yet_gets_the_gradients_of_loras_cheap_path():
    settings = config(write_model(), lora={})
    states = [
        elf.train(settings, kind.__name__, task=kind(pretrained="model", context=64))
        for kind in (LanguageModel, Penalised)
    ]
    assert runs.bits(states[0].params) == runs.bits(states[1].params)
