"""A task for `elf train --check`, which has the trouble that $TROUBLE names."""

import os
import signal
import time

from elf.trainer import state_arrays
from tests import toys

_GOOD_READS = 12  # These are enough to set a run up, so the trouble comes in its steps.


class Task(toys.Linear):
    def __init__(self):
        super().__init__()
        self.trouble, self.reads = os.environ.get("TROUBLE"), 0
        if self.trouble == "other bits":  # This happens after the checksums are verified.
            from_arrays = state_arrays.from_arrays
            state_arrays.from_arrays = lambda arrays, *rest: from_arrays(arrays | {"step": arrays["step"] + 1}, *rest)

    def transform(self, example, rng, *, train):
        self.reads += 1
        if self.reads > _GOOD_READS and self.trouble == "raises":
            raise OSError("the disk is gone")
        if self.reads > _GOOD_READS and self.trouble == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.reads > _GOOD_READS and self.trouble == "stalls":
            print("stuck", flush=True)
            time.sleep(600)
        return example
