import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import core, linen, nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import elf
from tests import runs, toys
from tests.optim.stepping import first_update, run

LEAVES = st.integers(0, 2).map(lambda rank: np.ones((1,) * rank, np.float32))
TREES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, min_size=1, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner, min_size=1),
    max_leaves=10,
).map(lambda tree: {"root": tree})


def selectors(names):
    """Pairs of a selector and what it means, as a test of a name and a rank."""
    prefixes = st.sampled_from(sorted({name[:end] for name in names for end in range(4, len(name) + 1)}))
    simple = st.one_of(
        prefixes.map(lambda start: ({"glob": f"{start}*"}, lambda name, rank: name.startswith(start))),
        st.sampled_from(names).map(lambda n: ({"regex": f"{n[-1]}$"}, lambda name, rank: name[-1] == n[-1])),
        st.lists(st.integers(0, 2), min_size=1).map(lambda ranks: ({"ndim": ranks}, lambda name, rank: rank in ranks)),
    )

    def combined(inner):
        pairs = st.tuples(inner, inner)
        return st.one_of(
            inner.map(lambda a: ({"not": a[0]}, lambda *p: not a[1](*p))),
            pairs.map(lambda s: ({"any": [s[0][0], s[1][0]]}, lambda *p: s[0][1](*p) or s[1][1](*p))),
            pairs.map(lambda s: ({"any": [s[0][0]], "not": s[1][0]}, lambda *p: s[0][1](*p) and not s[1][1](*p))),
        )

    return st.recursive(simple, combined, max_leaves=3)


def draw_rules(data, ranks):
    """Rules with the values 1, 2, ..., and the value that each parameter should get."""
    rules, expected = [], {}
    for selector, test in [*data.draw(st.lists(selectors(list(ranks)), max_size=4)), ({}, lambda *_: True)]:
        if taken := [name for name, rank in ranks.items() if name not in expected and test(name, rank)]:
            expected |= dict.fromkeys(taken, len(rules) + 1)
            place = len(rules) if selector else data.draw(st.integers(0, len(rules)))
            rules.insert(place, selector | {"value": len(rules) + 1})
    return rules, expected


@settings(max_examples=25)
@given(TREES, st.data())
def test_every_parameter_gets_exactly_the_first_matching_value_of_each_option(params, data):
    ranks = {name: leaf.ndim for name, leaf in runs.flatten(params).items()}
    (rate_rules, rates), (decay_rules, decays) = draw_rules(data, ranks), draw_rules(data, ranks)
    grads = jax.tree.map(lambda p: 100 * p, params)
    updates = first_update({"learning_rate": rate_rules, "weight_decay": decay_rules}, params, grads)
    found = {name: update.item() for name, update in runs.flatten(updates).items()}
    assert found == {name: -rates[name] * (100 + decays[name]) for name in ranks}


LAYER = {"kernel": np.ones((2, 2), "f"), "bias": np.ones(2, "f")}


@pytest.mark.parametrize(
    "params",
    [
        {"a": LAYER},
        [LAYER, (LAYER,)],
        {0: LAYER, 1: LAYER},
        core.freeze({"a": LAYER}),
        {"a": {name: linen.Partitioned(x, (None,) * x.ndim) for name, x in LAYER.items()}},
        nnx.State({"a": {name: nnx.Param(x) for name, x in LAYER.items()}}),
    ],
    ids=["dict", "lists", "int keys", "FrozenDict", "boxed", "NNX"],
)
def test_no_decay_on_biases_holds_for_any_pytree(params):
    updates = first_update({"weight_decay": [{"role": "bias", "value": 0}, {"value": 1}]}, params)
    assert jax.tree.structure(updates) == jax.tree.structure(params)
    assert {(update.ndim, update.mean().item()) for update in jax.tree.leaves(updates)} == {(1, -1), (2, -2)}


def test_each_rule_has_its_own_schedule_for_betas_too():
    params, gradients = {"a": 0.0, "b": 0.0}, [{"a": 1.0, "b": 1.0}] * 3
    momentum = [{"glob": "a", "value": {"schedule": "linear", "base": 0.2, "end": 0.8}}, {"value": 0.5}]
    tx = elf.optim.build({"name": "sgd", "learning_rate": 1, "momentum": momentum, "clip": None}, params, total_steps=3)
    assert run(tx, params, gradients)[-1] == pytest.approx({"a": -(1 + 1.4 + 1.84), "b": -(1 + 1.5 + 1.75)})


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ([{"glob": "*", "value": 1}, {"glob": "bias", "value": 2}], "learning_rate.1: .*other rules take all"),
        ([{"role": "norm", "value": 1}, {"value": 2}], "learning_rate.0: .*it matches none"),
        ([{"value": 1}, {"value": 2}], "rules 0, 1 have no selector"),
        ([{"glob": "bias", "value": 1}], "no rule covers kernel"),
        ([{"glob": "bias"}], "has no `value`"),
        ([], "empty list"),
    ],
)
def test_rules_must_cover_each_parameter_and_each_rule_must_have_one(rules, message):
    with pytest.raises(elf.ConfigError, match=message):
        first_update({"learning_rate": rules}, LAYER)


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("global_norm", [0.6, 0.8]),
        ("adaptive", [1.2, 1.6]),
        ("value", [1, 1]),
        ("block_rms", np.array([3, 4]) / 12.5**0.5),
    ],
)
def test_each_clip_method_sees_only_the_loss_gradient_of_trainable_parameters(method, expected):
    params, grads = {"a": jnp.array([0.0, 2]), "frozen": 1.0}, {"a": jnp.array([3.0, 4]), "frozen": 100.0}
    section = {"clip": {"method": method}, "freeze": {"glob": "frozen"}, "weight_decay": 10}
    updates = first_update(section, params, grads)
    np.testing.assert_allclose(-updates["a"] - 10 * params["a"], expected, rtol=1e-5)
    assert updates["frozen"] == 0


@jax.custom_vjp
def without_a_gradient(x):
    return x


without_a_gradient.defvjp(lambda x: (x, None), lambda *_: pytest.fail("a frozen parameter was differentiated"))


class TwoParts(elf.Task):
    def init(self, key, batch):
        return {"params": {"backbone": jnp.ones(7), "head": jnp.zeros(())}}

    def loss(self, variables, batch, context):
        p = variables["params"]
        return elf.Output(batch["x"] * (100 * without_a_gradient(p["backbone"]).sum() + 0.5 * p["head"]))


def test_a_frozen_parameter_has_no_gradient_state_or_average_and_still_loads(tmp_path):
    optimizer = {"name": "sgd", "momentum": 0.9, "learning_rate": 1, "weight_decay": 1, "freeze": {"glob": "backbone"}}
    state = elf.train(
        runs.config(steps=1, optimizer=optimizer), tmp_path, task=TwoParts(), train_data={"x": np.ones(8)}
    )
    assert (state.params["head"], runs.records(tmp_path)[0]["train/grad_norm"]) == (-0.5, 0.5)
    assert optax.tree.size(state.opt_state) < 7 and optax.tree.size(state.ema_params) == 1
    assert elf.load(tmp_path, weights="ema")["params"]["backbone"].tolist() == [1] * 7


def test_layer_decay_scales_the_rate_down_from_the_top():
    params = {"embed": 0.0, "blocks_0": 0.0, "blocks_1": 0.0, "head": 0.0}
    modifier = {"name": "layer_decay", "rate": 0.5, "regex": r"blocks_(\d+)"}
    section = {"learning_rate": {"schedule": "linear", "base": 8}}
    assert first_update(section | {"modifiers": [modifier]}, params) == {
        "embed": -8, "blocks_0": -2, "blocks_1": -4, "head": -8
    }  # fmt: skip
    assert first_update(section | {"modifiers": [modifier | {"stem": {"glob": "embed"}}]}, params)["embed"] == -1
    with pytest.raises(elf.ConfigError, match="must capture a layer's number"):
        first_update({"modifiers": [modifier | {"regex": "blocks"}]}, params)


def by_size(options, params, *, option="learning_rate"):
    return {name: own | {option: own["learning_rate"] * (1 / params[name].size)} for name, own in options.items()}


def test_a_users_modifier_rewrites_the_options():
    modifier = {"name": "tests.optim.test_rules:by_size"}
    updates = first_update({"modifiers": [modifier], "learning_rate": {"schedule": "linear", "base": 4}}, LAYER)
    assert (updates["kernel"][0, 0], updates["bias"][0]) == (-1, -2)
    with pytest.raises(elf.ConfigError, match="Did you mean 'learning_rate'"):
        first_update({"modifiers": [modifier | {"option": "learningrate"}]}, LAYER)


def test_a_run_prints_each_group_and_logs_its_applied_values(tmp_path, capsys):
    rising = {"schedule": "linear", "base": 0.0, "end": 0.4}
    optimizer = {
        "name": "muon",
        "learning_rate": [{"glob": "head/*", "value": 0.5}, {"value": 0.25}],
        "weight_decay": [{"role": "bias", "value": 0}, {"value": rising}],
        "freeze": {"module": "flax.linen.BatchNorm"},
    }
    elf.train(runs.config(optimizer=optimizer), tmp_path, task=toys.linen_task(), train_data=toys.blobs())
    output, (record,) = capsys.readouterr().out, runs.records(tmp_path)
    assert re.search(r"hidden/kernel +\| \(4, 8\) +\| 32 +\| matrix +\| 3 \(as 4x8\)", output)
    assert "Group 3: 1 array, 32 parameters. muon: learning_rate 0.25, weight_decay linear(base=0.0, end=0.4)" in output
    assert "67 trainable, 16 frozen" in output
    applied = [record[f"group/{n}/{key}"] for n in range(4) for key in ("learning_rate", "weight_decay")]
    assert (applied, record["train/learning_rate"]) == (pytest.approx([0.5, 0, 0.5, 0.3, 0.25, 0, 0.25, 0.3]), 0.25)
