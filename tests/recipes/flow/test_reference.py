"""The flow recipe against arrays that the original ELF code made. Every input comes from those files."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import elf
from elf.recipes.flow import dialect, objective, sampling, t5
from elf.recipes.flow.network import Network
from elf.recipes.flow.objective import Draws, Split
from elf.recipes.flow.options import Options, Sampler
from elf.recipes.text.pretrained import PretrainedModel
from elf.recipes.text.tokenizers import Pretrained
from elf.rundir.warm_start import InitConfig, warm_start
from tests import runs

pytestmark = pytest.mark.reference
TINY = Network(latent=24, vocabulary=50, depth=2, width=32, heads=2, bottleneck=12, prefix=(2, 3, 4))
VARIANTS = {
    "no_w": {"prefix": (2, 0, 4)},
    "plain": {"prefix": (2, 0, 4), "self_conditioned": False},
    "no_mode": {"prefix": (2, 3, 0)},
}


def close(found, expected, tolerance=2e-5):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def below(arrays, prefix):
    return {name.removeprefix(f"{prefix}/"): a for name, a in arrays.items() if name.startswith(f"{prefix}/")}


def network_of(case):
    return TINY.clone(**next((changes for name, changes in VARIANTS.items() if name in case), {}))


def norms(tree, names):
    return [np.linalg.norm(runs.flatten(tree)[name]) for name in names]


@pytest.fixture(scope="module")
def params(reference):
    return runs.nest((name.split("/"), array) for name, array in reference("flow/params.npz").items())


@functools.partial(jax.jit, static_argnums=(0, 3))
def forward(network, params, arrays, decodes, mask=None):
    def both(bound):
        features = bound.features(*(arrays[name] for name in "zstw"), jnp.full(4, decodes), mask)
        return {"xhat": bound.latents(features), "logits": bound.logits(features)}

    made, kept = network.apply({"params": params}, method=both, capture_intermediates=True)
    layers = {
        name.removesuffix("/__call__/0").replace("/", "_"): x for name, x in runs.flatten(kept["intermediates"]).items()
    }
    return layers | made


@pytest.mark.parametrize("case", ["denoise", "decode", "masked", *VARIANTS])
def test_flow_forward_pass(reference, params, case):
    arrays = reference("flow/forward.npz")
    found = forward(
        network_of(case), params, arrays, case == "decode", arrays["key_mask"] > 0 if case == "masked" else None
    )
    assert below(arrays, case)
    for name, expected in below(arrays, case).items():
        close(found[name], expected)


def test_flow_parameters_have_the_references_names_and_shapes(params):
    z, number = jnp.zeros((1, 8, 24)), jnp.ones(1)
    own = jax.eval_shape(functools.partial(TINY.init, method="denoise"), jax.random.key(0), z, z, number, number)
    assert jax.tree.map(np.shape, own["params"]) == jax.tree.map(np.shape, params)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def loss_and_gradient(network, learns_padding, decoder_noise, params, batch, drawn):
    given, rows = batch["c"] > 0, len(batch["c"])
    x = jnp.where(((batch["drop"] > 0)[:, None] & given)[..., None], 0, batch["x"])
    split = Split(1, 0, 0) if "lam" in drawn else Split(1, 1, int(network.self_conditioned))
    draws = Draws(
        drawn.get("t", jnp.zeros(rows)),
        drawn["eps_dec" if "lam" in drawn else "eps"],
        drawn.get("b", jnp.zeros(rows)) > 0,
        drawn.get("w", jnp.ones(rows)),
        drawn.get("lam", jnp.zeros(given.shape)),
    )

    def loss(params):
        each = objective.losses(
            Options(decoder_noise_scale=decoder_noise), network, params, split, x, given, batch["ids"], draws
        )
        return jnp.average(each, weights=~given & ((batch["valid"] > 0) | learns_padding))

    return jax.value_and_grad(loss)(params)


def inputs_of(arrays):
    batch = {name: arrays[name] for name in ("x", "ids", "valid", "c", "drop") if name in arrays}
    return batch or {name: arrays[name] for name in ("t", "eps", "b", "w", "lam", "eps_dec") if name in arrays}


@pytest.mark.parametrize("branch", ["denoiser", "decoder"])
@pytest.mark.parametrize(("case", "noise"), [("uncond", 5), ("cond", 1), ("cond_no_w", 1), ("plain", 5)])
@pytest.mark.slow
def test_flow_losses_and_gradients(reference, params, case, noise, branch):
    arrays = reference("flow/losses.npz")
    batch, own = inputs_of(below(arrays, case)), below(arrays, f"{case}/{branch}")
    loss, grads = loss_and_gradient(network_of(case), case == "cond", noise, params, batch, inputs_of(own))
    close(loss, own["loss"])
    close(norms(grads, arrays["param_names"]), own["grad_norms"])
    for name, expected in below(own, "grad").items():
        close(runs.flatten(grads)[name], expected)
    if "u_w" in own:
        close(objective.scale_at(Options(), own["u_w"]), own["w"])


def translated(params, steps, **keys):
    """The optimizer that an ELF config with these keys gets."""
    config = dialect.translate({"model": "ELF-B", **keys})
    return elf.optim.build(config["optimizer"], params, total_steps=steps, multisteps=config["accumulation"]["steps"])


@pytest.mark.slow
def test_flow_whole_updates(reference, params):
    arrays = reference("flow/updates.npz")
    state = elf.TrainState.create(params=params, tx=translated(params, 4, lr=0.01, warmup_steps=2), ema_decay=0.9)
    update = jax.jit(lambda state, grads: state.apply_gradients(grads=grads))
    for step in range(4):
        own = below(arrays, str(step))
        assert bool(own["decoder_step"]) == ("lam" in own)
        loss, grads = loss_and_gradient(TINY, True, 1, jax.device_get(state.params), inputs_of(arrays), inputs_of(own))
        state = update(state, grads)
        close(loss, own["loss"], 2e-4)
        for tree, name in ((state.params, "delta_norms"), (state.ema_params["ema"], "ema_delta_norms")):
            close(norms(jax.tree.map(np.subtract, tree, params), arrays["param_names"]), own[name], 2e-4)


@pytest.mark.parametrize(
    ("case", "keys"),
    [
        ("muon", {}),
        ("adamw", {"optimizer": "adamw", "lr_schedule": "cosine", "min_lr": 0.01, "weight_decay": 0.1}),
        ("muon_accum2", {"grad_accum_steps": 2}),
    ],
)
def test_flow_optimizers(reference, case, keys):
    arrays = reference("flow/optimizer.npz")
    weights = below(arrays, "init")
    tx = translated(weights, 6 // keys.get("grad_accum_steps", 1), lr=0.1, warmup_steps=2, **keys)
    state, update = tx.init(weights), jax.jit(tx.update)
    for step in range(6):
        updates, state = update({name: each[step] for name, each in below(arrays, "grads").items()}, state, weights)
        weights = optax.apply_updates(weights, updates)
        for name, expected in below(arrays, case).items():
            close(weights[name], expected[step])


@pytest.mark.parametrize("case", ["ode", "sde", "cond_ode", "cond_sde", "no_w_ode", "plain_sde"])
@pytest.mark.slow
def test_flow_samplers(reference, params, case):
    own = below(reference("flow/sampler.npz"), case)
    sampler = Sampler(
        method=case[-3:], steps=4, gamma=own["gamma"].item(), guidance=own["g"].item(), self_guidance=own["w"].item()
    )
    noise = jnp.concatenate([own["eps0"][None], own.get("eps", own["z"][:0])])
    path = sampling.Path(
        Options(), sampler, network_of(case), params, own["x"], own["c"] > 0, jnp.array(own["times"]), noise.__getitem__
    )
    state, step = path.start(), jax.jit(path.step)
    for number in range(4):
        state = step(number, state)
        close(state[0], own["z"][number])
        close(state[1], own["xhat"][number])
    np.testing.assert_array_equal(jax.jit(path.ids)(), own["ids"])


def test_flow_t5_encoder(reference, pretrained):
    arrays, model = reference("flow/t5_small.npz"), pretrained("google-t5/t5-small")
    weights, tokenizer = t5.load(PretrainedModel(model, "")), Pretrained(PretrainedModel(model, ""))
    assert tokenizer.size == 32100
    for ids, row, valid in zip(
        tokenizer.encode(arrays["texts"].tolist()), arrays["uncond/ids"], arrays["uncond/valid"], strict=True
    ):
        np.testing.assert_array_equal(ids, row[valid > 0])
    for own in (below(arrays, case) for case in ("uncond", "cond", "long")):
        allowed = t5.readable(own["valid"] > 0, own["c"] > 0, own["drop"] > 0)
        np.testing.assert_array_equal(allowed, own["allowed"] > 0)
        close(jax.jit(t5.encode)(weights, own["ids"], allowed)[..., :16], own["h"])


@pytest.mark.parametrize("inside", ["", "checkpoint_100"])
def test_flow_checkpoint_imports_and_gives_the_same_forward_pass(reference, params, inside):
    def imported(**keys):
        config = InitConfig(**{"from": str(reference("flow/tiny_checkpoint") / inside), **keys})
        arrays = warm_start(config, {"params": params}, [])
        return runs.nest((name.split("/"), array) for name, array in arrays.items())["params"]

    arrays = reference("flow/forward.npz")
    close(forward(TINY, imported(), arrays, False)["xhat"], arrays["denoise/xhat"])
    jax.tree.map(lambda raw, ema: close(2 * raw, ema), imported(weights="raw"), params)
