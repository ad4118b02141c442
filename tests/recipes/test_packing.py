"""How `lm` cuts tokens into rows."""

import collections
import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import elf
from elf.recipes.lm.task import LanguageModel
from tests import runs
from tests.data.sources import inputs, write, write_shards

TINY = {"name": "lm", "tokenizer": "bytes", "context": 16, "layers": 2, "heads": 2, "width": 16}


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows_of(source, **options):
    return list(inputs(source, LanguageModel(tokenizer="bytes", **options)).train.source)


@settings(max_examples=25)
@given(
    lengths=st.lists(st.integers(0, 40), min_size=1, max_size=4).filter(lambda n: max(n) > 1), context=st.integers(1, 9)
)
def test_a_stream_makes_every_token_but_a_shards_first_a_target_once(tmp_path_factory, lengths, context):
    folder = tmp_path_factory.mktemp("shards")
    shards = [50 * number + np.arange(length) for number, length in enumerate(lengths)]
    for number, ids in enumerate(shards):
        ids.astype("<u2").tofile(folder / f"{number}.bin")
    rows = [row["ids"][: row["length"]].astype(int) for row in rows_of(folder, context=context, packing="stream")]
    assert np.concatenate([row[1:] for row in rows]).tolist() == [token for ids in shards for token in ids[1:]]
    assert all((np.diff(row) == 1).all() for row in rows)


@settings(max_examples=25)
@given(lengths=st.lists(st.integers(0, 30), min_size=2, max_size=30).filter(any), context=st.integers(1, 20))
@pytest.mark.slow
def test_documents_are_packed_tightly_and_only_long_ones_are_cut(tmp_path_factory, lengths, context):
    documents = [[100 + number] * length for number, length in enumerate(lengths)]
    rows = [{"input_ids": ids} for ids in documents]
    glob = write_shards(tmp_path_factory.mktemp("documents") / "{}.jsonl", rows, [1, len(rows) - 1])
    packed = rows_of(glob, context=context, packing="documents")
    pieces = [np.split(row["ids"][: row["length"]], np.flatnonzero(row["starts"])[1:]) for row in packed]
    expected = [(*ids, 10)[start : start + context + 1] for ids in documents for start in range(0, len(ids), context)]
    assert collections.Counter(tuple(piece.tolist()) for row in pieces for piece in row) == collections.Counter(
        expected
    )
    assert sum(2 * row["length"] <= context + 1 for row in packed) <= 1


@pytest.mark.parametrize("options", [{}, {"positions": "rope", "scan": True, "remat": True, "loss_chunk": 4}])
@pytest.mark.slow
def test_packed_documents_give_the_loss_of_the_same_documents_scored_alone(options):
    texts = ["a", "hello", "packed rows", "xy", "just sixteen ...", "it", "two more"]
    write("all.jsonl", [{"text": text} for text in texts])
    alone = {str(number): str(write(f"{number}.jsonl", [{"text": text}])) for number, text in enumerate(texts)}
    task = TINY | options | {"packing": "documents"}
    data = {"train": "all.jsonl", "eval": "all.jsonl"}
    elf.train(
        runs.config(task=task, data=data, batch_size=2, steps=20, sample=None, optimizer={"learning_rate": 0.01}), "run"
    )
    packed = runs.records("run")[-1]
    assert packed["eval/examples"] == 4

    def scores(packing, sets):
        flags = [f"--config.task.packing={packing}", f"--config.data.eval={json.dumps(sets)}", "--weights=raw"]
        assert runs.command("eval", "--workdir=run", *flags) == 0
        (file,) = Path("run/evaluations").iterdir()
        record = json.loads(file.read_text())
        file.unlink()
        return np.array([[record[f"eval_{name}/raw/{metric}"] for name in sets] for metric in ("loss", "tokens")])

    losses, tokens = scores("stream", alone)
    assert packed["eval/raw/tokens"] == tokens.sum() == len("".join(texts))
    assert packed["eval/raw/loss"] == pytest.approx(losses @ tokens / tokens.sum(), rel=1e-5)
    assert packed["eval/raw/loss"] != pytest.approx(scores("stream", {"all": "all.jsonl"})[0, 0], rel=1e-2)


def test_the_prepared_tokens_are_those_of_their_version(pretrained):
    """The cache goes by the version in `cache_key`. If these ids have to change, so has that."""
    write("a.jsonl", [{"text": "Grüße, world!\n"}, {"text": ""}, {"input_ids": [7]}])
    task = LanguageModel(tokenizer=pretrained("distilbert/distilgpt2"), context=11, packing="stream")
    (row,) = inputs("a.jsonl", task).train.source
    assert row["ids"].dtype == np.uint16 and LanguageModel().cache_key()["version"] == 3
    assert row["ids"].tolist() == [8642, 9116, 39683, 68, 11, 995, 0, 198, 50256, 50256, 7, 50256]


def test_by_default_an_epoch_of_plain_text_trains_on_every_token():
    Path("a.txt").write_text("abcdefgh" * 16 + "!")
    assert sum(row["length"] - 1 for row in rows_of("a.txt", context=8)) == 128


@pytest.mark.parametrize("plain_rows", [0, 150])
def test_by_default_rows_that_keep_tokens_out_of_the_loss_are_packed_as_documents(plain_rows):
    write("a.jsonl", [{"text": ""}] * plain_rows + [{"prompt": "ab", "completion": "c"}])
    (row,) = rows_of("a.jsonl", context=3)
    assert bytes(row["ids"][row["trained"]]) == b"c\n"


def test_by_default_the_plain_text_of_a_mixture_is_packed_like_its_fine_tuning_examples():
    files = {
        "plain": write("a.jsonl", [{"text": "abc"}]),
        "marked": write("b.jsonl", [{"prompt": "a", "completion": "b"}]),
    }
    mixture = [{"name": name, "source": str(file)} for name, file in files.items()]
    elf.train(
        runs.config(task=TINY | {"layers": 1}, data={"train": mixture}, steps=1, sample=None, batch_size=2), "run"
    )
    assert runs.records("run")[-1]["train/tokens"] == 3 + 2


def test_in_a_file_of_tokens_the_end_token_divides_the_documents():
    np.array(list(b"ab\ncde\nf"), "<u2").tofile("a.bin")
    rows = rows_of("a.bin", context=4, packing="documents")
    assert [row["starts"].tolist() for row in rows] == [[0, 0, 0, 1, 0], [0, 0, 0, 1, 0]]


@pytest.mark.slow
def test_a_resume_keeps_its_packing_with_a_warning():
    Path("a.txt").write_text("to be or not to be\n" * 20)

    def config(packing):
        return runs.config(task=TINY | {"packing": packing, "layers": 1}, data={"train": "a.txt"}, sample=None)

    runs.train(config("windows"), "run", 2)
    with pytest.warns(elf.ElfWarning, match="task.packing is 'stream', but this run began with 'windows' and keeps"):
        state = elf.train(config("stream"), "run")
    assert runs.bits(state) == runs.bits(elf.train(config("windows"), "calm"))
    assert runs.history("run")[-1] == (2, {})


@pytest.mark.parametrize("packing", ["windows", "stream"])
def test_a_resume_notices_one_changed_token(packing):
    text = "abcdefgh" * 4000
    Path("a.txt").write_text(text)
    config = runs.config(task=TINY | {"packing": packing, "layers": 1}, data={"train": "a.txt"}, sample=None)
    runs.train(config, "run", 1)
    Path("a.txt").write_text("b" + text[1:])
    with pytest.raises(elf.ConfigError, match="the training examples are not those"):
        elf.train(config, "run")


@pytest.mark.parametrize("steps", [100, 200, 500])
def test_the_plan_says_what_share_of_the_tokens_random_windows_will_see(steps, capsys):
    context, count = 16, 1600
    np.zeros(context * count + 1, "<u2").tofile("a.bin")
    Path("a.json").write_text(
        json.dumps(runs.config(task=TINY | {"packing": "windows"}, data={"train": "a.bin"}, steps=steps))
    )
    assert runs.command("plan", "--config=a.json") == 0
    said = int(re.search(r"the run will see (\d+)% of the tokens", capsys.readouterr().out)[1])
    rows = runs.order(np.arange(8 * steps), count, seed=0)
    keys = jax.random.split(jax.random.key(0), len(rows))
    ids = context * rows[:, None] + np.arange(2 * context)
    windows = jax.vmap(LanguageModel(context=context)._window)(keys, ids, np.full(len(rows), 2 * context))
    assert said == pytest.approx(100 * len(np.unique(windows[:, 1:])) / (context * count), abs=1.5)


class Questions(LanguageModel):
    def prepare(self, source, *, train):
        return ({"input_ids": np.frombuffer(row["question"].encode(), np.uint8)} for row in source)


@pytest.mark.parametrize("others", [{}, {"prompt": "a"}, {"messages": "not a chat"}, {"labels": [1]}])
def test_a_subclass_with_its_own_prepare_may_read_rows_that_lm_could_not(others):
    found = runs.inputs(runs.config(batch_size=1), Questions(tokenizer="bytes"), [{"question": "why?", **others}])
    assert bytes(found.train.source[0]["ids"][:4]) == b"why?"
