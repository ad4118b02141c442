"""Guesses which arrays of a traced program are split over the mesh's axis `tensor`. Only the compiler knows."""

from collections.abc import Sequence
from typing import Any

import jax

from elf.diagnostics.programs import inner_programs


def names_tensor(spec: Any) -> bool:
    return "tensor" in jax.tree.leaves(tuple(spec))


def split_by_tensor(jaxpr: Any, inputs: Sequence[bool]) -> set[int]:
    """Returns the `id` of each variable that is split, in inner programs too. `inputs` says which inputs are.

    It follows Megatron's scheme: a product with a split weight splits its result, until the next one sums the parts.
    """
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    split = {id(variable) for variable, is_split in zip(jaxpr.invars, inputs, strict=False) if is_split}
    for equation in jaxpr.eqns:
        operands = [id(variable) in split for variable in equation.invars]
        results = _results(equation, operands)
        if equation.primitive.name not in ("shard_map", "pallas_call"):  # Their arrays are one device's already.
            for program in inner_programs(equation):
                inner = getattr(program, "jaxpr", program)
                split |= split_by_tensor(inner, operands[len(operands) - len(inner.invars) :])
                if len(inner.outvars) == len(results):
                    results = [id(variable) in split for variable in inner.outvars]
        split |= {id(variable) for variable, is_split in zip(equation.outvars, results, strict=True) if is_split}
    return split


def _results(equation: Any, operands: Sequence[bool]) -> list[bool]:
    name, params = equation.primitive.name, equation.params
    if name == "shard_map":
        return [names_tensor(spec) for spec in params["out_specs"]]
    if name == "sharding_constraint":
        return [names_tensor(getattr(params["sharding"], "spec", ()))]
    if name == "gather":  # A lookup in a split table sums the devices' results.
        return [False]
    if name in ("dot_general", "conv_general_dilated") and all(operands):
        # Attention's products keep their heads apart. Any other sums over the axis that is split.
        return [name == "dot_general" and bool(params["dimension_numbers"][1][0])]
    return [any(operands)] * len(equation.outvars)
