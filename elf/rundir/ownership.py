"""Whether a directory is a run of elf's, and whether all of that run is there. Nothing here writes."""

import os
from pathlib import Path

from elf.errors import ConfigError, listing
from elf.rundir import manifest, records, samples
from elf.rundir.directory import RunDir, StepDirs
from elf.storage import locks, paths, retries

_HISTORY_KEYS = {"step", "time", "changes", "platform"}


def is_run(rundir: RunDir) -> bool:
    """Returns whether elf has trained in this directory. It is an error if the directory cannot become a run."""
    _check_writable(rundir.path)
    has_trained = retries.retrying_any_error(rundir.path, lambda: bool(_starts(rundir)) or _has_manifest(rundir))
    if not has_trained and (in_the_way := _files_in_the_way(rundir)):
        raise ConfigError(
            f"{rundir} is not a run of elf's, and its {listing(in_the_way)} would be written over. "
            "Choose another workdir."
        )
    _check_step_folders(rundir.checkpoints)
    _check_step_folders(rundir.snapshots)
    _check_link(rundir.frozen.path)
    return has_trained


def check_never_saved(rundir: RunDir, save_interval: int | None) -> None:
    """Refuses to start over in a run whose checkpoints have been moved away, since that would wipe its logs."""
    starts = _starts(rundir)
    if not starts:
        return
    is_from_0_1 = "version" not in starts[0]
    if rundir.saved_marker.exists() or (is_from_0_1 and _must_have_saved(rundir, starts, save_interval)):
        raise ConfigError(
            f"the run in {rundir} has saved before, but {rundir.checkpoints.path} holds no checkpoint now. "
            "Nothing was changed. Put the checkpoints back. To start over, use a new workdir or delete this one."
        )


def _must_have_saved(rundir: RunDir, starts: list[records.Record], save_interval: int | None) -> bool:
    """elf 0.1 left no mark of a save, so the evidence is a resume, a finished process, or a long log."""
    first_step = starts[0]["step"]
    if any(start["step"] != first_step for start in starts) or rundir.has_report():
        return True
    logged = max((record["step"] for record in records.read(rundir.metrics_file)), default=0)
    # The loop waits for one save to commit before it begins the next.
    return bool(save_interval and logged > first_step + 2 * save_interval)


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
    retries.retrying_any_error(folders.path, check)


def _starts(rundir: RunDir) -> list[records.Record]:
    """Returns the lines of the history that elf wrote. The file may be another program's, so others get no warning."""
    try:
        lines = rundir.history_file.read_bytes().splitlines()
    except (FileNotFoundError, IsADirectoryError):
        return []
    return [record for record in map(records.parse, lines) if record and record.keys() >= _HISTORY_KEYS]


def _has_manifest(rundir: RunDir) -> bool:
    return any(manifest.is_manifest(file.read_bytes()) for file in rundir.checkpoints.manifest_files())


def _files_in_the_way(rundir: RunDir) -> list[str]:
    """Returns the entries of a directory that a run there would write over."""
    in_the_way = [file for file in rundir.plain_files() if file.exists() or os.path.islink(file)]
    if rundir.checkpoints.path.exists():
        in_the_way.append(rundir.checkpoints.path)
    in_the_way += [entry for entry in rundir.snapshots.path.glob("*") if entry.name.isdecimal()]
    in_the_way += [entry for entry in rundir.samples.glob("*") if samples.is_sample_name(entry.name)]
    if locks.is_foreign(rundir.lock_file):
        in_the_way.append(rundir.lock_file)
    return [entry.relative_to(rundir.path).as_posix() for entry in in_the_way]
