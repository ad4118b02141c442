"""Estimates the memory that activations take, from a traced program alone.

It follows the program's own order and imitates fusion roughly. A compiler's real figure depends on the device.
"""

import collections
import math
from collections.abc import Callable
from typing import Any

from elf.diagnostics.programs import inner_programs

_VIEWS = {"reshape", "squeeze", "expand_dims", "broadcast_in_dim", "transpose", "convert_element_type", "copy"}
_VIEWS |= {"sharding_constraint", "stop_gradient", "name", "iota"}
_NEVER_FUSED = {"dot_general", "conv_general_dilated", "scan", "while", "cond", "pallas_call"}
_FUSED_WITHIN = 8  # Any other array that is made and used up within so many operations is taken to be fused away.


def peak_bytes(jaxpr: Any, size: Callable[[Any, int], float], row_parts: int = 1) -> float:
    """Returns the most bytes that are alive at once, apart from the inputs.

    `size` gives the bytes of a variable. It also gets `row_parts`, since a variable inside a `shard_map` holds only one
    of so many parts of the batch.
    """
    changes = _allocations(jaxpr, lambda variable: size(variable, row_parts))
    alive = peak = 0.0
    for position, equation in enumerate(jaxpr.eqns):
        alive += changes[position]
        # A kernel's own arrays never leave the chip.
        programs = [] if equation.primitive.name == "pallas_call" else inner_programs(equation)
        inner_peak = max((peak_bytes(inner, size, row_parts * _row_parts(equation)) for inner in programs), default=0)
        peak = max(peak, alive + inner_peak)
    return peak


def _row_parts(equation: Any) -> int:
    if equation.primitive.name != "shard_map":
        return 1
    axes = equation.params["newly_manual_axes"] - {"tensor"}
    return math.prod(equation.params["mesh"].shape[axis] for axis in axes)


def _allocations(jaxpr: Any, size: Callable[[Any], float]) -> dict[int, float]:
    """Returns by how many bytes the live memory grows or shrinks at each equation."""
    equations = jaxpr.eqns
    read_at = collections.defaultdict(list)
    for position, equation in enumerate(equations):
        for variable in equation.invars:
            read_at[id(variable)].append(position)
    for variable in getattr(jaxpr, "jaxpr", jaxpr).outvars:
        read_at[id(variable)].append(len(equations))

    # This goes backwards, so that an array lives as long as any view of it.
    alive_until: dict[int, int] = {}
    changes: dict[int, float] = collections.defaultdict(float)
    for position, equation in reversed(list(enumerate(equations))):
        is_view = equation.primitive.name in _VIEWS
        outputs_end = max((alive_until.get(id(output), position) for output in equation.outvars), default=position)
        for variable in equation.invars:
            alive_until[id(variable)] = max(alive_until.get(id(variable), 0), outputs_end if is_view else position)
        if is_view:
            continue
        for output in equation.outvars:
            end = max([alive_until.get(id(output), position), *read_at[id(output)]])
            users = (equations[at] for at in (position, *read_at[id(output)]) if at < len(equations))
            if end > position + _FUSED_WITHIN or any(user.primitive.name in _NEVER_FUSED for user in users):
                changes[position] += size(output)
                changes[end + 1] -= size(output)
    return changes
