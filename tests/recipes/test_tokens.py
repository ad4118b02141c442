"""The ids that `lm` trains on are those that the tokenizer itself gives, and no field is dropped in silence."""

import json

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import models, normalizers, pre_tokenizers

import elf
from elf.recipes.flow.task import Flow
from elf.recipes.lm.task import LanguageModel
from elf.recipes.text import offsets
from elf.recipes.text.pretrained import PretrainedModel
from elf.recipes.text.tokenizers import Pretrained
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
    """A row overlaps the next one by a token."""
    rows = list(inputs(path, LanguageModel(tokenizer=tokenizer, context=1024)).train.source)
    return np.concatenate([row["ids"][:1024] for row in rows[:-1]] + [rows[-1]["ids"][: rows[-1]["length"]]]).tolist()


def own_ids(tokenizer_file, text):
    tokenizer = tokenizers.Tokenizer.from_file(str(tokenizer_file))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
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


def test_a_doubtful_end_token_gets_a_warning(tmp_path):
    with pytest.warns(elf.ElfWarning, match="names no end token and has </s>, <eos>, so it is taken to be '</s>'"):
        trained_ids(write_rows(tmp_path / "a.jsonl", [{"text": "ab"}]), write_tokenizer(tmp_path / "t"))


NEXT_ID = len(WORDS) + len(MERGES)


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"added_tokens_decoder": {str(NEXT_ID): {"content": "<new>", "special": False}}}},
        {"tokenizer_config.json": {"additional_special_tokens": ["<new>"]}},
        {"tokenizer_config.json": {"extra_special_tokens": {"image_token": "<new>"}}},
        {"special_tokens_map.json": {"pad_token": {"content": "<new>"}}},
        {"added_tokens.json": {"<new>": NEXT_ID}},
    ],
)
def test_a_token_that_only_the_files_beside_the_tokenizer_add_is_one_token(tmp_path, files):
    folder = write_tokenizer(tmp_path / "tokenizer", files=files, without=())
    (tmp_path / "tokenizer/config.json").write_text('{"eos_token_id": 1}')
    assert trained_ids(write_rows(tmp_path / "a.jsonl", [{"text": "a<new>b"}]), folder) == [4, NEXT_ID, 5, 1]


@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=25)
@given(
    parts=st.lists(
        st.lists(st.sampled_from(["a", "b", "\n", "a" * 70, "<|im_end|>"]), max_size=9), min_size=2, max_size=6
    )
)
def test_the_tokens_of_a_span_are_those_that_overlap_it(tmp_path_factory, style, parts):
    folder = write_tokenizer(tmp_path_factory.mktemp("spans") / "tokenizer", **STYLES[style])
    tokenizer = Pretrained(PretrainedModel(folder, ""))
    texts = ["b" + "".join(part).replace("\n", "\n" if style == "counts from the start" else "") for part in parts]
    text = "".join(texts)
    (ids,) = tokenizer.encode([text])
    ends = np.cumsum([len(tokenizer.token_of(number).replace("▁", "")) for number in ids.tolist()])
    bounds = np.cumsum([len(part) for part in texts]).tolist()
    spans = list(zip(bounds[::2], bounds[1::2], strict=False))
    starts = [0, *ends[:-1]]
    is_visible = ends > starts  # A space that the tokenizer has added belongs to either side.
    expected = [any(a < stop and start < b for start, stop in spans) for a, b in zip(starts, ends, strict=True)]
    found = np.zeros(len(ids), bool)
    for start, stop in offsets.token_spans(text, ids, spans, tokenizer):
        found[start:stop] = True
    np.testing.assert_array_equal(found[is_visible], np.array(expected)[is_visible])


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


def test_conditional_flow_pads_with_the_end_token_by_default(tmp_path):
    task = Flow(encoder=write_t5(tmp_path / "t5"), max_length=4)
    (row,) = inputs(write_rows(tmp_path / "a.jsonl", [{"input": "a", "output": "b"}]), task).train.source
    assert row["ids"].tolist() == [3, 4, 1, 1]


@pytest.mark.parametrize(
    "row", [{"input": "a a a a", "output": "b"}, {"input": "a", "output": "b b b b"}, {"text": "a " * 5}]
)
def test_flow_refuses_to_cut_many_targets_unless_it_is_told_to(tmp_path, row):
    options, rows = {"encoder": write_t5(tmp_path / "t5"), "max_length": 4}, write_rows(tmp_path / "a.jsonl", [row])
    assert len(inputs(rows, Flow(**options, truncate=True)).train.source) == 1
    with pytest.raises(elf.ConfigError, match=r"1 of 1 examples are longer.*max_length of 5 would hold.*truncate"):
        inputs(rows, Flow(**options))


def test_flow_leaves_out_padding_and_refuses_other_masks(tmp_path):
    task, row = Flow(encoder=write_t5(tmp_path / "t5"), max_length=4), {"input_ids": [3, 4, 0]}
    (example,) = inputs(write_rows(tmp_path / "a.jsonl", [row | {"attention_mask": [1, 1, 0]}]), task).train.source
    assert example["length"] == 2
    with pytest.raises(elf.ConfigError, match="cannot obey its 'loss_mask'"):
        inputs(write_rows(tmp_path / "b.jsonl", [row | {"loss_mask": [0, 1, 1]}]), task)


def test_padding_and_masks_that_leave_nothing_out_suit_a_stream(tmp_path):
    whole = {"input_ids": [5, 6], "labels": [5, 6], "loss_mask": [1, 1], "attention_mask": [True] * 2}
    rows = write_rows(tmp_path / "a.jsonl", [whole, {"input_ids": [0, 7, 0], "attention_mask": [0, 1, 0]}])
    assert trained_ids(rows, "bytes") == [5, 6, 10, 7, 10]


def test_a_documents_classes_are_not_taken_for_token_labels(tmp_path):
    rows = write_rows(tmp_path / "a.jsonl", [{"text": "a", "labels": labels} for labels in (3, [1, 2], ["news"], None)])
    assert bytes(trained_ids(rows, "bytes")) == b"a\n" * 4


def test_text_that_comes_as_bad_bytes_is_named_once(tmp_path):
    np.savez(tmp_path / "a.npz", text=np.array(["é".encode(), b"caf\xe9", b"\xff"]))
    for _ in ("prepared", "from the cache"):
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
