"""Parquet, compressed text, tar shards, token files and images without classes."""

import bz2
import datetime
import gzip
import io
import json
import lzma
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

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


@pytest.mark.parametrize(
    ("name", "options"),
    [("photos-*.parquet", {}), ("photos-*.tar", {"image_size": 2})],
)
def test_classify_trains_on_them(name, options):
    task = {"name": "classify", "model": "mlp", "widths": [4], **options}
    elf.train(
        runs.config(task=task, data={"train": f"{REAL}/{name}", "eval": {"train": f"{REAL}/{name}[1:]"}}, batch_size=2),
        "run",
    )
    assert json.loads(Path("run/task.json").read_text())["classes"] == 2
    assert runs.records("run")[-1]["eval_train/examples"] == 5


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


def test_members_are_unpacked_and_only_webdatasets_own_names_are_dropped():
    members = {
        "__a.json.gz": gzip.compress(b'{"x": 1}'),
        "__a.txt.xz": lzma.compress(b"A"),
        "__a.cls.bz2": bz2.compress(b"2"),
        "__a.mask.png.zst": pyarrow.compress(png(7, size=1), "zstd", asbytes=True),
        "__b/c.txt.gz": b"not gzip",
        "__index__/d.txt": b"",
    }
    write_tar("a.tar", members)
    source = inputs("a.tar").train.source
    np.testing.assert_equal(source[0], {"x": 1, "text": "A", "label": 2, "mask": [[[7, 7, 7]]]})
    assert len(source) == 2
    with pytest.raises(elf.ConfigError, match=r"cannot read __b/c.txt.gz in"):
        source[1]


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"shot7.2.png": png(0), "shot7.2.cls": b"0"}, "shot7.2.png .* has a dot"),
        ({"shot7.cls": b"0"}, "shot7 .* no 'image'"),
    ],
)
def test_a_row_without_an_image_is_named(odd, message):
    usual = {f"{n}.{suffix}": content for n in range(7) for suffix, content in (("png", png(n)), ("cls", b"1"))}
    write_tar("a.tar", usual | odd)
    with pytest.raises(elf.ConfigError, match=message):
        elf.train(runs.config(task={"name": "classify"}, data={"train": "a.tar"}), "run")


def encoded(array, kind="png", palette=None):
    image, file = Image.fromarray(array), io.BytesIO()
    if palette:
        image.putpalette(palette)
    image.save(file, kind)
    return file.getvalue()


MASK = np.uint8([[0, 1], [2, 3]])
STORED = {"mask": MASK, "depth": MASK + np.uint16(1000), "range": MASK / np.float32(8), "valid": MASK > 1}
PICTURES = {
    "image": encoded(MASK, palette=[9] * 12),
    "mask": encoded(MASK, palette=[9] * 12),
    "depth": encoded(STORED["depth"]),
    "range": encoded(STORED["range"], "tiff"),
    "valid": encoded(STORED["valid"]),
}


def write_pictures(kind, features, row):
    if kind == "tar":
        write_tar("a.tar", {f"0.{field}.png": image["bytes"] for field, image in row.items()})
        return "a.tar"
    table = pyarrow.Table.from_pylist([row], metadata={"huggingface": json.dumps({"info": {"features": features}})})
    if kind == "parquet":
        pyarrow.parquet.write_table(table, "a.parquet")
        return "a.parquet"
    os.mkdir("table")
    with pyarrow.ipc.new_stream("table/data.arrow", table.schema) as stream:
        stream.write_table(table)
    Path("table/state.json").write_text(json.dumps({"_data_files": [{"filename": "data.arrow"}]}))
    Path("table/dataset_info.json").write_text(json.dumps({"features": features}))
    return "table"


@pytest.mark.parametrize("kind", ["tar", "parquet", "table"])
def test_only_the_field_image_becomes_rgb_and_others_keep_their_values(kind):
    row = {field: {"bytes": content, "path": None} for field, content in PICTURES.items()}
    path = write_pictures(kind, {field: {"_type": "Image"} for field in row}, row)
    rgb = np.full((2, 2, 3), 9, np.uint8)
    for _ in ("cold", "warm"):
        assert runs.bits(inputs(path).train.source[0]) == runs.bits(STORED | {"image": rgb})
    assert runs.bits(inputs(path, rgb_fields=["mask"]).train.source[0]) == runs.bits(
        STORED | {"image": MASK, "mask": rgb}
    )
    task = {"name": "classify", "image_key": "mask", "label_key": "valid", "classes": 4}
    assert (
        runs.inputs(runs.config(task=task, batch_size=1, data={"train": path})).train.source[0]["mask"].shape
        == rgb.shape
    )


@pytest.mark.parametrize("kind", ["parquet", "table"])
def test_images_in_lists_and_structs_are_decoded(kind):
    image, feature = {"bytes": PICTURES["mask"], "path": None}, {"_type": "Image"}
    features = {"masks": {"_type": "List", "feature": feature}, "view": {"mask": feature, "id": {"_type": "Value"}}}
    path = write_pictures(kind, features, {"masks": [image, image], "view": {"mask": image, "id": 3}})
    np.testing.assert_equal(inputs(path).train.source[0], {"masks": [MASK, MASK], "view": {"mask": MASK, "id": 3}})


def test_zstd_with_a_long_window_is_read_or_says_what_it_needs(monkeypatch):
    content = b'{"x": 1}\n' * 3
    frame = b"\x28\xb5\x2f\xfd\x00\xa8" + (len(content) * 8 + 1).to_bytes(3, "little") + content  # The window is 2 GiB.
    for name in ("a", "b"):
        Path(f"{name}.jsonl.zst").write_bytes(pyarrow.compress(b'{"x": 0}\n', "zstd", asbytes=True) + frame)
    Path("cut.jsonl.zst").write_bytes(frame[:-2])
    if shutil.which("zstd"):
        assert column("a.jsonl.zst", "x") == [0, 1, 1, 1]
        with pytest.raises(elf.ConfigError, match="cut short"):
            inputs("cut.jsonl.zst")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(elf.ConfigError, match="window of over 128 MiB"):
        inputs("b.jsonl.zst")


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
    config = runs.config(task=task, data={"train": "huge.bin"}, sample=None)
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
