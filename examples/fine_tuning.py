r"""Fine-tunes an exported ResNet on a folder of images by class, stops early, and labels a folder of new images.

elf train --config=fine_tuning.py --workdir=runs/tuned
elf predict --workdir=runs/tuned --step=best --data=unlabelled --out=labels.parquet

The classes are the folders in `photos`. `base.safetensors` must be an export of the same network, such as this:

elf train --config=fashion_mnist --workdir=runs/base --config.steps=500 \
    --config.task='{name: classify, model: resnet, widths: [8, 16]}'
elf export --workdir=runs/base --out=base.safetensors
"""


def get_config():
    lowest_loss = {"metric": "eval/ema/loss", "mode": "min"}
    return {
        "task": {"name": "classify", "model": "resnet", "widths": [8, 16], "image_size": 28, "grayscale": True},
        "data": {"train": "photos[:80%]", "eval": "photos[80%:]"},
        "init": {"from": "base.safetensors", "skip": {"glob": "head/*"}},
        "epochs": 100,
        "batch_size": 32,
        "optimizer": {
            "learning_rate": 1e-2,
            "modifiers": [{"name": "layer_decay", "rate": 0.7, "regex": r"blocks_(\d+)", "stem": {"glob": "stem*"}}],
        },
        "eval": {"every": "1 epoch"},
        "stop": lowest_loss | {"patience": 3},
        "checkpoint": {"best": lowest_loss},
    }
