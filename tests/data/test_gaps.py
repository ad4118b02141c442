"""A row without numbers where the loss needs them is named by its file and line, before any step."""

import json

import pytest

import elf
from tests import runs, toys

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


@pytest.mark.parametrize(
    ("places", "value", "shown"),
    [([0], [None, None], r"\[None, None\]"), ([50], [1, None], r"\[1, None\]"), ([50], ["1", "2"], r"\['1', '2'\]")],
)
def test_a_field_without_numbers_is_named_before_the_run_starts(tmp_path, places, value, shown):
    config = runs.config(data={"train": write(tmp_path / "a.jsonl", {"x": value, "note": 3}, places)})
    with pytest.raises(elf.ConfigError, match=rf"a\.jsonl:{places[0] + 2} has {shown} as 'x'"):
        elf.train(config, tmp_path / "run", task=toys.Linear())
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.parametrize(("row", "problem"), [({"x": None, "note": 3}, "has null as 'x'"), ({"note": 3}, "has no 'x'")])
@pytest.mark.parametrize(("key", "task"), [("train", Passing), ("eval", toys.Linear)])
def test_a_null_or_a_missing_field_is_named_in_any_set(tmp_path, task, row, problem, key):
    data = {"train": write(tmp_path / "good.jsonl", {}, [])} | {key: write(tmp_path / "a.jsonl", row, [50]) + "[10:]"}
    with pytest.raises(elf.ConfigError, match=rf"a\.jsonl:52 {problem}"):
        elf.train(runs.config(data=data), tmp_path / "run", task=task())


def test_a_field_that_a_gap_in_the_first_batch_keeps_from_the_loss_is_named(tmp_path, capsys):
    config = runs.config(data={"train": write(tmp_path / "a.jsonl", {"x": None, "note": 3}, range(3, ROWS)) + "[3:]"})
    with pytest.raises(KeyError, match="x"):
        elf.train(config, tmp_path / "run", task=toys.Linear())
    assert "a.jsonl:5 has null as 'x'" in capsys.readouterr().out
    rows = [{"x": None if number == 5 else 1.0, "y": 1} for number in range(8)]
    with pytest.raises(KeyError, match="x"):
        elf.train(runs.config(), tmp_path / "run", task=toys.Linear(), train_data=rows)
    assert "The loss does not get 'x', because the first batch has a null" in capsys.readouterr().out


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
