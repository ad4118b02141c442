"""Variables as one file of named arrays: `.safetensors` or `.npz`."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np
import safetensors.numpy

from elf import trees
from elf.errors import ConfigError
from elf.storage import files, npz
from elf.task import Variables

SUFFIXES = (".safetensors", ".npz")
_LARGEST_HEADER = 10**8  # This is the limit of the safetensors format.


def named(variables: Variables) -> dict[str, np.ndarray]:
    """Returns the arrays by name. A parameter's name leaves out `params`, and other collections are a prefix."""
    others = {name: tree for name, tree in variables.items() if name != "params"}
    if clashes := sorted(others.keys() & variables["params"].keys()):
        raise ConfigError(f"{clashes[0]!r} names both a collection and a layer, which an export cannot tell apart.")
    arrays = trees.flatten(variables["params"]) | trees.flatten(others)
    return {name: np.asarray(array, order="C") for name, array in arrays.items()}


def write(path: Path, arrays: Mapping[str, np.ndarray], notes: dict[str, str]) -> None:
    """Writes the file atomically. An `.npz` file has the notes as the archive's comment."""
    try:
        with files.atomic_write(path) as unfinished:
            _write(unfinished, arrays, notes)
    except (OSError, safetensors.SafetensorError) as error:
        raise ConfigError(f"cannot write {path}: {getattr(error, 'strerror', error)}.") from None


def is_export(file: IO[bytes]) -> bool:
    """Returns whether `elf export` wrote this file. Its notes then say which weights and step it holds."""
    start = file.read(8)
    if start.startswith(b"PK\3\4"):
        notes = json.loads(zipfile.ZipFile(file).comment)
    else:
        header = file.read(min(int.from_bytes(start, "little"), _LARGEST_HEADER))
        notes = json.loads(header)["__metadata__"]
    return set(notes) == {"weights", "step"}


def read(path: Path) -> Mapping[str, np.ndarray]:
    path = files.local_copy(path)
    if path.suffix.lower() == ".npz" or zipfile.is_zipfile(path):
        return npz.read(path)
    try:
        return safetensors.numpy.load_file(path)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise ConfigError(f"cannot read {path} as a .safetensors or .npz file: {error}.") from None


def _write(path: Path, arrays: Mapping[str, np.ndarray], notes: dict[str, str]) -> None:
    if path.suffix.lower() == ".npz":
        npz.write(path, arrays, json.dumps(notes).encode())
    else:
        safetensors.numpy.save_file(dict(arrays), path, notes)
        path.chmod(path.parent.parent.stat().st_mode & 0o644)  # The library lets only the owner read it.
