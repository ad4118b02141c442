import jax
import numpy as np
import optax
import pytest

import elf
from tests import runs
from tests.models import LAYERS, LinenTransformer, transformer
from tests.optim.stepping import first_update, run


def noise(shapes, seed=0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: rng.normal(size=x.shape).astype(np.float32), shapes)


def test_with_optaxs_settings_it_equals_optaxs_muon():
    shapes = {"wide": np.ones((3, 8)), "tall": np.ones((8, 3)), "conv": np.ones((2, 3, 4)), "bias": np.ones(3)}
    params, *gradients = (noise(shapes, seed) for seed in range(6))
    section = {"name": "muon", "matrices": {"ndim": 2}, "scale": "width", "adam_nesterov": True}
    ours = elf.optim.build(section | {"learning_rate": 0.1, "weight_decay": 0.2, "clip": None}, params, total_steps=5)
    theirs = optax.contrib.muon(0.1, weight_decay=0.2, adam_weight_decay=0.2)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5),
        run(ours, params, gradients),
        run(theirs, params, gradients),
    )


def newton_schulz(matrix):
    u, singular, vt = np.linalg.svd(matrix.astype(np.float64), full_matrices=False)
    s = singular / np.linalg.norm(singular)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return u * s @ vt


MATRICES = {
    "mixer/kernel": (36, 12),
    "block/subnet/kernel": (12, 20),
    "block/adaln_modulation/kernel": (20, 12),
    **{f"block/attention/{name}/kernel": (12, 12) for name in ("query", "key", "value", "out")},
}


@pytest.mark.parametrize(
    ("library", "scanned", "bias", "with_owners"),
    [
        ("linen", True, True, False),
        ("linen", True, False, True),
        ("linen", False, False, True),
        ("nnx", False, True, True),
        ("nnx", True, False, True),
    ],
)
def test_each_hidden_matrix_of_a_transformer_is_orthogonalised_and_nothing_else(library, scanned, bias, with_owners):
    task, shapes = transformer(library, scanned=scanned, bias=bias)
    shapes = {name: layer for name, layer in shapes.items() if name != "smoother"}
    grads, owners = noise(shapes), task.owners() if with_owners else None
    updates = runs.flatten(jax.jit(lambda g: first_update({"name": "muon"}, g, g, owners=owners))(grads))
    for name, grad in runs.flatten(grads).items():
        expected = np.sign(grad)  # Adam's first step
        if name in MATRICES:
            stack = grad.reshape(-1, *MATRICES[name])
            assert len(stack) == (LAYERS if scanned and name.startswith("block") else 1)
            expected = 0.2 * np.sqrt(max(MATRICES[name])) * np.stack([newton_schulz(matrix) for matrix in stack])
        np.testing.assert_allclose(-updates[name], expected.reshape(grad.shape), atol=1e-3, err_msg=name)


@pytest.mark.slow
def test_a_run_shows_its_routing_and_keeps_a_depthwise_convolution_out(tmp_path, capsys):
    task = elf.FlaxTask(LinenTransformer(scanned=True, bias=False), lambda out, batch: out**2, inputs="ids")
    config = runs.config(optimizer={"name": "muon"}, precision="bfloat16", steps=2, log={"every": 1})
    elf.train(config, tmp_path, task=task, train_data={"ids": np.arange(40).reshape(8, 5) % 30})
    rows = {line.split()[1]: line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")}
    assert "(as 3 of 12x12)" in rows["block/attention/query/kernel"]
    assert not any("(as" in rows[name] for name in ("smoother/kernel", "lookup/embedding", "lm_head/kernel"))
    first, second = runs.records(tmp_path)
    assert second["train/loss"] < first["train/loss"]


@pytest.mark.parametrize(
    ("options", "low", "high"),
    [({}, 0.68, 1.14), ({"coefficients": "polar_express"}, 0.85, 1.15), ({"ns_dtype": "bfloat16"}, 0.65, 1.2)],
)
def test_singular_values_land_where_the_coefficients_promise(options, low, high):
    singular = np.geomspace(0.02, 1, 8)
    left, right = (np.linalg.qr(noise(np.ones((size, 8)), size))[0] for size in (8, 32))
    grads = {"kernel": (left * singular @ right.T).astype(np.float32)}
    update = first_update({"name": "muon", "scale": "width", **options}, grads, grads)["kernel"]
    found = np.linalg.svd(update, compute_uv=False) / 2  # sqrt(32 / 8)
    assert low < found.min() < found.max() < high


def test_no_option_is_ignored():
    params, *gradients = (noise({"kernel": np.ones((3, 4)), "bias": np.ones(4)}, seed) for seed in range(3))
    changes = {"weight_decay": {"kernel", "bias"}, "momentum": {"kernel"}} | {
        key: {"bias"} for key in ("b1", "b2", "eps")
    }
    plain, *others = (
        run(elf.optim.build({"name": "muon", **more}, params, total_steps=2), params, gradients)[-1]
        for more in ({}, *({option: 0.5} for option in changes))
    )
    found = [{name for name in params if (plain[name] != other[name]).any()} for other in others]
    assert found == list(changes.values())
