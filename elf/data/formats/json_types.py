"""The types of fields in rows of plain values, which come from a `.jsonl` file or from a Python list of dicts.

JSON has one kind of number, so a field's type is the widest that any of its rows needs: a field with 1 in most rows and
1.5 in one holds floats in every batch.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from elf.data import checksums
from elf.data.source import Content, FieldPath, Rows, Source, as_source, fields
from elf.task import Batch

_NUMBER_TYPES = (bool, int, float)  # The narrowest comes first.
_LARGEST_EXACT = 2**53  # A float holds every integer up to this one.

Promotions = Mapping[FieldPath, type]
"""The widest type of each field that has numbers of several types, by the field's path."""


def source_of(data: Any) -> Source:
    """Returns Python data as a source. The numbers in a list of rows are promoted like those in a file."""
    return _ListSource(data) if isinstance(data, list | tuple) else as_source(data)


class _ListSource(Rows):
    """A list of dicts. A field's promotion is looked up when a batch first holds only integers or booleans in it."""

    is_in_memory = True

    def __init__(self, rows: Sequence[Any]) -> None:
        super().__init__(range(len(rows)), rows.__getitem__)
        self._rows = rows
        self._promotion_of = functools.cache(functools.partial(_field_promotion, rows))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._rows,)

    def contents(self, rows: range) -> list[Content] | None:
        selected = self._rows[rows.start : rows.stop]

        def by_field() -> dict[str, int]:
            found: dict[str, int] = {}
            for row in selected:
                for path, value in fields(row).items() if isinstance(row, Mapping) else ():
                    name = "/".join(path)
                    found[name] = checksums.of_values(value, found.get(name, 0))
            return found

        return [Content("rows", len(rows), checksums.cost_of_column(selected), by_field)]

    def take(self, indices: np.ndarray) -> Batch:
        batch = super().take(indices)
        wanted = {}
        for path, column in fields(batch).items():
            if column.dtype.kind in "bi" and (kind := self._promotion_of(path)):
                wanted[path] = kind
        promote(batch, wanted)
        return batch


def may_need_promotion(row: Batch) -> bool:
    return any(_types(value) & {bool, int} for value in fields(row).values())


def promotions(rows: Iterable[Batch]) -> Promotions:
    """Returns the promotions of all fields, in one pass over the rows."""
    kinds_by_path: dict[FieldPath, set[type]] = {}
    for row in rows:
        for path, value in fields(row).items():
            kinds_by_path.setdefault(path, set()).update(_types(value))
    return {path: kind for path, kinds in kinds_by_path.items() if (kind := _widest_of_several(kinds))}


def promote(row: Batch, wanted: Promotions) -> None:
    """Widens the numbers of a row or a batch in place."""
    for path, kind in wanted.items():
        parent = _parent(row, path)
        name = path[-1]
        if name in parent:
            parent[name] = _widened(parent[name], kind)


def _field_promotion(rows: Iterable[Batch], path: FieldPath) -> type | None:
    """Returns the type that one field is promoted to, or None if it needs no promotion."""
    kinds: set[type] = set()
    for row in rows:
        kinds |= _types(_parent(row, path).get(path[-1]))
    return _widest_of_several(kinds)


def _widest_of_several(kinds: set[type]) -> type | None:
    numbers = [kind for kind in _NUMBER_TYPES if kind in kinds]
    return numbers[-1] if len(numbers) > 1 else None


def _widened(value: Any, kind: type) -> Any:
    if isinstance(value, np.ndarray):
        return value.astype(kind)
    if isinstance(value, list):
        return [_widened(item, kind) for item in value]
    if isinstance(value, int) and abs(value) <= _LARGEST_EXACT:
        return kind(value)
    return value


def _parent(row: Any, path: FieldPath) -> dict[str, Any]:
    """Returns the dict that holds the field, or an empty one if the row has none."""
    for key in path[:-1]:
        row = row.get(key) if isinstance(row, dict) else None
    return row if isinstance(row, dict) else {}


def _types(value: Any) -> set[type]:
    """Returns the type of a value, or the types in a list of any depth."""
    if not isinstance(value, list):
        return {type(value)}
    kinds = set(map(type, value))
    if list not in kinds:
        return kinds
    return set().union(*map(_types, value))
