"""A growing file of lines in a bucket, where a file can only be replaced and not appended to.

Once it is large, new lines go to small files in a folder beside it, each named after the byte at which it starts.
A part replaces everything from that byte on. `join` makes one file of them again.
"""

import io
import mmap
from pathlib import Path
from typing import BinaryIO

from elf.storage import files
from elf.storage.access import in_parallel

PART_BYTES = 32 * 2**10
"""An upload sends again at most this much, and one line, of what the bucket already has."""
_JOINED = "joined"


def opened(path: Path) -> BinaryIO:
    """Opens the whole file for reading, whether or not it has parts. A copy of a bucket's folder may have them too."""
    if not _starts(path):
        return files.local_copy(path).open("rb")
    return io.BytesIO(_read(path))


def join(path: Path) -> None:
    """Puts any parts into the file itself. A kill at any moment leaves the content as it was."""
    if _starts(path):
        with files.atomic_write(path) as whole:
            whole.write_bytes(_read(path))
        _remove_parts(path)
    _finish_removal(path)


class Uploader:
    """Keeps a file in a bucket equal to a local one, which may grow and may rewrite its last line.

    The local file may also be cut short, if `read_changes` is called before it grows again.
    """

    def __init__(self, local: Path, remote: Path) -> None:
        """It starts by downloading the file."""
        self._local = local
        self._remote = remote
        _finish_removal(remote)
        self._starts = _starts(remote)
        if remote.exists():
            local.write_bytes(_read(remote))
        self._size = local.stat().st_size if local.exists() else 0
        self._start = self._fresh_start(self._size)
        """The byte at which the next upload starts."""

    def read_changes(self) -> bytes:
        """Returns the whole lines that `upload` is to send."""
        size = self._local.stat().st_size
        if size < self._size:
            self._start = self._fresh_start(size)
        self._size = size
        with self._local.open("rb") as file:
            file.seek(self._start)
            data = file.read()
        return data[: data.rfind(b"\n") + 1]

    def upload(self, data: bytes) -> None:
        while self._starts and self._starts[-1] > self._start:
            _part(self._remote, self._starts[-1]).unlink()
            self._starts.pop()
        if self._start and self._start not in self._starts:
            self._starts.append(self._start)
        target = _part(self._remote, self._start) if self._start else self._remote
        target.parent.mkdir(exist_ok=True)
        target.write_bytes(data)
        if len(data) > PART_BYTES:  # The next part repeats the last line, which may still change.
            self._start += data.rfind(b"\n", 0, -1) + 1

    def finish(self) -> None:
        """Leaves one whole file in the bucket. All changes must have been uploaded."""
        if self._starts:
            self._remote.write_bytes(self._local.read_bytes())
            _remove_parts(self._remote)
            self._starts = []

    def _fresh_start(self, size: int) -> int:
        """Returns where uploads start for a local file of this size: at 0 if it is small, or else at its last line."""
        if size <= PART_BYTES:
            return 0
        with self._local.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            return text.rfind(b"\n", 0, len(text) - 1) + 1


def _folder(path: Path) -> Path:
    return path.with_name(f"{path.name}.parts")


def _part(path: Path, start: int) -> Path:
    return _folder(path) / f"{start:012}"


def _starts(path: Path) -> list[int]:
    names = [entry.name for entry in files.children(_folder(path))]
    return [] if _JOINED in names else sorted(int(name) for name in names if name.isdecimal())


def _remove_parts(path: Path) -> None:
    """Some of the parts without the others would cut the file short, so a marker first sets all of them aside."""
    (_folder(path) / _JOINED).write_bytes(b"")
    _finish_removal(path)


def _finish_removal(path: Path) -> None:
    marker = _folder(path) / _JOINED
    if marker.exists():
        in_parallel(lambda part: part.unlink(), [part for part in files.children(marker.parent) if part != marker])
        files.remove_tree(marker.parent)


def _read(path: Path) -> bytes:
    """Returns the file with its parts. They are read first: if a live run joins them meanwhile, the file has all."""
    starts = _starts(path)
    contents = in_parallel(_content, [_part(path, start) for start in starts])
    whole = bytearray(_content(path) or b"")
    if None in contents:
        return bytes(whole)
    for start, content in zip(starts, contents, strict=True):
        if content is not None and start <= len(whole):
            whole[start:] = content
    return bytes(whole)


def _content(file: Path) -> bytes | None:
    try:
        return file.read_bytes()
    except FileNotFoundError:
        return None
