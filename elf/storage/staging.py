"""Brings a remote or compressed file to this machine, for a reader that needs plain bytes on a disk.

A `Copy` is kept in elf's cache, where the processes of one machine share it. What is `Unpacked` is temporary.
"""

import functools
import hashlib
import io
import lzma
import os
import re
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import IO, Any

from elf.cache_folder import user_cache
from elf.errors import ConfigError
from elf.storage import datafiles
from elf.storage.access import accessing, in_parallel
from elf.storage.datafiles import DataFile, RangeReader
from elf.storage.locks import exclusive
from elf.storage.paths import is_remote

CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
MEMBER_CODECS = CODECS | {".bz2": "bz2", ".lz4": "lz4", ".xz": "xz"}
"""How a member of a WebDataset shard may be compressed."""
_BUFFER_BYTES = 2**16
_COPY_BYTES = 2**23
_SECOND_NS = 10**9


class Copy:
    """The local copy of a remote file or folder. Nothing is downloaded before `fetch`."""

    def __init__(self, address: str, files: Mapping[str, DataFile]) -> None:
        """`files` are those below the address, by their relative names. A lone file has the empty name."""
        self.path = _location(address)
        self._address = address
        self._files = {self.path / name: file for name, file in files.items() if ".." not in name.split("/")}

    @functools.cached_property
    def files(self) -> list[Path]:
        """Where each file is kept once it has been fetched."""
        return sorted(self._files)

    def identity(self, file: Path) -> tuple[str, str]:
        """Returns a value that changes whenever the file does, and that is the same on every machine."""
        return self._files[file].address, self._files[file].version

    def fetch(self, files: Iterable[Path] | None = None) -> Path:
        """Brings these files up to date, or by default all of them, and returns the copy's path."""
        with accessing(self._address), exclusive(self.path.with_name(f".{self.path.name}.lock")):
            for file in (self.path, *self.path.rglob("*")):
                if file.is_file() and file not in self._files:
                    file.unlink()
            stale = [file for file in (self.files if files is None else files) if not self._is_current(file)]
            size = sum(self._files[file].size for file in stale)
            if size > shutil.disk_usage(self.path.parent).free:
                raise ConfigError(
                    f"{self._address} needs {size / 2**30:.1f} GiB in {self.path.parent}. Mount it, and give that path."
                )
            in_parallel(self._download, stale)
        return self.path

    def _is_current(self, file: Path) -> bool:
        expected = self._files[file].size, self._time(file)
        return file.is_file() and (file.stat().st_size, file.stat().st_mtime_ns) == expected

    def _download(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        self._files[file].download(file)
        date = self._time(file)
        os.utime(file, ns=(date, date))  # This is last, so that half a download is never current.

    def _time(self, file: Path) -> int:
        """Returns the date that marks a current copy. It stands for the version, in whole seconds of any disk."""
        digest = hashlib.sha256(self._files[file].version.encode()).digest()
        return int.from_bytes(digest[:4]) % 2**30 * _SECOND_NS


def plan(path: Any) -> Copy | None:
    """Returns the copy that reading this path would need, or None if the path is local."""
    if not is_remote(path):
        return None
    with accessing(path):
        found = path.find()
    files = {
        "/".join(file.parts[len(path.parts) :]): datafiles.at(file, stored.size, stored.version)
        for file, stored in found.items()
    }
    return Copy(os.fspath(path), files)


def _location(address: str) -> Path:
    """Returns where the local copy is kept. That is always inside elf's cache, since files are deleted there."""
    if is_remote(address):
        return user_cache().joinpath(*re.split(":?/+", address, maxsplit=1))
    return user_cache() / "fsspec" / hashlib.sha256(os.fsencode(address)).hexdigest()[:16] / "copy"


class Unpacked:
    """It opens like a path. A file that is not plain and local goes to a temporary one, when it is first opened."""

    def __init__(self, file: DataFile) -> None:
        self.file = file
        self._codec = CODECS.get(os.path.splitext(file.name)[1].lower())

    def __str__(self) -> str:
        return str(self.file)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.file,)

    @property
    def size(self) -> int:
        return self.file.size if self._is_plain else self._temporary[1]

    def open(self, mode: str = "r", *, encoding: str | None = None, errors: str | None = None) -> Any:
        raw = self.file.reader() if self._is_plain else RangeReader(*self._temporary)
        binary = io.BufferedReader(raw, _BUFFER_BYTES)
        return binary if "b" in mode else io.TextIOWrapper(binary, encoding, errors)

    @property
    def _is_plain(self) -> bool:
        return self.file.is_local and not self._codec

    @functools.cached_property
    def _temporary(self) -> tuple[Callable[[int, int], bytes], int]:
        """A function that reads the temporary file, and its size. The file has no name, so a kill leaves nothing."""
        temporary = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, temporary.close)
        try:
            self._copy_to(temporary)
            temporary.flush()
        except OSError as error:
            if error.errno is None:  # Arrow's own errors are about the content.
                raise self._damaged(str(error)) from None
            problem = f"cannot unpack {self} into {tempfile.gettempdir()}: {error.strerror}."
            raise ConfigError(f"{problem} For another folder, set $TMPDIR.") from None

        def read(start: int, stop: int) -> bytes:
            return os.pread(temporary.fileno(), max(stop - start, 0), start)

        return read, temporary.tell()

    def _copy_to(self, target: IO[bytes]) -> None:
        if not self._codec:
            shutil.copyfileobj(self.file.reader(), target, _COPY_BYTES)
        elif not self.file.size:
            raise self._damaged("it has no bytes")
        else:
            unpack(lambda: io.BufferedReader(self.file.reader(), _COPY_BYTES), self._codec, target, str(self))

    def _damaged(self, cause: str) -> ConfigError:
        return ConfigError(
            f"{self} is cut short, damaged or not {self._codec} ({cause.strip()}). Copy it again, or remove it."
        )


def unpack(open_packed: Callable[[], IO[bytes]], codec: str, target: IO[bytes], name: str) -> None:
    """Writes the plain content to `target`. Damage raises an OSError without an errno."""
    import pyarrow  # It is slow to import.

    packed = open_packed()
    try:
        with lzma.open(packed) if codec == "xz" else pyarrow.CompressedInputStream(packed, codec) as content:
            shutil.copyfileobj(content, target, _COPY_BYTES)
    except (lzma.LZMAError, EOFError) as error:
        raise OSError(str(error)) from None
    except OSError as error:
        if "requires too much memory" not in str(error):
            raise
        target.seek(0)
        _unpack_long_window(open_packed(), target, name)


def _unpack_long_window(packed: IO[bytes], target: IO[bytes], name: str) -> None:
    """Unpacks what `zstd --long=31` wrote. Arrow takes windows of up to 128 MiB, and has no option for larger ones."""
    program = shutil.which("zstd")
    if not program:
        raise ConfigError(
            f"{name} was compressed with a window of over 128 MiB (zstd --long), which only the program zstd can "
            "unpack. Install that, or compress the file again without --long."
        )
    with packed, tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(packed, copy, _COPY_BYTES)
        copy.seek(0)
        command = [program, "--decompress", "--long=31", "--stdout"]
        with subprocess.Popen(command, stdin=copy, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            assert process.stdout
            shutil.copyfileobj(process.stdout, target, _COPY_BYTES)
            _, complaint = process.communicate()
    if process.returncode:
        raise OSError(complaint.decode(errors="replace"))
