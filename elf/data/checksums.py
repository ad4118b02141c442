"""Checksums over every value of a field or a file. Checkpoints store them, so their values must not change."""

import math
from collections.abc import Mapping
from typing import Any

import google_crc32c
import numpy as np

from elf.storage.datafiles import DataFile

# Costs are in bytes of a file. Memory is faster to read than that, and a value of Python's is slower.
_COST_OF_A_BYTE_IN_MEMORY = 1 / 8
_COST_OF_A_VALUE = 1024
_COST_OF_A_NUMBER_IN_A_LIST = 64
_PLAIN_TYPES = (str, bytes, bool, int, float, type(None))


def of_values(value: Any, checksum: int = 0) -> int:
    """Returns the CRC32C of an array, or of the texts, numbers and arrays in nested lists and mappings."""
    if isinstance(value, Mapping):
        value = sorted((str(name), member) for name, member in value.items())
    if type(value) in _PLAIN_TYPES or _is_list_of_numbers(value):
        return int(google_crc32c.extend(checksum, ascii(value).encode() + b","))
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object and value.ndim):
        for item in value:
            checksum = of_values(item, checksum)
        return of_values(len(value), checksum)
    array = np.asarray(value)
    if array.dtype.hasobject:  # Other objects have no stable bytes.
        return checksum
    checksum = of_values(f"{array.dtype.str}{array.shape}", checksum)
    return int(google_crc32c.extend(checksum, np.ascontiguousarray(array).reshape(-1).view(np.uint8)))


def cost_of_file(file: DataFile) -> float:
    return file.size if file.is_local else math.inf


def cost_of_column(column: Any) -> float:
    """Rows that make no array are taken to be like the first."""
    if isinstance(column, np.ndarray) and column.dtype != object:
        return column.nbytes * (1 if isinstance(column, np.memmap) else _COST_OF_A_BYTE_IN_MEMORY)
    return len(column) * _cost_of_value(column[0]) if len(column) else 0


def _is_list_of_numbers(value: Any) -> bool:
    return type(value) is list and set(map(type, value)) <= {int, float}


def _cost_of_value(value: Any) -> float:
    if _is_list_of_numbers(value):
        return _COST_OF_A_VALUE + _COST_OF_A_NUMBER_IN_A_LIST * len(value)
    if isinstance(value, Mapping | list | tuple):
        members = value.values() if isinstance(value, Mapping) else value
        return _COST_OF_A_VALUE + sum(map(_cost_of_value, members))
    return _COST_OF_A_VALUE + (len(value) if isinstance(value, str | bytes) else np.asarray(value).nbytes)
