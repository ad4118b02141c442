import re
import types

import jax
import jax.numpy as jnp
import pytest

import elf
from tests import runs, toys


class Greedy(toys.Linear):
    """Its loss asks for more bytes than any machine can address, so the request is refused at once."""

    def __init__(self, in_training=True):
        super().__init__()
        self.in_training = in_training

    def loss(self, variables, batch, context):
        loss = super().loss(variables, batch, context).loss
        if context.train == self.in_training:
            loss += jnp.sort(batch["x"][0, 0] * jax.lax.iota(jnp.float32, 2**48))[5]
        return elf.Output(loss)


class GreedyWithRemat(Greedy):
    remat = "dots"


@pytest.mark.parametrize(
    ("task", "keys", "advice"),
    [
        (
            Greedy(),
            {"accumulation": {"steps": 2, "mode": "fused"}, "mesh": {"data": 2}},
            r"accumulation.steps=4 \(from 2 to 1 rows",
        ),
        (GreedyWithRemat(), {"accumulation": {"steps": 8, "mode": "fused"}}, "Try task.remat=true, or a larger"),
        (Greedy(in_training=False), {}, "Try a smaller eval.batch_size than 8"),
    ],
)
def test_running_out_of_memory_names_what_to_try(tmp_path, task, keys, advice):
    with pytest.raises(elf.RunError, match=f"a device ran out of memory .*{advice}"):
        elf.train(runs.config(**keys), tmp_path, task=task, train_data=toys.blobs(), eval_data=toys.blobs(8))
    assert runs.saved(tmp_path) == ([] if task.in_training else [4])


def test_the_command_gives_the_advice_without_a_traceback(tmp_path, capsys):
    config = runs.config(task={"name": f"{__name__}:Greedy"}, data={"train": "python:tests.toys:blobs"})
    (tmp_path / "a.yaml").write_text(runs.dump_yaml(config))
    assert runs.command("train", f"--config={tmp_path}/a.yaml", f"--workdir={tmp_path}/run") == 1
    errors = capsys.readouterr().err
    assert re.search(r"Try accumulation.steps=2 \(from 8 to 4 rows .* remat in the model .* mesh.fsdp", errors)
    assert "Traceback" not in errors


class Huge(toys.Linear):
    def init(self, key, batch):
        return {"params": {"w": jnp.zeros(4), "table": jax.random.normal(key, (2**23, 2**23))}}


def test_a_state_that_cannot_fit_is_refused_and_one_that_fails_to_be_made_does_not_hang(tmp_path, monkeypatch):
    with pytest.raises(elf.RunError, match="the model is too large for the memory"):
        elf.train(runs.config(), tmp_path, task=Huge(), train_data=toys.blobs())
    monkeypatch.setattr("psutil.swap_memory", lambda: types.SimpleNamespace(total=2**62))
    with pytest.raises(elf.RunError, match="a device ran out of memory"):
        elf.train(runs.config(), tmp_path, task=Huge(), train_data=toys.blobs())


@pytest.mark.parametrize(
    "task",
    [
        {"name": "lm", "layers": 10**9},
        {"name": "lm", "pretrained": "./model"},
        {"name": "flow", "depth": 10**9},
        {"name": "classify", "model": "resnet", "depth": 10**9},
    ],
)
def test_a_model_of_a_billion_layers_is_refused_before_it_is_traced(tmp_path, monkeypatch, task):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text('{"model_type": "llama", "num_hidden_layers": 1000000000}')
    with pytest.raises(elf.ConfigError, match="layers would take too much memory"):
        runs.task_of(runs.config(task=task))
