"""Globs and folders of shards: the same run as one file, and a message for anything else."""

import concurrent.futures
import os
import shutil
import sys
import types
import zipfile
from pathlib import Path

import fsspec
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import elf
from elf.data.cache import reading
from elf.recipes.lm import LanguageModel
from elf.storage.datafiles import Place
from tests import runs, toys
from tests.data.sources import column, entries, inputs, log_every, png, write, write_shards

pytestmark = pytest.mark.usefixtures("in_a_fresh_folder")

SUFFIXES = ["jsonl", "jsonl.gz", "json.gz", "jsonl.zst", "parquet", "npz", "tar"]
ROWS = [{"x": [n + 0.5, 1.0], "id": n, "text": f"row {n}"} for n in range(30)]


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """Large data is neither checked nor joined at the start."""
    if request.param == "large":
        monkeypatch.setattr(reading, "_SMALL_BYTES", 0)


@pytest.mark.parametrize("suffix", ["jsonl.zst", "parquet", "npz", "tar"])
def test_shards_give_the_batches_of_the_same_rows_in_one_file(suffix, size):
    def batches(source):
        config = runs.config(data={"train": source}, batch_size=3)
        return [runs.bits([b["x"], b["id"]]) for b in runs.host_batches(config, toys.Linear(), None, range(12))]

    write("whole.jsonl", ROWS)
    write_shards("data/part-{}." + suffix, ROWS, [7, 1, 13, 9])
    for bounds in ("", "[:90%]", "[8:21]", "[-3:]"):
        assert batches("data" + bounds) == batches("whole.jsonl" + bounds)


def test_a_run_moves_from_one_file_to_shards_and_ends_on_the_same_bits():
    write("whole.jsonl", ROWS)
    glob = write_shards("data/{}.parquet", ROWS, [11, 19])

    def config(source):
        return runs.config(data={"train": f"{source}[:24]", "eval": f"{source}[24:]"}, steps=6, log=log_every(1))

    calm = elf.train(config("whole.jsonl"), "calm", task=toys.Linear())
    runs.train(config("whole.jsonl"), "moved", 3, task=toys.Linear())
    assert runs.bits(elf.train(config(glob), "moved", task=toys.Linear())) == runs.bits(calm)
    assert runs.records("moved") == runs.records("calm")


@settings(max_examples=8)
@given(sizes=st.lists(st.integers(0, 6), min_size=1, max_size=5).filter(any), data=st.data())
def test_any_cut_and_any_slice_give_the_rows_of_one_file(tmp_path_factory, sizes, data):
    folder, total = tmp_path_factory.mktemp("cut"), sum(sizes)
    start = data.draw(st.integers(0, total - 1))
    stop = data.draw(st.integers(start + 1, total))
    glob = write_shards(folder / "{}.jsonl.zst", ROWS, sizes)
    assert column(f"{glob}[{start}:{stop}]", "id") == list(range(start, stop))
    text = "".join(f"{n}\n" for n in range(10, 10 + total))
    for number, end in enumerate(np.cumsum(sizes)):
        (folder / f"{number}.txt").write_text(text[3 * (end - sizes[number]) : 3 * end])
    assert "".join(column(f"{folder}/*.txt[{start}:{3 * stop - 1}]", "text")) == text[start : 3 * stop - 1]


def test_a_field_has_the_widest_type_of_any_shard(size):
    write("a/0.jsonl", [{"y": True, "note": None}, {"y": False, "note": "rows like this fit no columns"}])
    write("a/1.jsonl", [{"y": 2, "note": ""}] * 2)
    write("a/2.jsonl", [{"y": 0.5, "note": ""}] * 2)
    source = inputs("a").train.source
    assert [(row["y"], row["y"].dtype.name) for row in source] == [(y, "float64") for y in (1, 0, 2, 2, 0.5, 0.5)]
    assert source.take(np.zeros(8, int))["y"].dtype == np.float64


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ([{"x": [1.0]}, {"x": None}], r"a/1\.jsonl:2 has null as 'x'"),
        ([{"x": None}, {"x": None}], r"a/1\.jsonl:1 has null as 'x'"),
        ([{"x": [1.0]}, {}], r"a/1\.jsonl:2 has no 'x'"),
    ],
)
def test_a_gap_in_any_shard_is_named_before_the_first_step(second, message):
    write("a/0.jsonl", [{"x": [1.0]}] * 50)
    write("a/1.jsonl", second)
    with pytest.raises(elf.ConfigError, match=message):
        elf.train(runs.config(data={"train": "a"}, batch_size=1, steps=1), "run", task=toys.Linear())


def test_a_gap_is_found_where_a_slice_starts_inside_a_shard_without_numbers():
    write("a/0.jsonl", [{"x": None}] * 2)
    write("a/1.jsonl", [{"x": [1.0]}] * 50)
    with pytest.raises(elf.ConfigError, match=r"a/0\.jsonl:2 has null as 'x'"):
        elf.train(runs.config(data={"train": "a[1:]"}, batch_size=1, steps=1), "run", task=toys.Linear())


@pytest.mark.parametrize(("mount", "has_latency"), [("nfs4", True), ("ext4", False)])
def test_large_token_files_on_a_network_mount_are_read_with_many_requests(mount, has_latency, monkeypatch, tmp_path):
    monkeypatch.setattr(reading, "_SMALL_BYTES", 0)
    mounts = [types.SimpleNamespace(mountpoint=str(tmp_path / "tokens"), fstype=mount)]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    os.mkdir("tokens")
    for number in range(2):
        np.full(100, 65, "u2").tofile(f"tokens/{number}.bin")
    loader = inputs("tokens/*.bin", LanguageModel(tokenizer="bytes", context=8)).train
    assert loader.readers[""].has_latency == has_latency


def test_the_usual_strays_are_skipped_and_other_files_get_a_warning():
    write_shards("data/year=2020/{}.jsonl", ROWS, [10, 20])
    for name in ("_SUCCESS", ".0.jsonl.crc", "0.jsonl.crc", "README.md", "README.txt", "LICENSE", "dataset_info.json"):
        Path("data", name).write_text("not rows")
    write("data/_temporary/0/attempt.jsonl", ROWS)
    for source in ("data", "data/**/*", "data/**/*.jsonl"):
        assert column(source, "id") == list(range(30))
    Path("data/002.jsonl.part").touch()
    Path("data/figure.png").write_bytes(png(0))
    with pytest.warns(elf.ElfWarning, match=r"not shards like year=2020/000.jsonl: 002.jsonl.part, figure.png\."):
        assert len(column("data", "id")) == 30


def test_a_shard_is_no_stray_for_being_named_like_one():
    for name in ("license-plates.jsonl", "notice.jsonl", "readme.jsonl"):
        write(f"data/{name}", ROWS[:1])
    assert len(column("data", "id")) == 3


@pytest.mark.parametrize(
    ("names", "is_images"),
    [
        (["cat/1.png", "cat/1.txt", "cat/2.txt", "cat/1.npy", "cat/1.jsonl", "notes.txt", "metadata.jsonl"], True),
        (["cat/1.png", "dog/1.png", "a.jsonl", "b.jsonl", "c.jsonl"], True),
        (["1.png", "1.txt"], True),
        (["assets/figure.png", "data/0.jsonl"], False),
        (["figure.png", "0.txt", "1.txt"], False),
    ],
)
def test_a_folder_with_both_images_and_other_data_is_read_as_what_it_mostly_is(names, is_images):
    for name in names:
        Path("a", name).parent.mkdir(parents=True, exist_ok=True)
        Path("a", name).write_bytes(png(0) if name.endswith(".png") else b'{"x": 1}')
    with pytest.warns(elf.ElfWarning, match="left out files"):
        assert ("image" in inputs("a").train.source[0]) == is_images


def test_training_data_is_not_left_out_for_being_packed_or_for_lying_beside_a_folder():
    write("data/0.jsonl", ROWS)
    Path("data/1.jsonl.xz").touch()
    with pytest.raises(elf.ConfigError, match=r"has 1.jsonl.xz, which elf cannot read.* as in \*.jsonl"):
        inputs("data")
    Path("photos/old").mkdir(parents=True)
    for name in ("1.png", "2.png", "old/3.png"):
        Path("photos", name).write_bytes(png(0))
    with pytest.raises(elf.ConfigError, match="2 images outside any class folder"):
        inputs("photos")


def test_braces_name_shards_and_folders_that_exist_are_no_patterns():
    write_shards("w[1]/part-{}.jsonl", ROWS, [10, 10, 10])
    write_shards("w1/part-{}.jsonl", ROWS[::-1], [10, 10, 10])
    assert column("w[1]/part-{001..002}.jsonl", "id") == list(range(10, 30))
    assert column("w[1]/part-00[02].jsonl[5:15]", "id") == [*range(5, 10), *range(20, 25)]
    write("w[1]/part-*.jsonl", ROWS[:1])
    assert column("w[1]/part-*.jsonl", "id") == [0]


@pytest.mark.parametrize(
    ("others", "source", "message"),
    [
        ([], "a/*.parquet", "no file matches 'a/\\*.parquet'"),
        ([], "b/*.jsonl", "no file matches"),
        ([], "a/{000..003}.jsonl", "names files that are not there: 002.jsonl, 003.jsonl"),
        ([], "a/{0..99999999999}.jsonl", "make over 1,000,000 names"),
        ([], "a[:31]", "the slice reaches row 31, but there are only 30"),
        ([], "a[4:4]", "has no examples: without the slice it has 30"),
        (["a/000.jsonl.zst"], "a", "has both 000.jsonl and 000.jsonl.zst"),
        (["a/x.parquet"], "a", "several formats, such as 000.jsonl, x.parquet"),
        ([], "nonsense://a/b.jsonl", "fsspec cannot open"),
    ],
)
def test_a_mistake_in_naming_shards_is_named(others, source, message):
    write_shards("a/{}.jsonl", ROWS, [10, 20])
    for name in others:
        write(name, ROWS)
    with pytest.raises(elf.ConfigError, match=f"^data.train: .*{message}"):
        inputs(source)


@pytest.mark.parametrize("kept", [0, 0.4])
@pytest.mark.parametrize("suffix", ["jsonl.gz", "jsonl.zst", "parquet", "npz", "tar"])
def test_a_shard_that_is_cut_short_is_named_even_where_bad_examples_are_allowed(suffix, kept):
    glob = write_shards("a/{}." + suffix, ROWS, [10, 10, 10])
    os.truncate(f"a/001.{suffix}", int(kept * os.path.getsize(f"a/001.{suffix}")) // 512 * 512 or int(kept * 100))
    with pytest.raises(elf.ConfigError, match=rf"a/001\.{suffix} is (cut short|not a whole)"):
        inputs(glob, max_bad_examples=100)


def test_a_bad_row_is_named_by_its_shard_and_line():
    glob = write_shards("a/{}.jsonl", ROWS, [10, 20])
    Path("a/001.jsonl").write_text('{"id": 1}\n\n{"id": 2')
    with pytest.raises(elf.ConfigError, match=r"a/001\.jsonl:3 is not JSON"):
        inputs(glob)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_shards_are_read_at_any_fsspec_address(tmp_path, suffix):
    write_shards("a/{}." + suffix, ROWS, [10, 20])
    with zipfile.ZipFile("all.zip", "w") as archive:
        for path in sorted(Path("a").iterdir()):
            archive.write(path)
            fsspec.filesystem("memory").pipe_file(f"{tmp_path}/{path}", path.read_bytes())
    places = [f"file://{tmp_path}/a", f"memory://{tmp_path}/a", f"memory://{tmp_path}/a/*", "zip://a/*::all.zip"]
    for place in places:
        assert column(f"{place}[5:]", "id") == list(range(5, 30))
    assert column(f"memory://{tmp_path}/a/001.{suffix}", "id") == list(range(10, 30))


@pytest.mark.parametrize("damage", ["flip", "cut", "delete", "swap"])
def test_damage_to_large_data_stops_the_run_when_it_is_read_and_only_that_shard_is_built_again(damage, monkeypatch):
    monkeypatch.setattr(reading, "_SMALL_BYTES", 0)
    rows = [{"x": [float(n)] * 600} for n in range(30)]
    glob = write_shards("a/{}.jsonl", rows, [15, 15])
    good = column(glob, "x", cache_dir="cache")
    before = entries("cache")
    victim, other = sorted(Path("cache").glob("*/0"))
    content = bytearray(victim.read_bytes())
    content[40_000] ^= 1
    {
        "flip": lambda: victim.write_bytes(content),
        "cut": lambda: os.truncate(victim, 40_000),
        "delete": victim.unlink,
        "swap": lambda: shutil.copy(other, victim),
    }[damage]()
    with pytest.raises(elf.RunError, match=r"cached copy of .*a/00.\.jsonl in .* is damaged .* Run the same command"):
        source = inputs(glob, cache_dir="cache").train.source
        source.take(np.arange(30)) if damage in ("flip", "cut") else list(source)
    assert column(glob, "x", cache_dir="cache") == good
    assert [name for name, date in entries("cache").items() if date != before[name]] == [victim.parent.name]


def test_small_data_is_repaired_at_the_start_and_a_deleted_entry_is_built_again(capsys):
    glob = write_shards("a/{}.jsonl", ROWS, [15, 15])
    column(glob, "id", cache_dir="cache")
    first, second = sorted(Path("cache").glob("*/0"))
    first.write_bytes(first.read_bytes()[::-1])
    shutil.rmtree(second.parent)
    assert column(glob, "x", cache_dir="cache") == [row["x"] for row in ROWS]
    assert capsys.readouterr().out.count("is damaged") == 1


def test_shards_without_a_cache_are_read_as_they_are_needed():
    glob = write_shards("a/{}.jsonl", ROWS, [15, 15])
    Path("cache").write_text("a file is in the way")
    with pytest.warns(elf.ElfWarning, match=r"is not cached .* 2 of the 2 shards .* See data.cache_dir"):
        assert column(glob, "id", cache_dir="cache") == list(range(30))


READS_IN_THREADS = """
import concurrent.futures, gc, pathlib, time
from elf.storage import npz

def read(depth):
    return read(depth - 1) if depth else npz.read(pathlib.Path("a.npz"))["x"].tolist()

gc.callbacks.append(lambda phase, info: time.sleep(1e-4))
for threshold in (1, 5, 10, 20):
    gc.set_threshold(threshold, 10**6, 10**6)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(read, [*range(20)] * 10)) == [[1, 2]] * 200
gc.callbacks.clear()
"""


def test_threads_read_npz_shards_while_the_garbage_collector_switches_between_them():
    np.savez("a.npz", x=[1, 2], **dict.fromkeys("abcdefgh", 0))
    code, output = runs.finish(runs.start_program(sys.executable, "-c", READS_IN_THREADS))
    assert code == 0, output


def test_threads_that_read_one_archive_get_their_own_bytes():
    content = np.random.default_rng(0).bytes(20_000)
    with zipfile.ZipFile("all.zip", "w") as archive:
        archive.writestr("a.bin", content)
    file = Place("zip://a.bin::all.zip").as_file()
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        parts = list(pool.map(lambda start: file.read(start, start + 9), range(10_000, 13_000)))
    assert parts == [content[start : start + 9] for start in range(10_000, 13_000)]
