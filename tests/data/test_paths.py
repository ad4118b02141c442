"""No path of data, a cache or a config is read as a pattern."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import elf
from tests import runs, toys
from tests.data.sources import column, inputs

# As a pattern, each of the first three matches the folder `w1` too.
NAMES = ["w[1,2]", "w*", "w?", "{w}@2 #50%", "w[1:2]"]


def fill(folder, value):
    (folder / "photos/cat").mkdir(parents=True)
    Image.new("L", (1, 1), value).save(folder / "photos/cat" / f"{folder.name}.png")
    np.savez(folder / "rows.npz", x=[[value]])
    (folder / "rows.jsonl").write_text(json.dumps({"x": value}))


@pytest.mark.parametrize("name", NAMES)
def test_every_kind_of_source_is_read_from_any_folder_and_cached_there(tmp_path, name):
    folder = tmp_path / name
    fill(folder, 7)
    fill(tmp_path / "w1", 9)
    shutil.copytree(runs.ROOT / "tests/data/written_by_datasets/pairs", folder / "pairs")
    shutil.copytree(runs.ROOT / "tests/data/written_by_tensorflow", folder / "tfds")
    data = {"cache_dir": str(folder / "cache"), "tfds_dir": str(folder / "tfds")}
    for _ in ("cold", "warm"):
        assert column(folder / "rows.npz", "x", **data) == [[7]]
        assert column(f"{folder}/rows.jsonl[:1]", "x", **data) == [7]
        assert column(folder / "photos", "image", **data) == [[[[7, 7, 7]]]]
        assert len(inputs(folder / "pairs", **data).train.source) == 5
        assert len(inputs("tfds:squares@train", **data).train.source) == 10
        assert len(list(folder.glob("cache/*/index.json"))) == 5


def test_a_folder_whose_name_looks_like_a_slice_is_not_sliced(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    fill(tmp_path / "w", 7)
    (tmp_path / "w/photos").rename(tmp_path / "photos[1:]")
    assert column("~/photos[1:]", "label") == column("~/photos[1:][:1]", "label") == [0]


def test_a_config_extends_a_file_of_any_name(tmp_path):
    folder = tmp_path / NAMES[0]
    folder.mkdir()
    for name, steps in {"base[1].json": 2, "base1.json": 3}.items():
        (folder / name).write_text(json.dumps(runs.config(steps=steps)))
    (folder / "run*.yaml").write_text("extends: base[1].json")
    elf.train(folder / "run*.yaml", tmp_path / "run", task=toys.Linear(), train_data=toys.blobs())
    assert runs.saved(tmp_path / "run") == [2]
