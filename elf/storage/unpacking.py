"""The plain content of a file that may be remote or compressed, for reading in any order."""

import functools
import io
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from typing import IO, Any

from elf.errors import ConfigError
from elf.storage.datafiles import DataFile, RangeReader

CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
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
        content: Any = io.BufferedReader(self.file.reader(), _COPY_BYTES)
        if self._codec:
            import pyarrow  # It is slow to import.

            if not self.file.size:
                raise self._damaged("it has no bytes")
            content = pyarrow.CompressedInputStream(content, self._codec)
        with content:
            shutil.copyfileobj(content, target, _COPY_BYTES)

    def _damaged(self, cause: str) -> ConfigError:
        return ConfigError(
            f"{self} is cut short, damaged or not {self._codec} ({cause.strip()}). Copy it again, or remove it."
        )
