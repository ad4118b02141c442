import json
import math

import pytest

from elf.monitor.config import LogConfig
from elf.monitor.writers import FileLog
from tests import runs


def write(workdir, start, steps, value):
    log = FileLog(workdir, LogConfig(), start)
    for step in steps:
        log.write(step, {"loss": value})
    log.close()


def test_a_resume_replaces_the_later_records_in_both_logs(tmp_path):
    write(tmp_path, 0, [1, 2, 3, 4], 1.0)
    write(tmp_path, 2, [3], 2.0)
    write(tmp_path, 3, [4], 3.0)
    expected = [(1, 1.0), (2, 1.0), (3, 2.0), (4, 3.0)]
    assert [(record["step"], record["loss"]) for record in runs.records(tmp_path)] == expected
    assert runs.events(tmp_path)["loss"] == expected


def test_a_log_cut_at_any_byte_resumes_with_whole_lines(tmp_path):
    text = "".join(json.dumps({"step": step, "loss": 1.0}) + "\n" for step in (1, 2))
    for end in range(len(text) + 1):
        (tmp_path / "metrics.jsonl").write_text(text[:end])
        FileLog(tmp_path, LogConfig(tensorboard=False), 2).write(3, {})
        assert [record["step"] for record in runs.records(tmp_path)] == [*[1, 2][: text[:end].count("\n")], 3]


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_value_that_is_not_finite_is_null(tmp_path, value):
    write(tmp_path, 0, [1], value)
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1, "loss": null}\n'
