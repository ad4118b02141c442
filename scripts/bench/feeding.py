"""The speed at which Fashion-MNIST reaches the device, over that of reading each example from TFDS."""

import itertools

import jax
import numpy as np

from elf.config import layers
from elf.config.schema import validate
from elf.data.formats import tfds
from elf.trainer.config import Config
from elf.trainer.inputs import Arguments, make_inputs
from scripts.bench._feed import chunks_on_one_device
from scripts.bench._shared import ratio, seconds

if __name__ == "__main__":
    config = validate(Config, layers.read("fashion_mnist").values)
    loader, size = make_inputs(config, Arguments()).train, config.batch_size
    source = tfds.find("fashion_mnist@train", config.data.tfds_root).builder.as_data_source("train")
    rng = np.random.default_rng(0)

    def theirs() -> float:
        return seconds(lambda: [source[index] for index in rng.integers(len(source), size=1000).tolist()]) / 1000

    def ours() -> float:
        steps = []
        took = seconds(lambda: steps.extend(len(jax.block_until_ready(c).steps) for c in itertools.islice(chunks, 10)))
        return took / (sum(steps) * size)

    with chunks_on_one_device(loader, size, prefetch=0) as chunks:
        print(f"Time for an example, TFDS / elf (at least 30): {ratio(theirs, ours, turns=15)}")
