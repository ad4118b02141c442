"""The compilation cache with many hosts, which is safe only if all of them find what host 0 has stored.

JAX lets only host 0 write programs. On GPUs, hosts that compile a program split the autotuning among all hosts, and
wait up to a day for each share. A host that found the program in its cache never sends one.
"""

import contextlib
import secrets
from collections.abc import Iterator

from elf.cluster import distributed, sharding
from elf.errors import listing
from elf.storage import compile_cache


@contextlib.contextmanager
def enabled() -> Iterator[str | None]:
    """Turns the cache on for a block, where that is safe. Otherwise it yields why not. Every host must call this."""
    with compile_cache.enabled():
        left_out = _hosts_left_out() if distributed.is_multihost() else []
        if not left_out:
            yield None
            return
        remark = (
            f"The compilation cache is off, since what host 0 stores there is not found by host {listing(left_out)}. "
            "To use it, give all hosts the same XLA_FLAGS, and a shared folder in JAX_COMPILATION_CACHE_DIR."
        )
        with compile_cache.disabled():
            yield remark


def _hosts_left_out() -> list[int]:
    """Tries the cache with a new program. A shared folder is not enough, since flags and versions are in the key."""
    offer = f"elf_probe_{secrets.token_hex(8)}" if compile_cache.location() else None
    with compile_cache.disabled():  # This compiles the program that the later gathers use again.
        name = distributed.any_of(offer)
    if not name:
        return []
    everywhere = sharding.replicated(distributed.flat_mesh())
    compile_cache.compile_probe(name, everywhere)
    distributed.all_gather(None)  # After this, host 0 has stored it.
    found = distributed.all_gather(compile_cache.compile_probe(name, everywhere))
    if distributed.is_primary():
        compile_cache.remove_probe(name)
    return [host for host, is_found in enumerate(found) if not is_found]
