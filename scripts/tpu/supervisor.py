"""Takes one run from the queue to its end, through any preemptions and restarts.

It keeps two promises. It never deletes a TPU that may hold a live run, and it never exits leaving a TPU without
printing the command that deletes it.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from scripts.tpu.console import Failure, Refusal, say
from scripts.tpu.gcloud import GONE, UNKNOWN, State, Tpu
from scripts.tpu.logs import Logs
from scripts.tpu.options import Options
from scripts.tpu.signals import Signals, Stop
from scripts.tpu.workers import FOREIGN, IDLE, RUNNING, Survey, Unreachable, Workers

T = TypeVar("T")

_STOPPED = 75
_TRIES = 5
_PATIENT_TRIES = 60  # At the default pace that is over half an hour, for a repair or an outage to pass.
_INSTALL_TRIES = 3
_POLLS_BEFORE_KILL = 10  # The other workers get this long to end by themselves after one has failed.

_QUEUED = ("CREATING", "ACCEPTED", "WAITING_FOR_RESOURCES", "PROVISIONING")
_DEAD = ("SUSPENDED", "FAILED")
_UNDELETABLE = ("CREATING", "PROVISIONING", "SUSPENDING", "DELETING")


class _TpuLost(Exception):
    """Google took the TPU away, or could not give a new one. Asking again may work."""


class _NoProgress(Exception):
    """The last restarts made no progress, as a worker's log now says."""


class Supervisor:
    def __init__(self, options: Options, tpu: Tpu, archive: Path) -> None:
        self._options = options
        self._tpu = tpu
        self._archive = archive
        self._workers = Workers(tpu, options.train)
        self._logs = Logs(self._workers, tpu.name)
        self._signals = Signals()
        # These two hold until Google or the workers say otherwise.
        self._may_exist = True
        self._may_be_live = True
        self._has_heard_from_google = False
        self._has_been_active = False
        self._starts = 0

    def run(self) -> int:
        """Returns the launcher's exit code."""
        try:
            code = self._train_or_stop()
            try:
                self._clean_up()
            except Failure as error:
                say(f"error: {error}")
                return code or 1
            return code
        finally:
            self._say_what_is_left()

    def _train_or_stop(self) -> int:
        try:
            try:
                return self._train_with_restarts()
            except Stop:
                return self._stop_run()
        except (Refusal, Failure) as error:
            say(f"error: {error}")
            return 2 if isinstance(error, Refusal) else 1

    def _train_with_restarts(self) -> int:
        limit = self._options.max_restarts
        code = 1
        for restart in range(1, limit + 2):
            try:
                code = self._train_once()
                event = f"the run ended with {code}."
            except _TpuLost as loss:
                code = _STOPPED
                event = str(loss)
            except _NoProgress:
                return code
            if code in (0, 2):
                return code
            if self._options.is_check:
                say(f"{event} A --check is not restarted.")
                return 1
            if restart <= limit:
                self._signals.check()
                say(f"{event} Restart {restart} of {limit}.")
        say(f"{event} --max_restarts={limit} is used up. Run this again to go on.")
        return code

    def _train_once(self) -> int:
        self._acquire()
        survey = self._retrying(self._survey)
        if RUNNING in survey.states:
            say(f"the run is live on {self._tpu.name}. Following it.")
            self._starts += 1
        else:
            self._install(survey)
            self._start()
        return self._follow()

    def _acquire(self) -> None:
        """Returns once the TPU is active. It is created if there is none, and replaced if it is dead."""
        has_asked = False
        shown = ""
        while True:
            state = self._state()
            self._signals.check()
            if state.name == "ACTIVE" and not self._tpu.has_dead_node():
                self._has_been_active = True
                return
            if state.name not in (shown, GONE, "ACTIVE"):
                say(f"{self._tpu.name} is {state.name}.")
            shown = state.name
            is_dead = state.name in (*_DEAD, "ACTIVE")  # An active one gets here only with a dead node.
            if has_asked and (is_dead or state.name == GONE):
                raise self._request_error(state)
            if is_dead:
                self._may_be_live = False
                self._delete()
            elif state.name == GONE:
                self._create()
            if state.name in (GONE, *_QUEUED):
                has_asked = True
            self._pause()

    def _request_error(self, state: State) -> Exception:
        """Returns the error for a request that ended before its TPU could be used."""
        self._may_be_live = False
        if state.name == GONE or state.is_by_user:
            return Failure(f"somebody deleted {self._tpu.name}. Run this again to go on.")
        if state.name != "FAILED":
            return _TpuLost(f"{self._tpu.name} was preempted.")
        return self._creation_error(state.problem)

    def _creation_error(self, problem: str) -> Exception:
        message = f"Google could not create {self._tpu.name}: {problem}"
        # A request that has worked before most likely failed for a lack of capacity, which passes.
        return _TpuLost(message) if self._has_been_active else Failure(message)

    def _create(self) -> None:
        say(f"creating {self._tpu.name}.")
        self._logs.forget()
        self._may_exist = True
        reply = self._tpu.create()
        if not reply.code:
            return
        if reply.code == 2:  # This is gcloud's code for a flag that it does not take.
            self._may_exist = False
            raise Refusal(f"gcloud refused the request. Check --extra.\n{reply.problem}")
        self._pause()
        if self._state().name == GONE:  # Otherwise the request got through, and only the answer was lost.
            raise self._creation_error(reply.problem)

    def _install(self, survey: Survey) -> None:
        """Gives this launch's code to the workers, unless all of them have it."""
        tries = 0
        while not all(status.is_installed for status in survey.statuses):
            if tries == _INSTALL_TRIES:
                raise Failure(f"the install failed {tries} times, as the log says. Fix that, or give --install.")
            if tries:
                self._pause()
            tries += 1
            say("installing on the workers.")
            with self._signals.interruptible():
                self._retrying(lambda: self._workers.install(self._archive))
            survey = self._retrying(self._survey)

    def _start(self) -> None:
        if self._starts and not self._retrying(lambda: self._workers.is_worth_restarting(self._starts)):
            self._retrying(self._survey)  # The reason is in the log.
            raise _NoProgress
        self._signals.check()
        self._starts += 1
        self._may_be_live = True
        self._retrying(lambda: self._workers.start(self._starts))

    def _follow(self) -> int:
        """Prints the logs until the run has ended on every worker, and returns its exit code."""
        polls_since_failure = 0
        while True:
            self._pause()
            self._check_not_lost()
            survey = self._retrying(self._survey, is_patient=True)
            if RUNNING not in survey.states:
                code = _exit_code(survey.states)
                if code not in (0, 2):
                    self._check_not_lost()  # The end of a TPU may show in its workers first.
                return code
            if survey.states - {RUNNING, "0", str(_STOPPED)}:
                polls_since_failure += 1
            if polls_since_failure == _POLLS_BEFORE_KILL:
                say("a worker has failed, and the others still wait for it. Ending them.")
                self._retrying(lambda: self._workers.send_signal("KILL"), is_patient=True)
                polls_since_failure = 0

    def _stop_run(self) -> int:
        """Lets a live run save and end, and returns its exit code."""
        try:
            if not self._may_be_live or self._state().name != "ACTIVE":
                return _STOPPED
            if RUNNING not in self._retrying(self._survey).states:
                return _STOPPED
            self._retrying(lambda: self._workers.send_signal("TERM"))
            return self._follow()
        except _TpuLost:
            return _STOPPED

    def _survey(self) -> Survey:
        """Returns the status of all workers, once their logs are saved up to that moment."""
        survey = self._workers.survey()
        if survey.states & {RUNNING, FOREIGN}:
            self._may_be_live = True
        if FOREIGN in survey.states:
            raise Refusal(f"another run is live on {self._tpu.name}. Choose another --name, or stop that run first.")
        self._logs.follow(survey)
        if survey.problem:
            raise Unreachable(survey.problem)
        self._may_be_live = RUNNING in survey.states
        return survey

    def _retrying(self, action: Callable[[], T], *, is_patient: bool = False) -> T:
        """Returns what an action over ssh gives. A patient one waits for a repair or an outage to pass."""
        failures = 0
        while True:
            try:
                return action()
            except Unreachable as error:
                problem = str(error)
            failures += 1
            self._check_not_lost()
            if self._tpu.has_dead_node():
                self._may_be_live = False
                raise _TpuLost(f"{self._tpu.name} was preempted.")
            if self._gives_up(failures, is_patient=is_patient):
                self._may_be_live = True  # Nobody can tell.
                raise Failure(f"ssh to {self._tpu.name} keeps failing. Fix that, and run this again.\n{problem}")
            if failures == 1:
                say(f"ssh to {self._tpu.name} failed, and is tried again.\n{problem}")
            if failures == _TRIES:
                self._say_still_waiting()
            self._pause()

    def _gives_up(self, failures: int, *, is_patient: bool) -> bool:
        return failures >= (_PATIENT_TRIES if is_patient and not self._signals.is_stopping else _TRIES)

    def _check_not_lost(self) -> None:
        state = self._state()
        if state.name in (GONE, "DELETING") or (state.name != "ACTIVE" and state.is_by_user):
            self._may_be_live = False
            raise Failure(f"somebody deleted {self._tpu.name}. Run this again to go on.")
        if state.name in (*_DEAD, "SUSPENDING"):
            raise _TpuLost(f"{self._tpu.name} was preempted.")

    def _state(self) -> State:
        """Returns the TPU's state. Once Google has answered, its silence is taken for an outage at first."""
        failures = 0
        while (state := self._tpu.state()).name == UNKNOWN:
            failures += 1
            if self._gives_up(failures, is_patient=self._has_heard_from_google):
                raise Failure(f"gcloud keeps failing. Fix that, and run this again.\n{state.problem}")
            if failures == 1:
                say(f"gcloud failed, and is tried again.\n{state.problem}")
            if failures == _TRIES:
                self._say_still_waiting()
            self._pause()
        self._has_heard_from_google = True
        self._may_exist = state.name != GONE
        has_never_run = state.name in _QUEUED and not self._has_been_active
        if has_never_run or state.name in (GONE, *_DEAD, "SUSPENDING"):
            self._may_be_live = False
        return state

    def _clean_up(self) -> None:
        if self._options.keep or self._may_be_live or not self._may_exist:
            return
        self._signals.begin_clean_up()
        self._delete()

    def _delete(self) -> None:
        """Deletes the TPU, and first waits for a state in which Google allows that."""
        assert not self._may_be_live
        failures = 0
        shown = ""
        while (state := self._state()).name != GONE:
            if state.name not in _UNDELETABLE:
                say(f"deleting {self._tpu.name}.")
                reply = self._tpu.delete()
                if not reply.code:
                    self._may_exist = False
                    return
                failures += 1
                if failures == _TRIES:
                    raise Failure(f"Google does not delete {self._tpu.name}.\n{reply.problem}")
            elif state.name != shown:
                say(f"{self._tpu.name} cannot be deleted while it is {state.name}. Waiting for that to end.")
            shown = state.name
            self._pause()

    def _say_still_waiting(self) -> None:
        say(f"{self._tpu.name} is still out of reach, and the wait goes on. {self._tpu.how_to_delete()}")

    def _say_what_is_left(self) -> None:
        if self._logs.folder.is_dir():
            say(f"the workers' logs are in {self._logs.folder}.")
        if not self._has_heard_from_google:
            say(f"an earlier launch may have left {self._tpu.name}. {self._tpu.how_to_delete()}")
        elif self._may_exist:
            run = ", and a run may be live there" if self._may_be_live else ""
            say(f"{self._tpu.name} is not deleted{run}. {self._tpu.how_to_delete()}")

    def _pause(self) -> None:
        with self._signals.interruptible():
            time.sleep(self._options.poll_seconds)


def _exit_code(states: set[str]) -> int:
    """Returns one exit code for all workers. When one fails the others abort, so the lowest failure is the cause."""
    codes = {1 if state == IDLE else int(state) for state in states}
    if 2 in codes:
        return 2
    failures = codes - {0, _STOPPED}
    return min(failures) if failures else max(codes)
