"""SimCLR (Chen et al., 2020) on Fashion-MNIST. The loss sees all 256 rows, and the encoder only 64 at a time.

elf eval --config=simclr.py
elf train --config=simclr.py --workdir=runs/simclr
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import elf

TEMPERATURE = 0.3


def fold(x):
    """Turns 2 x 2 pixels into one, if the size allows it. On a CPU, this is much faster than a stride."""
    rows, height, width, channels = x.shape
    if height % 2:
        return x
    x = x.reshape(rows, height // 2, 2, width // 2, 2, channels).swapaxes(2, 3)
    return x.reshape(rows, height // 2, width // 2, 4 * channels)


class Encoder(nn.Module):
    width: int

    @nn.compact
    def __call__(self, image):
        """Returns the features, and the projection of them that the loss compares."""
        x = image
        for factor in (1, 2, 4):
            x = self.convolve(fold(x), factor)
        x = self.convolve(nn.max_pool(x, (2, 2), (2, 2), "SAME"), 8)
        features = x.mean((1, 2))
        return features, nn.Dense(64)(nn.relu(nn.LayerNorm()(nn.Dense(128)(features))))

    def convolve(self, x, factor):
        return nn.relu(nn.LayerNorm()(nn.Conv(factor * self.width, (3, 3))(x)))


def random_view(key, image):
    """Crops, mirrors and shades one image, and blanks a square of it."""
    size = len(image)
    zoom, place, hole, (mirror, shade), (contrast, _) = jax.random.uniform(key, (5, 2))
    scale = 1 + 0.5 * zoom
    shift = (1 - scale) * size * place
    image = jax.image.scale_and_translate(image, image.shape, (0, 1), scale, shift, "linear")
    image = jnp.where(mirror < 0.5, image[:, ::-1], image)
    image = image.clip(0, 1) ** (3 ** (2 * contrast - 1)) * (0.6 + 0.6 * shade)
    rows, columns = abs(jnp.arange(size) / size - hole[:, None]) < 0.25
    return jnp.where(jnp.outer(rows, columns)[..., None], 0, image)


def add_views(batch, context):
    """The two views of an example share its row, since a micro-batch is made of rows."""
    keys = jax.vmap(jax.random.split)(context.row_keys)
    views = jax.vmap(jax.vmap(random_view, (0, None)))(keys, batch["image"] / 255)
    return {"views": views, "is_example": context.mask}


def call(model, batch, train):
    views = batch["views"]
    _, projections = model(views.reshape(-1, *views.shape[2:]))
    return projections.reshape(len(views), 2, -1)


def loss(projections, batch):
    """Each view has to pick its partner from among all the other views of the batch."""
    views = projections.reshape(-1, projections.shape[-1])
    views /= optax.safe_norm(views, 1e-6, axis=-1, keepdims=True)
    numbers = jnp.arange(len(views))
    is_candidate = batch["is_example"].repeat(2) & (numbers != numbers[:, None])
    logits = jnp.where(is_candidate, views @ views.T / TEMPERATURE, -1e9)
    return optax.softmax_cross_entropy_with_integer_labels(logits, numbers ^ 1).reshape(-1, 2)


class SimClr(elf.FlaxTask):
    def __init__(self, width: int = 16):
        super().__init__(Encoder(width), loss, call=call, preprocess=add_views)
        self.encode = jax.jit(lambda variables, images: self.apply(variables, images / 255)[0])

    def evaluate(self, variables, batches, key):
        """Returns how often an example has the label of its nearest neighbour."""
        pairs = [(self.encode(variables, batch["image"]), batch["label"]) for batch in batches]
        features, labels = map(np.concatenate, zip(*pairs, strict=True))
        features -= features.mean(0)
        features /= np.linalg.norm(features, axis=1, keepdims=True)
        similarities = features @ features.T
        np.fill_diagonal(similarities, -np.inf)
        return {"neighbour_accuracy": (labels[similarities.argmax(1)] == labels).mean()}

    def predict(self, variables, batch, context):
        return {"features": self.encode(variables, batch["image"])}


def get_config():
    return {
        "task": {"name": "simclr:SimClr"},
        "data": {"train": "tfds:fashion_mnist@train", "eval": "tfds:fashion_mnist@test[:5000]"},
        "steps": 1200,
        "batch_size": 256,
        "accumulation": {"steps": 4, "mode": "whole"},
        "optimizer": {"name": "muon", "learning_rate": {"schedule": "wsd", "base": 1e-2, "warmup": "5%"}},
        "ema": None,
        "eval": {"every": "25%", "task_every": "25%"},
    }
