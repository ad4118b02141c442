"""A small run for several real processes on loopback, and the means to start them."""

import errno
import json
import os
import re
import signal
import socket
import sys
import time
from unittest import mock

import jax
import numpy as np
import optax
from flax import linen

import elf
from elf.rundir import workdir as live
from elf.storage import access
from tests import runs, toys
from tests.checkpoint import failing_reads


def held_out():
    return {name: column[:37] for name, column in data().items()}


class Net(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        def dense(width, names, name):
            kernel = linen.with_partitioning(linen.initializers.lecun_normal(), names)
            return linen.Dense(width, use_bias=False, kernel_init=kernel, name=name)

        x = linen.relu(linen.BatchNorm(not train)(dense(16, (None, "tensor"), "up")(x)))
        x = dense(8, ("tensor", "fsdp"), "down")(linen.Dropout(0.2, deterministic=not train)(x))
        return linen.Dense(3, name="head")(x)


class Task(elf.FlaxTask):
    """$EVENT, such as `SIGTERM 5`, happens on this host at its 5th record. `stall` hangs its loader.

    This host cannot read a file whose name ends in $UNREADABLE.
    """

    def __init__(self):
        super().__init__(Net(), self.score, inputs="x")
        self.event, self.records = os.environ.get("EVENT", "none 0").split(), 0
        if suffix := os.environ.get("UNREADABLE"):
            failing_reads.begin(suffix, errno.ESTALE)

    def score(self, logits, batch):
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
        return elf.Output(losses, 1 + batch["label"], metrics={"ids": elf.metrics.Sum(batch["id"])})

    def transform(self, example, rng, *, train):
        if train and (reads := os.environ.get("READS")):
            with open(f"{reads}{jax.process_index()}", "a") as file:
                print(example["id"], file=file)
        if train and self.event[0] == "stall" and self.records:
            time.sleep(600)
        return example | {"x": example["x"] + 0.1 * rng.normal(size=4)}

    def summarize(self, means):
        self.records += 1
        while self.records == 6 and os.path.exists(os.environ.get("HOLD", "")):  # so that a test is never too late
            time.sleep(0.05)
        if self.records == int(self.event[1]) and self.event[0] != "stall":
            os.kill(os.getpid(), signal.Signals[self.event[0]])  # a KeyError for a name that is no signal's
        return {}


def data():
    return toys.blobs(400) | {"id": np.arange(400)}


def config(**keys):
    return {
        "task": {"name": "tests.cluster.pod:Task"},
        "data": {"train": "python:tests.cluster.pod:data", "eval": "python:tests.cluster.pod:held_out"},
        "steps": 24,
        "batch_size": 16,
        "accumulation": {"steps": 2},
        "optimizer": {"name": "muon", "learning_rate": 0.01, "eps": 1e-4},
        "checkpoint": {"every": None},
        "eval": {"every": 12},
        "log": {"every": 2, "report": False},
        **keys,
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start(workdir, settings, *flags, hosts=2, devices=2, last_flags=(), last_env=None, env=None, program="train.py"):
    """Each host's process. The last host may get flags and variables of its own."""
    path, port, processes = workdir.with_suffix(".json"), free_port(), []
    path.write_text(json.dumps(settings))
    for number in range(hosts):
        own = [f"--coordinator=127.0.0.1:{port}", f"--num_processes={hosts}", f"--process_id={number}"]
        variables = {"JAX_NUM_CPU_DEVICES": str(devices), **(env or {})}
        if number == hosts - 1:
            own, variables = [*own, *last_flags], variables | (last_env or {})
        command = [runs.ROOT / program, f"--config={path}", f"--workdir={workdir}", *flags, *own]
        processes.append(runs.start(*command, env=variables))
    return processes


def train(*arguments, **options):
    """Each host's exit code and output, for the arguments of `start`."""
    return finish(start(*arguments, **options))


def train_in_turn(folder, *commands, devices=2):
    """Like `train` for each command, but the same two processes run them all. So none may fail on one host alone.

    A command is a workdir and its settings, and a dict that may have `flags`, `env`, `last_flags` and `last_env`.
    """
    port, processes = free_port(), []
    for number in (0, 1):
        turns = []
        for index, (workdir, settings, more) in enumerate(commands):
            (folder / f"{index}.json").write_text(json.dumps(settings))
            flags = [f"--config={folder}/{index}.json", f"--workdir={workdir}", *more.get("flags", [])]
            flags += [f"--coordinator=127.0.0.1:{port}", "--num_processes=2", f"--process_id={number}"]
            last_flags, last_env = (more.get("last_flags", []), more.get("last_env", {})) if number else ([], {})
            turns.append([flags + last_flags, more.get("env", {}) | last_env])
        processes.append(
            runs.start("-um", "tests.cluster.pod", json.dumps(turns), env={"JAX_NUM_CPU_DEVICES": str(devices)})
        )
    results = finish(processes)
    assert_ends(results, 0, 0)
    by_host = [re.findall(r"(.*?)^It ended with (\d+)$", output, re.S | re.M) for _, output in results]
    return [[(int(code), output) for output, code in hosts] for hosts in zip(*by_host, strict=True)]


def finish(processes):
    try:
        return [runs.finish(process) for process in processes]
    finally:
        for process in processes:
            process.kill()


def assert_ends(results, *codes):
    assert [code for code, _ in results] == list(codes), "\n".join(output for _, output in results)


def assert_same_to_rounding(workdir, calm):
    for weights in ("raw", "ema"):
        found, expected = (runs.flatten(elf.load(run, weights=weights)) for run in (workdir, calm))
        for name in expected:
            np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=1e-5, err_msg=name)
    for found, expected in zip(runs.records(workdir), runs.records(calm), strict=True):
        assert found.keys() == expected.keys()
        np.testing.assert_allclose([found[name] for name in expected], list(expected.values()), rtol=1e-6, atol=1e-5)


if __name__ == "__main__":
    live._SHARING_SECONDS, access._WAIT_SECONDS = 1, (0,)
    for flags, variables in json.loads(sys.argv[1]):
        with mock.patch.dict(os.environ, variables):
            print("\nIt ended with", runs.command("train", *flags))
