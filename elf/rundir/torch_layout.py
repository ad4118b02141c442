"""`init.layout: torch`: finds PyTorch's arrays, and gives them the names and the axis orders of a Flax model."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from elf.errors import ConfigError
from elf.hub import Repository
from elf.selectors import Parameter
from elf.storage import files, paths

Key = tuple[str, str]
"""An array's collection, and its name within that."""

_STATISTICS = {"running_mean": "mean", "running_var": "var"}
_WEIGHT_NAMES = ("kernel", "scale", "embedding", "weight")


def find_files(source: str) -> list[Path]:
    """Returns the weights' files in a folder, or for a name on the Hugging Face hub, or else the source itself."""
    path = paths.parse(source)
    if path.is_dir():
        found = [file for file in files.children(path) if file.suffix == ".safetensors"]
        if not found:
            raise ConfigError(f"{source} holds no .safetensors file, and `layout: torch` needs one.")
        return found
    if path.suffix in (".pt", ".pth", ".bin", ".ckpt"):
        raise ConfigError(
            f"{source} is a pickle, which could run any code, so elf does not read it. "
            "Save the state dict with safetensors.torch.save_file."
        )
    is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+(@.+)?", source) and path.suffix not in (".safetensors", ".npz")
    return [Repository(source).fetch("model.safetensors")] if is_hub_name and not path.exists() else [path]


def converted(given: Mapping[Key, Any], wanted: Mapping[Key, Any], parameters: list[Parameter]) -> dict[Key, Any]:
    """Returns the arrays as the model has them. One that fits nothing in `wanted` is converted by its shape alone."""
    layers = {_layer_of(name) for _, name in wanted}
    by_plain_name = {_plain(layer): layer for layer in sorted(layers)}
    transposed = {p.name for p in parameters if p.owned_by("^ConvTranspose$")}
    arrays: dict[Key, Any] = {}
    for (kind, name), array in given.items():
        layer, _, leaf = name.replace(".", "/").rpartition("/")
        if leaf == "num_batches_tracked":  # Flax's BatchNorm keeps no count.
            continue
        if layer not in layers:
            layer = by_plain_name.get(_plain(layer), layer)
        key = _flax_key(kind, f"{layer}/" if layer else "", leaf, np.ndim(array), wanted)
        if key in arrays:
            raise ConfigError(f"{name!r} and another array both become {key[1]!r}. Tell them apart with init.rename.")
        shape = wanted[key].shape if key in wanted else None
        if leaf == "weight" and key[1] in transposed:
            arrays[key] = _transposed_convolution(key[1], np.asarray(array), shape)
        elif leaf == "weight" and key[1].endswith("kernel"):
            arrays[key] = _kernel(np.asarray(array), shape)
        elif leaf == "bias" and shape and np.shape(array) == (np.prod(shape),):
            arrays[key] = np.reshape(array, shape)
        else:
            arrays[key] = array
    return arrays


def _layer_of(name: str) -> str:
    return name.rpartition("/")[0]


def _plain(layer: str) -> str:
    """A list's first item is `blocks.0` in PyTorch, `blocks_0` in Linen, and `blocks/layers/0` in a Sequential."""
    with_slashes = re.sub(r"\.|_(?=\d+\b)", "/", layer)
    return re.sub(r"\blayers/(?=\d)", "", with_slashes)


def _flax_key(kind: str, prefix: str, leaf: str, axes: int, wanted: Mapping[Key, Any]) -> Key:
    if leaf in _STATISTICS:
        return "batch_stats", prefix + _STATISTICS[leaf]
    if leaf != "weight":
        return kind, prefix + leaf
    candidates = [(kind, prefix + name) for name in _WEIGHT_NAMES]
    by_shape = kind, prefix + ("kernel" if axes > 1 else "scale")
    return next((key for key in candidates if key in wanted), by_shape)


def _kernel(weight: np.ndarray, shape: tuple[int, ...] | None) -> np.ndarray:
    """PyTorch has `[outputs, inputs, *window]`, and Flax `[*window, inputs, outputs]`."""
    if weight.ndim < 2:
        return weight
    kernel = np.moveaxis(weight, (0, 1), (-1, -2))
    # Flax's attention keeps the heads as an axis of their own.
    if kernel.ndim == 2 and shape and kernel.size == np.prod(shape) and len(kernel) in np.cumprod(shape[:-1]):
        return kernel.reshape(shape)
    return kernel


def _transposed_convolution(name: str, weight: np.ndarray, shape: tuple[int, ...] | None) -> np.ndarray:
    """PyTorch has `[inputs, outputs, *window]`. What Flax needs depends on the layer's `transpose_kernel`."""
    if weight.shape[0] == weight.shape[1]:
        raise ConfigError(
            f"{name} belongs to a ConvTranspose with as many inputs as outputs, so its shape does not show which of "
            "Flax's two layouts it has. Convert it yourself, and name it `kernel` in the file."
        )
    as_gradient = np.moveaxis(weight, (0, 1), (-1, -2))
    if as_gradient.shape == shape:
        return as_gradient
    return np.flip(as_gradient.swapaxes(-1, -2), tuple(range(weight.ndim - 2)))
