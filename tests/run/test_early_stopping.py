import math
import shutil
import signal

import numpy as np
import pytest

import elf
from tests import runs, toys

SCORES = [5, 3, 4, 2, 2, math.nan, 6, 1, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7]  # Those of steps 2, 4, 6, ...
STOP = {"metric": "eval/raw/score", "mode": "min", "patience": 3}


class Scripted(toys.Fit):
    def __init__(self, interrupted_at=None):
        self.interrupted_at = interrupted_at

    def evaluate(self, variables, batches, key, step):
        if step == self.interrupted_at:
            signal.raise_signal(signal.SIGTERM)
        return {"score": SCORES[step // 2 - 1], "text": "words"}

    def sample(self, variables, key, *, num_samples, prompt=None):
        return ["a sample"]


def train(workdir, stop_after=None, task=None, held_out=8, **keys):
    config = runs.config(steps=40, stop=STOP, eval={"every": 5, "task_every": 2}) | keys
    return runs.train(config, workdir, stop_after, task or Scripted(), toys.line(), toys.line(held_out))


def test_the_run_ends_with_all_that_a_last_step_has_and_then_counts_as_finished(tmp_path, capsys):
    state = train(tmp_path, checkpoint={"every": None, "keep": 1, "best": {"metric": STOP["metric"], "mode": "min"}})
    assert (state.step, runs.saved(tmp_path)) == (14, [8, 14])
    assert runs.records(tmp_path)[-1].keys() >= {"train/loss", "eval/ema/loss", "eval/raw/score"}
    assert (tmp_path / "samples/14-ema.json").exists()
    text = capsys.readouterr().out
    assert "Finished at step 14/40" in text and "eval/raw/score has not improved since step 8" in text

    before = runs.files(tmp_path)
    assert runs.bits(train(tmp_path, checkpoint={"every": None})) == runs.bits(state)
    assert runs.files(tmp_path) == before and "already finished, at step 14" in capsys.readouterr().out
    assert train(tmp_path, stop=STOP | {"patience": 4}).step == 24


def test_stop_alone_keeps_the_best_step_and_best_gives_the_weights_that_had_the_score(tmp_path):
    run = tmp_path / "run"
    train(run, checkpoint={"every": 1, "keep": 1})
    assert runs.saved(run) == [8, 14]
    raw, average = (elf.load(run, step=8, weights=name)["params"]["w"] for name in ("raw", "ema"))
    assert runs.bits(elf.load(run, step="best")) == runs.bits(raw) != runs.bits(average)
    assert runs.bits(elf.load(run, step="best", weights="ema")) == runs.bits(average)
    assert runs.command("export", f"--workdir={run}", "--step=best", f"--out={tmp_path}/best.npz") == 0
    assert runs.bits(np.load(tmp_path / "best.npz")["w"]) == runs.bits(raw)
    config = runs.config(init={"from": str(run), "step": "best"}, optimizer={"learning_rate": 0})
    started = elf.train(config, tmp_path / "next", task=toys.Fit(), train_data=toys.line())
    assert runs.bits(started.params) == runs.bits(raw)

    shutil.rmtree(run / "checkpoints/8")
    with pytest.raises(elf.ConfigError, match="no checkpoint of step 8"):
        elf.load(run, step="best")


def test_stop_and_best_on_different_metrics_each_keep_their_step(tmp_path):
    train(tmp_path, checkpoint={"every": None, "keep": 1, "best": {"metric": "eval/ema/loss", "mode": "max"}})
    assert runs.saved(tmp_path) == [5, 8, 14]
    assert runs.bits(elf.load(tmp_path, step="best")) == runs.bits(elf.load(tmp_path, step=5, weights="ema"))


def test_patience_that_runs_out_on_the_last_step_is_no_early_end(tmp_path, capsys):
    assert train(tmp_path, steps=14).step == 14
    assert "ends early" not in capsys.readouterr().out


def test_more_may_be_better(tmp_path):
    assert train(tmp_path, stop=STOP | {"mode": "max"}).step == 8


def test_the_count_survives_stops_between_and_during_evaluations(tmp_path):
    calm = train(tmp_path / "calm")
    train(tmp_path / "stopped", 10)
    for step in (12, 14):
        with pytest.raises(elf.Stopped):
            train(tmp_path / "stopped", task=Scripted(interrupted_at=step))
        train(tmp_path / "stopped", step)  # Its evaluation is now in the log, and in no checkpoint.
    assert runs.bits(train(tmp_path / "stopped")) == runs.bits(calm)
    assert runs.records(tmp_path / "stopped") == runs.records(tmp_path / "calm")


def test_evaluations_that_a_kill_has_taken_back_count_once(tmp_path):
    train(tmp_path, 10)
    train(tmp_path, 12)
    shutil.rmtree(tmp_path / "checkpoints/12")
    assert train(tmp_path).step == 14


def test_the_count_starts_again_with_other_evaluation_data(tmp_path):
    train(tmp_path, 12)
    with pytest.warns(elf.ElfWarning, match="later scores cannot be compared"):
        assert train(tmp_path, held_out=9).step == 22


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("train/loss", "no evaluation gives"),
        ("eval/raw/scor", "step 10 has no metric"),
        ("eval/raw/text", "not a number"),
    ],
)
def test_a_metric_that_cannot_decide_is_an_error(tmp_path, metric, message):
    with pytest.raises(elf.ConfigError, match=f"stop.metric: .*{message}"):
        train(tmp_path, stop=STOP | {"metric": metric})


def test_too_few_evaluations_to_ever_stop_get_a_warning(tmp_path):
    with pytest.warns(elf.ElfWarning, match="the run has 1 evaluation, so it cannot end early"):
        train(tmp_path, eval={"every": None})


def with_plateau(learning_rate):
    import optax

    return optax.chain(optax.sgd(learning_rate), optax.contrib.reduce_on_plateau())


@pytest.mark.parametrize(
    "optimizer",
    [
        {"name": "reduce_on_plateau"},
        {"name": f"{__name__}:with_plateau"},
        {"learning_rate": {"schedule": "reduce_on_plateau", "base": 1}},
    ],
)
def test_what_needs_the_value_of_the_loss_is_refused_by_name(tmp_path, optimizer):
    with pytest.raises(elf.ConfigError, match=r"^optimizer.*'reduce_on_plateau' needs the loss .* `stop`"):
        elf.train(runs.config(optimizer=optimizer), tmp_path, task=toys.Linear(), train_data={"x": np.ones((8, 1))})
