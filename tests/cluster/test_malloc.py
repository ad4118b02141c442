import platform

import pytest

from tests import runs

# After a run, it allocates and frees 40 MB a few times, and prints the page faults of the last time.
PROGRAM = """
import resource, sys
import elf
from tests import runs, toys

elf.train(runs.config(steps=1), sys.argv[1], task=toys.Linear(), train_data=toys.blobs())
for _ in range(3):
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    bytearray(b"x") * 40_000_000
print(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's malloc is tuned")
@pytest.mark.parametrize(
    ("variables", "is_kept"),
    [
        ({}, True),
        ({"MALLOC_ARENA_MAX": "2"}, True),
        ({"MALLOC_MMAP_THRESHOLD_": "131072"}, False),
        ({"GLIBC_TUNABLES": "glibc.malloc.perturb=0"}, False),
    ],
)
def test_a_run_on_a_cpu_makes_malloc_keep_large_blocks_unless_the_user_has_tuned_it(tmp_path, variables, is_kept):
    code, output = runs.finish(runs.start("-c", PROGRAM, tmp_path, env=variables))
    assert code == 0, output
    assert (int(output.splitlines()[-1]) < 10) == is_kept
