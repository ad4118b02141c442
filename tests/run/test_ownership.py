"""elf writes over and deletes only what it wrote itself, and only in a run that is still its own."""

import json
import shutil

import pytest

import elf
from elf import RunError
from tests import runs, toys

CONFIG = runs.config(steps=6, checkpoint={"every": 2, "keep": 1}, log=runs.log(1), ema={"posthoc_every": 2})
GIVEN = {"task": toys.Fit(), "train_data": toys.line()}


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def assert_intact(folder, files):
    assert {name: (folder / name).read_text() for name in files} == files


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("stopped")
    runs.train(CONFIG, workdir, 3, **GIVEN)
    return workdir


@pytest.fixture
def workdir(stopped, tmp_path):
    return shutil.copytree(stopped, tmp_path / "run")


@pytest.mark.parametrize(
    "name",
    [
        "task.json",
        "history.jsonl",
        "config.yaml",
        "metrics.jsonl",
        "report.html",
        "wandb-id",
        ".lock",
        "posthoc/2024/notes.csv",
        "checkpoints/100/model.pt",
        "samples/6-ema.json",
    ],
)
def test_a_folder_with_a_users_file_under_one_of_our_names_is_refused(tmp_path, name):
    files = {name: json.dumps({"step": 1, "mine": True}) + "\n"}
    put(tmp_path, files)
    with pytest.raises(elf.ConfigError, match=f"not a run of elf's, and its {name.split('/')[0]}"):
        elf.train(CONFIG, tmp_path, **GIVEN)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [tmp_path / name]
    assert_intact(tmp_path, files)


def test_other_files_may_share_the_folder_and_are_left_alone(tmp_path):
    files = {"slurm-1.out": "a", "posthoc/notes.txt": "b", "samples/cat.png": "c", "tensorboard/mine.txt": "d"}
    put(tmp_path, files)
    elf.train(CONFIG | {"log": {"tensorboard": True}}, tmp_path, **GIVEN)
    assert_intact(tmp_path, files)


def test_what_a_user_adds_to_a_run_outlives_rotation_and_the_report(workdir):
    files = {"checkpoints/3/notes.txt": "a", "checkpoints/keep me/x": "b", "report.html": "<p>mine</p>"}
    put(workdir, files)
    with pytest.warns(UserWarning) as caught:
        elf.train(CONFIG | {"log": runs.log(1, report=True)}, workdir, **GIVEN)
    rotation, report = (str(warning.message) for warning in caught)
    assert "step 3 is kept" in rotation and "notes.txt" in rotation and "is not a report of elf's" in report
    assert runs.command("report", f"--workdir={workdir}") == 2
    assert_intact(workdir, files)


def test_a_users_folder_that_is_named_like_a_snapshot_stops_a_resume(workdir):
    put(workdir, {"posthoc/2024/anova.csv": "a,b"})
    before = runs.files(workdir)
    with pytest.raises(elf.ConfigError, match="2024 is named like a step"):
        elf.train(CONFIG, workdir, **GIVEN)
    assert runs.files(workdir) == before


@pytest.mark.parametrize(
    "left_behind",
    [lambda path: None, lambda path: path.mkdir(), lambda path: path.symlink_to("/mnt/absent")],
    ids=["nothing", "an empty mount point", "a dead link"],
)
def test_a_run_whose_checkpoints_are_away_is_refused_until_they_are_back(workdir, tmp_path, left_behind):
    checkpoints = workdir / "checkpoints"
    checkpoints.rename(tmp_path / "archive")
    left_behind(checkpoints)
    before = runs.files(workdir)
    with pytest.raises(elf.ConfigError, match=r"checkpoints .*Nothing was changed"):
        elf.train(CONFIG, workdir, **GIVEN)
    assert runs.files(workdir) == before

    if checkpoints.is_symlink():
        checkpoints.unlink()
    (tmp_path / "archive").replace(checkpoints)
    elf.train(CONFIG, workdir, **GIVEN)
    assert [step for step, _ in runs.history(workdir)] == [0, 3]


def test_a_run_that_ended_before_its_first_save_starts_over(tmp_path, capsys):
    config = CONFIG | {"checkpoint": {"every": None}}
    with pytest.raises(KeyboardInterrupt), elf.iterate(config, tmp_path, **GIVEN) as run:
        next(run)
        raise KeyboardInterrupt
    elf.train(config, tmp_path, **GIVEN)
    assert "has no checkpoint, so it starts over" in capsys.readouterr().out
    assert [record["step"] for record in runs.records(tmp_path)] == [1, 2, 3, 4, 5, 6]


def test_a_folder_that_was_emptied_takes_a_new_run(workdir):
    for path in workdir.glob("[!.]*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert elf.train(CONFIG, workdir, **GIVEN).step == 6


@pytest.mark.parametrize("clear", [shutil.rmtree, lambda path: path.rename(path.with_name("old"))], ids=["rm", "mv"])
def test_a_live_run_stops_when_a_new_one_has_taken_its_place(tmp_path, clear):
    workdir = tmp_path / "run"
    with pytest.raises(RunError, match="was taken over by another run"), elf.iterate(CONFIG, workdir, **GIVEN) as run:
        next(run)
        clear(workdir)
        elf.train(CONFIG | {"seed": 1, "steps": 2}, workdir, **GIVEN)
        new_run = runs.files(workdir)
        list(run)
    assert runs.files(workdir) == new_run


def test_a_live_run_stops_when_it_is_deleted_and_does_not_come_back(tmp_path):
    workdir = tmp_path / "run"
    with pytest.raises(RunError, match="was deleted or moved"), elf.iterate(CONFIG, workdir, **GIVEN) as run:
        next(run)
        shutil.rmtree(workdir)
        list(run)
    assert not workdir.exists()


def test_a_live_run_whose_link_is_moved_saves_in_its_own_folder_and_stops(workdir, tmp_path):
    link, before = tmp_path / "latest", runs.files(workdir)
    (tmp_path / "live").mkdir()
    link.symlink_to("live")
    with pytest.raises(RunError, match="latest now leads to"), elf.iterate(CONFIG, link, **GIVEN) as run:
        next(run)
        link.unlink()
        link.symlink_to(workdir)
        list(run)
    assert runs.files(workdir) == before
    assert runs.saved(tmp_path / "live") == [2]


def test_a_live_run_takes_its_lock_back_if_only_that_was_deleted(tmp_path):
    with elf.iterate(CONFIG, tmp_path, **GIVEN) as run:
        next(run)
        (tmp_path / ".lock").unlink()
        next(run)
        with pytest.raises(elf.ConfigError, match="another run is using"):
            elf.train(CONFIG, tmp_path, **GIVEN)
        assert list(run)[-1].step == 6
