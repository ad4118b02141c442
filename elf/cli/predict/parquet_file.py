"""Writes batches of arrays to one Parquet file, and holds only one row group at a time."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from elf.cli.predict.predictor import WHERE
from elf.data.source import ClassNames
from elf.errors import ConfigError
from elf.storage import files

_ROW_GROUP_BYTES = 8 * 2**20
_MOST_BATCHES_IN_A_GROUP = 1024


def write(path: Path, batches: Iterable[Mapping[str, np.ndarray]], class_names: ClassNames) -> int:
    """Returns the number of rows. The file appears only once it is whole."""
    tables = _row_groups(pa.table({name: _column(array) for name, array in batch.items()}) for batch in batches)
    rows = 0
    try:
        with files.atomic_write(path) as unfinished:
            first = next(tables)
            with pq.ParquetWriter(unfinished, _with_class_names(first.schema, class_names)) as writer:
                for table in itertools.chain([first], tables):
                    writer.write_table(table)
                    rows += len(table)
    except OSError as error:
        raise ConfigError(f"--out is {path}, which cannot be written: {error}. Give another file.") from None
    return rows


def holds_predictions(file: IO[bytes]) -> bool:
    return pq.read_schema(file).names[:1] == [WHERE]


def _column(array: np.ndarray) -> pa.Array:
    """Each axis after the first becomes a list."""
    column = pa.array(array.reshape(-1))
    for size in reversed(array.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column


def _row_groups(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    waiting: list[pa.Table] = []
    size = 0
    for table in tables:
        waiting.append(table)
        size += table.nbytes
        if size >= _ROW_GROUP_BYTES or len(waiting) == _MOST_BATCHES_IN_A_GROUP:
            yield pa.concat_tables(waiting)
            waiting = []
            size = 0
    if waiting:
        yield pa.concat_tables(waiting)


def _with_class_names(schema: pa.Schema, class_names: ClassNames) -> pa.Schema:
    """Stores the names where Hugging Face's `datasets` looks for them, as elf does."""
    features = {
        field.name: {"_type": "ClassLabel", "names": class_names[field.name]}
        for field in schema
        if field.name in class_names and pa.types.is_integer(field.type)
    }
    return schema.with_metadata({"huggingface": json.dumps({"info": {"features": features}})}) if features else schema
