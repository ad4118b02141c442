"""The plain content of a file that may be remote or compressed, for reading in any order."""

import functools
import io
import lzma
import os
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Callable
from typing import IO, Any

from elf.errors import ConfigError
from elf.storage.datafiles import DataFile, RangeReader

CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
MEMBER_CODECS = CODECS | {".bz2": "bz2", ".lz4": "lz4", ".xz": "xz"}
"""How a member of a WebDataset shard may be compressed."""
_BUFFER_BYTES = 2**16
_COPY_BYTES = 2**23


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
