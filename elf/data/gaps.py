"""Rows that have no number in a field, but a null, text or nothing. Only numbers reach the loss.

Such a row is harmless if the task fills the gap in, or never reads the field. Otherwise it is named before compiling.
"""

import contextlib
from collections.abc import Iterable, Iterator

import numpy as np

from elf.config.schema import show
from elf.data.loader import DataLoader
from elf.data.sampler import Samples
from elf.data.source import FieldPath, fields
from elf.data.spec import ElementSpec, numeric
from elf.errors import ConfigError, during
from elf.task import Batch


def refuse(loader: DataLoader, spec: ElementSpec) -> None:
    """Raises a ConfigError for a gap in a field that goes to the devices. It would stop the run midway."""
    for single in loader.singles():
        for path, index in single.readers[0].first_gaps.items():
            if path in spec.columns and index < len(single.source):
                batch = _one_row(single, index)
                if path not in fields(numeric(batch)):
                    raise _error(single.source.where(index), batch, path)


@contextlib.contextmanager
def explained(loaders: Iterable[DataLoader], batch_size: int) -> Iterator[None]:
    """Replaces a task's KeyError with a message that names the row, if a gap kept that field from the devices."""
    try:
        yield
    except KeyError as error:
        for loader in (single for whole in loaders for single in whole.singles()):
            for index in _suspects(loader, batch_size):
                batch = _one_row(loader, index)
                for path in sorted(fields(batch).keys() - fields(numeric(batch)).keys()):
                    if path[-1] in error.args:
                        raise _error(loader.source.where(index), batch, path) from error
        raise


def _suspects(loader: DataLoader, batch_size: int) -> list[int]:
    """Returns the indices of the gaps that are known, and of the first batch."""
    size = len(loader.source)
    positions = np.arange(min(batch_size, size))
    first_batch = loader.sampler.sample(positions).indices if loader.train else positions
    known_gaps = loader.readers[0].first_gaps.values()
    return sorted(index for index in {*known_gaps, *first_batch.tolist()} if index < size)


def _one_row(loader: DataLoader, index: int) -> Batch:
    """Returns a batch of one row, after the task's `transform`."""
    with during(f"reading {loader.source.where(index)}"):
        return loader.read(Samples.at(np.array([index])))


def _error(where: str, batch: Batch, path: FieldPath) -> ConfigError:
    name = "/".join(path)
    column = fields(batch).get(path)
    problem = f"has no {name!r}" if column is None else f"has {show(column.tolist()[0])} as {name!r}"
    return ConfigError(
        f"{where} {problem}, where the batch needs numbers. Correct or delete that row, or fill the field in with the "
        "task's `prepare` or `transform`."
    )
