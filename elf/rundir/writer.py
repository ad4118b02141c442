"""Orbax, set up to write a run's checkpoints in little more memory than the host's copy of the arrays."""

import asyncio
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts

from elf.rundir.directory import RunDir
from elf.storage import for_orbax, paths

_CHUNK_BYTES = 2 * 2**20
_FEWEST_CHUNKS_AT_ONCE = 8
_SMALL_BYTES = 2**16
# A save is written in about this many rounds. In a bucket each one waits for the network.
_ROUNDS_ON_A_DISK = 64
_ROUNDS_IN_A_BUCKET = 8
# A file is uploaded in one request, so smaller ones let a single host upload several at once.
_FILE_BYTES_OF_ONE_HOST = 64 * 2**20
_FILE_BYTES_OF_MANY_HOSTS = 400 * 2**20


def make(rundir: RunDir, before_commit: Callable[[], None]) -> ocp.AsyncCheckpointer:
    """Returns what saves in this directory. The primary host calls `before_commit` once a save's files are written."""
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


def arguments(arrays: Mapping[str, Any], manifest: Mapping[str, Any]) -> ocp.args.Composite:
    """Returns what the writer's `save` takes."""
    file_bytes = _FILE_BYTES_OF_MANY_HOSTS if jax.process_count() > 1 else _FILE_BYTES_OF_ONE_HOST
    return ocp.args.Composite(
        arrays=ocp.args.PyTreeSave(arrays, ocdbt_target_data_file_size=file_bytes),
        manifest=ocp.args.JsonSave(manifest),
    )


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
