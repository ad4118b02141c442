"""What a program shows without being run.

A traced one shows its FLOPs, the types of its matmuls and the cost of determinism. A compiled one, in XLA's text form
HLO, shows the bytes that each device sends.
"""

import collections
import dataclasses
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
_SCORE_BYTES = 2
_SCATTERS_IN_ANY_ORDER = ("scatter", "scatter-add", "scatter-sub", "scatter-mul")
# XLA sorts a scatter's values, and adds up neighbours in log2(count) rounds. Each moves 3 float32 for each value.
_SCATTER_BYTES_IN_A_ROUND = 12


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
            f"precision is bfloat16, but {in_float32 / total:.0%} of the model's matmuls are computed in float32. "
            "One float32 operand is enough: an integer input that is divided (image / 255), an input that is not "
            "cast (a FlaxTask leaves one of a few numbers a row as it is), or what nnx.BatchNorm returns. Cast inputs "
            "to `context.dtype`, in a FlaxTask's `preprocess`, or give the layers dtype=jnp.bfloat16."
        )


def bytes_for_determinism(equation: Any) -> float:
    """Returns how many more bytes an operation moves if it has to be deterministic."""
    name, params = equation.primitive.name, equation.params
    if is_backward_attention(equation):  # cuDNN writes the scores' gradients and reads them again.
        return score_bytes(equation) * (1 if "CAUSAL" in str(params["mask_type"]) else 2)
    if name == "select_and_scatter_add":
        values = equation.invars[0].aval
        return _scatter_bytes(values.size, values.size)
    if name in _SCATTERS_IN_ANY_ORDER and not params["unique_indices"]:
        _, indices, values = (variable.aval for variable in equation.invars)
        if name != "scatter" and not jnp.issubdtype(values.dtype, jnp.inexact):  # Integers add up alike in any order.
            return 0
        apart = params["dimension_numbers"].scatter_indices_batching_dims  # Along these, values never meet.
        count = math.prod(size for axis, size in enumerate(indices.shape[:-1]) if axis not in apart)
        return _scatter_bytes(values.size, count)
    return 0


def _scatter_bytes(size: int, count: int) -> float:
    return _SCATTER_BYTES_IN_A_ROUND * size * math.log2(max(count, 1))


def is_backward_attention(equation: Any) -> bool:
    return bool(equation.primitive.name.startswith("dot_product_attention_bwd"))


def score_bytes(attention: Any) -> int:
    """Returns the size of all the scores of a call of cuDNN's attention."""
    query, key = (variable.aval for variable in attention.invars[:2])
    return int(_SCORE_BYTES * math.prod(query.shape[:-1]) * key.shape[-3])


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


_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{\n((?:.+\n)+?)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(,.*)?$", re.MULTILINE)
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.$-]+)")

# How many times its operands a device sends, in a ring of n devices.
_SENT: dict[str, Callable[[int], float]] = {
    "all-gather": lambda n: n - 1,
    "reduce-scatter": lambda n: (n - 1) / n,
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "all-to-all": lambda n: (n - 1) / n,
    "collective-permute": lambda n: 1,
}


class HloArray(NamedTuple):
    dtype: str
    """XLA's name for the type, such as `bf16`."""
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> float:
        bits = re.search(r"\d+", self.dtype)  # Only `pred` and `token` have no width in their names.
        return self.size * (int(bits[0]) / 8 if bits else 1)


class HloInstruction(NamedTuple):
    opcode: str
    """The start of an asynchronous operation has the plain operation's name."""
    operands: list[HloArray]
    results: list[HloArray]
    attributes: str
    text: str


@dataclasses.dataclass(frozen=True)
class HloProgram:
    """The program of one device, as `jax.stages.Compiled.as_text` gives it."""

    computations: dict[str, list[HloInstruction]]
    entry: str
    devices: int

    def instructions(self) -> Iterator[HloInstruction]:
        for instructions in self.computations.values():
            yield from instructions

    def total(self, measure: Callable[[HloInstruction], float], computation: str | None = None) -> float:
        """Returns the sum of `measure` over what runs.

        A loop counts for its length, or once if that is not fixed. A conditional counts for its largest branch.
        """
        result = 0.0
        for instruction in self.computations[computation or self.entry]:
            called = [name for name in _NAME.findall(instruction.attributes) if name in self.computations]
            inner = max((self.total(measure, name) for name in called), default=0)
            result += measure(instruction) + inner * self._repeats(instruction)
        return result

    def sent_bytes(self) -> int:
        """Returns the bytes that one device sends to others, if each collective runs as a ring."""
        return round(self.total(self.sent_by))

    def sent_by(self, instruction: HloInstruction) -> float:
        if instruction.opcode not in _SENT:
            return 0
        factor = _SENT[instruction.opcode](self._group_size(instruction))
        return factor * sum(array.nbytes for array in instruction.operands)

    def _repeats(self, instruction: HloInstruction) -> int:
        if instruction.opcode != "while":
            return 1
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction.attributes):
            return int(known[1])
        # Not every compiler notes the length. A scan counts from 0 up to the one constant in its condition.
        (condition,) = re.findall(r"condition=%([\w.$-]+)", instruction.attributes)
        text = "\n".join(inner.text for inner in self.computations[condition])
        limits = re.findall(r"s32\[\]\S* constant\((\d+)\)", text)
        return int(limits[0]) if len(limits) == 1 else 1

    def _group_size(self, instruction: HloInstruction) -> int:
        """Returns how many devices take part in each group of a collective. XLA has three ways to write the groups."""
        groups = instruction.attributes.partition("replica_groups=")[2]
        if listed := re.match(r"\{\{([\d,]+)\}", groups):  # {{0,1},{2,3}}
            return listed[1].count(",") + 1
        if table := re.match(r"\[\d+,(\d+)\]<=", groups):  # [2,2]<=[4]
            return int(table[1])
        if on_mesh := re.match(r"mesh\[(.*?)\].*?\{(.*?)\}", groups):  # mesh['a'=2,'b'=8] {'a','b':(1)4}
            sizes = dict(re.findall(r"'(\w+)'=(\d+)", on_mesh[1]))
            axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", on_mesh[2])
            return math.prod(int(part or sizes[axis]) for axis, part in axes)
        return self.devices


def parse_hlo(text: str, devices: int) -> HloProgram:
    computations = {}
    entry = ""
    for is_entry, name, body in _COMPUTATION.findall(text):
        computations[name] = list(_instructions(body))
        entry = name if is_entry else entry
    return HloProgram(computations, entry, devices)


def _instructions(body: str) -> Iterator[HloInstruction]:
    results_of: dict[str, list[HloArray]] = {}
    for line in _INSTRUCTION.finditer(body):
        name, result_type, opcode, operand_text, attributes = line.groups("")
        results = [
            HloArray(dtype, tuple(int(size) for size in sizes.split(",") if size))
            for dtype, sizes in _ARRAY.findall(result_type)
        ]
        results_of[name] = results
        operands = [array for operand in _NAME.findall(operand_text) for array in results_of.get(operand, [])]
        yield HloInstruction(opcode.removesuffix("-start"), operands, results, attributes, line[0])
