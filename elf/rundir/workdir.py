"""The directory of a live run: its lock, the writes that only the lock's holder may make, and the upload of logs."""

import contextlib
import datetime
import json
import struct
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from elf import cache_folder
from elf.cluster import distributed
from elf.cluster.signals import StopSignals
from elf.config import imports
from elf.config.syntax import dump_yaml
from elf.errors import ConfigError, RunError, warn
from elf.rundir.directory import RunDir, StepDirs, is_run
from elf.rundir.manifest import RunInfo
from elf.storage import access, files, locks, parts, paths

_SHARING_SECONDS = 10  # A network file system may take this long to show a new file.
_UPLOAD_SECONDS = 30
_EVENT_HEADER = struct.Struct("<QI")  # A TensorBoard event is its length and a checksum, its bytes, and a checksum.
_EVENT_FOOTER_BYTES = 4


class Workdir:
    """Every host makes one, and only the primary host writes.

    With one host, a new directory is made only by `claim`, so that a mistake in the config leaves nothing behind.
    """

    def __init__(self, workdir: paths.PathLike, signals: StopSignals, stack: contextlib.ExitStack) -> None:
        """`stack` releases the lock."""
        self._stack = stack
        self._lock: locks.Lock | None = None
        self._mirror: Mirror | None = None
        with distributed.barrier(signals):
            self.given = paths.parse(workdir)
            # Links are followed once, so that moving one cannot lead the run into another run's directory.
            self.rundir = RunDir(paths.follow_links(self.given))
            with self._writing():
                self._was_run = distributed.is_primary() and is_run(RunDir(self.given))
                if self._was_run or (distributed.is_primary() and distributed.is_multihost()):
                    self._take_lock()
        owner = distributed.broadcast(self._lock and self._lock.owner)
        with distributed.barrier(signals), self._writing():
            if not distributed.is_primary():
                self._check_shared(owner)

    @property
    def local(self) -> RunDir:
        """Where the small files are written. That is `rundir` itself, or a mirror that `push` uploads to it."""
        return self._mirror.local if self._mirror else self.rundir

    @property
    def scratch(self) -> Path:
        """A local folder that outlasts the process, for the files of other programs."""
        return cache_folder.user_cache() if self._mirror else self.given

    def claim(self) -> None:
        """Makes the directory ready to be written to."""
        with self._writing():
            if not self._lock:
                self._take_lock()
                if is_run(self.rundir):
                    raise ConfigError(f"another run has just used {self.rundir}. Run again to resume it.")
            self.check_owner()
            if self.rundir.checkpoints.steps():
                self.rundir.mark_saved()
            elif not self._was_run:  # `rm -r run/*` leaves the marker behind.
                self.rundir.saved_marker.unlink(missing_ok=True)
            if paths.can_append(self.rundir.path):
                parts.join(self.rundir.metrics_file)  # The run may have been copied from a bucket.
            else:
                self._mirror = self._stack.enter_context(contextlib.closing(Mirror(self.rundir, self.check_owner)))

    def write_config(self, config: Mapping[str, Any], task_info: Mapping[str, Any], *, replace: bool) -> None:
        """Writes the config and the task's info. Without `replace`, it writes only a file that is missing."""
        with self._writing():
            if replace or not self.rundir.task_file.exists():
                files.replace_text(self.local.task_file, json.dumps(task_info, indent=2) + "\n")
            if replace or not self.rundir.config_file.exists():
                files.replace_text(self.local.config_file, dump_yaml({**config, **imports.python_path()}))
        self.push()

    def keep_task_files(self, sources: Mapping[str, Path | bytes], *, replace: bool) -> None:
        """Copies files into the run, by their paths there. Without `replace`, it copies only those that are missing."""
        with self._writing():
            for name, source in sources.items():
                target = self.rundir.task_files / name
                if replace or not target.exists():
                    with files.atomic_write(target) as unfinished:
                        unfinished.write_bytes(source if isinstance(source, bytes) else source.read_bytes())

    def record_start(self, step: int, run: RunInfo, changes: Mapping[str, Any], groups: list[dict[str, Any]]) -> None:
        """Adds a line to the history. `changes` has [before, now] by key."""
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        record = {
            "step": step,
            "time": now,
            "changes": changes,
            "platform": run.platform,
            "version": run.version,
            "groups": groups,
            "config": run.config,
        }
        file = self.local.history_file
        with self._writing():
            before = file.read_text("utf-8", "replace") if file.exists() else ""
            files.replace_text(file, before + json.dumps(record) + "\n")
        self.push()

    def clear_after(self, step: int, damaged: Mapping[int, str]) -> None:
        """Clears the way for the saves after this step. `damaged` says what is wrong with each newer checkpoint."""
        with self._writing():
            self._set_bad_checkpoints_aside(damaged)
            _drop_after(self.rundir.snapshots, step, keeps_whole_ones=False)
            _drop_after(self.rundir.frozen, step, keeps_whole_ones=bool(damaged))  # A damaged one may be mended.

    def push(self) -> None:
        """Uploads what is new in the mirror, if there is one. Any thread may call it."""
        if self._mirror:
            self._mirror.push()

    def check_owner(self) -> None:
        """Raises if the directory has been deleted, or has become another run's."""
        if self._lock:
            self._lock.check()

    def check_before_logging(self) -> None:
        """Like `check_owner`, but it does not wait for a bucket, since a write to the mirror can harm no other run."""
        if self._lock and self._mirror:
            self._lock.check_last_seen()
        else:
            self.check_owner()

    def check_link(self) -> None:
        """Raises if the name that the run was given now leads to another directory."""
        if self._lock and (now := paths.follow_links(self.given)) != self.rundir.path:
            raise RunError(f"{self.given} now leads to {now}, so this run stops. Resume it in {self.rundir}.")

    def _set_bad_checkpoints_aside(self, damaged: Mapping[int, str]) -> None:
        checkpoints = self.rundir.checkpoints
        for step, cause in damaged.items():
            aside = checkpoints.at(step).set_aside("damaged")
            warn(f"the checkpoint of step {step} is damaged: {cause}. It is set aside as {aside}.")
        committed = set(map(checkpoints.at, checkpoints.steps()))
        for folder in checkpoints.begun():
            if folder not in committed:
                aside = folder.set_aside("unfinished")
                warn(f"the save of step {folder.step} did not finish. It is set aside as {aside}.")
        for folder in checkpoints.expired():
            if not folder.foreign_files():
                files.remove_tree(folder.path)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with access.accessing(self.rundir.path):
                yield
        except OSError as error:
            where = error.filename or self.rundir
            raise ConfigError(f"cannot write {where}: {error.strerror}. Fix that, and run again.") from None

    def _take_lock(self) -> None:
        lock = locks.take(self.rundir.lock_file, landmark=self.rundir.history_file)
        self._lock = self._stack.enter_context(contextlib.closing(lock))

    def _check_shared(self, owner: str) -> None:
        deadline = time.monotonic() + _SHARING_SECONDS
        while not locks.holder(self.rundir.lock_file).startswith(owner):
            if time.monotonic() > deadline:
                raise ConfigError(
                    f"{self.rundir} is not shared: {distributed.name()} cannot see what host 0 wrote there. "
                    "Use a gs:// or s3:// workdir, or a file system that all hosts mount."
                )
            time.sleep(0.2)
            for folder in (self.rundir.path.parent, self.rundir.path):
                list(folder.glob("*"))  # A listing makes NFS look again.


def _drop_after(folders: StepDirs, last_step: int, *, keeps_whole_ones: bool) -> None:
    """Removes what the run will make again. A folder that is not elf's at all is left as it is."""
    finished = set(map(folders.at, folders.steps()))
    for folder in folders.begun():
        if folder in finished and folder.step <= last_step:
            continue
        if keeps_whole_ones and folder in finished and folder.has_manifest():
            folder.set_aside("replaced")
        elif not folder.foreign_files():
            files.remove_tree(folder.path)
        elif folder.has_manifest():
            aside = folder.set_aside("replaced")
            warn(f"{folder} holds files that elf did not write, so it is set aside as {aside}.")


class Mirror:
    """The logs of a run in a bucket. They are written to a local folder, and a thread uploads what is new.

    An upload costs the same however long the run is, since the files that grow are sent in parts.
    """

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
