"""Decides whether a run has failed, because its loss has diverged or because too many of its steps were skipped.

A verdict depends only on the steps' results. Checkpoints store all that it needs, so a restart changes none.
"""

import collections
import copy
import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from elf.errors import RunError, on_all_hosts, warn
from elf.metrics import step_means
from elf.monitor.divergence import Divergence
from elf.rundir import best
from elf.step import guard
from elf.step.guard import Guard, Levels
from elf.step.loss import source_loss_name
from elf.trainer.build import Job
from elf.trainer.config import StopConfig
from elf.trainer.dispatch import Skip, Span, replay_command

_REVIEW_EVERY = 100
_LEAST_STEPS_TO_RECOVER = 1000
_GUARD_KEYS = ("guard.max_skipped", "guard.divergence")
_MENDING_KEYS = (
    *_GUARD_KEYS,
    "guard.skip_steps",
    "guard.spike",
    "optimizer",
    "phases",
    "precision",
    "matmul_precision",
    "accumulation",
    "task",
    "loss",
    "constants",
    "data.train",
    "train/examples",
    "train/sources",
)
"""A failed run goes on only if one of these has changed. They are named as in the run's history."""


class TrainingError(RunError):
    """The run itself has failed, so it would fail in the same way on any machine."""


@dataclasses.dataclass
class _State:
    """Checkpoints store these fields."""

    last_accepted: int = 0
    not_finite_steps: list[int] = dataclasses.field(default_factory=list)
    """The recent steps that were skipped for values that are not finite."""
    source: str | None = None
    """The source of a mixture whose loss is watched. The whole loss would also move with the sources' weights."""
    leads: dict[str, int] = dataclasses.field(default_factory=dict)
    """In how many steps since the last review each source had the most weight."""
    failure: str | None = None
    first_bad_step: int | None = None
    """Where the loss of a failed run rose, if it did."""
    is_at_end: bool = False
    """Whether it failed only because it ended there. Made longer, it may still recover."""


class Health:
    def __init__(self, job: Job, workdir: object, changed: Iterable[str], *, has_steps: bool) -> None:
        """`changed` names what differs since the run's checkpoint."""
        self.divergence = Divergence()
        self._job = job
        self._workdir = workdir
        self._has_steps = has_steps
        keys = _MENDING_KEYS if has_steps else _GUARD_KEYS
        self._is_mended = any(f"{key}.".startswith(f"{other}.") for key in changed for other in keys)
        self._may_rebound = bool(job.config.phases)
        self._warned_of: int | None = None
        self._has_ended_well = False
        self._state = _State()

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self._state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A failed run stays failed, unless it is mended, forked or made longer."""
        self._state = _State(**state)
        if self._is_mended or not self._job.is_resume or (self._has_steps and self._state.is_at_end):
            self._state = dataclasses.replace(self._state, failure=None, first_bad_step=None, is_at_end=False)

    @property
    def has_failed(self) -> bool:
        return bool(self._state.failure)

    def steps_to_go_back_to(self) -> list[int]:
        """Returns the last steps before a rise of the loss, even if that is too recent for a verdict.

        The first has the last good weights. The second has those to replay the rise with.
        """
        rise = self._state.first_bad_step or self.divergence.diverged_at or self.divergence.rise_step
        return [rise - 2, rise - 1] if rise and not self._has_ended_well else []

    def add(self, span: Span) -> None:
        """Takes in the results of some more steps."""
        state = self._state
        steps = np.arange(span.first_step, span.last_step + 1)
        state.last_accepted = int(steps[span.is_accepted].max(initial=state.last_accepted))
        not_finite = state.not_finite_steps + steps[np.isin(span.statistics.verdict, guard.NOT_FINITE)].tolist()
        state.not_finite_steps = [step for step in not_finite if step > span.last_step - guard.RECENT_STEPS]

        # The reviews are at fixed steps, since how steps are grouped into spans follows the clock.
        reviews = np.flatnonzero(steps % _REVIEW_EVERY == 0) + 1
        for first, end in itertools.pairwise(sorted({0, *reviews.tolist(), len(steps)})):
            if self.has_failed or not self._job.config.guard.divergence:
                return
            self._watch_loss(span, slice(first, end))
            if end in reviews:
                self._review(span.first_step + end - 1)

    def halt(self, last: Skip) -> None:
        """Notes that the guard has halted the run at this step."""
        state, most = self._state, self._job.config.guard.max_skipped
        if self.has_failed:
            return
        cause = self._describe_skips(last.step)
        if last.step - state.last_accepted > most:
            cause = (
                f"more than guard.max_skipped ({most}) steps in a row had a loss or gradient that is not finite, "
                "or no weight"
            )
        state.failure = f"Stopped at step {last.step}: {cause}. In the last one, {last.reason}."
        state.first_bad_step = self.divergence.bad_since(may_rebound=self._may_rebound, steps=1)
        state.not_finite_steps = []  # If the run goes on, then something has been mended.

    def end(self, step: int, streak: int) -> None:
        """Gives the verdict on a run that has made its last step. `streak` is the guard's."""
        state, config = self._state, self._job.config.guard
        since = self.divergence.bad_since(may_rebound=self._may_rebound) if config.divergence else None
        if since:
            self._fail_as_diverged(step, since)
        elif streak > 1 and not state.last_accepted:
            state.failure = f"Ended at step {step}, and every step was skipped."
        elif len(state.not_finite_steps) > config.most_not_finite(step, is_last=True):
            state.failure = f"Ended at step {step}: {self._describe_skips(step)}."
        state.is_at_end = self.has_failed
        self._has_ended_well = not self.has_failed

    def error(self, saved_steps: Sequence[int]) -> TrainingError:
        """Returns the error of a failed run. It names the last good step, and what to do."""
        state = self._state
        if since := state.first_bad_step:
            # A step's loss is that of the weights before it, so those are bad already.
            good = max(since - 2, 0)
            kept = [step for step in saved_steps if step <= good] or [step for step in saved_steps if step < since]
            where = f", and the checkpoint of step {max(kept)} is kept" if kept else ", and no checkpoint is that old"
            advice = (
                f"Fork the run from there or start anew, with a lower learning rate. To look at the rise, run: "
                f"{replay_command(self._workdir, since)}"
            )
        else:
            good = state.last_accepted
            where = f", and its state is saved in {self._workdir}"
            advice = (
                "Mend the data or lower the learning rate. If so many skipped steps are meant, raise "
                "guard.max_skipped. After mending the task, give --accept_changes. "
                f"To find the cause, run: {replay_command(self._workdir, self._step_to_replay())}"
            )
        return on_all_hosts(TrainingError(f"{state.failure} The last good step is {good}{where}. {advice}"))

    def _step_to_replay(self) -> int:
        return max(self._state.not_finite_steps, default=self._state.last_accepted + 1)

    def _describe_skips(self, step: int) -> str:
        return (
            f"{len(self._state.not_finite_steps)} of the last {min(step, guard.RECENT_STEPS)} steps were skipped for "
            f"values that are not finite, which is over {guard.MOST_NOT_FINITE:.0%}"
        )

    def _watch_loss(self, span: Span, rows: slice) -> None:
        config = self._job.config
        losses = self._source_losses(span, rows) if config.data.mixture else span.losses[rows]
        divergence = self.divergence
        divergence.add(span.first_step + rows.start, losses.tolist(), config.batch_size, may_rebound=self._may_rebound)
        if divergence.diverged_at and divergence.diverged_at != self._warned_of:
            self._warned_of = divergence.diverged_at
            warn(
                f"the loss has diverged since step {divergence.diverged_at}: {divergence.describe()}. The run fails "
                f"unless it recovers. To look at it, run: {replay_command(self._workdir, divergence.diverged_at)}"
            )

    def _source_losses(self, span: Span, rows: slice) -> np.ndarray:
        """Returns the losses of the watched source, and counts which source leads each step."""
        state = self._state
        names = [source.name for source in self._job.config.data.mixture]
        by_source = {name: span.statistics.meters[source_loss_name(name)] for name in names}
        weights = np.array([meter.weight[rows] for meter in by_source.values()])  # type: ignore[attr-defined]
        leaders = [names[number] for number in weights.argmax(0)]
        state.leads = dict(collections.Counter(state.leads) + collections.Counter(leaders))
        if state.source not in names:
            self._watch(leaders[0])
        return np.where(span.is_accepted, step_means(by_source[str(state.source)]), np.nan)[rows]

    def _watch(self, source: str) -> None:
        self._state.source = source
        self.divergence.load_state_dict({})

    def _review(self, step: int) -> None:
        """Gives up on a loss that has had long enough to recover. In a mixture, it turns to a new main source."""
        state = self._state
        leads, state.leads = state.leads, {}
        if leads and max(leads.values()) > 2 * leads.get(str(state.source), 0):
            self._watch(max(sorted(leads), key=leads.__getitem__))
        since = self.divergence.bad_since(may_rebound=self._may_rebound)
        if since and step - since >= max(_LEAST_STEPS_TO_RECOVER, since // 10):
            self._fail_as_diverged(step, since)

    def _fail_as_diverged(self, step: int, since: int) -> None:
        self._state.first_bad_step = since
        self._state.failure = (
            f"The loss has diverged since step {since}, and has not recovered by step {step}: "
            f"{self.divergence.describe()}. If it is meant to rise so much, set guard.divergence to false."
        )


class GuardMemory:
    """Carries the guard's state through a checkpoint. While the run trains, that state is on the devices."""

    def __init__(self, guard: Guard) -> None:
        self.state = guard.initial_state(0)
        """What the devices start with. The loop fetches it from them again before each save."""
        self._guard = guard

    def state_dict(self) -> dict[str, Any]:
        streak, levels, not_finite = self.state
        has_halted = self._guard.has_halted(streak)  # If such a run goes on, then something has been mended.
        return {
            "streak": int(streak),
            "levels": levels.to_json() if levels else None,
            "not_finite": [] if has_halted else np.flatnonzero(not_finite).tolist(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        levels = Levels.from_json(state["levels"]) if state["levels"] else None
        self.state = self._guard.initial_state(state["streak"], levels, state["not_finite"])


@dataclasses.dataclass
class _Count:
    """The best evaluation so far, and how many have missed it since. Checkpoints store these fields."""

    metric: str
    mode: str
    best_step: int | None = None
    best_score: float | None = None
    """Higher is better, whatever the mode."""
    misses: int = 0


class EarlyStopping:
    """Counts the evaluations that bring no improvement. Without a config, it never ends the run."""

    def __init__(self, config: StopConfig | None) -> None:
        self._config = config
        self._count = _Count(config.metric, config.mode) if config else None

    def state_dict(self) -> dict[str, Any] | None:
        return dataclasses.asdict(self._count) if self._count else None

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A count of another metric is dropped."""
        if self._config and (state["metric"], state["mode"]) == (self._config.metric, self._config.mode):
            self._count = _Count(**state)

    @property
    def best_step(self) -> int | None:
        return self._count.best_step if self._count else None

    @property
    def reason_to_end(self) -> str | None:
        """A text that says why the run is over, or None while it goes on."""
        count = self._count
        if not (self._config and count) or count.misses < self._config.patience:
            return None
        since = "from a value that is not finite."
        if count.best_step is not None:
            flags = f"--step={count.best_step} --weights={self._config.weights}"
            since = f"since step {count.best_step}. To use those weights in place of the last ones, give {flags}."
        return f"It ends early, since {count.metric} has not improved {since} To go on, raise stop.patience."

    def add(self, step: int, scores: Mapping[str, Any]) -> None:
        """Counts an evaluation, if it has the metric. A value that is not finite is no improvement."""
        count = self._count
        if not (self._config and count) or count.metric not in scores:
            return
        score = best.score(scores, self._config)
        if score is not None and (count.best_score is None or score > count.best_score):
            count.best_step = step
            count.best_score = score
            count.misses = 0
        else:
            count.misses += 1

    def would_end(self, step: int, scores: Mapping[str, Any]) -> bool:
        """Returns whether this evaluation would end the run, without counting it."""
        trial = copy.deepcopy(self)
        trial.add(step, scores)
        return bool(trial.reason_to_end)
