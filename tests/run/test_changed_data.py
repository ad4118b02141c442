"""A resume compares every training example that elf can read whole, and goes by content alone."""

import io
import json
import shutil
import tarfile
from pathlib import Path

import jax
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

import elf
from tests import runs, toys

ROWS = 600
CONFIG = runs.config(batch_size=4, task={"name": f"{__name__}:Labels"})
UNSAMPLED = min(set(range(100, ROWS)) - set(runs.order(np.arange(64), ROWS, seed=0).tolist()))


class Labels(toys.Linear):
    def transform(self, example, rng, *, train):
        return {"x": np.float32([example["label"]])}


class Prepared(Labels):
    def prepare(self, source, *, train):
        return ({"label": row["label"], "name": row["name"]} for row in source)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()


def rows(labels):
    return [{"name": f"row {number}", "label": label} for number, label in enumerate(labels)]


def write_lines(rows, name="data/rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def jsonl(labels):
    return write_lines(rows(labels))


def sliced(labels):
    return write_lines(rows([*labels, 0, 0])) + "[:-2]"


def uneven(labels):
    return write_lines([row | {"note": None} if number % 2 else row for number, row in enumerate(rows(labels))])


def shards(labels):
    for start in range(0, ROWS, 2):
        write_lines(rows(labels)[start : start + 2], f"data/{start:03}.jsonl")
    return "data"


def parquet(labels):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows(labels)), "data/rows.parquet")
    return "data/rows.parquet"


def npz(labels):
    np.savez("data/rows.npz", label=labels, name=[row["name"] for row in rows(labels)])
    return "data/rows.npz"


def tar(labels):
    with tarfile.open("data/rows.tar", "w") as archive:
        for number, row in enumerate(rows(labels)):
            member = tarfile.TarInfo(f"{number}.json")
            member.size = len(json.dumps(row))
            archive.addfile(member, io.BytesIO(json.dumps(row).encode()))
    return "data/rows.tar"


def labels(edited=False):
    return [7 if edited and number == UNSAMPLED else number % 3 for number in range(ROWS)]


@pytest.mark.filterwarnings("ignore:.* is not cached")
@pytest.mark.parametrize(
    ("write", "task"),
    [*((write, "Labels") for write in (sliced, uneven, parquet, npz, tar)), (jsonl, "Prepared")],
)
def test_one_edited_label_is_refused_and_a_copy_elsewhere_with_another_cache_is_not(write, task):
    source = write(labels())
    config = CONFIG | {"task": {"name": f"{__name__}:{task}"}, "data": {"train": source, "workers": 0}}
    runs.train(config, "run", 2)
    shutil.copytree("data", "moved/data")
    write(labels(edited=True))
    with pytest.raises(elf.ConfigError, match=r"data.train: the training examples are not those.*--accept_changes"):
        elf.train(config, "run")
    moved = {"train": f"moved/{source}", "cache_dir": "moved/cache", "workers": 0}
    assert not runs.job(config | {"data": moved}, Path("run")).comparison.changes


@pytest.mark.parametrize(
    "make",
    [rows, lambda labels: {"label": labels, "ragged": [[0] * label for label in labels]}],
    ids=["list", "columns"],
)
def test_one_edited_label_is_refused_in_data_from_python(make):
    runs.train(CONFIG, "run", 2, train_data=make(labels()))
    with pytest.raises(elf.ConfigError, match="the training examples are not those"):
        elf.train(CONFIG, "run", train_data=make(labels(edited=True)))


def test_two_swapped_shards_are_refused():
    config = CONFIG | {"data": {"train": shards(labels()), "workers": 0}}
    runs.train(config, "run", 2)
    shutil.copytree("data", "moved")
    assert not runs.job(config | {"data": {"train": "moved", "workers": 0}}, Path("run")).comparison.changes
    seen = set(runs.order(np.arange(64), ROWS, seed=0) // 2)
    first, second, *_ = (Path(f"data/{2 * shard:03}.jsonl") for shard in range(ROWS // 2) if shard not in seen)
    contents = first.read_text(), second.read_text()
    second.write_text(contents[0]), first.write_text(contents[1])
    with pytest.raises(elf.ConfigError, match="the training examples are not those"):
        elf.train(config, "run")


def test_an_edit_outside_the_slice_is_no_change():
    config = CONFIG | {"data": {"train": jsonl(labels()) + "[:100]"}}
    runs.train(config, "run", 2)
    jsonl([*labels(edited=True), 1])
    assert not runs.job(config, Path("run")).comparison.changes


def test_one_edited_token_is_refused():
    task = {"name": "lm", "tokenizer": "bytes", "context": 4, "layers": 1, "heads": 1, "width": 8}
    config = CONFIG | {"task": task, "data": {"train": "data"}, "sample": None}
    ids = np.random.default_rng(0).integers(256, size=(2, 200_000), dtype=np.uint16)
    ids[0].tofile("data/0.bin"), ids[1].tofile("data/1.bin")
    runs.train(config, "run", 2)
    ids[1, 1234] ^= 1
    ids[1].tofile("data/1.bin")
    with pytest.raises(elf.ConfigError, match="the training examples are not those"):
        elf.train(config, "run")


def test_one_edited_image_is_refused():
    for number in range(200):
        Path("data", "ab"[number // 100]).mkdir(exist_ok=True)
        Image.new("RGB", (2, 2), (number, 0, 0)).save(f"data/{'ab'[number // 100]}/{number:03}.png")
    config = CONFIG | {"data": {"train": "data"}}
    runs.train(config, "run", 2)
    number = min(set(range(100)) - set(runs.order(np.arange(64), 200, seed=0).tolist()))
    Image.new("RGB", (2, 2), "white").save(f"data/a/{number:03}.png")
    with pytest.raises(elf.ConfigError, match="the training examples are not those"):
        elf.train(config, "run")


def test_a_move_to_other_devices_excuses_rounding_but_no_edited_number():
    data, config = toys.line(ROWS), runs.config(mesh={"data": 2})
    runs.train(runs.config(), "run", 2, toys.Fit(), data)
    edited = data | {"y": np.where(np.arange(ROWS) == UNSAMPLED, 9, data["y"])}
    with pytest.raises(elf.ConfigError, match="the training examples are not those"):
        elf.train(config, "run", task=toys.Fit(), train_data=edited)
    assert elf.train(config, "run", task=toys.Fit(), train_data=data | {"y": np.nextafter(data["y"], 9)}).step == 4


def test_data_that_is_read_as_it_is_needed_is_only_sampled_and_the_run_says_so(capsys):
    class Lazy:
        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            return {"label": index % 3}

    for stop in (2, 4):
        runs.train(CONFIG, "run", stop, train_data=Lazy())
    assert "only its length and a sample" in capsys.readouterr().out


def test_other_data_can_be_accepted_and_the_checkpoint_from_before_stays(capsys):
    config = CONFIG | {"steps": 6, "checkpoint": {"every": 1, "keep": 1}}
    runs.train(config, "run", 2, train_data=rows(labels()))
    runs.train(config, "run", 4, train_data=rows(labels()[:50]), accept_changes=True)
    elf.train(config, "run", train_data=rows(labels()[:50]))
    assert runs.saved("run") == [2, 6]
    assert [list(changes) for _, changes in runs.history("run")] == [[], ["train/examples"], []]
    assert "only its length and a sample" not in capsys.readouterr().out


class Noisy(toys.Fit):
    """A row's loss depends on its place in the batch, and on the seed of its source."""

    def transform(self, example, rng, *, train):
        return example | {"x": example["x"] + np.float32(rng.normal())}

    def loss(self, variables, batch, context):
        return super().loss(
            variables, batch | {"y": batch["y"] * jax.vmap(jax.random.normal)(context.row_keys)}, context
        )


def test_sources_that_join_or_change_places_are_no_change_and_hide_none():
    a, b, c = ({"name": name, "source": f"python:tests.toys:line[{start}:]"} for start, name in enumerate("abc"))
    for stop, sources in enumerate([a["source"], [b, a], [a, c, b | {"weight": 0}], [c, b, a]], 1):
        config = runs.config(data={"train": sources})
        if stop in (2, 4):
            with pytest.raises(elf.ConfigError, match="the loss is not the one"):
                runs.train(config, "run", stop, toys.Fit())
        assert runs.train(config, "run", stop, Noisy()).step == stop


def test_a_resume_that_falls_back_to_before_a_source_joined_makes_the_same_steps_again():
    a, b = ({"name": name, "source": f"python:tests.toys:line[{start}:]"} for start, name in enumerate("ab"))
    runs.train(runs.config(data={"train": [a]}), "run", 2, Noisy())
    config = runs.config(data={"train": [b, a]})
    calm = runs.bits(elf.train(config, "run", task=Noisy()))
    shutil.rmtree("run/checkpoints/4/arrays")
    with pytest.warns(elf.ElfWarning, match="step 4 is damaged"):
        assert runs.bits(elf.train(config, "run", task=Noisy())) == calm
