"""Reading and writing `.npz` files, which hold named arrays."""

import contextlib
import sys
import threading
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import TypeVar

import numpy as np

from elf.errors import ConfigError
from elf.storage import access

T = TypeVar("T")

_UNPARSED = (
    ValueError,
    EOFError,
    MemoryError,
    RuntimeError,
    SyntaxError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)

PARSING: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
"""Hold this while NumPy parses an array's header. It uses `ast`, which is not thread-safe before Python 3.11.8."""
if sys.version_info[:3] < (3, 11, 8):
    PARSING = threading.RLock()


def identity(path: Path) -> object:
    """Returns the archive's own checksums, which follow its content and not its date."""
    return _with_archive(path, lambda archive: [(m.filename, m.CRC, m.file_size) for m in archive.infolist()])


def read(path: Path) -> dict[str, np.ndarray]:
    def arrays(archive: zipfile.ZipFile) -> dict[str, np.ndarray]:
        for member in archive.infolist():
            if not member.filename.endswith(".npy"):
                archive.open(member).close()  # This fails if it is an array whose name is damaged.
        names = (name for name in archive.namelist() if name.endswith(".npy"))
        return {name[:-4]: _array(archive, name, path) for name in names if not _is_macos_clutter(name)}

    return _with_archive(path, arrays)


def write(path: Path, arrays: Mapping[str, np.ndarray], comment: bytes = b"") -> None:
    """Writes the arrays. `numpy.savez` would take an array named `file` for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = comment
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _is_macos_clutter(name: str) -> bool:
    return PurePosixPath(name).name.startswith("._")


def _array(archive: zipfile.ZipFile, name: str, path: Path) -> np.ndarray:
    try:
        with archive.open(name) as member, PARSING:
            array = np.lib.format.read_array(member, allow_pickle=False)
            member.read()  # The checksum is compared at the end, which a damaged header may stop short of.
    except _UNPARSED as error:
        is_pickled = "allow_pickle" in str(error)
        why = "it holds Python objects. Save it as one array of numbers" if is_pickled else error
        raise ConfigError(f"cannot read {name[:-4]!r} in {path}: {why}.") from None
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _with_archive(path: Path, use: Callable[[zipfile.ZipFile], T]) -> T:
    def attempt() -> T:
        with open(path, "rb") as file:
            try:
                archive = zipfile.ZipFile(file)
            except zipfile.BadZipFile as error:
                # zipfile puts the machine's errors in the same words as a file that is cut short.
                raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None
            return use(archive)

    try:
        return access.retrying(path, attempt)
    except ConfigError:
        raise
    except (OSError, *_UNPARSED) as error:
        raise ConfigError(f"{path} is not a whole .npz file ({error}). Save it again with numpy.savez.") from None
