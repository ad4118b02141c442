"""A damaged cache is rebuilt. A good one outlasts the machine's errors, and so do the files beside it."""

import builtins
import errno
import io
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import elf
from tests import runs, toys
from tests.data.sources import column, inputs

DATA = runs.ROOT / "tests/data"


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", **toys.blobs())


@pytest.fixture
def fail(monkeypatch):
    """Makes the next few openings of each file with such a name fail. The waits between them are skipped."""
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    real_open = io.open

    def fail(pattern, number, times):
        failures = []

        def failing_open(file, *arguments, **options):
            if isinstance(file, str | Path) and Path(file).match(pattern) and len(failures) < times:
                failures.append(file)
                raise OSError(number, os.strerror(number), os.fspath(file))
            return real_open(file, *arguments, **options)

        for module in (io, builtins):
            monkeypatch.setattr(module, "open", failing_open)
        return failures

    return fail


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_a_run_on_a_damaged_cache_gives_the_same_bits(capsys):
    config = runs.config(data={"train": "data.npz", "cache_dir": "cache"}, batch_size=100)
    good = elf.train(config, "first", task=toys.Linear())
    flip_a_bit(max(Path("cache").glob("*/*"), key=lambda path: path.stat().st_size))
    assert runs.bits(elf.train(config, "second", task=toys.Linear()).params) == runs.bits(good.params)
    assert "is damaged" in capsys.readouterr().out


class Ragged(toys.Linear):
    def cache_key(self):
        return 1

    def prepare(self, source, *, train):
        return [{"x": np.arange(1 + row["label"]), "text": str(row["x"])} for row in source]


@pytest.mark.parametrize("task", [toys.Linear(), Ragged()], ids=["decoded", "prepared"])
@pytest.mark.parametrize("damage", [flip_a_bit, Path.unlink, lambda path: os.truncate(path, path.stat().st_size + 8)])
def test_damage_to_any_file_of_an_entry_is_repaired(task, damage, capsys):
    good = column("data.npz", "x", task, cache_dir="cache")
    files = {path: path.read_bytes() for path in Path("cache").glob("*/*")}
    assert len(files) >= 3
    for path, content in files.items():
        damage(path)
        assert column("data.npz", "x", task, cache_dir="cache") == good
        assert path.read_bytes() == content


def test_the_users_files_in_the_cache_folder_stay():
    own = {Path(name): b"mine" for name in ("index.json", "0", "notes.tmp/a", "2024/index.json", "a.lock")}
    for path, content in own.items():
        ("cache" / path).parent.mkdir(parents=True, exist_ok=True)
        ("cache" / path).write_bytes(content)
    column("data.npz", "x", cache_dir="cache")
    flip_a_bit(next(Path("cache").glob("*/1")))
    column("data.npz", "x", cache_dir="cache")
    assert own.items() <= runs.files(Path("cache")).items()


@pytest.mark.parametrize("number", [errno.EMFILE, errno.ESTALE, errno.EACCES])
def test_an_entry_that_the_machine_cannot_read_is_left_as_it_is(fail, number):
    def entry():
        return {path: path.stat().st_ctime_ns for path in Path("cache").glob("*/*")}

    good, before = column("data.npz", "x", cache_dir="cache"), entry()
    failures = fail("cache/*/0", number, times=2)
    assert column("data.npz", "x", cache_dir="cache") == good and len(failures) == 2
    fail("cache/*/0", number, times=1000)
    with pytest.warns(elf.ElfWarning, match=f"is not cached .*{os.strerror(number)}"):
        assert column("data.npz", "x", cache_dir="cache") == good
    assert entry() == before


@pytest.mark.parametrize(
    ("source", "pattern"),
    [("data.npz", "*.npz"), ("photos", "*.png"), ("pairs", "state.json"), ("tfds:squares@train", "*.tfrecord*")],
)
def test_a_data_file_that_the_machine_cannot_read_is_not_called_broken(fail, source, pattern):
    os.makedirs("photos/cat")
    Image.new("L", (2, 2)).save("photos/cat/1.png")
    shutil.copytree(DATA / "written_by_datasets/pairs", "pairs")
    shutil.copytree(DATA / "written_by_tensorflow", "tfds")
    fail(pattern, errno.EMFILE, times=1000)
    with pytest.raises(elf.RunError, match=r"Too many open files\. Nothing was changed"):
        inputs(source, tfds_dir="tfds", cache_dir="cache")
    failures = fail(pattern, errno.EMFILE, times=2)
    assert len(inputs(source, tfds_dir="tfds", cache_dir="cache").train.source) and len(failures) == 2


class Streamed(toys.Linear):
    def prepare(self, source, *, train):
        yield from ({"x": number} for number in range(5))


@pytest.mark.parametrize("file", ["0", "index.json"])
def test_a_full_disk_at_any_point_of_a_streamed_prepare_is_an_error_that_names_it(fail, file):
    fail(f"cache/*.tmp/{file}", errno.ENOSPC, times=1000)
    with pytest.raises(elf.ConfigError, match=f"cannot store the result of `prepare`.*{os.strerror(errno.ENOSPC)}"):
        column("data.npz", "x", Streamed(), cache_dir="cache")
