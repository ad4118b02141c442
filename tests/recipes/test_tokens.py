"""The ids that `lm` trains on are those that the tokenizer itself gives, and no field is dropped in silence."""

import json

import numpy as np
import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

import elf
from elf.recipes.flow.task import Flow
from elf.recipes.lm.task import LanguageModel
from tests.data.sources import inputs
from tests.recipes.flow.models import write_t5

WORDS = ["<unk>", "</s>", "<eos>", "<|im_end|>", "a", "b", "\n", "▁", " "]
MERGES = [("a", "a"), ("a", "b"), ("aa", "aa"), ("ab", "ab"), ("▁", "a"), ("b", "▁"), ("\n", "\n"), ("b", "\n")]


def write_tokenizer(folder, normalizer=None, pre_tokenizer=None, files=None, without=()):
    words = [word for word in WORDS if word not in without] + [left + right for left, right in MERGES]
    tokenizer = tokenizers.Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, MERGES, unk_token="<unk>"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.add_special_tokens(["<|im_end|>"])
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, content in (files or {}).items():
        (folder / name).write_text(json.dumps(content))
    return str(folder)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def trained_ids(path, tokenizer):
    """A training row overlaps the next one by a context."""
    rows = list(inputs(path, LanguageModel(tokenizer=tokenizer, context=1024)).train.source)
    return np.concatenate([row["ids"][:1024] for row in rows[:-1]] + [rows[-1]["ids"][: rows[-1]["length"]]]).tolist()


def own_ids(tokenizer_file, text):
    tokenizer = tokenizers.Tokenizer.from_file(str(tokenizer_file)).compile()
    return list(tokenizer.encode(text, add_special_tokens=False).ids)


def random_text(*parts):
    return "".join(np.random.default_rng(0).choice(parts, 80_000))


TEXTS = {
    "words": random_text("a", "b", "ab ", " ", "\n"),
    "no spaces": random_text("a", "b", "\n"),
    "one line": random_text("a", "a", "b"),
    "runs": "b" + "a" * 70_001 + "\n" * 20_003 + "ab" * 40_001 + " " * 70_000 + "b",
    "special tokens": random_text("<|im_end|>", "a"),
}
STYLES = {
    "prepends a space": {"normalizer": normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])},
    "splits words": {"pre_tokenizer": pre_tokenizers.WhitespaceSplit()},
    "strips": {"normalizer": normalizers.Strip()},
    "counts from the start": {"pre_tokenizer": pre_tokenizers.FixedLength(6)},
}


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.slow
def test_a_long_text_gives_the_ids_of_the_whole(tmp_path, style, text):
    folder = write_tokenizer(tmp_path / "tokenizer", **STYLES[style])
    (tmp_path / "a.txt").write_text(TEXTS[text])
    assert trained_ids(tmp_path / "a.txt", folder) == own_ids(f"{folder}/tokenizer.json", TEXTS[text])


@pytest.mark.parametrize(("model", "end"), [("distilbert/distilgpt2", 50256), ("google-t5/t5-small", 1)])
def test_a_hub_tokenizer_gives_the_ids_of_the_whole_and_its_own_end_token(tmp_path, pretrained, model, end):
    import huggingface_hub

    file = huggingface_hub.try_to_load_from_cache(pretrained(model), "tokenizer.json")
    text = random_text("It's ", "übrigens", "\n\n", "  ", "12", "!") + random_text("今日", "は", "天気", "。")
    (tmp_path / "a.txt").write_text(text, "utf-8")
    assert trained_ids(tmp_path / "a.txt", model) == own_ids(file, text)
    rows = write_rows(tmp_path / "a.jsonl", [{"text": "One line."}] * 2)
    assert trained_ids(rows, model) == [*own_ids(file, "One line."), end] * 2


@pytest.mark.parametrize(
    ("files", "end"),
    [
        ({"tokenizer_config.json": {"eos_token": "<eos>"}, "config.json": {"eos_token_id": 1}}, "<eos>"),
        ({"tokenizer_config.json": {"eos_token": {"content": "<|im_end|>", "lstrip": False}}}, "<|im_end|>"),
        ({"tokenizer_config.json": {"eos_token": None}, "special_tokens_map.json": {"eos_token": "<eos>"}}, "<eos>"),
        ({"config.json": {"eos_token_id": [3, 1]}}, "<|im_end|>"),
    ],
)
def test_documents_end_with_the_tokenizers_own_end_token(tmp_path, files, end):
    folder = write_tokenizer(tmp_path / "tokenizer", files=files)
    rows = write_rows(tmp_path / "a.jsonl", [{"text": "a"}, {"text": "b"}])
    assert [WORDS[number] for number in trained_ids(rows, folder)] == ["a", end, "b", end]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "names no end token and has </s>, <eos>, so it is taken to be '</s>'"),
        ({"without": ["<eos>"], "files": {"tokenizer_config.json": {"eos_token": "<end>"}}}, "'<end>', which its"),
    ],
)
def test_a_doubtful_end_token_gets_a_warning(tmp_path, options, message):
    with pytest.warns(elf.ElfWarning, match=message):
        trained_ids(write_rows(tmp_path / "a.jsonl", [{"text": "ab"}]), write_tokenizer(tmp_path / "t", **options))


def test_a_tokenizer_without_an_end_token_ends_documents_with_a_newline(tmp_path):
    folder = write_tokenizer(tmp_path / "tokenizer", without=["</s>", "<eos>"])
    rows = write_rows(tmp_path / "a.jsonl", [{"text": "a"}])
    assert trained_ids(rows, folder) == own_ids(f"{folder}/tokenizer.json", "a\n")


def test_flow_pads_with_the_tokenizers_own_end_token(tmp_path):
    folder = write_t5(tmp_path / "t5")
    (tmp_path / "t5/tokenizer_config.json").write_text(json.dumps({"eos_token": "<unk>"}))
    task = Flow(encoder=folder, max_length=4, pad_token="eos")
    (row,) = inputs(write_rows(tmp_path / "a.jsonl", [{"text": "a b"}]), task).train.source
    assert row["ids"].tolist() == [3, 4, 2, 2]


@pytest.mark.parametrize(("pad_token", "classes"), [("eos", [0, 2, 3]), ("pad", [0, 1, 3])])
def test_flows_own_end_token_changes_its_classes_only_if_it_pads_with_it(tmp_path, pad_token, classes):
    """Otherwise a run of elf 0.1 would resume with its classes renumbered, and nothing in its examples to show it."""
    folder = write_t5(tmp_path / "t5")
    (tmp_path / "t5/tokenizer_config.json").write_text(json.dumps({"eos_token": "<unk>"}))
    task = Flow(encoder=folder, max_length=4, max_vocabulary=3, pad_token=pad_token)
    assert inputs(write_rows(tmp_path / "a.jsonl", [{"text": "a a b"}]), task).task.info["vocabulary"] == classes


PLAIN = {"input_ids": [5, 6, 7], "labels": [5, 6, 7], "loss_mask": [1, 1, 1], "attention_mask": [True] * 3}


@pytest.mark.parametrize(
    ("field", "value"),
    [("labels", [-100, 6, 7]), ("labels", [6, 7, 8]), ("loss_mask", [0, 1, 1]), ("attention_mask", [1, 1, 0])],
)
def test_a_field_that_asks_for_another_loss_is_named_once_with_its_line(tmp_path, field, value):
    rows = write_rows(tmp_path / "a.jsonl", [PLAIN] * 500 + [PLAIN | {field: value}] * 3)
    with pytest.warns(elf.ElfWarning, match=rf"a\.jsonl:501 has '{field}', which is ignored") as told:
        trained_ids(rows, "bytes")
    assert len(told) == 1


def test_a_documents_classes_are_not_taken_for_token_labels(tmp_path):
    rows = write_rows(tmp_path / "a.jsonl", [{"text": "a", "labels": labels} for labels in (3, [1, 2], ["news"], None)])
    assert bytes(trained_ids(rows, "bytes")) == b"a\n" * 4


def test_a_run_that_reuses_the_cached_tokens_is_warned_too(tmp_path):
    rows = write_rows(tmp_path / "a.jsonl", [PLAIN] * 50 + [PLAIN | {"loss_mask": [0, 1, 1]}])
    for _ in range(2):
        with pytest.warns(elf.ElfWarning, match=r"a\.jsonl:51 has 'loss_mask'") as told:
            trained_ids(rows, "bytes")
        assert len(told) == 1


def test_text_that_comes_as_bad_bytes_is_named_once(tmp_path):
    np.savez(tmp_path / "a.npz", text=np.array(["é".encode(), b"caf\xe9", b"\xff"]))
    with pytest.warns(elf.ElfWarning, match="row 1 of .*a.npz has bytes as 'text' that are not UTF-8") as told:
        assert bytes(trained_ids(tmp_path / "a.npz", "bytes")).decode() == "é\ncaf\ufffd\n\ufffd\n"
    assert len(told) == 1


class WithAnotherLoss(LanguageModel):
    def loss(self, variables, batch, context):
        return elf.Output(2 * super().loss(variables, batch, context).loss)


@pytest.mark.parametrize("has_own_tokenizer", [False, True])
def test_a_subclass_with_another_loss_reuses_its_tokens(tmp_path, has_own_tokenizer):
    tokenizer = write_tokenizer(tmp_path / "own", without=["<eos>"]) if has_own_tokenizer else "characters"
    path = write_rows(tmp_path / "a.jsonl", [{"text": "ab ab"}] * 3)
    cached = []
    for _ in range(2):
        inputs(path, WithAnotherLoss(tokenizer=tokenizer, context=4), cache_dir=str(tmp_path / "cache"))
        cached.append(sorted((tmp_path / "cache").rglob("*")))
    assert cached[0] == cached[1] != []
