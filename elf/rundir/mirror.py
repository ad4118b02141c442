"""The logs of a run in a bucket. They are written to a local folder, and a thread uploads what is new."""

import contextlib
import struct
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from elf.errors import RunError
from elf.rundir.directory import RunDir
from elf.storage import parts

_UPLOAD_SECONDS = 30
_EVENT_HEADER = struct.Struct("<QI")  # A TensorBoard event is its length and a checksum, its bytes, and a checksum.
_EVENT_FOOTER_BYTES = 4


class Mirror:
    """An upload costs the same however long the run is, since the files that grow are sent in parts."""

    def __init__(self, remote: RunDir, check_owner: Callable[[], None]) -> None:
        """`check_owner` raises if the directory in the bucket is no longer this run's."""
        self._remote = remote
        self._check_owner = check_owner
        self._temporary = tempfile.TemporaryDirectory(prefix="elf-")
        self.local = RunDir(Path(self._temporary.name))
        for file in (remote.history_file, remote.skipped_file, remote.wandb_id_file):
            if file.exists():
                (self.local.path / file.name).write_bytes(file.read_bytes())
        self._metrics = parts.Uploader(self.local.metrics_file, remote.metrics_file)
        self._event_starts: dict[Path, int] = {}
        """For each file of events, the byte at which its next upload starts."""
        self._uploaded = self._stamps()
        self._pushing = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._keep_pushing, name="elf-mirror", daemon=True).start()

    def push(self) -> None:
        """The metrics are read first and sent last, since a resume keeps the events of the steps that they have."""
        with self._pushing:
            metrics_file = self.local.metrics_file
            changed = {file: stamp for file, stamp in self._stamps().items() if self._uploaded.get(file) != stamp}
            if not changed:
                return
            new_metrics = self._metrics.read_changes() if metrics_file in changed else None
            self._check_owner()
            try:
                for file in self._stamps().keys() - {metrics_file}:
                    self._upload_if_changed(file)
                if new_metrics is not None:
                    self._metrics.upload(new_metrics)
                    self._uploaded[metrics_file] = changed[metrics_file]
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
                self._metrics.finish()

    def _keep_pushing(self) -> None:
        while not self._closed.wait(_UPLOAD_SECONDS):
            with contextlib.suppress(RunError):  # The next save tries again, and stops the run if it fails.
                self.push()

    def _stamps(self) -> dict[Path, tuple[int, int]]:
        return {file: _stamp(file) for file in self.local.path.rglob("[!.]*") if file.is_file()}

    def _upload_if_changed(self, file: Path) -> None:
        stamp = _stamp(file)
        if self._uploaded.get(file) == stamp:
            return
        target = self._remote.path / file.relative_to(self.local.path).as_posix()
        if "tfevents" in file.name:
            self._upload_events(file, target)
        else:
            target.write_bytes(file.read_bytes())
        self._uploaded[file] = stamp

    def _upload_events(self, file: Path, target: Path) -> None:
        """TensorBoard reads a folder's files in the order of their names, so each part is simply another file."""
        start = self._event_starts.get(file, 0)
        with file.open("rb") as events:
            events.seek(start)
            data = _whole_events(events.read())
        (target.with_name(f"{target.name}.{start:012}") if start else target).write_bytes(data)
        if len(data) > parts.PART_BYTES:
            self._event_starts[file] = start + len(data)


def _stamp(file: Path) -> tuple[int, int]:
    stat = file.stat()
    return stat.st_size, stat.st_mtime_ns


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
