"""Where a run's state comes from: its own checkpoint, that of another run, other weights, or the seed."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from elf.errors import ConfigError, under
from elf.rundir import checkpoints, warm_start, weights
from elf.rundir.checkpoints import read_manifest
from elf.rundir.directory import RunDir, StepDir
from elf.rundir.manifest import Manifest
from elf.rundir.warm_start import InitConfig
from elf.storage import paths

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class StartingPoint:
    """It is found from manifests alone. If the arrays turn out to be damaged, `read` goes further back."""

    kind: Literal["new", "warm start", "fork", "resume"] = "new"
    manifest: Manifest | None = None
    source: RunDir | None = None
    """The run that has the checkpoint."""
    init: InitConfig | None = None
    damaged: Mapping[int, str] = dataclasses.field(default_factory=dict)
    """What is wrong with each newer checkpoint of a run that resumes, by step."""
    task_files: Path | None = None

    @classmethod
    def of_resume(cls, rundir: RunDir, manifest: Manifest | None = None) -> Self:
        """Returns the start from this checkpoint of the run, by default its newest."""
        manifest = manifest or checkpoints.read_newest(rundir, read_manifest)[0]
        return cls("resume", manifest, rundir, task_files=rundir.fetch_task_files())

    @classmethod
    def of_new_run(cls, init: InitConfig | None) -> Self:
        if not init:
            return cls()
        with under("init"):
            if init.state != "all":
                return cls("warm start", warm_start.source_manifest(init), init=init)
            manifest = weights.read_step(init.source, init.step, read_manifest)
            source = RunDir(paths.parse(init.source))
            return cls("fork", manifest, source, init, task_files=source.fetch_task_files())

    @property
    def is_resume(self) -> bool:
        return self.kind == "resume"

    @property
    def checkpoint(self) -> Manifest | None:
        """The manifest, if the run takes the whole state and not only the weights."""
        return self.manifest if self.source else None

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    @property
    def saved_step(self) -> int:
        """The step that the run itself has saved. A fork has none yet."""
        return self.step if self.is_resume else 0

    @property
    def own_config(self) -> dict[str, Any]:
        """The config that this very run last had. It is empty unless the run resumes."""
        return self.manifest.run.config if self.manifest and self.is_resume else {}

    def read_task_info(self) -> dict[str, Any]:
        return self.source.read_task_info() if self.source else {}

    def read(self, read: Callable[[StepDir], tuple[T, Manifest]]) -> tuple[T, Self]:
        """Returns what `read` gives for the first checkpoint that is not damaged, and the start from that one."""
        assert self.source
        if self.init:
            with under("init"):
                result, manifest = weights.read_step(self.init.source, self.init.step, read)
            return result, dataclasses.replace(self, manifest=manifest)
        found, damaged = checkpoints.read_newest(self.source, read)
        if not found:
            raise ConfigError(f"the checkpoints in {self.source} have just been removed. Nothing was changed.")
        return found[0], dataclasses.replace(self, manifest=found[1], damaged=damaged)


NEW_RUN = StartingPoint()
