"""What freezing saves, and what many groups cost, in whole runs."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from typing import Any

import elf
from scripts.bench._shared import QUIET, problem, ratio, reporting, seconds

COSINE = {"schedule": "cosine", "base": 1e-3, "warmup": 10}
FINE_TUNING = {
    "learning_rate": [{"glob": "head/*", "value": COSINE | {"base": 1e-2}}, {"value": COSINE}],
    "weight_decay": [{"role": "bias", "value": 0}, {"value": 0.05}],
}
# The costliest way to get 50 groups: a schedule of its own for each two layers.
RULES = [{"regex": f"^blocks_({2 * n}|{2 * n + 1})/", "value": COSINE | {"base": 1e-3 / (n + 2)}} for n in range(49)]


@contextlib.contextmanager
def running(optimizer: dict[str, Any], depth: int, width: int) -> Iterator[Any]:
    config = QUIET | {"steps": 10**6, "batch_size": 128, "optimizer": optimizer, "log": {"every": 10}}
    with tempfile.TemporaryDirectory() as workdir, elf.iterate(config, workdir, **problem(depth, width)) as run:
        yield run


def step_ratio(first: dict[str, Any], second: dict[str, Any], depth: int, width: int) -> str:
    with running(first, depth, width) as a, running(second, depth, width) as b:
        next(a), next(b)
        return ratio(lambda: seconds(a.__next__) / 10, lambda: seconds(b.__next__) / 10, turns=21)


def start_seconds(optimizer: dict[str, Any]) -> float:
    with contextlib.ExitStack() as stack:
        return seconds(lambda: next(stack.enter_context(running(optimizer, 100, 128))))


if __name__ == "__main__":
    with reporting() as report:
        frozen = FINE_TUNING | {"freeze": {"not": {"glob": "head/*"}}}
        report(f"Step time, all trained / only the head (at least 2): {step_ratio(FINE_TUNING, frozen, 8, 512)}")
        one, fifty = {"learning_rate": COSINE}, {"learning_rate": [*RULES, {"value": COSINE}]}
        report(f"Step time of 200 arrays, 50 groups / one (at most 1.5): {step_ratio(fifty, one, 100, 128)}")
        starts = (functools.partial(start_seconds, optimizer) for optimizer in (fifty, one))
        report(f"Time to trace, compile and start, 50 groups / one (at most 1.5): {ratio(*starts, turns=3)}")
