"""`elf.train` and `elf.iterate`."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from elf.checkpoint import store
from elf.config import layers
from elf.config.schema import validate
from elf.run import inputs, loop, workdir
from elf.run.assemble import Run, assemble
from elf.run.config import Config
from elf.step.state import TrainState
from elf.task import Task

PathLike = str | os.PathLike[str]


def train(
    config: Mapping[str, Any] | PathLike,
    workdir: PathLike,
    *,
    task: Task | None = None,
    train_data: Any = None,
    eval_data: Any = None,
) -> TrainState:
    """Runs or resumes a run, and returns its final state.

    `config` is a mapping, a path or a preset's name. Data is a dict of arrays, or anything with `__len__`
    and `__getitem__` that gives dicts. An argument takes the place of the config's task or data.
    """
    return run_through(layers.read(config), workdir, (task, train_data, eval_data))


@contextlib.contextmanager
def iterate(
    config: Mapping[str, Any] | PathLike,
    workdir: PathLike,
    *,
    task: Task | None = None,
    train_data: Any = None,
    eval_data: Any = None,
) -> Iterator[Iterator[loop.Record]]:
    """The same run as `train`, as records (`step`, `state`, `metrics`) at each log or evaluation step.

    Leaving the block saves, so early stopping is a `break`.
    """
    with (
        _opened(layers.read(config), workdir, (task, train_data, eval_data), None) as run,
        contextlib.closing(loop.loop(run, hooked=True)) as records,
    ):
        yield records


def run_through(
    config: layers.Layers,
    directory: PathLike,
    given: tuple[Any, Any, Any] = (None, None, None),
    stop: int | None = None,
) -> TrainState:
    with _opened(config, directory, given, stop) as run:
        for _ in loop.loop(run, hooked=False):
            pass
    return run.stepper.state


@contextlib.contextmanager
def _opened(
    layered: layers.Layers, directory: PathLike, given: tuple[Any, Any, Any], stop: int | None
) -> Iterator[Run]:
    with contextlib.ExitStack() as stack:
        with layered.blamed():
            config = validate(Config, layered.values)
            path = workdir.find(directory)
            run = assemble(config, inputs.gather(config, *given), path, stop, stack)
        try:
            yield run
        finally:
            loop.finish(run)
    step = run.stepper.step
    run.progress.summary(step, run.tally.skipped, run.log.last, step and store.folder(path, step))
