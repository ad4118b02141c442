import jax
import jax.numpy as jnp
import numpy as np
import pytest

import elf
from tests import runs, toys

TRAIN = {"x": np.ones((8, 1))}


class Counting(toys.Linear):
    def loss(self, variables, batch, context):
        x = batch["x"][:, 0]
        metrics = {
            "x": x,
            "rows": elf.metrics.Sum(jnp.ones(len(x), int)),
            "noise": jax.vmap(jax.random.uniform)(context.row_keys),
        }
        return elf.Output(super().loss(variables, batch, context).loss, batch.get("weight"), metrics=metrics)


@pytest.mark.slow
def test_a_ragged_evaluation_counts_every_example_once_on_any_devices(tmp_path):
    rng = np.random.default_rng(0)
    data = {"x": rng.normal(size=(297, 1)), "weight": rng.uniform(size=297)}
    mean, noises = np.average(data["x"][:, 0], weights=data["weight"]), []
    for devices, batch_size in [(1, 128), (4, 7), (4, 1000)]:
        workdir = tmp_path / f"{devices}-{batch_size}"
        config = runs.config(mesh={"data": devices}, eval={"batch_size": batch_size, "every": None})
        state = elf.train(config, workdir, task=Counting(start=1.0), train_data=TRAIN, eval_data=data)
        record = runs.records(workdir)[-1]
        assert record["eval/examples"] == record["eval/raw/rows"] == record["eval/ema/rows"] == 297
        assert record["eval/raw/x"] == pytest.approx(mean, rel=1e-5)
        assert record["eval/raw/loss"] == pytest.approx(mean * state.params["w"].item(), rel=1e-5)
        assert record["eval/ema/loss"] == pytest.approx(mean * state.ema_params["ema"]["w"].item(), rel=1e-5)
        noises.append(record["eval/raw/noise"])
    assert noises == pytest.approx([noises[0]] * 3, rel=1e-5)


def test_an_evaluation_with_no_weight_at_all_is_null_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="none has any weight"):
        elf.train(runs.config(), tmp_path, task=Counting(), train_data=TRAIN, eval_data=TRAIN | {"weight": np.zeros(8)})
    assert runs.records(tmp_path)[-1]["eval/raw/loss"] is None


def test_named_sets_a_limit_and_a_choice_of_weights(tmp_path):
    sources = {"all": "python:tests.toys:blobs", "few": "python:tests.toys:blobs[:5]"}
    config = runs.config(data={"eval": sources}, eval={"every": "50%", "max_examples": 20, "weights": "ema"})
    elf.train(config, tmp_path, task=Counting(), train_data=toys.blobs())
    log = runs.records(tmp_path)
    assert [(r["step"], r["eval_all/examples"], r["eval_few/ema/rows"]) for r in log] == [(2, 20, 5), (4, 20, 5)]
    assert not any("raw" in name for name in log[-1])


class Hooks(toys.Linear):
    def summarize(self, means):
        return {"double": 2 * means["loss"]}

    def evaluate(self, variables, batches, key):
        words = [word for batch in batches for word in batch["word"]]
        return {"w": variables["params"]["w"][0], "words": " ".join(words)}


def test_the_tasks_own_scores_see_the_whole_set_with_its_text(tmp_path):
    data = {"x": np.ones((10, 1)), "word": list("abcdefghij")}
    config = runs.config(eval={"every": None, "task_every": 3})
    state = elf.train(config, tmp_path, task=Hooks(start=1.0), train_data=data, eval_data=data)
    third, last = runs.records(tmp_path)
    assert sorted(third) == ["eval/ema/w", "eval/ema/words", "eval/raw/w", "eval/raw/words", "step"]
    assert (last["eval/raw/words"], last["eval/ema/w"]) == ("a b c d e f g h i j", state.ema_params["ema"]["w"][0])
    assert (last["train/double"], last["eval/raw/double"]) == (2 * last["train/loss"], 2 * last["eval/raw/loss"])


def test_evaluation_data_that_does_not_fit_fails_before_any_training(tmp_path):
    with pytest.raises(elf.ConfigError, match="no input 'x'") as caught:
        elf.train(runs.config(), tmp_path, task=toys.linen_task(), train_data=toys.blobs(), eval_data={"y": np.ones(4)})
    assert "a batch of eval" in caught.value.__notes__[-1]
    assert not list(tmp_path.iterdir())
