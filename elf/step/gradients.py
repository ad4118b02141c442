"""A step's gradients, accumulated over its micro-batches in either of two ways."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from elf import trees
from elf.config.schema import Count, Section
from elf.meters import Meters
from elf.optim.chain import Optimizer
from elf.step.state import TrainState
from elf.task import Batch, Variables


class AccumulationConfig(Section):
    steps: Count = 1
    """How many micro-batches a step's batch is split into."""
    mode: Literal["auto", "fused", "multisteps", "whole"] = "auto"
    """`fused` equals one large batch. `multisteps` clips each micro-gradient and weighs them equally. `whole` splits
    only the model's work, so that a contrastive loss sees all rows. `auto` is `whole` for such a loss, else `fused`."""

    @property
    def splits_in_loss(self) -> bool:
        """Whether the loss gets the whole batch, and `Context.in_parts` splits it."""
        return self.mode == "whole" and self.steps > 1

    @property
    def loss_calls(self) -> int:
        """How many times a step calls the loss of a phase."""
        return 1 if self.splits_in_loss else self.steps


class MicroBatch(NamedTuple):
    """One micro-batch, or all of a step's with a leading axis."""

    number: Any
    batch: Batch
    rows: jax.Array
    """The number of each row in the whole batch."""


GradientFunction = Callable[[Variables, MicroBatch], tuple[trees.Tree, tuple[Meters, Variables]]]
"""From the model's state and a micro-batch, it returns the gradient of sum(loss x weight), meters and a new state."""


class Gradients(NamedTuple):
    meters: Meters
    model_state: Variables
    norm: jax.Array
    norms: dict[str, jax.Array]
    """The norm of each trainable parameter's gradient, by name."""
    to_updates: Callable[[], tuple[trees.Tree, optax.OptState]]
    """Runs the optimizer. On a CPU, that is only done for a step that the guard accepts."""


def fused(
    state: TrainState, optimizer: Optimizer, gradient: GradientFunction, micro_batches: MicroBatch, *, unroll: bool
) -> Gradients:
    """Sums the micro-batches' gradients, which gives that of one large batch."""

    def add(carry: Any, micro_batch: MicroBatch) -> tuple[Any, Meters]:
        total, model_state = carry
        grads, (meters, model_state) = gradient(model_state, micro_batch)
        return (optax.tree.add(total, grads), model_state), meters

    if len(micro_batches.number) == 1:
        total, (meters, model_state) = gradient(state.model_state, jax.tree.map(lambda x: x[0], micro_batches))
    else:
        start = (_zeros(state, optimizer), state.model_state)
        (total, model_state), stacked = jax.lax.scan(add, start, micro_batches, unroll=unroll)
        meters = _sum(stacked)
    grads = _mean(total, meters)
    norm, norms = _norms(optimizer.trainable(grads))
    tx = optimizer.transformation()
    return Gradients(
        meters, model_state, norm, norms, lambda: tx.update(grads, state.opt_state, state.params, step=state.step)
    )


def multisteps(
    state: TrainState, optimizer: Optimizer, gradient: GradientFunction, micro_batches: MicroBatch, *, unroll: bool
) -> Gradients:
    """Gives each micro-batch's gradient to `clip -> optax.MultiSteps(optimizer)`."""
    count = len(micro_batches.number)
    if count == 1:
        return fused(state, optimizer, gradient, micro_batches, unroll=unroll)
    tx = optimizer.transformation(count)

    def feed(carry: Any, micro_batch: MicroBatch) -> tuple[Any, Any]:
        _, wrapped, model_state = carry
        total, (meters, model_state) = gradient(model_state, micro_batch)
        grads = _mean(total, meters)
        updates, wrapped = tx.update(grads, wrapped, state.params, step=state.step)
        return (updates, wrapped, model_state), (meters, _norms(optimizer.trainable(grads)))

    # MultiSteps holds nothing of its own between whole steps, so its state lives only inside one.
    wrapped = tx.init(state.params)._replace(inner_opt_state=state.opt_state)  # type: ignore[union-attr]
    start = (_zeros(state, optimizer), wrapped, state.model_state)
    (updates, wrapped, model_state), (stacked, norms) = jax.lax.scan(feed, start, micro_batches, unroll=unroll)
    norm, norms = jax.tree.map(jnp.mean, norms)
    return Gradients(_sum(stacked), model_state, norm, norms, lambda: (updates, wrapped.inner_opt_state))


def _norms(grads: dict[str, jax.Array]) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Returns the norm of all arrays, and that of each. The compiler takes both from the same sums."""
    return optax.tree.norm(grads), {name: optax.tree.norm(grad) for name, grad in grads.items()}


def _zeros(state: TrainState, optimizer: Optimizer) -> trees.Tree:
    return optax.tree.zeros_like(trees.without(state.params, optimizer.grouping.frozen))


def _sum(stacked: Meters) -> Meters:
    return jax.tree.map(lambda sums: sums.sum(0), stacked)


def _mean(total: trees.Tree, meters: Any) -> trees.Tree:
    weight = meters["loss"].weight
    return optax.tree.scale(1 / jnp.where(weight > 0, weight, 1), total)
