r"""Fine-tunes an exported ResNet on a folder of images by class: a new head, layer decay and early stopping.

python fine_tuning.py base.safetensors photos runs/tuned

The export must be of the same network, such as this:

elf train --config=fashion_mnist --workdir=runs/base --config.steps=500 \
    --config.task='{name: classify, model: resnet, widths: [8, 16]}'
elf export --workdir=runs/base --out=base.safetensors
"""

import sys

import elf

METRIC, PATIENCE = "eval/ema/loss", 3


def config(export, folder):
    return {
        "task": {"name": "classify", "model": "resnet", "widths": [8, 16], "image_size": 28, "grayscale": True},
        "data": {"train": f"{folder}[:80%]", "eval": f"{folder}[80%:]"},
        "init": {"from": export, "skip": {"glob": "head/*"}},
        "epochs": 100,
        "batch_size": 32,
        "optimizer": {
            "learning_rate": 1e-2,
            "modifiers": [{"name": "layer_decay", "rate": 0.7, "regex": r"blocks_(\d+)", "stem": {"glob": "stem*"}}],
        },
        "eval": {"every": "1 epoch"},
        "checkpoint": {"best": {"metric": METRIC, "mode": "min"}},
    }


def fine_tune(config, workdir):
    """StopSignals once so many evaluations in a row have not improved, and returns the best weights."""
    losses = []
    with elf.iterate(config, workdir) as run:
        for record in run:
            if METRIC in record.metrics:
                losses.append(record.metrics[METRIC])
                if min(losses) not in losses[-PATIENCE:]:
                    break
    return elf.load(workdir, step="best")


if __name__ == "__main__":
    export, folder, workdir = sys.argv[1:]
    fine_tune(config(export, folder), workdir)
