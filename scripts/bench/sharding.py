"""How much of the state one device holds under FSDP."""

import tempfile

import jax

import elf
from scripts.bench._shared import QUIET, problem, reporting

if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    with tempfile.TemporaryDirectory() as workdir, reporting() as report:
        state = elf.train(QUIET | {"steps": 2, "batch_size": 16, "mesh": {"fsdp": 8}}, workdir, **problem(4, 256))
        arrays = jax.tree.leaves(state.replace(dropout_rng=None))
        share = sum(x.nbytes for x in arrays) / sum(x.addressable_shards[0].data.nbytes for x in arrays)
        report(f"Bytes of state, whole / on one device, with fsdp: 8 (at least 7): {share:.2f}")
