"""A source: examples that can be read in any order. Everything that elf trains on becomes one."""

import abc
import bisect
import dataclasses
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from elf import console, trees
from elf.cluster import stalls
from elf.config.schema import show
from elf.data import checksums
from elf.data.columns import LazyArray, as_column, of_table
from elf.errors import ConfigError, during, listing
from elf.redaction import redacted
from elf.storage.datafiles import DataFile, crc32c
from elf.task import Batch

FieldPath = tuple[str, ...]
"""The keys that lead to a field through an example's nested mappings and named tuples."""
Gaps = dict[FieldPath, int]
"""By field: the first row that has no numbers there, although other rows do."""
ClassNames = Mapping[str, tuple[str, ...]]
"""The names of each field's classes, in the order of their numbers."""
Reject = Callable[[int, Exception], None]
"""Takes the index of an unreadable row and its error. It raises, or else the row is skipped."""

NUMBER_KINDS = "biufc"
"""NumPy's kinds for booleans, signed and unsigned integers, floats and complex numbers."""

_LAST_READ = threading.local()


class DamagedShardError(ConfigError):
    """A whole file is at fault, and not just the row that was asked for."""


class Content(NamedTuple):
    """A part of a source, of which every value can be checked."""

    kind: str
    """How it is stored. Checksums of different kinds cannot be compared."""
    rows: int
    cost: float
    """How many bytes of a file could be read in the time that `checksums` takes."""
    checksums: Callable[[], Mapping[str, object]]
    """Returns a value that stands for each field, by its name."""

    @classmethod
    def of_file(cls, file: DataFile) -> "Content":
        return cls("file", 0, checksums.cost_of_file(file), lambda: {"file": crc32c(file.read, range(file.size))})


@dataclasses.dataclass(frozen=True)
class FlatArray:
    """One long array, such as a shard's tokens, of which only the parts that are asked for are read."""

    length: int
    read: Callable[[int, int], np.ndarray]
    """Returns the values from a start to a stop, both within the array."""
    ends: Callable[[], np.ndarray]
    """Returns the position at which each row ends."""
    where: Callable[[int], str]
    """Returns the words that name a position in a message."""

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, part: slice) -> np.ndarray:
        if not isinstance(part, slice) or part.step not in (None, 1):
            raise TypeError(f"a stream takes a slice without a step, such as [10:20], not {part!r}.")
        start, stop, _ = part.indices(self.length)
        return self.read(start, max(start, stop))

    @classmethod
    def of_rows(cls, rows: Sequence[np.ndarray], where_row: Callable[[int], str]) -> Self:
        values = np.concatenate(rows) if rows else np.zeros(0, np.int32)
        ends = np.cumsum([len(row) for row in rows], dtype=np.int64)

        def where(position: int) -> str:
            return where_row(int(ends.searchsorted(position, "right")))

        return cls(len(values), lambda start, stop: values[start:stop], lambda: ends, where)


class Source(abc.ABC):
    class_names: ClassNames = {}
    is_one_text = False
    """Whether the rows are the lines of one text, rather than examples that stand alone."""
    is_tokens = False
    """Whether that text is a file of token ids."""
    is_in_memory = False
    """Whether the rows are small enough, and near enough, to be read at each start."""
    is_quick = False
    """Whether `take` is so little work that workers would gain nothing, unless it has to wait for the data."""
    is_sequential = False
    """Whether reading the rows out of order is slow, since they come from the file in large blocks."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def example(self, index: int) -> Batch: ...

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The name of each value of `label`, where the source knows them."""
        return self.class_names.get("label")

    @property
    def mixed(self) -> Sequence["Source"]:
        """The sources of a mixture, or else this one alone."""
        return [self]

    def column(self, field: str) -> np.ndarray | None:
        """Returns one field of all rows as an array, or None if that would take reading every example."""
        return None

    def contents(self, rows: range) -> list[Content] | None:
        """Returns parts that cover these rows, for a resume to compare. It is None if they would have to be decoded."""
        return None

    def __getitem__(self, index: int) -> Batch:
        index = range(len(self))[index]
        example = self.example(index)
        self.credit(index)
        return example

    def __iter__(self) -> Iterator[Batch]:
        return (row for _, row in self.numbered())

    def numbered(self, names: Collection[str] | None = None) -> Iterator[tuple[int, Batch]]:
        """Yields each row with its index. With `names`, it may leave out other fields, and widens no JSON number."""
        for index, row in console.bar(self.scan(None, names, self.reject), desc="Reading", unit=" rows", delay=1):
            self.credit(index)
            yield index, row

    def scan(self, rows: range | None, names: Collection[str] | None, reject: Reject) -> Iterator[tuple[int, Batch]]:
        """Does the reading for `numbered`, of these rows or of all. A format overrides it if it has a faster way."""
        for index in range(len(self)) if rows is None else rows:
            try:
                row = self.example(index)
            except Exception as error:
                reject(index, error)
            else:
                yield index, row

    def reject(self, index: int, error: Exception) -> None:
        """Raises the error of an unreadable row, unless the run may skip such rows."""
        raise error

    def credit(self, index: int) -> None:
        """Notes that this thread has read this row last. What `prepare` yields next is credited to it."""
        _LAST_READ.row = id(self), index

    def last_read(self) -> int | None:
        reader, index = getattr(_LAST_READ, "row", (None, None))
        return index if reader == id(self) else None

    @property
    def units(self) -> int:
        """How many there are of what a slice counts: rows, or a text's characters or tokens."""
        return len(self)

    def is_empty(self) -> bool:
        return not len(self)

    def streams(self, field: str) -> list[FlatArray]:
        """Returns an array for each shard: the field's one-dimensional arrays in all of its rows, end to end."""
        return [FlatArray.of_rows([np.asarray(row[field]) for row in self], self.where)]

    def where(self, index: int) -> str:
        """Returns the words that name a row in a message: its file and line, if the source has them."""
        return f"example {index}"

    def explain(self, index: int, losses: np.ndarray) -> tuple[str, str | None]:
        """Returns where the worst of a row comes from, and its text if it has any. `losses` are the row's own."""
        return self.where(index), None

    def take(self, indices: np.ndarray) -> Batch:
        return collate([self.example(index) for index in indices.tolist()], lambda row: self.where(int(indices[row])))

    def part(self, rows: range) -> "Source":
        return _Part(self, rows)


class Wrapper(Source):
    """A source on top of another. It has the same rows and properties, until a subclass overrides them."""

    def __init__(self, inner: Source) -> None:
        self.inner = inner
        self.class_names = inner.class_names
        self.is_one_text = inner.is_one_text
        self.is_tokens = inner.is_tokens
        self.is_in_memory = inner.is_in_memory
        self.is_sequential = inner.is_sequential

    def __len__(self) -> int:
        return len(self.inner)

    def where(self, index: int) -> str:
        return self.inner.where(index)

    def column(self, field: str) -> np.ndarray | None:
        return self.inner.column(field)

    def contents(self, rows: range) -> list[Content] | None:
        return self.inner.contents(rows)


class _Part(Wrapper):
    def __init__(self, whole: Source, rows: range) -> None:
        super().__init__(whole)
        self._rows = rows
        self.is_quick = whole.is_quick

    def __len__(self) -> int:
        return len(self._rows)

    def example(self, index: int) -> Batch:
        return self.inner.example(self._rows[index])

    def where(self, index: int) -> str:
        return self.inner.where(self._rows[index])

    def take(self, indices: np.ndarray) -> Batch:
        return self.inner.take(indices + self._rows.start)

    def column(self, field: str) -> np.ndarray | None:
        column = self.inner.column(field)
        return None if column is None else column[self._rows.start : self._rows.stop]

    def contents(self, rows: range) -> list[Content] | None:
        return self.inner.contents(self._rows[rows.start : rows.stop])

    def scan(self, rows: range | None, names: Collection[str] | None, reject: Reject) -> Iterator[tuple[int, Batch]]:
        start = self._rows.start
        wanted = self._rows if rows is None else self._rows[rows.start : rows.stop]
        for index, row in self.inner.scan(wanted, names, lambda index, error: reject(index - start, error)):
            yield index - start, row


class Rows(Source):
    """Examples that are read or decoded one at a time: `read(items[index])`."""

    def __init__(
        self,
        items: Sequence[Any],
        read: Callable[[Any], Any],
        class_names: ClassNames | None = None,
        where: Callable[[int], str] | None = None,
    ) -> None:
        self._items = items
        self._read = read
        self._where = where
        self.class_names = class_names or {}

    def where(self, index: int) -> str:
        return self._where(index) if self._where else super().where(index)

    def __len__(self) -> int:
        return len(self._items)

    def example(self, index: int) -> Batch:
        with during(f"reading example {index}"), stalls.waiting(f"example {index} of the data"):
            return as_example(self._read(self._items[index]))


class Columns(Source):
    """A dict of arrays, from which a whole batch is taken at once. A column of unequal rows is a sequence."""

    def __init__(
        self, columns: Batch, class_names: ClassNames | None = None, where: Callable[[int], str] | None = None
    ) -> None:
        self._where = where
        flat = fields(columns)
        self._length = _common_length(flat)
        self.columns = columns
        self.class_names = class_names or {}
        self.is_even = all(map(_is_even, flat.values()))
        """Whether every column is one array, so that all of its rows have the same shape."""
        self.is_quick = self.is_even
        self.is_in_memory = not any(isinstance(column, LazyArray | np.memmap) for column in flat.values())

    def __len__(self) -> int:
        return self._length

    def example(self, index: int) -> Batch:
        return map_fields(lambda column: _plain_text(column[index]), self.columns)

    def where(self, index: int) -> str:
        return self._where(index) if self._where else super().where(index)

    def column(self, field: str) -> np.ndarray | None:
        column = self.columns.get(field)
        if isinstance(column, LazyArray):
            column = column[:]
        return column if _is_even(column) else None

    def contents(self, rows: range) -> list[Content] | None:
        columns = {"/".join(path): column for path, column in fields(self.columns).items()}
        if any(isinstance(column, LazyArray) for column in columns.values()):
            return None
        selected = {name: column[rows.start : rows.stop] for name, column in columns.items()}
        cost = sum(map(checksums.cost_of_column, selected.values()))
        return [Content("arrays", len(rows), cost, lambda: map_fields(checksums.of_values, selected))]

    def take(self, indices: np.ndarray) -> Batch:
        if self.is_even:
            return map_fields(lambda column: column[indices], self.columns)
        return trees.nest((path, self._taken(path, column, indices)) for path, column in fields(self.columns).items())

    def _taken(self, path: FieldPath, column: Any, indices: np.ndarray) -> Any:
        if _is_even(column):
            return column[indices]
        if isinstance(column, LazyArray) and (rows := column.take(indices)) is not None:
            return rows
        values = [column[index] for index in indices.tolist()]
        return _stack("/".join(path), values, lambda row: self.where(int(indices[row])))

    def part(self, rows: range) -> Source:
        if not self.is_even:
            return super().part(rows)
        columns = map_fields(lambda column: column[rows.start : rows.stop], self.columns)
        where = functools.partial(_shifted, self._where, rows.start) if self._where else None
        return Columns(columns, self.class_names, where)


def _shifted(where: Callable[[int], str], start: int, index: int) -> str:
    return where(start + index)


def name_row(file: object, index: int) -> str:
    """Returns the words that name a row of a file or folder that has no lines."""
    return f"row {index} of {redacted(str(file))}"


def find_part(starts: Sequence[int], index: int) -> tuple[int, int]:
    """Returns the number of the part that holds a row, and the row's index in it. Parts begin at `starts`."""
    number = bisect.bisect(starts, index) - 1
    return number, index - starts[number]


def as_source(data: Any) -> Source:
    """Returns a source for a table, a dict of arrays, or anything with `__len__` and a `__getitem__` of dicts."""
    if isinstance(data, Source):
        return data
    if (columns := of_table(data)) is not None:
        return Columns(map_fields(as_column, columns))
    if isinstance(data, str | bytes) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise ConfigError(
            f"expected a dict of arrays, a table, or an object with __len__ and __getitem__, got {show(data)}. "
            "An iterator cannot be resumed exactly, and a source string belongs in the config."
        )
    return Rows(range(len(data)), data.__getitem__)


def as_example(value: Any) -> Batch:
    if not isinstance(value, Mapping):
        raise ConfigError(
            f"an example must be a dict, such as {{'image': x, 'label': y}}, not a {type(value).__name__}."
        )
    return dict(value)


def as_array(value: Any) -> Any:
    """Returns numbers as a NumPy array or scalar, and any other value unchanged."""
    if isinstance(value, str | bytes):
        return value
    try:
        array = np.asarray(value)
    except ValueError:  # Its rows have unequal lengths.
        return value
    return array[()] if array.dtype.kind in "biufcV" else value


def map_fields(function: Callable[[Any], Any], example: Mapping[str, Any]) -> Batch:
    """Applies a function to each field. Mappings and named tuples nest, and a list is one value."""

    def mapped(value: Any) -> Any:
        if isinstance(value, Mapping):
            return map_fields(function, value)
        if trees.is_named_tuple(value):
            return value._make(None if member is None else mapped(member) for member in value)
        return function(value)

    return {key: mapped(value) for key, value in example.items()}


def fields(example: Mapping[str, Any]) -> dict[FieldPath, Any]:
    """Returns a flat dict of the fields by their paths. `trees.nest` makes the example from it again."""
    flat: dict[FieldPath, Any] = {}
    for key, value in example.items():
        if isinstance(value, Mapping) or trees.is_named_tuple(value):
            inner = value if isinstance(value, Mapping) else trees.members(value)
            for path, leaf in fields(inner).items():
                flat[(str(key), *path)] = leaf
        else:
            flat[(str(key),)] = value
    return flat


def collate(examples: Sequence[Mapping[str, Any]], where: Callable[[int], str] = "row {} of a batch".format) -> Batch:
    """Stacks examples into a batch. `where` names one by its place among them."""
    keys = examples[0].keys()
    for row, example in enumerate(examples):
        if example.keys() != keys:
            raise ConfigError(
                f"examples must have the same keys, but {where(0)} has {list(keys)} and {where(row)} has "
                f"{list(example)}. Correct the data, or give all the same keys in the task's `prepare` or `transform`."
            )
    return {key: _stack(key, [example[key] for example in examples], where) for key in keys}


def _stack(key: str, values: list[Any], where: Callable[[int], str]) -> Any:
    if isinstance(values[0], Mapping):
        return collate(values, where)
    if all(map(trees.is_named_tuple, values)):
        stacked = collate([trees.members(value) for value in values], where)
        return trees.nest(((key, member), column) for member, column in stacked.items()).get(key, {})
    try:
        arrays = [np.asarray(value) for value in values]
    except ValueError:
        raise ConfigError(
            f"{key!r} is a list or a tuple whose items differ in shape. "
            "Make it one array, a dict or a named tuple, in the task's `prepare` or `transform`."
        ) from None
    shapes = {array.shape for array in arrays}
    if len(shapes) > 1:
        raise ConfigError(
            f"{key!r} has shapes {listing(sorted(shapes), 3)} in one batch. Give the examples one shape, "
            "in the task's `prepare` or `transform` (for classify, set task.image_size)."
        )
    return np.stack(arrays)


def _common_length(columns: Mapping[FieldPath, Any]) -> int:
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


def _plain_text(value: Any) -> Any:
    return value.item() if isinstance(value, np.character) else value
