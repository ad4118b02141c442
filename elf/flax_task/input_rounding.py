"""Casts a FlaxTask's inputs to the run's precision, and refuses one that this would damage.

An input may be made on the device, by `preprocess` or by a task's `loss`. So the check traces the real loss up to the
model's call, and computes the inputs that it finds there.
"""

import contextlib
import contextvars
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from elf import rounding, trees
from elf.errors import refuse
from elf.task import Batch

# So few numbers in a row are a time, a position or a box. Each digit of those counts, and casting them saves nothing.
_FEW_NUMBERS = 8
_IS_CHECKING = contextvars.ContextVar("elf_checks_inputs", default=False)


class _ReachedModel(BaseException):
    """Ends the trace at the model's call. It is a BaseException, so that a task's handlers do not catch it."""

    def __init__(self, inputs: Batch) -> None:
        self.inputs = inputs


def cast(inputs: Batch, dtype: Any) -> Batch:
    """Returns the model's inputs, with the floating-point ones cast to `dtype`, unless they have few numbers a row."""
    wide = jax.tree.map(lambda x: x if math.prod(jnp.shape(x)[1:]) > _FEW_NUMBERS else None, inputs)
    if _IS_CHECKING.get():
        raise _ReachedModel(wide)
    # Under JAX's 64-bit mode an input may be float64, which would make the whole model compute in that.
    narrow = jax.tree.map(lambda x: x.astype(jnp.float32) if getattr(x, "dtype", None) == jnp.float64 else x, inputs)
    return trees.fill(trees.cast_floats(wide, dtype), narrow)


def refuse_blurred(loss: Callable[[Batch], Any], batch: Batch, dtype: Any, *, strict: bool) -> None:
    """Refuses each input that `loss(batch)` passes to `cast` and that loses more than ordinary rounding does."""
    for name, array in _inputs_to_round(loss, batch, dtype).items():
        if change := rounding.worst_loss(array, jnp.dtype(dtype)):
            refuse(
                f"precision: {jnp.dtype(dtype)} rounds the model's input {name!r}, so that {change}. Scale or shift "
                "it in `preprocess`, or cast it to `context.dtype` there if this is meant. To pass it unrounded, give "
                "FlaxTask `call=` in place of `inputs=`, which casts nothing.",
                strict=strict,
            )


def _inputs_to_round(loss: Callable[[Batch], Any], batch: Batch, dtype: Any) -> dict[str, Any]:
    """Returns the inputs that will be rounded. Images that would have to be computed are skipped, to save compiling."""
    from_batch = {}

    def computed_inputs(traced: Batch) -> dict[str, Any]:
        # An input that is still one of the batch's tracers has a known value, and need not be computed.
        tracer_ids = map(id, jax.tree.leaves(traced))
        array_of_tracer = dict(zip(tracer_ids, jax.tree.leaves(batch), strict=True))
        computed = {}
        for name, x in trees.flatten(_trace_to_model(loss, traced)).items():
            if not trees.is_float(x) or jnp.result_type(x) == dtype:
                continue
            if id(x) in array_of_tracer:
                from_batch[name] = array_of_tracer[id(x)]
            elif jnp.squeeze(x).ndim <= 2:
                computed[name] = x
        return computed

    # This fails if the model is called inside a transform. A real bug in the task shows when the step is traced.
    with contextlib.suppress(Exception):
        program = jax.jit(computed_inputs).trace(batch)
        if program.out_info:
            return from_batch | program.lower().compile()(batch)
    return from_batch


def _trace_to_model(loss: Callable[[Batch], Any], batch: Batch) -> Batch:
    """Runs `loss` until it calls `cast`, and returns the inputs of that call. Without one, it returns none."""
    token = _IS_CHECKING.set(True)
    try:
        loss(batch)
    except _ReachedModel as reached:
        return reached.inputs
    finally:
        _IS_CHECKING.reset(token)
    return {}
