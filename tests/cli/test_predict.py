import json
import re
import tempfile

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import elf
from tests import runs, toys
from tests.data.sources import write

SHADES = {"dark": 20, "light": 230}


@pytest.fixture(scope="module")
def blobs_run(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("blobs")
    keys = {"task": {"name": "tests.toys:linen_task"}, "data": {"train": "python:tests.toys:blobs"}}
    config = runs.config(mesh={"data": 4}, checkpoint={"every": 2}, eval={"every": None, "max_examples": 5}, **keys)
    elf.train(config, workdir)
    return workdir


def outputs(workdir, x, **choice):
    return jax.jit(toys.linen_task().apply)(elf.load(workdir, **choice), x)


def test_every_example_gets_one_row_in_order_without_a_label(blobs_run):
    choice = {"weights": "raw", "step": 2}
    before, x = runs.files(blobs_run), toys.blobs(21, seed=1)["x"]
    result = elf.predict(blobs_run, {"x": x}, **choice)
    assert result["where"].tolist() == [f"example {index}" for index in range(21)]
    np.testing.assert_allclose(result["outputs"], outputs(blobs_run, x, **choice), atol=1e-5)
    assert runs.files(blobs_run) == before


def test_the_file_names_the_line_of_each_row_in_shards(blobs_run, tmp_path):
    x = toys.blobs(30)["x"]
    for number, part in enumerate((x[:11], x[11:])):
        write(tmp_path / f"rows-{number}.jsonl", [{"x": row.tolist(), "id": "text"} for row in part])
    flags = [f"--workdir={blobs_run}", f"--data={tmp_path}/rows-*.jsonl", f"--out={tmp_path}/new/out.parquet"]
    assert runs.command("predict", *flags) == 0
    table = pq.read_table(tmp_path / "new/out.parquet").to_pydict()
    lines = [(0, line) for line in range(1, 12)] + [(1, line) for line in range(1, 20)]
    assert table["where"] == [f"{tmp_path}/rows-{number}.jsonl:{line}" for number, line in lines]
    np.testing.assert_allclose(table["outputs"], outputs(blobs_run, x), atol=1e-5)


def test_the_file_gets_several_batches_to_a_row_group(blobs_run, tmp_path, monkeypatch):
    monkeypatch.setattr("elf.runs.inference._MOST_BATCHES_IN_A_GROUP", 2)
    flags = [f"--workdir={blobs_run}", "--data=python:tests.toys:blobs[:40]", f"--out={tmp_path}/a.parquet"]
    assert runs.command("predict", *flags) == 0
    metadata = pq.read_metadata(tmp_path / "a.parquet")
    assert [metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)] == [16, 16, 8]


def save_photo(path, shade):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.full((5, 7, 3), shade, np.uint8)).save(path)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    root = tmp_path_factory.mktemp("classifier")
    for name, shade in SHADES.items():
        for number in range(8):
            save_photo(root / f"photos/{name}/{number}.png", shade + number)
    task = {"name": "classify", "model": "mlp", "widths": [8], "image_size": 4}
    elf.train(runs.config(task=task, data={"train": f"{root}/photos"}, steps=40), root / "run")
    return root / "run"


@pytest.mark.parametrize("folders", [[""], ["2023/", "2024/", "2025/"]])
def test_classify_labels_a_folder_of_images_whatever_its_folders_are_called(classifier, tmp_path, folders):
    expected = {}
    for folder in folders:
        for label, (name, shade) in enumerate(SHADES.items()):
            save_photo(tmp_path / f"new/{folder}{name}.png", shade)
            expected[f"{tmp_path}/new/{folder}{name}.png"] = label
    assert (
        runs.command("predict", f"--workdir={classifier}", f"--data={tmp_path}/new", f"--out={tmp_path}/a.parquet") == 0
    )
    table = pq.read_table(tmp_path / "a.parquet")
    assert table.column_names == ["where", "label", "probabilities"]
    where, labels, probabilities = table.to_pydict().values()
    assert dict(zip(where, labels, strict=True)) == expected and np.argmax(probabilities, 1).tolist() == labels
    np.testing.assert_allclose(np.sum(probabilities, 1), 1, rtol=1e-6)
    assert json.loads(table.schema.metadata[b"huggingface"])["info"]["features"]["label"]["names"] == list(SHADES)


@pytest.mark.filterwarnings("default::elf.ElfWarning")
def test_an_unreadable_example_is_named_and_no_stand_in_takes_its_row(classifier, tmp_path, capsys):
    for number in range(20):
        save_photo(tmp_path / f"new/{number}.png", 20)
    (tmp_path / "new/7.png").write_bytes(b"broken")
    pq.write_table(pa.table({"where": ["earlier"]}), out := tmp_path / "a.parquet")
    flags = [f"--workdir={classifier}", f"--data={tmp_path}/new", f"--out={out}"]
    assert runs.command("predict", *flags) == 2
    assert "7.png" in capsys.readouterr().err and pq.read_table(out)["where"].to_pylist() == ["earlier"]
    assert runs.command("predict", *flags, "--config.data.max_bad_examples=1") == 0
    assert re.search(r"warning: .*7\.png.* It is left out", capsys.readouterr().err)
    assert set(pq.read_table(out)["where"].to_pylist()) == {f"{tmp_path}/new/{n}.png" for n in range(20) if n != 7}


def test_an_evaluation_still_needs_labels(classifier, tmp_path, capsys):
    save_photo(tmp_path / "new/a.png", 20)
    assert runs.command("eval", f"--workdir={classifier}", f"--config.data.eval={tmp_path}/new") == 2
    assert "the examples have no 'label'" in capsys.readouterr().err


class Predicting(toys.Fit):
    def __init__(self, result):
        self.result = result

    def predict(self, variables, batch, context):
        return self.result(batch["x"], context)


@pytest.fixture(scope="module")
def python_run(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("python")
    elf.train(runs.config(precision="bfloat16"), workdir, task=toys.Linear(), train_data=toys.line())
    return workdir


def test_nested_results_become_columns_and_each_row_has_its_own_key(python_run):
    def result(x, context):
        return {
            "a": {"grid": x.reshape(-1, 2, 2).astype(context.dtype)},
            "draw": jax.vmap(jax.random.uniform)(context.row_keys),
        }

    found = elf.predict(python_run, toys.line(19), task=Predicting(result))
    assert (found["a/grid"].shape, found["a/grid"].dtype, len(set(found["draw"]))) == ((19, 2, 2), np.float32, 19)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (None, "passed from Python. Pass it as `task=` again"),
        (toys.Fit(), "the task Fit has no method `predict"),
        (Predicting(lambda x, _: x), "must return a dict of arrays"),
        (Predicting(lambda x, _: {"mean": x.mean(0)}), r"the shape \(4,\) for 'mean', but .* 8 examples"),
        (Predicting(lambda x, _: {"where": x}), "elf adds its own column 'where'"),
    ],
)
def test_a_task_that_cannot_predict_is_told_why(python_run, task, message):
    with pytest.raises(elf.ConfigError, match=message):
        elf.predict(python_run, toys.line(), task=task)


@pytest.mark.parametrize(("out", "message"), [("in.parquet", "`data` reads it"), ("a.csv", "must end in .parquet")])
def test_a_wrong_file_to_write_is_refused(blobs_run, tmp_path, monkeypatch, capsys, out, message):
    monkeypatch.chdir(tmp_path)
    pq.write_table(pa.table({"x": toys.blobs()["x"].tolist()}), "in.parquet")
    before = runs.files(tmp_path)
    assert runs.command("predict", f"--workdir={blobs_run}", "--data=*.parquet", f"--out={out}") == 2
    assert message in capsys.readouterr().err and runs.files(tmp_path) == before


def test_a_run_without_a_workdir_says_where_it_is_and_can_be_used_there(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(elf.ConfigError):
        elf.train(runs.config(steps=0), None, task=toys.linen_task(), train_data=toys.blobs())
    assert not list(tmp_path.glob("elf-run-*"))
    elf.train(runs.config(), task=toys.Fit(), train_data=toys.line())
    with elf.iterate(runs.config(), task=toys.Fit(), train_data=toys.line()) as records:
        assert [record.step for record in records] == [4]
    folders = re.findall(r"temporary folder (\S+)\. ", capsys.readouterr().out)[-2:]
    first, second = (runs.bits(elf.load(folder)) for folder in folders)
    assert len(set(folders)) == 2 and first == second
