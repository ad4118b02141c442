import types

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from elf.diagnostics.programs import count_flops
from elf.kernels import attention
from elf.kernels.attention import attend
from tests import accelerators
from tests.kernels import references
from tests.kernels.references import HEADS, ROWS


@pytest.mark.parametrize(
    ("platform", "kind", "length", "width", "kv_heads", "sizes"),
    [
        ("cpu", "causal segments", 70, 8, 2, {}),
        ("cpu", "keys", 70, 8, 1, {"tensor": 2}),
        ("tpu", "none", 140, 8, 4, {"data": 2}),
        ("tpu", "keys", 140, 12, 2, {"fsdp": 2, "tensor": 2}),
        ("tpu", "causal segments", 200, 8, 1, {"tensor": 2}),
        ("gpu", "causal", 71, 8, 4, {}),
        ("gpu", "none", 71, 12, 2, {"tensor": 4}),
        ("gpu", "segments", 71, 8, 4, {"data": 4}),  # The devices do not divide the rows.
        ("gpu", "causal segments", 70, 8, 1, {"fsdp": 2, "tensor": 2}),
    ],
)
def test_each_kernel_gives_the_values_and_gradients_of_plain_attention(
    monkeypatch, platform, kind, length, width, kv_heads, sizes
):
    calls = accelerators.run_as_on(platform, monkeypatch) if platform != "cpu" else []
    dtype, tolerance = (jnp.bfloat16, 0.03) if platform == "gpu" else (jnp.float32, 1e-5)
    with accelerators.mesh(**sizes):
        references.check_attention(kind, length, width, kv_heads, dtype, tolerance)
    assert set(calls) == {"cpu": set(), "tpu": {"splash"}, "gpu": {"cudnn"}}[platform]


@pytest.mark.parametrize(
    ("platform", "kind", "dtype", "length", "width", "is_fused"),
    [
        ("cpu", "cpu", jnp.bfloat16, 64, 64, False),
        ("tpu", "TPU v6 lite", jnp.float32, 64, 256, True),
        ("tpu", "TPU v6 lite", jnp.bfloat16, 1, 64, False),
        ("gpu", "NVIDIA A100-SXM4-80GB", jnp.bfloat16, 64, 128, True),
        ("gpu", "NVIDIA A100-SXM4-80GB", jnp.float32, 64, 64, False),
        ("gpu", "NVIDIA A100-SXM4-80GB", jnp.bfloat16, 64, 256, False),
        ("gpu", "Tesla V100-SXM2-16GB", jnp.bfloat16, 64, 64, False),
        ("gpu", "AMD Instinct MI300X", jnp.bfloat16, 64, 64, False),
    ],
)
def test_the_kernel_follows_the_meshs_devices_and_not_the_local_ones(platform, kind, dtype, length, width, is_fused):
    device = AbstractDevice(device_kind=kind, num_cores=1, platform=platform)
    x = jax.ShapeDtypeStruct((1, length, 1, width), dtype)
    assert bool(attention.choose_kernel(AbstractMesh((1,), ("data",), abstract_device=device), x, x)) == is_fused


def test_a_card_that_is_older_than_ampere_gets_no_kernel(monkeypatch):
    card = types.SimpleNamespace(device_kind="NVIDIA GeForce RTX 2080", compute_capability="7.5")
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    device = AbstractDevice(device_kind=card.device_kind, num_cores=1, platform="gpu")
    x = jax.ShapeDtypeStruct((1, 64, 1, 64), jnp.bfloat16)
    assert attention.choose_kernel(AbstractMesh((1,), ("data",), abstract_device=device), x, x) is None


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
@pytest.mark.parametrize("causal", [False, True])
def test_flops_count_a_kernel_like_plain_attention_and_causal_attention_as_half(monkeypatch, platform, causal):
    if platform == "tpu":
        accelerators.choose_as_on(platform, monkeypatch)
    x = jnp.ones((ROWS, 256, HEADS, 64))
    with accelerators.mesh(data=2, tensor=2):
        jaxpr = jax.make_jaxpr(jax.grad(lambda *x: attend(*x, causal=causal).sum(), (0, 1, 2)))(x, x, x)
    assert ("pallas_call" in str(jaxpr)) == (platform == "tpu")
    assert count_flops(jaxpr).total() == pytest.approx(6 * 2 * x.size * 256 / (2 if causal else 1), rel=0.01)
