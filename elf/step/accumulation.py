"""A step's update from its micro-batches, in either of two ways."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from elf import trees
from elf.config.schema import Count, Section
from elf.monitor.meters import Meters
from elf.optim.chain import Optimizer
from elf.step.state import TrainState
from elf.task import Variables


class AccumulationConfig(Section):
    steps: Count = 1
    """How many micro-batches a step's batch is split into."""
    mode: Literal["fused", "multisteps"] = "fused"
    """`fused` equals one large batch. `multisteps` clips each micro-gradient and weighs them equally."""


Gradient = Callable[[Variables, Any], tuple[trees.Tree, tuple[Meters, Variables]]]
"""(model state, micro-batch) -> the gradient of sum(loss x weight), the meters and the new model state."""


class Proposal(NamedTuple):
    meters: Meters
    model_state: Variables
    grad_norm: jax.Array
    update: Callable[[], tuple[trees.Tree, optax.OptState]]
    """Deferred, so that it runs only for a step that is kept."""


def split(rows: jax.Array, parts: int, row_group: int) -> jax.Array:
    """`[B, ...]` -> `[parts, B / parts, ...]`. Group j goes to part j mod `parts`, so no row changes device."""
    groups = rows.reshape(len(rows) // (parts * row_group), parts, row_group, *rows.shape[1:])
    return groups.swapaxes(0, 1).reshape(parts, len(rows) // parts, *rows.shape[1:])


def fused(state: TrainState, optimizer: Optimizer, gradient: Gradient, micros: Any, unroll: bool) -> Proposal:
    def add(carry: Any, micro: Any) -> tuple[Any, Meters]:
        total, model_state = carry
        grads, (meters, model_state) = gradient(model_state, micro)
        return (optax.tree.add(total, grads), model_state), meters

    if _count(micros) == 1:
        total, (meters, model_state) = gradient(state.model_state, jax.tree.map(lambda x: x[0], micros))
    else:
        (total, model_state), stacked = jax.lax.scan(
            add, (_zeros(state, optimizer), state.model_state), micros, unroll=unroll
        )
        meters = _sum(stacked)
    grads = _mean(total, meters)
    norm = optax.tree.norm(optimizer.trainable(grads))
    tx = optimizer.transformation()
    return Proposal(meters, model_state, norm, lambda: tx.update(grads, state.opt_state, state.params, step=state.step))


def multisteps(state: TrainState, optimizer: Optimizer, gradient: Gradient, micros: Any, unroll: bool) -> Proposal:
    if _count(micros) == 1:
        return fused(state, optimizer, gradient, micros, unroll)
    tx = optimizer.transformation(_count(micros))

    def feed(carry: Any, micro: Any) -> tuple[Any, Any]:
        _, wrapped, model_state = carry
        total, (meters, model_state) = gradient(model_state, micro)
        grads = _mean(total, meters)
        updates, wrapped = tx.update(grads, wrapped, state.params, step=state.step)
        return (updates, wrapped, model_state), (meters, optax.tree.norm(optimizer.trainable(grads)))

    # MultiSteps holds nothing of its own between whole steps, so it lives only inside one.
    wrapped = tx.init(state.params)._replace(inner_opt_state=state.opt_state)  # type: ignore[union-attr]
    start = (_zeros(state, optimizer), wrapped, state.model_state)
    (updates, wrapped, model_state), (stacked, norms) = jax.lax.scan(feed, start, micros, unroll=unroll)
    return Proposal(_sum(stacked), model_state, norms.mean(), lambda: (updates, wrapped.inner_opt_state))


def _count(micros: Any) -> int:
    return len(jax.tree.leaves(micros)[0])


def _zeros(state: TrainState, optimizer: Optimizer) -> trees.Tree:
    return optax.tree.zeros_like(trees.without(state.params, optimizer.plan.frozen))


def _sum(stacked: Meters) -> Meters:
    return jax.tree.map(lambda sums: sums.sum(0), stacked)


def _mean(total: trees.Tree, meters: Any) -> trees.Tree:
    weight = meters["loss"].weight
    return optax.tree.scale(1 / jnp.where(weight > 0, weight, 1), total)
