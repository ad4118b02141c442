"""One worker of a sweep. It takes a trial that nobody has, runs it in another process, and repeats that."""

import contextlib
import dataclasses
import json
import pickle
import signal
import subprocess
import sys
from typing import Any

from elf import console
from elf.cli.sweep import proposals, scores, trial
from elf.cli.sweep.definition import SweepConfig, describe
from elf.cluster.signals import StopSignals
from elf.config.layers import Layers
from elf.diagnostics.changes import differences
from elf.errors import ConfigError, Stopped, listing
from elf.redaction import redacted
from elf.rundir.trials import SweepDir, Trial, exact_text, ranked
from elf.storage.locks import Lock

_POLL_SECONDS = 0.1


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
        self._check()
        with self._folder.alone():
            if not self._is_stored(definition):
                self._folder.write_definition(definition)

    def work(self) -> None:
        """Returns once every trial has ended, or is with another worker."""
        self._complete_results()
        while claimed := self._claim():
            unfinished, lock = claimed
            with contextlib.closing(lock):
                console.say(f"\nTrial {unfinished.trial} of {self._sweep.trial_count}: {describe(unfinished.values)}")
                ended = self._run(unfinished)
            outcome = ended.error or f"{self._sweep.metric} is {ended.score:.6g}."
            console.say(f"Trial {ended.trial} is {ended.state}, at step {ended.step}: {outcome}")
            with self._folder.alone():
                self._folder.write_table(self._folder.read_trials())

    def _check(self) -> None:
        """Ends the worker unless a run can be set up with each of the values."""
        console.say("Checking the sweep's values.")
        if code := self._spawn(None):
            raise SystemExit(code)

    def _complete_results(self) -> None:
        """Reads the result of each finished trial from its run again, if its file does not say what it is based on."""
        with self._folder.alone():
            for ended in self._folder.read_trials():
                if ended.state == "finished" and not ended.scored_on:
                    self._folder.write_trial(scores.read_again(self._sweep, self._folder, ended))

    def _is_stored(self, definition: dict[str, Any]) -> bool:
        stored = self._folder.read_definition()
        if not stored:
            return False
        changed = differences(redacted(stored), redacted(definition))
        for key, old in redacted(stored["sweep"]["vary"]).items():  # Python takes 1, 1.0 and true to be equal.
            if exact_text(old) != exact_text(new := redacted(self._sweep.vary.get(key))):
                changed[f"sweep.vary.{key}"] = [old, new]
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
                is_wanted = not candidate.state and candidate.trial < self._sweep.trial_count
                if is_wanted and (lock := self._folder.claim(candidate.trial)):
                    if not self._folder.read_trial(candidate.trial).state:  # It may have ended just now.
                        return candidate, lock
                    lock.close()
            with self._folder.alone():
                if not self._add_work():
                    return None

    def _add_work(self) -> bool:
        """Leaves another unfinished trial to be claimed. It returns False if there is no need for one."""
        folder, count = self._folder, self._sweep.trial_count
        if folder.recover_lost_trials():
            return True
        trials = folder.read_trials()
        number = min(set(range(len(trials) + 1)) - {trial.trial for trial in trials})
        if number < count:
            folder.write_table(trials)  # It must not keep the line of an earlier trial with this number.
            seed = self._config.values.get("seed", 0)
            folder.write_trial(Trial(number, proposals.propose(self._sweep, trials, seed)))
            return True
        if any(not trial.state and trial.trial < count for trial in trials):
            return False
        best = ranked(trials, self._sweep.mode)[0]
        if best.score is None or folder.has_run(best.trial):
            return False
        if best.trial >= count:
            raise ConfigError(f"the run of the best trial, {best.trial}, is gone. To train it again, raise `trials`.")
        console.say(f"The run of the best trial, {best.trial}, is gone, so it is trained again.")
        folder.write_trial(Trial(best.trial, best.values))
        return True

    def _run(self, unfinished: Trial) -> Trial:
        """Returns the trial once it has ended. If the fault may lie elsewhere, the worker ends and leaves it open."""
        result = self._try(unfinished.trial)
        if not result.state:
            self._check()  # It has passed once. If it fails now, then the data, the code or the machine is at fault.
            result = self._try(unfinished.trial)
        if not result.state:
            result = scores.failed(self._folder, result, str(result.error))
            self._folder.write_trial(result)
        return result

    def _try(self, number: int) -> Trial:
        """Runs a trial's process. It returns the trial with its result, or else with the error."""
        self._folder.write_trial(dataclasses.replace(self._folder.read_trial(number), error=None))
        code = self._spawn(number)
        result = self._folder.read_trial(number)
        if result.state or result.error:
            return result
        cause = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        return dataclasses.replace(result, error=f"its process {cause}.")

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
