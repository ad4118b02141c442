"""Trials run in real processes only where a test is about crashes, kills or signals."""

import errno
import json
import os
import shutil
import signal
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import elf
from elf.cli.sweep.search import SweepConfig
from elf.cli.sweep.trial import check_values
from elf.config import layers
from tests import runs, toys

LINE = "python:tests.toys:line"
CONFIG = runs.config(steps=20, task={"name": f"{__name__}:Fragile"}, data={"train": LINE, "eval": LINE}, ema=None)
CONFIG |= {"optimizer": {"name": "sgd", "learning_rate": 0.1, "clip": None}, "eval": {"every": 2}}
CONFIG |= {"log": {"tensorboard": False, "report": False}}
SWEEP = {"metric": "eval/raw/loss", "mode": "min"}


class Fragile(toys.Fit):
    def __init__(self, fault: str = "none", width: int = 1):
        self.fault = fault

    def loss(self, variables, batch, context):
        is_nan = self.fault == "nan" and context.train
        return elf.Output(super().loss(variables, batch, context).loss * (jnp.nan if is_nan else 1))

    def summarize(self, means):
        if self.fault == "crash":
            os.abort()
        if self.fault == "<raise>":
            raise KeyError("<mine>")
        if Path("full").exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        if (hold := Path("hold")).exists() and any(Path().glob("s/*/checkpoints/10")):
            hold.rename("held")
            time.sleep(600)
        return {}


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(runs.ROOT))


def flags(config=CONFIG, **sweep):
    Path("config.yaml").write_text(runs.dump_yaml(config))
    Path("sweep.yaml").write_text(runs.dump_yaml(SWEEP | sweep))
    return ["sweep", "--config=config.yaml", "--sweep=sweep.yaml", "--workdir=s"]


def trials():
    return [json.loads(line) for line in Path("s/trials.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_a_trial_that_crashes_twice_has_failed_and_so_has_a_sweep_without_any_other(capfd):
    assert runs.command(*flags(vary={"task.fault": ["crash"]})) == 1
    ((state, error),) = ((trial["state"], trial["error"]) for trial in trials())
    assert state == "failed" and "killed by SIGABRT" in error and "every trial has failed" in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.usefixtures("inline_trials")
@pytest.mark.filterwarnings("default::elf.ElfWarning")
def test_trials_that_diverge_or_raise_are_recorded_and_the_sweep_ends_with_the_best(capfd):
    assert runs.command(*flags(vary={"task.fault": ["nan", "none", "<raise>"]})) == 0
    by_fault = {trial["values"]["task.fault"]: trial for trial in trials()}
    best = by_fault.pop("none")
    assert (best["state"], best["step"]) == ("finished", 20)
    assert best["score"] == runs.records(Path("s", best["workdir"]))[-1]["eval/raw/loss"]
    for fault, cause in {"nan": "guard.max_skipped", "<raise>": "KeyError"}.items():
        assert (
            by_fault[fault].items() >= {"state": "failed", "score": None}.items() and cause in by_fault[fault]["error"]
        )
    assert f"The best is {Path('s', best['workdir']).resolve()}" in capfd.readouterr().out
    assert runs.checked("s/best.yaml").task.model_extra["fault"] == "none"
    page = Path("s/report.html").read_text()
    assert "3: &lt;raise&gt;" in page and "<mine>" not in page and "eval/raw/loss against each key" in page

    before = runs.files(Path("s"))
    assert runs.command(*flags(vary={"task.fault": ["nan", "none", "<raise>"]})) == 0
    assert runs.command("report", "--workdir=s") == 0
    assert {name for name, data in runs.files(Path("s")).items() if before[name] != data} == {Path("states/sweep.lock")}
    assert runs.command("eval", "--workdir=s") == 2 and "holds a sweep. Name one of its" in capfd.readouterr().err
    assert runs.command(*flags(CONFIG | {"steps": 30}, vary={"task.fault": ["none"]})) == 2
    assert "holds another sweep, in which sweep.vary.task.fault was" in capfd.readouterr().err


class Drifting(toys.Linear):
    """Training raises `w` by `pace` times the learning rate at each step, and the evaluation is best where it is 1."""

    def __init__(self, pace=None):
        super().__init__()
        self.pace = pace

    def prepare(self, source, *, train):  # Trials may prepare the same evaluation data otherwise.
        return [{"x": row["x"] * np.float32(self.pace)} for row in source]

    def loss(self, variables, batch, context):
        w = variables["params"]["w"][0]
        return elf.Output(jnp.full(len(batch["x"]), -w * float(self.pace) if context.train else (w - 1) ** 2))


@pytest.mark.slow
@pytest.mark.usefixtures("inline_trials")
def test_a_grid_tells_equal_values_apart_and_ranks_trials_that_stop_early_by_the_checkpoint_that_they_keep(capfd):
    config = CONFIG | {"task": {"name": f"{__name__}:Drifting"}, "eval": {"every": 4}, "stop": SWEEP | {"patience": 2}}
    config |= {"optimizer": {"name": "sgd", "learning_rate": 0.25, "momentum": 0, "clip": None}}
    assert runs.command(*flags(config, vary={"task.pace": [0.44, 1, 1.0, True]})) == 0
    steps = {repr(trial["values"]["task.pace"]): trial["step"] for trial in trials()}
    assert steps == {"0.44": 8, "1": 4, "1.0": 4, "True": 4}
    assert runs.checked("s/best.yaml").task.model_extra["pace"] == 1
    assert "--step=4 --weights=raw" in capfd.readouterr().out
    for trial in trials():
        w = elf.load(Path("s", trial["workdir"]), step="best")["params"]["w"][0]
        assert trial["score"] == pytest.approx((w - 1) ** 2, abs=1e-6)
    assert runs.command(*flags(config, vary={"task.pace": [0.44, 1.0, 1, True]})) == 2


@pytest.mark.slow
@pytest.mark.usefixtures("inline_trials")
def test_an_outage_fails_no_trial_and_other_evaluation_data_is_refused(capfd):
    np.savez("train.npz", **toys.line())
    np.savez("eval.npz", **toys.line(seed=1))
    config, vary = CONFIG | {"data": {"train": "train.npz", "eval": "eval.npz"}}, {"seed": [1, 2]}
    assert runs.command(*flags(config, vary=vary, trials=1)) == 0
    arguments = flags(config, vary=vary, trials=2)
    capfd.readouterr()

    np.savez("eval.npz", **toys.line(seed=2))
    assert runs.command(*arguments) == 2 and "is not what trial 0 was scored on" in capfd.readouterr().err
    Path("eval.npz").unlink()
    assert runs.command(*arguments) == 2
    np.savez("eval.npz", **toys.line(seed=1))
    Path("full").touch()
    assert runs.command(*arguments) == 1 and "The best is" not in capfd.readouterr().out
    Path("full").unlink()
    assert runs.command(*arguments) == 0 and [trial["state"] for trial in trials()] == ["finished"] * 2


@pytest.mark.slow
@pytest.mark.filterwarnings("default::elf.ElfWarning")
@pytest.mark.usefixtures("inline_trials")
def test_whatever_is_deleted_each_listed_value_is_what_its_trial_trained_with(capfd):
    arguments = flags(vary={"optimizer.learning_rate": {"log": [1e-3, 1e-1]}}, trials=2)
    assert runs.command(*arguments) == 0
    first = trials()
    Path("s/states/0.json").write_text("[]")
    assert runs.command(*arguments) == 2 and "0.json is damaged" in capfd.readouterr().err
    Path("s/states/0.json").unlink()
    assert runs.command(*arguments) == 0 and trials() == first

    state = json.loads(Path("s/states/0.json").read_text())
    Path("s/states/0.json").write_text(json.dumps(state | {"score": 9.0, "scored_on": None}))  # 0.2 wrote such files.
    assert runs.command(*arguments) == 0 and trials() == first and runs.saved("s/0") == [20]

    shutil.rmtree("s/0")
    shutil.rmtree("s/1")
    assert runs.command(*arguments) == 0 and trials() == first
    (best,) = (trial for trial in first if Path("s", trial["workdir"]).exists())
    assert best["score"] == min(trial["score"] for trial in first)

    Path(f"s/states/{best['trial']}.json").unlink()
    Path("s/trials.jsonl").unlink()
    assert runs.command(*arguments) == 0 and "its run is moved to" in capfd.readouterr().err
    again = trials()[best["trial"]]
    trained = runs.checked(f"s/{again['workdir']}/config.yaml").optimizer.learning_rate
    assert again["values"]["optimizer.learning_rate"] == trained


@pytest.mark.slow
def test_a_worker_takes_over_the_trial_of_one_that_was_killed():
    vary = {"optimizer.learning_rate": {"log": [1e-3, 1e-1]}, "task.width": {"range": [1, 9]}}
    command = ["-m", "elf", *flags(CONFIG | {"checkpoint": {"every": 2, "keep": None}}, vary=vary, trials=2)]
    Path("hold").touch()
    first = runs.start(*command)
    while not Path("held").exists():
        assert first.poll() is None, first.stdout.read()
        time.sleep(0.1)
    second = runs.start(*command)
    while not Path("s/1").exists():
        assert second.poll() is None, second.stdout.read()
        time.sleep(0.1)
    first.kill()
    assert runs.finish(first)[0] == -signal.SIGKILL  # Its output ends only once its trial's process has gone too.
    code, output = runs.finish(second, 400)
    assert code == 0, output
    assert [(trial["state"], trial["step"]) for trial in trials()] == [("finished", 20)] * 2
    assert len({trial["values"]["optimizer.learning_rate"] for trial in trials()}) == 2
    assert all(type(trial["values"]["task.width"]) is int for trial in trials())
    assert [len(runs.history(f"s/{number}")) for number in range(2)] == [2, 1] and runs.history("s/0")[1][0] >= 10
    assert runs.command("report", "--workdir=s/*", "--out=all.html") == 0
    assert "<h1>0, 1</h1>" in Path("all.html").read_text()


@pytest.mark.slow
def test_a_stop_signal_saves_the_trial_and_a_pruned_sweep_goes_on_from_there(request):
    config = CONFIG | {"checkpoint": {"every": 2, "keep": None}}
    arguments = flags(config, vary={"optimizer.learning_rate": [1e-1, 1e-2, 1e-3]}, prune=True)
    worker = runs.start("-m", "elf", *arguments)
    while not Path("s/0/metrics.jsonl").exists():
        assert worker.poll() is None, worker.stdout.read()
        time.sleep(0.01)
    worker.terminate()
    assert runs.finish(worker)[0] == 75
    request.getfixturevalue("inline_trials")
    assert runs.command(*arguments) == 0
    best_so_far = 0
    for trial in trials():
        rate = trial["values"]["optimizer.learning_rate"]
        assert (trial["state"], trial["step"]) == (("finished", 20) if rate > best_so_far else ("pruned", 2))
        best_so_far = max(best_so_far, rate)
    assert "pruned" in [trial["state"] for trial in trials()]


@pytest.mark.slow
def test_a_sweep_whose_values_fail_the_check_starts_no_trial(capfd):
    assert runs.command(*flags(vary={"optimizer.learning_rte": [0.1]})) == 2
    assert "Did you mean 'learning_rate'?" in capfd.readouterr().err and not Path("s").exists()


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"vary": {"task.width": [1, 2, "wide"]}}, "task.width: 'wide' is not valid"),
        (
            {"vary": {"batch_size": [8, 9], "accumulation.steps": [1, 2]}},
            "This is with batch_size=9, accumulation.steps=2.",
        ),
        ({"vary": {"seed": [1]}, "metric": "eval/ema/loss"}, "no evaluation gives the sweep's metric"),
        ({"vary": {"eval.max_examples": [8, 16]}}, "the trials would be scored on different data"),
    ],
)
def test_the_check_covers_every_value_the_metric_and_the_evaluation_data(sweep, message):
    with pytest.raises(elf.ConfigError) as caught:
        check_values(SweepConfig(**SWEEP | sweep), layers.read(CONFIG))
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"vary": {}}, "vary: there is no key to vary"),
        ({"vary": {"seed": 3}}, "sweep.yaml:4: vary.seed: 3 is not valid. Give a list"),
        ({"vary": {"seed": [1, 1]}}, "has a value twice"),
        ({"vary": {"seed": {"range": [3, 1]}}, "trials": 2}, "vary.seed.range: [3, 1] is not valid"),
        ({"vary": {"seed": {"log": [0, 1]}}, "trials": 2}, "must start above 0"),
        ({"vary": {"seed": {"range": [1, 3]}}}, "trials: a sweep over a range needs a number of trials"),
        ({"vary": {key: list(range(101)) for key in ("seed", "task.width")}}, "the grid has 10,201 combinations"),
        ({"vary": {"task.width": [1], "task": [{}]}}, "vary.task: it would replace the value of task.width"),
        ({"vary": {"seed": [1]}, "trails": 2}, "Did you mean 'trials'?"),
    ],
)
def test_a_mistake_in_the_sweeps_file_is_named(capsys, sweep, message):
    assert runs.command(*flags(**sweep)) == 2
    assert message in capsys.readouterr().err


def test_a_folder_with_other_runs_is_refused(capsys):
    Path("s/0").mkdir(parents=True)
    assert runs.command(*flags(vary={"seed": [1]})) == 2
    assert "is not a sweep's, and has 0" in capsys.readouterr().err
