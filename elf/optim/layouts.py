"""How an array of any rank is read as a stack of matrices: convolutions, attention kernels, scanned layers."""

import dataclasses
import math

from elf.roles import Parameter, by_layer, words

_TO_HEADS = {"query", "key", "value", "q", "k", "v", "qkv"}
_FROM_HEADS = {"out", "o", "output"}


@dataclasses.dataclass(frozen=True)
class Layout:
    stack: int
    inputs: int
    outputs: int

    def __str__(self) -> str:
        return (f"{self.stack} of " if self.stack > 1 else "") + f"{self.inputs}x{self.outputs}"


def layouts(parameters: list[Parameter]) -> dict[str, Layout]:
    """For each parameter of two axes or more. Flax puts stacked axes first, then inputs, then outputs."""
    layers = by_layer(parameters)
    depths = {p.name: _own_depth(p, layers[p.layer]) for p in parameters}
    found = {}
    for p in parameters:
        if len(p.shape) >= 2:
            depth = depths[p.name]
            depth = _inherited_depth(p, parameters, depths) if depth is None else depth
            depth = min(depth, len(p.shape) - 2)
            split = len(p.shape) - _output_axes(p, depth, layers[p.layer])
            found[p.name] = Layout(
                *(math.prod(part) for part in (p.shape[:depth], p.shape[depth:split], p.shape[split:]))
            )
    return found


def _layer_words(p: Parameter) -> set[str]:
    return set(words(p.layer.rpartition("/")[2])) | set(words(p.leaf))


def _is_conv(p: Parameter) -> bool:
    return p.owned_by("Conv") or (p.owner is None and any("conv" in word for word in _layer_words(p)))


def _is_attention(p: Parameter) -> bool:
    return bool(_layer_words(p) & (_TO_HEADS | _FROM_HEADS)) and not _is_conv(p)


def _bias_fits(p: Parameter, neighbours: list[Parameter]) -> dict[int, int]:
    """Stacked axes -> output axes, for each way in which the layer's bias has the stack's and the outputs' shape."""
    biases = [other.shape for other in neighbours if other.role == "bias" and len(other.shape) < len(p.shape)]
    if len(biases) != 1 or len(neighbours) != 2:
        return {}
    (bias,) = biases
    fits = (d for d in range(len(bias)) if bias == p.shape[:d] + p.shape[d - len(bias) :])
    return {depth: len(bias) - depth for depth in fits}


def _own_depth(p: Parameter, neighbours: list[Parameter]) -> int | None:
    """The number of stacked axes, where the layer itself shows it."""
    if p.role == "norm":
        return len(p.shape) - 1
    if p.role != "matrix":
        return None
    if len(p.shape) == 2 or p.owned_by("^(Dense|Linear)$"):
        return len(p.shape) - 2
    if fits := _bias_fits(p, neighbours):
        by_heads = [depth for depth, outputs in fits.items() if outputs == 2 and _layer_words(p) & _TO_HEADS]
        return by_heads[0] if by_heads else max(fits)
    if p.owned_by("General$") and _is_attention(p):
        return len(p.shape) - 3
    return None


def _inherited_depth(p: Parameter, parameters: list[Parameter], depths: dict[str, int | None]) -> int:
    """A scan stacks every array of a block alike, so the nearest block with a known depth may show it."""
    block = p.layer
    while block and len(p.shape) > 2:
        block = block.rpartition("/")[0]
        inside = [other for other in parameters if other.name.startswith(f"{block}/" if block else "")]
        known = [depth for other in inside if (depth := depths[other.name]) is not None]
        if known:
            if min(known) and len({other.shape[: min(known)] for other in inside}) == 1:
                return min(known)
            break
    if _is_conv(p) or p.owned_by("General$|Einsum"):
        return 0
    if _is_attention(p):
        return max(0, len(p.shape) - 3)
    return 1 if len(p.shape) == 3 else 0  # experts or layers; with more axes, a convolution


def _output_axes(p: Parameter, depth: int, neighbours: list[Parameter]) -> int:
    shape = p.shape[depth:]
    if outputs := _bias_fits(p, neighbours).get(depth):
        return outputs
    if len(shape) == 3 and _is_attention(p):
        return 2 if _layer_words(p) & _TO_HEADS else 1
    if p.owned_by("General$|Einsum"):  # no name or bias to go by: the squarest reading
        return min(range(1, len(shape)), key=lambda n: math.prod(shape[:-n]) + math.prod(shape[-n:]))
    return 1
