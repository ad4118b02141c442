"""Reads a compiled program from XLA's text form, HLO, and counts the bytes that one device sends when it runs."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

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


class Array(NamedTuple):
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


class Instruction(NamedTuple):
    opcode: str
    """The start of an asynchronous operation has the plain operation's name."""
    operands: list[Array]
    results: list[Array]
    attributes: str
    text: str


@dataclasses.dataclass(frozen=True)
class Program:
    """The program of one device, as `jax.stages.Compiled.as_text` gives it."""

    computations: dict[str, list[Instruction]]
    entry: str
    devices: int

    def instructions(self) -> Iterator[Instruction]:
        for instructions in self.computations.values():
            yield from instructions

    def total(self, measure: Callable[[Instruction], float], computation: str | None = None) -> float:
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

    def sent_by(self, instruction: Instruction) -> float:
        if instruction.opcode not in _SENT:
            return 0
        factor = _SENT[instruction.opcode](self._group_size(instruction))
        return factor * sum(array.nbytes for array in instruction.operands)

    def _repeats(self, instruction: Instruction) -> int:
        if instruction.opcode != "while":
            return 1
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction.attributes):
            return int(known[1])
        # Not every compiler notes the length. A scan counts from 0 up to the one constant in its condition.
        (condition,) = re.findall(r"condition=%([\w.$-]+)", instruction.attributes)
        text = "\n".join(inner.text for inner in self.computations[condition])
        limits = re.findall(r"s32\[\]\S* constant\((\d+)\)", text)
        return int(limits[0]) if len(limits) == 1 else 1

    def _group_size(self, instruction: Instruction) -> int:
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


def parse(text: str, devices: int) -> Program:
    computations = {}
    entry = ""
    for is_entry, name, body in _COMPUTATION.findall(text):
        computations[name] = list(_instructions(body))
        entry = name if is_entry else entry
    return Program(computations, entry, devices)


def _instructions(body: str) -> Iterator[Instruction]:
    results_of: dict[str, list[Array]] = {}
    for line in _INSTRUCTION.finditer(body):
        name, result_type, opcode, operand_text, attributes = line.groups("")
        results = [
            Array(dtype, tuple(int(size) for size in sizes.split(",") if size))
            for dtype, sizes in _ARRAY.findall(result_type)
        ]
        results_of[name] = results
        operands = [array for operand in _NAME.findall(operand_text) for array in results_of.get(operand, [])]
        yield Instruction(opcode.removesuffix("-start"), operands, results, attributes, line[0])
