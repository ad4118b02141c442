"""The arrays of a checkpoint in Orbax's format: what to write, reading them back verified, and finding a good step."""

import contextlib
import dataclasses
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from elf.cluster.sharding import place
from elf.errors import ConfigError, listing
from elf.rundir import faults, manifest, writer
from elf.rundir.checksums import checksums, checksums_like
from elf.rundir.directory import RunDir, StepDir
from elf.rundir.faults import Damaged, Gather
from elf.rundir.manifest import ArrayManifest, StoredArray
from elf.storage import files, for_orbax

T = TypeVar("T")


class Checkpoint(NamedTuple):
    """What is saved for one step."""

    manifest: ArrayManifest
    arrays: dict[str, Any]


def describe(arrays: Mapping[str, Any]) -> dict[str, StoredArray]:
    sums = checksums(arrays)
    return {name: StoredArray(array.shape, str(array.dtype), sums[name]) for name, array in arrays.items()}


def save_arguments(checkpoint: Checkpoint) -> ocp.args.Composite:
    """Returns what Orbax is to write: the arrays, and the manifest with their checksums."""
    described = {**checkpoint.manifest.arrays, **describe(checkpoint.arrays)}
    content = manifest.to_json(dataclasses.replace(checkpoint.manifest, arrays=described))
    stored = {_key(name): array for name, array in checkpoint.arrays.items() if array.size}  # Orbax refuses empty ones.
    return writer.arguments(stored, content)


def _only_this_host(value: Any) -> list[Any]:
    return [value]


def read_arrays(
    folder: StepDir, described: ArrayManifest, shardings: Mapping[str, Any], gather: Gather = _only_this_host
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


def _read_verified(
    folder: StepDir, described: ArrayManifest, shardings: Mapping[str, Any], gather: Gather
) -> dict[str, Any]:
    wanted = {name: described.arrays[name] for name in shardings}

    def restore() -> dict[str, Any]:
        return faults.reading(folder.path, "arrays", lambda: _restore(folder.arrays, wanted, shardings))

    arrays = faults.read_on_all_hosts(folder.path, gather, restore, same_files=False)
    stored = {name: array.checksum for name, array in wanted.items()}
    sums = checksums_like(arrays, stored)  # Orbax does not notice a flipped bit.
    wrong_here = [name for name in wanted if sums[name] != stored[name]]
    if wrong := next(filter(None, gather(wrong_here)), None):
        raise Damaged(f"the checksum is wrong for {listing(wrong, 3)}")
    return arrays


def check_opens(folder: StepDir) -> None:
    """Opens a new checkpoint as a resume would. Of its arrays, only the smallest is read."""
    described = manifest.read_array_manifest(folder)
    elsewhere = described.frozen.names if described.frozen else ()
    sizes = {name: math.prod(array.shape) for name, array in described.arrays.items() if name not in elsewhere}
    by_size = sorted((name for name in sizes if sizes[name]), key=sizes.__getitem__)
    read_arrays(folder, described, dict.fromkeys(by_size[:1]))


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


def _restore(folder: Path, wanted: Mapping[str, StoredArray], shardings: Mapping[str, Any]) -> dict[str, Any]:
    """It uses Orbax's handler directly. A Checkpointer would wait for all hosts, and one may be loading on its own."""
    shapes = {name: jax.ShapeDtypeStruct(array.shape, jnp.dtype(array.dtype)) for name, array in wanted.items()}
    names = {_key(name): name for name, shape in shapes.items() if shape.size}
    target = {key: shapes[name] for key, name in names.items()}
    options = {key: _restore_options(shardings[name]) for key, name in names.items()}
    handler = ocp.PyTreeCheckpointHandler()
    with faults.without_repeated_errors(), contextlib.closing(handler), _merged(folder, handler) as merged:
        restored = handler.restore(
            for_orbax.path(merged), args=ocp.args.PyTreeRestore(target, options, partial_restore=True)
        )
    arrays = {}
    for name, shape in shapes.items():
        array = restored[_key(name)] if shape.size else np.zeros(shape.shape, shape.dtype)
        # For an array that it does not find, Orbax returns the description that it was given.
        is_array = isinstance(array, jax.Array | np.ndarray | np.generic)
        if not is_array or (array.shape, array.dtype) != (shape.shape, shape.dtype):
            raise ValueError(f"{name} is missing, or has another shape or type")
        arrays[name] = place(array, shardings[name]) if shardings[name] and not shape.size else array
    return arrays


def _restore_options(sharding: Any) -> ocp.RestoreArgs:
    return ocp.ArrayRestoreArgs(sharding=sharding) if sharding else ocp.RestoreArgs(restore_type=np.ndarray)


@contextlib.contextmanager
def _merged(folder: Path, handler: ocp.PyTreeCheckpointHandler) -> Iterator[Path]:
    """Yields a folder in which Orbax has joined what each process wrote.

    elf 0.1 left that step out where the path had `[` in it. It is then done in a temporary folder of links, since
    a reader changes nothing.
    """
    if (folder / "manifest.ocdbt").exists() or (folder / "d").exists():
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="elf-") as links:
        for entry in files.local_copy(folder).iterdir():
            Path(links, entry.name).symlink_to(entry)
        handler.finalize(for_orbax.path(links))
        yield Path(links)


def _key(name: str) -> str:
    """Returns an array's key for Orbax, which makes paths of keys. Only these characters could make two paths equal."""
    return name.replace("%", "%25").replace(".", "%2E").replace("/", ".")
