"""Neither accumulation nor padding changes a loss that mixes rows, and any other loss is left as it is."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

import elf
from tests import runs, toys
from tests.cluster import pod

ACCUMULATING = runs.config(steps=1, batch_size=32, accumulation={"steps": 4}, ema=None)


class Embedding(toys.Linear):
    """`score(z, batch, context)` gives the losses from the rows' embeddings."""

    def __init__(self, score, start=1.0, row_group=1):
        super().__init__(start)
        self.score, self.row_group = score, row_group

    def loss(self, variables, batch, context):
        z = context.in_parts(lambda x: x * variables["params"]["w"], batch["x"])
        return elf.Output(self.score(z, batch, context))

    def predict(self, variables, batch, context):
        return {"loss": self.loss(variables, batch, context).loss}


def contrastive(z, batch=None, context=None):
    return optax.softmax_cross_entropy_with_integer_labels(z @ z.T, jnp.arange(len(z)))


def masked_contrastive(z, batch, context):
    logits = jnp.where(context.mask, z @ z.T, -1e9)
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(z)))


def hardest_negative(z, batch, context):
    return jnp.where(jnp.eye(len(z)), -1e9, z @ z.T).max(axis=1)


def variance(z, batch, context):
    return jnp.full(len(z), z.var(axis=0).sum())


def mean_for_every_row(z, batch, context):
    return jnp.full(len(z), (z**2).mean())


def mixup(z, batch, context):
    return ((0.7 * z + 0.3 * z[::-1] if context.train else z) ** 2).sum(axis=1)


def noisy(z, batch, context):
    return (z + jax.random.normal(context.key, z.shape)) ** 2


def pairs(z, batch, context):
    return jnp.repeat((z[::2] * z[1::2]).sum(axis=1), 2)


def late(z, batch, context):
    return (z**2).sum(axis=1) + context.progress * contrastive(z)


def printing(z, batch, context):
    jax.debug.print("rows: {}", jnp.int32(len(z)))
    return contrastive(z)


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.BatchNorm(not train)(nn.Dense(4)(x))


class OwnNorm(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        mean = self.variable("batch_stats", "mean", jnp.zeros, 4)
        if train:
            mean.value = x.mean(0)
        return nn.Dense(3)(x - mean.value)


class ByHand(elf.Task):
    def init(self, key, batch):
        return Normalised().init(key, batch["x"], True)

    def loss(self, variables, batch, context):
        z, state = Normalised().apply(variables, batch["x"], context.train, mutable=["batch_stats"])
        return elf.Output(z**4, state=state)


class OnlyInTraining(elf.FlaxTask):
    def __init__(self):
        super().__init__(Normalised(), lambda z, batch: z, inputs="x")

    def loss(self, variables, batch, context):
        z = super().loss(variables, batch, context).loss
        return elf.Output(contrastive(z) if context.train else z**2)


def trained(workdir, task, **keys):
    """Returns the bits of the weights, and the last loss."""
    state = elf.train(ACCUMULATING | keys, workdir, task=task, train_data=toys.blobs())
    return runs.bits(state.params), runs.records(workdir)[-1]["train/loss"]


@pytest.mark.parametrize(
    "task",
    [
        Embedding(contrastive, start=0.0),
        Embedding(hardest_negative),
        Embedding(variance),
        Embedding(late),
        OnlyInTraining(),
    ],
    ids=["zero at first", "hardest negative", "variance", "switched on late", "beside BatchNorm"],
)
def test_a_loss_that_mixes_rows_sees_the_whole_batch(tmp_path, task, capsys):
    assert runs.mixes_rows(ACCUMULATING | {"steps": 2}, tmp_path, task, toys.blobs())
    assert "accumulation.mode is whole" in capsys.readouterr().out


def test_a_loss_that_prints_is_tried_in_silence(tmp_path, capfd):
    trained(tmp_path, Embedding(printing))
    assert {line for line in capfd.readouterr().out.splitlines() if line.startswith("rows")} == {"rows: 32"}


@pytest.mark.parametrize(
    "task",
    [
        toys.linen_task(),
        toys.nnx_task(),
        elf.FlaxTask(OwnNorm(), toys.cross_entropy, inputs="x"),
        ByHand(),
        Embedding(mean_for_every_row),
        Embedding(mixup),
        Embedding(noisy),
        Embedding(pairs, row_group=2),
    ],
    ids=["linen", "nnx", "its own norm", "BatchNorm by hand", "a mean", "mixup", "noise", "row groups"],
)
def test_any_other_loss_sees_one_micro_batch_at_a_time(tmp_path, task):
    assert not runs.mixes_rows(ACCUMULATING, tmp_path, task, toys.blobs())


class Comparing(nn.Module):
    finish: object

    @nn.compact
    def __call__(self, x):
        return self.finish(nn.Dense(4)(x))


@pytest.mark.parametrize(
    ("finish", "loss"),
    [(contrastive, lambda losses, batch: losses), (lambda z: (z, z.mean()), lambda out, batch: contrastive(out[0]))],
    ids=["rows meet in the model", "an output without rows"],
)
def test_a_model_that_cannot_be_split_is_refused_unless_a_mode_is_written(tmp_path, finish, loss):
    task = elf.FlaxTask(Comparing(finish), loss, inputs="x")
    with pytest.raises(elf.ConfigError, match=r"accumulation\.mode: .*needs all 32 rows.*set this key to fused"):
        trained(tmp_path, task)
    assert np.isfinite(trained(tmp_path, task, accumulation={"steps": 4, "mode": "fused"})[1])


def test_the_choice_gives_the_run_of_whole_also_across_a_resume_and_the_stored_config_leaves_it_open(tmp_path, capsys):
    task = Embedding(contrastive)
    expected = trained(tmp_path / "straight", task, steps=2, accumulation={"steps": 4, "mode": "whole"})
    runs.train(ACCUMULATING | {"steps": 2}, tmp_path / "resumed", 1, task, toys.blobs())
    capsys.readouterr()
    assert trained(tmp_path / "resumed", task, steps=2) == expected
    assert "accumulation.mode" not in capsys.readouterr().out
    assert runs.parse_yaml((tmp_path / "resumed/config.yaml").read_text())["accumulation"]["mode"] == "auto"


def test_accumulation_that_begins_at_a_resume_keeps_the_loss(tmp_path):
    task, unsplit = Embedding(contrastive), {"steps": 2, "accumulation": {"steps": 1}}
    runs.train(ACCUMULATING | unsplit, tmp_path / "a", 1, task, toys.blobs())
    assert trained(tmp_path / "a", task, steps=2)[1] == pytest.approx(trained(tmp_path / "b", task, **unsplit)[1])


def test_evaluation_data_is_still_checked_once_whole_has_been_chosen(tmp_path):
    rows = [{"x": np.ones(4, np.int64) * (2**40 if number == 50 else number)} for number in range(64)]
    with pytest.raises(elf.ConfigError, match="int32"):
        elf.train(ACCUMULATING, tmp_path, task=Embedding(contrastive), train_data=toys.blobs(), eval_data=rows)


def embedding():
    return Embedding(contrastive)


def held_out():
    return toys.blobs(43)


def losses_in_batches(score, w, size):
    z = held_out()["x"] * w
    return np.concatenate([score(z[start : start + size], None, None) for start in range(0, len(z), size)])


@pytest.mark.parametrize(
    ("score", "start", "keys"),
    [
        (contrastive, 1.0, {"mesh": {"data": 2, "fsdp": 2}}),
        (contrastive, 0.0, {}),
        (printing, 1.0, {}),
        (variance, 1.0, {"mesh": {"data": 4}, "accumulation": {"steps": 4}}),
    ],
    ids=["on a mesh", "weights of zero", "printing", "with accumulation"],
)
def test_the_last_batch_of_an_evaluation_is_scored_without_padding(tmp_path, score, start, keys):
    config = runs.config(steps=1, batch_size=32, **keys)
    elf.train(config, tmp_path, task=Embedding(score, start), train_data=toys.blobs(), eval_data=held_out())
    for weights in ("raw", "ema"):
        expected = losses_in_batches(score, elf.load(tmp_path, weights=weights)["params"]["w"], 32).mean()
        assert runs.records(tmp_path)[-1][f"eval/{weights}/loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_two_hosts_use_the_whole_batch_and_score_without_padding(tmp_path):
    data = {"train": "python:tests.toys:blobs", "eval": f"python:{__name__}:held_out"}
    config = ACCUMULATING | {"task": {"name": f"{__name__}:embedding"}, "data": data, "mesh": {"data": 4}}
    pod.assert_ends(pod.train(tmp_path / "run", config), 0, 0)
    expected = losses_in_batches(contrastive, elf.load(tmp_path / "run")["params"]["w"], 32).mean()
    assert runs.records(tmp_path / "run")[-1]["eval/raw/loss"] == pytest.approx(expected, rel=1e-5)


def test_the_commands_see_no_padding_either(tmp_path, capsys):
    data = {"train": "python:tests.toys:blobs", "eval": f"python:{__name__}:held_out"}
    elf.train(ACCUMULATING | {"task": {"name": f"{__name__}:embedding"}, "data": data, "mesh": {"data": 4}}, tmp_path)
    w = elf.load(tmp_path)["params"]["w"]
    capsys.readouterr()
    assert runs.command("eval", f"--workdir={tmp_path}") == 0
    score = float(capsys.readouterr().out.partition("\nraw")[2].split()[0])
    assert score == pytest.approx(losses_in_batches(contrastive, w, 32).mean(), rel=1e-4)
    predicted = elf.predict(tmp_path, held_out())["loss"]
    np.testing.assert_allclose(predicted, losses_in_batches(contrastive, w, 8), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("score", [masked_contrastive, noisy])
def test_padding_that_changes_nothing_costs_no_second_program(tmp_path, score):
    sizes = set()

    def watched(z, batch, context):
        sizes.add(len(z))
        return score(z, batch, context)

    elf.train(runs.config(steps=1), tmp_path, task=Embedding(watched), train_data=toys.blobs(), eval_data=held_out())
    assert sizes == {8}


def test_a_loss_that_mixes_rows_and_needs_a_full_batch_gives_no_padded_score(tmp_path):
    task = Embedding(lambda z, batch, context: contrastive(z.reshape(8, 4)))
    with pytest.raises(elf.ConfigError, match=r"eval\.batch_size: the padding of the last batch changes"):
        elf.train(runs.config(steps=1), tmp_path, task=task, train_data=toys.blobs(), eval_data=held_out())
