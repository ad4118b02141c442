"""The run directory: its lock, and the files that describe the run."""

import contextlib
import datetime
import fcntl
import json
import os
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from elf.config.paths import local_path
from elf.config.text import dump_yaml
from elf.errors import ConfigError, warn

_OURS = ("config.yaml", "metrics.jsonl", "checkpoints")


class Workdir:
    """A new directory is made only by `claim`, so that a mistake in the config leaves nothing behind."""

    def __init__(self, workdir: str | os.PathLike[str], stack: contextlib.ExitStack) -> None:
        """`stack` gets the lock."""
        self.path, self._stack = local_path(workdir), stack
        self._is_run = _check(self.path)
        if self._is_run:
            self._lock()

    def claim(self, config: Mapping[str, Any], info: Mapping[str, Any]) -> None:
        """Writes task.json, which marks the directory as a run's, and then config.yaml."""
        if not self._is_run:
            self._lock()
            if (self.path / "task.json").exists():
                raise ConfigError(f"another run has just used {self.path}. Run again to resume it, or choose another.")
        with self.writing():
            _replace(self.path / "task.json", json.dumps(info, indent=2) + "\n")
            _replace(self.path / "config.yaml", dump_yaml(config))

    def record_start(self, step: int, facts: Mapping[str, Any]) -> None:
        """Adds a line to history.jsonl."""
        path, now = self.path / "history.jsonl", datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        with self.writing():
            before = path.read_text("utf-8", "replace") if path.exists() else ""
            _replace(path, before + json.dumps({"step": step, "time": now, **facts}) + "\n")

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            where = error.filename or self.path
            raise ConfigError(f"cannot write {where}: {error.strerror}. Mend that, and run again.") from None

    def _lock(self) -> None:
        """The system holds it for this process, so a killed run leaves no stale one."""
        with self.writing():
            self.path.mkdir(parents=True, exist_ok=True)
            file = self._stack.enter_context(open(self.path / ".lock", "a+b", buffering=0))  # noqa: SIM115
        os.register_at_fork(after_in_child=file.close)  # or a loader's worker would hold it after a kill
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            owner = os.pread(file.fileno(), 200, 0).decode(errors="replace") or "just starting"
            raise ConfigError(
                f"another run is using {self.path} ({owner}). Stop it, or choose another workdir."
            ) from None
        except OSError as error:
            warn(f"{self.path} cannot be locked ({error.strerror}), so a second run there would not be refused.")
        with contextlib.suppress(OSError):
            file.truncate(0)
            file.write(f"process {os.getpid()} on {socket.gethostname()}".encode())


def _check(path: Path) -> bool:
    """Whether the directory is a run's. It is an error if it cannot become one."""
    existing = next(p for p in (path, *path.parents) if os.path.lexists(p))
    if not existing.is_dir():
        raise ConfigError(f"{existing} is not a directory. Choose another workdir.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise ConfigError(f"there is no permission to write in {existing}. Choose another workdir.")
    if any((path / name).exists() for name in ("task.json", "history.jsonl")) or any(
        path.glob("checkpoints/*/manifest")
    ):
        return True
    for name in (name for name in _OURS if (path / name).exists()):
        raise ConfigError(
            f"{path} is not a run of elf's, and its {name} would be written over. Choose another workdir."
        )
    return False


def _replace(path: Path, text: str) -> None:
    """A kill leaves the old file or the new one, never half of one."""
    unfinished = path.with_name(f".{path.name}.tmp")
    unfinished.write_text(text, encoding="utf-8")
    unfinished.replace(path)
