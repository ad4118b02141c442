"""Adds up the results of steps, and hands a record to every writer at each log or evaluation step."""

import math
from collections.abc import Sequence

from elf import meters
from elf.errors import ConfigError, RunError, during, on_all_hosts, suggest
from elf.meters import Mean, Meters, MetricAccumulator, Metrics, Total
from elf.monitor.progress import Progress
from elf.monitor.timing import Throughput
from elf.monitor.writers import Writer
from elf.rundir import records, samples
from elf.rundir.records import MetricsLog, Record
from elf.rundir.workdir import Workdir
from elf.step.loss import source_loss_name
from elf.storage import files
from elf.trainer import logged_values, mixture
from elf.trainer.build import Job
from elf.trainer.dispatch import Span


class Recorder:
    """A record is pending from when its step is collected until it is written. A checkpoint stores the pending ones."""

    def __init__(
        self,
        job: Job,
        accumulator: MetricAccumulator,
        writers: Sequence[Writer],
        metrics_log: MetricsLog | None,
        workdir: Workdir,
        throughput: Throughput,
        progress: Progress,
    ) -> None:
        """Only the primary host has `writers` and a `metrics_log`."""
        self.accumulator = accumulator
        self._job = job
        self._writers = writers
        self._metrics_log = metrics_log
        self._workdir = workdir
        self._throughput = throughput
        self._progress = progress
        self._write_failure: RunError | None = None
        self._source_losses = [source_loss_name(source.name) for source in job.config.data.mixture]

    @property
    def last_record(self) -> Record:
        return self._metrics_log.last if self._metrics_log else {"step": 0}

    def add(self, span: Span) -> None:
        step, statistics, triggers = span.last_step, span.statistics, self._job.triggers
        latest = span.hyperparameters | mixture.epoch_metrics(self._job.feed.loader, step)
        self.accumulator = self.accumulator.add(statistics.meters, span.is_accepted, int(statistics.streak[-1]), latest)
        self._throughput.start(step)
        self._progress.update_bar(
            step,
            loss=span.losses[-1],
            mean_loss=float(self.accumulator.window["loss"].compute()),
            learning_rate=span.hyperparameters["train/learning_rate"],
        )
        if step in triggers.log or triggers.evaluates(step):
            self.accumulator = self.accumulator.with_pending_record(ends_window=step in triggers.log)

    def awaits_evaluation(self, step: int) -> bool:
        return self._job.triggers.evaluates(step) and self.accumulator.is_pending(step)

    def log_before(self, step: int, steps_done: int) -> None:
        """Writes the pending records of the steps before this one."""
        while self.accumulator.pending and self.accumulator.pending[0].step < step:
            self._log_oldest({}, steps_done)
            self.end_record({})

    def log(self, step: int, scores: Metrics, steps_done: int) -> Metrics:
        """Writes all pending records, and returns that of this step if it has one. `scores` are its evaluation.

        `end_record` must follow.
        """
        self.log_before(step, steps_done)
        if not self.accumulator.pending:
            return {}
        metrics = self._log_oldest(scores, steps_done)
        self._check_watched_metrics(step, metrics)
        return metrics

    def end_record(self, more: Metrics) -> None:
        """Completes the newest record. `more` is what the user's own loop has added to it."""
        if self._metrics_log and more:
            self._write(self._metrics_log.last["step"], more, is_addition=True)
        for writer in self._writers:
            writer.end_record()
        if self._metrics_log:
            self._metrics_log.end_record()

    def add_samples(self, step: int, weights: str, drawn: samples.Samples) -> None:
        """Stores the samples of the step whose record comes next."""
        if self._metrics_log:
            self._workdir.check_owner()
            samples.write(self._workdir.rundir.samples, samples.name_of(step, weights), drawn)
            for writer in self._writers:
                writer.write(step, {"samples": drawn})

    def add_skip(self, step: int, reason: str) -> None:
        if self._metrics_log:
            self._workdir.check_before_logging()
            records.append(self._workdir.local.skipped_file, {"step": step, "reason": reason})

    def end_window(self) -> None:
        """Gives the present step's pending record the training metrics too, since no other record will follow."""
        self.accumulator = self.accumulator.with_window_in_last_record()

    def sync(self) -> None:
        """Flushes the records to the disk, before the checkpoint that follows them. The Saver does any upload."""
        if self._metrics_log:
            self._workdir.check_before_logging()
            self._metrics_log.sync()

    def _log_oldest(self, scores: Metrics, steps_done: int) -> Metrics:
        record = self.accumulator.pending[0]
        metrics = self._training_metrics(record) | scores
        # A step with only samples gets a line too, since a resume keeps the events of the steps that the log has.
        if metrics or record.step in self._job.triggers.sample:
            metrics |= self._throughput.metrics(steps_done, _tokens_per_step(record, self._job.config.phase_names))
            self._write(record.step, metrics)
        self.accumulator = self.accumulator.without_oldest_record()
        self._workdir.check_link()
        self._progress.show_record(record.step, metrics)
        return metrics

    def _write(self, step: int, metrics: Metrics, *, is_addition: bool = False) -> None:
        """The log comes last, since a resume keeps the images and the events of the steps that it has."""
        if not self._metrics_log:
            return
        if self._write_failure:  # It may have left half a line, which only a resume cuts off.
            raise self._write_failure
        self._workdir.check_before_logging()
        rundir = self._workdir.rundir
        try:
            with files.writing(rundir.images), files.accessing(rundir.images):
                stored = rundir.store_images(rundir.images, step, metrics)
            for writer in self._writers:
                writer.write(step, metrics)
            if is_addition:
                self._metrics_log.amend(stored)
            else:
                self._metrics_log.write(step, stored)
        except RunError as error:
            self._write_failure = error
            raise

    def _training_metrics(self, record: MetricAccumulator) -> Metrics:
        if not record.window:
            return {}
        job = self._job
        means = meters.compute(self._without_idle_phases(record.window))
        grad_norm = means.pop("grad_norm", None)
        by_source = {name: means.pop(name) for name in self._source_losses if name in means}
        with during(f"summarizing step {record.step}"):
            values = logged_values.summarize(job.task, means, job.config.phase_names)
        if grad_norm is not None:  # With phases, it is the first one's.
            values["grad_norm"] = grad_norm
        values["skipped"] = record.skipped
        if record.worst:  # A task's own metrics of these names are kept.
            worst_loss, worst_step = record.worst
            values.setdefault("loss_max", worst_loss)
            values.setdefault("loss_max_step", worst_step)
        if not job.config.data.mixture:
            examples_seen = job.feed.loader.offset + record.step * job.config.batch_size
            values["epoch"] = examples_seen / job.info.examples
        metrics = {f"train/{name}": value for name, value in values.items()}
        # A source that had no example in these steps has no loss.
        metrics |= {name: loss for name, loss in by_source.items() if not math.isnan(loss)}
        return metrics | dict(record.hyperparameters)

    def _without_idle_phases(self, window: Meters) -> Meters:
        """Leaves out each phase that was not due in any of the window's steps."""
        for number, phase in enumerate(self._job.config.phases or ()):
            prefix = f"{phase.name}/"
            if phase.every > 1 and not _steps_counted(window, prefix):
                window = {name: meter for name, meter in window.items() if not name.startswith(prefix)}
                if number == 0:  # The meters without a prefix are copies of the first phase's.
                    del window["loss"], window["grad_norm"]
        return window

    def _check_watched_metrics(self, step: int, metrics: Metrics) -> None:
        """The names that a task's hooks give are known only once they have run, so `build` could not check them."""
        triggers = self._job.triggers
        for key, metric in self._job.config.watched_metrics.items():
            possible_sources = [triggers.eval, triggers.task_eval] if metric.startswith("eval") else [triggers.log]
            may_come_at_other_steps = any(source.skips(step) for source in possible_sources)
            if metric not in metrics and not may_come_at_other_steps and not self._is_of_idle_phase(metric, metrics):
                problem = f"step {step} has no metric {metric!r}. {suggest(metric, metrics)}"
                raise on_all_hosts(ConfigError(problem, key))

    def _is_of_idle_phase(self, metric: str, metrics: Metrics) -> bool:
        phases = self._job.config.phase_names
        if not (phases and metric.startswith("train/")):
            return False
        phase = next((name for name in phases if metric.startswith(f"train/{name}/")), phases[0])
        return f"train/{phase}/loss" not in metrics


def _steps_counted(window: Meters, prefix: str) -> float:
    """Returns how many steps the sums cover. Each that was not skipped adds a gradient's norm of weight 1."""
    grad_norm = window.get(f"{prefix}grad_norm")
    return grad_norm.weight if isinstance(grad_norm, Mean) else 0


def _tokens_per_step(record: MetricAccumulator, phases: Sequence[str]) -> float | None:
    prefix = f"{phases[0]}/" if phases else ""
    tokens = record.window.get(f"{prefix}tokens")
    steps = _steps_counted(record.window, prefix)
    if not isinstance(tokens, Total) or tokens.shape or not steps:
        return None
    return tokens.compute() / steps
