"""Parquet, compressed text, tar shards, token files and images without classes."""

import datetime
import gzip
import json
import os
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import elf
from elf.recipes.lm.task import LanguageModel
from tests import runs
from tests.data.sources import column, inputs, png, write, write_tar

pytestmark = pytest.mark.usefixtures("in_a_fresh_folder")

REAL = runs.ROOT / "tests/data/written_by_tools"


@pytest.mark.parametrize("suffix", ["parquet", "jsonl.zst", "jsonl.gz"])
def test_rows_from_datasets_zstd_and_gzip(suffix):
    expected = [{"text": f"Grüße {n} 語", "id": n, "x": [n, n + 0.5]} for n in range(6)]
    for _ in ("cold", "warm"):
        np.testing.assert_equal(list(inputs(f"{REAL}/rows-*.{suffix}").train.source), expected)
        np.testing.assert_equal(list(inputs(f"{REAL}/rows-1.{suffix}").train.source), expected[3:])


@pytest.mark.parametrize("name", ["photos-*.parquet", "photos-{000000..000001}.tar"])
def test_images_from_datasets_and_webdataset(name):
    source = inputs(f"{REAL}/{name}").train.source
    np.testing.assert_equal([row["image"] for row in source], [np.full((4, 4, 3), 40 * n) for n in range(6)])
    assert [row["label"] for row in source] == source.column("label").tolist() == [0, 1] * 3
    if name.endswith(".tar"):
        np.testing.assert_equal(
            {**source[4], "image": 0}, {"image": 0, "label": 0, "text": "Grüße 4", "score": 2, "depth": [4, 4]}
        )
        assert source.where(4) == f"set.v1/004 in {REAL}/photos-000001.tar"
    else:
        assert source.classes == ("dog", "cat")
        assert source.where(4) == f"row 1 of {REAL}/photos-1.parquet"


@pytest.mark.parametrize("name", ["photos-*.parquet", "photos-*.tar", "photos-0.parquet"])
@pytest.mark.parametrize("options", [{}, {"image_size": 2}])
def test_classify_trains_on_them(name, options):
    task = {"name": "classify", "model": "mlp", "widths": [4], **options}
    elf.train(
        runs.config(task=task, data={"train": f"{REAL}/{name}", "eval": f"{REAL}/{name}[1:]"}, batch_size=2), "run"
    )
    assert json.loads(Path("run/task.json").read_text())["classes"] == 2
    assert runs.records("run")[-1]["eval/examples"] == (2 if "0" in name else 5)


def write_photos(path, contents, names=("a", "b"), **options):
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": list(names)}}
    rows = [{"image": {"bytes": content, "path": None}, "label": n % 2} for n, content in enumerate(contents)]
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, metadata=metadata), path, row_group_size=8, **options)


@pytest.mark.parametrize("kind", ["tar", "none", "snappy", "zstd"])
def test_images_stay_in_their_files_and_the_cache_holds_only_an_index(kind):
    contents = [png(n // 2, size=200) for n in range(40)]  # Parquet stores equal values once.
    if kind == "tar":
        write_tar("a.tar", {f"{n}.png": content for n, content in enumerate(contents)})
    else:
        write_photos("a.parquet", contents, compression=kind)
    source = inputs("a.tar" if kind == "tar" else "a.parquet", cache_dir="cache").train.source
    assert [source[n]["image"].max() for n in range(39, -1, -1)] == [n // 2 for n in range(39, -1, -1)]
    assert sum(map(len, runs.files(Path("cache")).values())) < sum(map(len, contents)) / 5


def test_classes_are_matched_by_name_and_shards_must_agree_on_them():
    write_photos("a0.parquet", [png(0)] * 2)
    write_photos("a1.parquet", [png(0)] * 2)
    write_photos("b0.parquet", [png(0)] * 2, names="ba")
    write_photos("b1.parquet", [png(0)] * 2, names="ba")
    assert [row["label"] for row in inputs("a*.parquet", eval="b*.parquet").evals["eval"].source] == [1, 0, 1, 0]
    write_photos("a2.parquet", [png(0)] * 2, names="ba")
    with pytest.raises(
        elf.ConfigError, match=r"classes of 'label' in .*a2.parquet \(b, a\) are not those of the first"
    ):
        inputs("a*.parquet")


def test_parquet_rows_that_fit_no_columns_come_back_as_they_are():
    rows = [
        {"x": [1.0], "meta": {"tags": ["a"], "when": datetime.datetime(2024, 1, 2, 3)}, "url": None},
        {"x": [2.0], "meta": {"tags": ["b", "c"], "when": None}, "url": "u"},
    ]
    np.testing.assert_equal(list(inputs(write("a.parquet", rows), cache_dir="cache").train.source), rows)
    assert len(list(Path("cache").glob("*/index.json"))) == 1


def test_a_tar_may_be_in_any_order_with_clutter_and_a_bad_member_is_named():
    members = {"./b.txt": b"B", "./a.JPG.txt": b"", "._a.cls": b"\0", "__meta__/x.txt": b"", "README": b""}
    write_tar("a.tar", members | {"./a.txt": b"A", "./b.cls": b"1\n", "./a.cls": b"one"})
    source = inputs("a.tar").train.source
    assert len(source) == 2 and source[0] == {"text": "B", "label": 1}
    with pytest.raises(elf.ConfigError, match=r"cannot read a.cls in .*a.tar"):
        source[1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_compressed_text_reads_like_plain_text(encoding):
    Path("a.txt.gz").write_bytes(gzip.compress("über\r\nalles\r\n".encode(encoding)))
    Path("b.jsonl.gz").write_bytes(gzip.compress('{"x": 1}\r\n\r\n{"x": 2.5}'.encode(encoding)))
    assert column("a.txt.gz[1:]", "text") == ["ber\n", "alles\n"]
    assert column("b.jsonl.gz", "x") == [1, 2.5]


def test_images_without_classes_have_no_label():
    os.mkdir("photos")
    for shade in (1, 2):
        Path(f"photos/{shade}.png").write_bytes(png(shade))
    rows = list(inputs("photos").train.source)
    assert sorted(row["image"].max() for row in rows) == [1, 2] and list(rows[0]) == ["image"]


def llm_c(ids, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(ids)
    return header.tobytes() + np.asarray(ids, dtype).tobytes()


IDS = np.random.default_rng(0).integers(256, size=70_000)
TOKEN_FILES = {
    "nanogpt.bin": lambda path: IDS.astype("<u2").tofile(path),
    "gpt2.bin": lambda path: path.write_bytes(llm_c(IDS)),
    "llama.bin": lambda path: path.write_bytes(llm_c(IDS, 20240801, 7, "<u4")),
    "int64.npy": lambda path: np.save(path, IDS),
    "big_endian.npy": lambda path: np.save(path, IDS.astype(">u2")),
}


@pytest.mark.parametrize("name", TOKEN_FILES)
def test_a_file_of_tokens_is_read_in_place_and_sliced_by_tokens(name):
    TOKEN_FILES[name](Path(name))
    assert np.array_equal(np.concatenate(column(name, "input_ids")), IDS)
    task = LanguageModel(tokenizer="bytes", context=8, packing="stream")
    rows = column(f"{name}[100:117]", "ids", task, cache_dir="cache")
    assert rows == [IDS[100:109].tolist(), IDS[108:117].tolist()]
    assert not list(Path("cache").glob("*/index.json"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.bin", bytes(101), "a.bin is cut short or damaged: it has 101 bytes"),
        ("a.bin", llm_c(IDS)[:-2], "70,000 tokens of uint16 would make 141,024"),
        ("a.bin", IDS.astype("<u4").tobytes(), "seems to hold 32-bit ids"),
        ("a.bin", np.array([1, 2, 300, 4], "<u2").tobytes(), "token 2 of .*a.bin is the id 300, and the tokenizer"),
        ("a.bin", b"", "a.bin has no examples"),
        ("a.npy", b"text", "not a whole .npy file"),
        ("a.npy", np.zeros((2, 3), int), r"holds int64 \(2, 3\)"),
        ("a.npy", np.zeros(3), r"holds float64 \(3,\)"),
        ("a.npy", np.array([1, -1]), "token 1 of .*a.npy is the id -1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_of_tokens_is_named(name, content, message):
    Path(name).write_bytes(content) if isinstance(content, bytes) else np.save(name, content)
    with pytest.raises(elf.ConfigError, match=message):
        column(name, "ids", LanguageModel(tokenizer="bytes"))


@pytest.mark.slow
def test_a_run_starts_and_resumes_on_a_hundred_billion_tokens(capsys):
    with open("huge.bin", "wb") as file:
        file.truncate(2 * 10**11)  # It is sparse, and reading all of it would take far longer than any test may.
    task = {"name": "lm", "tokenizer": "bytes", "packing": "stream", "context": 8, "layers": 1, "heads": 1, "width": 8}
    config = runs.config(task=task, data={"train": "huge.bin"})
    runs.train(config, "run", 2)
    assert int(elf.train(config, "run").step) == 4
    assert "from 100,000,000,000 in the data" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["rows-0.parquet", "photos-0.parquet", "photos-000000.tar", "rows-0.jsonl.zst"])
def test_damage_anywhere_in_a_file_is_a_message_that_names_it_and_never_a_crash(name):
    content = (REAL / name).read_bytes()
    rng = np.random.default_rng(0)
    refused = 0
    for trial, place in enumerate(rng.choice(np.flatnonzero(np.frombuffer(content, np.uint8)), 25)):
        path = Path(f"{trial}-{name}")
        path.write_bytes(content[:place] + rng.bytes(1) + content[place + 1 :])
        try:
            list(inputs(path).train.source)
        except elf.ConfigError as error:
            assert path.name in str(error)
            refused += 1
    assert refused
