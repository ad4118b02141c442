"""Compiles each preset and a plain Flax model for an H100 in bfloat16, and prints how many 16-bit sums each has."""

import json
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import optax

from elf import mesh
from scripts.bench._compiled import H100, elf_step, hand_written
from tests import presets, runs, toys


def without_elf():
    ids = jnp.zeros((8, 64), jnp.int32)
    params = jax.eval_shape(toys.EverySum().init, jax.random.key(0), ids)
    device = jax.sharding.SingleDeviceSharding(H100.devices(1)[0])
    inputs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=device), (params, ids))

    def loss(params, ids):
        return toys.EverySum().apply(optax.tree.cast(params, jnp.bfloat16), ids).astype(jnp.float32).sum()

    traced = jax.jit(jax.grad(loss)).trace(*inputs)
    return hand_written(traced, traced.lower(), 1)


if __name__ == "__main__":
    mesh.simulate(1)
    steps = {"without elf": without_elf()}
    steps["plain Flax"] = elf_step(runs.config(), toys.sentences(), "precision=bfloat16", task=toys.every_sum_task())
    for name in presets.NAMES:
        with tempfile.TemporaryDirectory() as folder:
            steps[name] = elf_step(*presets.small(name, Path(folder)), "precision=bfloat16")
    print(json.dumps({name: len(step.narrow_sums()) for name, step in steps.items()}))
