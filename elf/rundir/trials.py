"""The layout of a sweep's directory, and the lock on each of its trials. docs/sweeps.md describes the files."""

import contextlib
import dataclasses
import json
import random
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from elf.errors import ConfigError, listing
from elf.redaction import redacted
from elf.rundir.directory import SWEEP_DEFINITION, RunDir
from elf.storage import files, locks


@dataclasses.dataclass(frozen=True)
class Trial:
    trial: int
    values: dict[str, Any]
    state: Literal["finished", "pruned", "failed"] | None = None
    """It is None until the trial has ended."""
    score: float | None = None
    step: int = 0
    error: str | None = None


class SweepDir:
    """Each trial has one small file, which only the holder of its lock replaces. All else is made from those."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.definition_file = path / SWEEP_DEFINITION
        self.table_file = path / "trials.jsonl"
        self.best_file = path / "best.yaml"
        self.report_file = path / "report.html"
        self._states = path / "states"

    def check_usable(self) -> None:
        """Refuses a folder in which a sweep would write over something else."""
        with files.accessing(self.path):
            if self.path.exists() and not self.path.is_dir():
                raise ConfigError(f"{self.path} is not a directory. Choose another workdir.")
            entries = [entry.name for entry in files.children(self.path)]
            own = (self.table_file.name, self.best_file.name, self.report_file.name, RunDir(self.path).config_file.name)
            in_the_way = [name for name in entries if name in own or name.isdecimal()]
            if in_the_way and not self.definition_file.exists():
                raise ConfigError(
                    f"{self.path} is not a sweep's, and has {listing(in_the_way)}. Choose another workdir."
                )

    def run(self, number: int) -> RunDir:
        return RunDir(self.path / str(number))

    def read_definition(self) -> dict[str, Any] | None:
        return self._read(self.definition_file) if files.exists(self.definition_file) else None

    def write_definition(self, definition: Mapping[str, Any]) -> None:
        self.write(self.definition_file, json.dumps(definition, indent=2) + "\n")

    def read_trials(self) -> list[Trial]:
        names = (name.removesuffix(".json") for name in files.names_in(self._states))
        return [self.read_trial(number) for number in sorted(int(name) for name in names if name.isdecimal())]

    def read_trial(self, number: int) -> Trial:
        return Trial(**self._read(self._states / f"{number}.json"))

    def write_trial(self, trial: Trial) -> None:
        self.write(self._states / f"{trial.trial}.json", json.dumps(dataclasses.asdict(trial)) + "\n")

    def write_table(self, trials: list[Trial]) -> None:
        """Writes a line for each trial that has ended."""
        lines = []
        for trial in (trial for trial in trials if trial.state):
            line = {"trial": trial.trial, "workdir": self.run(trial.trial).path.name} | dataclasses.asdict(trial)
            lines.append(json.dumps({key: value for key, value in line.items() if key != "error" or value}) + "\n")
        self.write(self.table_file, "".join(lines))

    def write(self, file: Path, text: str) -> None:
        with files.writing(file), files.atomic_write(file) as unfinished:
            unfinished.write_text(redacted(text), encoding="utf-8")

    def claim(self, number: int) -> locks.Lock | None:
        """Returns the lock on a trial, or None if another worker has it. A worker that dies gives it up."""
        return self._try_lock(f"{number}.lock")

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Waits until no other worker is inside such a block."""
        while not (lock := self._try_lock("sweep.lock")):
            time.sleep(random.uniform(0.1, 0.5))
        with contextlib.closing(lock):
            yield

    def _try_lock(self, name: str) -> locks.Lock | None:
        file = self._states / name
        try:
            with files.writing(file), files.accessing(file):
                return locks.take(file, landmark=self.definition_file)
        except locks.TakenError:
            return None

    def _read(self, file: Path) -> dict[str, Any]:
        try:
            with files.accessing(file, passing=ValueError):
                return json.loads(file.read_bytes())
        except ValueError as error:
            raise ConfigError(f"{file} is damaged ({error}). Mend it, or remove it.") from None


def ranked(trials: list[Trial], mode: str) -> list[Trial]:
    """Returns the trials that have ended, the best first. One that was pruned comes after all that have finished."""
    sign = 1 if mode == "min" else -1

    def rank(trial: Trial) -> tuple[int, float]:
        return ["finished", "pruned", "failed"].index(str(trial.state)), sign * (trial.score or 0)

    return sorted((trial for trial in trials if trial.state), key=rank)


def value_text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
