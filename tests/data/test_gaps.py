"""A row without numbers where the loss needs them is named by its file and line, before any step."""

import json

import pytest

import elf
from tests import runs, toys

pytestmark = pytest.mark.filterwarnings("ignore:.* is not cached in")
ROWS = 64


def write(path, odd_row, places):
    rows = [odd_row if number in places else {"x": [1, 2], "note": 3} for number in range(ROWS)]
    path.write_text("\n" + "".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


class Filling(toys.Linear):
    def transform(self, example, rng, *, train):
        return {"x": [0, 0] if example["x"] is None else example["x"]}


class Passing(toys.Linear):
    def transform(self, example, rng, *, train):
        return example


@pytest.mark.parametrize("places", [[0], [50], range(3, ROWS)], ids=["first", "late", "most"])
@pytest.mark.parametrize(
    ("value", "shown"), [([None, None], r"\[None, None\]"), ([1, None], r"\[1, None\]"), (["1", "2"], r"\['1', '2'\]")]
)
def test_a_field_without_numbers_is_named_before_the_run_starts(tmp_path, places, value, shown):
    config = runs.config(data={"train": write(tmp_path / "a.jsonl", {"x": value, "note": 3}, places)})
    with pytest.raises(elf.ConfigError, match=rf"a\.jsonl:{places[0] + 2} has {shown} as 'x'"):
        elf.train(config, tmp_path / "run", task=toys.Linear())
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.parametrize("task", [toys.Linear, Passing])
@pytest.mark.parametrize(("row", "problem"), [({"x": None, "note": 3}, "has null as 'x'"), ({"note": 3}, "has no 'x'")])
@pytest.mark.parametrize("key", ["train", "eval"])
def test_a_null_or_a_missing_field_is_named_in_any_set(tmp_path, task, row, problem, key):
    data = {"train": write(tmp_path / "good.jsonl", {}, [])} | {key: write(tmp_path / "a.jsonl", row, [50]) + "[10:]"}
    with pytest.raises(elf.ConfigError, match=rf"a\.jsonl:52 {problem}"):
        elf.train(runs.config(data=data), tmp_path / "run", task=task())


def test_a_null_in_data_from_python_is_named_in_place_of_a_key_error(tmp_path):
    with pytest.raises(elf.ConfigError, match="example 5 has null as 'x'"):
        rows = [{"x": None if number == 5 else 1.0, "y": 1} for number in range(8)]
        elf.train(runs.config(), tmp_path, task=toys.Linear(), train_data=rows)


def test_a_key_error_with_another_cause_is_left_as_it_is(tmp_path):
    with pytest.raises(KeyError, match="x"):
        elf.train(runs.config(), tmp_path, task=toys.Linear(), train_data=[{"y": 1, "note": None}] * 8)


@pytest.mark.parametrize(
    ("task", "row", "places", "rows"),
    [
        (Filling, {"x": None, "note": 3}, [50], ""),
        (toys.Linear, {"x": None, "note": 3}, [50], "[:50]"),
        (toys.Linear, {"x": [1, 2], "note": None}, range(3, ROWS), ""),
    ],
    ids=["filled in", "sliced away", "never read"],
)
def test_a_null_that_the_loss_never_meets_does_no_harm(tmp_path, task, row, places, rows):
    config = runs.config(steps=8, data={"train": write(tmp_path / "a.jsonl", row, places) + rows})
    elf.train(config, tmp_path / "run", task=task())
    assert runs.saved(tmp_path / "run") == [8]
