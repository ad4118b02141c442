"""The collection `_overwrite_with_gradient`, in which Flax's fp8 layers keep their scales.

Such a layer returns a variable's next value in place of its gradient. So each step differentiates the loss with
respect to the collection, and stores the result as it is. The optimizer never sees it.
"""

import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax.linen import fp8_ops

from elf import trees
from elf.meters import Meters
from elf.step import debugging
from elf.task import Variables

COLLECTION = fp8_ops.OVERWRITE_WITH_GRADIENT
_OF_FP8_LAYER = re.compile(r"(^|/)(input|kernel|output_grad)_(scale|amax_history)$")


def gradient(
    total_loss: Callable[[trees.Tree, Variables], Any],
    params: trees.Tree,
    state_before_step: Variables,
    state: Variables,
    number: Any,
    micro_batches: int,
) -> tuple[trees.Tree, tuple[Meters, Variables]]:
    """Returns what `jax.grad(total_loss, has_aux=True)` does for the micro-batch with this `number`.

    Every micro-batch reads the collection as it was before the step. The new state has the maximum of their results.
    """
    before = state_before_step[COLLECTION]

    def mean_loss(params: trees.Tree, values: trees.Tree) -> Any:
        """A layer records the size of its output's gradient, so that has to be the gradient of the step's mean."""
        total, (meters, new_state) = total_loss(params, state | {COLLECTION: trees.map_named(_for_model, values)})
        weight = meters["loss"].weight
        divisor = micro_batches * jnp.where(weight > 0, weight, 1)
        return total / divisor, (divisor, meters, new_state | {COLLECTION: None})

    (grads, results), (divisor, meters, new_state) = jax.grad(mean_loss, (0, 1), has_aux=True)(params, before)
    old, so_far = trees.flatten(before), trees.flatten(state[COLLECTION])

    def next_value(name: str, result: jax.Array) -> jax.Array:
        if _OF_FP8_LAYER.search(name):  # A layer that the loss does not reach has no result, and keeps its values.
            result = jnp.where((result <= 0).all(), old[name], result)
        return jnp.where(number == 0, result, jnp.maximum(so_far[name], result))

    new_state[COLLECTION] = trees.map_named(next_value, results)
    return optax.tree.scale(divisor, trees.cast_floats(grads, jnp.float32)), (meters, new_state)


def _for_model(name: str, value: jax.Array) -> Any:
    """Gives an fp8 layer's variable Flax's type `fm32`, whose gradients are combined by their maximum.

    Otherwise a layer that is called twice would get the sum of its two next values. JAX has that type only under jit.
    """
    if _OF_FP8_LAYER.search(name) and not debugging.is_eager():
        return jax.lax.convert_element_type(value, fp8_ops.fm32)
    return value
