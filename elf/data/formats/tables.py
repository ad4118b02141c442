"""A Hugging Face table that `save_to_disk` wrote: Arrow files, which are mapped and not loaded."""

import itertools
import json
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from elf.data.formats import arrow
from elf.data.source import ClassNames, Source, find_part, name_row
from elf.errors import ConfigError, listing
from elf.storage import retries
from elf.task import Batch

_SAVE_AGAIN = "Save the table again with save_to_disk."


def is_table(names: Collection[str]) -> bool:
    """Returns whether a folder with these files is a table. Other programs write a state.json too."""
    beside = (name for name in names if "/" not in name)
    return "state.json" in names and any(name == "dataset_info.json" or name.endswith(".arrow") for name in beside)


def read(folder: Path, rgb_fields: Collection[str]) -> Source:
    """Returns the table in this folder, which may also hold a dict of just one."""
    if not retries.exists(folder / "dataset_dict.json"):
        return Table(folder, rgb_fields)
    inner = retries.retrying(folder, lambda: sorted(folder.iterdir()))
    splits = [path for path in inner if path.is_dir() and is_table(os.listdir(path))]
    if len(splits) != 1:
        raise ConfigError(f"{folder} holds {len(splits)} tables. Name one of them: {listing(splits)}.")
    return Table(splits[0], rgb_fields)


class Table(Source):
    def __init__(self, folder: Path, rgb_fields: Collection[str]) -> None:
        self._folder = folder
        self._rgb_fields = rgb_fields
        self._batches = []
        for name in _read(folder / "state.json", _file_names):
            self._batches += _read(folder / name, _record_batches)
        self._validated: set[int] = set()
        self.class_names = _read(folder / "dataset_info.json", _class_names)
        self._image_features = _read(folder / "dataset_info.json", _image_features)
        self._starts = [0, *itertools.accumulate(map(len, self._batches))]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._folder, self._rgb_fields)

    def __len__(self) -> int:
        return self._starts[-1]

    def example(self, index: int) -> Batch:
        number, row = find_part(self._starts, index)
        batch = self._batches[number]
        try:
            if number not in self._validated:  # Arrow trusts a file's offsets, and a bad one would kill the process.
                batch.validate(full=True)
                self._validated.add(number)
            columns = zip(batch.schema.names, batch.columns, strict=True)
            example = {name: arrow.to_python(column[row]) for name, column in columns}
        except ValueError as error:
            raise ConfigError(f"cannot read {self.where(index)} ({error}). {_SAVE_AGAIN}") from None
        return arrow.with_images(example, self._image_features, self._rgb_fields, self.where(index))

    def where(self, index: int) -> str:
        return name_row(self._folder, index)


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
    return arrow.class_names(json.loads(file.read_bytes())["features"])


def _image_features(file: Path) -> dict[str, Any]:
    features = json.loads(file.read_bytes())["features"]
    return {field: feature for field, feature in features.items() if arrow.has_images(feature)}
