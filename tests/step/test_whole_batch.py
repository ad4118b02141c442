"""`accumulation.mode: whole`, in which the loss sees all rows and the model one micro-batch at a time."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import elf
from tests import runs, toys

WHOLE = {"steps": 8, "mode": "whole"}
SGD = {"name": "sgd", "learning_rate": 0.5, "clip": None}
rng = np.random.default_rng(0)
PAIRS = {"a": rng.normal(size=(100, 4)).astype(np.float32), "b": rng.normal(size=(100, 4)).astype(np.float32)}


def contrastive(embeddings, batch=None):
    a, b = embeddings
    return optax.softmax_cross_entropy_with_integer_labels(a @ b.T, jnp.arange(len(a)))


class Towers(linen.Module):
    @linen.compact
    def __call__(self, a, b):
        return linen.Dense(3)(jnp.tanh(linen.Dense(8)(a))), linen.Dense(3)(b)


class NnxTowers(nnx.Module):
    def __init__(self):
        self.a, self.b = (nnx.Linear(4, 3, rngs=nnx.Rngs(seed)) for seed in (0, 1))

    def __call__(self, a, b):
        return self.a(a), self.b(b)


class ByHand(elf.Task):
    row_group = 2

    def init(self, key, batch):
        return {"params": {"w": jax.random.normal(key, (4, 3)), "scale": jnp.ones(())}}

    def loss(self, variables, batch, context):
        params = variables["params"]
        a, b = context.in_parts(lambda a, b: (a @ params["w"], jnp.tanh(b @ params["w"])), batch["a"], batch["b"])
        return elf.Output(contrastive((params["scale"] * a, b)), 1 + jnp.arange(len(a)))  # So the order counts.


TASKS = {
    "nnx": lambda: elf.FlaxTask(NnxTowers(), contrastive, call=lambda model, batch, _: model(batch["a"], batch["b"])),
    "by hand": ByHand,
}


def train(workdir, task, data=PAIRS, eval_data=None, **keys):
    config = runs.config(**{"steps": 3, "batch_size": 64, "optimizer": SGD} | keys)
    return elf.train(config, workdir, task=task, train_data=data, eval_data=eval_data)


@pytest.mark.parametrize(("task", "mesh"), [("nnx", {"data": 2, "fsdp": 2}), ("by hand", {"data": 4})])
def test_eight_micro_batches_equal_one_large_batch(tmp_path, task, mesh):
    held_out = {name: column[:64] for name, column in PAIRS.items()}
    large = train(tmp_path / "large", TASKS[task](), eval_data=held_out)
    split = train(tmp_path / "split", TASKS[task](), eval_data=held_out, accumulation=WHOLE, mesh=mesh)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), split.params, large.params)
    assert runs.records(tmp_path / "split")[-1] == pytest.approx(runs.records(tmp_path / "large")[-1], rel=1e-5)


def test_an_evaluation_may_have_a_batch_of_any_size(tmp_path):
    task = elf.FlaxTask(linen.Dense(1), lambda outputs, batch: outputs**2, inputs="a")
    state = train(tmp_path, task, eval_data=PAIRS, accumulation=WHOLE, eval={"batch_size": 45, "every": None})
    expected = float((task.apply({"params": state.params}, PAIRS["a"]) ** 2).mean())
    assert runs.records(tmp_path)[-1]["eval/raw/loss"] == pytest.approx(expected, rel=1e-5)


def test_batch_statistics_pass_from_each_micro_batch_to_the_next_as_in_fused(tmp_path):
    def final_state(mode):
        model = linen.Sequential([linen.Dense(3), linen.BatchNorm(use_running_average=False, momentum=0.5)])
        task = elf.FlaxTask(model, toys.cross_entropy, inputs="x")
        state = train(tmp_path / mode, task, toys.blobs(), accumulation={"steps": 4, "mode": mode})
        return state.params, state.model_state

    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), final_state("whole"), final_state("fused"))


def test_each_micro_batch_has_its_own_keys_which_the_backward_pass_uses_too(tmp_path):
    class Noise(linen.Module):
        @linen.compact
        def __call__(self, x, key):
            draws = jnp.stack([jax.random.uniform(k, (len(x),)) for k in (self.make_rng("dropout"), key)], 1)
            return draws * self.param("w", linen.initializers.ones, (2,))

    def loss(outputs, batch):
        return elf.Output(outputs.sum(1), metrics={"distinct": (outputs[:, None] == outputs).sum(1) == 1})

    task = elf.FlaxTask(Noise(), loss, inputs=("a", "key"), preprocess=lambda batch, c: batch | {"key": c.key})
    state = train(tmp_path, task, accumulation=WHOLE, steps=1)
    (record,) = runs.records(tmp_path)
    assert record["train/distinct"] == 1
    assert (1 - state.params["w"]).sum() / 0.5 == pytest.approx(record["train/loss"], rel=1e-5)


def test_in_bfloat16_the_gradients_of_the_micro_batches_are_added_in_float32(tmp_path):
    class Scaled(toys.Linear):
        def loss(self, variables, batch, context):
            return elf.Output(
                context.in_parts(lambda x: x.astype(context.dtype) * variables["params"]["w"], batch["x"])
            )

    keys = {"batch_size": 1024, "accumulation": {"steps": 1024, "mode": "whole"}, "precision": "bfloat16", "steps": 1}
    state = train(tmp_path, Scaled(), {"x": np.ones((1024, 1))}, **keys)  # In bfloat16, 256 + 1 is 256.
    assert state.params["w"][0] == -0.5


class Convolving(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.Conv(4, (3, 2), strides=(2, 1), kernel_dilation=(1, 2))(x)
        x = linen.remat(linen.Conv)(6, (3, 3), feature_group_count=2, padding="CIRCULAR")(linen.relu(x))
        x = linen.Conv(3, 2)(jnp.tanh(linen.ConvTranspose(2, (2, 2), strides=2)(x)).reshape(len(x), -1, 10))
        return x[:, 0], x[:, -1]


@pytest.mark.slow
def test_convolutions_of_every_kind_keep_their_gradients(tmp_path):
    data = {"x": rng.normal(size=(64, 6, 5, 3)).astype(np.float32)}
    task = elf.FlaxTask(Convolving(), contrastive, inputs="x")
    large = train(tmp_path / "large", task, data)
    split = train(tmp_path / "split", task, data, accumulation=WHOLE, mesh={"data": 4})
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), split.params, large.params)


class Deep(linen.Module):
    convolves: bool

    @linen.compact
    def __call__(self, x):
        for _ in range(4):
            x = jnp.tanh(linen.Conv(32, (3, 3))(x) if self.convolves else linen.Dense(32)(x))
        return (linen.Dense(8)(x.mean((1, 2))),) * 2


@pytest.mark.parametrize(("convolves", "devices"), [(False, 4), (True, 1)])
def test_the_compiled_step_needs_under_a_third_of_the_large_batchs_temporaries(tmp_path, convolves, devices):
    def compiled(accumulation):
        config = runs.config(batch_size=128, accumulation=accumulation, mesh={"data": devices})
        task = elf.FlaxTask(Deep(convolves), contrastive, inputs="x")
        step = runs.lowered(config, tmp_path, task, {"x": np.zeros((128, 16, 16, 1), np.float32)})
        return step.compile()

    whole, large = compiled(WHOLE), compiled({"steps": 1})
    assert whole.memory_analysis().temp_size_in_bytes < large.memory_analysis().temp_size_in_bytes / 3
    fast_layouts = {"b01f_01io->b01f"} if convolves else set()  # In a loop on a CPU, any other is many times slower.
    assert set(re.findall(r"dim_labels=([^,]+)", whole.as_text())) == fast_layouts


@pytest.mark.parametrize(
    ("outputs_of", "shapes"),
    [
        (lambda a, b: {"logits": a @ b.T}, r"'outputs/logits' has shape \(8, 8\) for 8 examples, and \(64, 64\)"),
        (lambda a, b: (a, b.sum()), r"'outputs/1' has shape \(\) for 8"),
        (lambda a, b: jnp.concatenate([a, b]), r"'outputs' has shape \(16, 3\) for 8"),
        (lambda a, b: a.ravel()[:8], r"'outputs' has shape \(8,\) for 8 examples, and \(8,\) for 64"),
    ],
)
def test_outputs_without_one_row_per_example_are_refused(tmp_path, outputs_of, shapes):
    def call(model, batch, train):
        return outputs_of(*model(batch["a"], batch["b"]))

    task = elf.FlaxTask(Towers(), lambda outputs, batch: batch["a"], call=call)
    with pytest.raises(elf.ConfigError, match=f"accumulation.mode: .* one row per example. The output {shapes}"):
        train(tmp_path, task, accumulation=WHOLE)


def test_in_parts_refuses_an_argument_without_rows(tmp_path):
    class PassesWeights(toys.Linear):
        def loss(self, variables, batch, context):
            return elf.Output(context.in_parts(jnp.dot, batch["x"], variables["params"]["w"]))

    with pytest.raises(elf.ConfigError, match=r"one row for each of the batch's 64 examples, .*\(4,\)"):
        train(tmp_path, PassesWeights(), toys.blobs(), accumulation=WHOLE)


def test_a_loss_that_never_splits_its_work_gets_a_warning(tmp_path):
    with pytest.warns(elf.ElfWarning, match="never calls `context.in_parts`"):
        runs.job(runs.config(accumulation=WHOLE), tmp_path, toys.Linear(), toys.blobs())
