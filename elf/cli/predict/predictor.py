"""Runs a task's `predict` over a source, a batch at a time. `elf.predict` and `elf predict` both use it."""

import contextlib
import dataclasses
import functools
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from elf import console, trees
from elf.cli.stored_run import LoadedWeights, StoredRun
from elf.cluster import stalls
from elf.cluster.sharding import replicated, row_shards, to_host
from elf.cluster.signals import StopSignals
from elf.config.schema import show
from elf.data import labels
from elf.data.bad_examples import BadExamples
from elf.data.feed import Feed
from elf.data.source import ClassNames
from elf.errors import ConfigError, during
from elf.redaction import redacted
from elf.rundir.directory import RunDir
from elf.rundir.weights import Step
from elf.step.loss import Objective, eval_context, task_variables, without_sources
from elf.step.state import TrainState
from elf.storage.paths import PathLike
from elf.task import Batch, Task, Variables, hook
from elf.trainer import datasets, padding
from elf.trainer.config import Config, checked_config
from elf.trainer.evaluate import one_behind, round_up
from elf.trainer.pipeline import DataPipeline

WHERE = "where"
Columns = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Predictions:
    batches: Iterator[Columns]
    origin: str
    """Says which weights these are, as in `ema of step 600`."""
    class_names: ClassNames


def predict(
    workdir: PathLike, data: Any, *, task: Task | None = None, weights: str | None = None, step: Step = None
) -> dict[str, np.ndarray]:
    """Returns what the task's `predict` gives, as arrays by name with one row for each example, in order.

    The result is a dict of NumPy arrays. Its column `where` names each example's file or line.

    `workdir` is the run's directory. `data` is a source string, a path, a dict of arrays, or anything with `__len__`
    and `__getitem__` that gives dicts. `task` takes the place of the run's own, and is needed if that was passed
    from Python. `weights` and `step` choose the weights, as in `elf.load`.
    """
    rundir = RunDir.open(workdir)
    with (
        checked_config(rundir.read_config()) as config,
        opened(config, rundir, data, task, weights, step) as predictions,
    ):
        batches = list(predictions.batches)
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


@contextlib.contextmanager
def opened(
    config: Config, rundir: RunDir, data: Any, task: Task | None, weights: str | None, step: Step
) -> Iterator[Predictions]:
    """Yields predictions that are computed as they are read."""
    with stalls.timed(config.guard.stall_seconds, StopSignals()):
        run = StoredRun(config, rundir, task)
        if not hook(run.task, "predict"):
            raise ConfigError(f"the task {type(run.task).__name__} has no method `predict(variables, batch, context)`.")
        class_names = run.class_names(step)
        # A classifier ignores any labels. To another task they may be an input, numbered as in training.
        source = datasets.open_any(config, data, {} if run.task._class_labels() else class_names)
        pipeline = DataPipeline(config, run.task, run.task_options, BadExamples(config.data.max_bad_examples))
        with contextlib.closing(pipeline.prediction_loader(source)) as loader:
            loaded = run.load([weights], step, with_averages=True)
            unit = row_shards(run.mesh) * run.task.row_group
            batch_size = round_up(config.eval.batch_size or config.micro_batch_size, unit)
            feed = Feed(loader, batch_size, run.mesh, config.data.prefetch)
            with contextlib.closing(_batches(config, run, loaded, feed)) as batches:
                origin = f"{next(iter(loaded.weights))} of step {loaded.manifest.step}"
                yield Predictions(batches, origin, labels.of_predictions(class_names, run.task._class_labels()))


def _batches(config: Config, run: StoredRun, loaded: LoadedWeights, feed: Feed) -> Generator[Columns, None, None]:
    manifest, source = loaded.manifest, feed.loader.source
    objective = Objective(run.task, config.arithmetic.dtype, manifest.run.total_steps or manifest.step)
    predict_step = functools.partial(_predict_step, objective)
    step = config.arithmetic.program(predict_step, run.mesh, out_shardings=replicated(run.mesh))
    (weights,) = loaded.weights.values()
    constants = run.constants().arrays

    def trace() -> Any:
        with jax.set_mesh(run.mesh):
            bounds = np.zeros(2, np.int32)
            return jax.make_jaxpr(predict_step)(loaded.state, weights, constants, feed.batch_shapes(), bounds)

    feed.check_against(trace, feed.batch_shapes(), inputs_after=1, strict=manifest.run.checks_values)

    def start(bounds: np.ndarray, batch: Batch) -> Any:
        with jax.set_mesh(run.mesh), during("predicting"):
            given = loaded.state, weights, constants
            kept_rows = round_up(int(bounds[1] - bounds[0]), run.task.row_group)
            if kept_rows == feed.batch_size:
                return bounds, step(*given, batch, bounds)
            batches = feed.last_batch_padded_twice(kept_rows)
            results = jax.device_get([step(*given, each, bounds) for each in batches])
            usual, other = jax.tree.map(lambda column: column[:kept_rows], results)
            if not padding.differ(usual, other):
                return bounds, usual
            unpadded = padding.unpadded(predict_step, kept_rows, config.arithmetic, run.mesh)
            return bounds, unpadded(*given, batches[0], bounds)

    with feed.eval_batches() as batches, console.bar(total=len(source), unit=" examples", delay=1) as bar:
        started = (start(*batch) for batch in stalls.each_waited_for(batches, "a batch of the data"))
        for (first, end), on_device in one_behind(started):
            columns, mask = to_host(on_device)
            rows = np.flatnonzero(mask)
            where = np.array([redacted(source.where(int(first + row))) for row in rows], str)
            yield {WHERE: where} | {name: column[rows] for name, column in columns.items()}
            bar.update(int(end - first))


def _predict_step(
    objective: Objective, state: TrainState, weights: Variables, constants: trees.Tree, batch: Batch, bounds: jax.Array
) -> tuple[dict[str, jax.Array], jax.Array]:
    """Returns the columns, and which rows are examples. The others are padding, or could not be read."""
    rows = trees.row_count(batch)
    batch, context = without_sources(batch, eval_context(objective, state, constants, rows, bounds))
    result = objective.task.predict(task_variables(weights, constants, objective.dtype), batch, context)
    if not isinstance(result, Mapping) or not jax.tree.leaves(dict(result)):
        raise ConfigError(f"the task's `predict` must return a dict of arrays, not {show(result)}.")
    columns = trees.flatten(dict(result))
    for name, column in columns.items():
        if name == WHERE:
            raise ConfigError(f"elf adds its own column {WHERE!r}. Give that of the task's `predict` another name.")
        if jnp.shape(column)[:1] != (rows,):
            raise ConfigError(
                f"the task's `predict` gave the shape {jnp.shape(column)} for {name!r}, "
                f"but each array needs a row for each of the batch's {rows} examples."
            )
    return trees.cast_floats(columns, jnp.float32), context.mask
