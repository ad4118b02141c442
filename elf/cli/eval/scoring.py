"""Scores any of a run's steps and weights, or those that a config starts from, and makes tables of the scores."""

import math
from collections.abc import Iterator, Mapping

import jax

from elf import console
from elf.cli.starting_weights import starting_weights
from elf.cli.stored_run import StoredRun, bare_state, mesh_for_this_machine
from elf.cluster import stalls
from elf.cluster.sharding import row_shards
from elf.cluster.signals import StopSignals
from elf.data.feed import Feed
from elf.data.source import ClassNames
from elf.errors import ConfigError, under
from elf.meters import Metrics
from elf.pictures import Picture
from elf.rundir import best, weights
from elf.rundir.best import BestConfig
from elf.rundir.directory import RunDir
from elf.step.ema import REFERENCE
from elf.step.initial import Constants
from elf.step.loss import Objective
from elf.step.state import TrainState
from elf.task import Variables, hook
from elf.trainer import accumulation
from elf.trainer.config import Config
from elf.trainer.evaluate import Evaluator
from elf.trainer.inputs import describe_training_data, make_eval_loaders
from elf.trainer.tasks import make_task

Rows = Mapping[str, Metrics]
"""The scores on one evaluation set, by the name of the weights."""
_GIVE_DATA = "Give some, as in --config.data.eval=test.npz."


def score(config: Config, rundir: RunDir, names: list[str], step: weights.Step) -> tuple[int, Metrics]:
    """Returns the step's number, and the scores of these weights under the names that the run's log gives them."""
    signals = StopSignals()
    with stalls.timed(config.guard.stall_seconds, signals):
        run = StoredRun(config, rundir)
        if not (config.data.eval_sources or hook(run.task, "evaluate")):
            raise ConfigError(f"this run has no evaluation data. {_GIVE_DATA}", "data.eval")
        loaders = make_eval_loaders(config, run.task, run.task_options, run.class_names(step))
        constants = run.constants()
        loaded = run.load(names, step, with_averages=True)

        manifest = loaded.manifest
        config = accumulation.resolved(config, accumulation.known_mixing(manifest.run))
        total_steps = manifest.run.total_steps or config.steps or manifest.step
        objective = Objective(run.task, config.arithmetic.dtype, total_steps, phases=config.phase_names)
        evaluator = Evaluator(config, objective, _abstract(loaded.state), constants, loaders, signals)
        evaluator.check_values(strict=manifest.run.checks_values)
        return manifest.step, _metrics(evaluator, loaded.state, loaded.weights)


def score_start(config: Config) -> Metrics:
    """Returns the scores of the weights that a run of this config would start from."""
    if not config.data.eval_sources:
        raise ConfigError(f"this config has no evaluation data. {_GIVE_DATA}", "data.eval")
    signals = StopSignals()
    with stalls.timed(config.guard.stall_seconds, signals):
        with under("task"):
            task, options = make_task(config.task)
        class_names: ClassNames = {}
        if config.data.train:
            task.info, class_names = describe_training_data(config, task, options)
        loaders = make_eval_loaders(config, task, options, class_names)
        mesh = mesh_for_this_machine(config.mesh)
        feed = Feed(next(iter(loaders.values())), row_shards(mesh) * task.row_group, mesh, config.data.prefetch)
        start = starting_weights(config, task, mesh, feed.first_batch)
        state = bare_state(0, start, dict.fromkeys([*config.weight_names[1:], REFERENCE], start), config.seed, mesh)

        dtype = config.arithmetic.dtype
        objective = Objective(task, dtype, config.steps or 1, phases=config.phase_names)
        evaluator = Evaluator(config, objective, _abstract(state), Constants(task, dtype, mesh), loaders, signals)
        evaluator.check_values(strict=True)
        return _metrics(evaluator, state, {"raw": start})


def _abstract(state: TrainState) -> TrainState:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), state)


def _metrics(evaluator: Evaluator, state: TrainState, by_name: Mapping[str, Variables]) -> Metrics:
    evaluator.compile()
    return evaluator.loss_metrics(state, by_name) | evaluator.task_metrics(state, by_name)


def tables(step: int, metrics: Metrics, best_config: BestConfig | None) -> Iterator[str]:
    """Yields a heading and a table for each evaluation set."""
    by_set: dict[str, dict[str, Metrics]] = {}
    for key, value in metrics.items():
        if key.count("/") > 1:
            prefix, name, metric = key.split("/", 2)
            by_set.setdefault(prefix, {}).setdefault(name, {})[metric] = value
    for prefix, rows in by_set.items():
        examples = metrics.get(f"{prefix}/examples")
        size = f", on {console.count_text(int(examples), 'example')}" if examples else ""
        yield f"{prefix} at step {step}{size}:"
        yield _table(rows, _mark_best(rows, best_config) if len(rows) > 1 else {})


def _mark_best(rows: Rows, config: BestConfig | None) -> dict[str, str]:
    """Returns a mark for the best weights. The metric of `checkpoint.best` decides, or else the loss."""
    criteria = [BestConfig(metric="loss", mode="min")]
    if config:
        criteria.insert(0, BestConfig(metric=config.metric.split("/", 2)[-1], mode=config.mode))
    for criterion in criteria:
        scores = {name: value for name, row in rows.items() if (value := best.score(row, criterion)) is not None}
        if scores:
            return {max(scores, key=scores.__getitem__): f"<- best {criterion.metric}"}
    return {}


def _table(rows: Rows, marks: Mapping[str, str]) -> str:
    """Returns the numbers in columns, followed by any scores that are text or images."""
    columns: list[str] = []
    texts = []
    for name, row in rows.items():
        for metric, value in row.items():
            if isinstance(value, str):
                texts.append(f"\n{name} {metric}:\n{value}")
            elif isinstance(value, Picture):
                texts.append(f"{name} {metric} is an image of {value.width} x {value.height} pixels.")
            elif metric not in columns:
                columns.append(metric)
    lines = []
    for name, row in rows.items():
        numbers = [f"{row.get(column, math.nan):.6g}" for column in columns]
        lines.append([name, *numbers, marks.get(name, "")])
    return "\n".join([console.table(["weights", *columns, ""], lines), *texts])
