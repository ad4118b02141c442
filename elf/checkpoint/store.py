"""A run's folder of checkpoints: finding a good one, and setting the others aside."""

import itertools
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from elf.checkpoint import form
from elf.errors import ConfigError, listing, warn

T = TypeVar("T")
_UNFINISHED, _EXPIRED = ".orbax-checkpoint-tmp", ".expired"


def steps(workdir: Path) -> list[int]:
    """The steps that have a folder, oldest first. A save in progress has another name."""
    names = (path.name for path in (workdir / "checkpoints").glob("*"))
    return sorted(int(name) for name in names if name.isascii() and name.isdecimal() and str(int(name)) == name)


def folder(workdir: Path, step: int) -> Path:
    return workdir / "checkpoints" / str(step)


def newest(workdir: Path, read: Callable[[Path], T]) -> tuple[T | None, dict[Path, str]]:
    """What `read` gives for the newest good checkpoint, if there is any, and what is wrong with each newer one."""
    damaged: dict[Path, str] = {}
    # Listed anew each time, since a live run may rotate one away under a reader.
    while left := [path for step in steps(workdir) if (path := folder(workdir, step)) not in damaged]:
        try:
            return read(left[-1]), damaged
        except form.Damaged as damage:
            if left[-1].exists() or left[-1].is_symlink():
                damaged[left[-1]] = str(damage)
    if damaged:
        raise ConfigError(
            f"every checkpoint in {workdir / 'checkpoints'} is damaged: "
            f"{listing(f'{path.name} ({why})' for path, why in damaged.items())}. "
            "Nothing was changed. Put back a good copy, or use a new workdir."
        )
    return None, damaged


def tidy(workdir: Path, damaged: dict[Path, str]) -> None:
    """Clears the way for new saves. Only the run that holds the lock may do so."""
    for path, why in damaged.items():
        warn(f"the checkpoint of step {path.name} is damaged: {why}. It is set aside as {_set_aside(path, 'damaged')}.")
    for path in sorted((workdir / "checkpoints").glob(f"*{_UNFINISHED}")):
        warn(f"the save of step {path.stem} did not finish. It is set aside as {_set_aside(path, 'unfinished')}.")
    for path in (workdir / "checkpoints").glob(f"*{_EXPIRED}"):
        shutil.rmtree(path)


def remove(workdir: Path, step: int) -> None:
    """Renames it first, so that a kill leaves no half of a checkpoint under a step's name."""
    path = folder(workdir, step)
    if path.is_symlink():  # to a checkpoint that is kept elsewhere
        path.unlink()
    else:
        shutil.rmtree(path.rename(path.with_suffix(_EXPIRED)))


def _set_aside(path: Path, label: str) -> Path:
    names = (path.with_suffix(f".{label}{f'-{n}' if n > 1 else ''}") for n in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))
