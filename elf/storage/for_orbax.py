"""Writes and reads trees of arrays with Orbax. Only this file imports it.

It adapts Orbax to any of elf's paths, to a save that needs little memory, and to reporting a failure only once.
"""

import asyncio
import contextlib
import functools
import hashlib
import itertools
import logging
import math
import os
import posixpath
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts

from elf.errors import ConfigError
from elf.storage import paths
from elf.storage.paths import is_remote

_AWS_ENDPOINT = re.compile(r"https://s3([.-][a-z]{2}-[a-z]+-\d)?\.amazonaws\.com/?")
# TensorStore splits a name at a backslash, needs UTF-8, and reserves .__lock. Orbax takes any gs:/ for a bucket.
_MISREAD_NAME = re.compile(r"\\|[\ud800-\udfff]|(\.__lock|gs:)$")
_QUIET_CALLS: list[object] = []
"""It has an entry for each call to Orbax that is under way, or that has failed."""
_CHUNK_BYTES = 2 * 2**20
_FEWEST_CHUNKS_AT_ONCE = 8
_SMALL_BYTES = 2**16
# A save is written in about this many rounds. In a bucket each one waits for the network.
_ROUNDS_ON_A_DISK = 64
_ROUNDS_IN_A_BUCKET = 8
# A file is uploaded in one request, so smaller ones let a single host upload several at once.
_FILE_BYTES_OF_ONE_HOST = 64 * 2**20
_FILE_BYTES_OF_MANY_HOSTS = 400 * 2**20


class Writer:
    """Writes one checkpoint at a time, in the background.

    It commits one by a rename on a disk, and by a last file in a bucket.
    """

    def __init__(self, parent: Path) -> None:
        """The checkpoints go below `parent`."""
        _orbax_path(parent)  # An Orbax that cannot be adapted is refused now, and not at the first save.
        self._before_commit: Callable[[], None] = lambda: None
        types = ocp.type_handlers.create_type_handler_registry(
            (np.ndarray, _HostArrayHandler(_ROUNDS_IN_A_BUCKET if is_remote(parent) else _ROUNDS_ON_A_DISK)),
            (jax.Array, ocp.type_handlers.get_type_handler(jax.Array)),
        )
        items = ocp.DefaultCheckpointHandlerRegistry()
        items.add("arrays", ocp.args.PyTreeSave, ocp.PyTreeCheckpointHandler(type_handler_registry=types))
        items.add("manifest", ocp.args.JsonSave, ocp.JsonCheckpointHandler())
        modes = ocp.options.AtomicityMode
        atomicity = ocp.options.AtomicityOptions(mode=modes.COMMIT_FILE if is_remote(parent) else modes.AUTO)
        handler = ocp.CompositeCheckpointHandler(
            handler_registry=items, composite_options=ocp.CompositeOptions(atomicity_options=atomicity)
        )
        # If a folder cannot be made in the background, Orbax waits for it until its timeout.
        options = ocp.options.AsyncOptions(
            timeout_secs=3600, create_directories_asynchronously=False, post_finalization_callback=self._on_written
        )
        self._orbax = ocp.AsyncCheckpointer(handler, async_options=options, atomicity_options=atomicity)

    def start(self, folder: Path, arrays: dict[str, Any], manifest: Any, before_commit: Callable[[], None]) -> None:
        """Starts to write the arrays, and the manifest as JSON. The write before must have finished.

        The primary host calls `before_commit` once those are written, and before the folder counts as a checkpoint.
        """
        self._before_commit = before_commit
        file_bytes = _FILE_BYTES_OF_MANY_HOSTS if jax.process_count() > 1 else _FILE_BYTES_OF_ONE_HOST
        items = ocp.args.Composite(
            arrays=ocp.args.PyTreeSave(arrays, ocdbt_target_data_file_size=file_bytes),
            manifest=ocp.args.JsonSave(manifest),
        )
        self._orbax.save(_orbax_path(folder), args=items)

    def wait(self) -> None:
        self._orbax.wait_until_finished()

    def _on_written(self) -> None:
        self._before_commit()


def restore(folder: Path, wanted: dict[str, Any], shardings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the part of the stored tree that `wanted` describes.

    The arrays under a key without a sharding are NumPy's. For one that it does not find, it returns the description.
    """
    options = {}
    for key, tree in wanted.items():
        sharding = shardings.get(key)
        option = ocp.ArrayRestoreArgs(sharding=sharding) if sharding else ocp.RestoreArgs(restore_type=np.ndarray)
        options[key] = jax.tree.map(lambda _, option=option: option, tree)
    with _handler() as handler:
        return handler.restore(_orbax_path(folder), args=ocp.args.PyTreeRestore(wanted, options, partial_restore=True))


def read_structure(folder: Path) -> dict[str, Any]:
    """Returns the stored tree, with a description in place of each array."""
    with _handler() as handler:
        return handler.metadata(_orbax_path(folder)).tree


def finalize(folder: Path) -> None:
    """Joins what each process has written, which is the last step of a save."""
    with _handler() as handler:
        handler.finalize(_orbax_path(folder))


@contextlib.contextmanager
def without_repeated_errors() -> Iterator[None]:
    """Wraps a call to Orbax whose exception the caller reports. Orbax's warnings always get through.

    When one read or write fails, Orbax abandons the others, and each would print a traceback. They may end at any later
    time, so after a failure those tracebacks stay hidden.
    """
    _install_filters()
    _QUIET_CALLS.append(call := object())
    yield
    _QUIET_CALLS.remove(call)


@contextlib.contextmanager
def _handler() -> Iterator[ocp.PyTreeCheckpointHandler]:
    """Unlike a Checkpointer, a handler does not wait for the other hosts, so one host may read on its own."""
    with without_repeated_errors(), contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
        yield handler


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


def _orbax_path(folder: Path) -> Any:
    """Returns the folder in a form that Orbax does not misread."""
    if not is_remote(folder):
        return _LocalPath(_readable(paths.follow_links(folder)))
    if re.search("^s3://|[?#]", os.fspath(folder)):
        _replace_functions()
    return folder


class _LocalPath(paths.LiteralPath):
    _uri_scheme = None  # Otherwise etils takes a local folder such as /gs or /s3 for a bucket.


def _readable(path: Path) -> Path:
    """Returns the same place by way of a link, if a name on the way to it would be misread."""
    odd = next((folder for folder in (path, *path.parents) if _MISREAD_NAME.search(folder.name)), None)
    if odd is None:
        return path
    link = Path(_links().name, hashlib.sha256(os.fsencode(odd)).hexdigest()[:16])
    link.parent.mkdir(mode=0o700, exist_ok=True)  # A cleaner may have removed it during a long run.
    with contextlib.suppress(FileExistsError):
        link.symlink_to(odd)
    return link / path.relative_to(odd)


@functools.cache
def _links() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="elf-links-")


@functools.cache
def _replace_functions() -> None:
    """Orbax 0.12 refuses `s3://`, though TensorStore has a driver for it. It also cuts a `gs://` path at `?` or `#`."""
    try:
        from orbax.checkpoint._src.path import gcs_utils
        from orbax.checkpoint._src.serialization import tensorstore_utils

        normalize = tensorstore_utils._normalize_path
        uses_bucket_driver = tensorstore_utils._use_gcs_driver
        gcs_store = gcs_utils.get_kvstore_for_gcs
    except (ImportError, AttributeError) as error:
        raise ConfigError(
            f"Orbax {ocp.__version__} cannot be adapted to this bucket's path ({error}). "
            "In elf's checkout, run: pip install --constraint constraints.txt orbax-checkpoint"
        ) from None

    def normalize_any(text: str) -> str:
        if text.startswith("s3://"):
            return "s3://" + posixpath.normpath(text.removeprefix("s3://"))
        return normalize(text)

    def any_store(folder: str | os.PathLike[str]) -> dict[str, Any]:
        scheme, _, name = os.fspath(folder).partition("://")
        bucket, _, key = name.partition("/")
        driver = _s3_driver() if scheme == "s3" else gcs_store(folder)
        return driver | {"bucket": bucket, "path": key}

    tensorstore_utils._normalize_path = normalize_any
    tensorstore_utils._use_gcs_driver = lambda text: text.startswith("s3://") or uses_bucket_driver(text)
    gcs_utils.get_kvstore_for_gcs = any_store


def _s3_driver() -> dict[str, Any]:
    """Returns TensorStore's settings. It finds the credentials itself, and gets the endpoint that s3fs has chosen."""
    driver: dict[str, Any] = {"driver": "s3"}
    if os.environ.get("AWS_ACCESS_KEY_ID"):  # Otherwise it logs an error for each other place where it finds none.
        driver["aws_credentials"] = {"type": "environment"}
    if certificates := os.environ.get("AWS_CA_BUNDLE"):
        os.environ.setdefault("TENSORSTORE_CA_BUNDLE", certificates)
    chosen = paths.BucketPath("s3://").client.s3.meta
    if not _AWS_ENDPOINT.fullmatch(chosen.endpoint_url):  # AWS itself is asked for the bucket's own region.
        driver |= {"endpoint": chosen.endpoint_url.rstrip("/"), "aws_region": chosen.region_name or "us-east-1"}
        # Otherwise it first asks whether a new file is missing, in a way that SeaweedFS denies, and retries for ever.
        driver["use_conditional_write"] = True
    return driver


@functools.cache
def _install_filters() -> None:
    def is_shown(record: logging.LogRecord) -> bool:
        if not _QUIET_CALLS or record.levelno < logging.ERROR:
            return True
        if record.name == "asyncio":
            return not re.search("orbax|tensorstore", record.getMessage())
        return not (record.exc_info and "orbax" in record.pathname)

    def on_unraisable(unraisable: Any) -> None:
        code = getattr(unraisable.object, "cr_code", None)
        is_orbax_task = code is not None and "orbax" in code.co_filename
        is_abandoned = is_orbax_task or str(unraisable.exc_value) == "Event loop is closed"
        if not (_QUIET_CALLS and is_abandoned):
            other_hook(unraisable)

    other_hook, sys.unraisablehook = sys.unraisablehook, on_unraisable
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(is_shown)
