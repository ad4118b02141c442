"""A model's parameters: the selectors that pick some of them, the role of each, and its layout as matrices.

A selector is a mapping. A parameter must match every key, and any value in a key's list.

A role says what a parameter is for. It is guessed from the parameter's name, its shape, the other parameters of its
layer, and its owner, which is the class of the module that holds it.

A layout reads an array of any rank as a stack of matrices, for Muon and LoRA. It is guessed from the same things.
"""

import collections
import dataclasses
import functools
import math
import re
import sys
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import PlainValidator
from wcmatch import fnmatch

from elf import trees
from elf.config.schema import Natural, show, validate
from elf.errors import ConfigError, suggest, under

Role = Literal["matrix", "embedding", "head", "bias", "norm", "other"]

_TYPES: dict[str, Any] = {"glob": str, "regex": str, "module": str, "ndim": Natural, "role": Role}
KEYS = (*_TYPES, "any", "not")
_GLOB_FLAGS = fnmatch.EXTMATCH | fnmatch.SPLIT | fnmatch.CASE | fnmatch.DOTMATCH | fnmatch.FORCEUNIX

# These words in a name suggest a role.
_WEIGHT = {"kernel", "weight", "weights", "w"}
_BIAS = {"bias", "biases", "b", "offset", "beta"}
_SCALE = {"scale", "gamma", "gain"}
_NORM = {"norm", "ln", "bn", "gn", "layernorm", "batchnorm", "groupnorm", "rmsnorm", "normalization"}
_EMBEDDING = {"emb", "embed", "embeds", "embedder", "embedding", "embeddings", "posemb", "wte", "wpe"}
_TABLE = _EMBEDDING | {"pos", "position", "positions", "token", "tokens", "cls", "table", "codebook", "latents"}
_DEPTHWISE = {"depthwise", "dw", "dwconv"}
_HEAD = re.compile(r"(?!.*(multi|attn|attention))(\w+_)?(head|classifier|readout)|(\w+_)?(logits?|unembed\w*)(_\w+)?")


# These words name the projections of attention.
_TO_HEADS = {"query", "key", "value", "q", "k", "v", "qkv"}
_FROM_HEADS = {"out", "o", "output"}


@dataclasses.dataclass(frozen=True)
class Parameter:
    name: str
    shape: tuple[int, ...]
    owner: type | None = None
    role: Role = "other"

    @property
    def layer(self) -> str:
        return self.name.rpartition("/")[0]

    @property
    def leaf(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def owned_by(self, pattern: str) -> bool:
        """Returns whether the owner, or a class that it extends, has a name that matches."""
        return self.owner is not None and any(re.search(pattern, cls.__name__) for cls in self.owner.__mro__)


def check_selector(selector: Any) -> dict[str, Any]:
    """Returns the selector as plain values, or raises for any mistake that shows without the parameters."""
    if not isinstance(selector, Mapping) or not selector:
        raise ConfigError(f"expected a selector, such as {{glob: 'head/*'}}, got {show(selector)}.")
    checked: dict[str, Any] = {}
    for key, value in selector.items():
        with under(key):
            if key not in KEYS:
                raise ConfigError(f"unknown selector key (set to {show(value)}). {suggest(key, KEYS)}")
            if isinstance(value, list | tuple) and not value:
                raise ConfigError("an empty list selects nothing.")
            items = [_check_item(key, item) for item in _items(value)]
            checked[key] = items if isinstance(value, list | tuple) else items[0]
    return checked


Selector = Annotated[Any, PlainValidator(check_selector)]


def matching(selector: Mapping[str, Any], parameters: list[Parameter]) -> set[str]:
    """Returns the names of the parameters that a checked selector picks."""
    picked = {p.name for p in parameters}
    for key, value in selector.items():
        matched: set[str] = set()
        with under(key):
            for item in _items(value):
                matched |= _matching_item(key, item, parameters)
        if key == "not":
            picked -= matched
        else:
            picked &= matched
    return picked


def compile_regex(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        raise ConfigError(f"{show(pattern)} is not a regular expression: {error}.") from None


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _check_item(key: str, item: Any) -> Any:
    if key in ("any", "not"):
        return check_selector(item)
    if key == "module" and isinstance(item, type):
        return f"{item.__module__}.{item.__qualname__}"
    item = validate(_TYPES[key], item)
    if key == "regex":
        compile_regex(item)
    return item


@functools.cache
def _compile_glob(pattern: str) -> Any:
    try:
        return fnmatch.compile(pattern, flags=_GLOB_FLAGS)
    except Exception as error:  # wcmatch does not export the class of its exception.
        raise ConfigError(f"{show(pattern)} is not a glob: {error}. Write a list of simpler ones.") from None


def _matching_item(key: str, item: Any, parameters: list[Parameter]) -> set[str]:
    if key in ("any", "not"):
        return matching(item, parameters)
    tests: dict[str, Callable[[Parameter], Any]] = {
        "glob": lambda p: _compile_glob(item).match(p.name),
        "regex": lambda p: re.search(item, p.name),
        "module": lambda p: p.owner is not None and _is_class(p.owner, item),
        "ndim": lambda p: len(p.shape) == item,
        "role": lambda p: p.role == item,
    }
    matched = {p.name for p in parameters if tests[key](p)}
    if not matched and key in ("glob", "regex", "module"):
        raise ConfigError(f"{item!r} matches no parameter. {_hint(key, item, parameters)}")
    return matched


def _is_class(owner: type, name: str) -> bool:
    """Returns whether the owner is or extends the class that has this bare or dotted name.

    Nothing needs importing, since an owner's module is already loaded.
    """
    module, *attributes = name.replace(":", ".").split(".")
    target: Any = sys.modules.get(module)
    for attribute in attributes:
        target = getattr(target, attribute, None)
    return any(cls is target or name in (cls.__name__, f"{cls.__module__}.{cls.__qualname__}") for cls in owner.__mro__)


def _hint(key: str, item: str, parameters: list[Parameter]) -> str:
    """Returns a sentence that suggests what a glob, regex or module that matched nothing was meant to be."""
    if key == "module":
        owners = sorted({p.owner.__name__ for p in parameters if p.owner})
        return suggest(item.rpartition(".")[2], owners) if owners else "No owners are known: give `owners`."
    candidates = set()
    for p in parameters:
        parts = p.name.split("/")
        for end, part in enumerate(parts, 1):
            candidates.add(part)
            candidates.add("/".join(parts[:end]))
    return suggest(item.strip("^$*/."), sorted(candidates))


def describe_parameters(params: trees.Tree, owners: Mapping[Any, type] | None = None) -> list[Parameter]:
    """Returns every parameter with its guessed role. `owners` is keyed by a parameter's or layer's name or path."""
    classes = {}
    for key, cls in (owners or {}).items():
        classes[key if isinstance(key, str) else trees.name_of(key)] = cls
    parameters = []
    for name, leaf in trees.flatten(params).items():
        layer = name.rpartition("/")[0]
        owner = classes.get(name, classes.get(layer))
        parameters.append(Parameter(name, np.shape(leaf), owner))
    layers = by_layer(parameters)
    return [dataclasses.replace(p, role=_guess_role(p, layers[p.layer])) for p in parameters]


def with_roles(parameters: list[Parameter], roles: Mapping[str, str], stored: Mapping[str, Role]) -> list[Parameter]:
    """Returns the parameters with their guessed roles overridden.

    The first glob in `roles` that matches a parameter wins. Otherwise its entry in `stored` applies, if it has one.
    """
    chosen: dict[str, Role] = {}
    for pattern, role in roles.items():
        with under("task.roles"):
            names = _matching_item("glob", pattern, parameters)
            checked_role = validate(Role, role)
        for name in names:
            chosen.setdefault(name, checked_role)
    overrides = {**stored, **chosen}
    return [dataclasses.replace(p, role=overrides.get(p.name, p.role)) for p in parameters]


def _guess_role(parameter: Parameter, neighbours: list[Parameter]) -> Role:
    leaf_words = set(_words(parameter.leaf))
    layer_words = set(_words(parameter.layer.rpartition("/")[2]))
    is_kernel = "kernel" in leaf_words
    if not parameter.shape:
        return "bias" if leaf_words & _BIAS else "other"
    if _in_norm_layer(parameter, neighbours, layer_words) or (leaf_words & (_SCALE | _NORM) and not is_kernel):
        return "norm"
    # `lora_b`, and a matrix named with a lone capital B, are low-rank factors and not biases.
    is_low_rank = "lora" in leaf_words | layer_words or (parameter.leaf == "B" and len(parameter.shape) > 1)
    if leaf_words & _BIAS and not is_low_rank:
        return "bias"
    if len(parameter.shape) < 2:
        return "other"
    if any(_HEAD.fullmatch("_".join(_words(part))) for part in parameter.name.split("/")):
        return "head"
    is_table = leaf_words & _TABLE and not leaf_words & _WEIGHT
    if is_table or parameter.owned_by("^Embed(ding)?$") or (layer_words & _EMBEDDING and not is_kernel):
        return "embedding"
    if layer_words & _DEPTHWISE and parameter.shape[-2] == 1:
        return "other"
    long_axes = sum(size > 1 for size in parameter.shape)
    return "matrix" if leaf_words & _WEIGHT or long_axes > 1 else "other"


def _in_norm_layer(parameter: Parameter, neighbours: list[Parameter], layer_words: set[str]) -> bool:
    if any(other.shape != parameter.shape or other.leaf == "kernel" for other in neighbours):
        return False
    has_scale = any(other.leaf in _SCALE for other in neighbours)
    return has_scale or bool(layer_words & _NORM) or parameter.owned_by(r"Norm(alization)?(\dd)?$")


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
    return set(_words(p.layer.rpartition("/")[2])) | set(_words(p.leaf))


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


def by_layer(parameters: list[Parameter]) -> dict[str, list[Parameter]]:
    """Returns the parameters grouped by the name of their layer."""
    layers = collections.defaultdict(list)
    for parameter in parameters:
        layers[parameter.layer].append(parameter)
    return layers


def _words(name: str) -> list[str]:
    """Returns the lowercase words of a name: `adaLN_proj_0` gives ada, ln and proj.

    Roles go by whole words, since `subnet` contains `bn` but is not a norm.
    """
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
