import shutil

import jax
import numpy as np
import optax
import pytest

import elf
from elf.config.imports import keywords
from elf.config.schema import Timeline, validate
from elf.optim.config import DECAY_NAMES, OptimizerConfig, catalogue
from elf.optim.optimizer import make_optimizer, slot_names
from elf.selectors import describe_parameters
from tests import runs, toys
from tests.optim.stepping import first_update, run

RNG = np.random.default_rng(0)
PARAMS, *GRADIENTS = (
    {"kernel": RNG.normal(size=(4, 3)).astype("f"), "bias": RNG.normal(size=3).astype("f")} for _ in range(4)
)
NAMES = sorted(catalogue().keys() - {"muon"})
NEEDS = {"noisy_sgd": {"key": 0}}


def assert_close(found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6), found, expected)


def run_together(transformations):
    """The parameters that each ends with. They are the parts of one update, so that it is compiled only once."""
    update = jax.jit(lambda *arguments: [tx.update(*own) for tx, *own in zip(transformations, *arguments, strict=True)])
    params = [PARAMS] * len(transformations)
    states = jax.jit(lambda: [tx.init(PARAMS) for tx in transformations])()
    for grads in GRADIENTS:
        updates, states = map(list, zip(*update([grads] * len(params), states, params), strict=True))
        params = jax.tree.map(np.add, params, updates)
    return params


@pytest.mark.parametrize("name", NAMES)
def test_each_optimizer_equals_optaxs_own_and_its_decay_works(name):
    factory, options = getattr(optax, name, None) or getattr(optax.contrib, name), NEEDS.get(name, {})
    no_decay = {key: 0.0 for key in DECAY_NAMES if key in keywords(factory)}
    section = {"name": name, "learning_rate": 0.1, "clip": None, **options}
    plain, decayed = (elf.optim.build(section | {"weight_decay": decay}, PARAMS, total_steps=3) for decay in (0, 2))
    found, with_decay, expected = run_together([plain, decayed, factory(learning_rate=0.1, **no_decay, **options)])
    assert_close(found, expected)
    assert runs.bits(with_decay) != runs.bits(found)


class Bowl(toys.Linear):
    def loss(self, variables, batch, context):
        return elf.Output(((batch["x"] - variables["params"]["w"]) ** 2).sum(-1))


@pytest.mark.parametrize("name", NAMES)
def test_each_array_of_an_optimizers_state_is_stored_under_a_name_of_its_own(name):
    section = validate(OptimizerConfig, {"name": name, **NEEDS.get(name, {})})
    optimizer = make_optimizer(section, PARAMS, describe_parameters(PARAMS, None), Timeline(3))
    state = jax.eval_shape(optimizer.transformation().init, PARAMS)
    names = jax.tree.leaves(slot_names(state, optimizer.grouping.groups))
    assert len(set(names)) == len(jax.tree.leaves(state))


LAYOUTS = {
    "no state": "sgd",
    "moments and a count": "adamw",
    "factored moments": "adafactor",
    "a list for each parameter": pytest.param("sm3", marks=pytest.mark.slow),
    "a random key": pytest.param("noisy_sgd", marks=pytest.mark.slow),
    "a copy of the weights, and shared numbers": pytest.param("prodigy", marks=pytest.mark.slow),
    "a flag": pytest.param("dog", marks=pytest.mark.slow),
}


@pytest.mark.parametrize("name", LAYOUTS.values(), ids=LAYOUTS.keys())
def test_each_layout_of_state_lowers_a_loss_and_resumes_to_the_same_bits(tmp_path, capsys, name):
    config = runs.config(steps=200, optimizer={"name": name, **NEEDS.get(name, {})}, ema=None)
    config |= {"log": config["log"] | {"every": 100}, "checkpoint": {"every": 100}}
    given = {"task": Bowl(start=0.5), "train_data": {"x": np.ones((8, 2))}}
    straight = elf.train(config, tmp_path, **given)
    first, last = runs.records(tmp_path)
    assert last["train/loss"] < first["train/loss"] < 0.5

    shutil.rmtree(tmp_path / "checkpoints/200")  # The run is now as a crash before its last save would leave it.
    capsys.readouterr()
    assert runs.bits(elf.train(config, tmp_path, **given)) == runs.bits(straight)
    assert "Resuming from step 100." in capsys.readouterr().out


def halved(learning_rate, factor: float = 0.5):
    return optax.scale(-factor * learning_rate)


def test_a_users_optimizer_gets_its_options_with_rules_and_weight_decay():
    section = {"name": "tests.optim.test_optimizers:halved", "weight_decay": 1}
    section["factor"] = [{"role": "bias", "value": 2}, {"value": 3}]
    assert_close(
        first_update(section, PARAMS), {"bias": -2 * (1 + PARAMS["bias"]), "kernel": -3 * (1 + PARAMS["kernel"])}
    )


def test_update_takes_the_step_or_counts_for_itself():
    section = {"name": "sgd", "clip": None, "learning_rate": {"schedule": "linear", "base": 1}}
    tx = elf.optim.build(section, [0.0], total_steps=4)
    assert run(tx, [0.0], [[1.0]] * 3) == [[-1], [-1.75], [-2.25]]
    assert tx.update([1.0], tx.init([0.0]), [0.0], step=3)[0] == [-0.25]


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"name": "adamww"}, "optimizer.name: .*Did you mean 'adamw'"),
        ({"name": "lbfgs"}, "needs the loss"),
        ({"name": "schedule_free_adamw"}, "other weights"),
        ({"name": "sgd", "momentun": 0.9}, "optimizer.momentun: .*Did you mean 'momentum'"),
        ({"name": "muon", "ns_step": 3}, "Did you mean 'ns_steps'"),
        ({"learning_rte": 1}, "Did you mean 'learning_rate'"),
        ({"mask": "x"}, "Give `weight_decay` rules"),
        ({"b1": 1.0}, "optimizer.b1: 1.0 is not valid"),
        ({"learning_rate": -1}, "at least 0"),
        ({"learning_rate": {"schedule": "cosin", "base": 1}}, "learning_rate.schedule: .*Did you mean 'cosine'"),
        ({"learning_rate": {"schedule": "cosine", "base": 1, "end": 2}}, r"`end` \(2.0\) is above `base`"),
        ({"clip": {"method": "global"}}, "clip.method: .*Did you mean 'global_norm'"),
        ({"weight_decay": [{"globs": "bias", "value": 0}]}, "weight_decay.0.globs: .*Did you mean 'glob'"),
        ({"freeze": {"glob": "kernal"}}, "freeze.glob: .*Did you mean 'kernel'"),
        ({"freeze": "kernel"}, "expected a selector"),
        ({"freeze": {"glob": "*"}}, "no parameter is left to train"),
        ({"freeze": {"ndim": 5}}, "nothing would be frozen"),
        ({"modifiers": [{"name": "layerdecay"}]}, "Did you mean 'layer_decay'"),
    ],
)
def test_a_mistake_is_an_error_with_the_nearest_valid_name(section, message):
    with pytest.raises(elf.ConfigError, match=message):
        elf.optim.build(section, PARAMS, total_steps=10)


def pooling_matrices(learning_rate):
    """It takes a matrix's first axis for the examples, as an optimizer for differential privacy does."""
    pool = optax.stateless_with_tree_map(lambda gradient, _: gradient.mean(0) if gradient.ndim > 1 else gradient)
    return optax.chain(pool, optax.sgd(learning_rate))


def test_an_update_of_another_shape_than_its_parameter_is_refused():
    section = {"name": f"{__name__}:pooling_matrices"}
    vectors = {"a": np.ones(3)}
    elf.optim.build(section, vectors, total_steps=1)
    with pytest.raises(elf.ConfigError, match=r"optimizer\.name: .* other shapes .*\(3,\) for b \(2, 3\)"):
        elf.optim.build(section, vectors | {"b": np.ones((2, 3))}, total_steps=1)
