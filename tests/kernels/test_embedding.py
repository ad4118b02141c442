import jax
import jax.numpy as jnp
import numpy as np
import pytest

from elf.kernels.embedding import look_up
from tests import accelerators
from tests.kernels import references
from tests.kernels.references import zipf_ids

IDS = {
    "one id in many blocks": np.full((4, 160), 7),
    "ids that end with their blocks": np.arange(512).reshape(4, 128) // 128 * 21,
    "a single token": np.zeros((1, 1), int),
    "negative": zipf_ids((4, 50), 64) - 32,
}


@pytest.mark.parametrize("kind", IDS)
def test_the_lookup_has_the_plain_value_and_gradient(kind):
    references.check_lookup(IDS[kind], 64)


@pytest.mark.parametrize(
    ("sizes", "row_axis"),
    [({"data": 2, "fsdp": 2}, None), ({"fsdp": 2, "tensor": 2}, "tensor"), ({"tensor": 3}, "tensor")],
)
def test_on_any_mesh_the_lookup_has_the_plain_value_and_gradient(sizes, row_axis):
    with accelerators.mesh(**sizes):
        references.check_lookup(zipf_ids((4, 1000), 64), 64, row_axis)


def test_a_rare_ids_small_gradient_is_exact_beside_large_ones_and_an_absent_ids_is_zero():
    ids = np.array([[0] * 999 + [2]])
    scales = np.where(ids == 0, 1e4, 2.0**-40)[..., None].astype(np.float32)
    gradient = jax.jit(jax.grad(lambda table: (look_up(table, ids) * scales).sum()))(jnp.ones((4, 1), jnp.bfloat16))
    assert np.asarray(gradient)[1:, 0].tolist() == [0, 2.0**-40, 0]
