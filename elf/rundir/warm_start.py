"""Starting from other weights: a run's, a file's or a function's."""

import contextlib
import re
import warnings
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic

from elf import rounding, selectors, trees
from elf.config.imports import find_function
from elf.config.schema import Section, natural_or, show
from elf.errors import ConfigError, listing, under, warn
from elf.rundir import foreign
from elf.rundir.manifest import Manifest, read_manifest
from elf.rundir.weights import load, read_step
from elf.selectors import Parameter
from elf.storage import paths
from elf.task import Variables

Arrays = dict[tuple[str, str], Any]
"""Arrays by their collection, and by their name within it."""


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
            given = foreign.from_torch(given, wanted, parameters)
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


def _by_collection(variables: Variables) -> Arrays:
    return {(kind, name): array for kind, tree in variables.items() for name, array in trees.flatten(tree).items()}


def _read(config: InitConfig, collections: Collection[str]) -> Arrays:
    path = paths.parse(config.source)
    is_function = not path.exists() and re.fullmatch(r"[\w.]+:[\w.]+", config.source)
    may_be_run = not is_function and config.layout == "flax"
    if may_be_run and (checkpoint := foreign.find_checkpoint(path, config.step)):
        return _by_collection({"params": foreign.read_checkpoint(checkpoint, config.weights)})
    if may_be_run and (path.is_dir() or not (path.exists() or path.suffix in foreign.ARRAY_SUFFIXES)):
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
            found = foreign.find_torch_files(config.source) if config.layout == "torch" else [path]
            flat = foreign.read_files(found)
    # An export leaves `params/` off. Whole variables, as a function may return them, have it.
    if any(name.startswith("params/") for name in flat):
        collections = {name.partition("/")[0] for name in flat if "/" in name}
    return {_collection_and_name(name, collections, default="params"): array for name, array in flat.items()}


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


def _collection_and_name(name: str, collections: Collection[str], *, default: str) -> tuple[str, str]:
    first, _, rest = name.partition("/")
    return (first, rest) if rest and first in collections else (default, name)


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
