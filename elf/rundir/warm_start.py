"""Starts a run from other weights: a run's, a function's, a file's, or a checkpoint of the original ELF code.

The arrays are read, renamed, converted if they have PyTorch's layout, and then checked against the model.
"""

import contextlib
import re
import warnings
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
import safetensors.numpy
from flax import serialization

from elf import rounding, selectors, trees
from elf.config.imports import find_function
from elf.config.schema import Section, natural_or, show
from elf.errors import ConfigError, listing, suggest, under, warn
from elf.hub import Repository
from elf.rundir.checkpoints import read_manifest
from elf.rundir.manifest import Manifest
from elf.rundir.weights import load, read_step
from elf.selectors import Parameter
from elf.storage import files, for_orbax, npz, paths
from elf.task import Variables

Arrays = dict[tuple[str, str], Any]
"""Arrays by their collection, and by their name within it."""
ARRAY_SUFFIXES = (".safetensors", ".npz")
_TREES = {"ema": "ema_params1", "raw": "params"}
"""Where a checkpoint of the original ELF code has each kind of weights."""
_STATISTICS = {"running_mean": "mean", "running_var": "var"}
_WEIGHT_NAMES = ("kernel", "scale", "embedding", "weight")


class InitConfig(Section):
    source: str = pydantic.Field(alias="from")
    """A run directory, a `.safetensors` or `.npz` file, an ELF checkpoint, or a `module:function` for variables."""
    step: Annotated[Any, natural_or("best", "a step's number")] | None = None
    """Of a run: a number, or `best`. By default the newest."""
    weights: str | None = None
    """Of a run: `raw`, `ema`, ... By default `ema` if it keeps one, and for the best step those with its score."""
    skip: selectors.Selector | None = None
    """Parameters, on either side, that are not copied. It sees the names after `rename`."""
    rename: dict[str, str] = {}
    """Regex -> replacement, applied in order to the source's names. A new name such as `batch_stats/...` is state."""
    layout: Literal["flax", "torch"] = "flax"
    """With `torch`, names and axis orders are converted from PyTorch's, after `rename`. `from` may then also be a
    folder, or a name on the Hugging Face hub."""
    state: Literal["weights", "all"] = "weights"
    """`all` forks a run, with its optimizer state, averages and step."""

    @pydantic.model_validator(mode="after")
    def _fork_takes_everything(self) -> Self:
        for key in ("weights", "skip", "rename"):
            if self.state == "all" and getattr(self, key):
                raise ConfigError("`state: all` takes the whole state as it is. Remove one of the two keys.", key)
        if self.state == "all" and self.layout == "torch":
            raise ConfigError("`state: all` forks a run, and a run has Flax's layout. Remove one of the two.", "layout")
        return self


def warm_start(
    config: InitConfig, shapes: Variables, parameters: list[Parameter], frozen_state: Collection[str] = ()
) -> dict[str, np.ndarray]:
    """Returns the arrays to put in place of initial ones, by names such as `params/head/kernel`.

    The source has to have the statistics among `frozen_state`, since training will not estimate them again.
    """
    wanted = _by_collection(shapes)
    layers = {name.partition("/")[0] for kind, name in wanted if kind == "params"}
    given = read(config, {*shapes, "batch_stats"} - {"params"}, layers)
    if config.layout == "torch":
        with under("layout"):
            given = from_torch(given, wanted, parameters)
    if config.skip:
        with under("skip"):
            skipped = _skipped(config.skip, parameters, given | wanted)
        wanted = {key: shape for key, shape in wanted.items() if key[1] not in skipped}
        given = {key: array for key, array in given.items() if key[1] not in skipped}
    _check_fit(config, wanted, given)
    _check_state(config.source, wanted, given, frozen_state)
    for key in wanted.keys() & given.keys():
        array, dtype = np.asarray(given[key]), wanted[key].dtype
        if loss := rounding.worst_loss(array, dtype):
            raise ConfigError(
                f"{'/'.join(key)!r} is {array.dtype} in {config.source}, but {dtype} in this run, so {loss}. "
                f"Leave it out with init.skip, or store it as {dtype} if this is meant."
            )
    return {"/".join(key): np.asarray(given[key]).astype(wanted[key].dtype) for key in wanted if key in given}


def source_manifest(config: InitConfig) -> Manifest | None:
    """Returns the manifest of the checkpoint that the weights come from, if that is a readable one of a run."""
    with contextlib.suppress(ConfigError, OSError), warnings.catch_warnings(action="ignore"):  # `read` says it all.
        if config.layout == "flax":
            return read_step(config.source, config.step, read_manifest)
    return None


def read(config: InitConfig, collections: Collection[str], layers: Collection[str] = ()) -> Arrays:
    """Returns the source's arrays, renamed. In a file, a name that starts with one of `collections` belongs to it.

    So does a new name, unless the model's top-level `layers` have one that is named like the collection.
    """
    given = _read(config, collections)
    with under("rename"):
        for pattern, replacement in config.rename.items():
            given = _renamed(given, pattern, replacement, set(collections) - set(layers))
    return given


def _read(config: InitConfig, collections: Collection[str]) -> Arrays:
    path = paths.parse(config.source)
    is_function = not path.exists() and re.fullmatch(r"[\w.]+:[\w.]+", config.source)
    may_be_run = not is_function and config.layout == "flax"
    if may_be_run and (checkpoint := _find_foreign_checkpoint(path, config.step)):
        return _by_collection({"params": _read_foreign_checkpoint(checkpoint, config.weights)})
    if may_be_run and (path.is_dir() or not (path.exists() or path.suffix in ARRAY_SUFFIXES)):
        try:
            return _by_collection(load(config.source, weights=config.weights, step=config.step))
        except ConfigError as error:
            error.key = error.key or "from"
            raise
    for key in ("step", "weights"):
        if getattr(config, key) is not None:
            raise ConfigError(
                f"only a run has a choice of this, and {config.source} is not a run. Remove the key.", key
            )
    with under("from"):
        if is_function:
            flat = trees.flatten(find_function(config.source)())
        else:
            found = _find_torch_files(config.source) if config.layout == "torch" else [path]
            flat = _read_files(found)
    # An export leaves `params/` off. Whole variables, as a function may return them, have it.
    if any(name.startswith("params/") for name in flat):
        collections = {name.partition("/")[0] for name in flat if "/" in name}
    return {_collection_and_name(name, collections, default="params"): array for name, array in flat.items()}


def _by_collection(variables: Variables) -> Arrays:
    return {(kind, name): array for kind, tree in variables.items() for name, array in trees.flatten(tree).items()}


def _collection_and_name(name: str, collections: Collection[str], *, default: str) -> tuple[str, str]:
    first, _, rest = name.partition("/")
    return (first, rest) if rest and first in collections else (default, name)


def _renamed(arrays: Arrays, pattern: str, replacement: str, collections: Collection[str]) -> Arrays:
    """Returns the arrays under their new names. A new name that starts with one of `collections` moves there.

    A pattern sees a name within its collection, so that one pattern renames a layer's parameters and statistics alike.
    Where that does not match, a pattern that spells out the collection, or matches nothing else, sees an export's name.
    """
    regex = selectors.compile_regex(pattern)
    renamed = {}
    matches_within = any(regex.search(name) for _, name in arrays)
    exported = {(kind, name): name if kind == "params" else f"{kind}/{name}" for kind, name in arrays}
    if not matches_within and not any(map(regex.search, exported.values())):
        raise ConfigError(f"{pattern!r} matches none of the source's names: {listing(exported.values())}.")
    for (kind, name), array in arrays.items():
        key = kind, name
        try:
            if regex.search(name):
                key = _collection_and_name(regex.sub(replacement, name), collections, default=kind)
            elif kind != "params" and (kind in pattern or not matches_within):
                new_name = regex.sub(replacement, exported[key])
                key = _collection_and_name(new_name, {kind, *collections}, default="params")
        except (re.error, IndexError) as error:
            raise ConfigError(f"{replacement!r} is no replacement for {pattern!r}: {error}.") from None
        if key in renamed:
            raise ConfigError(f"{pattern!r} gives two arrays the name {key[1]!r}.")
        renamed[key] = array
    return renamed


def _skipped(selector: Mapping[str, Any], parameters: list[Parameter], arrays: Arrays) -> set[str]:
    """Returns the names that are not copied. A layer whose parameters are all skipped keeps its fresh state too."""
    known = {parameter.name for parameter in parameters}
    others = {(kind, name): array for (kind, name), array in arrays.items() if name not in known}
    only_in_source = {name: array for (kind, name), array in others.items() if kind == "params"}
    parameters = parameters + selectors.describe_parameters(only_in_source)
    state = [Parameter(name, np.shape(array)) for (kind, name), array in others.items() if kind != "params"]
    names = selectors.matching(selector, parameters + state)
    if not names:
        raise ConfigError(f"{show(selector)} matches no parameter, here or in the source.")
    fresh = {layer for layer, inside in selectors.by_layer(parameters).items() if all(p.name in names for p in inside)}
    return names | {variable.name for variable in state if variable.layer in fresh}


def _check_fit(config: InitConfig, wanted: Arrays, given: Arrays) -> None:
    source = config.source
    problems = []
    if lacking := [name for kind, name in sorted(wanted.keys() - given.keys()) if kind == "params"]:
        problems.append(f"It lacks {listing(lacking)}.")
    if spare := [name for kind, name in sorted(given.keys() - wanted.keys()) if kind == "params"]:
        problems.append(f"The model has no {listing(spare)}.")
    shared = sorted(wanted.keys() & given.keys())
    shapes = ((key[1], np.shape(given[key]), wanted[key].shape) for key in shared)
    if unequal := [f"{name} is {there} there and {here} here" for name, there, here in shapes if there != here]:
        problems.append(f"{listing(unequal, 3)}.")
    if problems:
        looks_like_torch = config.layout == "flax" and any(name.endswith(".weight") for name in spare)
        advice = "For PyTorch's weights, set init.layout to torch." if looks_like_torch else ""
        raise ConfigError(
            f"{source} does not fit the model. {' '.join(problems)} Use init.skip or init.rename. {advice}".strip()
        )
    if not any(kind == "params" for kind, _ in shared):
        raise ConfigError(f"it leaves nothing to copy from {source}.", "skip")
    if bad := [name for kind, name in shared if kind == "params" and not np.isfinite(given[kind, name]).all()]:
        raise ConfigError(f"{source} has values that are not finite in {listing(bad)}.", "from")


def _check_state(source: str, wanted: Arrays, given: Arrays, frozen_state: Collection[str]) -> None:
    lacking = ["/".join(key) for key in sorted(wanted.keys() - given.keys()) if key[0] == "batch_stats"]
    if stuck := [name for name in lacking if name in frozen_state]:
        raise ConfigError(
            f"{source} lacks {listing(stuck, 3)}, and a frozen layer would keep the initial values. If they have other "
            "names there, use init.rename. To estimate them in training, set optimizer.freeze_statistics to false."
        )
    if state := ["/".join(key) for key in sorted(wanted.keys() ^ given.keys())]:
        warn(f"this state is not copied from {source}, because it is on one side only: {listing(state)}.")


def _read_files(found: list[Path]) -> dict[str, Any]:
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


def _find_foreign_checkpoint(path: Path, step: Any) -> Path | None:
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


def _read_foreign_checkpoint(path: Path, weights: str | None) -> Any:
    """Returns the parameters. By default they are those of the EMA, where there is one."""
    path = files.local_copy(path)
    try:
        state = for_orbax.read_structure(path) if path.is_dir() else serialization.msgpack_restore(path.read_bytes())
        name = _tree_name(path, state, weights)
        # Only that tree is read, and onto the host, since the devices that saved it are not here.
        return for_orbax.restore(path, {name: state[name]}, {})[name] if path.is_dir() else state[name]
    except ConfigError:
        raise
    except Exception as error:  # Orbax and msgpack raise every kind.
        problem = f"cannot read the checkpoint {path} ({type(error).__name__}: {error!s:.200})."
        raise ConfigError(problem, "from") from None


def _tree_name(path: Path, state: Mapping[str, Any], weights: str | None) -> str:
    kinds = [kind for kind, name in _TREES.items() if name in state]
    if not kinds:
        raise ConfigError(f"{path} has no `params`, only {listing(state)}.", "from")
    if weights and weights not in kinds:
        raise ConfigError(f"{path} has no weights {weights!r}. {suggest(weights, kinds)}", "weights")
    return _TREES[weights or kinds[0]]


def _find_torch_files(source: str) -> list[Path]:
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


def from_torch(given: Arrays, wanted: Arrays, parameters: list[Parameter]) -> Arrays:
    """Gives PyTorch's arrays Flax's names and axis orders. One that fits nothing in `wanted` goes by its shape."""
    layers = {_layer_of(name) for _, name in wanted}
    by_plain_name = {_plain(layer): layer for layer in sorted(layers)}
    transposed = {p.name for p in parameters if p.owned_by("^ConvTranspose$")}
    arrays: Arrays = {}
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


def _flax_key(kind: str, prefix: str, leaf: str, axes: int, wanted: Arrays) -> tuple[str, str]:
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
