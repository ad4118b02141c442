"""Code that uses a global random generator gives the same examples with any workers."""

import os
import random
import threading
import time

import numpy as np
import pytest

from tests import runs, toys

pytestmark = pytest.mark.usefixtures("in_a_fresh_folder")

DATA = toys.line(16)


def slowly(draw):
    time.sleep(0.001)  # Other threads run meanwhile, as they do during a resize.
    return draw()


def seeding_python(seed):
    random.seed(seed)
    return slowly(random.random)


def seeding_numpy_and_restoring(seed):
    state = np.random.get_state()
    np.random.seed(seed)
    value = slowly(np.random.random)
    np.random.set_state(state)
    return value


def only_drawing(seed):
    return slowly(np.random.random)


def forking_torch(seed):
    torch = pytest.importorskip("torch")
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return slowly(lambda: torch.rand(()).item())


class Noisy(toys.Fit):
    def __init__(self, noise, *, can_be_pickled=False):
        self.noise = noise
        self.lock = None if can_be_pickled else threading.Lock()

    def transform(self, example, rng, *, train):
        process = {os.getpid()}  # A worker's examples are compared with the run's own, but a set is left out of that.
        return example | {"y": np.float32(self.noise(int(rng.integers(2**31)))), "process": process}


class NoisyRows:
    def __init__(self):
        self.lock = threading.Lock()

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return {"x": DATA["x"][index], "y": np.float32(seeding_python(index))}


def batches(task, data, workers):
    order = runs.Order(runs.config(data={"workers": workers}), task, data)
    order.loader.first_batch(8, np.arange(8))
    try:
        return [batch for batch, _ in order.read(6)]
    finally:
        order.loader.close()


def targets(found):
    return [batch["y"].tolist() for batch in found]


@pytest.mark.parametrize("noise", [seeding_python, seeding_numpy_and_restoring, only_drawing, forking_torch])
def test_a_transform_gives_the_same_examples_with_any_number_of_threads(noise):
    alone = targets(batches(Noisy(noise), DATA, 0))
    assert targets(batches(Noisy(noise), DATA, 4)) == alone
    assert len(np.unique(alone)) == 48


def test_a_source_gives_the_same_examples_with_any_number_of_threads():
    assert targets(batches(toys.Fit(), NoisyRows(), 4)) == targets(batches(toys.Fit(), NoisyRows(), 0))


@pytest.mark.slow
def test_processes_take_over_where_they_can_and_only_where_they_are_needed():
    found = batches(Noisy(only_drawing, can_be_pickled=True), DATA, 2)
    assert targets(found) == targets(batches(Noisy(only_drawing), DATA, 0))
    assert {os.getpid()} not in [batch["process"][0] for batch in found]
    assert all(batch["process"][0] == {os.getpid()} for batch in batches(Noisy(float, can_be_pickled=True), DATA, 2))


def test_evaluating_and_resuming_change_no_example_and_the_programs_own_state_is_kept():
    def train(workdir, stop, **keys):
        config = runs.config(steps=12, data={"workers": 2}, **keys)
        return runs.train(config, workdir, stop, Noisy(only_drawing), DATA, DATA)

    np.random.seed(0)
    calm = train("calm", None)
    assert np.random.random() == np.random.RandomState(0).random()
    train("busy", 5, eval={"every": 1})
    assert runs.bits(train("busy", None, eval={"every": 1})) == runs.bits(calm)


class Preparing(toys.Fit):
    def prepare(self, source, *, train):
        return ManyNoisyRows()


class ManyNoisyRows:
    def __len__(self):
        return 600

    def __getitem__(self, index):
        return {"y": seeding_python(index)}


def test_threads_do_not_race_while_they_fill_the_cache():
    source = runs.inputs(runs.config(data={"workers": 4}), Preparing(), DATA).train.source
    assert [row["y"] for row in source] == [random.Random(index).random() for index in range(600)]
