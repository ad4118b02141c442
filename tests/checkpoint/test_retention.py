import math
import os
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import elf
from tests import runs, toys

SGD = {"name": "sgd", "learning_rate": 1}
BEST = {"metric": "eval/raw/score", "mode": "max"}


class Scored(toys.Linear):
    """Its one weight is minus the step. A score in a list is first met with a signal."""

    def __init__(self, scores):
        super().__init__()
        self.scores = scores

    def evaluate(self, variables, batches, key):
        step = -int(variables["params"]["w"][0])
        if isinstance(self.scores.get(step), list):
            self.scores[step] = self.scores[step][0]
            signal.raise_signal(signal.SIGTERM)
        return {"score": self.scores.get(step, 0)}


def train(workdir, scores=None, stop=None, steps=12, **checkpoint):
    config = runs.config(steps=steps, optimizer=SGD, ema=None, eval={"task_every": 1}, checkpoint=checkpoint)
    runs.train(config, workdir, stop, Scored(scores or {}), {"x": np.ones((8, 1))})
    return runs.saved(workdir)


def test_the_last_n_and_every_n_are_kept_also_when_the_run_is_made_longer(tmp_path):
    assert train(tmp_path, every=2, keep=2, keep_every="25%") == [3, 6, 9, 10, 12]
    assert train(tmp_path, steps=16, every=2, keep=2, keep_every="50%") == [3, 6, 9, 12, 14, 16]


def test_the_clock_saves_between_the_steps_that_are_due(tmp_path):
    assert len(train(tmp_path / "often", steps=8, every=None, keep=None, every_minutes=1e-9)) >= 3
    assert train(tmp_path / "seldom", steps=4, every=None, keep=None) == [4]


@pytest.mark.parametrize(("mode", "best"), [("max", 3), ("min", 5)])
def test_the_best_is_saved_kept_across_a_resume_and_never_evicted_by_a_nan_or_a_tie(tmp_path, mode, best):
    scores = {1: math.nan, 3: 5, 4: math.nan, 5: -2, 7: math.inf, 9: 5, 10: -2, 11: -math.inf}
    for stop in (6, None):
        saved = train(tmp_path, scores, stop, every=4, keep=1, best=BEST | {"mode": mode})
    assert (saved, elf.load(tmp_path, step="best")["params"]["w"]) == ([best, 12], -best)


def test_an_evaluation_that_a_stop_put_off_can_still_be_the_best(tmp_path):
    scores = {2: 1, 12: [2]}
    with pytest.raises(elf.Stopped):
        train(tmp_path, scores, every=None, keep=1, best=BEST)
    assert train(tmp_path, scores, every=None, keep=1, best=BEST) == [12]
    assert elf.load(tmp_path, step="best")["params"]["w"] == -12


def test_the_best_does_not_depend_on_the_log(tmp_path):
    scores = {3: 5, 8: 1}
    train(tmp_path, scores, 6, every=4, keep=1, best=BEST)
    (tmp_path / "metrics.jsonl").unlink()
    assert train(tmp_path, scores, every=4, keep=1, best=BEST) == [3, 12]
    assert elf.load(tmp_path, step="best")["params"]["w"] == -3


@pytest.mark.parametrize("harm", [Path.unlink, lambda file: file.write_text("{")])
def test_a_checkpoint_whose_scores_are_lost_is_kept(tmp_path, harm):
    scores = {3: 5, 8: 1}
    train(tmp_path, scores, 4, every=4, keep=1, best=BEST)
    harm(tmp_path / "checkpoints/3/scores.json")
    with pytest.warns(UserWarning, match="3 is damaged, so it cannot count as the best"):
        assert train(tmp_path, scores, every=4, keep=1, best=BEST) == [3, 8, 12]


def test_a_checkpoint_from_before_best_was_set_can_be_the_best(tmp_path):
    scores = {4: 5, 8: 1}
    train(tmp_path, scores, 4, every=4, keep=1)
    assert train(tmp_path, scores, every=4, keep=1, best=BEST) == [4, 12]


def test_scores_on_two_evaluation_sets_are_never_compared_and_each_keeps_its_best(tmp_path):
    checkpoint = {"every": None, "keep": 1, "best": {"metric": "eval/raw/loss", "mode": "max"}}
    config = runs.config(steps=8, optimizer=SGD, ema=None, eval={"every": 2}, checkpoint=checkpoint)
    ones = {"x": np.ones((8, 1))}
    runs.train(config, tmp_path, 4, toys.Linear(), ones, ones)
    # The loss is -step x the value, so every score on the second set is below those on the first.
    with pytest.warns(UserWarning, match="cannot be compared"):
        elf.train(config, tmp_path, task=toys.Linear(), train_data=ones, eval_data={"x": 10 * ones["x"]})
    assert (runs.saved(tmp_path), elf.load(tmp_path, step="best")["params"]["w"]) == ([2, 6, 8], -6)


def test_a_misspelt_best_metric_is_refused_as_soon_as_it_can_be_known(tmp_path):
    with pytest.raises(elf.ConfigError, match=r"step 1 has no metric .*Did you mean 'eval/raw/score'"):
        train(tmp_path / "hook", best=BEST | {"metric": "eval/raw/scor"})
    config = runs.config(checkpoint={"best": BEST | {"metric": "eval/loss"}})
    with pytest.raises(elf.ConfigError, match=r"checkpoint.best.metric: .*Did you mean 'eval/.*/loss'"):
        elf.train(config, tmp_path / "loss", task=toys.Linear(), train_data=toys.blobs(), eval_data=toys.blobs())
    assert not (tmp_path / "loss").exists()


def test_nothing_is_removed_until_its_successor_can_be_read(tmp_path, monkeypatch):
    remove, newest = shutil.rmtree, []

    def load_and_remove(path, **options):
        if os.fspath(path).endswith(".expired"):
            newest.append(elf.load(tmp_path)["params"]["w"][0])
        remove(path, **options)

    monkeypatch.setattr(shutil, "rmtree", load_and_remove)
    assert train(tmp_path, every=4, keep=1) == [12]
    assert newest == [-8, -12]


def test_load_names_what_a_run_has_when_it_lacks_what_was_asked(tmp_path):
    train(tmp_path / "base", every=6)
    for options, message in [
        ({"step": 5}, "It has 12, 6"),
        ({"step": "best"}, "no checkpoint.best"),
        ({"weights": "ema"}, "raw"),
    ]:
        with pytest.raises(elf.ConfigError, match=message):
            elf.load(tmp_path / "base", **options)
    with pytest.raises(elf.ConfigError, match="Give the run's directory"):
        elf.load(tmp_path / "base" / "checkpoints" / "6")


def test_a_slow_save_holds_its_own_step_though_training_goes_on_in_the_same_buffers(tmp_path, monkeypatch):
    trained_on = threading.Event()
    runs.before_each_save(monkeypatch, lambda: trained_on.wait(60))
    config = runs.config(
        steps=8, optimizer=SGD | {"clip": None}, checkpoint={"every": 4}, log={"every": 1, "report": False}
    )
    with elf.iterate(config, tmp_path, task=toys.Linear(), train_data={"x": np.ones((8, 50_000))}) as run:
        for record in run:
            if record.step == 7:
                trained_on.set()
    assert (elf.load(tmp_path, step=4, weights="raw")["params"]["w"] == -4).all()
