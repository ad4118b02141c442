"""Looks into single steps: why one was skipped, and the norms of its parameters, gradients and updates."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from elf import selectors, trees
from elf.cluster import sharding
from elf.config.schema import show
from elf.errors import ConfigError, listing
from elf.metrics import step_means
from elf.selectors import Parameter
from elf.step.guard import Verdict
from elf.step.state import TrainState
from elf.step.train import Statistics, TrainStep
from elf.task import Batch


def replay_command(workdir: object, step: int) -> str:
    return f"elf replay --workdir={shlex.quote(str(workdir))} --step={step}"


def skip_reason(step: TrainStep, batch: Batch, statistics: Statistics) -> str:
    """Returns why the guard has skipped a step, in words. Only the fields of the `batch` matter, not its values."""
    verdict = Verdict(int(statistics.verdict))
    if verdict is Verdict.IN_SKIP_STEPS:
        return "guard.skip_steps passes over its data"
    if verdict is Verdict.SPIKE:
        return f"it is a spike, with {' and '.join(_measurements(step, statistics))}"
    if verdict is Verdict.NO_WEIGHT:
        names = [name for name, loss, norm in _by_phase(step, statistics) if norm.weight and not loss.weight > 0]
        return f"its {names[0]}loss has no weight, in any row"

    nan_fields = listing(_names_of(batch, statistics.has_nan), 3)
    nan_note = f". The batch has NaN in {nan_fields}" if nan_fields else ""
    if verdict is Verdict.LOSS:
        losses = ((name, loss) for name, loss, _ in _by_phase(step, statistics))
        name, loss = next((name, loss) for name, loss in losses if not np.isfinite(loss.total + loss.weight))
        value = loss.total if np.isfinite(loss.weight) else np.nan
        return f"its {name}loss is {value}{nan_note}"
    if verdict is Verdict.STATE:
        arrays = _names_of(step.abstract_state.model_state, ~statistics.is_state_finite)
        return f"the model's state is not finite, in {listing(arrays, 3)}{nan_note}"

    norms = zip(step.trainable_names, statistics.grad_norms, strict=True)
    parameters = listing((name for name, norm in norms if not np.isfinite(norm)), 3)
    reason = f"the gradient of {parameters} is not finite" if parameters else "the norm of its gradient overflows"
    if not nan_fields:
        return f"{reason}, though the loss is"
    return (
        f"{reason}, though the loss is{nan_note}. A weight of 0 hides those from the loss, but not from the "
        "gradient, where 0 x NaN is NaN. Replace them before the model sees them, as with jnp.nan_to_num"
    )


def _by_phase(step: TrainStep, statistics: Statistics) -> Iterator[tuple[str, Any, Any]]:
    """Yields each phase's name for a message, and the meters of its loss and its gradient's norm."""
    for prefix in step.objective.prefixes:
        yield prefix.replace("/", " "), statistics.meters[f"{prefix}loss"], statistics.meters[f"{prefix}grad_norm"]


def _measurements(step: TrainStep, statistics: Statistics) -> Iterator[str]:
    """Yields the loss and the gradient norm of each phase that ran, as text."""
    for name, loss, norm in _by_phase(step, statistics):
        if norm.weight:
            yield f"a {name}loss of {step_means(loss):.4g} and a {name}gradient norm of {step_means(norm):.4g}"


def _names_of(tree: trees.Tree, is_marked: np.ndarray) -> list[str]:
    """Returns the names of the marked arrays. `is_marked` has a value for each of the tree's arrays of floats."""
    names = [name for name, leaf in trees.flatten(tree).items() if trees.is_inexact(leaf)]
    return [name for name, mark in zip(names, is_marked, strict=True) if mark]


class Norms:
    """`log.norms`: the norms of the selected parameters, of their gradients and of their updates.

    Call `copy` before a step, and `measure` after it. The step always gives the gradients' norms, so logging
    changes neither the compiled step nor any bit of the run.
    """

    def __init__(self, step: TrainStep, parameters: list[Parameter], selector: Any) -> None:
        """`selector` is True for all trainable parameters."""
        self._places = {name: place for place, name in enumerate(step.trainable_names)}
        """Where each parameter is among a step's gradient norms."""
        self._every = {name: phase.every for phase in step.phases for name in phase.trainable_names}
        selected = self._places if selector is True else selectors.matching(selector, parameters)
        self.names = [p.name for p in parameters if p.name in selected and p.name in self._places]
        if not self.names:
            raise ConfigError(f"{show(selector)} matches no trainable parameter.")
        self._copy = jax.jit(lambda arrays: jax.tree.map(jnp.copy, arrays))
        self._measure = jax.jit(_norms, out_shardings=sharding.replicated(step.mesh))

    def copy(self, state: TrainState) -> list[jax.Array]:
        """Returns the selected parameters in buffers that the next step does not take."""
        return self._copy(self._selected(state))

    def measure(self, before: Any, state: TrainState) -> jax.Array:
        """Returns `[parameters, 2]`: the norm of each update, and of the parameter after it."""
        return self._measure(before, self._selected(state))

    def metrics(self, step: int, grad_norms: np.ndarray, measured: np.ndarray) -> Mapping[str, float]:
        """Returns the step's norms by name. A phase that was not due has neither a gradient nor an update."""
        metrics = {}
        for name, (update, param) in zip(self.names, measured.tolist(), strict=True):
            if step % self._every[name] == 0:
                metrics[f"norms/grad/{name}"] = float(grad_norms[self._places[name]])
                metrics[f"norms/update/{name}"] = update
            metrics[f"norms/param/{name}"] = param
        return metrics

    def _selected(self, state: TrainState) -> list[jax.Array]:
        params = trees.flatten(state.params)
        return [params[name] for name in self.names]


def _norms(before: list[jax.Array], after: list[jax.Array]) -> jax.Array:
    pairs = zip(before, after, strict=True)
    return jnp.sqrt(jnp.array([[((new - old) ** 2).sum(), (new**2).sum()] for old, new in pairs]))
