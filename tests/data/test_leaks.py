"""Test data is never trained on, unless the config says that it is meant."""

import os
import shutil
from pathlib import Path

import pytest

import elf
from tests import runs, toys
from tests.data.sources import inputs, png, write

pytestmark = pytest.mark.usefixtures("in_a_fresh_folder")

ROWS = [{"x": [float(n)]} for n in range(10)]
TFDS = f"{runs.ROOT}/tests/data/written_by_tensorflow"
TABLES = f"{runs.ROOT}/tests/data/written_by_datasets"


def photos(*folders):
    for folder in folders:
        os.makedirs(folder)
        for shade in range(5):
            Path(folder, f"{shade}.png").write_bytes(png(shade))


@pytest.fixture
def files(in_a_fresh_folder):
    for name in ("d/a.jsonl", "d/b.jsonl", "d/c.jsonl", "e.npz", "e.tar", "e.parquet"):
        write(name, ROWS)
    Path("e.txt").write_text("0123456789\n" * 10)
    os.symlink("d", "linked")
    os.link("d/b.jsonl", "hard.jsonl")
    shutil.make_archive("all", "zip", "d")
    photos("photos/cat", "photos/dog")
    os.makedirs("chosen/cat")
    os.symlink("../../photos/cat/1.png", "chosen/cat/mine.png")


def mixed(weight):
    return [{"name": "a", "source": "d/a.jsonl"}, {"name": "b", "source": "d/[bc].jsonl", "weight": weight}]


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(
    ("train", "evaluated", "shared"),
    [
        ("d/*.jsonl", "d/b.jsonl", "d/b.jsonl"),
        ("d", "linked/b.jsonl", "d/b.jsonl"),
        ("d/b.jsonl", "./d/../d/b.jsonl", "d/b.jsonl"),
        ("d/b.jsonl", "hard.jsonl[:2]", "d/b.jsonl"),
        ("d/{a,b}.jsonl", {"one": "e.npz", "other": "d/[bc].jsonl"}, "d/b.jsonl"),
        ("d[:22]", "d/c.jsonl[1:]", "rows 1 to 1 of .*c.jsonl"),
        ("d[:90%]", "d/*.jsonl[80%:]", "rows 4 to 6 of .*c.jsonl"),
        ("zip://*.jsonl::all.zip", "zip://b.jsonl::./all.zip", "b.jsonl"),
        ("e.npz[:90%]", "e.npz[-2:]", "rows 8 to 8 of .*e.npz"),
        ("e.tar[:5]", "e.tar[4:]", "rows 4 to 4"),
        ("e.parquet", "e.parquet[90%:]", "e.parquet"),
        ("e.txt[:90%]", "e.txt[-20:]", "characters 90 to 98"),
        ("photos[:90%]", "photos/[80%:]", r"\.png"),
        ("photos", "photos/cat", r"cat/\d.png"),
        ("photos", "chosen", "cat/1.png"),
        (f"{TABLES}/pairs/train", f"{TABLES}/pairs/train/[1:]", r"\.arrow"),
        ("tfds:squares@train", "tfds:squares@train[-1:]", "squares-train"),
        ("tfds:squares@all", "tfds:squares@train[:50%]", "squares-train"),
        ("python:tests.toys:line[:60]", "python:tests.toys:line[50%:]", "rows 32 to 59"),
        (mixed(1), "d/c.jsonl", "d/c.jsonl"),
    ],
)
def test_an_evaluation_set_that_is_trained_on_is_refused(train, evaluated, shared):
    with pytest.raises(elf.ConfigError, match=f"^data.eval.* is trained on: it shares .*{shared}.* starts with train"):
        inputs(train, eval=evaluated, tfds_dir=TFDS)


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(
    ("train", "evaluated"),
    [
        ("d/*.jsonl", "d/*.jsonl"),
        ("d", {"train_sample": "d/a.jsonl[:5]"}),
        ("d/[ab].jsonl", "d/c.jsonl"),
        ("d[:20]", "d/c.jsonl"),
        ("d[:85%]", "d[85%:]"),
        ("e.npz[:90%]", "e.npz[-1:]"),
        ("e.npz[2:]", {"a": "e.npz[:2]", "b": "e.npz[:10%]"}),
        ("e.txt[:-10]", "e.txt[-10:]"),
        ("photos[:80%]", "photos[80%:]"),
        ("tfds:squares@train[:50%]", "tfds:squares@train[50%:]"),
        (mixed(1), "d/a.jsonl"),
        (mixed(0), "d/c.jsonl"),
    ],
)
def test_a_set_that_is_apart_or_meant_is_accepted(train, evaluated):
    assert all(len(loader.source) for loader in inputs(train, eval=evaluated, tfds_dir=TFDS).evals.values())


def test_a_resume_is_refused_only_for_a_leak_that_its_config_adds():
    write("a.jsonl", ROWS)
    write("b.jsonl", ROWS)

    def train(evaluated, stop):
        runs.train(runs.config(data={"train": "a.jsonl", "eval": evaluated}), "run", stop, task=toys.Linear())

    train("b.jsonl", 1)
    with pytest.raises(elf.ConfigError, match="is trained on"):
        train("a.jsonl[:5]", 2)
    os.remove("b.jsonl")
    os.symlink("a.jsonl", "b.jsonl")  # This is now a run that began with a leak.
    train("b.jsonl", 2)
    assert runs.saved("run")[-1] == 2


@pytest.mark.parametrize(
    "names",
    [("train-0", "test-0"), ("wiki.train", "wiki.valid"), ("training/0", "dev/0"), ("trainset", "val2017")],
)
def test_a_folder_of_training_and_test_files_is_refused_and_a_glob_takes_them_all(names):
    for name in names:
        write(f"data/{name}.jsonl", ROWS)
    with pytest.raises(elf.ConfigError, match=rf"several splits, so {names[1]}.jsonl would be trained on"):
        inputs("data")
    assert len(inputs("data/**").train.source) == 20


@pytest.mark.parametrize(
    "folders",
    [
        ["train/cat", "test/cat"],
        ["Training/cat", "Validation/cat", "unlabelled"],
        ["seg_train/cat", "seg_test/cat"],
        ["train2017", "val2017"],
        ["cat/train", "cat/test"],
        ["train/cat", "train/dog"],
    ],
)
def test_the_folders_of_splits_are_never_read_as_classes(folders):
    photos(*(f"photos/{folder}" for folder in folders))
    with pytest.raises(elf.ConfigError, match=r"photos holds splits .* such as photos/\S*[Tt]rain"):
        inputs("photos")


@pytest.mark.parametrize(
    "classes", [("bus", "train"), ("bullet_train", "steam_train", "test_tube"), ("invalid", "valid")]
)
def test_a_class_may_be_named_like_a_split(classes):
    photos(*(f"photos/{name}" for name in classes))
    assert inputs("photos").train.source.classes == classes
