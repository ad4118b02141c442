"""The layout of a run's directory. docs/run-directory.md lists the files, and no other module spells out a name.

Nothing here takes the lock or runs any of the run's code, so the run may be live or somebody else's. It does not
import JAX either, so that a launcher's question about a restart is answered at once.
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
from elf.errors import ConfigError, suggest, warn
from elf.pictures import Picture
from elf.rundir import records, upgrade
from elf.storage import access, files, paths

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
        return StepDir(self.path.with_suffix(_UNFINISHED_SUFFIX)) if paths.can_rename(self.path) else self

    def is_committed(self) -> bool:
        """On a disk the folder has its name only once it is complete. In a bucket it gets a marker then."""
        return paths.can_rename(self.path) or (self.path / _COMMIT_MARKER).exists()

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
        folder = self.path
        if not paths.can_rename(folder):
            (folder / _COMMIT_MARKER).unlink()
        elif not folder.is_symlink():
            folder = folder.rename(folder.with_suffix(_EXPIRED_SUFFIX))
        files.remove_tree(folder)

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
        return access.retrying_any_error(
            self.path, lambda: sorted(folder.step for folder in self.numbered() if folder.is_committed())
        )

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
        files.replace(self.evaluations / f"{step}-{digest}.json", json.dumps(record) + "\n")
        return [self.path / stored[name]["image"] for name, value in metrics.items() if isinstance(value, Picture)]

    def store_images(self, folder: Path, step: int, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """Writes each picture to a file, and returns the metrics with `{"image": that file}` in its place."""
        stored = dict(metrics)
        for name, value in metrics.items():
            if isinstance(value, Picture):
                file = folder / image_name(step, name)
                files.replace(file, value.png)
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
