import dataclasses
import functools
import json
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import serialization

import elf
from elf.data.formats.python import as_source
from elf.recipes.flow import latents, objective, rows, scores, t5
from elf.recipes.flow.network import Network
from elf.recipes.flow.objective import Split
from elf.recipes.flow.options import Options
from elf.recipes.flow.task import Flow
from elf.recipes.lm import LanguageModel
from elf.recipes.text.pretrained import PretrainedModel
from tests import runs
from tests.data.sources import inputs, write
from tests.data.test_text import TABLE
from tests.recipes.flow import models

PAIRS = [{"input": word, "output": " ".join([word, "i"][: 1 + n % 2])} for n, word in enumerate("abcd")] * 16


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    sizes = {
        "depth": 1,
        "width": 32,
        "heads": 2,
        "bottleneck_dim": 16,
        "max_length": 4,
        "row_group": 2,
        "num_samples": 0,
    }
    prefix = dict.fromkeys(("num_time_tokens", "num_self_cond_cfg_tokens", "num_model_mode_tokens"), 1)
    return {"encoder": models.write_t5(tmp_path_factory.mktemp("hub") / "t5"), **sizes, **prefix}


@pytest.fixture(scope="module")
def translator(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("translator")
    (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, PAIRS)))
    task = {"name": "flow", **tiny, "max_input_length": 1, "pad_token": "eos", "label_drop_prob": 0.1, "num_samples": 8}
    task |= {
        "decoder_noise_scale": 1,
        "samplers": [{"steps": 8, "guidance": 1.5}],
        "cache_latents": True,
        "max_vocabulary": 7,
    }
    (folder / "copy.jsonl").write_bytes((folder / "pairs.jsonl").read_bytes())
    data = {"train": f"{folder}/pairs.jsonl", "eval": f"{folder}/copy.jsonl[:10]"}
    config = runs.config(task=task, data=data, steps=400, batch_size=32, optimizer={"learning_rate": 0.01})
    elf.train(config | {"eval": {"every": None, "weights": ["ema"]}}, folder / "run")
    return folder / "run"


@pytest.mark.slow
def test_a_conditional_model_learns_to_translate_and_to_end(translator):
    record = runs.records(translator)[-1]
    assert record["eval/ema/samples"].split("\n") == [pair["output"] for pair in PAIRS[:8]]
    assert [record[f"eval/ema/{name}"] for name in ("bleu", "rouge1", "rougeL")] == pytest.approx([100] * 3)
    assert record["eval/ema/loss"] == pytest.approx(0.8 * record["eval/ema/l2_loss"] + 0.2 * record["eval/ema/ce_loss"])


@pytest.mark.slow
def test_a_checkpoint_of_the_original_code_is_sampled_without_a_run(translator, tmp_path, capsys):
    params = elf.load(translator)["params"]
    state = {"params": jax.tree.map(np.zeros_like, params), "ema_params1": params, "step": 7}
    (tmp_path / "checkpoint_10").write_bytes(serialization.msgpack_serialize(state))
    (tmp_path / "checkpoint_9").write_bytes(b"cut short")
    command = [
        "sample",
        f"--config={translator}/config.yaml",
        f"--config.init.from={tmp_path}",
        "--prompt=b",
        "--num_samples=1",
    ]
    assert runs.command(*command) == 0
    assert capsys.readouterr().out == "b i\n"
    assert runs.command(*command, "--config.init.step=9") == 2
    assert "cannot read the checkpoint" in capsys.readouterr().err


@pytest.mark.slow
def test_the_loss_is_the_same_on_four_devices_and_under_accumulation(tiny, tmp_path):
    task = {"name": "flow", **tiny, "row_group": 4, "label_drop_prob": 0.3, "remat": True}
    config = runs.config(task=task, steps=3, batch_size=32, log={"every": 1, "tensorboard": False}, ema=None)
    config |= {"optimizer": {"name": "sgd", "learning_rate": 0.5}}
    elf.train(config, tmp_path / "one", train_data=PAIRS)
    elf.train(config | {"mesh": {"data": 4}, "accumulation": {"steps": 2}}, tmp_path / "four", train_data=PAIRS)
    for one, four in zip(runs.records(tmp_path / "one"), runs.records(tmp_path / "four"), strict=True):
        assert four == pytest.approx(one, rel=1e-5)


@pytest.mark.parametrize("group", [2, 5, 16])
def test_the_expected_loss_does_not_depend_on_the_group(tiny, group, monkeypatch):
    """With losses that count a row's kind: 1 for denoising, 10 more if self-conditioned, and 100 for decoding."""

    def kinds(options, network, params, split, x, given, classes, draws, key):
        each = jnp.where(split.places(len(x)) < split.denoisers, 1 + 10 * draws.conditioned, 100)
        return jnp.broadcast_to(each[:, None], given.shape)

    monkeypatch.setattr(objective, "losses", kinds)
    count, task = 8000, Flow(**tiny | {"row_group": group, "self_cond_prob": 0.3})
    batch = {
        "ids": np.ones((count, 4), int),
        "given": np.zeros(count),
        "length": np.full(count, 4),
        "latents": np.ones((count, 4, 1)),
    }
    keys = jax.random.split(jax.random.key(0), count)
    context = elf.Context(
        train=True, step=0, progress=0, key=keys[0], row_keys=keys, mask=None, ema={}, dtype=jnp.float32
    )
    output = jax.jit(task.loss)({"params": {}}, batch, context)
    assert np.average(output.loss, weights=output.weight) == pytest.approx(0.8 * (1 + 10 * 0.3) + 0.2 * 100, abs=0.15)


def test_the_draws_follow_their_laws():
    keys = jax.random.split(jax.random.key(0), 4000)
    draws = jax.device_get(jax.jit(lambda keys: objective.draw(Options(), Split(1, 1, 1), keys, (2, 1)))(keys))
    t, mix, share = (
        np.log(draws.t / (1 - draws.t)),
        np.log(draws.mix / (1 - draws.mix)),
        np.log((1 + draws.w) / 1.5) / np.log(4),
    )
    found = [(x.mean(), x.std()) for x in (t, mix, share, draws.noise, draws.conditioned)]
    np.testing.assert_allclose(found, [(-1.5, 0.8), (0.8, 0.8), (0.5, 12**-0.5), (0, 1), (0.5, 0.5)], atol=0.04)
    assert np.abs(np.corrcoef([t, *mix.T, share, draws.conditioned]) - np.eye(5)).max() < 0.05


@pytest.mark.slow
def test_rows_that_share_a_pass_get_the_losses_that_they_would_get_alone_and_dropout_spares_the_target(tiny):
    task, rng = Flow(**tiny | {"depth": 4, "proj_dropout": 1e-9}), np.random.default_rng(0)
    shapes = jax.eval_shape(task.init, jax.random.key(0), {})["params"]
    params = jax.tree.map(lambda x: rng.normal(0, 0.2, x.shape).astype("float32"), shapes)
    x, given, mixed = rng.normal(size=(8, 4, 16)), np.arange(4) < rng.integers(3, size=(8, 1)), Split(4, 3, 2)

    @functools.partial(jax.jit, static_argnums=0)
    def losses(split, key=None):
        draws = objective.draw(task, mixed, jax.random.split(jax.random.key(0), 8), (4, 16))
        return objective.losses(task, task._network, params, split, x, given, given.astype(int), draws, key)

    alone = np.where(np.arange(8)[:, None] % 4 < 3, losses(Split(1, 1, 1)), losses(Split(1, 0, 0)))
    np.testing.assert_allclose(losses(mixed, jax.random.key(1)), alone, rtol=1e-4)


@pytest.mark.slow
def test_rematerialising_saves_memory_and_changes_no_gradient_and_dropout_is_in_the_middle_half():
    plain, rng = Network(8, 3, 8, 16, 2, 4, (1, 1, 1), dropout=0.5), np.random.default_rng(0)
    inputs = *rng.normal(size=(2, 2, 64, 8)).astype("float32"), np.ones(2), np.ones(2)
    shapes = jax.eval_shape(lambda: plain.init(jax.random.key(0), *inputs, method="denoise"))["params"]
    params = jax.tree.map(lambda x: rng.normal(0, 0.2, x.shape).astype("float32"), shapes)

    def loss(network, params, key):
        return (network.apply({"params": params}, *inputs, method="denoise", rngs={"dropout": key}) ** 2).mean()

    kept, again = (
        jax.jit(jax.value_and_grad(functools.partial(loss, network))).lower(params, jax.random.key(0)).compile()
        for network in (plain, plain.clone(remat=True))
    )
    assert again.memory_analysis().temp_size_in_bytes < kept.memory_analysis().temp_size_in_bytes / 2
    close = functools.partial(np.testing.assert_allclose, atol=1e-5)
    jax.tree.map(close, again(params, jax.random.key(0)), kept(params, jax.random.key(0)))

    def drops(layer):
        others = {
            name: jax.tree.map(np.zeros_like, p) for name, p in params.items() if re.match(f"blocks_[^{layer}]", name)
        }
        return kept(params | others, jax.random.key(0))[0] != kept(params | others, jax.random.key(1))[0]

    assert [layer for layer in range(8) if drops(layer)] == [2, 3, 4, 5]


def test_rows_are_cut_and_padded_and_outputs_end_at_the_first_eos(tiny):
    task = Flow(**tiny | {"max_input_length": 2, "pad_token": "eos"})
    made = inputs(TABLE, task, eval=str(TABLE))
    found = [(row["ids"].tolist(), row["given"], row["length"]) for row in made.train.source]
    assert found[:4] == [([5, 6, 3, 1], 2, 3), ([7, 4, 5, 1], 1, 3), ([6, 7, 8, 1], 0, 3), ([8, 9, 9, 1], 2, 3)]
    assert made.evals["eval"].source[2]["reference"] == "Grüße"
    assert [rows.output(task, ids, 1) for ids in ([9, 3, 4, 5], [9, 3, 1, 5])] == [[3, 4], [3]]


def test_cached_latents_are_the_encoders_with_and_without_the_condition(tiny):
    batch = inputs(TABLE, Flow(**tiny, cache_latents=True, label_drop_prob=0.1)).train.source.take(np.arange(5))
    task, drop = Flow(**tiny), np.arange(5) % 2 == 1
    fresh = jax.jit(functools.partial(latents.of, task))(
        t5.load(PretrainedModel(tiny["encoder"], "")), {name: batch[name] for name in ("ids", "given", "length")}, drop
    )
    np.testing.assert_allclose(latents.of(task, None, batch, drop), fresh, rtol=1e-3, atol=1e-4)
    assert not np.allclose(batch["latents"], batch["latents_dropped"], atol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("block", [4, 5])
def test_the_encoder_gives_the_same_when_it_takes_its_queries_in_blocks(tiny, monkeypatch, block):
    weights, ids = t5.load(PretrainedModel(tiny["encoder"], "")), np.random.default_rng(0).integers(5, size=(2, 12))
    allowed = t5.readable(np.arange(12) < [[12], [9]], np.arange(12) < [[3], [0]], np.array([True, False]))
    whole = t5.encode(weights, ids, allowed)
    monkeypatch.setattr(t5, "_QUERY_BLOCK", block)
    np.testing.assert_allclose(t5.encode(weights, ids, allowed), whole, atol=1e-5)


@pytest.mark.slow
def test_an_unconditional_model_is_scored_by_each_sampler(tiny, tmp_path):
    (tmp_path / "a.txt").write_text("a b c\nd e f g h\n" * 8)
    scorer = {
        "scorer": models.write_gpt2(tmp_path / "gpt2"),
        "scorer_max_length": 16,
        "num_samples": 3,
        "sample_batch_size": 2,
    }
    task = {
        "name": "flow",
        **tiny,
        **scorer,
        "samplers": [{"steps": 2}, {"method": "sde", "steps": 2, "time_schedule": "uniform"}],
    }
    config = runs.config(
        task=task, data={"train": f"{tmp_path}/a.txt"}, precision="bfloat16", ema=None, mesh={"data": 2}
    )
    elf.train(config, tmp_path / "run")
    record = runs.records(tmp_path / "run")[-1]
    for prefix in ("eval/raw/", "eval/raw/sampler2/"):
        assert 1 < record[f"{prefix}gen_ppl"] < 50 and 0 <= record[f"{prefix}entropy"] <= math.log(4)
        assert record[f"{prefix}samples"].count("\n") == 2


@pytest.mark.slow
def test_each_kind_of_sampler_runs_with_x64_enabled(tiny, tmp_path):
    samplers = [
        {"method": "ode", "steps": 2, "time_schedule": "uniform"},
        {"method": "sde", "steps": 2, "time_schedule": "logit_normal"},
    ]
    task = {"name": "flow", **tiny, "max_input_length": 1, "num_samples": 2, "samplers": samplers}
    with jax.enable_x64():
        elf.train(runs.config(task=task, steps=1, ema=None), tmp_path, train_data=PAIRS, eval_data=PAIRS[:2])
    assert len([name for name in runs.records(tmp_path)[-1] if "bleu" in name]) == 2


def test_gen_ppl_pools_tokens_and_makes_a_short_text_pay_for_its_ending(tmp_path):
    model = models.write_gpt2(tmp_path / "gpt2")
    task = LanguageModel(pretrained=model)
    losses = task.token_losses(task.init(jax.random.key(0), {}), np.array([[3, 4, 3, 5], [6, 7, 1, 1]]))
    scored = [-losses[place] for place in [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1)]]
    found = scores.Scorer(model, 4, 3)(["a b a c and more", " ", "d e"])
    assert found["gen_ppl"] == pytest.approx(np.exp(-np.mean(scored)), rel=1e-5)
    assert found["entropy"] == pytest.approx((1.5 * math.log(2) + math.log(2)) / 2)


def test_the_real_scorer_gives_the_perplexity_that_transformers_gives(pretrained):
    found = scores.Scorer(pretrained("distilbert/distilgpt2"), 1024, 1)(
        ["The quick brown fox jumps over the lazy dog."]
    )
    assert found["gen_ppl"] == pytest.approx(569.89, rel=1e-3)  # transformers 5.27
    assert found["gen_ppl_shuffled"] > 2 * found["gen_ppl"]


def test_bleu_ignores_case_and_rouge_stems():
    assert scores.overlap(["The Cat sat down"], ["the cat sat down"])["bleu"] == pytest.approx(100)
    found = scores.overlap(["cats running here", "x"], ["here cat runs", "y"])
    assert [found[name] for name in ("rouge1", "rouge2", "rougeL")] == pytest.approx([50, 25, 100 / 3])


@pytest.mark.parametrize(("model", "count"), [("ELF-B", 104_579_940), ("ELF-M", 342_540_036), ("ELF-L", 652_103_332)])
def test_each_size_has_the_published_number_of_parameters(tmp_path, model, count):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "t5", "d_model": 512, "vocab_size": 32128}))
    task = Flow(model=model, encoder=str(tmp_path))
    task._tokenizer = type("Tokenizer", (), {"size": 32100})
    assert sum(x.size for x in jax.tree.leaves(jax.eval_shape(task.init, jax.random.key(0), {}))) == count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": 3}, "task.width: 32 does not split"),
        ({"max_input_length": 4}, "task.max_input_length: 4 leaves no room"),
        ({"samplers": [{"method": "sdee"}]}, "task.samplers.0.method: .*Did you mean 'sde'"),
        ({"samplers": [{"stepz": 3}]}, "task.samplers.0.stepz"),
        ({"num_samples": 1, "scorer": "./nowhere"}, "task.scorer: there is no nowhere/config.json"),
        ({"row_group": 3}, "3 rows that stay together"),
    ],
)
def test_a_mistake_in_the_task_is_named_before_any_training(tiny, tmp_path, options, message):
    (tmp_path / "a.yaml").write_text(runs.dump_yaml(runs.config(task={"name": "flow", **tiny, **options})))
    with pytest.raises(elf.ConfigError, match=message):
        elf.train(tmp_path / "a.yaml", tmp_path / "run", train_data=[{"text": "a b"}] * 8)
    assert not (tmp_path / "run").exists()


def test_an_encoder_or_a_tokenizer_that_is_edited_in_its_folder_is_not_answered_from_the_cache(tiny, tmp_path):
    folder = tmp_path / "t5"
    models.write_t5(folder)
    data = write(tmp_path / "a.jsonl", [{"text": "a b"}])

    def first_row():
        return inputs(data, Flow(**tiny | {"encoder": str(folder)}, cache_latents=True)).train.source[0]

    before = first_row()
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    safetensors.numpy.save_file({name: -array for name, array in weights.items()}, folder / "model.safetensors")
    assert not np.array_equal(first_row()["latents"], before["latents"])
    text = (folder / "tokenizer.json").read_text()
    (folder / "tokenizer.json").write_text(text.replace('"a"', '"z"'))
    assert first_row()["ids"][0] != before["ids"][0]


@pytest.mark.parametrize("kind", [Flow, LanguageModel])
def test_preparing_reads_no_option_that_its_cache_leaves_out(tiny, kind):
    read = set()

    class Spy(kind):
        def __getattribute__(self, name):
            read.add(name)
            return super().__getattribute__(name)

    task = Spy(**tiny, cache_latents=True, max_vocabulary=5) if kind is Flow else Spy()
    read.clear()
    source = as_source([{"input": "a", "text": "b c"}])
    task.info = task.describe(source)
    assert list(task.prepare(source, train=True)) and list(task.prepare(source, train=False))
    options = {field.name for field in dataclasses.fields(kind)}
    by_preparing = read & options
    task = Spy(**{name: getattr(task, name) for name in options})
    read.clear()
    task.cache_key()
    assert read & options - {"truncate"} == by_preparing  # Preparing reads that one only if a text is too long.
