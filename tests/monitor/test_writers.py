import json
import math
import shutil

import pytest

from tests import runs, toys

CONFIG = runs.config(steps=4, checkpoint={"every": 1, "keep": None}, log={"every": 1})


class Marked(toys.Linear):
    """Each record gets the metric `train/mark`."""

    def __init__(self, mark):
        super().__init__()
        self.mark = mark

    def summarize(self, means):
        return {"mark": self.mark}


def train(workdir, mark, stop=None):
    runs.train(CONFIG, workdir, stop, Marked(mark), toys.blobs())


def test_a_resume_replaces_the_later_records_in_both_logs(tmp_path):
    train(tmp_path, 1.0)
    for step in (3, 4):
        shutil.rmtree(tmp_path / f"checkpoints/{step}")
    train(tmp_path, 2.0, stop=3)
    train(tmp_path, 3.0)
    expected = [(1, 1.0), (2, 1.0), (3, 2.0), (4, 3.0)]
    assert [(record["step"], record["train/mark"]) for record in runs.records(tmp_path)] == expected
    assert runs.events(tmp_path)["train/mark"] == expected


@pytest.mark.parametrize(("lines", "characters"), [(0, 0), (0, 5), (1, -1), (1, 0), (1, 1), (2, -1), (2, 0)])
def test_a_log_that_is_cut_anywhere_resumes_with_whole_lines(tmp_path, lines, characters):
    train(tmp_path, 1.0, stop=2)
    log = tmp_path / "metrics.jsonl"
    whole = log.read_text().splitlines(keepends=True)
    cut = "".join(whole)[: len("".join(whole[:lines])) + characters]
    log.write_text(cut)
    train(tmp_path, 1.0, stop=3)
    assert [record["step"] for record in runs.records(tmp_path)] == [*[1, 2][: cut.count("\n")], 3]


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_value_that_is_not_finite_is_null(tmp_path, value):
    train(tmp_path, value, stop=1)
    assert json.loads((tmp_path / "metrics.jsonl").read_text())["train/mark"] is None
