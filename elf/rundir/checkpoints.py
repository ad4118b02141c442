"""The arrays of a checkpoint in Orbax's format: writing them, reading them back verified, and finding a good step.

Checks on the values of arrays. They give the same result under any sharding, and move no array to the host.
"""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts

from elf.cluster.sharding import place, to_host
from elf.errors import ConfigError, listing
from elf.rundir import manifest, upgrade
from elf.rundir.directory import RunDir, StepDir
from elf.rundir.manifest import ArrayManifest, Damaged, Gather, StoredArray
from elf.storage import for_orbax, paths

T = TypeVar("T")
_CHUNK_BYTES = 2 * 2**20
_FEWEST_CHUNKS_AT_ONCE = 8
_SMALL_BYTES = 2**16
# A save is written in about this many rounds. In a bucket each one waits for the network.
_ROUNDS_ON_A_DISK = 64
_ROUNDS_IN_A_BUCKET = 8
# A file is uploaded in one request, so smaller ones let a single host upload several at once.
_FILE_BYTES_OF_ONE_HOST = 64 * 2**20
_FILE_BYTES_OF_MANY_HOSTS = 400 * 2**20


def describe(arrays: Mapping[str, Any]) -> dict[str, StoredArray]:
    sums = checksums(arrays)
    return {name: StoredArray(array.shape, str(array.dtype), sums[name]) for name, array in arrays.items()}


class Writer:
    """Writes one checkpoint at a time, in the background."""

    def __init__(self, rundir: RunDir) -> None:
        self._before_commit: Callable[[], None] = lambda: None
        self._orbax = _make_checkpointer(rundir, self._on_written)

    def start(
        self, folder: StepDir, described: ArrayManifest, arrays: Mapping[str, Any], before_commit: Callable[[], None]
    ) -> None:
        """Starts to write the arrays, and the manifest with their checksums. The write before must have finished.

        The primary host calls `before_commit` once those are written, and before the folder counts as a checkpoint.
        """
        self._before_commit = before_commit
        content = manifest.to_json(dataclasses.replace(described, arrays={**described.arrays, **describe(arrays)}))
        stored = {_key(name): array for name, array in arrays.items() if array.size}  # Orbax refuses empty ones.
        file_bytes = _FILE_BYTES_OF_MANY_HOSTS if jax.process_count() > 1 else _FILE_BYTES_OF_ONE_HOST
        items = ocp.args.Composite(
            arrays=ocp.args.PyTreeSave(stored, ocdbt_target_data_file_size=file_bytes),
            manifest=ocp.args.JsonSave(content),
        )
        self._orbax.save(for_orbax.path(folder.path), args=items)

    def wait(self) -> None:
        self._orbax.wait_until_finished()

    def _on_written(self) -> None:
        self._before_commit()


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
        return manifest.reading(folder.path, "arrays", lambda: _restore(folder.arrays, wanted, shardings))

    arrays = manifest.read_on_all_hosts(folder.path, gather, restore, same_files=False)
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
    with (
        for_orbax.without_repeated_errors(),
        contextlib.closing(handler),
        upgrade.finalized_arrays(folder, lambda links: handler.finalize(for_orbax.path(links))) as finalized,
    ):
        restored = handler.restore(
            for_orbax.path(finalized), args=ocp.args.PyTreeRestore(target, options, partial_restore=True)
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


def _key(name: str) -> str:
    """Returns an array's key for Orbax, which makes paths of keys. Only these characters could make two paths equal."""
    return name.replace("%", "%25").replace(".", "%2E").replace("/", ".")


def _make_checkpointer(rundir: RunDir, before_commit: Callable[[], None]) -> ocp.AsyncCheckpointer:
    """Returns Orbax's writer, set up to need little more memory than the host's copy of the arrays."""
    rounds = _ROUNDS_ON_A_DISK if paths.can_append(rundir.path) else _ROUNDS_IN_A_BUCKET
    types = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _HostArrayHandler(rounds)),
        (jax.Array, ocp.type_handlers.get_type_handler(jax.Array)),
    )
    items = ocp.DefaultCheckpointHandlerRegistry()
    items.add("arrays", ocp.args.PyTreeSave, ocp.PyTreeCheckpointHandler(type_handler_registry=types))
    items.add("manifest", ocp.args.JsonSave, ocp.JsonCheckpointHandler())
    atomicity = for_orbax.atomicity(rundir.path)
    handler = ocp.CompositeCheckpointHandler(
        handler_registry=items, composite_options=ocp.CompositeOptions(atomicity_options=atomicity)
    )
    # If a folder cannot be made in the background, Orbax waits for it until its timeout.
    options = ocp.options.AsyncOptions(
        timeout_secs=3600, create_directories_asynchronously=False, post_finalization_callback=before_commit
    )
    return ocp.AsyncCheckpointer(handler, async_options=options, atomicity_options=atomicity)


class _HostArrayHandler(ocp.type_handlers.NumpyHandler):
    """Writes a few chunks at a time. Orbax's own handler copies every array, and compresses all of them at once."""

    def __init__(self, rounds: int) -> None:
        super().__init__(deepcopy_host_arrays=False)  # Nothing changes the host's copy.
        self._rounds = rounds

    async def serialize(self, values: Sequence[np.ndarray], infos: Sequence[Any], args: Any = None) -> Any:
        chunks = sum(value.nbytes for value in values) // _CHUNK_BYTES
        self._turns = asyncio.Semaphore(max(_FEWEST_CHUNKS_AT_ONCE, chunks // self._rounds))
        return await super().serialize(values, infos, args)

    async def _open_and_write(self, value: np.ndarray, tspec: dict[str, Any], ts_context: ts.Context) -> None:
        """Orbax calls this for each array, all at the same time."""
        chunk_shape = _chunk_shape(value)
        tspec = tspec | {"metadata": tspec["metadata"] | {"chunks": chunk_shape}}
        store = await ts.open(ts.Spec(tspec), create=True, open=True, context=ts_context)
        if value.nbytes <= _SMALL_BYTES:
            await store.write(value)
            return

        async def write(chunk: tuple[slice, ...]) -> None:
            async with self._turns:
                await store[chunk].write(value[chunk], can_reference_source_data_indefinitely=True)

        cuts = [
            [slice(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(value.shape, chunk_shape, strict=True)
        ]
        await asyncio.gather(*map(write, itertools.product(*cuts)))


def _chunk_shape(array: np.ndarray) -> list[int]:
    """Orbax would choose only among the divisors of each axis, and cut an axis of prime length into single values."""
    shape: list[int] = []
    room = _CHUNK_BYTES // array.itemsize
    for size in reversed(array.shape):
        chunks = math.ceil(size / room)
        shape.insert(0, math.ceil(size / chunks))
        room //= shape[0]
    return shape


_HOST_BLOCK = 2**16  # NumPy works on this many values at a time, which stay in the processor's cache.

Terms = Callable[[Any, Any], list[Any]]
"""Takes words and their indices, as uint32 arrays of NumPy or JAX, and returns the terms of each sum."""


def checksums(arrays: Mapping[str, Any]) -> dict[str, str]:
    """Returns 64 bits for each array, as 16 hexadecimal digits. Any one changed word is sure to change them."""
    return {name: f"{first:08x}{second:08x}" for name, (first, second) in _word_sums(arrays, _mixed).items()}


def checksums_like(arrays: Mapping[str, Any], stored: Mapping[str, str | int]) -> dict[str, str | int]:
    """Returns each array's checksum by the formula of its stored one."""
    old = {name: array for name, array in arrays.items() if isinstance(stored[name], int)}
    old_sums = {name: total for name, (total,) in _word_sums(old, upgrade.checksum_terms).items()}
    return {**old_sums, **checksums({name: array for name, array in arrays.items() if name not in old})}


def _word_sums(arrays: Mapping[str, Any], terms: Terms) -> dict[str, list[int]]:
    """Returns each array's sums of these terms modulo 2^32, which do not depend on the order of adding."""
    sums = {
        name: _on_device(array, terms) if _needs_device(array) else _on_host(np.asarray(array), terms)
        for name, array in arrays.items()
    }
    return {name: lanes.tolist() for name, lanes in to_host(sums).items()}


def not_finite(arrays: Mapping[str, Any]) -> list[str]:
    """Returns the names of the arrays that hold a NaN or an infinity."""
    flags = {
        name: _is_finite(a) if _needs_device(a) else _is_finite_on_host(np.asarray(a)) for name, a in arrays.items()
    }
    return [name for name, is_finite in jax.device_get(flags).items() if not is_finite]


@jax.jit
def _is_finite(array: jax.Array) -> jax.Array:
    return jnp.isfinite(array).all()


def _is_finite_on_host(array: np.ndarray) -> bool:
    values = array.reshape(-1)
    return all(np.isfinite(values[start : start + _HOST_BLOCK]).all() for start in range(0, len(values), _HOST_BLOCK))


def _needs_device(array: Any) -> bool:
    """A whole array in the CPU's memory is summed by NumPy, which has nothing to compile."""
    if not isinstance(array, jax.Array):
        return False
    is_on_cpu = next(iter(array.devices())).platform == "cpu"
    return not (is_on_cpu and array.is_fully_replicated)


def _word_type(dtype: Any) -> np.dtype:
    return np.dtype(f"uint{8 * min(dtype.itemsize, 4)}")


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
def _on_device(array: jax.Array, terms: Terms) -> jax.Array:
    words = jnp.atleast_1d(array).view(_word_type(array.dtype)).astype(jnp.uint32)
    indices = jnp.zeros((), jnp.uint32)
    for axis, size in enumerate(words.shape):  # A reshape could gather the shards.
        indices = indices * jnp.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, words.shape, axis)
    return jnp.stack([lane.sum(dtype=jnp.uint32) for lane in terms(words, indices)])


def _on_host(array: np.ndarray, terms: Terms) -> np.ndarray:
    words = np.ascontiguousarray(array).reshape(-1).view(_word_type(array.dtype))
    places = np.arange(min(len(words), _HOST_BLOCK), dtype=np.uint32)
    sums = []
    for start in range(0, max(len(words), 1), _HOST_BLOCK):
        block = words[start : start + _HOST_BLOCK].astype(np.uint32, copy=False)
        indices = places[: len(block)] + np.uint32(start % 2**32)
        sums.append([lane.sum(dtype=np.uint32) for lane in terms(block, indices)])
    return np.array(sums).sum(0, dtype=np.uint32)
