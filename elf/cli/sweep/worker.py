"""One worker of a sweep. It takes a trial that nobody has, runs it in another process, and repeats that."""

import contextlib
import json
import pickle
import signal
import subprocess
import sys
from typing import Any

from elf import console
from elf.cli.sweep import proposals, trial
from elf.cli.sweep.definition import SweepConfig, describe
from elf.cluster.signals import StopSignals
from elf.config.layers import Layers
from elf.diagnostics.changes import differences
from elf.errors import ConfigError, Stopped, listing
from elf.redaction import redacted
from elf.rundir.trials import SweepDir, Trial
from elf.storage.locks import Lock

_POLL_SECONDS = 0.1
_TRIES = 2  # A process that is killed may not be at fault, so it gets to resume once.


class Worker:
    def __init__(self, folder: SweepDir, sweep: SweepConfig, config: Layers, signals: StopSignals) -> None:
        self._folder = folder
        self._sweep = sweep
        self._config = config
        self._signals = signals

    def begin(self) -> None:
        """Checks the trials' values, unless that has been done. It refuses to mix two sweeps in one folder."""
        self._folder.check_usable()
        definition = json.loads(json.dumps({"sweep": self._sweep.plain(), "config": self._config.values}))
        if self._is_stored(definition):
            return
        console.say("Checking the sweep's values.")
        if code := self._spawn(None):
            raise SystemExit(code)
        with self._folder.alone():
            if not self._is_stored(definition):
                self._folder.write_definition(definition)

    def work(self) -> None:
        """Returns once every trial has ended, or is with another worker."""
        while claimed := self._claim():
            unfinished, lock = claimed
            with contextlib.closing(lock):
                console.say(f"\nTrial {unfinished.trial} of {self._sweep.trial_count}: {describe(unfinished.values)}")
                ended = self._run(unfinished)
            outcome = ended.error or f"{self._sweep.metric} is {ended.score:.6g}."
            console.say(f"Trial {ended.trial} is {ended.state}, at step {ended.step}: {outcome}")
            with self._folder.alone():
                self._folder.write_table(self._folder.read_trials())

    def _is_stored(self, definition: dict[str, Any]) -> bool:
        stored = self._folder.read_definition()
        if not stored:
            return False
        changed = differences(redacted(stored), redacted(definition))
        is_before_any_result = not any(trial.state for trial in self._folder.read_trials())
        allowed = {"sweep.trials", "sweep.prune", *(["sweep.metric", "sweep.mode"] if is_before_any_result else [])}
        if refused := [f"{key} was {json.dumps(old)}" for key, (old, _) in changed.items() if key not in allowed]:
            raise ConfigError(
                f"{self._folder.path} holds another sweep, in which {listing(refused, 3)}. Its trials could not be "
                "compared with these. Put that back, or choose another workdir."
            )
        return not changed

    def _claim(self) -> tuple[Trial, Lock] | None:
        """Returns a trial that was left unfinished, or else a new one."""
        while True:
            self._signals.check()
            for candidate in self._folder.read_trials():
                if not candidate.state and (lock := self._folder.claim(candidate.trial)):
                    if not self._folder.read_trial(candidate.trial).state:  # It may have ended just now.
                        return candidate, lock
                    lock.close()
            with self._folder.alone():
                trials = self._folder.read_trials()
                number = min(set(range(len(trials) + 1)) - {trial.trial for trial in trials})
                if number >= self._sweep.trial_count:
                    return None
                new = Trial(number, proposals.propose(self._sweep, trials, self._config.values.get("seed", 0)))
                self._folder.write_trial(new)

    def _run(self, unfinished: Trial) -> Trial:
        for _ in range(_TRIES):
            code = self._spawn(unfinished.trial)
            if (result := self._folder.read_trial(unfinished.trial)).state:
                return result
        cause = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        result = trial.failed(self._folder, unfinished, f"its process {cause}.")
        self._folder.write_trial(result)
        return result

    def _spawn(self, number: int | None) -> int:
        """Returns the process's exit code. It raises if the worker has to end too."""
        request = trial.Request(str(self._folder.path), self._sweep.plain(), self._config, number)
        with subprocess.Popen(
            [sys.executable, "-P", "-m", trial.__name__], stdin=subprocess.PIPE, bufsize=0
        ) as process:
            assert process.stdin
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(pickle.dumps(request))
            is_told = False
            while process.poll() is None:
                if self._signals.is_requested and not is_told:
                    process.send_signal(signal.SIGTERM)
                    is_told = True
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
        self._signals.check()
        if process.returncode in (Stopped().code, -signal.SIGTERM):
            raise Stopped
        if process.returncode in trial.SWEEP_CANNOT_GO_ON:
            raise SystemExit(process.returncode - 100)
        return process.returncode
