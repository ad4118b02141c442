"""Warns when FlaxTask's cast to the run's precision damages an input, such as a diffusion model's timesteps.

An input may be made on the device, by `preprocess` or by a task's `loss`. So the check traces the real loss up to the
model's call, and computes the inputs that it finds there.
"""

import contextlib
import contextvars
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from elf import rounding, trees
from elf.errors import warn
from elf.task import Batch

_IS_CHECKING = contextvars.ContextVar("elf_checks_inputs", default=False)


class _ReachedModel(BaseException):
    """Ends the trace at the model's call. It is a BaseException, so that a task's handlers do not catch it."""

    def __init__(self, inputs: Batch) -> None:
        self.inputs = inputs


def cast(inputs: Batch, dtype: Any) -> Batch:
    """Returns the model's inputs, with the floating-point ones cast to `dtype`."""
    if _IS_CHECKING.get():
        raise _ReachedModel(inputs)
    return trees.cast_floats(inputs, dtype)


def warn_if_blurred(loss: Callable[[Batch], Any], batch: Batch, dtype: Any) -> None:
    """Warns of each input that `loss(batch)` passes to `cast` and that loses more than ordinary rounding does."""
    for name, array in _inputs_to_round(loss, batch, dtype).items():
        if change := rounding.worst_loss(array, jnp.dtype(dtype)):
            warn(
                f"precision: {jnp.dtype(dtype)} rounds the model's input {name!r}, so that {change}. To pass it "
                "unrounded, give FlaxTask `call=` in place of `inputs=`, which casts nothing, and cast the other "
                "inputs to `context.dtype` in `preprocess`."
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
