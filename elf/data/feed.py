"""Host batches to device batches of one fixed shape, so that each program is compiled once."""

import contextlib
import operator
import time
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from elf import trees
from elf.data.batches import Reader, RowFormat
from elf.errors import during
from elf.task import Batch

_CHUNK_BYTES = 8 * 2**20
_CHUNK_STEPS = 100
_CHUNK_SECONDS = 0.25  # a slow loader hands over what it has, so that the device does not wait for a full chunk


class Chunk(NamedTuple):
    steps: range
    batches: Batch
    """`[K, B, ...]`, padded beyond `len(steps)`."""


def chunk_shapes(form: RowFormat, batch_size: int, sharding: Any) -> Batch:
    return form.shapes((_chunk_size(form, batch_size), batch_size), sharding)


def _chunk_size(form: RowFormat, batch_size: int) -> int:
    """From the bytes alone, never from timing: the size is part of the compiled program."""
    return int(np.clip(_CHUNK_BYTES // max(1, form.row_bytes * batch_size), 1, _CHUNK_STEPS))


def training_chunks(reader: Reader, form: RowFormat, steps: range, batch_size: int, sharding: Any) -> Iterator[Chunk]:
    """The first chunk is one step, so that the device starts at once."""
    size, first = _chunk_size(form, batch_size), steps.start
    with contextlib.closing(reader.training(steps, batch_size, _CHUNK_SECONDS)) as batches:
        while steps:
            # New buffers each time: on a CPU the device array is this very memory.
            buffers = {
                path: np.zeros((size, batch_size, *shape), dtype) for path, (shape, dtype) in form.columns.items()
            }
            count, deadline, failure = 0, time.monotonic() + _CHUNK_SECONDS, None
            most = 1 if steps.start == first else min(size, len(steps))
            try:
                while count < most and (count == 0 or time.monotonic() < deadline):
                    if (batch := next(batches)) is None:
                        continue
                    with during(f"checking the batch of step {steps[count] + 1}"):
                        columns = form.columns_of(batch)
                    for path, column in columns.items():
                        buffers[path][count] = column
                    count += 1
            except Exception as error:
                failure = error  # the good batches go first
            if count:
                yield Chunk(steps[:count], jax.device_put(trees.nest(buffers.items()), sharding))
            if failure:
                raise failure
            steps = steps[count:]


def evaluation_batches(
    reader: Reader, form: RowFormat, batch_size: int, sharding: Any
) -> Generator[tuple[np.ndarray, Batch], None, None]:
    """The bounds of each batch's examples, and the batch. Padding repeats real rows, which give finite losses."""
    with contextlib.closing(reader.in_order(batch_size)) as batches:
        for number, batch in enumerate(batches):
            start, stop = number * batch_size, min((number + 1) * batch_size, len(reader.source))
            rows = np.arange(batch_size) % (stop - start)
            padded = jax.tree.map(operator.itemgetter(rows), form.typed(batch))
            yield np.array([start, stop], np.int32), jax.device_put(padded, sharding)
