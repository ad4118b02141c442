"""How an array of any rank is read as a stack of matrices: convolutions, attention kernels, scanned layers."""

import dataclasses
import math

from elf.selectors import Parameter, by_layer, words

_TO_HEADS = {"query", "key", "value", "q", "k", "v", "qkv"}
_FROM_HEADS = {"out", "o", "output"}


@dataclasses.dataclass(frozen=True)
class Layout:
    """An array's shape as `stack` matrices, each of `inputs` rows and `outputs` columns."""

    stack: int
    inputs: int
    outputs: int

    def __str__(self) -> str:
        matrix = f"{self.inputs}x{self.outputs}"
        return f"{self.stack} of {matrix}" if self.stack > 1 else matrix


def layouts(parameters: list[Parameter]) -> dict[str, Layout]:
    """Returns the layout of each parameter that has two or more axes.

    Flax puts stacked axes first, then inputs, then outputs. A parameter's depth is its number of stacked axes.
    """
    layers = by_layer(parameters)
    depths = {p.name: _depth_from_layer(p, layers[p.layer]) for p in parameters}
    by_name = {}
    for p in parameters:
        if len(p.shape) < 2:
            continue
        depth = depths[p.name]
        if depth is None:
            depth = _inherited_depth(p, parameters, depths)
        depth = min(depth, len(p.shape) - 2)
        first_output = len(p.shape) - _output_axes(p, depth, layers[p.layer])
        by_name[p.name] = Layout(
            stack=math.prod(p.shape[:depth]),
            inputs=math.prod(p.shape[depth:first_output]),
            outputs=math.prod(p.shape[first_output:]),
        )
    return by_name


def _layer_words(p: Parameter) -> set[str]:
    return set(words(p.layer.rpartition("/")[2])) | set(words(p.leaf))


def _is_conv(p: Parameter) -> bool:
    return p.owned_by("Conv") or (p.owner is None and any("conv" in word for word in _layer_words(p)))


def _is_attention(p: Parameter) -> bool:
    return bool(_layer_words(p) & (_TO_HEADS | _FROM_HEADS)) and not _is_conv(p)


def _bias_fits(p: Parameter, neighbours: list[Parameter]) -> dict[int, int]:
    """Returns each reading of the kernel that its layer's bias fits, as a dict from depth to number of output axes.

    A bias has the shape of the kernel's stacked axes, followed by that of its output axes.
    """
    biases = [other.shape for other in neighbours if other.role == "bias" and len(other.shape) < len(p.shape)]
    if len(biases) != 1 or len(neighbours) != 2:
        return {}
    (bias,) = biases
    fits = {}
    for depth in range(len(bias)):
        outputs = len(bias) - depth
        if bias == p.shape[:depth] + p.shape[-outputs:]:
            fits[depth] = outputs
    return fits


def _depth_from_layer(p: Parameter, neighbours: list[Parameter]) -> int | None:
    """Returns the number of stacked axes, or None if the parameter's layer does not show it."""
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
    """Returns the number of stacked axes that the enclosing block shows, or else a guess from the kind of layer.

    A scan stacks every array of a block alike, so the nearest block that holds a known depth decides.
    """
    block = p.layer
    while block and len(p.shape) > 2:
        block = block.rpartition("/")[0]
        prefix = f"{block}/" if block else ""
        members = [other for other in parameters if other.name.startswith(prefix)]
        known_depths = [depth for other in members if (depth := depths[other.name]) is not None]
        if known_depths:
            block_depth = min(known_depths)
            leading_shapes = {other.shape[:block_depth] for other in members}
            if block_depth and len(leading_shapes) == 1:
                return block_depth
            break
    if _is_conv(p) or p.owned_by("General$|Einsum"):
        return 0
    if _is_attention(p):
        return max(0, len(p.shape) - 3)
    # Three axes suggest a stack of experts or layers, and more suggest a convolution.
    return 1 if len(p.shape) == 3 else 0


def _output_axes(p: Parameter, depth: int, neighbours: list[Parameter]) -> int:
    """Returns how many of the parameter's last axes are outputs."""
    shape = p.shape[depth:]
    if outputs := _bias_fits(p, neighbours).get(depth):
        return outputs
    if len(shape) == 3 and _is_attention(p):
        return 2 if _layer_words(p) & _TO_HEADS else 1
    if p.owned_by("General$|Einsum"):
        # Neither a name nor a bias tells, so take the split that is closest to square.
        return min(range(1, len(shape)), key=lambda n: math.prod(shape[:-n]) + math.prod(shape[-n:]))
    return 1
