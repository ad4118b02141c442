import json
import os
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import elf
from elf.data.config import DataConfig
from elf.data.resolve import resolve
from elf.recipes.lm.task import LanguageModel
from tests import runs, toys
from tests.data.sources import inputs

TABLE = Path(__file__).with_name("written_by_datasets") / "pairs"
TEXT = "First line\n\nGrüße, 世界 😀\u2028same line\n\ttabbed\nno newline at the end"
SAVED = {
    "clean": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "joined": lambda text: b"".join(line.encode("utf-8-sig") for line in text.replace("\n", "\n\0").split("\0")),
}


def opened(source):
    return resolve(str(source), DataConfig()).raw


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, save):
    rows = [{"text": line, "n": number} for number, line in enumerate(TEXT.split("\n"))]
    (tmp_path / "a.txt").write_bytes(save(TEXT))
    (tmp_path / "a.jsonl").write_bytes(
        save("\n" + "\n \n".join(json.dumps(r, ensure_ascii=False) for r in rows) + "\n\n")
    )
    assert "".join(row["text"] for row in opened(tmp_path / "a.txt")) == TEXT
    source = opened(tmp_path / "a.jsonl")
    assert [source[index] for index in (4, 0, 2, 1, 3)] == [rows[index] for index in (4, 0, 2, 1, 3)]


# Files are read in blocks of 65,536 characters, so these texts span several, with lines both longer and shorter.
@settings(max_examples=25)
@given(
    runs=st.lists(
        st.tuples(st.text("ab 語😀", min_size=1, max_size=5), st.sampled_from([1, 2**13, 2**16])),
        min_size=1,
        max_size=5,
    ),
    data=st.data(),
)
def test_a_slice_of_a_text_counts_characters(tmp_path_factory, runs, data):
    text = "\n".join(piece * count for piece, count in runs)
    start = data.draw(st.integers(0, len(text) - 1))
    stop = len(text) - data.draw(st.integers(0, len(text) - start - 1))
    path = tmp_path_factory.mktemp("text") / "a.txt"
    # Without a mark, UTF-16 can be recognised only by an ASCII character at its start.
    ways = sorted(way for way in SAVED if text[0].isascii() or way != "utf-16 without a mark")
    path.write_bytes(SAVED[data.draw(st.sampled_from(ways))](text))
    assert "".join(row["text"] for row in opened(f"{path}[{start}:{stop}]")) == text[start:stop]


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_rows_of_a_file_of_many_blocks_are_read_in_any_order(tmp_path, save):
    rows = [{"text": "語😀 " * (number % 100), "n": number} for number in range(1500)]
    (tmp_path / "a.jsonl").write_bytes(save("\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows)))
    source, order = opened(tmp_path / "a.jsonl"), np.random.default_rng(0).permutation(len(rows)).tolist()
    assert [source[index] for index in order] == [rows[index] for index in order]
    assert source.where(1499).endswith("a.jsonl:2999")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b",}\n', r"a.jsonl:3 is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "cut', r"a.jsonl:2 is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n["b"]\n', r"a.jsonl:2 holds \['b'\]"),
        ("a.jsonl", b'{"text": "a"}\n\n{"txet": "b"}\n', r"a.jsonl:3 has no 'text' .*only \['txet'\]"),
        ("a.jsonl", b'{"text": "a"}\n{"text": null}\n', r"a.jsonl:2 has None as 'text'"),
        ("a.jsonl", b'{"text": "a"}\n{"input_ids": [1, 256]}\n', r"a.jsonl:2 has the id 256"),
        ("a.jsonl", b"\n\n", "has no examples"),
        ("a.txt", b"text\n\0\0", r"a.txt:2 holds zero bytes"),
        ("a.txt", b"", "has no examples"),
        ("a.txt", b"x", "left no examples"),
    ],
)
def test_a_bad_row_is_named_by_its_file_and_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(elf.ConfigError, match=message):
        inputs(tmp_path / name, LanguageModel(tokenizer="bytes"))


@pytest.mark.parametrize("place", [0, 199])
@pytest.mark.parametrize(("usual", "rare"), [(1, 1.5), (0.5, 2), (True, 3), (False, 0.5), ([1, 2], [1, 2.5])])
def test_a_fields_type_is_the_widest_in_any_row(tmp_path, usual, rare, place):
    values = [rare if number == place else usual for number in range(200)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"x": v, "in": {"x": v}, "n": 1}) + "\n" for v in values))
    batch, wanted = inputs(tmp_path / "a.jsonl").train.source.take(np.arange(200)), np.array(values)
    for column in (batch["x"], batch["in"]["x"]):
        np.testing.assert_array_equal(column, wanted, strict=True)
    assert batch["n"].dtype.kind == "i"


def test_a_file_or_a_list_with_a_fraction_among_whole_numbers_trains_as_arrays_do(tmp_path):
    values = np.where(np.arange(64) == 50, 1.5, 1)[:, None]
    (tmp_path / "a.jsonl").write_text("".join(f'{{"x": [{value:g}]}}\n' for (value,) in values))
    config = runs.config(steps=8, data={"train": str(tmp_path / "a.jsonl")}, optimizer={"name": "sgd"})
    elf.train(config, tmp_path / "text", task=toys.Linear())
    elf.train(config, tmp_path / "arrays", task=toys.Linear(), train_data={"x": values})
    rows = list(map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines()))
    elf.train(config, tmp_path / "list", task=toys.Linear(), train_data=rows)
    for name in ("text", "list"):
        assert runs.bits(elf.load(tmp_path / name)) == runs.bits(elf.load(tmp_path / "arrays"))


def test_an_id_that_is_written_with_a_point_is_still_an_id(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"input_ids": [1, 2]}\n{"input_ids": [3.0]}\n')
    (row,) = inputs(tmp_path / "a.jsonl", LanguageModel(tokenizer="bytes", context=8)).train.source
    assert bytes(row["ids"][: row["length"]]) == b"\1\2\n\3\n"


def test_a_saved_table_is_read_across_its_shards():
    source = opened(f"{TABLE}[1:]")
    assert [row["input_ids"].tolist() for row in source] == [[4, 5], [6, 7, 8], [9], [10, 3]]
    assert (source[1]["target"], source[1]["condition_input_ids"].size, source.classes) == ("Grüße", 0, ("no", "yes"))
    np.testing.assert_equal(list(inputs(TABLE / "train").train.source)[1:], list(source))


def test_a_table_that_is_damaged_or_one_of_several_is_named(tmp_path):
    shutil.copytree(TABLE, tmp_path / "pairs")
    shard = sorted(tmp_path.glob("pairs/train/*.arrow"))[1]
    shard.write_bytes(shard.read_bytes()[:-60])
    with pytest.raises(elf.ConfigError, match=f"cannot read .*{shard.name}"):
        opened(tmp_path / "pairs")
    shutil.copytree(TABLE / "train", tmp_path / "pairs/test")
    with pytest.raises(elf.ConfigError, match=r"holds 2 tables.*pairs/test, .*pairs/train"):
        opened(tmp_path / "pairs")


def test_a_restart_or_another_model_size_does_not_read_the_corpus_again(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT)
    first = inputs(tmp_path / "a.txt", LanguageModel(context=4))
    before = (tmp_path / "a.txt").stat()
    (tmp_path / "a.txt").write_bytes(bytes(before.st_size))  # Reading this would be an error.
    os.utime(tmp_path / "a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    again = inputs(tmp_path / "a.txt", LanguageModel(context=4, width=64))
    assert again.task.info == first.task.info
    np.testing.assert_equal(list(again.train.source), list(first.train.source))


def test_a_task_gets_the_text_itself_though_another_has_cached_its_rows(tmp_path):
    (tmp_path / "a.txt").write_text("ab\ncd\n")
    assert len(inputs(tmp_path / "a.txt", toys.Linear()).train.source) == 2
    (row,) = inputs(tmp_path / "a.txt", LanguageModel(tokenizer="bytes", context=8)).train.source
    assert bytes(row["ids"][: row["length"]]) == b"ab\ncd\n"


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
@pytest.mark.slow
def test_preparing_holds_no_more_for_a_larger_corpus(tmp_path, name):
    """The sizes lie far apart, so that even 25 bytes for each document stand out from other threads' allocations."""
    peaks = []
    for count in (10, 6000, 36_000):  # The first only imports modules.
        (tmp_path / name).write_text((json.dumps({"text": "word " * 100}) + "\n") * count)
        tracemalloc.start()
        inputs(tmp_path / name, LanguageModel(tokenizer="bytes", context=1024))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 30_000 * 25
