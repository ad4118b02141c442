import gc
import itertools
import threading

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import elf


@pytest.fixture
def new_threads():
    before = set(threading.enumerate())
    return lambda: set(threading.enumerate()) - before


def test_batches_arrive_sharded_over_the_devices():
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))
    batches = list(elf.prefetch_to_device(({"x": np.arange(8) + i} for i in range(3)), sharding=sharding))
    assert [batch["x"].tolist() for batch in batches] == [list(range(i, 8 + i)) for i in range(3)]
    assert [shard.data.tolist() for shard in batches[0]["x"].addressable_shards] == [[0, 1], [2, 3], [4, 5], [6, 7]]


def test_the_thread_runs_ahead_by_its_size_and_no_further():
    asked = [threading.Event() for _ in range(5)]
    with elf.prefetch_to_device((event.set() for event in asked), size=3) as items:
        assert asked[2].wait(30)
        assert not asked[3].wait(0.1)
        next(items)
        assert asked[3].wait(30)


def test_a_loader_may_fill_its_buffer_again():
    def refilled():
        buffer = np.zeros(4096, np.float32)
        for value in range(6):
            buffer[:] = value
            yield buffer

    assert [int(batch[0]) for batch in list(elf.prefetch_to_device(refilled()))] == list(range(6))


@pytest.mark.parametrize("size", [0, 2])
def test_an_exception_follows_the_good_items_with_its_traceback(size, new_threads):
    def loader():
        yield from (1, 2)
        raise KeyError("item 3")

    items = elf.prefetch_to_device(loader(), size)
    assert [next(items), next(items)] == [1, 2]
    with pytest.raises(KeyError, match="item 3") as caught:
        next(items)
    assert caught.traceback[-1].name == "loader"
    assert (list(items), new_threads()) == ([], set())


def test_closing_with_a_full_queue_leaves_no_thread(new_threads):
    items = elf.prefetch_to_device(itertools.count())
    next(items)
    items.close()
    assert (new_threads(), list(items)) == (set(), [])


def test_leaving_a_loop_early_ends_the_thread_without_a_close(new_threads):
    for _ in elf.prefetch_to_device(itertools.count()):
        (thread,) = new_threads()
        break
    gc.collect()
    thread.join(30)
    assert not thread.is_alive()


def test_close_returns_while_the_source_is_blocked_and_the_thread_ends_after_it(new_threads, monkeypatch):
    monkeypatch.setattr("elf.data.parallel._CLOSE_SECONDS", 0.01)
    entered, release = threading.Event(), threading.Event()

    def blocked():
        entered.set()
        yield release.wait(60)

    items = elf.prefetch_to_device(blocked())
    entered.wait(30)
    items.close()
    (thread,) = new_threads()
    release.set()
    thread.join(30)
    assert (thread.is_alive(), list(items)) == (False, [])


def test_none_is_an_item_and_size_0_uses_no_thread(new_threads):
    items = elf.prefetch_to_device([1, None, 2], size=0)
    assert not new_threads()
    assert list(items) == list(elf.prefetch_to_device([1, None, 2])) == [1, None, 2]


def test_a_negative_size_is_refused():
    with pytest.raises(elf.ConfigError, match="size: -1"):
        elf.prefetch_to_device([], size=-1)


@pytest.mark.parametrize("size", [0, 2])
def test_items_keep_their_64_bits_inside_enable_x64(size):
    with jax.enable_x64():
        (item,) = elf.prefetch_to_device([np.array([2**40])], size)
        assert item.tolist() == [2**40]
