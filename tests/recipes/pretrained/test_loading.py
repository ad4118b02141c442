"""What `task.pretrained` sets, what it refuses, and what a run keeps of it."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import elf
from elf.recipes.lm import LanguageModel
from elf.recipes.text.huggingface.weights import Weights
from tests import runs
from tests.cluster import pod
from tests.recipes.pretrained.models import arrays, chat, command, config, write_model


def weights_of(folder):
    return LanguageModel(pretrained=str(folder)).init(jax.random.key(0), {})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gemma"}, "model_type 'gemma', and the ones that are implemented are gpt2, llama"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "the RoPE scaling 'yarn' is not implemented"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2}}, "the RoPE scaling 'linear' is not implemented"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 4}}, "low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor: 0.5"),
        ({"hidden_act": "relu"}, 'hidden_act: "relu"'),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantisation is not implemented"),
        ({"model_type": "mistral", "sliding_window": 32}, "sliding_window .* Use at most 32"),
        ({"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, "most 8"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx: true"),
        ({"hidden_size": "16"}, 'hidden_size: "16". It must be a positive integer'),
    ],
)
def test_a_feature_that_is_not_implemented_is_refused_by_name(settings, message):
    with pytest.raises(elf.ConfigError, match=message):
        elf.train(config(write_model(**settings)), "run")


def test_a_sliding_window_that_covers_the_context_is_no_obstacle():
    assert runs.task_of(config(write_model(model_type="mistral", sliding_window=64))).context == 64


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"layers": 4}, "task.layers: it is 4, but model has 2"),  # 4 is also the key's default.
        ({"positions": "learned"}, "task.positions"),
        ({"context": 129}, "task.context: 129 is too long for model. Use at most 128"),
        ({"tokenizer": "bytes"}, "task.tokenizer: bytes is not the tokenizer"),
        ({"pretrained": "./modle"}, "task.pretrained: .*modle"),
    ],
)
def test_a_key_that_contradicts_the_model_is_an_error(task, message):
    with pytest.raises(elf.ConfigError, match=message):
        elf.train(config(write_model(), task=task), "run")


def test_the_context_is_by_default_the_models_limit_or_2048():
    assert LanguageModel(pretrained=write_model("short")).context == 128
    assert LanguageModel(pretrained=write_model("long", max_position_embeddings=8192)).context == 2048


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.norm.weight": None}, "model.norm.weight is missing"),
        ({"model.norm.bias": np.zeros(16, "f")}, "model.norm.bias is not a part of such a model"),
        ({"model.norm.weight": np.ones(15, "f")}, r"has the shape \(15,\), not \(16,\)"),
        ({"model.norm.weight": np.ones(16, "i1")}, "has the type I8, and quantisation is not implemented"),
        ({"model.norm.weight": np.full(16, np.nan, "f")}, "model.norm.weight in .* not finite"),
    ],
)
def test_weights_that_do_not_fit_are_named(change, message):
    weights = {name: array for name, array in (arrays() | change).items() if array is not None}
    with pytest.raises(elf.ConfigError, match=message):
        weights_of(write_model(weights=weights))


def test_a_cut_file_a_pickle_and_a_false_tie_are_named():
    file = Path(write_model(), "model.safetensors")
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(elf.ConfigError, match=r"cannot read .*model\.safetensors"):
        weights_of("model")
    file.rename("model/pytorch_model.bin")
    with pytest.raises(elf.ConfigError, match=r"pytorch_model\.bin is never read"):
        weights_of("model")
    with pytest.raises(elf.ConfigError, match="their values differ"):
        weights_of(write_model("tied", tie_word_embeddings=True))


def test_a_tied_head_is_compared_with_all_of_the_table(monkeypatch):
    monkeypatch.setattr("elf.recipes.text.huggingface.weights._ROWS_AT_ONCE", 100)
    weights = arrays()
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].copy()
    assert "head" not in weights_of(write_model("same", weights, tie_word_embeddings=True))["params"]
    weights["lm_head.weight"][-1] += 1
    with pytest.raises(elf.ConfigError, match="their values differ"):
        weights_of(write_model("other", weights, tie_word_embeddings=True))


def test_weights_in_many_files_are_those_of_one():
    expected, whole = runs.bits(weights_of(write_model())), arrays()
    Path("model/model.safetensors").unlink()
    files = {name: f"part-{number % 3}.safetensors" for number, name in enumerate(whole)}
    for file in set(files.values()):
        safetensors.numpy.save_file({name: whole[name] for name in whole if files[name] == file}, f"model/{file}")
    index = Path("model/model.safetensors.index.json")
    index.write_text(json.dumps({"weight_map": files}))
    assert runs.bits(weights_of("model")) == expected
    index.write_text(json.dumps({"weight_map": {"lm_head.weight": "../other.safetensors"}}))
    with pytest.raises(elf.ConfigError, match="not a file beside it"):
        weights_of("model")


def test_code_that_comes_with_a_model_is_not_run():
    write_model(auto_map={"AutoModelForCausalLM": "modeling.Mine"})
    Path("model/modeling.py").write_text("open('ran', 'w')")
    with pytest.warns(elf.ElfWarning, match="That is never run"):
        weights_of("model")
    assert not Path("ran").exists()


def test_each_device_reads_only_its_own_part_of_a_matrix(monkeypatch):
    read, sizes = Weights.read, {}

    def recorded(self, name, index):
        sizes[name] = max(sizes.get(name, 0), (part := read(self, name, index)).size)
        return part

    monkeypatch.setattr(Weights, "read", recorded)
    settings = config(write_model(), task={"scan": True}, mesh={"data": 1, "fsdp": 2, "tensor": 2}, batch_size=4)
    assert command("eval", settings) == 0
    assert sizes["blocks/up/kernel"] == 2 * 16 * 24 // 4
    assert sizes["tokens/embedding"] == 264 * 16 // 2  # Only a multiple of 64 rows is split on `tensor`.


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, {}])
def test_a_run_resumes_evaluates_samples_and_exports_without_its_model(lora):
    settings = config(write_model(), lora=lora)
    calm = elf.train(settings, "calm")
    runs.train(settings, "run", 2)
    shutil.rmtree("model")
    stored = runs.parse_yaml(Path("run/config.yaml").read_text())["task"]
    assert (stored["layers"], stored["kv_heads"], stored["rope_base"], stored["packing"]) == (2, 2, 500, "documents")
    assert runs.bits(elf.train(settings, "run")) == runs.bits(calm)
    assert runs.history("run")[-1] == (2, {})
    for flags in (["eval"], ["sample", "--prompt=a", "--length=2"], ["export", "--format=huggingface", "--out=out"]):
        assert runs.command(*flags, "--workdir=run") == 0


@pytest.mark.slow
def test_two_hosts_fine_tune_a_sharded_model_and_one_resumes_it(tmp_path):
    rows = [chat(f"say {number}", str(number)) for number in range(12)]
    keys = {"lora": {}, "batch_size": 4, "optimizer": {"name": "sgd", "learning_rate": 0.1}, "ema": {}}
    settings = config(write_model(), rows, task={"scan": True}, **keys)
    elf.train(settings, "calm")
    mesh = {"data": 1, "fsdp": 2, "tensor": 2}
    pod.assert_ends(pod.train(tmp_path / "run", settings | {"mesh": mesh}, "--stop_after_step=2"), 0, 0)
    elf.train(settings, "run")
    pod.assert_same_to_rounding("run", "calm")
    assert runs.saved("run", "frozen") == [2]


def test_another_pretrained_model_is_refused_on_a_resume_and_in_a_fork():
    first, other = write_model("first"), write_model("other")
    runs.train(config(first), "run", 1)
    fork = {"init": {"from": "run", "state": "all"}}
    for workdir, keys in (("run", {}), ("fork", fork)):
        with pytest.raises(elf.ConfigError, match=r"task.pretrained: it is .*other.*--accept_changes"):
            elf.train(config(other) | keys, workdir)
    runs.train(config(other), "run", 2, accept_changes=True)
    assert runs.bits(elf.train(config(other), "run")) == runs.bits(elf.train(config(first), "calm"))
