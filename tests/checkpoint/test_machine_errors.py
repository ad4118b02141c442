"""An error of the machine is not damage: it never sets a checkpoint aside, and never rolls a run back."""

import errno
import logging
import os
import shutil
import sys

import pytest

import elf
from elf.storage import access
from tests import runs, toys
from tests.checkpoint.failing_reads import failing

CONFIG = runs.config(
    task={"name": "tests.toys:Fit"}, data={"train": "python:tests.toys:line"}, steps=6, checkpoint={"every": 3}
)
LONGER = CONFIG | {"steps": 7}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("original")
    elf.train(CONFIG, workdir)
    return workdir


@pytest.fixture
def workdir(original, tmp_path, monkeypatch):
    monkeypatch.setattr(access, "_WAIT_SECONDS", (0, 0, 0))
    return shutil.copytree(original, tmp_path / "run")


@pytest.mark.parametrize(
    ("file", "number"),
    [
        ("6/manifest/metadata", errno.EMFILE),
        ("6/arrays/_METADATA", errno.ESTALE),
        ("6/arrays/_METADATA", errno.EACCES),
        ("history.jsonl", errno.EIO),
    ],
)
def test_a_passing_read_error_is_tried_again(workdir, file, number):
    with failing(file, number, times=1) as fault:
        elf.train(LONGER, workdir)
    assert fault["left"] == 0
    assert runs.history(workdir)[-1][0] == 6


def test_a_lasting_read_error_exits_with_1_and_changes_nothing(workdir, capsys):
    before = runs.files(workdir)
    with failing("6/arrays/_METADATA", errno.ESTALE):
        assert runs.command("train", f"--config={workdir}/config.yaml", f"--workdir={workdir}") == 1
    assert "_METADATA: Stale file handle. Nothing was changed." in capsys.readouterr().err
    assert runs.files(workdir) == before


def test_a_reader_never_gets_an_older_step_because_a_disk_is_not_mounted(workdir):
    data = workdir / "checkpoints/6/arrays/d"
    shutil.rmtree(data)
    data.symlink_to("/mnt/absent/d")
    with pytest.raises(elf.ConfigError, match="is a link to /mnt/absent/d, which is not there"):
        elf.load(workdir)


EACH_FILE_FORBIDDEN = f"""
import pathlib, sys, time, elf
time.sleep = lambda seconds: None
workdir, refused = pathlib.Path(sys.argv[1]), 0
for path in [workdir / "checkpoints", *sorted(workdir.glob("checkpoints/6/**/*"))]:
    mode = path.stat().st_mode
    path.chmod(0)
    try:
        elf.train({CONFIG!r}, workdir)
    except elf.ConfigError as error:
        assert "Permission denied" in str(error), error
        refused += 1
    path.chmod(mode)
print("refused", refused)
"""


@pytest.mark.slow
def test_no_file_without_permission_passes_for_damage(workdir):
    without_root = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    before = runs.files(workdir)
    process = runs.start_program(*without_root, sys.executable, "-c", EACH_FILE_FORBIDDEN, workdir)
    code, output = runs.finish(process)
    assert code == 0 and "damaged" not in output and "Traceback" not in output, output
    assert int(output.split()[-1]) >= 6
    assert runs.files(workdir) == before


LATE_ERRORS = """
import asyncio, pathlib, sys, elf

class Late:
    def __init__(self, message):
        self.message = message

    def __del__(self):
        raise RuntimeError(self.message)

workdir = pathlib.Path(sys.argv[1])
for path in workdir.glob("checkpoints/6/arrays/**/d/*"):
    path.write_bytes(b"")
elf.load(workdir)
Late("Event loop is closed")
Late("an error of the user")
loop = asyncio.new_event_loop()
loop.create_future().set_exception(ValueError("DATA_LOSS: Error opening the zarr driver [tensorstore_spec='']"))
loop.create_future().set_exception(ValueError("a future of the user"))
"""


@pytest.mark.slow
def test_a_read_that_orbax_abandoned_ends_in_silence_however_late_and_other_errors_do_not(workdir):
    code, output = runs.finish(runs.start_program(sys.executable, "-c", LATE_ERRORS, workdir))
    assert code == 0 and "an earlier checkpoint is read" in output, output
    assert "RuntimeError: an error of the user" in output
    assert "RuntimeError: Event loop is closed" not in output
    assert "a future of the user" in output and "Error opening the zarr driver" not in output


def test_warnings_of_orbax_get_through_during_a_run_and_after_it(tmp_path, caplog):
    def warn_as_orbax(message):
        path = sys.modules["orbax.checkpoint"].__file__
        logging.getLogger("absl").handle(logging.LogRecord("absl", logging.WARNING, path, 1, message, (), None))

    with elf.iterate(CONFIG, tmp_path, task=toys.Fit()) as run:
        next(run)
        warn_as_orbax("during the run")
    warn_as_orbax("after the run")
    assert {"during the run", "after the run"} <= set(caplog.messages)
