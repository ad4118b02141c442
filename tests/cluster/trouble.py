"""A task for child processes, which gets stuck where it is told to."""

import os
import time

import jax
import numpy as np

from tests import runs, toys


def hang():
    print("stuck", flush=True)
    time.sleep(600)


class Stuck(toys.Linear):
    def __init__(self, where):
        super().__init__()
        self.where = where

    def describe(self, source):
        if self.where == "native start-up":  # as in the compiler, no Python handler can run
            print("stuck", flush=True)
            jax.jit(lambda: jax.lax.while_loop(lambda x: x < 2, jax.numpy.sin, 1.0))().block_until_ready()
        return {}

    def loss(self, variables, batch, context):
        if self.where == "device":
            jax.debug.callback(lambda step: hang() if step == 5 else None, context.step)
        return super().loss(variables, batch, context)

    def summarize(self, means):
        if self.where == "fork":
            if not (worker := os.fork()):
                time.sleep(600)
            print("worker", worker, flush=True)
            hang()
        return {}


def ones():
    return {"x": np.ones((8, 1))}


def start(workdir, where, *flags):
    """Returns once the process is stuck, with what it has printed."""
    config = [
        "--config=digits",
        f"--config.task={{name: 'tests.cluster.trouble:Stuck', where: {where}}}",
        "--config.data={train: 'python:tests.cluster.trouble:ones'}",
        "--config.batch_size=8",
    ]
    process = runs.start(runs.ROOT / "train.py", *config, f"--workdir={workdir}", *flags)
    return process, "".join(iter(lambda: process.stdout.readline() or "stuck\n", "stuck\n"))
