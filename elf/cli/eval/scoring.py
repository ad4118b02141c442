"""Scores any of a stored run's steps and weights on any data, and makes tables of the scores."""

import math
from collections.abc import Iterator, Mapping

import jax

from elf import console
from elf.cli.stored_run import StoredRun
from elf.cluster import stalls
from elf.cluster.signals import StopSignals
from elf.errors import ConfigError
from elf.meters import Metrics
from elf.rundir import best, weights
from elf.rundir.best import BestConfig
from elf.rundir.directory import RunDir
from elf.rundir.manifest import read_manifest
from elf.step.loss import Objective
from elf.task import hook
from elf.trainer.config import Config
from elf.trainer.evaluate import Evaluator
from elf.trainer.inputs import make_eval_loaders

Rows = Mapping[str, Metrics]
"""The scores on one evaluation set, by the name of the weights."""


def score(config: Config, rundir: RunDir, names: list[str], step: weights.Step) -> tuple[int, Metrics]:
    """Returns the step's number, and the scores of these weights under the names that the run's log gives them."""
    signals = StopSignals()
    with stalls.timed(config.guard.stall_seconds, signals):
        run = StoredRun(config, rundir)
        if not (config.data.eval_sources or hook(run.task, "evaluate")):
            problem = "this run has no evaluation data. Give some, as in --config.data.eval=test.npz."
            raise ConfigError(problem, "data.eval")
        class_names = weights.read_step(rundir.path, step, read_manifest).run.class_names
        loaders = make_eval_loaders(config, run.task, run.task_options, class_names)
        constants = run.constants()
        loaded = run.load(names, step, with_averages=True)

        state, manifest = loaded.state, loaded.manifest
        total_steps = manifest.run.total_steps or config.steps or manifest.step
        objective = Objective(run.task, config.arithmetic.dtype, total_steps)
        abstract_state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), state)
        evaluator = Evaluator(config, objective, abstract_state, constants, loaders, signals)
        evaluator.compile()
        metrics = evaluator.loss_metrics(state, loaded.weights) | evaluator.task_metrics(state, loaded.weights)
    return manifest.step, metrics


def tables(step: int, metrics: Metrics, best_config: BestConfig | None) -> Iterator[str]:
    """Yields a heading and a table for each evaluation set."""
    by_set: dict[str, dict[str, Metrics]] = {}
    for key, value in metrics.items():
        if key.count("/") > 1:
            prefix, name, metric = key.split("/", 2)
            by_set.setdefault(prefix, {}).setdefault(name, {})[metric] = value
    for prefix, rows in by_set.items():
        examples = metrics.get(f"{prefix}/examples")
        yield f"{prefix} at step {step}, on {examples:,} examples:" if examples else f"{prefix} at step {step}:"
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
    """Returns the numbers in columns, followed by any scores that are text."""
    columns: list[str] = []
    texts = []
    for name, row in rows.items():
        for metric, value in row.items():
            if isinstance(value, str):
                texts.append(f"\n{name} {metric}:\n{value}")
            elif metric not in columns:
                columns.append(metric)
    lines = []
    for name, row in rows.items():
        numbers = [f"{row.get(column, math.nan):.6g}" for column in columns]
        lines.append([name, *numbers, marks.get(name, "")])
    return "\n".join([console.table(["weights", *columns, ""], lines), *texts])
