import numpy as np

from elf.data.loader import DataLoader
from elf.data.sampler import Sampler, Samples
from elf.data.source import as_source


class Alternating(Sampler):
    def sample(self, positions):
        return Samples(positions % 2, positions // 2, positions)


def test_a_loader_takes_each_row_from_the_source_that_the_sampler_names():
    sources = as_source({"x": np.arange(10)}), as_source({"x": 100 + np.arange(10)})
    loader = DataLoader(sources=sources, sampler=Alternating(10, seed=0), transform=None, train=True, threads=0)
    batches = loader.training_batches(range(1, 3), batch_size=4, rows=np.arange(4))
    assert [batch["x"].tolist() for batch in batches] == [[2, 102, 3, 103], [4, 104, 5, 105]]
