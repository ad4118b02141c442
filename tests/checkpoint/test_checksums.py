import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import elf
from elf.rundir.checkpoints import checksums, checksums_like
from tests import runs, toys

WORDS = 48
# Weights are often all zeros or all alike, which is where the changes of a weak sum cancel.
CONTENTS = arrays(np.uint32, WORDS, elements=st.sampled_from([0, 0x3F800000, 2**32 - 1]) | st.integers(0, 2**32 - 1))
DTYPES = st.sampled_from([np.float32, jnp.bfloat16, np.uint8])
BITS = st.integers(0, 32 * WORDS - 1)


def checksum(array):
    return checksums({"a": array})["a"]


def flipped(words, places):
    bits = np.unpackbits(words.view(np.uint8))
    bits[list(places)] ^= 1
    return np.packbits(bits).view(np.uint32)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8, bool])
@pytest.mark.parametrize("stored", [0, ""], ids=["formats 1 and 2", "format 3"])
def test_a_checksum_is_the_same_under_any_sharding(dtype, stored):
    array, mesh = (np.random.default_rng(0).normal(size=(4, 6)) * 50).astype(dtype), np.reshape(jax.devices(), (2, 2))
    specs = [PartitionSpec(), PartitionSpec(("a", "b")), PartitionSpec("b", "a")]
    placed = {str(spec): jax.device_put(array, NamedSharding(Mesh(mesh, ("a", "b")), spec)) for spec in specs}
    placed["host"] = array
    assert len(set(checksums_like(placed, dict.fromkeys(placed, stored)).values())) == 1


def test_a_checksum_follows_the_documented_formula_across_blocks():
    words = np.random.default_rng(0).integers(2**32, size=2**17 + 5, dtype=np.uint64)
    indices = np.arange(len(words), dtype=np.uint64)
    mixed = words ^ (indices * 0x9E3779B9 % 2**32)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        mixed = (mixed ^ (mixed >> shift)) * factor % 2**32
    lanes = (int(lane.sum()) % 2**32 for lane in (mixed, mixed * (mixed ^ indices)))
    assert checksum(words.astype(np.uint32)) == "{:08x}{:08x}".format(*lanes)
    earlier = checksums_like({"a": words.astype(np.uint32)}, {"a": 0})
    assert earlier == {"a": (words * (2 * indices + 1)).sum() % 2**32}


@given(CONTENTS, DTYPES, st.sets(BITS, min_size=1, max_size=4))
def test_any_few_flipped_bits_change_the_checksum(words, dtype, places):
    assert checksum(flipped(words, places).view(dtype)) != checksum(words.view(dtype))


@given(CONTENTS, DTYPES, BITS, st.integers(1, 32 * WORDS))
def test_any_run_of_flipped_bits_changes_the_checksum(words, dtype, start, length):
    run = range(start, min(start + length, 32 * WORDS))
    assert checksum(flipped(words, run).view(dtype)) != checksum(words.view(dtype))


@given(CONTENTS, DTYPES, st.integers(0, WORDS - 1), st.integers(0, WORDS - 1))
def test_two_swapped_words_change_the_checksum_unless_they_are_equal(words, dtype, first, second):
    swapped = words.copy()
    swapped[[first, second]] = words[[second, first]]
    assert (checksum(swapped.view(dtype)) == checksum(words.view(dtype))) == (words[first] == words[second])


@pytest.mark.parametrize("words", [np.zeros(4, np.uint32), np.arange(4, dtype=np.float32).view(np.uint32)])
def test_every_pair_of_flipped_bits_gives_a_checksum_of_its_own(words):
    pairs = [(), *itertools.combinations(range(32 * len(words)), 2)]
    assert len(set(checksums({pair: flipped(words, pair) for pair in pairs}).values())) == len(pairs)


def test_weights_that_differ_in_two_signs_get_other_checksums_in_the_manifest(tmp_path):
    config = runs.config(steps=1, optimizer={"learning_rate": 0})
    stored = set()
    for start in (1.0, -1.0):
        elf.train(config, tmp_path / str(start), task=toys.Linear(start), train_data=toys.line())
        stored.add(runs.manifest(tmp_path / f"{start}/checkpoints/1")["arrays"]["raw/params/w"]["checksum"])
    assert len(stored) == 2
