import functools
import hashlib
import json
import shutil

import numpy as np
import pytest

import elf
from elf import RunError
from tests import runs, toys

CONFIG = runs.config(steps=9, checkpoint={"every": 3}, log={"every": 2, "tensorboard": False, "report": False})


def train(workdir, stop=None):
    return runs.train(CONFIG, workdir, stop, toys.linen_task(width=300), toys.blobs())


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A run at step 6, and how it ends when nothing happens to it."""
    folder = tmp_path_factory.mktemp("original")
    train(folder / "stopped", 6)
    return folder / "stopped", (runs.bits(train(folder / "calm")), runs.records(folder / "calm"))


@pytest.fixture
def workdir(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "run")


def flip(path, share=0.5):
    data = bytearray(path.read_bytes())
    if data:
        data[int(share * (len(data) - 1))] ^= 1
    path.write_bytes(data)


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def largest(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


@pytest.mark.slow
def test_whichever_file_is_deleted_truncated_or_flipped_a_resume_gets_a_true_state(workdir):
    """Whole resumes of every case are in scripts/reproduce/damage.py."""
    restore = runs.restorer(CONFIG, workdir, toys.linen_task(width=300), toys.blobs())
    true, found = {step: runs.bits(restore(step)) for step in (3, 6)}, []
    for path in sorted(path for path in (workdir / "checkpoints" / "6").rglob("*") if path.is_file()):
        data = path.read_bytes()
        for damage in (type(path).unlink, truncate, flip, functools.partial(flip, share=0.97)):
            damage(path)
            state = restore()
            assert runs.bits(state) == true[int(state.step)]
            found.append(int(state.step))
            path.write_bytes(data)
    assert found.count(3) >= 12


def empty(folder):
    shutil.rmtree(folder)
    folder.mkdir()


@pytest.mark.parametrize("damage", [empty, lambda folder: flip(largest(folder))], ids=["empty", "flipped"])
def test_a_damaged_checkpoint_is_set_aside_and_the_run_ends_the_same(original, workdir, damage):
    damage(workdir / "checkpoints" / "6")
    before = runs.files(workdir / "checkpoints" / "6")
    with pytest.warns(UserWarning, match=r"step 6 is damaged.* set aside as .*6\.damaged"):
        assert (runs.bits(train(workdir)), runs.records(workdir)) == original[1]
    assert (runs.saved(workdir), runs.files(workdir / "checkpoints" / "6.damaged")) == ([3, 6, 9], before)


def test_a_reader_passes_over_a_damaged_checkpoint_and_moves_nothing(workdir):
    truncate(workdir / "checkpoints/6/manifest/metadata")
    with pytest.warns(UserWarning, match="6 is damaged, so an earlier checkpoint is read"):
        assert runs.bits(elf.load(workdir)) == runs.bits(elf.load(workdir, step=3))
    with pytest.raises(elf.ConfigError, match="6 is damaged"):
        elf.load(workdir, step=6)
    assert runs.saved(workdir) == [3, 6]


def test_an_unfinished_save_is_set_aside_each_time(workdir):
    for _ in range(2):
        (workdir / "checkpoints" / "9.orbax-checkpoint-tmp").mkdir()
        with pytest.warns(UserWarning, match="save of step 9 did not finish"):
            train(workdir, 6)
    assert sorted(path.name for path in workdir.glob("checkpoints/9*")) == ["9.unfinished", "9.unfinished-2"]


def test_if_no_checkpoint_is_good_the_run_is_refused_and_nothing_changes(workdir):
    empty(workdir / "checkpoints/3")
    flip(workdir / "checkpoints/6/manifest/metadata")
    before = runs.files(workdir)
    for read in (train, elf.load):
        with pytest.raises(elf.ConfigError, match=r"every checkpoint .* is damaged"):
            read(workdir)
    assert runs.files(workdir) == before


def test_a_checkpoint_of_a_later_format_asks_for_an_upgrade(workdir):
    content = runs.manifest(workdir / "checkpoints/6") | {"format": 99}
    del content["sha256"]
    content["sha256"] = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    (workdir / "checkpoints/6/manifest/metadata").write_text(json.dumps(content))
    with pytest.raises(elf.ConfigError, match="Upgrade elf"):
        elf.load(workdir)


@pytest.mark.slow
def test_a_full_disk_stops_the_run_with_the_path_and_it_resumes_once_there_is_room(tmp_path):
    (tmp_path / "run.yaml").write_text(
        "task: {name: 'tests.toys:linen_task', width: 3000}\ndata: {train: 'python:tests.toys:blobs'}\n"
        "steps: 9\nbatch_size: 8\ncheckpoint: {every: 3, keep: 1}\nmesh: {data: 1}"
    )
    runs.train(tmp_path / "run.yaml", tmp_path / "run", 3)
    limited = "from resource import *; setrlimit(RLIMIT_FSIZE, (20_000, 20_000)); import elf.__main__"
    flags = [f"--config={tmp_path}/run.yaml", f"--workdir={tmp_path}/run"]
    code, output = runs.finish(runs.start("-Bc", limited, "train", *flags, env={"JAX_ENABLE_COMPILATION_CACHE": "0"}))
    assert code == 1 and "Traceback" not in output
    assert f"Saving {tmp_path}/run/checkpoints/6 failed: File too large. The checkpoint of step 3 is kept." in output
    assert runs.saved(tmp_path / "run") == [3]
    with pytest.warns(UserWarning, match="did not finish"):
        resumed = elf.train(tmp_path / "run.yaml", tmp_path / "run")
    assert runs.bits(resumed) == runs.bits(elf.train(tmp_path / "run.yaml", tmp_path / "calm"))


def test_a_save_that_cannot_start_stops_the_run(tmp_path):
    with (
        pytest.raises(RunError, match="checkpoints/3 failed"),
        elf.iterate(CONFIG, tmp_path, task=toys.Linear(), train_data=toys.blobs()) as run,
    ):
        for _ in run:
            (tmp_path / "checkpoints").write_text("in the way")


def test_a_state_that_an_update_made_infinite_is_never_saved(tmp_path):
    config = runs.config(
        checkpoint={"every": 1, "keep": 1}, optimizer={"name": "sgd", "learning_rate": 1e30, "weight_decay": 1}
    )
    with pytest.raises(RunError, match=r"not finite in raw/params/w.*step 1 is kept"):
        elf.train(config, tmp_path, task=toys.Linear(), train_data={"x": np.ones((8, 1))})
    assert runs.saved(tmp_path) == [1]
