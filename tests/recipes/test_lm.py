import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import elf
from elf import trees
from elf.config import layers
from elf.recipes.lm.generation import Choice, generate
from elf.recipes.lm.task import LanguageModel
from elf.recipes.text import head, tokenizers
from elf.recipes.text.transformer import Shape, Transformer
from tests import runs
from tests.data.sources import inputs

TINY = {"context": 8, "layers": 2, "heads": 2, "width": 16}
MODERN = {"positions": "rope", "norm": "rms", "activation": "swiglu", "tied": False, "scan": True, "remat": True}
IDS = np.random.default_rng(0).integers(11, size=(2, 8))


def random_model(**options):
    shape, rng = Shape(vocabulary=11, mlp_width=24, **TINY, **options), np.random.default_rng(0)
    boxed = jax.eval_shape(Transformer(shape).init, jax.random.key(0), IDS)["params"]
    return shape, jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype("float32"), trees.unbox(boxed))


def scores(shape, params, ids):
    return head.logits(params, Transformer(shape).apply({"params": params}, ids)[0])


@pytest.fixture(scope="module")
def verse(tmp_path_factory):
    """A run that has learnt a text by heart."""
    folder = tmp_path_factory.mktemp("verse")
    (folder / "a.txt").write_text("über den 世界\n" * 40)
    data = {"train": f"{folder}/a.txt[:90%]", "eval": f"{folder}/a.txt[90%:]"}
    task = {"name": "lm", **TINY, "layers": 1, "packing": "windows"}
    elf.train(runs.config(task=task, data=data, steps=150, optimizer={"learning_rate": 0.02}), folder / "run")
    return folder / "run"


@pytest.mark.slow
def test_an_evaluation_scores_every_token_but_the_first_once(verse):
    record = runs.records(verse)[-1]
    assert record["eval/ema/tokens"] == 12 * 4 - 1
    assert record["eval/ema/perplexity"] == pytest.approx(math.exp(record["eval/ema/loss"]))
    assert record["eval/ema/perplexity"] < 1.3


@pytest.mark.slow
def test_sampling_continues_a_prompt_past_the_context_and_keeps_the_samples(verse, capsys):
    flags = ["--prompt=über", "--num_samples=2", "--length=20", "--temperature", "0"]
    assert runs.command("sample", f"--workdir={verse}", *flags) == 0
    expected = ["über den 世界\n" * 2] * 2
    assert capsys.readouterr().out == "\n---\n".join(expected) + "\n"
    assert json.loads((verse / "samples/150-ema.json").read_text()) == expected


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--temprature=1", "Did you mean 'temperature'"),
        ("--top_k=0", "top_k: 0 is not valid"),
        ("--weights=emma", "Did you mean 'ema'"),
        ("--step=last", "best, or a step's number"),
        ("--config.task.width=32", "the weights do not fit"),
        ("--workdir=nowhere", "not a run directory"),
    ],
)
def test_a_mistake_in_sampling_is_named(verse, capsys, flag, message):
    assert runs.command("sample", f"--workdir={verse}", flag) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("options", [{"bias": True}, MODERN, {"kv_heads": 1}])
@pytest.mark.slow
def test_the_cache_gives_what_whole_passes_give_and_no_token_sees_a_later_one(options):
    shape, params = random_model(**options)
    made = np.array(generate(shape, params, jax.random.key(0), IDS[:, :3], 6, Choice(0, 11, 1, 11, ())))
    whole = jax.jit(scores, static_argnums=0)(shape, params, np.concatenate([IDS[:, :3], made[:, :-1]], 1))
    np.testing.assert_array_equal(whole.argmax(-1)[:, 2:], made)


def test_a_draw_follows_the_temperature_among_the_top_k_and_never_takes_padding():
    keys, logits = jax.random.split(jax.random.key(0), 4000), jnp.log(jnp.array([1.0, 4, 2, 0.5, 100]))
    drawn = jax.jit(jax.vmap(Choice(0.5, 2, 1, 4, ()).draw, (0, None)))(keys, logits)
    np.testing.assert_allclose(np.bincount(drawn, minlength=5) / 4000, [0, 0.8, 0.2, 0, 0], atol=0.02)


@pytest.mark.parametrize(
    ("top_p", "shares"),
    [(0.4, [0, 1, 0, 0]), (0.6, [0, 5 / 8, 3 / 8, 0]), (0.99, [0.15, 0.5, 0.3, 0.05])],
)
def test_top_p_keeps_the_fewest_tokens_that_reach_it(top_p, shares):
    keys, logits = jax.random.split(jax.random.key(0), 4000), jnp.log(jnp.array([0.15, 0.5, 0.3, 0.05]))
    drawn = jax.jit(jax.vmap(Choice(1, 4, top_p, 4, ()).draw, (0, None)))(keys, logits)
    np.testing.assert_allclose(np.bincount(drawn, minlength=4) / 4000, shares, atol=0.02)


def test_shared_heads_give_what_copies_of_them_give():
    (shared, params), (whole, _) = random_model(kv_heads=1), random_model()
    copied = jax.tree.map_with_path(
        lambda path, x: np.tile(x, 2) if path[-2].key in ("key", "value") else x, {"params": params}
    )
    assert params["blocks_0"]["key"]["kernel"].shape == (16, 8)
    np.testing.assert_allclose(scores(shared, params, IDS), scores(whole, copied["params"], IDS), atol=1e-5)


def test_texts_in_segments_of_one_row_give_what_they_give_alone():
    shape, params = random_model(**MODERN)
    features = jax.jit(lambda ids, **options: Transformer(shape).apply({"params": params}, ids, **options)[0])
    packed = features(IDS, segments=np.tile(np.arange(8) // 4, (2, 1)))
    np.testing.assert_allclose(packed.reshape(4, 4, -1), features(IDS.reshape(4, 4)), atol=1e-4)


@pytest.mark.parametrize("remat", [True, "attention", "dots"])
@pytest.mark.slow
def test_scanning_rematerialising_and_chunking_change_neither_loss_nor_gradient(remat):
    (plain, params), saving = random_model(), random_model(scan=True, remat=remat)[0]

    def loss(params, shape, chunk):
        if shape.scan:
            params = params | {"blocks": jax.tree.map(lambda *x: jnp.stack(x), params["blocks_0"], params["blocks_1"])}
        features = Transformer(shape).apply({"params": params}, IDS)[0]
        return (head.cross_entropy(params, features, IDS[::-1], chunk) * jnp.arange(8)).mean()

    both = jax.jit(jax.value_and_grad(loss), static_argnums=(1, 2))
    for a, b in zip(*map(jax.tree.leaves, (both(params, plain, None), both(params, saving, 2))), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5 * np.abs(a).max())


@pytest.mark.slow
def test_a_tensor_and_fsdp_mesh_gives_the_same_run_as_one_device(tmp_path):
    task = {"name": "lm", "tokenizer": "bytes", **TINY, **MODERN, "loss_chunk": 4}
    config = runs.config(task=task, steps=2, optimizer={"name": "sgd", "learning_rate": 0.5}, ema=None)
    data = [{"text": f"line {number}"} for number in range(30)]
    one = elf.train(config, tmp_path / "one", train_data=data)
    four = elf.train(config | {"mesh": {"data": 1, "fsdp": 2, "tensor": 2}}, tmp_path / "four", train_data=data)
    assert four.params["blocks"]["query"]["kernel"].addressable_shards[0].data.shape == (2, 8, 8)
    assert four.params["head"].addressable_shards[0].data.shape == (8, 128)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), one.params, four.params)


@pytest.mark.slow
def test_remat_and_loss_chunk_may_change_on_a_resume_without_a_warning(tmp_path):
    task = {"name": "lm", "tokenizer": "bytes", **TINY}
    data = [{"text": f"line {number}"} for number in range(30)]
    whole = elf.train(runs.config(task=task), tmp_path / "whole", train_data=data)
    runs.train(runs.config(task=task), tmp_path / "parts", 2, train_data=data)
    changed = runs.config(task=task | {"remat": "dots", "loss_chunk": 4})
    parts = elf.train(changed, tmp_path / "parts", train_data=data)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), whole.params, parts.params)


def test_training_windows_start_at_every_offset_of_the_text(tmp_path):
    (tmp_path / "a.txt").write_text("abcdefghijklmn")
    found = inputs(tmp_path / "a.txt", LanguageModel(context=4, packing="windows"))
    rows, keys = found.train.source.take(np.arange(300) % 3), jax.random.split(jax.random.key(0), 300)
    windows = jax.jit(jax.vmap(found.task._window))(keys, rows["ids"], rows["length"])
    assert len(found.train.source) == 3
    assert set(map(tuple, windows.tolist())) == {tuple(range(start, start + 5)) for start in range(10)}


@pytest.mark.parametrize(
    ("preset", "vocabulary", "count"), [("shakespeare", 65, 804_096), ("gpt2_small", 50257, 124_373_760)]
)
def test_the_presets_have_nanogpts_parameter_counts(preset, vocabulary, count):
    task = LanguageModel(**{key: value for key, value in layers.read(preset).values["task"].items() if key != "name"})
    task.info = {"vocabulary": vocabulary}
    assert sum(x.size for x in jax.tree.leaves(jax.eval_shape(task.init, jax.random.key(0), {}))) == count


def test_characters_that_training_lacks_are_left_out_with_a_warning():
    with pytest.warns(UserWarning, match="has no 'c語'"):
        assert tokenizers.Characters("abd").encode(["a語bcd"])[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": 3}, "task.width: 128 does not split into 3 heads"),
        ({"kv_heads": 3}, "task.kv_heads: 3 does not divide the 4 heads. Use one of 1, 2, 4"),
        ({"remat": "dot"}, "task.remat: 'dot' is not valid. Did you mean 'dots'"),
        ({"loss_chunk": 5}, "task.loss_chunk: 5 does not divide"),
        ({"tokenizer": "char"}, "Write characters or bytes"),
        ({"tokenizer": "./nowhere"}, "task.tokenizer: there is no nowhere/tokenizer.json"),
        ({"tokenizer": "nobody/nothing"}, "task.tokenizer: nobody/nothing is not a folder"),
        ({"text_key": "body"}, "example 0 has no 'body'"),
    ],
)
def test_a_mistake_in_the_task_is_named(tmp_path, options, message):
    with pytest.raises(elf.ConfigError, match=message):
        elf.train(runs.config(task={"name": "lm", **options}), tmp_path, train_data=[{"text": "abc"}])
