"""What `task.packing: documents` costs at each start, and how full it makes the rows, for ten million documents."""

import resource
import time

import numpy as np

from elf.data.source import FlatArray
from elf.recipes.lm.documents import Documents

DOCUMENTS = 10_000_000
CONTEXT = 4096


def peak_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    # The lengths are like those of web text, with a mean of 700 tokens. Packing reads no token.
    ends = (np.random.default_rng(0).lognormal(6.05, 1, DOCUMENTS).astype(np.int64) + 2).cumsum()
    stream = FlatArray(int(ends[-1]), read=None, ends=lambda: ends, where=str)
    before, started = peak_bytes(), time.perf_counter()
    rows = Documents(
        [stream], CONTEXT, vocabulary=50_257, tokenizer=None, mark_streams=[], is_one_text=False, truncate=False
    )
    seconds, gigabytes = time.perf_counter() - started, (peak_bytes() - before) / 1e9
    filled = rows._piece_lengths.sum() / (len(rows) * (CONTEXT + 1))
    print(f"{DOCUMENTS:,} documents take {seconds:.1f} s and {gigabytes:.1f} GB, and fill {filled:.2%} of their rows.")
