"""`.npz` files: one array a field."""

import zipfile
import zlib
from pathlib import Path, PurePosixPath

import numpy as np

from elf.data.source import Columns, Source
from elf.errors import ConfigError


def identity(path: Path) -> object:
    """The archive's own checksums, which follow its content and not its date."""
    with _open(path) as archive:
        return [(member.filename, member.CRC, member.file_size) for member in archive.infolist()]


def read(path: Path) -> Source:
    columns = {}
    with _open(path) as archive:
        for name in archive.namelist():
            if name.endswith(".npy") and not PurePosixPath(name).name.startswith("._"):
                try:
                    array = np.lib.format.read_array(archive.open(name), allow_pickle=False)
                except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
                    pickled = "allow_pickle" in str(error)
                    why = "it holds Python objects. Save it as one array of numbers" if pickled else error
                    raise ConfigError(f"cannot read {name[:-4]!r} in {path}: {why}.") from None
                columns[name[:-4]] = array.astype(array.dtype.newbyteorder("="), copy=False)
    return Columns(columns)


def _open(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except (OSError, zipfile.BadZipFile) as error:
        raise ConfigError(f"{path} is not a whole .npz file ({error}). Save it again with numpy.savez.") from None
