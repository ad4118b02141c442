"""Everything about a run that can be worked out and checked without writing a file."""

from pathlib import Path

from elf.cluster.mesh import make_mesh, replicated, rows_sharding
from elf.data import feed
from elf.data.batches import RowFormat
from elf.errors import ConfigError, suggest
from elf.run import resume
from elf.run.calendar import Calendar
from elf.run.config import Config
from elf.run.evaluation import Evaluator
from elf.run.inputs import Inputs
from elf.run.model import Model
from elf.run.start import Start
from elf.task import hook


class Setup:
    def __init__(self, config: Config, inputs: Inputs, path: Path, stop: int | None) -> None:
        """Only the last line compiles anything, so every check comes before it."""
        self.config, self.inputs = config, inputs
        mesh, has_hook = make_mesh(config.mesh), bool(hook(inputs.task, "evaluate"))
        self.timeline = config.timeline(len(inputs.train.source))
        self.calendar = Calendar.of(config, self.timeline, stop, has_sets=bool(inputs.evals), has_hook=has_hook)
        first = inputs.train.first(config.batch_size)
        self.form, self.facts = RowFormat.of(first), resume.facts(inputs, mesh)

        self.start = start = Start.find(config, path, replicated(mesh))
        if start.checkpoint and start.is_resume:
            resume.check(start.checkpoint, self.facts, inputs)
        if start.step > (total := self.timeline.total_steps):
            raise ConfigError(f"{total} is too few: the run is already at step {start.step}.", "steps")

        self.model = Model(config, inputs.task, self.timeline, mesh, self.form.typed(first), start.roles)
        self.chunk_sharding = rows_sharding(mesh, axis=1)
        self.lowered = self.model.lower(feed.chunk_shapes(self.form, config.batch_size, self.chunk_sharding))
        self.evaluator = _evaluator(config, inputs, self.model)
        self.state = start.state(config, self.model)


def _evaluator(config: Config, inputs: Inputs, model: Model) -> Evaluator:
    unit = model.mesh.size * inputs.task.row_group
    batch_size = -(-(config.eval.batch_size or config.batch_size // config.accumulation.steps) // unit) * unit
    weights = list(dict.fromkeys(config.eval.weights or config.weights))
    evaluator = Evaluator(model, inputs.evals, weights, batch_size, config.data.prefetch)
    best = config.checkpoint.best
    if best and not best.metric.startswith("train/") and not evaluator.may_give(best.metric):
        hint = suggest(best.metric, evaluator.names) if evaluator.names else "Set data.eval."
        raise ConfigError(f"no evaluation gives {best.metric!r}. {hint}", "checkpoint.best.metric")
    return evaluator
