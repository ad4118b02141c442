"""Fingerprints of a run's data, constants and surroundings. A checkpoint stores them, for a resume to compare."""

import contextlib
import enum
import importlib.metadata
import platform
import sys
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from elf import trees
from elf.cluster import stalls
from elf.data import fingerprint
from elf.data.loader import DataLoader
from elf.data.source import Source, fields
from elf.rundir import upgrade
from elf.rundir.checksums import checksums
from elf.rundir.manifest import Fingerprint
from elf.task import Batch

_TRAINING_EXAMPLES = 32
_EVAL_EXAMPLES = 8
_MOST_MEASURED_BYTES = 2**24
# By these shares, other devices or libraries may move the size of a field: one that a model or a decoder computes,
# and one that a script makes with NumPy.
_ROUNDING_OF_PREPARED = 1e-3
_ROUNDING_OF_GIVEN = 1e-6


class Match(enum.Enum):
    SAME = enum.auto()
    ROUNDED = enum.auto()
    """Only computed numbers differ, and by no more than other devices or libraries would make them."""
    RANDOM = enum.auto()
    """The source gives other values each time that it is read."""
    OTHER = enum.auto()


def of_platform(mesh: Mesh) -> dict[str, str]:
    versions = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax", "optax")}
    return versions | {
        "devices": f"{mesh.size} x {mesh.devices.flat[0].device_kind}",
        "hosts": str(jax.process_count()),
    }


def of_libraries() -> dict[str, str]:
    """Returns the version of each imported library, and the kind of processor. Any of them may change the rounding."""
    # Asking a lazy module for an attribute would import it.
    top_level = {name: module for name, module in list(sys.modules.items()) if "." not in name}
    versions = {name: getattr(module, "__dict__", {}).get("__version__") for name, module in top_level.items()}
    instructions = np.show_config(mode="dicts")["SIMD Extensions"].get("found", ())
    processor = " ".join([platform.machine(), *instructions])
    return {name: version for name, version in versions.items() if isinstance(version, str)} | {"processor": processor}


def of_constants(constants: trees.Tree) -> str:
    return fingerprint.of_examples([checksums(trees.flatten(constants))])[:16]


def of_training_data(loader: DataLoader) -> dict[str, Fingerprint]:
    """Returns each source's fingerprint by its name. A lone source has the empty name."""
    return {name: of_source(single) for name, single in by_name(loader).items()}


def by_name(loader: DataLoader) -> dict[str, DataLoader]:
    """Each source counts as it would alone, so that a run on one source can go on as a mixture."""
    return dict(zip(loader.names or [""], loader.singles(), strict=True))


def of_source(loader: DataLoader) -> Fingerprint:
    """It goes by content, so the data may move."""
    source = loader.source
    sample = _sample(loader, _TRAINING_EXAMPLES if loader.train else _EVAL_EXAMPLES)
    sample_digest = _digest(sample)
    with stalls.waiting("the data's checksums"):
        by_field, basis, is_whole = fingerprint.of_fields(source)
    digest = fingerprint.of_examples([{"fields": by_field, "sample": sample_digest}])[:16]
    return Fingerprint(
        digest=f"{len(source)}-{digest}",
        examples=len(source),
        basis=basis,
        is_whole=is_whole,
        fields=by_field,
        sample=sample_digest,
        sampled=len(sample),
        sizes=_sizes(source, sample),
    )


def compare(old: Fingerprint, new: Fingerprint, loader: DataLoader, *, is_prepared: bool, has_moved: bool) -> Match:
    """`new` is that of the loader's source.

    `is_prepared` says that the task computes the examples, and `has_moved` that the devices or the libraries differ.
    """
    if old["examples"] != new["examples"]:
        return Match.OTHER
    unequal = set()
    if are_comparable(old, new):
        unequal = {name for name, _ in old["fields"].items() ^ new["fields"].items()}
    is_sampled_alike = old["sampled"] == new["sampled"] or not loader.train
    sample = new["sample"] if is_sampled_alike else _digest(_sample(loader, old["sampled"]))
    has_same_sample = old["sample"] == sample
    if has_same_sample and not unequal:
        had_others = upgrade.had_other_arrays(old, lambda: fingerprint.of_whole(loader.source))
        return Match.OTHER if had_others else Match.SAME
    if not has_same_sample and _is_random(new, loader):
        return Match.RANDOM
    # Rounding touches most rows, and so shows in the sample. An edit of a few rows does not.
    may_be_rounded = has_moved if has_same_sample else old["sizes"] != new["sizes"]
    if not (may_be_rounded and unequal <= new["sizes"].keys() == old["sizes"].keys()):
        return Match.OTHER
    for name, size in new["sizes"].items():
        share = _ROUNDING_OF_PREPARED if is_prepared or name == "image" else _ROUNDING_OF_GIVEN
        if abs(size - old["sizes"][name]) > share * size:
            return Match.OTHER
    return Match.ROUNDED


def are_comparable(old: Fingerprint, new: Fingerprint) -> bool:
    """Returns whether both have digests of their fields, which were computed in the same way."""
    return new["basis"] is not None and old["basis"] == new["basis"]


def _sample(loader: DataLoader, count: int) -> list[Batch]:
    """Returns the examples that training sees first, or evenly spread ones of an evaluation set.

    It ends before an unreadable training example. The loader reports that one, and the steps before it are saved.
    """
    if not loader.train:
        indices = np.unique(np.linspace(0, len(loader.source) - 1, count).astype(int))
        with stalls.waiting("the evaluation examples"):
            return [loader.readable[index] for index in indices.tolist()]
    first, *others = loader.sampler.sample(np.arange(count)).indices.tolist()
    with stalls.waiting("the first training examples"):
        sample = [loader.readable[first]]
        with contextlib.suppress(Exception):
            for index in others:
                sample.append(loader.readable[index])
    return sample


def _digest(sample: Sequence[Batch]) -> str:
    return fingerprint.of_examples(sample)[:16]


def _is_random(first: Fingerprint, loader: DataLoader) -> bool:
    return first["sample"] != _digest(_sample(loader, first["sampled"] if loader.train else _EVAL_EXAMPLES))


def _sizes(source: Source, sample: Sequence[Batch]) -> dict[str, float]:
    """Returns a sum of magnitudes for each field that may be rounded otherwise elsewhere. Images are such fields."""
    rows = [{"/".join(path): value for path, value in fields(example).items()} for example in sample]
    sizes = {}
    for name, value in rows[0].items():
        if not isinstance(value, np.ndarray | np.generic):
            continue
        if value.dtype.kind != "f" and not (name == "image" and value.dtype == np.uint8):
            continue
        is_at_hand = source.is_in_memory and value.nbytes * len(source) <= _MOST_MEASURED_BYTES
        column = source.column(name) if is_at_hand else None
        if column is None:
            by_row = np.array([_magnitudes(np.asarray(row.get(name), float)[None])[0] for row in rows])
        else:
            by_row = _magnitudes(column)
        sizes[name] = float(by_row @ np.linspace(1, 2, len(by_row)))  # The weights show rows that change places.
    return sizes


def _magnitudes(column: np.ndarray) -> np.ndarray:
    values = column.reshape(len(column), -1)
    return np.abs(values).sum(1, dtype=float, where=np.isfinite(values))
