"""`train.py`, with JAX's compilation cache as it is on GPUs. It prints which of the run's programs were found."""

import atexit

import jax
from jax._src import cache_key, compiler  # noqa: TID251

from elf.cli.main import script

found = []


def note_hit(name, key):
    if not name.startswith("jit_elf_probe"):
        found.append(name)


if __name__ == "__main__":
    jax.default_backend = lambda: "gpu"
    # Each CPU process hashes its devices differently. By JAX's guide, GPU processes all read the entries of the first.
    cache_key._hash_accelerator_config = lambda digest, devices: digest.update(bytes(devices.size))
    compiler.log_persistent_cache_hit = note_hit
    atexit.register(lambda: print("Programs found:", *found))
    script("train")
