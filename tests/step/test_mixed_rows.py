"""Accumulation and padding change a loss that mixes rows. That gets a warning, and no other loss does."""

import jax
import jax.numpy as jnp
import optax
import pytest

import elf
from tests import runs, toys

ACCUMULATING = runs.config(steps=1, batch_size=32, accumulation={"steps": 4})


class Embedding(toys.Linear):
    """`score(z, batch, context)` gives the losses from the rows' embeddings."""

    def __init__(self, score, start=1.0, row_group=1):
        super().__init__(start)
        self.score, self.row_group = score, row_group

    def loss(self, variables, batch, context):
        return elf.Output(self.score(batch["x"] * variables["params"]["w"], batch, context))


def contrastive(z, batch, context):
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


@pytest.mark.parametrize(
    "task",
    [Embedding(contrastive), Embedding(contrastive, start=0.0), Embedding(hardest_negative), Embedding(variance)],
    ids=["contrastive", "zero at first", "hardest negative", "variance"],
)
def test_accumulating_a_loss_that_mixes_rows_gets_a_warning(tmp_path, task):
    with pytest.warns(UserWarning, match="accumulation.steps=4, each call sees only 8 of the batch's 32 rows"):
        elf.train(ACCUMULATING, tmp_path, task=task, train_data=toys.blobs())


@pytest.mark.parametrize(
    "task",
    [
        toys.linen_task(),
        toys.nnx_task(),
        Embedding(mean_for_every_row),
        Embedding(mixup),
        Embedding(noisy),
        Embedding(pairs, row_group=2),
    ],
    ids=["linen with BatchNorm and dropout", "nnx with them", "a mean", "mixup", "noise", "row groups"],
)
def test_accumulating_any_other_loss_raises_no_alarm(tmp_path, task):
    assert elf.train(ACCUMULATING, tmp_path, task=task, train_data=toys.blobs()).step == 1


def test_accumulation_that_begins_at_a_resume_gets_the_warning(tmp_path):
    config, given = ACCUMULATING | {"steps": 2}, {"task": Embedding(contrastive), "train_data": toys.blobs()}
    runs.train(config | {"accumulation": {"steps": 1}}, tmp_path, 1, **given)
    with pytest.warns(UserWarning, match="depends on the other rows"):
        elf.train(config, tmp_path, **given)


def evaluate(workdir, task, examples):
    config = runs.config(steps=2, eval={"every": 1}, ema=None)
    elf.train(config, workdir, task=task, train_data=toys.blobs(), eval_data=toys.blobs(examples))
    return runs.records(workdir)[-1]["eval/examples"]


def test_padding_that_changes_an_evaluation_gets_one_warning(tmp_path):
    with pytest.warns(UserWarning, match="padding of the last batch changes the scores in eval/") as caught:
        evaluate(tmp_path, Embedding(contrastive), 11)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("task", "examples"),
    [(Embedding(masked_contrastive), 11), (Embedding(contrastive), 16), (toys.linen_task(), 11)],
    ids=["masked", "no padding", "BatchNorm"],
)
def test_padding_that_changes_nothing_raises_no_alarm(tmp_path, task, examples):
    assert evaluate(tmp_path, task, examples) == examples
