"""The layout of a sweep's directory, and the lock on each of its trials. docs/sweeps.md describes the files."""

import contextlib
import dataclasses
import json
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from elf.errors import ConfigError, listing, warn
from elf.redaction import redacted
from elf.rundir import records
from elf.rundir.directory import SWEEP_DEFINITION, RunDir, StepDir
from elf.storage import access, files, locks

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Trial:
    trial: int
    values: dict[str, Any]
    state: Literal["finished", "pruned", "failed"] | None = None
    """It is None until the trial has ended."""
    score: float | None = None
    step: int = 0
    """The step that had the score, or at which the trial failed."""
    error: str | None = None
    """Why it has failed."""
    scored_on: dict[str, str | None] | None = None
    """The `digest` of the metric's evaluation set when the trial began, and the `version` of elf that made that."""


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
        with access.accessing(self.path):
            if self.path.exists() and not self.path.is_dir():
                raise ConfigError(f"{self.path} is not a directory. Choose another workdir.")
            entries = [entry.name for entry in files.children(self.path)]
            own = (self.table_file.name, self.best_file.name, self.report_file.name, RunDir(self.path).config_file.name)
            in_the_way = [name for name in entries if name in own or name.isdecimal()]
            in_the_way += [self._states.name] if self._numbers() else []
            if in_the_way and not self.definition_file.exists():
                raise ConfigError(
                    f"{self.path} is not a sweep's, and has {listing(in_the_way)}. Choose another workdir."
                )

    def run(self, number: int) -> RunDir:
        return RunDir(self.path / str(number))

    def has_run(self, number: int) -> bool:
        return files.exists(self.run(number).config_file)

    def read_definition(self) -> dict[str, Any] | None:
        if not files.exists(self.definition_file):
            return None
        return self._read(self.definition_file, dict, "Put back a good copy, or choose another workdir.")

    def write_definition(self, definition: Mapping[str, Any]) -> None:
        self.write(self.definition_file, json.dumps(definition, indent=2) + "\n")

    def read_trials(self) -> list[Trial]:
        return [self.read_trial(number) for number in self._numbers()]

    def read_trial(self, number: int) -> Trial:
        return self._read(self._states / f"{number}.json", Trial, "Remove it, and run the sweep again.")

    def write_trial(self, trial: Trial) -> None:
        self.write(self._states / f"{trial.trial}.json", json.dumps(dataclasses.asdict(trial)) + "\n")

    def recover_lost_trials(self) -> bool:
        """Gives each run whose trial has lost its file the values from the table. Call it inside `alone`.

        A run that the table lacks is set aside, since other values must never go on from its checkpoints.
        It returns whether there was any such run.
        """
        numbers = {int(name) for name in files.names_in(self.path) if name.isdecimal()}
        lost = sorted(numbers - set(self._numbers()))
        for number in lost:
            lines = self.table_file.read_bytes().splitlines() if files.exists(self.table_file) else []
            listed = [line for line in map(records.parse, lines) if line and line.get("trial") == number]
            if listed:
                self.write_trial(Trial(number, listed[0]["values"]))
                continue
            with files.writing(self.run(number).path):
                moved = StepDir(self.run(number).path).set_aside("unknown")
            warn(f"the values of trial {number} are lost, so its run is moved to {moved}, and the trial starts anew.")
        return bool(lost)

    def write_table(self, trials: list[Trial]) -> None:
        """Writes a line for each trial that has ended."""
        lines = []
        for trial in (trial for trial in trials if trial.state):
            line = {"trial": trial.trial, "workdir": self.run(trial.trial).path.name} | dataclasses.asdict(trial)
            del line["scored_on"]
            lines.append(json.dumps({key: value for key, value in line.items() if key != "error" or value}) + "\n")
        self.write(self.table_file, "".join(lines))

    def write(self, file: Path, text: str) -> None:
        with files.writing(file):
            files.replace(file, redacted(text))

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
            with files.writing(file), access.accessing(file):
                return locks.take(file, landmark=self.definition_file)
        except locks.TakenError:
            return None

    def _numbers(self) -> list[int]:
        names = (name.removesuffix(".json") for name in files.names_in(self._states))
        return sorted(int(name) for name in names if name.isdecimal())

    def _read(self, file: Path, kind: Callable[..., T], remedy: str) -> T:
        try:
            with access.accessing(file, passing=ValueError):
                return kind(**json.loads(file.read_bytes()))
        except (ValueError, TypeError) as error:
            raise ConfigError(f"{file} is damaged ({error}). {remedy}") from None


def ranked(trials: list[Trial], mode: str) -> list[Trial]:
    """Returns the trials that have ended, the best first. One that was pruned comes after all that have finished."""
    sign = 1 if mode == "min" else -1

    def rank(trial: Trial) -> tuple[int, float]:
        return ["finished", "pruned", "failed"].index(str(trial.state)), sign * (trial.score or 0)

    return sorted((trial for trial in trials if trial.state), key=rank)


def place_of(value: Any, choices: Sequence[Any]) -> int:
    """Returns a value's index in a list. Unlike `list.index`, it tells `1`, `1.0` and `true` apart."""
    return [exact_text(choice) for choice in choices].index(exact_text(value))


def exact_text(value: Any) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def value_text(value: Any) -> str:
    """Returns a value in full, as a flag would give it. A text has quotes only if it would pass for another value."""
    if isinstance(value, str):
        try:
            json.loads(value)
        except ValueError:
            return value
    return json.dumps(value, ensure_ascii=False)
