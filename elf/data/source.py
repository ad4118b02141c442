"""A source: examples that can be read in any order. Everything that elf trains on becomes one."""

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from elf import console
from elf.cluster import stalls
from elf.config.schema import show
from elf.errors import ConfigError, during, listing
from elf.task import Batch

ClassNames = Mapping[str, tuple[str, ...]]
"""The names of each field's classes, in the order of their numbers."""


class Source(abc.ABC):
    class_names: ClassNames = {}
    is_one_text = False
    """Whether the rows are the lines of one text, rather than examples that stand alone."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def example(self, index: int) -> Batch: ...

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The name of each value of `label`, where the source knows them."""
        return self.class_names.get("label")

    def column(self, field: str) -> np.ndarray | None:
        """Returns one field of all rows as an array, or None if that would take reading every example."""
        return None

    def __getitem__(self, index: int) -> Batch:
        return self.example(range(len(self))[index])

    def __iter__(self) -> Iterator[Batch]:
        return map(self.example, console.bar(range(len(self)), desc="Reading", unit=" rows", delay=1))

    def where(self, index: int) -> str:
        """Returns the words that name a row in a message: its file and line, if the source has them."""
        return f"example {index}"

    def take(self, indices: np.ndarray) -> Batch:
        return collate([self.example(index) for index in indices.tolist()])

    def part(self, rows: range) -> "Source":
        return _Part(self, rows)


class _Part(Source):
    def __init__(self, whole: Source, rows: range) -> None:
        self._whole = whole
        self._rows = rows
        self.class_names = whole.class_names

    def __len__(self) -> int:
        return len(self._rows)

    def example(self, index: int) -> Batch:
        return self._whole.example(self._rows[index])

    def where(self, index: int) -> str:
        return self._whole.where(self._rows[index])

    def column(self, field: str) -> np.ndarray | None:
        column = self._whole.column(field)
        return None if column is None else column[self._rows.start : self._rows.stop]


class Rows(Source):
    """Examples that are read or decoded one at a time: `read(items[index])`."""

    def __init__(self, items: Sequence[Any], read: Callable[[Any], Any], class_names: ClassNames | None = None) -> None:
        self._items = items
        self._read = read
        self.class_names = class_names or {}

    def __len__(self) -> int:
        return len(self._items)

    def example(self, index: int) -> Batch:
        with during(f"reading example {index}"), stalls.waiting(f"example {index} of the data"):
            return as_example(self._read(self._items[index]))


class Columns(Source):
    """A dict of arrays, from which a whole batch is taken at once. A column of unequal rows is a sequence."""

    def __init__(self, columns: Batch, class_names: ClassNames | None = None) -> None:
        flat = fields(columns)
        self._length = _common_length(flat)
        self.columns = columns
        self.class_names = class_names or {}
        self.is_even = all(map(_is_even, flat.values()))
        """Whether every column is one array, so that all of its rows have the same shape."""

    def __len__(self) -> int:
        return self._length

    def example(self, index: int) -> Batch:
        return map_fields(lambda column: _plain_text(column[index]), self.columns)

    def column(self, field: str) -> np.ndarray | None:
        column = self.columns.get(field)
        return column if _is_even(column) else None

    def take(self, indices: np.ndarray) -> Batch:
        if not self.is_even:
            return super().take(indices)
        return map_fields(lambda column: column[indices], self.columns)

    def part(self, rows: range) -> Source:
        if not self.is_even:
            return super().part(rows)
        return Columns(map_fields(lambda column: column[rows.start : rows.stop], self.columns), self.class_names)


def as_source(data: Any) -> Source:
    """Returns a source for a dict of arrays, or for any object with `__len__` and a `__getitem__` that gives dicts."""
    if isinstance(data, Source):
        return data
    if isinstance(data, Mapping):
        return Columns(map_fields(_as_column, data))
    if isinstance(data, str | bytes) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise ConfigError(
            f"expected a dict of arrays, or an object with __len__ and __getitem__, got {show(data)}. "
            "An iterator cannot be resumed exactly, and a source string belongs in the config."
        )
    return Rows(range(len(data)), data.__getitem__)


def as_example(value: Any) -> Batch:
    if not isinstance(value, Mapping):
        raise ConfigError(
            f"an example must be a dict, such as {{'image': x, 'label': y}}, not a {type(value).__name__}."
        )
    return dict(value)


def map_fields(function: Callable[[Any], Any], example: Mapping[str, Any]) -> Batch:
    """Applies a function to each field. Only mappings nest: a list is one value, as in Hugging Face's tables."""
    return {
        key: map_fields(function, value) if isinstance(value, Mapping) else function(value)
        for key, value in example.items()
    }


def fields(example: Mapping[str, Any]) -> dict[tuple[str, ...], Any]:
    """Returns a flat dict of the fields, in which each key is the path through the nested mappings."""
    flat: dict[tuple[str, ...], Any] = {}
    for key, value in example.items():
        if isinstance(value, Mapping):
            for path, leaf in fields(value).items():
                flat[(str(key), *path)] = leaf
        else:
            flat[(str(key),)] = value
    return flat


def collate(examples: Sequence[Mapping[str, Any]]) -> Batch:
    """Stacks examples into a batch."""
    keys = examples[0].keys()
    for example in examples:
        if example.keys() != keys:
            raise ConfigError(
                f"examples must have the same keys, but one has {list(keys)} and another {list(example)}."
            )
    batch = {}
    for key, first in examples[0].items():
        values = [example[key] for example in examples]
        batch[key] = collate(values) if isinstance(first, Mapping) else _stack(key, values)
    return batch


def _stack(key: str, values: list[Any]) -> np.ndarray:
    arrays = [np.asarray(value) for value in values]
    shapes = {array.shape for array in arrays}
    if len(shapes) > 1:
        raise ConfigError(
            f"{key!r} has shapes {listing(sorted(shapes), 3)} in one batch. Give the examples one shape, "
            "in the task's `prepare` or `transform` (for classify, set task.image_size)."
        )
    return np.stack(arrays)


def _common_length(columns: Mapping[tuple[str, ...], Any]) -> int:
    """Returns the number of rows, which must be the same in every column."""
    lengths = {}
    for path, column in columns.items():
        is_scalar = not getattr(column, "shape", True)
        lengths[path] = None if is_scalar else len(column)
    distinct = set(lengths.values())
    if len(distinct) == 1 and (length := distinct.pop()) is not None:
        return length
    sizes = [f"{'/'.join(path)} has {rows or 0}" for path, rows in lengths.items()]
    problem = listing(sizes, 10) or "there is no array"
    raise ConfigError(f"each array needs one row for each example, but {problem}. Keep only such arrays.")


def _is_even(column: Any) -> bool:
    return isinstance(column, np.ndarray) and column.dtype != object


def _as_column(values: Any) -> Any:
    try:
        return np.asarray(values)
    except ValueError:  # The rows have unequal lengths. The task's `transform` may still give them one shape.
        return list(values)


def _plain_text(value: Any) -> Any:
    return value.item() if isinstance(value, np.character) else value
