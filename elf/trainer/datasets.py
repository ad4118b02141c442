"""What the data's set-up needs of a run: its hosts, and its name in the cache.

That name decides which starts are the same run, and so may reuse what a task without a `cache_key` has prepared.
"""

import contextlib
import dataclasses
import os
import re
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import jax

from elf.cluster import distributed
from elf.cluster.signals import StopSignals
from elf.data.cache import store
from elf.data.cache.catalog import Part
from elf.data.cache.store import Owner
from elf.data.config import DataConfig
from elf.data.pipeline import DataPipeline
from elf.data.preparing import Preparer
from elf.errors import ConfigError, MachineError
from elf.rundir.directory import RunDir
from elf.storage import access, files, paths
from elf.task import Task, hook
from elf.trainer.config import Config

T = TypeVar("T")

# A preemption can look like either of these to the hosts that outlive it.
_NOT_THE_TASKS_FAULT = (MachineError, jax.errors.JaxRuntimeError)


@dataclasses.dataclass(frozen=True)
class HostGroup:
    """Every host must make the same calls, in the same order. Each call waits for all, and raises any host's error."""

    signals: StopSignals | None
    """It is None for a command that works alone."""

    def in_turns(self, work: Callable[[], T]) -> T:
        """Does the work on the primary host and then on the others, which find what it has cached."""
        if not self.signals:
            return work()
        for is_my_turn in (distributed.is_primary(), not distributed.is_primary()):
            with distributed.barrier(self.signals):
                if is_my_turn:
                    result = work()
        return result

    def from_primary(self, work: Callable[[], T]) -> T:
        """Does the work on the primary host, and returns its result, a JSON value, on all."""
        if not self.signals:
            return work()
        with distributed.barrier(self.signals):
            result = work() if distributed.is_primary() else None
        return typing.cast(T, distributed.broadcast(result))

    def together(self, work: Callable[[Part], object]) -> None:
        """Lets each host do its own part. A lone host does nothing here, since it will do everything in its turn."""
        if self.signals and distributed.is_multihost():
            with distributed.barrier(self.signals):
                work(Part(jax.process_index(), jax.process_count()))


ALONE = HostGroup(None)


class RunCache:
    """A run is known by a random id in its directory, which a deleted directory loses and a moved one keeps.

    As a context manager around a start, it notes how that ended. It writes nothing unless `open` is called.
    """

    def __init__(self, config: DataConfig, rundir: RunDir | None = None) -> None:
        """Without a directory, as for `elf eval`, no later command reuses what this one prepares."""
        self._config = config
        self._rundir = rundir
        self._owner: Owner | None = None
        self._made_folders: list[Path] = []

    def open(self, group: HostGroup) -> Owner:
        """Returns the same owner on every host. Each must call this."""
        owner = Owner(*group.from_primary(lambda: list(store.recall_owner(self._config.cache_root, self._run_id()))))
        self._owner = owner
        group.in_turns(lambda: self._register(owner))
        return owner

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self._owner:
            return
        if error is None:
            store.remember_owner(self._config.cache_root, self._owner, None)
        elif isinstance(error, Exception) and not isinstance(error, _NOT_THE_TASKS_FAULT):
            store.remember_owner(self._config.cache_root, self._owner._replace(attempt=store.new_id()), None)
            if distributed.is_primary():
                self._remove_id()

    def _register(self, owner: Owner) -> None:
        """Every host does this, since each may have a cache of its own."""
        store.remember_owner(self._config.cache_root, owner, self._rundir.path if self._rundir else None)
        store.evict_ended_runs(self._config.cache_root)

    def _run_id(self) -> str:
        rundir = self._rundir
        if not rundir:
            return store.new_id()
        # Without an id, the run only loses its cache. If the directory cannot be used, claiming it says so.
        with contextlib.suppress(OSError), access.accessing(rundir.path):
            if files.exists(rundir.cache_id_file):
                stored = rundir.cache_id_file.read_bytes().decode(errors="replace")
                if re.fullmatch(store.NAME_PATTERN, stored):
                    return stored
            elif not rundir.checkpoints.steps():
                return self._write_id(rundir)
            # A resume may yet be refused, and must then leave the directory as it was.
            first_start, _, _ = rundir.history_file.read_bytes().partition(b"\n")
            return store.digest((os.fspath(rundir.path), first_start))
        return store.new_id()

    def _write_id(self, rundir: RunDir) -> str:
        """This comes before any preparing, so that a kill in the midst of that loses only the shards in progress."""
        run_id = store.new_id()
        if existing := paths.nearest_existing(rundir.path):
            self._made_folders = [path for path in (rundir.path, *rundir.path.parents) if existing in path.parents]
        with files.atomic_write(rundir.cache_id_file) as unfinished:
            unfinished.write_text(run_id)
        return run_id

    def _remove_id(self) -> None:
        """Leaves nothing behind of a new run that was refused."""
        assert self._rundir and self._owner
        file = self._rundir.cache_id_file
        with contextlib.suppress(OSError, ConfigError), access.accessing(file):
            if not self._rundir.checkpoints.steps() and file.read_bytes() == self._owner.run.encode():
                file.unlink()
                for folder in self._made_folders:
                    folder.rmdir()  # This fails if anything else is there.


def make_pipeline(
    config: Config,
    task: Task,
    options: Mapping[str, Any] | None,
    group: HostGroup = ALONE,
    cache: RunCache | None = None,
    *,
    is_resume: bool = False,
) -> DataPipeline:
    """`options` are the task's keys in the config, or None for a task from Python. Every host must call this."""
    preparer = None
    if hook(task, "describe") or hook(task, "prepare"):
        # The task's `cache_key` may download a tokenizer.
        preparer = group.in_turns(lambda: Preparer(task, options, config.data, is_resume=is_resume))
        if not preparer.has_key:
            preparer.owner = (cache or RunCache(config.data)).open(group)
    rgb_fields = set(config.data.rgb_fields)
    if image_key := getattr(config.task, "image_key", None):
        rgb_fields.add(str(image_key))
    return DataPipeline(
        config=config.data,
        task=task,
        preparer=preparer,
        seed=config.seed,
        max_eval_examples=config.eval.max_examples,
        rgb_fields=tuple(sorted(rgb_fields)),
        is_resume=is_resume,
    )
