"""`elf sweep`. Any number of workers may work on one sweep.

Each takes a trial that no other has, runs it in a child process, and repeats that.
"""

import contextlib
import json
from pathlib import Path
from typing import Any

from elf import console
from elf.cli.sweep import search
from elf.cli.sweep.search import SweepConfig, describe
from elf.cli.sweep.trial import failed
from elf.cluster import children
from elf.cluster.signals import StopSignals
from elf.config.layers import Layers
from elf.config.schema import validate
from elf.errors import ConfigError, RunError, Stopped, listing
from elf.redaction import redacted
from elf.report import page
from elf.rundir.differences import differences
from elf.rundir.trials import SweepDir, Trial, exact_text, ranked, value_text
from elf.storage.locks import Lock

_POLL_SECONDS = 0.1


def work(sweep_file: Layers, config: Layers, workdir: Path, signals: StopSignals) -> None:
    """Runs trials until none is left to take. The last worker to finish also writes the results."""
    with sweep_file.locating_errors():
        sweep = validate(SweepConfig, sweep_file.values)
    folder = SweepDir(workdir)
    worker = _Worker(folder, sweep, config, signals)
    worker.begin()
    worker.run_trials()
    _publish(folder, sweep)


class _Worker:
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

    def run_trials(self) -> None:
        """Returns once every trial has ended, or is with another worker."""
        with self._folder.alone():
            for ended in self._folder.read_trials()[: self._sweep.trial_count]:
                # A result that does not say what it was scored on is read from its run again, which trains no further.
                if ended.state == "finished" and not ended.scored_on and self._folder.has_run(ended.trial):
                    self._folder.write_trial(Trial(ended.trial, ended.values))
        while claimed := self._claim():
            unfinished, lock = claimed
            with contextlib.closing(lock):
                console.say(f"\nTrial {unfinished.trial} of {self._sweep.trial_count}: {describe(unfinished.values)}")
                ended = self._run(unfinished.trial)
            outcome = ended.error or f"{self._sweep.metric} is {ended.score:.6g}."
            console.say(f"Trial {ended.trial} is {ended.state}, at step {ended.step}: {outcome}")
            with self._folder.alone():
                self._folder.write_table(self._folder.read_trials())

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
            folder.write_trial(Trial(number, search.propose(self._sweep, trials, seed)))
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

    def _run(self, number: int) -> Trial:
        """Returns the trial once it has ended. If the fault may lie elsewhere, the worker ends and leaves it open."""
        result, how = self._in_child(number)
        if not (result and result.state):
            self._check()  # It has passed once. If it fails now, then the data, the code or the machine is at fault.
            result, how = self._in_child(number)
        if not (result and result.state):
            error = str(result.error) if result else f"its process {how}."
            result = failed(self._folder, self._folder.read_trial(number), error)
            self._folder.write_trial(result)
        return result

    def _check(self) -> None:
        """Ends the worker unless a run can be set up with each of the values."""
        console.say("Checking the sweep's values.")
        _, how = self._in_child(None)
        if how.code:
            raise RunError(f"the process that checks the sweep's values {how}. See its messages above.")

    def _in_child(self, number: int | None) -> tuple[Trial | None, children.Exited]:
        """Runs `trial.main` to its end. It returns any trial that came back, and stores one that has ended."""
        child = children.Child("elf.cli.sweep.trial:main", self._sweep, self._config, str(self._folder.path), number)
        reply = None
        is_told_to_stop = False
        try:
            while True:
                if self._signals.is_requested and not is_told_to_stop:
                    child.terminate()
                    is_told_to_stop = True
                reply = child.receive(_POLL_SECONDS) or reply
        except children.Exited as exited:
            how = exited
        finally:
            children.kill_all([child])
        if isinstance(reply, Trial) and reply.state:
            self._folder.write_trial(reply)
        self._signals.check()
        if isinstance(reply, Exception):
            raise reply
        if how.code == Stopped().code:  # The signal came only to the child.
            raise Stopped
        return reply, how


def _publish(folder: SweepDir, sweep: SweepConfig) -> None:
    """Prints the ranked table, and writes the best config and the report."""
    with folder.alone():
        trials = folder.read_trials()
        folder.write_table(trials)
        if running := [trial.trial for trial in trials if not trial.state and trial.trial < sweep.trial_count]:
            console.say(f"\nNo trial is left to take. Other workers are running {listing(running)}.")
            console.say("The last one writes the results. If one of them dies, run the same command again.")
            return
        ranking = ranked(trials, sweep.mode)
        rows = []
        for trial in ranking:
            score = "" if trial.score is None else f"{trial.score:.6g}"
            values = [value_text(trial.values[key]) for key in sweep.vary]
            rows.append([str(trial.trial), score, str(trial.state), f"{trial.step:,}", *values])
        console.say("\n" + console.table(["trial", sweep.metric, "state", "step", *sweep.vary], rows))
        best = ranking[0]
        if best.state == "failed":
            raise RunError(f"every trial has failed. For trial {best.trial}, the cause is: {best.error}")
        folder.write(folder.best_file, folder.run(best.trial).config_file.read_text())
        page.write_sweep(folder, folder.report_file)
    console.say(f"The best is {folder.run(best.trial)}, and its config is {folder.best_file}.")
    if best.step in folder.run(best.trial).checkpoints.steps():
        console.say(f"The weights that had its score are those of --step={best.step} --weights={sweep.weights}.")
    else:
        console.say(f"Its checkpoint of step {best.step} is gone. To get those weights, train that config.")
    console.say(f"The report is {folder.report_file}.")
