"""Makes glibc's malloc keep large blocks for reuse.

XLA's CPU backend allocates a step's temporaries anew in each call. By default glibc gives large blocks back to the
system, and every page of the next one then costs a fault.
"""

import ctypes
import os
import platform

# These numbers are from <malloc.h>.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3

_THREAD_HEAP_BYTES = 64 * 2**20  # A larger block always gets a mapping of its own, but on the main thread.
_MOST_UNUSED_BYTES = 256 * 2**20
_USERS_VARIABLES = ("MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_", "MALLOC_TRIM_THRESHOLD_", "MALLOC_TOP_PAD_")


def keep_large_blocks() -> None:
    """Raises malloc's thresholds for the rest of the process, unless the user has tuned it."""
    is_tuned = "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "") or any(map(os.environ.get, _USERS_VARIABLES))
    if is_tuned or platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    if not mallopt(_M_MMAP_THRESHOLD, _THREAD_HEAP_BYTES):
        mallopt(_M_MMAP_THRESHOLD, _THREAD_HEAP_BYTES // 2)  # Before 2.35, glibc allows no more.
    mallopt(_M_TRIM_THRESHOLD, _MOST_UNUSED_BYTES)
    mallopt(_M_TOP_PAD, _THREAD_HEAP_BYTES)  # Without this, a thread's second heap is unmapped whenever it is empty.


def release_unused() -> None:
    """Gives free blocks back to the system. Each thread has a heap of its own, so the next save may not reuse them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
