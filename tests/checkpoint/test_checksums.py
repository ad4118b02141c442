import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from elf.rundir.checksums import checksums


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8, bool])
def test_a_checksum_is_the_same_under_any_sharding(dtype):
    array, mesh = (np.random.default_rng(0).normal(size=(4, 6)) * 50).astype(dtype), np.reshape(jax.devices(), (2, 2))
    specs = [PartitionSpec(), PartitionSpec(("a", "b")), PartitionSpec("b", "a")]
    placed = {str(spec): jax.device_put(array, NamedSharding(Mesh(mesh, ("a", "b")), spec)) for spec in specs}
    assert len(set(checksums(placed | {"host": array}).values())) == 1


def test_a_checksum_follows_the_documented_formula_across_blocks():
    words = np.random.default_rng(0).integers(2**32, size=2**22 + 5, dtype=np.uint64)
    expected = (words * (2 * np.arange(len(words), dtype=np.uint64) + 1)).sum() % 2**32
    assert checksums({"a": words.astype(np.uint32)}) == {"a": expected}


@given(st.binary(min_size=64, max_size=64), st.integers(0, 63), st.integers(1, 255))
def test_any_changed_byte_changes_the_checksum(data, place, mask):
    changed = bytearray(data)
    changed[place] ^= mask
    assert checksums({"a": np.frombuffer(data, "f")}) != checksums({"a": np.frombuffer(changed, "f")})
