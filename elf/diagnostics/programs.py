"""What a traced program shows before it is compiled: its FLOPs, the types of its matmuls, and its convolutions."""

import collections
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from elf.errors import warn
from elf.step.train import RARE_SCOPE

# The kinds of FLOPs. The last two are names of scopes: JAX's for what rematerialisation repeats, and elf's.
MODEL = "model"
RECOMPUTED = "rematted_computation"
OPTIMIZER = "optimizer"

_CAUSAL_SCOPE = "causal_attention"
_MOST_FLOAT32_SHARE = 2 / 3  # A model may keep its attention or its head in float32 on purpose.


def count_flops(
    jaxpr: Any, *, only: Callable[[Any], bool] | None = None, outer_scopes: str = ""
) -> collections.Counter[str]:
    """Returns the FLOPs of matmuls, convolutions and kernels by kind. `only` picks the equations that count.

    A scan counts for its length, a `cond` for its costliest branch, and any other loop once. Causal attention counts
    half, whether or not the device skips the masked half. A phase that a branch runs on one step in n counts 1/n.
    """
    total: collections.Counter[str] = collections.Counter()
    for equation in jaxpr.eqns:
        scopes = f"{outer_scopes}/{equation.source_info.name_stack}"
        if flops := _primitive_flops(equation):
            kind = next((scope for scope in reversed(scopes.split("/")) if scope in (RECOMPUTED, OPTIMIZER)), MODEL)
            is_causal = _CAUSAL_SCOPE in scopes or "CAUSAL" in str(equation.params.get("mask_type"))
            if only is None or only(equation):
                total[kind] += (flops // 2 if is_causal else flops) // _steps_between_runs(scopes)
            continue
        inner = [count_flops(program, only=only, outer_scopes=scopes) for program in inner_programs(equation)]
        if equation.primitive.name == "cond":
            inner = [max(inner, key=collections.Counter.total)]
        for counts in inner:
            total.update({name: flops * _repeats(equation) for name, flops in counts.items()})
    return total


def inner_programs(equation: Any) -> Iterator[Any]:
    """Yields the programs that an equation runs, such as the body of a loop."""
    return (parameter for parameter in jax.tree.leaves(equation.params) if hasattr(parameter, "eqns"))


class Operation(NamedTuple):
    equation: Any
    repeats: int
    """How often it runs, in all turns of the loops around it and on all devices of a `shard_map`."""
    is_per_device: bool
    """Whether it lies in a `shard_map`, so that its arrays are one device's parts."""


def operations(jaxpr: Any, repeats: int = 1, *, is_per_device: bool = False) -> Iterator[Operation]:
    """Yields each equation of a program, and of the programs inside it."""
    for equation in jaxpr.eqns:
        yield Operation(equation, repeats, is_per_device)
        is_inside = is_per_device or equation.primitive.name == "shard_map"
        for program in inner_programs(equation):
            yield from operations(program, repeats * _repeats(equation), is_per_device=is_inside)


def convolves(jaxpr: Any) -> bool:
    return any(operation.equation.primitive.name == "conv_general_dilated" for operation in operations(jaxpr))


def warn_if_float32(jaxpr: Any) -> None:
    """Warns if a step that should compute in bfloat16 does most of the model's work in float32."""
    total = count_flops(jaxpr)[MODEL]
    in_float32 = count_flops(jaxpr, only=_has_float32_operands)[MODEL]
    if in_float32 > _MOST_FLOAT32_SHARE * total:
        warn(
            f"precision is bfloat16, but {in_float32 / total:.0%} of the model's products are computed in float32. "
            "One float32 operand is enough: an integer input that is divided (image / 255), an input that is not "
            "cast (a FlaxTask leaves one of a few numbers a row as it is), or what nnx.BatchNorm returns. Cast inputs "
            "to `context.dtype`, in a FlaxTask's `preprocess`, or give the layers dtype=jnp.bfloat16."
        )


def _has_float32_operands(equation: Any) -> bool:
    """Both must be, since a bfloat16 matmul that returns float32 has one float32 operand in its gradient."""
    return all(getattr(variable.aval, "dtype", None) == jnp.float32 for variable in equation.invars)


def _steps_between_runs(scopes: str) -> int:
    match = re.search(rf"{RARE_SCOPE}(\d+)", scopes)
    return int(match[1]) if match else 1


def _repeats(equation: Any) -> int:
    name, params = equation.primitive.name, equation.params
    if name == "shard_map":  # Its body is one device's part.
        return math.prod(params["mesh"].shape[axis] for axis in params["newly_manual_axes"])
    if name == "pallas_call":  # Its body is one cell of the grid. A grid of no fixed size counts once.
        return math.prod(size for size in params["grid_mapping"].grid if isinstance(size, int))
    return params["length"] if name == "scan" else 1


def _primitive_flops(equation: Any) -> int:
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        (summed, _), _ = params["dimension_numbers"]
        return 2 * equation.outvars[0].aval.size * math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
    if name == "conv_general_dilated":
        kernel = equation.invars[1].aval
        taps = kernel.size // kernel.shape[params["dimension_numbers"].rhs_spec[0]]
        dilation = math.prod(params["lhs_dilation"])  # Of this many taps, all but one meet zeros.
        return 2 * equation.outvars[0].aval.size * taps // dilation
    if name.startswith("dot_product_attention_"):  # cuDNN's kernel has two matmuls forward, and four back.
        query, key = (variable.aval for variable in equation.invars[:2])
        return (8 if "bwd" in name else 4) * query.size * key.shape[1]
    if name == "pallas_call":
        return _kernel_flops(equation)
    return 0


def _kernel_flops(equation: Any) -> int:
    """Returns the FLOPs of a Pallas kernel, or 0 if its body has to be counted instead.

    As in any fused attention, the scores that splash attention's backward pass computes again do not count.
    """
    params = equation.params
    if not str(params.get("name")).startswith("splash_"):
        return int(params["cost_estimate"].flops) if params.get("cost_estimate") else 0
    query, key = (variable.aval for variable in equation.invars[params["grid_mapping"].num_index_operands :][:2])
    return 4 * query.size * key.shape[-2]  # The three kernels, for the output, dq and dkv, have two matmuls each.
