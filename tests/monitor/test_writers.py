import math
import shutil

from elf.rundir.records import MetricsLog
from tests import runs, toys

CONFIG = runs.config(steps=4, checkpoint={"every": 1, "keep": None}, log={"every": 1, "report": False})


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


def test_a_log_that_is_cut_anywhere_goes_on_with_whole_lines(tmp_path):
    whole = '{"step": 1, "train/loss": 2.0}\n{"step": 2, "train/loss": 1.0}\n'
    for length in range(len(whole) + 1):
        (tmp_path / "metrics.jsonl").write_text(whole[:length])
        MetricsLog(tmp_path / "metrics.jsonl", 2).write(3, {})
        assert [record["step"] for record in runs.records(tmp_path)] == [*[1, 2][: whole[:length].count("\n")], 3]


def test_a_value_that_is_not_finite_is_null_also_after_half_a_line(tmp_path):
    train(tmp_path, math.nan, stop=1)
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 2, "tr')
    train(tmp_path, math.inf, stop=2)
    assert [record["train/mark"] for record in runs.records(tmp_path)] == [None, None]
