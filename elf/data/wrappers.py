"""Sources that are made of others: several one after the other, and a task's view of its prepared rows."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from elf.data.source import (
    NUMBER_KINDS,
    ClassNames,
    Content,
    FieldPath,
    FlatArray,
    Reject,
    Source,
    as_array,
    as_source,
    collate,
    fields,
    find_part,
)
from elf.errors import ConfigError, during
from elf.task import Batch, Task, hook
from elf.trees import nest

DTypes = Mapping[FieldPath, np.dtype]
"""The types of some fields, by their paths."""


class Joined(Source):
    """The shards of a data set, or the sources of a mixture, one after the other."""

    def __init__(
        self,
        parts: Sequence[Source],
        lengths: Callable[[], Sequence[int]] | None = None,
        class_names: ClassNames | None = None,
        dtypes: DTypes | None = None,
    ) -> None:
        """`lengths` gives the parts' lengths without opening them. `dtypes` are those of fields that differ in type."""
        self._parts = parts
        self._lengths = lengths
        self._dtypes = dtypes or {}
        self.class_names = class_names or {}
        self.is_one_text = parts[0].is_one_text
        self.is_tokens = parts[0].is_tokens

    @classmethod
    def of_mixture(cls, sources: Sequence[Source]) -> "Joined":
        """Joins a mixture's sources. They may be of different kinds, and they already number their classes alike."""
        joined = _Mixed(sources, class_names=all_classes(source.class_names for source in sources))
        joined.is_one_text = all(source.is_one_text for source in sources)
        joined.is_tokens = all(source.is_tokens for source in sources)
        return joined

    @functools.cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(self._lengths() if self._lengths else map(len, self._parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def is_empty(self) -> bool:
        return all(part.is_empty() for part in self._parts)

    def example(self, index: int) -> Batch:
        number, row = find_part(self._starts, index)
        return cast(self._parts[number].example(row), self._dtypes)

    def contents(self, rows: range) -> list[Content] | None:
        found = []
        for part, (start, stop) in zip(self._parts, itertools.pairwise(self._starts), strict=True):
            if own := range(max(rows.start, start) - start, min(rows.stop, stop) - start):
                if (contents := part.contents(own)) is None:
                    return None
                found += contents
        return found

    def where(self, index: int) -> str:
        number, row = find_part(self._starts, index)
        return self._parts[number].where(row)

    def take(self, indices: np.ndarray) -> Batch:
        numbers = np.searchsorted(self._starts, indices, "right") - 1
        distinct = np.unique(numbers).tolist()
        if len(indices) < 4 * len(distinct):  # Each part has too few rows to gain from being asked once.
            return super().take(indices)
        batches = [self._parts[n].take(indices[numbers == n] - self._starts[n]) for n in distinct]
        return in_row_order([cast(batch, self._dtypes) for batch in batches], numbers)

    def scan(self, rows: range | None, names: Collection[str] | None, reject: Reject) -> Iterator[tuple[int, Batch]]:
        if rows is not None:
            yield from super().scan(rows, names, reject)
            return
        start = 0
        for part in self._parts:
            count = 0

            def reject_here(index: int, error: Exception, start: int = start) -> None:
                nonlocal count
                count = index + 1
                reject(start + index, error)

            for index, row in part.scan(None, names, reject_here):
                count = index + 1
                yield start + index, cast(row, self._dtypes)
            start += count

    def column(self, field: str) -> np.ndarray | None:
        columns: list[np.ndarray] = []
        for part in self._parts:
            if part.is_empty():
                continue
            column = part.column(field)
            if column is None or (columns and column.shape[1:] != columns[0].shape[1:]):
                return None
            columns.append(column)
        return np.concatenate(columns)

    def streams(self, field: str) -> list[FlatArray]:
        return [stream for part in self._parts for stream in part.streams(field)]


def all_classes(sources: Iterable[ClassNames]) -> ClassNames:
    """Returns each field's classes in any of the sources, in the order in which they come."""
    merged: dict[str, tuple[str, ...]] = {}
    for class_names in sources:
        for field, names in class_names.items():
            known = merged.get(field, ())
            new = set(names) - set(known)
            merged[field] = (*known, *(name for name in names if name in new))
    return merged


def widest_types(types: Sequence[DTypes]) -> DTypes:
    """Returns the type that holds all of a field's values, for each field that has several among the parts."""
    found: dict[FieldPath, set[np.dtype]] = {}
    for part in types:
        for path, dtype in part.items():
            found.setdefault(path, set()).add(dtype)
    return {path: np.result_type(*dtypes) for path, dtypes in found.items() if len(dtypes) > 1}


def numeric_types(example: Mapping[str, Any]) -> DTypes:
    arrays = {path: _as_numbers(value) for path, value in fields(example).items()}
    return {path: array.dtype for path, array in arrays.items() if array is not None}


class _Mixed(Joined):
    @property
    def mixed(self) -> Sequence[Source]:
        return self._parts


def cast(example: Batch, dtypes: DTypes) -> Batch:
    """Returns an example or a batch with these fields in these types, where they hold numbers."""
    if not dtypes:
        return example
    flat = fields(example)
    for path, dtype in dtypes.items():
        if (array := _as_numbers(flat.get(path))) is not None:
            flat[path] = array.astype(dtype, copy=False)[()]
    return nest(flat.items())


def in_row_order(batches: Sequence[Batch], groups: np.ndarray) -> Batch:
    """Returns one batch from those of several groups. `groups` has each row's; `batches` go by ascending group."""
    flat = [fields(batch) for batch in batches]
    shapes = [{path: column.shape[1:] for path, column in batch.items()} for batch in flat]
    if any(other != shapes[0] for other in shapes):
        collate([nest((path, column[0]) for path, column in batch.items()) for batch in flat])  # It names the cause.
    order = np.argsort(np.argsort(groups, kind="stable"))
    return nest((path, np.concatenate([batch[path] for batch in flat])[order]) for path in flat[0])


def _as_numbers(value: Any) -> Any:
    """Returns the value as a NumPy array or scalar, or None if it is not numbers."""
    array = as_array(value)
    return array if isinstance(array, np.ndarray | np.generic) and array.dtype.kind in NUMBER_KINDS else None


class ViewError(ConfigError):
    """The task's `examples` has refused rows that were prepared without any fault."""


class View(Source):
    """What `Task.examples` makes of the rows, such as windows of tokens. It is made anew at each start."""

    def __init__(self, rows: Source, view: Any) -> None:
        self.rows = rows
        self.view = view
        """What `Task.examples` returned."""
        self.class_names = rows.class_names
        self.is_in_memory = rows.is_in_memory
        self.is_quick = hasattr(view, "read_batch")
        self._examples = as_source(view)

    def __len__(self) -> int:
        return len(self._examples)

    def example(self, index: int) -> Batch:
        return self._examples.example(index)

    def take(self, indices: np.ndarray) -> Batch:
        if self.is_quick:  # The view fills a batch's arrays itself, which is much faster.
            return self.view.read_batch(indices)
        return self._examples.take(indices)

    def contents(self, rows: range) -> list[Content] | None:
        return self.rows.contents(range(len(self.rows)))  # Any example may be made from any row.

    def where(self, index: int) -> str:
        return str(self.view.where(index)) if hasattr(self.view, "where") else super().where(index)

    def explain(self, index: int, losses: np.ndarray) -> tuple[str, str | None]:
        return (
            self.view.explain_row(index, losses)
            if hasattr(self.view, "explain_row")
            else super().explain(index, losses)
        )


def viewed(task: Task, rows: Source, name: str, *, train: bool) -> Source:
    """Returns what the task's `examples` makes of the rows."""
    if not hook(task, "examples"):
        return rows
    with during(f"making the examples of {name}"):
        try:
            view = task.examples(rows, train=train)
        except ConfigError as error:
            if type(error) is not ConfigError:
                raise
            raise ViewError(error.problem, error.key) from None
    if view is rows:
        return rows
    if isinstance(view, Iterator):
        raise ConfigError("the task's `examples` yields its rows. Return an object with __len__ and __getitem__.")
    source = View(rows, view)
    if not len(source):
        raise ConfigError(f"the task's `examples` left no examples of {name}.")
    return source
