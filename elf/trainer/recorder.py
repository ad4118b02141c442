"""Adds up the results of steps, and hands a record to every writer at each log or evaluation step."""

import math
from collections.abc import Sequence
from typing import Any

from elf import meters
from elf.errors import ConfigError, RunError, during, on_all_hosts, suggest
from elf.meters import Mean, MetricAccumulator, Metrics, Total
from elf.monitor.progress import Progress
from elf.monitor.timing import Throughput
from elf.monitor.writers import Writer
from elf.rundir.records import MetricsLog, Record
from elf.rundir.workdir import Workdir
from elf.step.loss import source_loss_name
from elf.trainer import mixture
from elf.trainer.build import Job
from elf.trainer.dispatch import Span
from elf.trainer.evaluate import summarize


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
        """`metrics_log` is one of the `writers`. Only the primary host has any."""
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
        step, triggers = span.last_step, self._job.triggers
        latest = span.hyperparameters | mixture.epoch_metrics(self._job.feed.loader, step)
        self.accumulator = self.accumulator.add(span.meters, span.streaks, latest)
        self._throughput.start(step)
        losses: Any = span.meters["loss"]
        self._progress.update_bar(
            step,
            loss=Mean(losses.total[-1], losses.weight[-1]).compute(),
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

    def log(self, step: int, scores: Metrics, steps_done: int) -> Metrics:
        """Writes all pending records, and returns that of this step if it has one. `scores` are its evaluation."""
        self.log_before(step, steps_done)
        if not self.accumulator.pending:
            return {}
        metrics = self._log_oldest(scores, steps_done)
        self._check_best_metric(step, metrics)
        return metrics

    def add_time_to_last_record(self) -> None:
        """Counts the time since the last record as a part of it, since no other record follows."""
        if self._metrics_log:
            self._workdir.check_before_logging()
            self._metrics_log.amend(self._throughput.shares(self._metrics_log.last))

    def sync(self) -> None:
        """Flushes the records to the disk, before the checkpoint that follows them. The Saver does any upload."""
        if self._metrics_log:
            self._workdir.check_before_logging()
            self._metrics_log.sync()

    def _log_oldest(self, scores: Metrics, steps_done: int) -> Metrics:
        record = self.accumulator.pending[0]
        metrics = self._training_metrics(record) | scores
        if metrics:
            metrics |= self._throughput.metrics(steps_done, _tokens_per_step(record))
            self._write(record.step, metrics)
        self.accumulator = self.accumulator.without_oldest_record()
        self._workdir.check_link()
        self._progress.show_record(record.step, metrics)
        return metrics

    def _write(self, step: int, metrics: Metrics) -> None:
        if self._write_failure:  # It may have left half a line, which only a resume cuts off.
            raise self._write_failure
        self._workdir.check_before_logging()
        try:
            for writer in self._writers:
                writer.write(step, metrics)
        except RunError as error:
            self._write_failure = error
            raise

    def _training_metrics(self, record: MetricAccumulator) -> Metrics:
        if not record.window:
            return {}
        job = self._job
        means = meters.compute(record.window)
        grad_norm = means.pop("grad_norm")
        by_source = {name: means.pop(name) for name in self._source_losses if name in means}
        with during(f"summarizing step {record.step}"):
            values = summarize(job.task, means)
        values |= {"grad_norm": grad_norm, "skipped": record.skipped}
        if not job.config.data.mixture:
            examples_seen = job.feed.loader.offset + record.step * job.config.batch_size
            values["epoch"] = examples_seen / job.info.data["examples"]
        metrics = {f"train/{name}": value for name, value in values.items()}
        # A source that had no example in these steps has no loss.
        metrics |= {name: loss for name, loss in by_source.items() if not math.isnan(loss)}
        return metrics | dict(record.hyperparameters)

    def _check_best_metric(self, step: int, metrics: Metrics) -> None:
        """The names that a task's hooks give are known only once they have run, so `build` could not check them."""
        best, triggers = self._job.config.checkpoint.best, self._job.triggers
        if not best or best.metric in metrics:
            return
        possible_sources = [triggers.eval, triggers.task_eval] if best.metric.startswith("eval") else [triggers.log]
        if all(step in every for every in possible_sources if every.last):
            problem = f"step {step} has no metric {best.metric!r}. {suggest(best.metric, metrics)}"
            raise on_all_hosts(ConfigError(problem, "checkpoint.best.metric"))


def _tokens_per_step(record: MetricAccumulator) -> float | None:
    tokens = record.window.get("tokens")
    grad_norm = record.window.get("grad_norm")
    steps = grad_norm.weight if isinstance(grad_norm, Mean) else 0  # Each step that was not skipped has weight 1.
    return tokens.compute() / steps if isinstance(tokens, Total) and steps else None
