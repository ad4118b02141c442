"""Parquet files. Hugging Face's image columns stay in the file, and the cache holds only where each image lies."""

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from elf.data.cache.copies import Ranges
from elf.data.formats import arrow, images
from elf.data.source import ClassNames, Content, DamagedShardError, Reject, Source, find_part, name_row
from elf.errors import ConfigError
from elf.storage.datafiles import DataFile, RangeReader
from elf.task import Batch

_ROWS_AT_ONCE = 1024
_BUFFER_BYTES = 2**23
_PAGE_HEADER_BYTES = 2**16  # No more than this lies between two values of a column.
_NOT_VERBATIM = -1


class Parquet(Source):
    is_sequential = True

    def __init__(self, file: DataFile, read: Callable[[int, int], bytes] | None = None) -> None:
        self.file = file
        self._read = read or file.read
        self._row_group = functools.lru_cache(maxsize=2)(self._read_row_group)
        with self._reading():
            self._metadata = self._open(None).metadata
            self._names: list[str] = self._metadata.schema.to_arrow_schema().names
            features = _features(self._metadata)
            self.class_names = {field: names for field, names in arrow.class_names(features).items() if field in self}
        self.image_features = {
            field: feature
            for field, feature in features.items()
            if field in self and (arrow.is_image(feature) or arrow.has_images(feature))
        }
        """The description of each column that is an image, or that holds images in a list or a struct."""
        self.image_fields = [field for field, feature in self.image_features.items() if arrow.is_image(feature)]
        sizes = (self._metadata.row_group(number).num_rows for number in range(self._metadata.num_row_groups))
        self._starts = [0, *itertools.accumulate(sizes)]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.file,)

    def __contains__(self, field: object) -> bool:
        return field in self._names

    def __len__(self) -> int:
        return self._starts[-1]

    def example(self, index: int) -> Batch:
        number, row = self.find_row_group(index)
        table = self._row_group(number)
        with self._reading():
            return {name: arrow.to_python(table[name][row]) for name in self._names}

    def scan(self, rows: range | None, names: Collection[str] | None, reject: Reject) -> Iterator[tuple[int, Batch]]:
        rows = range(len(self)) if rows is None else rows
        if not rows:
            return
        first, _ = self.find_row_group(rows.start)
        last, _ = self.find_row_group(rows.stop - 1)
        wanted = [name for name in self._names if name in (names or ())] or self._names
        start = self._starts[first]
        for batch in self._batches(range(first, last + 1), wanted):
            with self._reading():
                columns = list(map(_to_python, batch.columns))
            for index, values in enumerate(zip(*columns, strict=True), start):
                if index in rows:
                    yield index, dict(zip(batch.schema.names, values, strict=True))
            start += len(batch)

    def where(self, index: int) -> str:
        return name_row(self.file, index)

    def column(self, field: str) -> np.ndarray | None:
        import pyarrow

        if field not in self:
            return None
        with self._reading():
            kind = self._metadata.schema.to_arrow_schema().field(field).type
            if not (pyarrow.types.is_integer(kind) or pyarrow.types.is_floating(kind)):
                return None
            column = self._open(self._metadata).read([field])[field]
        return None if column.null_count else column.to_numpy()

    def image_spans(self, number: int, field: str) -> list[tuple[int, int]]:
        """Returns the start and the size of each image of a row group. Compressed ones have no start in the file."""
        with self._reading():
            # This comes first, since Arrow ends the whole process if it is asked about a chunk that is damaged.
            table = self._row_group(number)
            group = self._metadata.row_group(number)
            chunks = (group.column(place) for place in range(group.num_columns))
            chunk = next((chunk for chunk in chunks if chunk.path_in_schema == f"{field}.bytes"), None)
            if chunk is None:
                raise ConfigError(f"the image column {field!r} of {self.file} has no `bytes`. Write the file again.")
            contents = [image and image["bytes"] for image in table[field].to_pylist()]
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            stored = self._read(start, min(start + chunk.total_compressed_size, self.file.size))
        spans = []
        position = 0
        for content in contents:
            found = stored.find(content, position, position + _PAGE_HEADER_BYTES + len(content)) if content else -1
            if found < 0:
                spans.append((_NOT_VERBATIM, 0))
            else:
                spans.append((start + found, len(content)))
                position = found + len(content)
        return spans

    def find_row_group(self, index: int) -> tuple[int, int]:
        """Returns the number of a row's group, and the row's index in that group."""
        return find_part(self._starts, index)

    def _open(self, metadata: Any) -> Any:
        """Returns a new reader of the file. Each use needs its own, since threads share the source."""
        import pyarrow.parquet  # It is slow to import.

        return pyarrow.parquet.ParquetFile(
            RangeReader(self._read, self.file.size),
            metadata=metadata,
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )

    def _batches(self, groups: range, names: list[str]) -> Iterator[Any]:
        with self._reading():
            yield from self._open(self._metadata).iter_batches(_ROWS_AT_ONCE, groups, names, use_threads=False)

    def _read_row_group(self, number: int) -> Any:
        with self._reading():
            return self._open(self._metadata).read_row_group(number, use_threads=False)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except ConfigError:
            raise
        except (OSError, ValueError, LookupError, TypeError, AttributeError, NotImplementedError) as error:
            raise DamagedShardError(
                f"{self.file} is cut short, damaged or not Parquet ({str(error).strip()}). Copy it again, or remove it."
            ) from None


class ImageIndex(Source):
    """A file's rows, with the start and the size of each image in its place."""

    is_sequential = True

    def __init__(self, file: DataFile) -> None:
        self._rows = Parquet(file)
        self._spans = functools.lru_cache(maxsize=len(self._rows.image_fields))(self._rows.image_spans)
        self.class_names = self._rows.class_names

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._rows.file,)

    def __len__(self) -> int:
        return len(self._rows)

    def example(self, index: int) -> Batch:
        number, row = self._rows.find_row_group(index)
        spans = {field: np.array(self._spans(number, field)[row], np.int64) for field in self._rows.image_fields}
        return self._rows.example(index) | spans

    def where(self, index: int) -> str:
        return self._rows.where(index)


class WithImages(Source):
    """The rows of an `ImageIndex`, with each image read from the file and decoded."""

    def __init__(self, ranges: Ranges, features: Mapping[str, Any], rgb_fields: Collection[str], index: Source) -> None:
        """`features` are the file's `image_features`."""
        self._ranges = ranges
        self._features = features
        self._rgb_fields = rgb_fields
        self._index = index
        self.class_names: ClassNames = index.class_names

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._ranges, self._features, self._rgb_fields, self._index)

    def __len__(self) -> int:
        return len(self._index)

    def example(self, index: int) -> Batch:
        row = self._index.example(index)
        where = self.where(index)
        for field, feature in self._features.items():
            if arrow.is_image(feature):
                content = self._content(index, field, *row[field].tolist())
                row[field] = images.decode(content, f"in {where}", as_rgb=images.is_rgb(field, self._rgb_fields))
            else:  # Images in a list or a struct are in the index itself.
                row = arrow.with_images(row, {field: feature}, self._rgb_fields, where)
        return row

    def contents(self, rows: range) -> list[Content] | None:
        return [*(self._index.contents(rows) or ()), Content.of_file(self._ranges.file)]

    def where(self, index: int) -> str:
        return name_row(self._ranges.file, index)

    def column(self, field: str) -> np.ndarray | None:
        return None if field in self._features else self._index.column(field)

    def _content(self, index: int, field: str, start: int, size: int) -> bytes:
        if start == _NOT_VERBATIM:
            return arrow.image_bytes(_opened(self._ranges).example(index)[field], field, self.where(index))
        return self._ranges.read(start, start + size)


@functools.lru_cache(maxsize=4)
def _opened(ranges: Ranges) -> Parquet:
    """Only a few files are kept open, since each holds whole row groups."""
    return Parquet(ranges.file, ranges.read)


def _features(metadata: Any) -> dict[str, Any]:
    """Returns what Hugging Face's `datasets` says of each column, if it wrote the file."""
    text = (metadata.schema.to_arrow_schema().metadata or {}).get(b"huggingface", b"{}")
    return json.loads(text).get("info", {}).get("features") or {}


def _to_python(column: Any) -> list[Any]:
    is_list = hasattr(column.type, "value_field")
    return list(map(arrow.to_python, column)) if is_list else arrow.column_to_python(column)
