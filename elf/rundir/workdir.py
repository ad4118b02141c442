"""The directory of a live run: whether elf may write there, its lock, and the writes that only the holder makes."""

import contextlib
import datetime
import json
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from elf import cache_folder
from elf.cluster import distributed
from elf.cluster.signals import StopSignals
from elf.config import imports
from elf.config.syntax import dump_yaml
from elf.errors import ConfigError, RunError, listing, warn
from elf.rundir import records, upgrade
from elf.rundir.directory import RunDir, StepDir, StepDirs
from elf.rundir.manifest import RunInfo
from elf.storage import access, files, locks, mirror, paths

_SHARING_SECONDS = 10  # A network file system may take this long to show a new file.
_HISTORY_KEYS = {"step", "time", "changes", "platform"}
_MANIFEST_KEYS = {"format", "arrays", "sha256"}


class Workdir:
    """Every host makes one, and only the primary host writes.

    With one host, a new directory is made only by `claim`, so that a mistake in the config leaves nothing behind.
    """

    def __init__(self, workdir: paths.PathLike, signals: StopSignals, stack: contextlib.ExitStack) -> None:
        """`stack` releases the lock."""
        self._stack = stack
        self._lock: locks.Lock | None = None
        self._mirror: mirror.Mirror | None = None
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
        return RunDir(self._mirror.folder) if self._mirror else self.rundir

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
                mirror.join_parts(self.rundir.metrics_file)  # The run may have been copied from a bucket.
            else:
                self._open_mirror()

    def write_config(self, config: Mapping[str, Any], task_info: Mapping[str, Any], *, replace: bool) -> None:
        """Writes the config and the task's info. Without `replace`, it writes only a file that is missing."""
        with self._writing():
            if replace or not self.rundir.task_file.exists():
                files.replace(self.local.task_file, json.dumps(task_info, indent=2) + "\n")
            if replace or not self.rundir.config_file.exists():
                files.replace(self.local.config_file, dump_yaml({**config, **imports.python_path()}))
        self.push()

    def keep_task_files(self, sources: Mapping[str, Path | bytes], *, replace: bool) -> None:
        """Copies files into the run, by their paths there. Without `replace`, it copies only those that are missing."""
        with self._writing():
            for name, source in sources.items():
                target = self.rundir.task_files / name
                if replace or not target.exists():
                    files.replace(target, source if isinstance(source, bytes) else source.read_bytes())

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
            files.replace(file, before + json.dumps(record) + "\n")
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

    def _open_mirror(self) -> None:
        rundir = self.rundir
        continued = [file.name for file in (rundir.history_file, rundir.skipped_file, rundir.wandb_id_file)]
        self._mirror = mirror.Mirror(rundir.path, rundir.metrics_file.name, continued, self.check_owner)
        self._stack.callback(self._mirror.close)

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


def is_run(rundir: RunDir) -> bool:
    """Returns whether elf has trained in this directory. It is an error if the directory cannot become a run."""
    _check_writable(rundir.path)
    has_trained = access.retrying_any_error(rundir.path, lambda: bool(_starts(rundir)) or _has_manifest(rundir))
    if not has_trained and (in_the_way := _files_in_the_way(rundir)):
        raise ConfigError(
            f"{rundir} is not a run of elf's, and its {listing(in_the_way)} would be written over. "
            "Choose another workdir."
        )
    _check_step_folders(rundir.checkpoints)
    _check_step_folders(rundir.snapshots)
    _check_link(rundir.frozen.path)
    return has_trained


def check_never_saved(rundir: RunDir) -> None:
    """Refuses to start over in a run whose checkpoints have been moved away, since that would wipe its logs."""
    starts = _starts(rundir)
    if starts and (rundir.saved_marker.exists() or upgrade.may_have_saved(starts[0], rundir.metrics_file)):
        raise ConfigError(
            f"the run in {rundir} has saved before, but {rundir.checkpoints.path} holds no checkpoint now. "
            "Nothing was changed. Put the checkpoints back. To start over, use a new workdir or delete this one."
        )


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


def _check_writable(path: Path) -> None:
    existing = paths.nearest_existing(path)
    if existing is None:
        return
    _check_link(existing)
    if not existing.is_dir():
        raise ConfigError(f"{existing} is not a directory. Choose another workdir.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise ConfigError(f"there is no permission to write in {existing}. Choose another workdir.")


def _check_link(path: Path) -> None:
    if paths.is_broken_link(path):
        raise ConfigError(
            f"{path} is a link to {os.readlink(path)}, which is not there. Nothing was changed. "
            "Mount it or put it back, and run again."
        )


def _check_step_folders(folders: StepDirs) -> None:
    """Refuses a folder that is named like a step but is somebody else's."""

    def check() -> None:
        for folder in folders.numbered():
            if not folder.has_manifest() and folder.foreign_files():
                raise ConfigError(
                    f"{folder} is named like a step of the run, but elf did not write it. Move it elsewhere."
                )

    _check_link(folders.path)
    access.retrying_any_error(folders.path, check)


def _starts(rundir: RunDir) -> list[records.Record]:
    """Returns the lines of the history that elf wrote. The file may be another program's, so others get no warning."""
    try:
        lines = rundir.history_file.read_bytes().splitlines()
    except (FileNotFoundError, IsADirectoryError):
        return []
    return [record for record in map(records.parse, lines) if record and record.keys() >= _HISTORY_KEYS]


def _has_manifest(rundir: RunDir) -> bool:
    """Returns whether any folder of checkpoints, even one that was set aside, has a manifest that elf wrote."""
    candidates = (StepDir(path).manifest_file for path in rundir.checkpoints.path.glob("*"))
    contents = (records.parse(file.read_bytes()) or {} for file in candidates if file.exists())
    return any(content.keys() >= _MANIFEST_KEYS for content in contents)


def _files_in_the_way(rundir: RunDir) -> list[str]:
    """Returns the entries of a directory that a run there would write over."""
    in_the_way = [file for file in rundir.plain_files() if file.exists() or os.path.islink(file)]
    if rundir.checkpoints.path.exists():
        in_the_way.append(rundir.checkpoints.path)
    in_the_way += [entry for entry in rundir.snapshots.path.glob("*") if entry.name.isdecimal()]
    in_the_way += [entry for entry in rundir.samples.glob("*") if records.is_sample_name(entry.name)]
    if locks.is_foreign(rundir.lock_file):
        in_the_way.append(rundir.lock_file)
    return [entry.relative_to(rundir.path).as_posix() for entry in in_the_way]
