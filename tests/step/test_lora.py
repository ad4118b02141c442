import jax
import jax.numpy as jnp
import numpy as np
import pytest

import elf
from tests import models, runs, toys

TASKS = {"linen": toys.linen_task, "nnx": toys.nnx_task}


def config(base=None, **keys):
    settings = {"lora": {"rank": 2, "alpha": 6}, "optimizer": {"learning_rate": 0.05}, "steps": 6}
    return runs.config(**settings | ({"init": {"from": str(base)}} if base else {}) | keys)


def train(settings, workdir, stop=None, library="linen"):
    return runs.train(settings, workdir, stop, TASKS[library](), toys.blobs())


def params(workdir, weights="raw"):
    return runs.flatten(elf.load(workdir, weights=weights)["params"])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("base")
    train(runs.config(ema=None), workdir)
    return workdir


@pytest.mark.parametrize("library", TASKS)
def test_only_adapters_and_chosen_parameters_train_and_a_resume_is_exact(base, tmp_path, library):
    lora = {"rank": 2, "alpha": 6, "train": {"glob": "head/*"}}
    settings, before = config(base, lora=lora), params(base)
    if library == "linen":
        train(settings, tmp_path / "run", 3)
    state = train(settings, tmp_path / "run", library=library)
    assert library == "nnx" or runs.bits(train(settings, tmp_path / "calm")) == runs.bits(state)

    raw, ema, held = params(tmp_path / "run"), params(tmp_path / "run", "ema"), runs.flatten(state.params)
    assert held.keys() - before.keys() == {"hidden/kernel/lora_a", "hidden/kernel/lora_b"}
    assert runs.bits(held["hidden/kernel"]) == runs.bits(before["hidden/kernel"])
    change = 3 * held["hidden/kernel/lora_a"] @ held["hidden/kernel/lora_b"]
    np.testing.assert_allclose(raw["hidden/kernel"], before["hidden/kernel"] + change, atol=1e-6)
    for found in (raw, ema):
        assert found.keys() == before.keys()
        moved = {name for name in before if (found[name] != before[name]).any()}
        assert moved == {"hidden/kernel", "head/kernel", "head/bias"}
    assert (raw["hidden/kernel"] != ema["hidden/kernel"]).any()


class Matrix(elf.Task):
    def init(self, key, batch):
        return {"params": {"kernel": jnp.ones((4, 3))}}

    def loss(self, variables, batch, context):
        return elf.Output(((batch["x"] @ variables["params"]["kernel"]) ** 2).sum(-1))


def test_the_steps_are_those_of_the_formula_and_rules_choose_among_the_factors(tmp_path):
    x = np.random.default_rng(0).normal(size=(8, 4)).astype("f")
    rates = [{"glob": "*/lora_b", "value": 0.004}, {"value": 0.001}]
    optimizer = {"name": "sgd", "momentum": 0, "learning_rate": rates, "clip": None}
    settings = config(optimizer=optimizer | {"weight_decay": 0}, ema=None)
    first = runs.flatten(runs.train(settings, tmp_path, 1, Matrix(), {"x": x}).params)
    last = runs.flatten(runs.train(settings, tmp_path, None, Matrix(), {"x": x}).params)

    gradients = jax.jit(jax.grad(lambda a, b: ((x @ (1 + 3 * a @ b)) ** 2).sum(-1).mean(), (0, 1)))
    a, b = first["kernel/lora_a"], np.zeros((2, 3), "f")  # While B is zero, A has no gradient.
    for _ in range(6):
        for_a, for_b = gradients(a, b)
        a, b = a - 0.001 * for_a, b - 0.004 * for_b
    np.testing.assert_allclose(last["kernel/lora_a"], a, atol=1e-6)
    np.testing.assert_allclose(last["kernel/lora_b"], b, atol=1e-6)


@pytest.mark.slow
def test_a_scanned_sharded_model_has_an_adapter_for_each_layer_and_is_the_same_run(tmp_path):
    def run(name, mesh):
        task = elf.FlaxTask(
            models.LinenTransformer(True, True), lambda y, batch: elf.Output(y[:, 0, 0] ** 2), inputs="ids"
        )
        ids = np.random.default_rng(0).integers(30, size=(16, 5))
        settings = config(mesh=mesh, optimizer={"name": "sgd", "learning_rate": 0.01})
        return runs.flatten(elf.train(settings, tmp_path / name, task=task, train_data={"ids": ids}).params)

    alone, sharded = run("alone", {"data": 1}), run("sharded", {"data": 2, "fsdp": 2})
    shapes = {name: array.shape for name, array in alone.items()}
    for weight in ("block/attention/query/kernel", "block/attention/out/kernel"):
        assert (shapes[f"{weight}/lora_a"], shapes[f"{weight}/lora_b"]) == ((3, 12, 2), (3, 2, 12))
    assert shapes["mixer/kernel/lora_a"] == (3 * 12, 2) and abs(alone["mixer/kernel/lora_b"]).max() > 0
    for name in alone:
        np.testing.assert_allclose(sharded[name], alone[name], atol=1e-5, err_msg=name)


@pytest.mark.slow
def test_muon_bfloat16_accumulation_and_the_posthoc_ema_work_with_adapters(base, tmp_path):
    keys = {"optimizer": {"name": "muon"}, "precision": "bfloat16", "accumulation": {"steps": 2, "mode": "fused"}}
    train(config(base, steps=20, ema={"posthoc_every": 2}, **keys), tmp_path)
    before, averaged = params(base), params(tmp_path, "posthoc:0.1")
    assert {name for name in before if (averaged[name] != before[name]).any()} == {"hidden/kernel"}


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"params": {"glob": "hiden/*"}}, "lora.params.glob: 'hiden/.' matches no parameter"),
        ({"params": {"glob": "hidden/*"}}, "only a matrix can have an adapter, and this selects hidden/bias"),
        ({"train": {"glob": "*"}}, "so there is no adapter"),
        ({"rank": 0}, "lora.rank"),
    ],
)
def test_a_mistake_is_named(tmp_path, lora, message):
    with pytest.raises(elf.ConfigError, match=message):
        train(config(lora=lora), tmp_path)


def test_a_resume_with_other_adapters_is_refused(tmp_path):
    train(config(), tmp_path, 1)
    for lora in (None, {"rank": 3, "alpha": 6}):
        with pytest.raises(elf.ConfigError, match="does not fit this config's `lora`"):
            train(config(lora=lora), tmp_path)


def test_a_layer_that_lora_would_freeze_at_random_values_is_refused_unless_that_is_meant(base, tmp_path):
    head = {"glob": "head/*"}
    skipping = config(init={"from": str(base), "skip": head})
    with pytest.raises(elf.ConfigError, match=r"lora\.train: no trained weights fill head/bias, head/kernel"):
        train(skipping, tmp_path, 1)
    assert train(skipping | {"optimizer": {"freeze": head}}, tmp_path, 1).step == 1
