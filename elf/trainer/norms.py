"""`log.norms`: the norms of each parameter, of its gradient and of its update.

The step always gives the gradients' norms. The other two come from the weights before and after it, so logging them
changes neither the compiled step nor any bit of the run.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from elf import selectors, trees
from elf.cluster import sharding
from elf.config.schema import show
from elf.errors import ConfigError
from elf.step.state import TrainState
from elf.trainer.learner import Learner
from elf.trainer.triggers import Every


class Norms:
    """Measures the selected parameters at these `steps`. Call `copy` before such a step, and `measure` after it."""

    def __init__(self, learner: Learner, selector: Any, steps: Every) -> None:
        """`selector` is True for all trainable parameters."""
        self.steps = steps
        self._places = {name: place for place, name in enumerate(learner.trainable_names)}
        """Where each parameter is among a step's gradient norms."""
        self._every = {name: phase.every for phase in learner.phases for name in phase.trainable_names}
        parameters = learner.optimizer.grouping.parameters
        selected = self._places if selector is True else selectors.matching(selector, parameters)
        self.names = [p.name for p in parameters if p.name in selected and p.name in self._places]
        if not self.names:
            raise ConfigError(f"{show(selector)} matches no trainable parameter.")
        self._copy = jax.jit(lambda arrays: jax.tree.map(jnp.copy, arrays))
        self._measure = jax.jit(_norms, out_shardings=sharding.replicated(learner.mesh))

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
