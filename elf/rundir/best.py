"""Which checkpoint is best. Each one stores its own scores, and the evaluation data that they were measured on."""

import contextlib
import json
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, Literal, NamedTuple

from elf.config.durations import Timeline
from elf.config.schema import Section
from elf.errors import warn
from elf.rundir import faults, records, upgrade
from elf.rundir.directory import RunDir, StepDir
from elf.rundir.manifest import Manifest, RunInfo, read_manifest
from elf.storage import retries


class BestConfig(Section):
    metric: str
    """A name in metrics.jsonl, such as `eval/ema/accuracy`."""
    mode: Literal["max", "min"]
    """Whether more or less is better."""

    @property
    def weights(self) -> str:
        """The weights that the metric is measured with."""
        prefix, *rest = self.metric.split("/")
        return rest[0] if prefix.startswith("eval") and len(rest) > 1 else "raw"


def goal_of(run: RunInfo) -> BestConfig | None:
    """Returns what decides which checkpoint of a stored run is the best."""
    section = run.config["checkpoint"]["best"] or run.config.get("stop")
    return BestConfig(metric=section["metric"], mode=section["mode"]) if section else None


def score(record: Mapping[str, Any], config: BestConfig) -> float | None:
    """Returns the metric so that higher is better, or None where the record has no finite number."""
    value = record.get(config.metric)
    if not isinstance(value, int | float) or not math.isfinite(value):
        return None
    return value if config.mode == "max" else -value


class _Entry(NamedTuple):
    """The scores of one checkpoint. A checkpoint's file of scores holds these fields."""

    metrics: Mapping[str, Any]
    eval_sets: Mapping[str, str]
    """A digest of each evaluation set, by the prefix of its metrics."""


class Scoreboard:
    """The scores of a run's checkpoints. Two are compared only if they were measured on the same evaluation set."""

    def __init__(self, rundir: RunDir, config: BestConfig | None, run: RunInfo) -> None:
        """`run` describes the run as it is now."""
        self._rundir = rundir
        self._config = config
        self._run = run
        self._entries: dict[int, _Entry] = {}
        self._only_in_log: list[int] = []
        self._lost: set[int] = set()
        if config:
            self._load()

    def add(self, step: int, metrics: Mapping[str, Any]) -> bool:
        """Takes in the metrics of a step, and returns whether it is the best so far."""
        if not metrics:
            return False
        self._entries = {other: self._entries[other] for other in self.steps_to_keep() if other in self._entries}
        self._entries[step] = _Entry(_finite_numbers(metrics), _digests(self._run))
        return self.best_step() == step

    def best_step(self) -> int | None:
        """Returns the best step on the present evaluation set."""
        return self._best_by_set().get(self._deciding_set(_digests(self._run)))

    def steps_to_keep(self) -> set[int]:
        """Returns the best step on each evaluation set that the run has had, and any step whose score is lost."""
        return {*self._best_by_set().values(), *self._lost}

    def scores(self, step: int) -> Mapping[str, float] | None:
        return self._entries[step].metrics if step in self._entries else None

    def attach(self, step: int) -> None:
        """Stores the scores beside a checkpoint that was saved without them."""
        self._rundir.checkpoints.at(step).scores_file.write_text(json.dumps(self._entries[step]._asdict()))

    def attach_logged(self) -> None:
        """Stores the scores that so far only the log has. Only the run that holds the lock may do so."""
        for step in self._only_in_log:
            with contextlib.suppress(OSError):  # The log still has them.
                self.attach(step)

    def _best_by_set(self) -> dict[str | None, int]:
        """Returns the best step by the digest of its evaluation set. The earliest step wins among equals."""
        best: dict[str | None, tuple[float, int]] = {}
        for step, entry in sorted(self._entries.items()):
            value = score(entry.metrics, self._config) if self._config else None
            eval_set = self._deciding_set(entry.eval_sets)
            if value is not None and (eval_set not in best or value > best[eval_set][0]):
                best[eval_set] = value, step
        return {eval_set: step for eval_set, (_, step) in best.items()}

    def _deciding_set(self, digests: Mapping[str, str]) -> str | None:
        """Returns the digest of the set that the metric is measured on."""
        return digests.get(self._config.metric.partition("/")[0]) if self._config else None

    def _load(self) -> None:
        checkpoints = self._rundir.checkpoints
        unscored: dict[int, Manifest] = {}
        for step in checkpoints.steps():
            folder = checkpoints.at(step)
            try:
                manifest = read_manifest(folder)
            except faults.Damaged as damage:
                if step in checkpoints.steps():  # Otherwise a live run has just removed it.
                    warn(f"{folder} is damaged, so it cannot count as the best checkpoint: {damage}.")
                continue
            if entry := _read_attached(folder):
                self._entries[step] = entry
            elif manifest.scores is not None:
                self._entries[step] = _Entry(manifest.scores, _digests(manifest.run))
            else:
                unscored[step] = manifest
        if unscored:
            self._load_from_log(unscored)

    def _load_from_log(self, manifests: Mapping[int, Manifest]) -> None:
        log = self._rundir.metrics_file
        logged = retries.retrying_any_error(log, lambda: records.find(log, manifests))
        for step, manifest in manifests.items():
            if step in logged:
                self._entries[step] = _Entry(_finite_numbers(logged[step]), self._stored_digests(manifest.run))
                self._only_in_log.append(step)
            elif upgrade.lacks_scores(manifest.run.version) and _was_evaluated(manifest):
                self._lost.add(step)
                warn(f"{log.name} has lost the scores of step {step}. That checkpoint may be the best, and is kept.")

    def _stored_digests(self, stored: RunInfo) -> Mapping[str, str]:
        """elf 0.1 stored no digests, so its evaluation sets are known only by the config that named them."""
        if not upgrade.lacks_scores(stored.version):
            return _digests(stored)
        if _eval_settings(stored) == _eval_settings(self._run):
            return _digests(self._run)
        assert self._config
        prefix = self._config.metric.partition("/")[0]
        return {} if prefix == "train" else {prefix: json.dumps(_eval_settings(stored))}


def _digests(run: RunInfo) -> dict[str, str]:
    return {prefix: fingerprint["digest"] for prefix, fingerprint in run.eval_sets.items()}


def _finite_numbers(metrics: Mapping[str, Any]) -> dict[str, Any]:
    scores = {name: value for name, value in metrics.items() if name.startswith(("train/", "eval"))}
    return {name: value for name, value in scores.items() if isinstance(value, int | float) and math.isfinite(value)}


def _eval_settings(run: RunInfo) -> list[Any]:
    return [run.config["data"]["eval"], run.config["eval"]["max_examples"]]


def _was_evaluated(manifest: Manifest) -> bool:
    """Returns whether a checkpoint of elf 0.1 was saved after an evaluation of its own step."""
    step, run, config = manifest.step, manifest.run, manifest.run.config
    if not config["checkpoint"]["best"] or manifest.accumulator.is_pending(step):
        return False
    last = run.total_steps or config["steps"] or step
    timeline = Timeline(last, Fraction(run.examples, config["batch_size"]))
    intervals = [timeline.interval(every) for every in (config["eval"]["every"], config["eval"]["task_every"]) if every]
    return step == last or any(step % interval == 0 for interval in intervals)


def _read_attached(folder: StepDir) -> _Entry | None:
    def read() -> _Entry | None:
        try:
            return _Entry(**json.loads(folder.scores_file.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):  # A kill may have left half of the file.
            return None

    return retries.retrying_any_error(folder.path, read)
