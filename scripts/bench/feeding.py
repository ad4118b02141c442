"""The speed at which Fashion-MNIST reaches the device, over that of reading each example from TFDS."""

import itertools

import jax
import numpy as np

from elf.config import layers
from elf.config.schema import validate
from elf.data.feed import Feed
from elf.data.formats import tfds
from elf.mesh import MeshConfig, make_mesh
from elf.trainer.config import Config
from elf.trainer.inputs import Arguments, make_inputs
from scripts.bench._shared import ratio, seconds

if __name__ == "__main__":
    config, mesh = validate(Config, layers.read("fashion_mnist").values), make_mesh(MeshConfig(data=1))
    loader, size = make_inputs(config, Arguments()).train, config.batch_size
    chunks = Feed(loader, size, mesh, prefetch=0).chunks(range(10**6))
    source = tfds.find("fashion_mnist@train", config.data.tfds_root).builder.as_data_source("train")
    rng = np.random.default_rng(0)

    def theirs() -> float:
        return seconds(lambda: [source[index] for index in rng.integers(len(source), size=1000).tolist()]) / 1000

    def ours() -> float:
        steps = []
        took = seconds(lambda: steps.extend(len(jax.block_until_ready(c).steps) for c in itertools.islice(chunks, 10)))
        return took / (sum(steps) * size)

    with chunks:
        print(f"Time for an example, TFDS / elf (at least 30): {ratio(theirs, ours, turns=15)}")
