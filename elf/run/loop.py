"""The training loop."""

import contextlib
import dataclasses
from collections.abc import Generator

from elf.cluster import hosts
from elf.monitor.writers import Metrics
from elf.run import records, stored
from elf.run.assemble import Run
from elf.step.state import TrainState


@dataclasses.dataclass(frozen=True)
class Record:
    step: int
    state: TrainState
    """Valid until the next record."""
    metrics: Metrics


def loop(run: Run, *, hooked: bool) -> Generator[Record, None, None]:
    """Trains to the calendar's stop. Only a `hooked` loop yields, since that makes the device wait at log steps."""
    stepper, calendar, saver = run.stepper, run.calendar, run.saver
    saves = True  # a fork starts with a checkpoint of its own
    while True:
        step, metrics = stepper.step, records.write_due(run)
        if _is_best(run, metrics) or saves:
            _save(run)
        if hooked and metrics:
            yield Record(step, stepper.state, metrics)
        run.stops.check()
        saver.check()
        if step >= calendar.stop:
            return
        stepper.dispatch(until=calendar.next_after(step))
        saves = calendar.saves(stepper.step) or saver.is_overdue(stepper.clock)
        pause = saves or calendar.needs_state(stepper.step) or (hooked and stepper.step in calendar.log)
        for span in stepper.finished(wait=pause):
            records.count(run, span)


def finish(run: Run) -> None:
    """However the loop ended: takes in the steps still on the device, and saves."""
    try:
        for span in run.stepper.finished(wait=True):
            records.count(run, span)
    finally:
        with contextlib.suppress(Exception):  # what is not written now stays due, and fails again after the resume
            records.write_due(run, may_evaluate=False)
        if not run.stepper.has_failed:
            _save(run)
        run.saver.settle()


def _is_best(run: Run, metrics: Metrics) -> bool:
    """The first host decides: a task's own score might differ between them."""
    step = run.stepper.step
    can_be = bool(run.config.checkpoint.best) and run.calendar.needs_state(step)
    return can_be and hosts.gather(run.saver.consider(step, metrics))[0]


def _save(run: Run) -> None:
    if run.stepper.step > run.saver.step:
        run.log.sync()
        facts = run.facts | {"tally": run.tally.to_json()}
        run.saver.save(stored.to_checkpoint(run.stepper.state, run.stepper.step, run.plan, facts), run.stepper.clock)
