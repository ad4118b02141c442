"""Says why the guard has skipped a step."""

import operator
import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from elf import trees
from elf.errors import listing
from elf.meters import step_means
from elf.step.guard import Verdict
from elf.step.train import Statistics
from elf.trainer.build import Job
from elf.trainer.dispatch import Span


class Skip(NamedTuple):
    step: int
    verdict: Verdict
    reason: str


def in_span(job: Job, span: Span) -> Iterator[Skip]:
    """Yields the span's skipped steps, in order."""
    for row in np.flatnonzero(~span.is_accepted).tolist():
        statistics = jax.tree.map(operator.itemgetter(row), span.statistics)
        verdict = Verdict(int(statistics.verdict))
        yield Skip(span.first_step + row, verdict, _reason(job, verdict, statistics))


def replay_command(workdir: object, step: int) -> str:
    return f"elf replay --workdir={shlex.quote(str(workdir))} --step={step}"


def _reason(job: Job, verdict: Verdict, statistics: Statistics) -> str:
    learner = job.learner
    if verdict is Verdict.PASSED_OVER:
        return "guard.skip_steps passes over its data"
    if verdict is Verdict.SPIKE:
        return f"it is a spike, with {' and '.join(_measurements(job, statistics))}"
    if verdict is Verdict.NO_WEIGHT:
        names = [name for name, loss, norm in _by_phase(job, statistics) if norm.weight and not loss.weight > 0]
        return f"its {names[0]}loss has no weight, in any row"

    nan_fields = listing(_names_of(job.feed.batch_shapes(), statistics.has_nan), 3)
    nan_remark = f". The batch has NaN in {nan_fields}" if nan_fields else ""
    if verdict is Verdict.LOSS:
        losses = ((name, loss) for name, loss, _ in _by_phase(job, statistics))
        name, loss = next((name, loss) for name, loss in losses if not np.isfinite(loss.total + loss.weight))
        value = loss.total if np.isfinite(loss.weight) else np.nan
        return f"its {name}loss is {value}{nan_remark}"
    if verdict is Verdict.STATE:
        arrays = _names_of(learner.abstract_state.model_state, ~statistics.is_state_finite)
        return f"the model's state is not finite, in {listing(arrays, 3)}{nan_remark}"

    norms = zip(learner.trainable_names, statistics.grad_norms, strict=True)
    parameters = listing((name for name, norm in norms if not np.isfinite(norm)), 3)
    reason = f"the gradient of {parameters} is not finite" if parameters else "the norm of its gradient overflows"
    if not nan_fields:
        return f"{reason}, though the loss is"
    return (
        f"{reason}, though the loss is{nan_remark}. A weight of 0 hides those from the loss, but not from the "
        "gradient, where 0 x NaN is NaN. Replace them before the model sees them, as with jnp.nan_to_num"
    )


def _by_phase(job: Job, statistics: Statistics) -> Iterator[tuple[str, Any, Any]]:
    """Yields each phase's name for a message, and the meters of its loss and its gradient's norm."""
    for prefix in job.learner.objective.prefixes:
        yield prefix.replace("/", " "), statistics.meters[f"{prefix}loss"], statistics.meters[f"{prefix}grad_norm"]


def _measurements(job: Job, statistics: Statistics) -> Iterator[str]:
    """Yields the loss and the gradient norm of each phase that ran, as text."""
    for name, loss, norm in _by_phase(job, statistics):
        if norm.weight:
            yield f"a {name}loss of {step_means(loss):.4g} and a {name}gradient norm of {step_means(norm):.4g}"


def _names_of(tree: trees.Tree, is_marked: np.ndarray) -> list[str]:
    """Returns the names of the marked arrays. `is_marked` has a value for each of the tree's arrays of floats."""
    names = [name for name, leaf in trees.flatten(tree).items() if trees.is_inexact(leaf)]
    return [name for name, mark in zip(names, is_marked, strict=True) if mark]
