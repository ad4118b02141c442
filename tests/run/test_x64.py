"""With `jax_enable_x64`, all that a step carries keeps its type, so a run trains, resumes and replays as without it."""

import jax
import pytest

import elf
from tests import runs, toys

OPTIONS = {
    "ema": {"decay": 0.9},
    "guard": {"spike": 6, "skip_steps": [[3, 3]]},
    "log": runs.log(1, norms=True),
}
COSINE = {"schedule": "cosine", "base": 1e-3, "warmup": 2}


@pytest.mark.filterwarnings("ignore:`init` makes .* in float64")
def test_a_run_resumes_and_replays_exactly(tmp_path):
    task, data = toys.Game, toys.line
    phases = [toys.PHASES[0] | {"optimizer": {"name": "muon"}}, toys.PHASES[1]]
    keys = {"optimizer": {"learning_rate": COSINE}, "accumulation": {"steps": 2, "mode": "fused"}, "phases": phases}
    config = runs.config(steps=14, **OPTIONS, **keys)
    with jax.enable_x64():
        calm = runs.train(config, tmp_path / "calm", None, task(), data())
        runs.train(config, tmp_path / "stopped", 5, task(), data())
        resumed = runs.train(config, tmp_path / "stopped", None, task(), data())
        replayed = elf.replay(tmp_path / "stopped", 7, task=task(), train_data=data())
    assert runs.bits(resumed) == runs.bits(calm)
    assert runs.records(tmp_path / "stopped") == runs.records(tmp_path / "calm")
    assert replayed["loss"] == runs.records(tmp_path / "calm")[6]["train/loss"]
