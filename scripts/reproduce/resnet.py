"""Loads timm's ResNet-18 into a plain Flax model with config alone, and compares its logits with PyTorch's."""

import functools

import numpy as np
import optax
import safetensors.numpy
from flax import linen as nn
from sklearn.datasets import load_sample_images

import elf
from scripts.reproduce._shared import fresh_folder, in_torch

MODEL = "timm/resnet18.a1_in1k"
INIT = {"from": MODEL, "layout": "torch", "rename": {r"downsample\.0": "shortcut", r"downsample\.1": "shortcut_bn"}}


def conv(width, size, stride, name):
    return nn.Conv(width, (size, size), stride, padding=size // 2, use_bias=False, name=name)


class Block(nn.Module):
    width: int
    stride: int

    @nn.compact
    def __call__(self, x, train):
        norm = functools.partial(nn.BatchNorm, use_running_average=not train)
        y = nn.relu(norm(name="bn1")(conv(self.width, 3, self.stride, "conv1")(x)))
        y = norm(name="bn2")(conv(self.width, 3, 1, "conv2")(y))
        if self.stride > 1:
            x = norm(name="shortcut_bn")(conv(self.width, 1, self.stride, "shortcut")(x))
        return nn.relu(x + y)


class ResNet18(nn.Module):
    @nn.compact
    def __call__(self, image, train):
        x = nn.relu(nn.BatchNorm(use_running_average=not train, name="bn1")(conv(64, 7, 2, "conv1")(image)))
        x = nn.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])
        for stage, width in enumerate([64, 128, 256, 512], 1):
            x = Block(width, 1 if stage == 1 else 2, name=f"layer{stage}_0")(x, train)
            x = Block(width, 1, name=f"layer{stage}_1")(x, train)
        return nn.Dense(1000, name="fc")(x.mean((1, 2)))


def loss(logits, batch):
    return elf.Output(optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]))


if __name__ == "__main__":
    photos = np.stack([photo[::2, 96:544:2][:212] for photo in load_sample_images().images])
    images = np.float32((photos / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])
    # One step that changes nothing stores the loaded weights.
    unchanged = {"learning_rate": 0, "freeze": {"not": {"glob": "fc/*"}}, "freeze_statistics": True}
    config = {"init": INIT, "steps": 1, "batch_size": 2, "optimizer": unchanged, "ema": None}
    with fresh_folder() as folder:
        safetensors.numpy.save_file({"images": images}, folder / "images.safetensors")
        theirs = np.array(in_torch("resnet_logits", name=MODEL, file=folder / "images.safetensors"))
        task = elf.FlaxTask(ResNet18(), loss, inputs="image")
        elf.train(config, folder / "run", task=task, train_data={"image": images, "label": np.zeros(2, int)})
        ours = np.asarray(ResNet18().apply(elf.load(folder / "run"), images, train=False))
    difference = abs(ours - theirs).max()
    print(f"The logits reach {abs(theirs).max():.1f}, and differ by at most {difference:.1e}.")
    print(f"The two photos get the classes {ours.argmax(1).tolist()}, and from PyTorch {theirs.argmax(1).tolist()}.")
    assert difference < 1e-4
