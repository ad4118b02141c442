"""Frozen parameters are stored once for all of a run's checkpoints."""

import shutil

import pytest

import elf
from tests import runs, toys
from tests.checkpoint.test_damage import flip, largest

CONFIG = runs.config(steps=6, checkpoint={"every": 1, "keep": 3}, optimizer={"freeze": {"glob": "hidden/*"}})


def train(workdir, stop=None, **keys):
    return runs.train(CONFIG | keys, workdir, stop, wide(), data())


def wide():
    return toys.linen_task(width=64)


def data():
    blobs = toys.blobs()
    return blobs | {"x": blobs["x"].repeat(250, 1)}


def size(folder):
    return sum(map(len, runs.files(folder).values()))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    train(folder / "stopped", 2)
    return folder / "stopped", runs.bits(train(folder / "calm"))


@pytest.fixture
def workdir(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "run")


def test_they_outlive_the_checkpoint_that_they_came_with_and_are_not_written_again(original, workdir):
    before = runs.files(workdir / "frozen")
    assert runs.bits(train(workdir)) == original[1]
    assert runs.saved(workdir) == [4, 5, 6] and runs.files(workdir / "frozen") == before
    assert size(workdir / "checkpoints/6") < 0.2 * size(workdir / "frozen")
    assert elf.load(workdir, step=4)["params"]["hidden"]["kernel"].shape == (1000, 64)


def test_only_a_run_that_has_them_stores_them_apart(workdir, tmp_path):
    runs.train(runs.config(), tmp_path / "plain", 1, toys.Linear(), toys.blobs())
    assert "frozen" in runs.manifest(workdir / "checkpoints/2")
    assert "frozen" not in runs.manifest(tmp_path / "plain/checkpoints/1") and not (tmp_path / "plain/frozen").exists()


@pytest.mark.filterwarnings("ignore:.*damaged")
@pytest.mark.parametrize("damage", [lambda folder: flip(largest(folder)), shutil.rmtree])
def test_their_damage_is_named_and_nothing_is_changed(workdir, damage):
    damage(workdir / "frozen")
    before = runs.files(workdir)
    for read in (train, elf.load):
        with pytest.raises((elf.RunError, elf.ConfigError), match=r"frozen parameters in .*frozen/1"):
            read(workdir)
    assert runs.files(workdir) == before


def test_a_live_run_stores_them_again_if_they_are_lost(original, tmp_path):
    settings = CONFIG | {"log": {"every": 1, "tensorboard": False, "report": False}}
    with (
        pytest.warns(elf.ElfWarning, match="The frozen parameters are stored again"),
        elf.iterate(settings, tmp_path, task=wide(), train_data=data()) as steps,
    ):
        for record in steps:
            if record.step == 4:
                shutil.rmtree(tmp_path / "frozen")
    assert runs.bits(train(tmp_path)) == original[1]


def test_a_kill_between_them_and_the_first_checkpoint_loses_nothing(original, workdir):
    shutil.rmtree(workdir / "checkpoints")
    (workdir / ".saved").unlink()
    assert runs.bits(train(workdir)) == original[1]
    assert runs.saved(workdir, "frozen") == [1]


def test_a_users_own_folder_of_that_name_loses_nothing(tmp_path):
    train(tmp_path, 1, checkpoint={"every": None})
    shutil.rmtree(tmp_path / "checkpoints")
    (tmp_path / ".saved").unlink()
    for name in ("2", "notes"):
        (tmp_path / "frozen" / name).mkdir()
        (tmp_path / "frozen" / name / "mine.txt").write_text("mine")
    with pytest.raises(elf.RunError, match="frozen/2 already exists"):
        train(tmp_path, 2, checkpoint={"every": None})
    assert len(list(tmp_path.glob("frozen/*/mine.txt"))) == 2


def test_a_fork_has_a_copy_of_its_own(original, workdir, tmp_path):
    train(tmp_path / "fork", 3, init={"from": str(workdir), "state": "all"})
    shutil.rmtree(workdir)
    assert runs.bits(train(tmp_path / "fork", init={"from": str(workdir), "state": "all"})) == original[1]
