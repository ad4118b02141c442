"""Every label is a class, and a class has one number in all of a run's data."""

import json
import shutil

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

import elf
from tests import runs, toys
from tests.data.sources import inputs

TASK = {"name": "classify", "model": "mlp", "widths": [8]}
CONFIG = runs.config(task=TASK | {"classes": 3}, ema=None)
GOOD = {"image": np.ones((1000, 3), np.float32), "label": np.arange(1000) % 3}
SHADES = {"ant": 0, "bee": 120, "cat": 240}


def with_label(value, labels=GOOD["label"]):
    """Only row 2 has it, which no sample of rows from all over the data takes."""
    labels = labels.astype(np.result_type(labels, np.asarray(value)))
    labels[2] = value
    return GOOD | {"label": labels}


@pytest.mark.parametrize("argument", ["train_data", "eval_data"])
@pytest.mark.parametrize(
    "bad",
    [
        *(with_label(value) for value in (-1, 3, 0.5, np.nan)),
        *(with_label(row, np.eye(3)[GOOD["label"]]) for row in ([0, 0, 0], [2, -1, 0], [np.nan, 1, 0])),
    ],
)
def test_one_bad_label_is_named_before_the_run(tmp_path, argument, bad):
    with pytest.raises(elf.ConfigError, match=f"the label .* in example 2 of .*{argument}"):
        elf.train(CONFIG, tmp_path, **{"train_data": GOOD, argument: bad})
    assert not runs.saved(tmp_path)


def test_data_that_is_read_row_by_row_is_checked_as_it_is_read(tmp_path):
    rows = [{"image": np.ones(3, np.float32), "label": label} for label in with_label(-1)["label"]]
    with pytest.raises(elf.ConfigError, match="the label -1 is not one of 3 classes, in example 2"):
        elf.train(CONFIG, tmp_path, train_data=GOOD, eval_data=rows)


def test_a_run_under_way_goes_on_and_leaves_such_rows_out(tmp_path):
    runs.train(CONFIG, tmp_path / "run", 2, train_data=GOOD)
    shutil.copytree(tmp_path / "run", tmp_path / "clean")
    images = np.ones((4, 3), np.float32)
    with pytest.warns(elf.ElfWarning, match="the label -1 .* left out"):
        elf.train(CONFIG, tmp_path / "run", train_data=GOOD, eval_data={"image": images, "label": [1, -1, 2, -1]})
    elf.train(CONFIG, tmp_path / "clean", train_data=GOOD, eval_data={"image": images[:2], "label": [1, 2]})
    found, clean = (runs.records(tmp_path / name)[-1] for name in ("run", "clean"))
    for name in ("eval/raw/loss", "eval/raw/accuracy"):
        assert found[name] == pytest.approx(clean[name])


def test_a_row_of_zeros_is_never_a_correct_class_0():
    assert elf.metrics.top_k(np.float32([[1, 0], [1, 0]]), np.float32([[0, 0], [1, 0]]), 1).tolist() == [0, 1]


def save_table(folder, names, used=None):
    """Writes what `save_to_disk` does, with eight images of each class that is `used`."""
    rows = list(used or names) * 8
    images = [[[[SHADES.get(name, 0)] * 3]] for name in rows]
    table = pyarrow.table({"image": images, "label": [names.index(name) for name in rows]})
    folder.mkdir()
    with pyarrow.ipc.new_stream(str(folder / "data.arrow"), table.schema) as stream:
        stream.write_table(table)
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": "data.arrow"}]}))
    features = {"label": {"_type": "ClassLabel", "names": names}}
    (folder / "dataset_info.json").write_text(json.dumps({"features": features}))
    return str(folder)


def test_classes_are_matched_by_name_in_the_run_and_in_elf_eval(tmp_path):
    train = save_table(tmp_path / "train", ["cat", "ant", "bee"])
    table = save_table(tmp_path / "table", ["bee", "cat", "unused"], used=["bee", "cat"])
    for name in ("ant", "cat"):
        (tmp_path / "photos" / name).mkdir(parents=True)
        Image.new("L", (1, 1), SHADES[name]).save(tmp_path / "photos" / name / "1.png")
    data = {"train": train, "eval": {"table": table, "photos": str(tmp_path / "photos")}}
    config = runs.config(task=TASK, data=data, steps=100, optimizer={"learning_rate": 0.05}, ema=None)
    elf.train(config, tmp_path / "run")
    record = runs.records(tmp_path / "run")[-1]
    assert record["eval_table/raw/accuracy"] == record["eval_photos/raw/accuracy"] == 1
    other = save_table(tmp_path / "other", ["ant", "bee", "cat"])
    assert runs.command("eval", f"--workdir={tmp_path / 'run'}", f"--config.data.eval={other}") == 0
    (file,) = (tmp_path / "run").glob("evaluations/*.json")
    assert json.loads(file.read_text())["eval/raw/accuracy"] == 1


def test_a_tfds_set_is_matched_by_name_too(tmp_path):
    train = save_table(tmp_path / "train", list("9876543210"))
    own = inputs("tfds:digits@test").train.source
    for _ in ("cold", "warm"):
        matched = inputs(train, eval="tfds:digits@test").evals["eval"].source
        assert [row["label"] for row in matched] == [9 - row["label"] for row in own]


def test_a_class_that_the_training_data_lacks_is_named(tmp_path):
    train = save_table(tmp_path / "train", ["ant", "bee"])
    some = save_table(tmp_path / "some", ["bees", "ant"])
    with pytest.raises(elf.ConfigError, match=r"data\.eval: .*class 'bees'.*Did you mean 'bee'"):
        elf.train(runs.config(task=TASK, data={"train": train, "eval": some}), tmp_path / "run")
    with pytest.warns(elf.ElfWarning, match="class 'bees' .* numbered from 2 on"):
        assert inputs(train, eval=some).evals["eval"].source[0]["label"] == 2


class IgnoringLabels(toys.Linear):
    def transform(self, example, rng, *, train):
        return {"x": np.float32(example["image"]).ravel(), "label": example["label"]}


class UsingLabels(IgnoringLabels):
    def loss(self, variables, batch, context):
        return elf.Output(super().loss(variables, batch, context).loss * batch["label"])


def test_classes_with_no_name_in_common_are_refused_if_the_loss_reads_them(tmp_path):
    data = {
        "train": save_table(tmp_path / "a", ["ant", "bee"]),
        "eval": save_table(tmp_path / "b", ["Biene", "Ameise"]),
    }
    for task in (None, UsingLabels()):
        with pytest.raises(elf.ConfigError, match=r"\(Biene, Ameise\) share no name"):
            elf.train(runs.config(task=TASK | {"image_size": 1}, data=data), tmp_path / "run", task=task)
    elf.train(runs.config(data=data), tmp_path / "run", task=IgnoringLabels())


def test_predictions_get_the_class_names_of_label_key(tmp_path):
    names = {"label": ["insect", "mammal"], "fine": list(SHADES)}
    features = {field: {"_type": "ClassLabel", "names": classes} for field, classes in names.items()}
    rows = [{"image": [float(n % 3)], "label": n % 3 // 2, "fine": n % 3} for n in range(9)]
    table = pyarrow.Table.from_pylist(rows, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    source, run, out = tmp_path / "a.parquet", tmp_path / "run", tmp_path / "out.parquet"
    pyarrow.parquet.write_table(table, source)
    elf.train(runs.config(task=TASK | {"label_key": "fine"}, data={"train": str(source)}), run)
    assert json.loads((run / "task.json").read_text())["class_names"] == names["fine"]
    assert runs.command("predict", f"--workdir={run}", f"--data={source}", f"--out={out}") == 0
    assert inputs(out).train.source.classes == tuple(SHADES)
