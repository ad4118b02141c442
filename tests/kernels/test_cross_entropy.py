import jax
import jax.numpy as jnp
import pytest

from elf.kernels.cross_entropy import losses_and_normalizers
from tests import accelerators
from tests.kernels import references


@pytest.mark.parametrize(
    ("platform", "chunk", "sizes", "vocabulary"),
    [
        ("cpu", 2, {}, 12),
        ("cpu", 2, {"data": 2, "fsdp": 2}, 12),
        ("cpu", 2, {"data": 2, "tensor": 2}, 12),
        ("cpu", 2, {"tensor": 4}, 11),
        ("cpu", 2, {"fsdp": 3}, 12),  # This divides neither the rows nor the width.
        ("gpu", 2, {}, 12),
        ("gpu", 2, {"fsdp": 2, "tensor": 2}, 12),
        ("gpu", None, {"fsdp": 2, "tensor": 2}, 12),
    ],
)
def test_on_any_mesh_the_loss_has_the_plain_value_and_gradients(monkeypatch, platform, chunk, sizes, vocabulary):
    accelerators.choose_as_on(platform, monkeypatch)
    dtype, tolerance = (jnp.bfloat16, 0.02) if platform == "gpu" else (jnp.float32, 1e-5)
    with accelerators.mesh(**sizes):
        references.check_cross_entropy(vocabulary, chunk, dtype, tolerance)


@pytest.mark.parametrize("offset", [-100, 100])
def test_a_gpus_16_bit_logits_stay_exact_far_from_zero_where_gpt2_has_them(monkeypatch, offset):
    accelerators.choose_as_on("gpu", monkeypatch)
    references.check_cross_entropy(500, None, jnp.bfloat16, 0.02, offset=offset)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_in_bfloat16_no_matmul_takes_a_float32_operand(monkeypatch, platform):
    accelerators.choose_as_on(platform, monkeypatch)
    gradient = jax.grad(lambda *x: losses_and_normalizers(*x, jnp.zeros((4, 6), int), 2)[0].sum(), (0, 1))
    text = jax.jit(gradient).lower(jnp.ones((4, 6, 8), jnp.bfloat16), jnp.ones((8, 12), jnp.bfloat16)).as_text()
    matmuls = [line for line in text.splitlines() if "dot_general" in line]
    assert len(matmuls) >= 3 and not any("f32" in line.partition("->")[0].partition(" : ")[2] for line in matmuls)
