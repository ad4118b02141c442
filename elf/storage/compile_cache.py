"""JAX's cache of compiled programs, so that a restart compiles nothing."""

import contextlib
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from elf.storage.paths import user_cache

_MOST_BYTES = 2 * 2**30
_PROGRAM = re.compile(r".*-[0-9a-f]{64}-cache")
_ZSTANDARD_MAGIC = b"\x28\xb5\x2f\xfd"


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """Turns the cache on for this block, unless the user has chosen a cache of their own, or none."""
    folder = user_cache() / "compiled"
    chosen = jax.config.values
    if chosen["jax_compilation_cache_dir"] or not chosen["jax_enable_compilation_cache"] or not _tidy(folder):
        yield
        return
    _use(os.fspath(folder), 0)
    try:
        yield
    finally:
        _use(None, chosen["jax_persistent_cache_min_compile_time_secs"])


def _use(folder: str | None, least_seconds: float) -> None:
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", least_seconds)
    compilation_cache.reset_cache()


def _tidy(folder: Path) -> bool:
    """Drops the damaged programs, which JAX would never replace, and the oldest ones past the limit."""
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
