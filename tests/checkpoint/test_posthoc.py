import shutil
import tracemalloc

import jax
import numpy as np
import pytest
import safetensors.numpy

import elf
from elf.rundir.weights import posthoc_exponent
from tests import runs, toys

STEPS = 200
CONFIG = runs.config(
    task={"name": "tests.toys:linen_task"},
    data={"train": "python:tests.toys:blobs", "eval": "python:tests.toys:blobs"},
    steps=STEPS,
    optimizer={"learning_rate": 0.03, "freeze": {"glob": "hidden/bias"}},
    ema={"posthoc_every": 5},
    checkpoint={"every": 101},
    log={"every": 1, "tensorboard": False, "report": False},
)


def vector(variables):
    return np.concatenate([np.ravel(x) for _, x in sorted(runs.flatten(variables).items())]).astype(float)


def tracked(history, sigma):
    average, gamma = 0, posthoc_exponent(sigma)
    for t, weights in enumerate(history, 1):
        average += (1 - (1 - 1 / t) ** (gamma + 1)) * (weights - average)
    return average


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run with 40 snapshots, and its weights after each step."""
    workdir = tmp_path_factory.mktemp("posthoc")
    with elf.iterate(CONFIG, workdir) as records:
        return workdir, [vector({"params": r.state.params, **r.state.model_state}) for r in records]


def test_the_exponents_are_the_published_ones():
    assert list(map(posthoc_exponent, (0.05, 0.1, 0.15))) == pytest.approx([16.972, 6.937, 3.558], abs=1e-3)


@pytest.mark.parametrize(("sigma", "step", "factor"), [(0.15, STEPS, 50), (0.07, 101, 50), (0.05, STEPS, 10_000)])
@pytest.mark.slow
def test_a_reconstruction_is_far_closer_to_the_tracked_average_than_the_raw_weights(run, sigma, step, factor):
    workdir, history = run
    assert len(runs.saved(workdir, "posthoc")) == 40
    true, found = tracked(history[:step], sigma), vector(elf.load(workdir, weights=f"posthoc:{sigma}", step=step))
    assert factor * np.linalg.norm(found - true) < np.linalg.norm(history[step - 1] - true)


@pytest.mark.slow
def test_it_works_in_eval_export_and_init(run, tmp_path, capsys):
    workdir, _ = run
    expected = elf.load(workdir, weights="posthoc:0.1")
    assert (
        runs.command("export", f"--workdir={workdir}", f"--out={tmp_path}/a.safetensors", "--weights=posthoc:.1") == 0
    )
    exported = safetensors.numpy.load_file(tmp_path / "a.safetensors")
    np.testing.assert_array_equal(exported["head/kernel"], expected["params"]["head"]["kernel"])
    init = {"from": str(workdir), "weights": "posthoc:0.1"}
    config = CONFIG | {"init": init, "steps": 1, "optimizer": CONFIG["optimizer"] | {"learning_rate": 0}}
    assert runs.bits(elf.train(config, tmp_path / "b").params) == runs.bits(expected["params"])
    capsys.readouterr()
    assert runs.command("eval", f"--workdir={workdir}", "--weights=raw,posthoc:0.05,posthoc:0.2") == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[0] for row in rows] == ["raw", "posthoc:0.05", "posthoc:0.2"]
    assert [row for row in rows if "best" in row] == [min(rows, key=lambda row: float(row[1]))]


def test_a_damaged_snapshot_is_named_and_done_without(run, tmp_path):
    workdir, history = run
    shutil.copytree(workdir, tmp_path / "a")
    for step in set(range(5, STEPS, 5)) - set(range(10, STEPS, 20)):  # Fewer are read more quickly.
        shutil.rmtree(tmp_path / f"a/posthoc/{step}")
    shutil.rmtree(tmp_path / "a/posthoc/10/arrays")
    with pytest.warns(UserWarning, match="posthoc/10 is damaged"):
        found = vector(elf.load(tmp_path / "a", weights="posthoc:0.15"))
    np.testing.assert_allclose(found, tracked(history, 0.15), atol=0.01)
    shutil.rmtree(tmp_path / "a/posthoc")
    with pytest.warns(UserWarning, match="posthoc:0.2 is rough"):
        elf.load(tmp_path / "a", weights="posthoc:0.2")


@pytest.mark.parametrize("name", ["posthoc:", "posthoc:0", "posthoc:0.3", "posthoc:nan", "posthoc:7%", "power1"])
def test_a_sigma_that_cannot_be_is_refused(run, name):
    with pytest.raises(elf.ConfigError, match=r"as in posthoc:0\.07|has no weights"):
        elf.load(run[0], weights=name)


def test_snapshots_change_no_other_weights_and_cannot_start_midway(run, tmp_path):
    runs.train(CONFIG | {"ema": {}}, tmp_path, 101)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), elf.load(tmp_path), elf.load(run[0], step=101)
    )
    with pytest.raises(elf.ConfigError, match=r"trained with ema\.posthoc_every"):
        elf.load(tmp_path, weights="posthoc:0.1")
    with pytest.raises(elf.ConfigError, match="lacks power1"):
        elf.train(CONFIG, tmp_path)


@pytest.mark.slow
def test_after_a_kill_the_snapshots_are_those_of_a_calm_run(run, tmp_path):
    (tmp_path / "a.yaml").write_text(runs.dump_yaml(CONFIG))
    process = runs.start(runs.ROOT / "train.py", f"--config={tmp_path}/a.yaml", f"--workdir={tmp_path}/a")
    for line in process.stdout:
        if line.startswith("step 135/"):
            break
    process.kill()
    runs.finish(process)
    assert runs.saved(tmp_path / "a") == [101] and 120 in runs.saved(tmp_path / "a", "posthoc")
    elf.train(CONFIG, tmp_path / "a")
    killed, calm = ({f.name: runs.manifest(f)["arrays"] for f in w.glob("posthoc/*")} for w in (tmp_path / "a", run[0]))
    assert killed == calm


def test_reconstruction_holds_a_few_copies_of_the_weights_however_many_snapshots_there_are(tmp_path):
    size, config = 500_000, runs.config(steps=12, batch_size=1, ema={"posthoc_every": 1})
    elf.train(config, tmp_path, task=toys.Linear(), train_data={"x": np.ones((1, size), "float32")})
    tracemalloc.start()
    elf.load(tmp_path, weights="posthoc:0.07")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 9 * 4 * size
