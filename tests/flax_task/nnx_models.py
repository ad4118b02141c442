"""NNX models that use Flax's less common features, made like those in `linen_models`."""

import jax
import jax.numpy as jnp
from flax import nnx

from tests.flax_task.linen_models import is_dropping, share_distinct


class NoisyBlock(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(4, 4, rngs=rngs)
        self.noise = rngs.noise.fork()

    def __call__(self, x):
        return jnp.tanh(self.linear(x)), jax.random.normal(self.noise())


class StreamUnderScan(nnx.Module):
    def __init__(self, rngs):
        self.blocks = nnx.vmap(NoisyBlock)(nnx.Rngs(params=0, noise=1).split(3))
        self.head = nnx.Linear(4, 3, rngs=rngs)

    def __call__(self, x):
        x, draws = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=(nnx.Carry, 0))(x, self.blocks)
        return self.head(x) * (1 + share_distinct(draws))


class StreamUnderVmap(nnx.Module):
    """It takes its keys as an argument, and splits only one stream of them."""

    def __init__(self, rngs):
        self.head = nnx.Linear(4, 3, rngs=rngs)

    def __call__(self, x, rngs):
        @nnx.split_rngs(splits=3, only="noise")
        @nnx.vmap(in_axes=(nnx.StateAxes({"noise": 0, ...: None}),), axis_size=3)
        def draw(rngs):
            return jax.random.normal(rngs.noise())

        return self.head(x) * (1 + share_distinct(draw(rngs)))


class Dropping(nnx.Module):
    def __init__(self, rngs, axis_name=None):
        self.norm = nnx.BatchNorm(4, axis_name=axis_name, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(4, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(self.norm(x)) + is_dropping(self.dropout)


class Rematerialised(nnx.Module):
    def __init__(self, rngs):
        self.inner = Dropping(rngs)

    @nnx.remat
    def __call__(self, x):
        return self.inner(x)


class Spectral(nnx.Module):
    def __init__(self, rngs):
        self.layer = nnx.SpectralNorm(nnx.Linear(4, 3, rngs=rngs), rngs=rngs)

    def __call__(self, x):
        return self.layer(x)


class Tied(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(4, 4, rngs=rngs)
        self.second = nnx.Linear(4, 4, rngs=rngs)
        self.second.kernel = self.first.kernel
        self.layers = nnx.List([self.first, self.second, self.first])

    def __call__(self, x):
        for layer in self.layers:
            x = jnp.tanh(layer(x))
        return x[:, :3]


class OwnTrain(Dropping):
    """Its BatchNorm keeps the running statistics in training too."""

    def train(self, **attributes):
        super().train(**attributes)
        self.norm.eval()


class ModeAttribute(nnx.Module):
    def __init__(self, rngs):
        self.head = nnx.Linear(4, 3, rngs=rngs)
        self.training = True

    def __call__(self, x):
        return self.head(x) + self.training
