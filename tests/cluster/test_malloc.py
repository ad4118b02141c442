import platform

import pytest

from tests import runs

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's malloc is tuned")

RUN = """
import sys, elf
from tests import runs, toys
elf.train(runs.config(steps=1, log={"report": False}), sys.argv[1], task=toys.Linear(), train_data=toys.blobs())
"""
TUNING = "from elf.cluster import malloc; malloc.keep_large_blocks()"
# It allocates and frees 40 MB a few times, and prints the page faults of the last time.
FAULTS = """
import resource
for _ in range(3):
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    bytearray(b"x") * 40_000_000
print(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)
"""


@pytest.mark.parametrize(
    ("program", "variables", "is_kept"),
    [
        pytest.param(RUN, {}, True, marks=pytest.mark.slow),
        (TUNING, {"MALLOC_ARENA_MAX": "2"}, True),
        (TUNING, {"MALLOC_MMAP_THRESHOLD_": "131072"}, False),
        (TUNING, {"GLIBC_TUNABLES": "glibc.malloc.perturb=0"}, False),
    ],
    ids=["a run", "another setting", "a threshold", "a tunable"],
)
def test_on_a_cpu_malloc_keeps_large_blocks_unless_the_user_has_tuned_it(tmp_path, program, variables, is_kept):
    code, output = runs.finish(runs.start("-c", program + FAULTS, tmp_path, env=variables))
    assert code == 0, output
    assert (int(output.splitlines()[-1]) < 10) == is_kept
