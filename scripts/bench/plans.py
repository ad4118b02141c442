"""A plan's estimate of gradients and activations, over the temporary memory that XLA reserves on this machine."""

import tempfile
from pathlib import Path

import numpy as np

from elf.cli.plan.memory import Estimate
from elf.cluster.signals import StopSignals
from elf.config import layers
from elf.config.schema import validate
from elf.rundir.directory import RunDir
from elf.trainer.build import build
from elf.trainer.config import Config
from elf.trainer.inputs import Arguments

TEXT = [{"text": "to be or not to be " * 100}] * 100
IMAGES = {"image": np.zeros((256, 32, 32, 3), np.uint8), "label": np.arange(256) % 10}
LM = {"name": "lm", "tokenizer": "bytes", "context": 256, "layers": 8, "width": 256}
CASES = {
    "lm": (LM, TEXT),
    "lm, scanned and rematerialised": (LM | {"scan": True, "remat": True, "loss_chunk": 64}, TEXT),
    "flow": ({"name": "flow", "depth": 4, "width": 256, "heads": 4, "num_samples": 0}, TEXT),
    "resnet": ({"name": "classify", "model": "resnet", "widths": [32, 64]}, IMAGES),
}

if __name__ == "__main__":
    for name, (task, data) in CASES.items():
        config = validate(Config, layers.read({"task": task, "steps": 10, "batch_size": 64}).values)
        with tempfile.TemporaryDirectory() as folder:
            job = build(config, Arguments(train_data=data), RunDir(Path(folder)), StopSignals())
        estimate = sum(size for part, size in Estimate(job).memory(1).items() if "estimated" in part)
        real = job.lowered_step.compile().memory_analysis().temp_size_in_bytes
        print(f"Estimated / reserved memory, {name}: {estimate / real:.2f} ({real / 1e6:.0f} MB reserved)", flush=True)
