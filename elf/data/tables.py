"""A Hugging Face table that `save_to_disk` wrote: Arrow files, which are mapped and not loaded."""

import bisect
import itertools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from elf.data.source import ClassNames, Source
from elf.errors import ConfigError, listing
from elf.storage import retries
from elf.task import Batch

_SAVE_AGAIN = "Save the table again with save_to_disk."


def find(folder: Path) -> Path | None:
    """Returns the table in this folder, or None if it holds none."""
    if not retries.exists(folder / "dataset_dict.json"):
        return folder if _is_table(folder) else None
    splits = [path for path in retries.retrying(folder, lambda: sorted(folder.iterdir())) if _is_table(path)]
    if len(splits) != 1:
        raise ConfigError(f"{folder} holds {len(splits)} tables. Name one of them: {listing(splits)}.")
    return splits[0]


def _is_table(folder: Path) -> bool:
    """Returns whether a folder holds a table. A state.json is not enough, since other programs write one too."""
    if not retries.exists(folder / "state.json"):
        return False
    return any(name == "dataset_info.json" or name.endswith(".arrow") for name in os.listdir(folder))


class Table(Source):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._batches = []
        for name in _read(folder / "state.json", _file_names):
            self._batches += _read(folder / name, _record_batches)
        self._validated: set[int] = set()
        self.class_names = _read(folder / "dataset_info.json", _class_names)
        self._starts = [0, *itertools.accumulate(map(len, self._batches))]

    def __len__(self) -> int:
        return self._starts[-1]

    def example(self, index: int) -> Batch:
        number = bisect.bisect(self._starts, index) - 1
        batch = self._batches[number]
        row = index - self._starts[number]
        try:
            if number not in self._validated:  # Arrow trusts a file's offsets, and a bad one would kill the process.
                batch.validate(full=True)
                self._validated.add(number)
            columns = zip(batch.schema.names, batch.columns, strict=True)
            return {name: _from_arrow(column[row]) for name, column in columns}
        except ValueError as error:
            raise ConfigError(f"cannot read {self.where(index)} ({error}). {_SAVE_AGAIN}") from None

    def where(self, index: int) -> str:
        return f"row {index} of {self._folder}"


def _read(file: Path, parse: Callable[[Path], Any]) -> Any:
    try:
        return retries.retrying(file, lambda: parse(file))
    except ConfigError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, NotImplementedError) as error:
        raise ConfigError(f"cannot read {file} ({error}). {_SAVE_AGAIN}") from None


def _file_names(file: Path) -> list[str]:
    return [Path(entry["filename"]).name for entry in json.loads(file.read_bytes())["_data_files"]]


def _record_batches(file: Path) -> list[Any]:
    import pyarrow  # It is slow to import.

    return list(pyarrow.ipc.open_stream(pyarrow.memory_map(str(file))))


def _class_names(file: Path) -> ClassNames:
    """Returns the names of each ClassLabel column, or of each column that is a list of them."""
    class_names = {}
    for field, feature in json.loads(file.read_bytes())["features"].items():
        inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(inner, dict) and inner.get("_type", "ClassLabel") == "ClassLabel":
            names = inner.get("names")
            if names and isinstance(names, list) and all(isinstance(name, str) for name in names):
                class_names[field] = tuple(names)
    return class_names


def _from_arrow(value: Any) -> Any:
    """Converts an Arrow value to Python. A list of numbers becomes one array, which is far faster than item by item."""
    items: Any = getattr(value, "values", None)
    is_numeric_list = hasattr(items, "null_count") and str(items.type).startswith(("int", "uint", "float", "double"))
    if is_numeric_list and not items.null_count:
        return items.to_numpy()
    return value.as_py()
