"""JAX's cache of compiled programs, so that a restart compiles nothing.

With many hosts it is safe only if all of them find what host 0 has stored, since JAX lets no other host write. On
GPUs, hosts that compile a program split the autotuning among all hosts, and wait up to a day for each share. A host
that has found the program in its cache never sends one.
"""

import contextlib
import glob
import os
import re
import secrets
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from elf.cache_folder import user_cache
from elf.cluster import distributed, sharding
from elf.errors import listing

_MOST_BYTES = 2 * 2**30
_PROGRAM = re.compile(r".*-[0-9a-f]{64}-cache")
_HIT_EVENT = "/jax/compilation_cache/cache_hits"
_ZSTANDARD_MAGIC = b"\x28\xb5\x2f\xfd"


@contextlib.contextmanager
def enabled() -> Iterator[str | None]:
    """Turns the cache on for a block, where that is safe. Otherwise it yields why not. Every host must call this.

    A cache that the user has chosen, or has turned off, is left so.
    """
    folder = user_cache() / "compiled"
    with contextlib.ExitStack() as undo:
        if jax.config.values["jax_enable_compilation_cache"] and not _location() and _tidy(folder):
            own = {"jax_compilation_cache_dir": os.fspath(folder), "jax_persistent_cache_min_compile_time_secs": 0}
            undo.enter_context(_settings(**own))
        if not (distributed.is_multihost() and (left_out := _hosts_left_out())):
            yield None
            return
        undo.enter_context(_settings(jax_enable_compilation_cache=False))
        yield (
            f"The compilation cache is off, since what host 0 stores there is not found by host {listing(left_out)}. "
            "To use it, give all hosts the same XLA_FLAGS, and a shared folder in JAX_COMPILATION_CACHE_DIR."
        )


@contextlib.contextmanager
def _settings(**values: Any) -> Iterator[None]:
    """Changes JAX's settings for a block. The cache reads them only once, unless it is reset."""

    def apply(settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    before = {name: jax.config.values[name] for name in values}
    apply(values)
    try:
        yield
    finally:
        apply(before)


def _location() -> str | None:
    """Returns the folder or the bucket of the cache, or None if it is off."""
    chosen = jax.config.values
    return chosen["jax_compilation_cache_dir"] if chosen["jax_enable_compilation_cache"] else None


def _tidy(folder: Path) -> bool:
    """Drops the damaged programs, which JAX would never replace, and the oldest ones past the limit.

    It returns whether the folder can be written to. JAX's own `jax_compilation_cache_max_size` would slow each start:
    it scans the whole folder, under a lock, for every program that it adds.
    """
    with contextlib.suppress(OSError):  # Another run may be tidying too.
        folder.mkdir(parents=True, exist_ok=True)
        stats = {path: path.stat() for path in folder.iterdir() if _PROGRAM.fullmatch(path.name)}
        marker = folder.with_suffix(".verified")
        verified_until = marker.stat().st_mtime_ns if marker.exists() else 0
        total = 0
        for path, stat in sorted(stats.items(), key=lambda item: -item[1].st_mtime):
            total += stat.st_size
            if total > _MOST_BYTES or (stat.st_ctime_ns > verified_until and not _is_whole(path.read_bytes())):
                path.unlink()
        # The next start reads only the programs that have been written to since.
        newest = max((stat.st_ctime_ns for stat in stats.values()), default=0)
        if newest > verified_until:
            marker.touch()
            os.utime(marker, ns=(newest, newest))
    return os.access(folder, os.W_OK)


def _is_whole(program: bytes) -> bool:
    """Returns whether the program decompresses. JAX uses Zstandard where that is installed, and otherwise zlib."""
    try:
        if program.startswith(_ZSTANDARD_MAGIC):
            import pyarrow  # slow to import

            pyarrow.CompressedInputStream(pyarrow.BufferReader(program), "zstd").read()
        else:
            zlib.decompress(program)
    except (OSError, zlib.error):
        return False
    return True


def _hosts_left_out() -> list[int]:
    """Tries the cache with a new program. A shared folder is not enough, since flags and versions are in the key."""
    folder = _location()
    with _settings(jax_enable_compilation_cache=False):  # This compiles the program that the later gathers use again.
        name = distributed.any_of(folder and f"elf_probe_{secrets.token_hex(8)}")
    if not name:
        return []
    _is_in_cache(name)
    distributed.all_gather(None)  # After this, host 0 has stored it.
    stored = glob.glob(f"jit_{name}-*", root_dir=folder) if folder else []  # This also makes NFS look again.
    found = distributed.all_gather(_is_in_cache(name))
    if folder and distributed.is_primary():
        for file in stored:  # In a bucket none is listed, and its few kilobytes stay.
            with contextlib.suppress(OSError):
                Path(folder, file).unlink()
    return [host for host, is_found in enumerate(found) if not is_found]


def _is_in_cache(name: str) -> bool:
    """Compiles a program of this name that does nothing, and returns whether JAX has found it in the cache."""

    def probe(x: jax.Array) -> jax.Array:
        return x

    def note(event: str, **_: Any) -> None:
        events.append(event)

    probe.__name__ = name
    events: list[str] = []
    scalar = jax.ShapeDtypeStruct((), "float32", sharding=sharding.replicated(distributed.flat_mesh()))
    jax.monitoring.register_event_listener(note)
    try:
        with _settings(jax_persistent_cache_min_compile_time_secs=0, jax_persistent_cache_min_entry_size_bytes=-1):
            jax.jit(probe).lower(scalar).compile()
    finally:
        jax.monitoring.unregister_event_listener(note)
    return _HIT_EVENT in events
