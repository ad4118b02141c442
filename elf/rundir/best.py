"""Which checkpoint is best. Each one has a scores.json, with its metrics and the data that they were measured on."""

import json
import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from elf.config.schema import Section
from elf.errors import warn
from elf.rundir import manifest, upgrade
from elf.rundir.directory import RunDir, StepDir
from elf.rundir.manifest import RunInfo, read_array_manifest
from elf.storage import files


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


class Scores(NamedTuple):
    """The content of a checkpoint's scores.json."""

    metrics: Mapping[str, float]
    eval_sets: Mapping[str, str]
    """A digest of each evaluation set, by the prefix of its metrics."""

    def write(self, folder: StepDir) -> None:
        with files.atomic_write(folder.scores_file) as unfinished:
            unfinished.write_text(json.dumps(self._asdict()))


class Scoreboard:
    """The scores of a run's checkpoints. Two are compared only if they were measured on the same evaluation set."""

    def __init__(self, rundir: RunDir, config: BestConfig | None, run: RunInfo) -> None:
        """`run` describes the run as it is now. Without `config`, no step is best, and nothing is read."""
        self._rundir = rundir
        self._config = config
        self._run = run
        self._eval_sets = {prefix: fingerprint["digest"] for prefix, fingerprint in run.eval_sets.items()}
        self._scores: dict[int, Scores] = {}
        self._unscored: set[int] = set()
        self.upgraded: dict[int, Scores] = {}
        """The scores that were found elsewhere than in scores.json. The run that holds the lock stores them there."""
        for step in rundir.checkpoints.steps() if config else ():
            self._load(rundir.checkpoints.at(step))

    def add(self, step: int, metrics: Mapping[str, Any]) -> bool:
        """Takes in the metrics of a step, and returns whether it is the best so far."""
        if not metrics:
            return False
        self._scores = {best: self._scores[best] for best in self._best_by_set().values()}
        self._scores[step] = Scores(_finite_numbers(metrics), self._eval_sets)
        return self.best_step() == step

    def scores(self, step: int) -> Scores:
        """Returns the scores of the step that was added last. They are empty for a later one."""
        return self._scores.get(step, Scores({}, self._eval_sets))

    def best_step(self) -> int | None:
        """Returns the best step on the present evaluation set."""
        return self._best_by_set().get(self._deciding_set(self._eval_sets))

    def steps_to_keep(self) -> set[int]:
        """Returns the best step on each evaluation set that the run has had, and any step whose scores are unknown."""
        return {*self._best_by_set().values(), *self._unscored}

    def _best_by_set(self) -> dict[str | None, int]:
        """Returns the best step by the digest of its evaluation set. The earliest step wins among equals."""
        best: dict[str | None, tuple[float, int]] = {}
        for step, scores in sorted(self._scores.items()):
            value = score(scores.metrics, self._config) if self._config else None
            eval_set = self._deciding_set(scores.eval_sets)
            if value is not None and (eval_set not in best or value > best[eval_set][0]):
                best[eval_set] = value, step
        return {eval_set: step for eval_set, (_, step) in best.items()}

    def _deciding_set(self, digests: Mapping[str, str]) -> str | None:
        """Returns the digest of the set that the metric is measured on."""
        return digests.get(self._config.metric.partition("/")[0]) if self._config else None

    def _load(self, folder: StepDir) -> None:
        try:
            read_array_manifest(folder)
            scores = manifest.reading(folder.path, "scores", lambda: self._read(folder))
        except manifest.Damaged as damage:
            scores = None
            if folder.step in self._rundir.checkpoints.steps():  # Otherwise a live run has just removed it.
                warn(f"{folder} is damaged, so it cannot count as the best checkpoint: {damage}.")
        if scores:
            self._scores[folder.step] = scores
        else:
            self._unscored.add(folder.step)

    def _read(self, folder: StepDir) -> Scores | None:
        if folder.scores_file.exists() or not upgrade.predates_scores_file(folder.manifest_file):
            return Scores(**json.loads(folder.scores_file.read_bytes()))
        found = upgrade.scores(folder.manifest_file, self._rundir.metrics_file, self._run.config, self._eval_sets)
        if found:
            metrics, eval_sets = found
            self.upgraded[folder.step] = Scores(_finite_numbers(metrics), eval_sets)
        return self.upgraded.get(folder.step)


def _finite_numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    scores = {name: value for name, value in metrics.items() if name.startswith(("train/", "eval"))}
    return {name: value for name, value in scores.items() if isinstance(value, int | float) and math.isfinite(value)}
