"""From a config and a workdir to the parts that the loop drives. Every check comes before anything compiles."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from elf import console
from elf.checkpoint import store
from elf.cluster.mesh import make_mesh, replicated, rows_sharding
from elf.config.durations import Timeline
from elf.data import feed
from elf.data.batches import RowFormat
from elf.data.prefetch import Prefetcher
from elf.errors import ConfigError
from elf.monitor.progress import Progress
from elf.monitor.tally import Tally
from elf.monitor.writers import Log
from elf.optim.groups import Plan
from elf.run import overview, resume, stored, workdir
from elf.run.calendar import Calendar
from elf.run.config import Config
from elf.run.evaluation import Evaluator
from elf.run.inputs import Inputs
from elf.run.model import Model
from elf.run.stepper import Stepper
from elf.task import Task, hook


@dataclasses.dataclass(frozen=True)
class Run:
    config: Config
    path: Path
    task: Task
    timeline: Timeline
    calendar: Calendar
    plan: Plan
    facts: dict[str, Any]
    """What each checkpoint says about the run."""
    stepper: Stepper
    tally: Tally
    evaluator: Evaluator
    log: Log
    progress: Progress
    saver: store.Saver


def assemble(config: Config, inputs: Inputs, path: Path, stop: int | None, stack: contextlib.ExitStack) -> Run:
    """`stack` gets whatever has to be closed."""
    task, timeline = inputs.task, config.timeline(len(inputs.train.source))
    first = inputs.train.first(config.batch_size)
    form = RowFormat.of(first)
    facts = resume.facts(inputs, config)

    checkpoint = store.newest(path, sharding=replicated(make_mesh(config.mesh)))
    if checkpoint:
        resume.check(checkpoint, facts, inputs, config)
    step = checkpoint.step if checkpoint else 0
    if step > timeline.total_steps:
        raise ConfigError(
            f"the run in {path} is already at step {step}, past {timeline.total_steps}. Use a new workdir.", "steps"
        )
    stored_roles = {name: p["role"] for name, p in checkpoint.facts["parameters"].items()} if checkpoint else {}

    model = Model(config, task, timeline, form.typed(first), stored_roles)
    restored = stored.from_checkpoint(checkpoint, model.shapes, model.optimizer.plan) if checkpoint else None
    chunk_sharding = rows_sharding(model.mesh, axis=1)
    lowered = model.lower(feed.chunk_shapes(form, config.batch_size, chunk_sharding))
    evaluator = _evaluator(config, inputs, model)
    calendar = Calendar.of(config, timeline, stop, has_sets=bool(inputs.evals), has_hook=bool(hook(task, "evaluate")))

    if step < calendar.stop:
        overview.show(config, timeline, model.optimizer, model.mesh)
        overview.warn_of_slow_averages(model.shapes, timeline.total_steps)
    if checkpoint:
        finished = step == timeline.total_steps
        console.say(
            f"The run in {path} is already finished, at step {step}." if finished else f"Resuming from step {step}."
        )
    workdir.describe(path, inputs.written, task.info)

    chunks = feed.training_chunks(inputs.train, form, range(step, calendar.stop), config.batch_size, chunk_sharding)
    prefetcher = stack.enter_context(Prefetcher(chunks, config.data.prefetch))
    tally = Tally.from_json(checkpoint.facts["tally"]) if checkpoint else Tally()
    carry = model.carry(restored or model.initial_state(), tally.streak)
    stepper = Stepper(model.step, lowered, carry, model.constants, prefetcher)
    log = stack.enter_context(contextlib.closing(Log(path, config.log, step)))
    progress = stack.enter_context(contextlib.closing(Progress(step, timeline.total_steps, config.batch_size)))
    saver = stack.enter_context(contextlib.closing(store.Saver(path, config.checkpoint)))
    plan = model.optimizer.plan
    return Run(config, path, task, timeline, calendar, plan, facts, stepper, tally, evaluator, log, progress, saver)


def _evaluator(config: Config, inputs: Inputs, model: Model) -> Evaluator:
    unit = model.mesh.size * inputs.task.row_group
    batch_size = -(-(config.eval.batch_size or config.batch_size // config.accumulation.steps) // unit) * unit
    weights = list(dict.fromkeys(config.eval.weights or config.weights))
    evaluator = Evaluator(
        model.objective, inputs.evals, weights, batch_size, model.mesh, model.constants, config.data.prefetch, model.jit
    )
    evaluator.check(model.shapes)
    return evaluator
