"""Turns a config into a Job. It makes every check that shapes allow, and it neither compiles the step nor writes."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
from jax.sharding import Mesh

import elf
from elf import console
from elf.cluster import hosts, stalls
from elf.cluster.mesh import make_mesh
from elf.cluster.sharding import row_shards
from elf.cluster.signals import StopSignals
from elf.config.durations import Timeline
from elf.data import gaps
from elf.data.feed import Feed
from elf.diagnostics import changes, fingerprints, programs
from elf.errors import ConfigError, first_line, listing, on_all_hosts, suggest, under, warn
from elf.monitor import writers
from elf.redaction import redacted
from elf.rundir import checkpoints, ownership, warm_start, weights
from elf.rundir.directory import RunDir, StepDir
from elf.rundir.manifest import Manifest, RunInfo, read_manifest
from elf.step import compiler, debugging
from elf.storage import paths
from elf.task import Task, hook
from elf.trainer import accumulation, check_inputs, determinism, mixture, state_arrays
from elf.trainer.check_inputs import Comparison
from elf.trainer.config import Config
from elf.trainer.crew import Crew
from elf.trainer.determinism import Determinism
from elf.trainer.evaluate import Evaluator
from elf.trainer.inputs import Arguments, Inputs, make_inputs
from elf.trainer.learner import Learner
from elf.trainer.norms import Norms
from elf.trainer.run_cache import RunCache
from elf.trainer.sample import SampleConfig
from elf.trainer.tasks import Past
from elf.trainer.triggers import Triggers, make_triggers

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """Everything about a run that stays the same while it trains."""

    config: Config
    task: Task
    inputs: Inputs
    timeline: Timeline
    triggers: Triggers
    feed: Feed
    learner: Learner
    traced_step: Any
    """A `jax.stages.Traced`. Under `jax.disable_jit` it is None, and so is `lowered_step`."""
    lowered_step: Any
    determinism: Determinism
    device_bytes: int | None
    """How much memory JAX may use on each device, if the devices say so."""
    norms: Norms | None
    evaluator: Evaluator
    info: RunInfo
    """What each checkpoint says about the run. `with_constants` completes it."""
    is_resume: bool
    expected_step: int
    """The step that the run starts at, unless that checkpoint's arrays turn out to be damaged."""
    comparison: Comparison
    accepts_changes: bool

    def compile_probe(self, program: Any) -> Any:
        """Returns the program that measures a state without training it, or None if the loss must not be run for that.

        It is `program`, the compiled step, unless the loss prints or calls back to the host.
        """
        if not self.traced_step:
            return None
        if not self.traced_step.jaxpr.effects:
            return program
        quiet = self.learner.trace(self.feed.chunk_shapes(), quiet=True)
        names = {operation.equation.primitive.name for operation in programs.operations(quiet.jaxpr)}
        if "io_callback" in names:  # The loss takes values from the host.
            return None
        return self.learner.compile(self.learner.lower(quiet), self.determinism)

    def compile(self) -> tuple[Any, Determinism]:
        """Returns the program that runs steps. It gives up determinism where the step could not run with it."""
        if not self.lowered_step:
            return self.learner.run_eagerly, self.determinism
        compile_with = functools.partial(self.learner.compile, self.lowered_step)
        try:
            program = compile_with(self.determinism)
        except jax.errors.JaxRuntimeError as error:  # On some cards, cuDNN has no deterministic kernel for a mask.
            if not self.determinism.is_optional:
                raise
            without = Determinism(f"XLA cannot compile it to be deterministic ({first_line(error)})")
            return compile_with(without), without
        needed = compiler.memory_bytes(program) if self.device_bytes else 0
        if self.determinism.exceeds(needed, self.device_bytes):
            other = compile_with(determinism.OUT_OF_MEMORY)
            if compiler.memory_bytes(other) < needed:
                return other, determinism.OUT_OF_MEMORY
        return program, self.determinism

    def with_determinism(self, compiled: Determinism) -> "Job":
        """Returns the job as `compile` has made it."""
        info = dataclasses.replace(self.info, is_deterministic=compiled.is_on)
        return dataclasses.replace(self, determinism=compiled, info=info)

    @property
    def possible_accumulations(self) -> list[int]:
        """The values of accumulation.steps that the batch allows on this mesh, from the smallest."""
        groups = self.config.batch_size // row_shards(self.learner.mesh) // self.task.row_group
        return [count for count in range(1, groups + 1) if groups % count == 0]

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
    with hosts.barrier(signals):
        mesh = make_mesh(config.mesh)
        saved_steps = rundir.checkpoints.steps()
    _check_same_on_all_hosts("views of the workdir", {"checkpoints": saved_steps})
    is_resume = bool(saved_steps or replayed)
    with hosts.barrier(signals):
        start = replayed or read_starting_checkpoint(config, rundir, read_manifest, is_resume=is_resume)[0]
        past = _past(config, rundir, start, is_resume=is_resume)
    if start:
        config = check_inputs.with_inherited_keys(config, start.run)
    inputs = make_inputs(config, arguments, past, Crew(signals), cache)
    with hosts.barrier(signals):
        info = _describe_inputs(config, inputs, mesh)
        commits = {name: str(file) for name, file in inputs.task._files_to_keep().items() if name.endswith("/commit")}
    _check_same_on_all_hosts("pretrained models", commits)
    info = _agreed_by_hosts(info, start)
    if start and is_resume and not (arguments.accept_changes and start.run.mixes_rows is False):  # It may mix them now.
        info = dataclasses.replace(info, mixes_rows=accumulation.known_mixing(start.run))
        config = accumulation.resolved(config, info.mixes_rows)

    task = inputs.task
    with hosts.barrier(signals), gaps.explained([inputs.train, *inputs.evals.values()], config.batch_size):
        _check_batch_size(config, task.row_group, row_shards(mesh))
        comparison = Comparison()
        if start:
            if is_resume and not replayed:
                changes.check_order(start.run, info)
            comparison = check_inputs.compare(config, inputs, info, start.run, is_resume=is_resume)
            if not (replayed or arguments.accept_changes):
                check_inputs.refuse(comparison.changes, start, is_resume=is_resume)
            info = _continued(info, start, inputs, comparison, is_resume=is_resume)
        offset = info.offset
        timeline = config.timeline(len(inputs.train.source), offset)
        triggers = make_triggers(config, task, timeline, stop_after_step, has_eval_sets=bool(inputs.evals))
        _check_sampling(config, task)
        _warn_of_idle_phases(config, timeline.total_steps)
        if not (is_resume or rundir.checkpoints.steps()):  # If another run has saved since, claiming it says so.
            ownership.check_never_saved(rundir, triggers.save.interval)

        with stalls.waiting("the first training batch"):
            feed = Feed(dataclasses.replace(inputs.train, offset=offset), config.batch_size, mesh, config.data.prefetch)
        element_spec = json.loads(json.dumps(feed.spec.to_json()))  # It is compared with one that was read from JSON.
        info = dataclasses.replace(info, element_spec=element_spec, total_steps=timeline.total_steps)

        stored_roles = {name: parameter.role for name, parameter in start.parameters.items()} if start else {}
        if start:
            info = dataclasses.replace(info, new_rows=start.run.new_rows)
        elif config.lora or config.optimizer.freeze:
            sources = [reader.source for reader in inputs.train.readers]
            info = dataclasses.replace(info, new_rows=task._new_rows(sources, reads_weights=reads_weights))
        first_batch = feed.first_batch
        learner = Learner(config, task, timeline, mesh, first_batch, stored_roles, info.new_rows, strict=not is_resume)
        feed.check_against(lambda: learner.traced_loss, feed.first_batch, strict=info.checks_values)
        learner.check_rounding()
        if start:
            check_fit(start, learner, is_resume=is_resume)
        step_learner = learner
        if planned_devices:
            step_learner = learner.variant(make_mesh(config.mesh, planned_devices), config.accumulation.steps)
        traced_step = None if debugging.is_eager() else step_learner.trace(feed.chunk_shapes())
        lowered_step = step_learner.lower(traced_step) if traced_step else None
        chosen = step_learner.determinism(traced_step) if traced_step else Determinism()
        with under("log.norms"):
            norms = Norms(learner, config.log.norms, triggers.log) if config.log.norms else None
        evaluator = Evaluator(
            config, learner.objective, learner.abstract_state, learner.constants, inputs.evals, signals
        )
        evaluator.check_values(strict=info.checks_values)
        _check_watched_metrics(config, evaluator, triggers)

    job = Job(
        config=config,
        task=task,
        inputs=inputs,
        timeline=timeline,
        triggers=triggers,
        feed=feed,
        learner=step_learner,
        traced_step=traced_step,
        lowered_step=lowered_step,
        determinism=chosen,
        device_bytes=_device_bytes(mesh),
        norms=norms,
        evaluator=evaluator,
        info=dataclasses.replace(info, is_deterministic=chosen.is_on),
        is_resume=is_resume,
        expected_step=start.step if start else 0,
        comparison=comparison,
        accepts_changes=arguments.accept_changes,
    )
    with hosts.barrier(signals):
        return job if replayed else starting_from(job, start)


def starting_from(job: Job, manifest: Manifest | None) -> Job:
    """Returns the job as it goes on from this checkpoint, which may be an older one than `build` has seen."""
    if manifest and manifest.run != job.comparison.run:
        comparison = check_inputs.compare(job.config, job.inputs, job.info, manifest.run, is_resume=job.is_resume)
        job = dataclasses.replace(job, comparison=comparison)
    if not job.config.data.mixture:
        return job
    names = job.comparison.sources.keys()
    loader = mixture.continued(job.feed.loader, job.config, job.timeline, manifest, names, is_resume=job.is_resume)
    return dataclasses.replace(job, feed=job.feed.with_loader(loader))


def with_constants(job: Job) -> Job:
    """Returns the job with a digest of its constants. That puts them on the devices, so `build` leaves it out."""
    constants = fingerprints.of_constants(job.learner.constants.arrays)
    return dataclasses.replace(job, info=dataclasses.replace(job.info, constants=constants))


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


def _past(config: Config, rundir: RunDir, start: Manifest | None, *, is_resume: bool) -> Past | None:
    """Returns what the run takes from the checkpoint that it resumes, or from the run that `init` names."""
    if start and is_resume:
        return Past("resume", start.run, rundir.read_task_info, rundir.fetch_task_files())
    if not config.init:
        return None
    with under("init"):
        if start:
            source = RunDir(paths.parse(config.init.source))
            return Past("fork", start.run, source.read_task_info, source.fetch_task_files())
        manifest = warm_start.source_manifest(config.init)
    return Past("warm start", manifest.run) if manifest else None


def _describe_inputs(config: Config, inputs: Inputs, mesh: Mesh) -> RunInfo:
    return RunInfo(
        version=elf.__version__,
        platform=fingerprints.of_platform(mesh),
        config=inputs.stored_config,
        class_names=inputs.class_names,
        data=fingerprints.of_training_data(inputs.train),
        eval_sets={prefix: fingerprints.of_source(loader) for prefix, loader in inputs.evals.items()},
        described=inputs.described,
        origins=changes.origins(redacted(config.plain())),
        libraries=fingerprints.of_libraries(),
    )


def _agreed_by_hosts(info: RunInfo, start: Manifest | None) -> RunInfo:
    """Refuses hosts with different data. Otherwise all take the primary host's view, and so decide alike."""
    own = {"described": info.described, "data": info.data, "eval_sets": info.eval_sets, "libraries": info.libraries}
    views = hosts.all_gather(own)
    # A host whose disk is too small for the cache has only a sample of the data.
    are_exact = len({str([source["basis"] for source in view["data"].values()]) for view in views}) == 1
    compared = ("examples", "sample", "fields") if are_exact else ("examples", "sample")
    train = {name or "train": {key: dict(source)[key] for key in compared} for name, source in info.data.items()}
    eval_sizes = {prefix: eval_set["examples"] for prefix, eval_set in info.eval_sets.items()}
    _check_same_on_all_hosts("data", train | eval_sizes)
    # A start that finds its data in the cache does not import what made it.
    libraries = (start.run.libraries if start else {}) | views[0]["libraries"]
    return dataclasses.replace(info, **views[0] | {"libraries": libraries})


def _continued(info: RunInfo, start: Manifest, inputs: Inputs, comparison: Comparison, *, is_resume: bool) -> RunInfo:
    """Returns the info with what the run takes over from its checkpoint."""
    then, is_one_source = start.run, "" in info.data
    if is_resume:
        is_prepared = bool(hook(inputs.task, "prepare"))
        eval_sets = changes.continued_eval_sets(then, info, inputs.evals, is_prepared=is_prepared)
        offset = then.offset if is_one_source else 0
        info = dataclasses.replace(info, origins={**then.origins, **info.origins})
        return dataclasses.replace(
            info, offset=offset, eval_sets=eval_sets, kept_steps=then.kept_steps, checks_values=then.checks_values
        )
    if not (is_one_source and comparison.has_same_examples):
        return info
    # A fork of the same data goes on at the next unseen example, whatever its batch size.
    shift = start.step * (then.config["batch_size"] - info.config["batch_size"])
    return dataclasses.replace(info, offset=then.offset + shift)


def _check_same_on_all_hosts(what: str, values: Mapping[str, Any]) -> None:
    first, *others = hosts.all_gather(values)
    for number, other in enumerate(others, 1):
        if unequal := changes.differences(first, other):
            details = listing(f"{key} is {a} on host 0 and {b} on host {number}" for key, (a, b) in unequal.items())
            raise on_all_hosts(ConfigError(f"the hosts have different {what}: {details}. Give them the same."))


def _device_bytes(mesh: Mesh) -> int | None:
    """Returns the least of any host, so that all of them compile the same program."""
    statistics = (device.memory_stats() or {} for device in mesh.local_devices)
    own = [each["bytes_limit"] for each in statistics if "bytes_limit" in each]
    return min(itertools.chain(*hosts.all_gather(own)), default=None)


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
