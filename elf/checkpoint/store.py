"""A run's checkpoints: saving in the background, and keeping the right ones."""

import shutil
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

from elf.checkpoint import form
from elf.checkpoint.config import CheckpointConfig
from elf.errors import ConfigError, RunError


def steps(workdir: Path) -> list[int]:
    """The steps that have a folder, oldest first. A save in progress has another name."""
    names = (path.name for path in (workdir / "checkpoints").glob("*"))
    return sorted(int(name) for name in names if name.isascii() and name.isdecimal() and str(int(name)) == name)


def folder(workdir: Path, step: int) -> Path:
    return workdir / "checkpoints" / str(step)


def newest(workdir: Path, **options: Any) -> form.Checkpoint | None:
    for step in steps(workdir)[-1:]:
        try:
            return form.read(folder(workdir, step), **options)
        except form.Damaged as damage:
            raise ConfigError(f"{folder(workdir, step)} is damaged: {damage}.") from None
    return None


class Saver:
    def __init__(self, workdir: Path, config: CheckpointConfig) -> None:
        self._workdir, self._config = workdir, config
        options = ocp.options.AsyncOptions(post_finalization_callback=self._rotate)
        self._orbax = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler(), async_options=options)
        self.step = max(steps(workdir), default=0)
        """The last step that was handed over."""

    def save(self, checkpoint: form.Checkpoint) -> None:
        """Returns once the arrays are copied to the host. The save before it must have landed."""
        self.wait()
        self.step = checkpoint.step
        self._orbax.save(folder(self._workdir, self.step), args=form.save_arguments(checkpoint))

    def wait(self) -> None:
        try:
            self._orbax.wait_until_finished()
        except Exception as error:
            raise RunError(f"Saving {folder(self._workdir, self.step)} failed: {error}") from None

    def close(self) -> None:
        self.wait()
        self._orbax.close()

    def _rotate(self) -> None:
        if self._config.keep:
            for step in steps(self._workdir)[: -self._config.keep]:
                shutil.rmtree(folder(self._workdir, step))
