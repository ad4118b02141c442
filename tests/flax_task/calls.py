"""Calling a task as a run does, without the cost of a run."""

import jax
import jax.numpy as jnp

import elf

ONES = {"x": jnp.ones((2, 4))}


def task_of(model, **options):
    """Returns a task whose loss is the model's output."""
    return elf.FlaxTask(model, lambda outputs, batch: outputs, **options or {"inputs": "x"})


def call(task, batch=ONES, *, train=True, key=0, dtype=jnp.float32):
    """Returns the `Output` of the task's loss, with its initial variables."""
    rows, key = len(batch["x"]), jax.random.key(key)
    keys = {"key": key, "row_keys": jax.random.split(key, rows), "mask": jnp.ones(rows, bool)}
    context = elf.Context(train=train, step=0, progress=0, ema={}, dtype=dtype, **keys)
    return task.loss(task.init(jax.random.key(0), batch), batch, context)


def trace(task, batch=ONES, **options):
    """Like `call`, but it computes nothing, which is enough for warnings and errors."""
    jax.eval_shape(lambda: call(task, batch, **options).loss)
