"""A transformer with a convolution in front, in each of the forms that people write one."""

import functools

import jax
import jax.numpy as jnp
from flax import linen, nnx

import elf

WIDTH, HEADS, LAYERS = 12, 2, 3


class LinenBlock(linen.Module):
    bias: bool

    @linen.compact
    def __call__(self, x, _):
        x += linen.MultiHeadAttention(HEADS, use_bias=self.bias, name="attention")(linen.LayerNorm(name="before")(x))
        x = linen.Dense(20, use_bias=self.bias, name="subnet")(x)
        return linen.Dense(WIDTH, use_bias=self.bias, name="adaln_modulation")(x), None


class LinenTransformer(linen.Module):
    scanned: bool
    bias: bool

    @linen.compact
    def __call__(self, ids):
        x = linen.Embed(30, WIDTH, name="lookup")(ids) + self.param("pos_embed", linen.initializers.ones, (1, 5, WIDTH))
        x = linen.Conv(WIDTH, (3,), use_bias=self.bias, name="mixer")(x)
        x = linen.Conv(WIDTH, (3,), use_bias=self.bias, feature_group_count=WIDTH, name="smoother")(x)
        scan = linen.scan(LinenBlock, variable_axes={"params": 0}, split_rngs={"params": True}, length=LAYERS)
        x, _ = (scan if self.scanned else LinenBlock)(self.bias, name="block")(x, None)
        return linen.Dense(30, use_bias=self.bias, name="lm_head")(x)


class NnxBlock(nnx.Module):
    def __init__(self, bias, rngs):
        self.before = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, use_bias=bias, decode=False, rngs=rngs)
        self.subnet = nnx.Linear(WIDTH, 20, use_bias=bias, rngs=rngs)
        self.adaln_modulation = nnx.Linear(20, WIDTH, use_bias=bias, rngs=rngs)


class NnxTransformer(nnx.Module):
    def __init__(self, scanned, bias):
        rngs, block = nnx.Rngs(0), lambda seed: NnxBlock(bias, nnx.Rngs(jax.random.key(seed)))
        self.lookup = nnx.Embed(30, WIDTH, rngs=rngs)
        self.pos_embed = nnx.Param(jnp.ones((1, 5, WIDTH)))
        self.mixer = nnx.Conv(WIDTH, WIDTH, (3,), use_bias=bias, rngs=rngs)
        self.smoother = nnx.Conv(WIDTH, WIDTH, (3,), use_bias=bias, feature_group_count=WIDTH, rngs=rngs)
        self.block = nnx.vmap(block)(jnp.arange(LAYERS)) if scanned else block(0)
        self.lm_head = nnx.Linear(WIDTH, 30, use_bias=bias, rngs=rngs)

    def __call__(self, ids):
        raise NotImplementedError("only its parameters are looked at")


@functools.cache
def transformer(library, *, scanned=False, bias=True):
    """Its task, and the shapes of its parameters."""
    tasks = []

    def init():
        model = {"linen": LinenTransformer, "nnx": NnxTransformer}[library](scanned, bias)
        tasks.append(elf.FlaxTask(model, None, inputs="ids"))
        return tasks[0].init(jax.random.key(0), {"ids": jnp.zeros((2, 5), int)})["params"]

    shapes = jax.eval_shape(init)
    return tasks[0], shapes
