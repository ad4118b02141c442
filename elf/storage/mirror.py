"""The logs of a run in a bucket, where a file can only be replaced and not appended to.

They are written to a local folder, and a thread uploads what is new. An upload costs the same however long the run
is, since a file that grows is sent in parts. Once a file of lines is large, new lines go to small files in a folder
beside it, each named after the byte at which it starts. A part replaces everything from that byte on.
"""

import contextlib
import io
import mmap
import struct
import tempfile
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

from elf.errors import RunError
from elf.storage import files
from elf.storage.access import in_parallel

_PART_BYTES = 32 * 2**10
"""An upload sends again at most this much, and one line, of what the bucket already has."""
_JOINED = "joined"
_UPLOAD_SECONDS = 30
_EVENT_HEADER = struct.Struct("<QI")  # A TensorBoard event is its length and a checksum, its bytes, and a checksum.
_EVENT_FOOTER_BYTES = 4


class Mirror:
    """A local `folder` whose files are uploaded to the `remote` one."""

    def __init__(self, remote: Path, log: str, continued: Iterable[str], check_owner: Callable[[], None]) -> None:
        """`log` names the long file of lines, and `continued` the small files that a resume needs too.

        `check_owner` raises if the folder in the bucket is no longer this run's.
        """
        self._remote = remote
        self._check_owner = check_owner
        self._temporary = tempfile.TemporaryDirectory(prefix="elf-")
        self.folder = Path(self._temporary.name)
        for name in continued:
            if (remote / name).exists():
                (self.folder / name).write_bytes((remote / name).read_bytes())
        self._log_file = self.folder / log
        self._log = Uploader(self._log_file, remote / log)
        self._event_starts: dict[Path, int] = {}
        """For each file of events, the byte at which its next upload starts."""
        self._uploaded: dict[Path, tuple[int, int]] = {}
        self._uploaded |= self._changed()  # These files have just been downloaded.
        self._pushing = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._keep_pushing, name="elf-mirror", daemon=True).start()

    def push(self) -> None:
        """Uploads what is new. Any thread may call it.

        The log is read first and sent last, since a resume keeps the events of the steps that the log has.
        """
        with self._pushing:
            changed = self._changed()
            if not changed:
                return
            new_lines = self._log.read_changes() if self._log_file in changed else None
            self._check_owner()
            try:
                for file, stamp in self._changed().items():
                    if file != self._log_file:
                        self._upload(file)
                        self._uploaded[file] = stamp
                if new_lines is not None:
                    self._log.upload(new_lines)
                    self._uploaded[self._log_file] = changed[self._log_file]
            except Exception as error:  # The buckets' clients raise every kind.
                raise RunError(
                    f"Cannot write the logs in {self._remote}: {error}. Fix that, and run again to resume."
                ) from None

    def close(self) -> None:
        self._closed.set()
        with self._temporary:
            self.push()
            with self._pushing, contextlib.suppress(Exception):  # The parts then stay, and they hold every record.
                self._check_owner()
                self._log.finish()

    def _keep_pushing(self) -> None:
        while not self._closed.wait(_UPLOAD_SECONDS):
            with contextlib.suppress(RunError):  # The next save tries again, and stops the run if it fails.
                self.push()

    def _changed(self) -> dict[Path, tuple[int, int]]:
        """Returns the size and the time of each file that has changed since its upload."""
        # A file that is being replaced is in a hidden folder.
        files_and_folders = [*self.folder.glob("[!.]*"), *self.folder.glob("[!.]*/**/[!.]*")]
        stats = {file: file.stat() for file in files_and_folders if file.is_file()}
        stamps = {file: (stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()}
        return {file: stamp for file, stamp in stamps.items() if self._uploaded.get(file) != stamp}

    def _upload(self, file: Path) -> None:
        target = self._remote / file.relative_to(self.folder).as_posix()
        if "tfevents" in file.name:
            self._upload_events(file, target)
        else:
            target.write_bytes(file.read_bytes())

    def _upload_events(self, file: Path, target: Path) -> None:
        """TensorBoard reads a folder's files in the order of their names, so each part is simply another file."""
        start = self._event_starts.get(file, 0)
        with file.open("rb") as events:
            events.seek(start)
            data = _whole_events(events.read())
        (target.with_name(f"{target.name}.{start:012}") if start else target).write_bytes(data)
        if len(data) > _PART_BYTES:
            self._event_starts[file] = start + len(data)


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
        if len(data) > _PART_BYTES:  # The next part repeats the last line, which may still change.
            self._start += data.rfind(b"\n", 0, -1) + 1

    def finish(self) -> None:
        """Leaves one whole file in the bucket. All changes must have been uploaded."""
        if self._starts:
            self._remote.write_bytes(self._local.read_bytes())
            _remove_parts(self._remote)
            self._starts = []

    def _fresh_start(self, size: int) -> int:
        """Returns where uploads start for a local file of this size: at 0 if it is small, or else at its last line."""
        if size <= _PART_BYTES:
            return 0
        with self._local.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            return text.rfind(b"\n", 0, len(text) - 1) + 1


def open_whole(path: Path) -> BinaryIO:
    """Opens the whole file for reading, whether or not it has parts. A copy of a bucket's folder may have them too."""
    if not _starts(path):
        return files.local_copy(path).open("rb")
    return io.BytesIO(_read(path))


def join_parts(path: Path) -> None:
    """Puts any parts into the file itself. A kill at any moment leaves the content as it was."""
    if _starts(path):
        files.replace(path, _read(path))
        _remove_parts(path)
    _finish_removal(path)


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


def _whole_events(data: bytes) -> bytes:
    """Leaves out an event that is still being written."""
    end = 0
    while end + _EVENT_HEADER.size <= len(data):
        length, _ = _EVENT_HEADER.unpack_from(data, end)
        next_end = end + _EVENT_HEADER.size + length + _EVENT_FOOTER_BYTES
        if next_end > len(data):
            break
        end = next_end
    return data[:end]
