"""Tiny models of each family, against the values that transformers gives."""

import json

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy

import elf
from elf.recipes.lm import LanguageModel
from elf.recipes.lm.generation import Choice, generate
from elf.recipes.text import head
from elf.recipes.text.transformer import Transformer
from elf.runs.stored import Model
from tests import runs
from tests.recipes.pretrained.models import starting_scores

pytestmark = pytest.mark.reference

FAMILIES = ["gpt2", "llama", "mistral", "qwen2", "qwen3"]
MESHES = {"one": {"data": 1}, "fsdp": {"data": 1, "fsdp": 4}, "tensor": {"data": 1, "fsdp": 2, "tensor": 2}}


def logits_of(task, params, ids):
    return head.logits(params, Transformer(task._shape).apply({"params": params}, ids)[0])


def loaded(folder, **options):
    task = LanguageModel(pretrained=str(folder), **options)
    return task, elf.trees.unbox(task.init(jax.random.key(0), {}))["params"]


def config(folder, family, file, **task):
    data = {"train": str(folder / file), "eval": str(folder / file)}
    return runs.config(task={"name": "lm", "pretrained": str(folder / family), **task}, data=data, batch_size=4)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_logits_and_the_token_losses_are_those_of_transformers(reference, family):
    expected = reference("huggingface/logits.npz")
    task, params = loaded(reference("huggingface") / family)
    ids = expected["input_ids"]
    logits, losses = jax.jit(lambda p: (logits_of(task, p, ids), task.token_losses({"params": p}, ids)))(params)
    np.testing.assert_allclose(logits, expected[family], atol=1e-4)
    their_losses = optax.softmax_cross_entropy_with_integer_labels(expected[family][:, :-1], ids[:, 1:])
    np.testing.assert_allclose(losses, their_losses, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("scan", [False, True])
@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("family", FAMILIES)
def test_on_any_mesh_the_loss_and_the_logits_are_those_of_transformers(reference, capsys, family, mesh, scan):
    file = "labelled.jsonl" if scan else "chats.jsonl"
    settings = config(reference("huggingface"), family, file, scan=scan, context=192) | {"mesh": MESHES[mesh]}
    scores, expected = starting_scores(settings, capsys), reference("huggingface/expected.json")[family]
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-4)

    model, values = Model(runs.checked(settings), None), reference("huggingface/logits.npz")
    task, devices, params = model.task, model.mesh, model.load_start({}).by_name["raw"]["params"]
    assert params["tokens"]["embedding"].sharding.is_fully_replicated == (mesh == "one")
    with jax.set_mesh(devices):
        logits = jax.jit(lambda params: logits_of(task, params, np.tile(values["input_ids"], (4, 1))))(params)
    np.testing.assert_allclose(logits, np.tile(values[family], (4, 1, 1)), atol=1e-4)


@pytest.mark.parametrize(("family", "file"), [("gpt2", "labelled.jsonl"), ("llama", "chats.jsonl")])
def test_elf_eval_scores_the_starting_weights_without_a_run(reference, capsys, family, file):
    scores = starting_scores(config(reference("huggingface"), family, file), capsys)
    expected = reference("huggingface/expected.json")[family]
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_smollm2_has_their_loss_with_its_own_tokenizer_and_template(reference, pretrained, capsys):
    name = pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    settings = config(reference("huggingface"), "", "chats.jsonl", pretrained=name, context=256, scan=True)
    scores, expected = starting_scores(settings, capsys), reference("huggingface/expected.json")[name]
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("scan", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_samples_with_the_cache_equal_those_without(reference, family, scan):
    task, params = loaded(reference("huggingface") / family, scan=scan)
    prompt, size = reference("huggingface/logits.npz")["input_ids"][:, :5].astype(np.int32), task._shape.vocabulary
    made = np.array(generate(task._shape, params, jax.random.key(0), prompt, 40, Choice(0, size, 1, size, ())))
    whole = jax.jit(lambda ids: logits_of(task, params, ids))(np.concatenate([prompt, made], 1))
    np.testing.assert_array_equal(whole[:, 4:-1].argmax(-1), made)


def test_the_older_layout_of_a_config_gives_the_same_model(reference, tmp_path):
    folder = reference("huggingface") / "llama"
    settings = json.loads((folder / "config.json").read_text())
    rope = settings.pop("rope_parameters")
    (tmp_path / "config.json").write_text(
        json.dumps(settings | {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope})
    )
    assert LanguageModel(pretrained=str(tmp_path))._shape == LanguageModel(pretrained=str(folder))._shape


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "mesh", "scan"),
    [
        ("gpt2", "tensor", True),
        ("llama", "one", False),
        ("mistral", "fsdp", True),
        ("qwen2", "fsdp", False),
        ("qwen3", "tensor", False),
    ],
)
def test_a_run_that_changes_nothing_has_their_loss_and_exports_their_files(reference, tmp_path, family, mesh, scan):
    folder = reference("huggingface")
    settings = config(folder, family, "labelled.jsonl", scan=scan, context=192) | {"lora": {}, "mesh": MESHES[mesh]}
    elf.train(settings | {"steps": 1, "optimizer": {"name": "sgd", "learning_rate": 0}, "ema": None}, "run")
    expected = reference("huggingface/expected.json")[family]["loss"]
    assert runs.records("run")[-1]["eval/raw/loss"] == pytest.approx(expected, abs=1e-4)
    assert runs.command("export", "--workdir=run", "--format=huggingface", "--out=out") == 0
    ours, theirs = safetensors.numpy.load_file("out/model.safetensors"), {}
    for file in (folder / family).glob("*.safetensors"):
        theirs |= safetensors.numpy.load_file(file)
    assert runs.bits(ours) == runs.bits({name: np.float32(array) for name, array in theirs.items()})
    assert ours.keys() == theirs.keys()
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert (tmp_path / "out" / name).read_bytes() == (folder / family / name).read_bytes()
    ours, theirs = (
        json.loads((at / "tokenizer_config.json").read_text()) for at in (tmp_path / "out", folder / family)
    )
    assert ours.items() >= (theirs | {"tokenizer_class": "PreTrainedTokenizerFast"}).items()
    original = json.loads((folder / family / "config.json").read_text())
    assert json.loads((tmp_path / "out/config.json").read_text()) == original | {"dtype": "float32"}
