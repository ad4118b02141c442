"""Reads weights that are not a run's: a file of named arrays, a checkpoint of the original ELF code, or PyTorch's."""

import contextlib
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy
from flax import serialization

from elf import trees
from elf.errors import ConfigError, listing, suggest
from elf.hub import Repository
from elf.selectors import Parameter
from elf.storage import files, for_orbax, npz, paths
from elf.storage.for_orbax import without_repeated_errors

Key = tuple[str, str]
"""An array's collection, and its name within that."""

ARRAY_SUFFIXES = (".safetensors", ".npz")
_TREES = {"ema": "ema_params1", "raw": "params"}
"""Where a checkpoint of the original ELF code has each kind of weights."""
_STATISTICS = {"running_mean": "mean", "running_var": "var"}
_WEIGHT_NAMES = ("kernel", "scale", "embedding", "weight")


def read_files(found: list[Path]) -> dict[str, Any]:
    """Returns the arrays of `.safetensors` and `.npz` files, by name."""
    arrays: dict[str, Any] = {}
    for file in found:
        more = trees.flatten(_read_file(file))
        if repeated := sorted(arrays.keys() & more.keys()):
            raise ConfigError(f"{file} and a file beside it both hold {listing(repeated, 3)}. Name one file.")
        arrays |= more
    return arrays


def _read_file(path: Path) -> Mapping[str, np.ndarray]:
    path = files.local_copy(path)
    if path.suffix.lower() == ".npz" or zipfile.is_zipfile(path):
        return npz.read(path)
    try:
        return safetensors.numpy.load_file(path)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise ConfigError(f"cannot read {path} as a .safetensors or .npz file: {error}.") from None


def find_checkpoint(path: Path, step: Any) -> Path | None:
    """Returns the checkpoint at `path` or among its `checkpoint_<step>` entries, or None if there is none.

    It is a plain Flax TrainState, in an Orbax folder or a msgpack file.
    """
    names = ((re.fullmatch(r"checkpoint_(\d+)", entry.name), entry) for entry in path.glob("checkpoint_*"))
    steps = {int(match[1]): entry for match, entry in names if match}
    if steps and step is not None and step not in steps:
        raise ConfigError(f"{path} has no checkpoint_{step}. It has {listing(sorted(steps, reverse=True))}.", "step")
    if steps:
        return steps[max(steps) if step is None else step]
    is_orbax = path.is_dir() and (path / "_METADATA").exists()
    is_msgpack = not path.is_dir() and path.exists() and path.suffix in ("", ".msgpack")
    is_checkpoint = is_orbax or is_msgpack
    if is_checkpoint and step is not None:
        raise ConfigError(f"{path} is one checkpoint. Remove this key.", "step")
    return path if is_checkpoint else None


def read_checkpoint(path: Path, weights: str | None) -> Any:
    """Returns the parameters. By default they are those of the EMA, where there is one."""
    path = files.local_copy(path)
    try:
        if path.is_dir():
            return _from_orbax(path, weights)
        state = serialization.msgpack_restore(path.read_bytes())
        return state[_tree_name(path, state, weights)]
    except ConfigError:
        raise
    except Exception as error:  # Orbax and msgpack raise every kind.
        raise ConfigError(
            f"cannot read the checkpoint {path} ({type(error).__name__}: {error!s:.200}).", "from"
        ) from None


def _from_orbax(path: Path, weights: str | None) -> Any:
    """Reads only the chosen tree, and onto the host, since the devices that saved it are not here."""
    with without_repeated_errors(), contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
        stored = handler.metadata(for_orbax.path(path)).tree
        name = _tree_name(path, stored, weights)
        target = {name: stored[name]}
        options = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), target)
        return handler.restore(
            for_orbax.path(path), args=ocp.args.PyTreeRestore(target, options, partial_restore=True)
        )[name]


def _tree_name(path: Path, state: Mapping[str, Any], weights: str | None) -> str:
    kinds = [kind for kind, name in _TREES.items() if name in state]
    if not kinds:
        raise ConfigError(f"{path} has no `params`, only {listing(state)}.", "from")
    if weights and weights not in kinds:
        raise ConfigError(f"{path} has no weights {weights!r}. {suggest(weights, kinds)}", "weights")
    return _TREES[weights or kinds[0]]


def find_torch_files(source: str) -> list[Path]:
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
    is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+(@.+)?", source) and path.suffix not in ARRAY_SUFFIXES
    return [Repository(source).fetch("model.safetensors")] if is_hub_name and not path.exists() else [path]


def from_torch(given: Mapping[Key, Any], wanted: Mapping[Key, Any], parameters: list[Parameter]) -> dict[Key, Any]:
    """Gives PyTorch's arrays Flax's names and axis orders. One that fits nothing in `wanted` goes by its shape."""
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
