"""Turns a config into a Job. It makes every check that shapes allow, and it neither compiles the step nor writes."""

import dataclasses
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from jax.sharding import Mesh

from elf import console
from elf.cluster import distributed, stalls
from elf.cluster.sharding import row_shards
from elf.cluster.signals import StopSignals
from elf.config.schema import Timeline
from elf.data import batches
from elf.data.feed import TrainingFeed
from elf.errors import ConfigError, listing, on_all_hosts, suggest, under, warn
from elf.mesh import make_mesh
from elf.monitor import writers
from elf.rundir import checkpoints, directory, warm_start, weights
from elf.rundir.directory import RunDir, StepDir
from elf.rundir.manifest import Manifest, RunInfo, read_manifest
from elf.storage import paths
from elf.task import NewRows, Task
from elf.trainer import changes, state_arrays
from elf.trainer.changes import Comparison
from elf.trainer.config import Config, Triggers, make_triggers, source_weights
from elf.trainer.datasets import HostGroup, RunCache
from elf.trainer.dispatch import Norms
from elf.trainer.evaluate import Evaluator
from elf.trainer.inputs import NEW_RUN, Arguments, Inputs, StartingPoint, make_inputs
from elf.trainer.learner import Learner, known_mixing, with_accumulation_mode
from elf.trainer.sample import SampleConfig
from elf.trainer.step_program import StepProgram

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """Everything about a run that stays the same while it trains."""

    config: Config
    task: Task
    inputs: Inputs
    timeline: Timeline
    triggers: Triggers
    feed: TrainingFeed
    learner: Learner
    norms: Norms | None
    evaluator: Evaluator
    info: RunInfo
    """What each checkpoint says about the run."""
    comparison: Comparison
    """It is with the newest checkpoint whose manifest can be read. That one's arrays may still be damaged."""
    accepts_changes: bool

    @property
    def program(self) -> StepProgram:
        """The program for batches of the first one's shape."""
        return self.learner.program(self.feed.chunk_shapes())

    @property
    def is_resume(self) -> bool:
        return self.comparison.is_resume

    @property
    def expected_step(self) -> int:
        return self.comparison.checkpoint.step if self.comparison.checkpoint else 0

    def compare(self, checkpoint: Manifest | None, *, is_resume: bool) -> Comparison:
        """Returns the comparison with the checkpoint that has been restored, which may not be the expected one."""
        if (checkpoint, is_resume) == (self.comparison.checkpoint, self.is_resume):
            return self.comparison
        return changes.compare(self.config, self.inputs, self.info, checkpoint, is_resume=is_resume)

    def compiled_info(self, constants: Any) -> RunInfo:
        """Returns `info` with what only the devices can tell: the constants' digest, and how the step compiled."""
        return dataclasses.replace(self.info, constants=constants, is_deterministic=self.program.determinism.is_on)

    def check_reaches(self, step: int) -> None:
        """Refuses a run that is shorter than the step at which it would start."""
        if step > self.timeline.total_steps:
            problem = f"{self.timeline.total_steps} is too few: the run is already at step {step}."
            raise on_all_hosts(ConfigError(problem, "steps"))


def build(
    config: Config,
    arguments: Arguments,
    rundir: RunDir,
    signals: StopSignals,
    stop_after_step: int | None = None,
    *,
    planned_devices: Sequence[Any] | None = None,
    replayed: Manifest | None = None,
    cache: RunCache | None = None,
    reads_weights: bool = True,
) -> Job:
    """Returns the job, once it is checked against any checkpoint that it starts from. Every host must call this.

    With `planned_devices`, which exist only for the compiler, the step is made for those. Such a job cannot run.
    With `replayed`, the job is for earlier steps of the run that saved that checkpoint, which may differ from it.
    Without `reads_weights`, no pretrained weights are fetched to find the rows that they have never trained.
    """
    writers.check_installed(config.log)
    _check_same_on_all_hosts("configs", config.plain() | {"--stop_after_step": stop_after_step})
    with distributed.barrier(signals):
        mesh = make_mesh(config.mesh)
    start = _find_starting_point(config, rundir, signals, replayed)
    if start.checkpoint:
        config = changes.with_inherited_keys(config, start.checkpoint.run)
    inputs = make_inputs(config, arguments, start, HostGroup(signals), cache)
    info = _describe_on_all_hosts(config, inputs, mesh, signals)
    info = _with_inherited_facts(info, start, accepts_changes=arguments.accept_changes)
    config = with_accumulation_mode(config, info.mixes_rows)
    device_bytes = _device_bytes(mesh)

    # From here on no host waits for another. The barrier makes any host's refusal that of all.
    task, checkpoint = inputs.task, start.checkpoint
    with distributed.barrier(signals):
        _check_batch_size(config, task.row_group, row_shards(mesh))
        comparison = changes.compare(config, inputs, info, checkpoint, is_resume=start.is_resume)
        if checkpoint and start.is_resume and not replayed:
            changes.check_order(checkpoint.run, info)
        if not (replayed or arguments.accept_changes):
            changes.refuse(comparison)

        examples_seen = batches.examples_seen(comparison.data_state)
        timeline = config.timeline(inputs.train.examples, checkpoint.step if checkpoint else 0, examples_seen)
        triggers = make_triggers(config, task, timeline, stop_after_step, has_eval_sets=bool(inputs.evals))
        _check_sampling(config, task)
        _warn_of_idle_phases(config, timeline.total_steps)
        if not (start.is_resume or rundir.checkpoints.steps()):  # If another run has just saved, claiming it says so.
            directory.check_never_saved(rundir)

        feed = _make_feed(config, inputs, timeline, mesh, comparison)
        new_rows = checkpoint.run.new_rows if checkpoint else _new_rows(config, inputs, reads_weights=reads_weights)
        roles = {name: parameter.role for name, parameter in checkpoint.parameters.items()} if checkpoint else {}
        learner = Learner(
            config,
            task,
            timeline,
            mesh,
            feed.first_batch,
            roles,
            new_rows,
            strict=info.is_strict,
            device_bytes=device_bytes,
        )
        feed.check_against(lambda: learner.traced_loss, feed.first_batch, strict=info.is_strict)
        learner.check_rounding()
        if checkpoint:
            check_fit(checkpoint, learner, is_resume=start.is_resume)

        step_learner = learner
        if planned_devices:
            step_learner = learner.variant(make_mesh(config.mesh, planned_devices), config.accumulation.steps)
        program = step_learner.program(feed.chunk_shapes())
        with under("log.norms"):
            norms = Norms(learner, config.log.norms, triggers.log) if config.log.norms else None

        evaluator = Evaluator(
            config, learner.objective, learner.abstract_state, learner.constants, inputs.evals, signals
        )
        evaluator.check_values(strict=info.is_strict)
        _check_watched_metrics(config, evaluator, triggers)

    info = dataclasses.replace(
        info,
        eval_sets=comparison.eval_sets,
        element_spec=json.loads(json.dumps(feed.spec.to_json())),  # It is compared with one that was read from JSON.
        total_steps=timeline.total_steps,
        new_rows=new_rows,
        is_deterministic=program.determinism.is_on,
    )
    return Job(
        config=config,
        task=task,
        inputs=inputs,
        timeline=timeline,
        triggers=triggers,
        feed=feed,
        learner=step_learner,
        norms=norms,
        evaluator=evaluator,
        info=info,
        comparison=comparison,
        accepts_changes=arguments.accept_changes,
    )


def read_starting_checkpoint(
    config: Config, rundir: RunDir, read: Callable[[StepDir], T], *, is_resume: bool
) -> tuple[T | None, dict[int, str]]:
    """Returns what `read` gives for the run's newest good checkpoint, or else for the one that it is forked from.

    It also returns what is wrong with each newer checkpoint of the run.
    """
    if is_resume:
        return checkpoints.read_newest(rundir, read)
    if config.init and config.init.state == "all":
        with under("init"):
            return weights.read_step(config.init.source, config.init.step, read), {}
    return None, {}


def check_fit(manifest: Manifest, learner: Learner, *, is_resume: bool) -> dict[str, Any]:
    """Refuses a checkpoint that does not fit the state. Otherwise it returns the sharding of each array to read."""
    try:
        return state_arrays.shardings_to_read(manifest, learner.abstract_state, learner.optimizer.grouping)
    except ConfigError as error:
        advice = changes.REFUSAL_ADVICE if is_resume else "Remove `init.state`, to take only the weights."
        raise ConfigError(f"{error} {advice}") from None


def _find_starting_point(
    config: Config, rundir: RunDir, signals: StopSignals, replayed: Manifest | None
) -> StartingPoint:
    """Looks for a checkpoint of the run's own, and else at the run that `init` names. Every host must call this."""
    with distributed.barrier(signals):
        saved_steps = rundir.checkpoints.steps()
    _check_same_on_all_hosts("views of the workdir", {"checkpoints": saved_steps})
    with distributed.barrier(signals):
        if replayed or saved_steps:
            own = replayed or checkpoints.read_newest(rundir, read_manifest)[0]
            return StartingPoint("resume", own, rundir.read_task_info, rundir.fetch_task_files())
        if not config.init:
            return NEW_RUN
        with under("init"):
            if config.init.state != "all":
                return StartingPoint("warm start", warm_start.source_manifest(config.init))
            forked = weights.read_step(config.init.source, config.init.step, read_manifest)
            source = RunDir(paths.parse(config.init.source))
            return StartingPoint("fork", forked, source.read_task_info, source.fetch_task_files())


def _describe_on_all_hosts(config: Config, inputs: Inputs, mesh: Mesh, signals: StopSignals) -> RunInfo:
    """Refuses hosts with different data. Otherwise all take the primary host's view, and so decide alike."""
    with distributed.barrier(signals):
        info = changes.describe_run(config, inputs, mesh)
        commits = {name: str(file) for name, file in inputs.task.files_to_keep().items() if name.endswith("/commit")}
    _check_same_on_all_hosts("pretrained models", commits)
    own = {"described": info.described, "data": info.data, "eval_sets": info.eval_sets, "libraries": info.libraries}
    views = distributed.all_gather(own)
    # A host whose disk is too small for the cache has only a sample of the data.
    are_exact = len({str([source["basis"] for source in view["data"].values()]) for view in views}) == 1
    compared = ("examples", "sample", "fields") if are_exact else ("examples", "sample")
    train = {name or "train": {key: source[key] for key in compared} for name, source in info.data.items()}
    eval_sizes = {prefix: eval_set["examples"] for prefix, eval_set in info.eval_sets.items()}
    _check_same_on_all_hosts("data", train | eval_sizes)
    return dataclasses.replace(info, **views[0])


def _with_inherited_facts(info: RunInfo, start: StartingPoint, *, accepts_changes: bool) -> RunInfo:
    """Returns the info with what the run has settled before this start."""
    if not start.checkpoint:
        return info
    then = start.checkpoint.run
    # A start that finds its data in the cache does not import what made it.
    info = dataclasses.replace(info, libraries=then.libraries | info.libraries)
    if not start.is_resume:
        return info
    may_mix_rows_now = accepts_changes and then.mixes_rows is False
    return dataclasses.replace(
        info,
        origins={**then.origins, **info.origins},
        kept_steps=then.kept_steps,
        is_strict=then.is_strict,
        mixes_rows=None if may_mix_rows_now else known_mixing(then),
    )


def _make_feed(config: Config, inputs: Inputs, timeline: Timeline, mesh: Mesh, comparison: Comparison) -> TrainingFeed:
    data = batches.shuffled_batches(inputs.train, config.batch_size, source_weights(config, timeline))
    data.expected_counts(comparison.data_state, timeline.total_steps)  # It refuses bad weights now, not at their step.
    with stalls.waiting("the first training batch"):
        return TrainingFeed(inputs.train, data, config.batch_size, mesh, config.data.prefetch)


def _new_rows(config: Config, inputs: Inputs, *, reads_weights: bool) -> NewRows:
    """They matter only to a run that freezes weights."""
    if not (config.lora or config.optimizer.freeze):
        return {}
    return inputs.task.untrained_rows(list(inputs.train.sources.values()), reads_weights=reads_weights)


def _check_same_on_all_hosts(what: str, values: Mapping[str, Any]) -> None:
    first, *others = distributed.all_gather(values)
    for number, other in enumerate(others, 1):
        if unequal := changes.differences(first, other):
            details = listing(f"{key} is {a} on host 0 and {b} on host {number}" for key, (a, b) in unequal.items())
            raise on_all_hosts(ConfigError(f"the hosts have different {what}: {details}. Give them the same."))


def _device_bytes(mesh: Mesh) -> int | None:
    """Returns the least of any host, so that all of them compile the same program."""
    statistics = (device.memory_stats() or {} for device in mesh.local_devices)
    own = [each["bytes_limit"] for each in statistics if "bytes_limit" in each]
    return min(itertools.chain(*distributed.all_gather(own)), default=None)


def _check_batch_size(config: Config, row_group: int, devices: int) -> None:
    unit = config.accumulation.steps * devices * row_group
    if config.batch_size % unit == 0:
        return
    factors = {"micro-batches": config.accumulation.steps, "devices": devices, "rows that stay together": row_group}
    product = " x ".join(f"{count} {what}" for what, count in factors.items() if count > 1)
    nearest = max(1, round(config.batch_size / unit)) * unit
    raise ConfigError(
        f"{config.batch_size} is not a multiple of {product}. "
        f"Use {nearest}, or change accumulation.steps or mesh.data.",
        "batch_size",
    )


def _warn_of_idle_phases(config: Config, steps: int) -> None:
    for number, phase in enumerate(config.phases or ()):
        if phase.every > steps:
            length = console.count_text(steps, "step")
            warn(f"phases.{number}.every is {phase.every} and the run has {length}, so {phase.name} never runs.")


def _check_sampling(config: Config, task: Task) -> None:
    """The default asks nothing of a task. If its `sample` fails at the end, that is only a warning."""
    if config.sample and config.sample != SampleConfig():
        with under("sample"):
            config.sample.request(config.seed).checked_keywords(task)


def _check_watched_metrics(config: Config, evaluator: Evaluator, triggers: Triggers) -> None:
    weights = config.evaluated_weights
    for key, metric in config.watched_metrics.items():
        may_be_of_training = key != "stop.metric" and metric.startswith("train/")
        if not (may_be_of_training or evaluator.may_give(metric, weights)):
            names = evaluator.metric_names(weights)
            hint = suggest(metric, names) if names else "Set data.eval."
            raise ConfigError(f"no evaluation gives {metric!r}. {hint}", key)
    evaluations = max(triggers.eval.count(), triggers.task_eval.count())
    if config.stop and evaluations <= config.stop.patience + 1:
        warn(
            f"stop.patience is {config.stop.patience} and the run has {console.count_text(evaluations, 'evaluation')}, "
            "so it cannot end early. Evaluate more often, with eval.every."
        )
