"""The run directory's own files."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from elf.config.paths import local_path
from elf.config.text import dump_yaml
from elf.errors import ConfigError

_OURS = ("config.yaml", "metrics.jsonl", "checkpoints")


def find(workdir: str | os.PathLike[str]) -> Path:
    """Checks that the directory is, or can become, a run's."""
    path = local_path(workdir)
    existing = next(p for p in (path, *path.parents) if os.path.lexists(p))
    if not existing.is_dir():
        raise ConfigError(f"{existing} is not a directory. Choose another workdir.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise ConfigError(f"there is no permission to write in {existing}. Choose another workdir.")
    is_run = (path / "task.json").exists() or any(path.glob("checkpoints/*/manifest"))
    for name in (name for name in _OURS if (path / name).exists() and not is_run):
        raise ConfigError(
            f"{path} is not a run of elf's, and its {name} would be written over. Choose another workdir."
        )
    return path


def describe(path: Path, config: Mapping[str, Any], info: Mapping[str, Any]) -> None:
    """Writes task.json, which marks the directory as a run's, and then config.yaml."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        _replace(path / "task.json", json.dumps(info, indent=2) + "\n")
        _replace(path / "config.yaml", dump_yaml(config))
    except OSError as error:
        raise ConfigError(f"cannot write in {path}: {error.strerror}. Mend that, or choose another workdir.") from None


def _replace(path: Path, text: str) -> None:
    """A kill leaves the old file or the new one, never half of one."""
    unfinished = path.with_name(f".{path.name}.tmp")
    unfinished.write_text(text, encoding="utf-8")
    unfinished.replace(path)
