"""After which steps a run logs, evaluates, samples and saves."""

import dataclasses
import math

from elf import console
from elf.config.durations import Timeline
from elf.errors import ConfigError
from elf.monitor.writers import ProfileConfig
from elf.task import Task, hook
from elf.trainer.config import Config


@dataclasses.dataclass(frozen=True)
class Every:
    """A set of steps: the multiples of an interval, and the last step."""

    interval: int | None
    last: int | None

    def __contains__(self, step: int) -> bool:
        return step == self.last or bool(step and self.interval and step % self.interval == 0)

    def skips(self, step: int) -> bool:
        """Returns whether the set has other steps, but not this one."""
        return bool(self.last) and step not in self

    def count(self) -> int:
        return math.ceil(self.last / (self.interval or self.last)) if self.last else 0


NEVER = Every(None, None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Triggers:
    stop: int
    """The step at which this process stops. It may be before the run's last step."""
    log: Every
    eval: Every
    task_eval: Every
    sample: Every
    save: Every
    milestone: Every
    snapshot: Every
    profile: range
    """How many steps are done when each traced step starts."""

    def next_after(self, step: int) -> int:
        """Returns the next step at which anything is due."""
        candidates = [self.stop, *(edge for edge in self._profile_edges if edge > step)]
        for every in (self.log, self.eval, self.task_eval, self.sample, self.save, self.milestone, self.snapshot):
            if every.interval:
                candidates.append(step + every.interval - step % every.interval)
        return min(candidates)

    def evaluates(self, step: int) -> bool:
        """Returns whether the step's record waits for an evaluation, or for samples."""
        return step in self.eval or step in self.task_eval or step in self.sample

    def saves(self, step: int) -> bool:
        return step in self.save or step in self.milestone

    def needs_state(self, step: int) -> bool:
        """Returns whether the host has to wait for the device at this step."""
        is_edge = step in (self.stop, *self._profile_edges)
        return is_edge or self.evaluates(step) or self.saves(step) or step in self.snapshot

    @property
    def _profile_edges(self) -> tuple[int, int]:
        return self.profile.start, self.profile.stop


def make_triggers(
    config: Config, task: Task, timeline: Timeline, stop_after_step: int | None, *, has_eval_sets: bool
) -> Triggers:
    last = timeline.total_steps

    def every(duration: int | str | None) -> Every:
        return Every(timeline.interval(duration) if duration else None, last)

    return Triggers(
        stop=last if stop_after_step is None else min(stop_after_step, last),
        log=every(config.log.every),
        eval=every(config.eval.every) if has_eval_sets else NEVER,
        task_eval=every(config.eval.task_every) if hook(task, "evaluate") else NEVER,
        sample=every(config.sample.every) if config.sample and hook(task, "sample") else NEVER,
        save=every(config.checkpoint.every),
        milestone=every(config.checkpoint.keep_every),
        snapshot=every(config.posthoc_every) if config.posthoc_every else NEVER,
        profile=_traced_steps(config.log.profile, timeline),
    )


def _traced_steps(config: ProfileConfig | None, timeline: Timeline) -> range:
    if not config:
        return range(0)
    start = timeline.steps(config.start)
    if not 0 <= start < timeline.total_steps:
        raise ConfigError(
            f"{config.start} is not within the run's {console.count_text(timeline.total_steps, 'step')}.",
            "log.profile.start",
        )
    return range(start, start + config.steps)
