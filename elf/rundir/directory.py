"""The layout of a run's directory, and whether a directory is a run of elf's. docs/run-directory.md lists the files.

No other file spells out a name in it. Nothing here takes the lock or runs any of the run's code, so the run may be
live or somebody else's.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from elf.config import layers
from elf.errors import ConfigError, listing, suggest, warn
from elf.pictures import Picture
from elf.rundir import records, upgrade
from elf.storage import access, files, locks, paths

SWEEP_DEFINITION = "sweep.json"
"""A folder with this file holds a sweep, and is not a run itself."""


REPORT_HEAD = """\
<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">"""
"""Every report starts with this, which is how elf knows its own."""

_STEP = "0|[1-9][0-9]*"
_UNFINISHED_SUFFIX = ".orbax-checkpoint-tmp"
_EXPIRED_SUFFIX = ".expired"
_COMMIT_MARKER = "commit_success.txt"
_SCORES = "scores.json"
_CHECKPOINT_PARTS = {"arrays", "manifest", "_CHECKPOINT_METADATA", _COMMIT_MARKER, _SCORES}
_CLUTTER = {".DS_Store", "Thumbs.db", "desktop.ini"}
_HISTORY_KEYS = {"step", "time", "changes", "platform"}
_MANIFEST_KEYS = {"format", "arrays", "sha256"}


@dataclasses.dataclass(frozen=True)
class StepDir:
    """The folder of one checkpoint, of one snapshot for the post-hoc EMA, or of a run's frozen parameters."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def step(self) -> int:
        return int(self.path.stem)

    @property
    def rundir(self) -> "RunDir":
        return RunDir(self.path.parents[1])

    @property
    def arrays(self) -> Path:
        return self.path / "arrays"

    @property
    def manifest_file(self) -> Path:
        return self.path / "manifest" / "metadata"

    @property
    def scores_file(self) -> Path:
        return self.path / _SCORES

    def while_saving(self) -> "StepDir":
        """Returns the folder that Orbax fills. On a disk it gets this one's name only once it is complete."""
        return StepDir(files.before_commit(self.path, _UNFINISHED_SUFFIX))

    def has_manifest(self) -> bool:
        return self.manifest_file.parent.exists()

    def foreign_files(self) -> list[Path]:
        """Returns the entries that elf did not write."""
        if self.path.exists() and not self.path.is_dir():
            return [self.path]
        entries = (entry for entry in files.children(self.path) if entry.name not in _CLUTTER)
        return [entry for entry in entries if entry.name.removesuffix(_UNFINISHED_SUFFIX) not in _CHECKPOINT_PARTS]

    def remove(self) -> None:
        """Removes the folder, in such a way that a kill leaves no part of it that counts as a checkpoint."""
        files.remove_committed(self.path, _COMMIT_MARKER, _EXPIRED_SUFFIX)

    def set_aside(self, label: str) -> Path:
        """Renames the folder to one such as `12.damaged`, which is no step's, and returns that."""
        target = self.path.with_suffix(f".{label}")
        number = 1
        while target.exists():
            number += 1
            target = self.path.with_suffix(f".{label}-{number}")
        self.path.rename(target)
        return target


@dataclasses.dataclass(frozen=True)
class StepDirs:
    """A folder with one folder inside it for each saved step."""

    path: Path

    def at(self, step: int) -> StepDir:
        return StepDir(self.path / str(step))

    def steps(self) -> list[int]:
        """Returns the steps whose save has finished, oldest first."""

        def committed() -> list[int]:
            return sorted(folder.step for folder in self.numbered() if files.is_committed(folder.path, _COMMIT_MARKER))

        return access.retrying_any_error(self.path, committed)

    def numbered(self) -> list[StepDir]:
        """Returns the entries that are named like a step."""
        return self._matching(_STEP)

    def begun(self) -> list[StepDir]:
        """Returns the folder of every save, whether or not it has finished."""
        return self._matching(f"({_STEP})({_UNFINISHED_SUFFIX})?")

    def expired(self) -> list[StepDir]:
        """Returns the folders whose removal did not finish."""
        return self._matching(f"({_STEP}){_EXPIRED_SUFFIX}")

    def _matching(self, pattern: str) -> list[StepDir]:
        return [StepDir(path) for path in files.children(self.path) if re.fullmatch(pattern, path.name)]


class RunDir:
    """The files of one run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "config.yaml"
        self.task_file = path / "task.json"
        self.history_file = path / "history.jsonl"
        """It has a line for each start. The first one marks the directory as a run's."""
        self.metrics_file = path / "metrics.jsonl"
        self.skipped_file = path / "skipped.jsonl"
        """It has a line for each step that the guard has skipped, with the reason."""
        self.report_file = path / "report.html"
        self.wandb_id_file = path / "wandb-id"
        self.cache_id_file = path / "cache-id"
        """It names the run in the data cache, if the task has no `cache_key`."""
        self.lock_file = path / ".lock"
        self.saved_marker = path / ".saved"
        """This empty file says that the run has had a checkpoint. It stays behind if the checkpoints are moved."""
        self.restarts_file = path / ".restarts.json"
        """It says how far the run was at the last restarts that a launcher made."""
        self.checkpoints = StepDirs(path / "checkpoints")
        self.snapshots = StepDirs(path / "posthoc")
        self.frozen = StepDirs(path / "frozen")
        """It holds the frozen parameters, under the step of the first checkpoint that needed them."""
        self.task_files = path / "pretrained"
        """It holds the small files of a pretrained model, so that the run needs neither the hub nor that folder."""
        self.samples = path / "samples"
        self.images = path / "images"
        """It holds the images among the metrics."""
        self.evaluations = path / "evaluations"
        self.tensorboard = path / "tensorboard"

    def __str__(self) -> str:
        return str(self.path)

    @classmethod
    def open(cls, workdir: paths.PathLike) -> Self:
        """Returns the run that a user has named, or raises a ConfigError if there is none."""
        rundir = cls(paths.parse(workdir))
        with access.accessing(rundir.path):
            if not rundir.config_file.exists():
                if (rundir.path / SWEEP_DEFINITION).exists():
                    raise ConfigError(
                        f"{workdir} holds a sweep. Name one of its trials, such as {rundir.path / '0'}. "
                        "Run the sweep's command again to see them ranked."
                    )
                hint = rundir.suggest_neighbour(workdir, rundir.task_file)
                raise ConfigError(
                    f"{workdir} is not a run directory: it has no {rundir.config_file.name}. {hint}".strip()
                )
        return rundir

    def plain_files(self) -> list[Path]:
        """Returns the files that a run writes at the top of its directory."""
        return [
            self.task_file,
            self.history_file,
            self.config_file,
            self.metrics_file,
            self.skipped_file,
            self.report_file,
            self.wandb_id_file,
        ]

    def suggest_neighbour(self, given: paths.PathLike, entry: Path) -> str:
        """Returns a hint at the runs beside this directory that have such an entry, spelled as the user `given` it."""
        entries = self.path.parent.glob(f"*/{entry.name}")
        names = [os.path.join(os.path.dirname(given), path.parent.name) for path in entries]
        return suggest(given, names) if names else ""

    def read_config(self) -> layers.Layers:
        """Returns the stored config."""
        stored = layers.read_stored(files.local_copy(self.config_file))
        return dataclasses.replace(stored, values=upgrade.config_of_old_run(stored.values))

    def read_task_info(self) -> dict[str, Any]:
        """Returns what the task's `describe` gave."""
        try:
            return json.loads(files.local_copy(self.task_file).read_bytes())
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot read {self.task_file} ({error}). `elf train` writes it again.") from None

    def fetch_task_files(self) -> Path | None:
        """Returns a local folder with the files that the task has kept, if there are any."""
        return files.local_copy(self.task_files) if files.exists(self.task_files) else None

    def read_evaluations(self) -> list[records.Record]:
        stored = sorted(self.path.glob(f"{self.evaluations.name}/*.json"))
        return [record for file in stored for record in records.read(file)]

    def add_evaluation(self, step: int, data: Mapping[str, Any], metrics: Mapping[str, Any]) -> list[Path]:
        """Stores the result of `elf eval` apart from the run's own metrics, and returns the files of any images."""
        digest = hashlib.sha256(json.dumps([data, list(metrics)]).encode()).hexdigest()[:8]
        stored = self.store_images(self.evaluations / digest, step, metrics)
        record = records.make(step, stored) | {"data": data}
        with files.atomic_write(self.evaluations / f"{step}-{digest}.json") as unfinished:
            unfinished.write_text(json.dumps(record) + "\n")
        return [self.path / stored[name]["image"] for name, value in metrics.items() if isinstance(value, Picture)]

    def store_images(self, folder: Path, step: int, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """Writes each picture to a file, and returns the metrics with `{"image": that file}` in its place."""
        stored = dict(metrics)
        for name, value in metrics.items():
            if isinstance(value, Picture):
                file = folder / image_name(step, name)
                with files.atomic_write(file) as unfinished:
                    unfinished.write_bytes(value.png)
                stored[name] = {"image": file.relative_to(self.path).as_posix()}
        return stored

    def mark_saved(self) -> None:
        if not self.saved_marker.exists():
            self.saved_marker.write_text("")

    def check_report_place(self) -> None:
        """Refuses to let a report replace somebody's own page. A link or an empty file may be replaced."""
        file = self.report_file
        if not file.exists() or os.path.islink(file):
            return
        if file.is_dir() or file.read_bytes()[: len(REPORT_HEAD)] not in (b"", REPORT_HEAD.encode()):
            raise ConfigError(f"{file} is not a report of elf's, so it is kept. Move it, or use `elf report --out`.")


def image_name(step: int, metric: str) -> str:
    """A metric's name may be any text. The digest keeps apart those that look alike as a file's name."""
    readable = re.sub(r"\W+", "-", metric, flags=re.ASCII)[:80].strip("-")
    return f"{step}-{readable}-{hashlib.sha256(ascii(metric).encode()).hexdigest()[:8]}.png"


@contextlib.contextmanager
def warning_if_unwritable(what: str) -> Iterator[None]:
    """Turns a failure to write into a warning. It is for additions to a directory that may be somebody else's."""
    try:
        yield
    except OSError as error:
        warn(f"{what} are not kept, since {error.filename or 'their file'} cannot be written: {error.strerror}.")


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
