import numpy as np
import pytest
import safetensors.numpy

import elf
from tests import runs, toys

CONFIG = runs.config(steps=6, checkpoint={"every": 3}, log={"every": 2, "tensorboard": False, "report": False})


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("runs") / "base"
    elf.train(CONFIG, workdir, task=toys.linen_task(), train_data=toys.blobs())
    return workdir


def exported(base):
    return {name.removeprefix("params/"): array for name, array in runs.flatten(elf.load(base)).items()}


def started(workdir, task=None, **init):
    """The variables that a run starts with. One step at a rate of 0 moves only the statistics, by 1%."""
    config = runs.config(steps=1, seed=1, init=init, optimizer={"learning_rate": 0}, log=CONFIG["log"])
    elf.train(config, workdir, task=task or toys.linen_task(), train_data=toys.blobs())
    raw, ema = (elf.load(workdir, weights=name) for name in ("raw", "ema"))
    assert runs.bits(raw["params"]) == runs.bits(ema["params"])
    return raw


def test_a_run_starts_from_the_chosen_step_and_weights_of_another(base, tmp_path):
    found = started(tmp_path, **{"from": str(base), "step": 3, "weights": "raw"})
    assert runs.bits(found["params"]) == runs.bits(elf.load(base, step=3, weights="raw")["params"])


def test_a_run_starts_from_an_export_with_renames_and_skips(base, tmp_path):
    name = "my model.safetensors"
    arrays = {key.replace("norm", "bn1"): array for key, array in exported(base).items()}
    arrays |= {"batch_stats/bn1/mean": np.full(8, 100, "f"), "head/kernel": np.ones((8, 1000)), "pooler/w": np.ones(2)}
    safetensors.numpy.save_file(arrays, tmp_path / name)
    init = {"from": str(tmp_path / name), "rename": {r"^bn\d": "norm"}, "skip": {"glob": ["head/*", "pooler/*"]}}
    found, source = started(tmp_path / "run", **init), elf.load(base)["params"]
    copied = [layer for layer in sorted(source) if runs.bits(found["params"][layer]) == runs.bits(source[layer])]
    assert copied == ["hidden", "norm"]
    np.testing.assert_allclose(found["batch_stats"]["norm"]["mean"], 99, atol=0.1)
    (tmp_path / name).unlink()
    assert runs.bits(started(tmp_path / "run", **init)) == runs.bits(found)  # a resume does not read it


def whole():
    return {"params": {"w": np.arange(4.0)}}


def only_params():
    return whole()["params"]


def broken():
    return {"w": np.full(4, np.nan)}


@pytest.mark.parametrize("name", ["whole", "only_params"])
def test_a_run_starts_from_what_a_function_returns(tmp_path, name):
    found = started(tmp_path, toys.Linear(), **{"from": f"tests.checkpoint.test_warm:{name}"})
    assert found["params"]["w"].tolist() == [0, 1, 2, 3]


def test_a_skipped_layer_keeps_its_fresh_statistics_and_missing_ones_get_a_warning(base, tmp_path):
    np.savez(tmp_path / "a.npz", **exported(base) | {"batch_stats/norm/mean": np.full(8, 100)})
    found = started(tmp_path / "a", **{"from": f"{tmp_path}/a.npz", "skip": {"role": "norm"}})
    assert np.abs(found["batch_stats"]["norm"]["mean"]).max() < 0.1
    np.savez(tmp_path / "b.npz", **runs.flatten(elf.load(base)["params"]))
    with pytest.warns(UserWarning, match="one side only: batch_stats/norm/mean, batch_stats/norm/var"):
        started(tmp_path / "b", **{"from": f"{tmp_path}/b.npz"})


def test_a_fork_goes_on_with_the_optimizer_the_averages_and_the_step(base, tmp_path):
    def fork(name, **keys):
        config = CONFIG | {"init": {"from": str(base), "step": 3, "state": "all"}} | keys
        elf.train(config, tmp_path / name, task=toys.linen_task(), train_data=toys.blobs())
        return runs.bits(elf.load(tmp_path / name))

    assert fork("same") == runs.bits(elf.load(base)) != fork("other", seed=1, batch_size=4)
    assert (runs.saved(tmp_path / "same"), runs.records(tmp_path / "same")) == ([3, 6], runs.records(base)[1:])


@pytest.mark.parametrize(
    ("init", "task", "message"),
    [
        ({"from": "bsae"}, None, "init.from: there is no run directory bsae. Did you mean 'base'"),
        ({"from": "model.safetensors"}, None, "init.from: cannot read"),
        ({"from": "base/config.yaml"}, None, "init.from: cannot read"),
        ({"from": "base", "step": 4}, None, "init.step: .*It has 6, 3"),
        ({"from": "base", "step": "last"}, None, "init.step: .*should be best"),
        ({"from": "base"}, toys.Linear(), "It lacks w. The model has no head/bias.*init.skip"),
        ({"from": "base"}, toys.linen_task(9), r"head/kernel is \(8, 3\) there and \(9, 3\) here"),
        ({"from": "base", "skip": {"glob": "haed/*"}}, None, "init.skip.glob: .*Did you mean 'head'"),
        ({"from": "base", "skip": {"glob": "*"}}, None, "nothing to copy"),
        ({"from": "base", "rename": {"encoder": "x"}}, None, "init.rename: 'encoder' matches none"),
        ({"from": "base", "rename": {"hidden": "head"}}, None, "two arrays"),
        ({"from": "base", "state": "all", "skip": {"glob": "*"}}, None, "takes the whole state"),
        ({"from": "base", "state": "all"}, toys.linen_task(9), "to take only the weights"),
        ({"from": "tests.checkpoint.test_warm:broken"}, toys.Linear(), "not finite in w"),
    ],
)
def test_a_start_that_does_not_fit_is_an_error_and_never_random_weights(
    base, tmp_path, monkeypatch, init, task, message
):
    monkeypatch.chdir(base.parent)
    with pytest.raises(elf.ConfigError, match=message):
        elf.train(CONFIG | {"init": init}, tmp_path, task=task or toys.linen_task(), train_data=toys.blobs())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("mean", "var", "rename"),
    [
        ("norm.running_mean", "norm.running_var", {r"(.*)\.running_(.*)": r"batch_stats/\1/\2"}),
        ("batch_stats/bn/mean", "batch_stats/bn/var", {"^batch_stats/bn": "batch_stats/norm"}),
        ("batch_stats/norm/mu", "batch_stats/norm/var", {"mu$": "mean"}),
    ],
    ids=["from among the parameters", "by an export's name", "by the name in its collection"],
)
def test_a_rename_reaches_the_statistics(base, tmp_path, mean, var, rename):
    arrays = {name: array for name, array in exported(base).items() if not name.startswith("batch_stats")}
    np.savez(tmp_path / "model.npz", **arrays, **{mean: np.full(8, 100, "f"), var: np.full(8, 200, "f")})
    found = started(tmp_path / "run", **{"from": str(tmp_path / "model.npz"), "rename": rename})["batch_stats"]["norm"]
    np.testing.assert_allclose([found["mean"], found["var"]], [[99] * 8, [198] * 8], atol=0.5)
