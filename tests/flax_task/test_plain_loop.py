"""A run gives the losses, the updates and the state of the same model in a plain Flax loop."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import elf
from tests import runs, toys
from tests.flax_task import linen_models, nnx_models

STEPS, RATE = 2, 0.3
DATA = toys.blobs(8)  # Every step takes all of it, so its order does not matter.
TRAINING_KEYS = {"dropout": jax.random.key(1), "noise": jax.random.key(2)}
START = {}


def start():
    """Returns the variables that both loops start from. `init.from` names this function."""
    return START


def losses(logits, batch):
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])


def train(task, workdir, **keys):
    """Returns the loss of each step, the last evaluation's loss, and the variables."""
    optimizer = {"name": "sgd", "learning_rate": RATE, "clip": None}
    config = runs.config(steps=STEPS, optimizer=optimizer, ema=None, **keys)
    config["log"]["every"] = 1
    elf.train(config, workdir, task=task, train_data=DATA, eval_data=DATA)
    records = runs.records(workdir)
    return [record["train/loss"] for record in records], records[-1]["eval/raw/loss"], elf.load(workdir)


def names(cases, *, slow):
    """The quick tests cover each feature once. The slow ones repeat features in another form."""
    return [pytest.param(name, marks=[pytest.mark.slow] if name in slow else []) for name in cases]


def descend(params, gradients):
    return jax.tree.map(lambda value, gradient: value - RATE * gradient, params, gradients)


def assert_close(found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), found, expected)


def on_two_shards(function):
    """Calls `function(x) -> (outputs, state)` as `pmap` would on two devices."""
    outputs, state = jax.vmap(function, axis_name="batch")(DATA["x"].reshape(2, 4, 4))
    return outputs.reshape(8, 3), jax.tree.map(lambda shards: shards[0], state)


@dataclasses.dataclass
class Linen:
    model: nn.Module
    call: Callable = lambda model, x, train: model(x)
    """How a plain loop calls it."""
    for_evaluation: nn.Module | None = None
    evaluation_keys: tuple[str, ...] = ()
    is_sharded: bool = False
    needs_call: bool = False


def with_flag(model, x, train):
    return model(x, train)


def with_keyword(model, x, train):
    return model(x, train=train)


def noisy(model):
    return Linen(model, evaluation_keys=("noise",))


LINEN = {
    "stream under scan": noisy(linen_models.StreamUnderScan(splits_noise=True)),
    "shared stream under scan": noisy(linen_models.StreamUnderScan(splits_noise=False)),
    "remat": Linen(nn.remat(linen_models.Dropping, static_argnums=(2,))(), with_flag),
    "jit": Linen(nn.jit(linen_models.Dropping, static_argnames="train")(), with_keyword),
    "axis_name": Linen(linen_models.Synchronized(), with_flag, is_sharded=True),
    "spectral norm": Linen(linen_models.Spectral(), with_flag),
    "mode field": Linen(linen_models.ModeField(training=True), for_evaluation=linen_models.ModeField(training=False)),
    "own mode field": Linen(
        linen_models.OwnModeField(noisy=True),
        lambda model, x, train: model.clone(noisy=train, parent=model.scope)(x),
        needs_call=True,
    ),
    "mode from keys": Linen(linen_models.ModeFromKeys()),
    "own conventions": Linen(
        linen_models.OwnConventions(),
        lambda model, x, train: model.predict(features=x, mode="fit" if train else "test"),
        needs_call=True,
    ),
}


def plain_linen_loop(case):
    """Returns the first variables, and then what `train` returns."""

    def run(function):
        return on_two_shards(function) if case.is_sharded else function(DATA["x"])

    def loss(params, state, train):
        model = case.model if train else case.for_evaluation or case.model
        options = {
            "rngs": TRAINING_KEYS if train else {name: TRAINING_KEYS[name] for name in case.evaluation_keys},
            "mutable": list(state) if train else [],
            "method": lambda model, x: case.call(model, x, train),
        }
        logits, state = run(lambda x: model.apply({"params": params, **state}, x, **options))
        return losses(logits, DATA).mean(), state

    keys = {"params": jax.random.key(0), **TRAINING_KEYS}
    init = jax.jit(lambda: run(lambda x: case.model.init_with_output(keys, x, True, method=case.call))[1])
    step = jax.jit(jax.value_and_grad(loss, has_aux=True), static_argnums=2)
    first, values = init(), []
    params, state = first["params"], {name: tree for name, tree in first.items() if name != "params"}
    for _ in range(STEPS):
        (value, state), gradients = step(params, state, True)
        params = descend(params, gradients)
        values.append(value)
    return first, (values, jax.jit(loss, static_argnums=2)(params, state, False)[0], {"params": params, **state})


@pytest.mark.parametrize("name", names(LINEN, slow=["shared stream under scan", "jit", "own mode field"]))
def test_a_linen_model_trains_and_evaluates_as_in_a_plain_loop(tmp_path, name):
    case = LINEN[name]
    first, expected = plain_linen_loop(case)
    START.clear()
    START.update(first)
    if case.needs_call:
        task = elf.FlaxTask(case.model, losses, call=lambda model, batch, train: case.call(model, batch["x"], train))
    else:
        task = elf.FlaxTask(case.model, losses, inputs="x")
    assert_close(train(task, tmp_path, init={"from": "tests.flax_task.test_plain_loop:start"}), expected)


@dataclasses.dataclass
class Nnx:
    build: Callable
    call: Callable = lambda model, x: model(x)
    to_evaluation: Callable = lambda model: model.eval()
    is_sharded: bool = False


NNX = {
    "stream under scan": Nnx(nnx_models.StreamUnderScan),
    "stream under vmap": Nnx(nnx_models.StreamUnderVmap, lambda model, x: model(x, nnx.Rngs(noise=0))),
    "remat": Nnx(nnx_models.Rematerialised),
    "axis_name": Nnx(lambda rngs: nnx_models.Dropping(rngs, axis_name="batch"), is_sharded=True),
    "spectral norm": Nnx(nnx_models.Spectral),
    "tied weights": Nnx(nnx_models.Tied),
    "own train": Nnx(nnx_models.OwnTrain),
    "mode attribute": Nnx(nnx_models.ModeAttribute, to_evaluation=lambda model: model.set_attributes(training=False)),
}


def plain_nnx_loop(case, model):
    """Trains the model in place, and returns its losses in training and in evaluation."""

    def loss(params, graph, state, streams):
        def call(x):
            model = nnx.merge(graph, params, state, streams, copy=True)
            return case.call(model, x), nnx.state(model, nnx.BatchStat)

        logits, state = on_two_shards(call) if case.is_sharded else call(DATA["x"])
        return losses(logits, DATA).mean(), state

    step, values = jax.jit(jax.value_and_grad(loss, has_aux=True)), []
    model.train()
    for _ in range(STEPS):
        graph, params, state, streams = nnx.split(model, nnx.Param, nnx.BatchStat, ...)
        (value, state), gradients = step(params, graph, state, streams)
        nnx.update(model, descend(params, gradients), state)
        values.append(value)
    case.to_evaluation(model)
    graph, params, state, streams = nnx.split(model, nnx.Param, nnx.BatchStat, ...)
    return values, jax.jit(loss)(params, graph, state, streams)[0]


@pytest.mark.parametrize("name", names(NNX, slow=["stream under scan", "remat", "axis_name", "tied weights"]))
def test_an_nnx_model_trains_and_evaluates_as_in_a_plain_loop(tmp_path, capsys, name):
    case = NNX[name]
    model, plain = case.build(nnx.Rngs(0)), case.build(nnx.Rngs(0))
    task = elf.FlaxTask(model, losses, inputs="x")
    *found, variables = train(task, tmp_path)
    assert_close(tuple(found), plain_nnx_loop(case, plain))
    assert ("A loop with nnx.grad would store" in capsys.readouterr().out) == (name == "spectral norm")
    for tree in variables.values():
        nnx.update(model, tree)
    assert_close(*(nnx.to_pure_dict(nnx.state(m, (nnx.Param, nnx.BatchStat))) for m in (model, plain)))
