"""Writes a checkpoint's arrays with their checksums, reads them back verified, and finds the newest good step.

Only a missing file, a parse error or a wrong checksum is damage. Any other failure is the machine's: it is tried
again, and then stops the program with nothing changed.
"""

import dataclasses
import functools
import json
import math
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from elf.cluster.sharding import place, to_host
from elf.errors import ConfigError, MachineError, listing, on_all_hosts
from elf.rundir import manifest, upgrade
from elf.rundir.directory import RunDir, StepDir
from elf.rundir.manifest import FORMAT, ArrayManifest, Manifest, StoredArray
from elf.storage import access, for_orbax, paths

T = TypeVar("T")
Gather = Callable[[Any], list[Any]]
"""Takes this host's value, and returns that of every host."""
_Terms = Callable[[Any, Any], list[Any]]
"""Takes words and their indices, as uint32 arrays of NumPy or JAX, and returns the terms of each sum.

The sums are modulo 2^32, so they do not depend on the order of adding.
"""
_HOST_BLOCK = 2**16  # NumPy works on this many values at a time, which stay in the processor's cache.
_MISSING = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_UNPARSED = (ValueError, LookupError, TypeError, AttributeError, AssertionError, RecursionError)
# TensorStore raises ValueError for everything. The status at the start of its text says what happened.
_DAMAGE_STATUSES = ("NOT_FOUND", "DATA_LOSS", "OUT_OF_RANGE", "FAILED_PRECONDITION", "INVALID_ARGUMENT")
# S3 answers an expired token with 400, which TensorStore calls INVALID_ARGUMENT. Only 404 and 416 are about a file.
_REFUSED_REQUEST = re.compile(r"http_response_code='(?!404|416)[45]")


class Damaged(Exception):
    """The files of a checkpoint are not what was saved."""


def write(
    writer: for_orbax.Writer,
    folder: StepDir,
    described: ArrayManifest,
    arrays: Mapping[str, Any],
    before_commit: Callable[[], None],
) -> None:
    """Has the writer start on the arrays, and on the manifest with their checksums."""
    described = dataclasses.replace(described, arrays={**described.arrays, **describe(arrays)})
    stored = {_key(name): array for name, array in arrays.items() if array.size}  # Orbax refuses empty ones.
    writer.start(folder.path, stored, manifest.to_json(described), before_commit)


def describe(arrays: Mapping[str, Any]) -> dict[str, StoredArray]:
    sums = checksums(arrays)
    return {name: StoredArray(array.shape, str(array.dtype), sums[name]) for name, array in arrays.items()}


def read_newest(rundir: RunDir, read: Callable[[StepDir], T]) -> tuple[T | None, dict[int, str]]:
    """Returns what `read` gives for the newest good checkpoint, if there is one, and the damage of each newer step."""
    damaged: dict[int, str] = {}
    # The steps are listed anew each time, since a live run may remove one while it is read.
    while steps := [step for step in rundir.checkpoints.steps() if step not in damaged]:
        try:
            return read(rundir.checkpoints.at(steps[-1])), damaged
        except Damaged as damage:
            if steps[-1] in rundir.checkpoints.steps():
                damaged[steps[-1]] = str(damage)
    if damaged:
        causes = listing(f"{step} ({cause})" for step, cause in damaged.items())
        raise ConfigError(
            f"every checkpoint in {rundir.checkpoints.path} is damaged: {causes}. "
            "Nothing was changed. Put back a good copy, or use a new workdir."
        )
    return None, damaged


def read_manifest(folder: StepDir) -> Manifest:
    """Returns a checkpoint's manifest, or raises Damaged."""
    return manifest.from_json(_read_json(folder))


def read_array_manifest(folder: StepDir) -> ArrayManifest:
    """Returns the manifest of a snapshot or a checkpoint, as far as it is about the arrays."""
    return manifest.arrays_from_json(_read_json(folder))


def read_arrays(
    folder: StepDir, described: ArrayManifest, shardings: Mapping[str, Any], gather: Gather = lambda value: [value]
) -> dict[str, Any]:
    """Returns the arrays that `shardings` names, or raises Damaged. One whose sharding is None is a NumPy array.

    Hosts that read their parts together give `gather`, so that all of them learn of a failure on one.
    """
    shared = described.frozen
    frozen = {name: sharding for name, sharding in shardings.items() if shared and name in shared.names}
    own = {name: sharding for name, sharding in shardings.items() if name not in frozen}
    arrays = _read_verified(folder, described, own, gather) if own or not frozen else {}
    if shared and frozen:
        frozen_folder = folder.rundir.frozen.at(shared.step)
        try:
            arrays |= _read_verified(frozen_folder, described, frozen, gather)
        except Damaged as damage:
            raise Damaged(f"it needs the frozen parameters in {frozen_folder}, and there {damage}") from None
    return arrays


def check_opens(folder: StepDir) -> None:
    """Opens a new checkpoint as a resume would. Of its arrays, only the smallest is read."""
    described = read_array_manifest(folder)
    elsewhere = described.frozen.names if described.frozen else ()
    sizes = {name: math.prod(array.shape) for name, array in described.arrays.items() if name not in elsewhere}
    by_size = sorted((name for name in sizes if sizes[name]), key=sizes.__getitem__)
    read_arrays(folder, described, dict.fromkeys(by_size[:1]))


def reading(folder: Path, what: str, read: Callable[[], T]) -> T:
    """Returns what `read` gives for a part of the checkpoint in `folder`, or raises Damaged once that is certain."""

    def attempt() -> T:
        try:
            return read()
        except Exception as error:
            if isinstance(error, ConfigError) or not _looks_like_damage(error):
                raise
        # Libraries report a file that they cannot look at as a missing one, so the verdict needs more evidence.
        _open_every_file(folder)
        try:
            return read()
        except Exception as error:
            if isinstance(error, ConfigError) or not _looks_like_damage(error):
                raise
            cause = access.root_cause(error)
            raise Damaged(f"its {what} cannot be read ({type(cause).__name__}: {str(cause)[:100].strip()})") from None

    return access.retrying_any_error(folder, attempt, lasting=(Damaged, jax.errors.JaxRuntimeError))


def read_on_all_hosts(folder: Path, gather: Gather, read: Callable[[], T], *, same_files: bool) -> T:
    """Runs `read` on every host, and gives all of them the same outcome.

    With `same_files`, all hosts read the same bytes, so damage that only some of them see is not in the checkpoint.
    """
    result: Any = None
    failure: Exception | None = None
    try:
        result = read()
    except (Damaged, ConfigError) as error:
        failure = error
    outcomes = gather([folder.name, type(failure).__name__, str(failure)])
    if len(outcomes) == 1 and failure:
        raise failure
    for host, (_, kind, message) in enumerate(outcomes):
        if kind in ("ConfigError", "MachineError"):
            error_class = MachineError if kind == "MachineError" else ConfigError
            raise on_all_hosts(error_class(f"on host {host}: {message}"))
    damage = [message for _, kind, message in outcomes if kind == "Damaged"]
    if len({step for step, _, _ in outcomes}) > 1 or (same_files and 0 < len(damage) < len(outcomes)):
        problem = f"the hosts see different checkpoints in {folder.parent}. Nothing was changed. Run again."
        raise on_all_hosts(MachineError(problem))
    if damage:
        raise Damaged(damage[0])
    return result


def checksums(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Returns 64 bits for each array, as 16 hexadecimal digits. Any one changed word is sure to change them.

    They are the same under any sharding, and no array is moved to the host for them.
    """
    return checksums_like(arrays, dict.fromkeys(arrays, ""))


def checksums_like(arrays: Mapping[str, Any], stored: Mapping[str, str | int]) -> dict[str, str | int]:
    """Returns each array's checksum by the formula of its stored one."""
    sums = {}
    for name, array in arrays.items():
        terms = upgrade.checksum_terms if isinstance(stored[name], int) else _mixed
        sums[name] = _on_device(array, terms) if _needs_device(array) else _on_host(np.asarray(array), terms)
    return {
        name: int(lanes[0]) if isinstance(stored[name], int) else "{:08x}{:08x}".format(*lanes)
        for name, lanes in to_host(sums).items()
    }


def not_finite(arrays: Mapping[str, Any]) -> list[str]:
    """Returns the names of the arrays that hold a NaN or an infinity."""
    flags = {
        name: _is_finite(a) if _needs_device(a) else _is_finite_on_host(np.asarray(a)) for name, a in arrays.items()
    }
    return [name for name, is_finite in jax.device_get(flags).items() if not is_finite]


def _read_json(folder: StepDir) -> dict[str, Any]:
    def parse() -> tuple[dict[str, Any], str]:
        content = json.loads(folder.manifest_file.read_bytes())
        return content, content.pop("sha256")

    content, digest = reading(folder.path, "manifest", parse)
    if digest != manifest.digest(content):
        raise Damaged("its manifest fails its checksum")
    if content["format"] > FORMAT:
        raise ConfigError(f"{folder} has format {content['format']}, and this elf reads up to {FORMAT}. Upgrade elf.")
    if str(content["step"]) != folder.path.name:
        raise Damaged(f"it holds step {content['step']}")
    return content


def _read_verified(
    folder: StepDir, described: ArrayManifest, shardings: Mapping[str, Any], gather: Gather
) -> dict[str, Any]:
    wanted = {name: described.arrays[name] for name in shardings}

    def restore() -> dict[str, Any]:
        return reading(folder.path, "arrays", lambda: _restore(folder.arrays, wanted, shardings))

    arrays = read_on_all_hosts(folder.path, gather, restore, same_files=False)
    stored = {name: array.checksum for name, array in wanted.items()}
    sums = checksums_like(arrays, stored)  # Orbax does not notice a flipped bit.
    wrong_here = [name for name in wanted if sums[name] != stored[name]]
    if wrong := next(filter(None, gather(wrong_here)), None):
        raise Damaged(f"the checksum is wrong for {listing(wrong, 3)}")
    return arrays


def _restore(folder: Path, wanted: Mapping[str, StoredArray], shardings: Mapping[str, Any]) -> dict[str, Any]:
    shapes = {name: jax.ShapeDtypeStruct(array.shape, jnp.dtype(array.dtype)) for name, array in wanted.items()}
    target = {_key(name): shape for name, shape in shapes.items() if shape.size}
    with upgrade.finalized_arrays(folder, for_orbax.finalize) as finalized:
        restored = for_orbax.restore(finalized, target, {_key(name): shardings[name] for name in shapes})
    arrays = {}
    for name, shape in shapes.items():
        array = restored[_key(name)] if shape.size else np.zeros(shape.shape, shape.dtype)
        is_array = isinstance(array, jax.Array | np.ndarray | np.generic)
        if not is_array or (array.shape, array.dtype) != (shape.shape, shape.dtype):
            raise ValueError(f"{name} is missing, or has another shape or type")
        arrays[name] = place(array, shardings[name]) if shardings[name] and not shape.size else array
    return arrays


def _key(name: str) -> str:
    """Returns an array's key for Orbax, which makes paths of keys. Only these characters could make two paths equal."""
    return name.replace("%", "%25").replace(".", "%2E").replace("/", ".")


def _looks_like_damage(error: BaseException) -> bool:
    cause = access.root_cause(error)
    if isinstance(cause, OSError):
        return isinstance(cause, _MISSING)
    if _REFUSED_REQUEST.search(str(cause)):
        return False
    status = re.match(r"([A-Z_]{7,}): ", str(cause))
    return status[1] in _DAMAGE_STATUSES if status else isinstance(cause, _UNPARSED)


def _open_every_file(path: Path) -> None:
    """Raises the machine's own error, if there is one for any file below the path."""
    if paths.is_broken_link(path):
        raise OSError(f"{path} is a link to {os.readlink(path)}, which is not there")
    try:
        if path.is_dir():
            for child in path.iterdir():
                if child != path:
                    _open_every_file(child)
        else:
            with path.open("rb") as file:
                file.read(1)
    except _MISSING:
        pass


def _needs_device(array: Any) -> bool:
    """A whole array in the CPU's memory is summed by NumPy, which has nothing to compile."""
    if not isinstance(array, jax.Array):
        return False
    is_on_cpu = next(iter(array.devices())).platform == "cpu"
    return not (is_on_cpu and array.is_fully_replicated)


def _mixed(words: Any, indices: Any) -> list[Any]:
    """Mixes each word with its index by MurmurHash3's finalizer, so that no two changes cancel but by chance."""
    mixed = indices * np.uint32(0x9E3779B9)
    mixed ^= words
    mixed ^= mixed >> 16
    mixed *= np.uint32(0x85EBCA6B)
    mixed ^= mixed >> 13
    mixed *= np.uint32(0xC2B2AE35)
    mixed ^= mixed >> 16
    return [mixed, mixed * (mixed ^ indices)]


@functools.partial(jax.jit, static_argnums=1)
def _on_device(array: jax.Array, terms: _Terms) -> jax.Array:
    words = jnp.atleast_1d(array).view(_word_type(array.dtype)).astype(jnp.uint32)
    indices = jnp.zeros((), jnp.uint32)
    for axis, size in enumerate(words.shape):  # A reshape could gather the shards.
        indices = indices * jnp.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, words.shape, axis)
    return jnp.stack([lane.sum(dtype=jnp.uint32) for lane in terms(words, indices)])


def _on_host(array: np.ndarray, terms: _Terms) -> np.ndarray:
    words = np.ascontiguousarray(array).reshape(-1).view(_word_type(array.dtype))
    places = np.arange(min(len(words), _HOST_BLOCK), dtype=np.uint32)
    sums = []
    for start in range(0, max(len(words), 1), _HOST_BLOCK):
        block = words[start : start + _HOST_BLOCK].astype(np.uint32, copy=False)
        indices = places[: len(block)] + np.uint32(start % 2**32)
        sums.append([lane.sum(dtype=np.uint32) for lane in terms(block, indices)])
    return np.array(sums).sum(0, dtype=np.uint32)


def _word_type(dtype: Any) -> np.dtype:
    return np.dtype(f"uint{8 * min(dtype.itemsize, 4)}")


@jax.jit
def _is_finite(array: jax.Array) -> jax.Array:
    return jnp.isfinite(array).all()


def _is_finite_on_host(array: np.ndarray) -> bool:
    values = array.reshape(-1)
    return all(np.isfinite(values[start : start + _HOST_BLOCK]).all() for start in range(0, len(values), _HOST_BLOCK))
