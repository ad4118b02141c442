import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from elf.diagnostics import programs
from tests import accelerators

PART = 4 * 8 * 4  # Each device has 4 x 8 float32 values.
COLLECTIVES = {
    "gather": (jax.lax.all_gather, lambda n: n - 1),
    "sum": (jax.lax.psum, lambda n: 2 * (n - 1) / n),
    "scatter": (lambda x, axes: jax.lax.psum_scatter(x, axes, tiled=True), lambda n: (n - 1) / n),
    "exchange": (lambda x, axes: jax.lax.all_to_all(x, axes, 0, 1, tiled=True), lambda n: (n - 1) / n),
}


def sent_bytes(function):
    spec = PartitionSpec(("data", "fsdp"))
    with accelerators.mesh(data=2, fsdp=2):
        program = jax.jit(jax.shard_map(function, in_specs=spec, out_specs=spec, check_vma=False), in_shardings=spec)
        return programs.parse_hlo(program.lower(np.ones((16, 8), np.float32)).compile().as_text(), 4).sent_bytes()


@pytest.mark.parametrize("axes", [("data",), ("data", "fsdp")])
@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_collective_sends_what_a_ring_of_its_group_sends(name, axes):
    collective, factor = COLLECTIVES[name]
    assert sent_bytes(lambda x: collective(x, axes)) == PART * factor(2 ** len(axes))


def test_nested_loops_count_for_their_lengths_and_a_branch_for_its_larger_side():
    def once(_, x):
        return jnp.sin(jax.lax.psum(x, "data"))

    def looped(x):
        return jax.lax.fori_loop(0, 3, lambda _, x: jax.lax.fori_loop(0, 5, once, x), x)

    assert sent_bytes(lambda x: jax.lax.cond(x[0, 0] > 0, looped, lambda x: once(0, x), x)) == 15 * PART


@pytest.mark.parametrize(
    ("groups", "size"),
    [
        ("{{0,1,2,3},{4,5,6,7}}", 4),
        ("{}", 16),
        ("[8,2]<=[2,8]T(1,0)", 2),
        ("mesh['a'=2,'b'=8] {'b'}", 8),
        ("mesh['a'=2,'b'=8] {'a','b':(1)4}", 8),
    ],
)
def test_each_way_to_write_the_groups_is_read_and_an_asynchronous_collective_counts_once(groups, size):
    text = f"""
ENTRY %main (x: bf16[10]) -> bf16[{10 * size}] {{
  %x = bf16[10]{{0}} parameter(0)
  %start = (bf16[10]{{0}}, bf16[{10 * size}]{{0}}) all-gather-start(%x), replica_groups={groups}, dimensions={{0}}
  ROOT %done = bf16[{10 * size}]{{0}} all-gather-done(%start)
}}"""
    assert programs.parse_hlo(text, 16).sent_bytes() == 20 * (size - 1)
