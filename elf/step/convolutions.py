"""Rewrites a function's convolutions into the one layout for which XLA has fast CPU kernels.

XLA does this itself, but only outside loops and branches. A convolution's gradients have other layouts, so they are
slow inside one. Unrolling a loop avoids that, but XLA then keeps the activations of all of its turns at once.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, jaxpr_as_fun


def call_with_fast_layouts(function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns `function(*arguments)`. The function must already hold any gradients that are to be fast."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    results = jaxpr_as_fun(_rewritten(program))(*jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _rewritten(value: Any) -> Any:
    """Returns a program with its convolutions replaced, in inner programs too. Any other value stays as it is."""
    if isinstance(value, Jaxpr):
        return value.replace(eqns=[_rewritten_equation(equation) for equation in value.eqns])
    if hasattr(value, "eqns"):  # Older versions of JAX wrap a program and its constants in another class.
        return value.replace(jaxpr=_rewritten(value.jaxpr))
    if type(value) is tuple:
        return tuple(map(_rewritten, value))
    return value


def _rewritten_equation(equation: Any) -> Any:
    if equation.primitive.name == "shard_map":  # Its program can be traced only under its own mesh.
        return equation
    if equation.primitive is not jax.lax.conv_general_dilated_p:
        return equation.replace(params={name: _rewritten(value) for name, value in equation.params.items()})
    convolve = jax.jit(functools.partial(_channels_last, **equation.params))
    (call,) = jax.make_jaxpr(convolve)(*(variable.aval for variable in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars, source_info=equation.source_info)


def _channels_last(inputs: jax.Array, kernel: jax.Array, *, dimension_numbers: Any, **options: Any) -> jax.Array:
    """Each of the `dimension_numbers` lists an array's axes: two for the batch and the features, then the spatial."""
    of_inputs, of_kernel, of_outputs = dimension_numbers
    last = inputs.ndim - 1
    for_images = (0, last, *range(1, last))
    for_kernel = (last, last - 1, *range(last - 1))
    outputs = jax.lax.conv_general_dilated_p.bind(
        jnp.moveaxis(inputs, of_inputs, for_images),
        jnp.moveaxis(kernel, of_kernel, for_kernel),
        dimension_numbers=jax.lax.ConvDimensionNumbers(for_images, for_kernel, for_images),
        **options,
    )
    return jnp.moveaxis(outputs, for_images, of_outputs)
