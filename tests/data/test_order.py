import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from elf.data.sampler import shuffled


@given(st.integers(1, 3000), st.integers(0, 10**9), st.integers(0, 2**31 - 1))
def test_every_epoch_is_a_permutation_of_all_examples(size, epoch, seed):
    assert sorted(shuffled(epoch * size + np.arange(size), size, seed)) == list(range(size))


@given(st.integers(1, 10**12), st.lists(st.integers(0, 2**60), min_size=1), st.integers(0, 100))
def test_an_example_depends_on_its_place_alone(size, places, seed):
    together = shuffled(np.array(places), size, seed)
    assert together.tolist() == [shuffled(np.array([place]), size, seed)[0] for place in places]


def test_each_example_is_equally_likely_at_each_place():
    orders = shuffled(np.arange(10 * 20_000), 10, seed=0).reshape(-1, 10)
    counts = np.stack([np.bincount(column) for column in orders.T])
    assert np.abs(counts - 2000).max() < 200  # 4.7 standard deviations


def test_epochs_and_seeds_have_unrelated_orders():
    places = np.arange(5000)
    orders = [places, shuffled(places, 5000, 0), shuffled(places + 5000, 5000, 0), shuffled(places, 5000, 1)]
    assert np.abs(np.corrcoef(orders) - np.eye(4)).max() < 0.05
