"""Decides which starts are the same run, and so may reuse what a task without a `cache_key` has prepared."""

import contextlib
import os
import re
from pathlib import Path
from typing import Self

import jax

from elf.cluster import distributed
from elf.data.cache import eviction, store
from elf.data.cache.eviction import Owner
from elf.data.config import DataConfig
from elf.errors import ConfigError, MachineError
from elf.rundir.directory import RunDir
from elf.storage import access, files, paths
from elf.trainer.host_group import HostGroup

# A preemption can look like either of these to the hosts that outlive it.
_NOT_THE_TASKS_FAULT = (MachineError, jax.errors.JaxRuntimeError)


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

    def open(self, crew: HostGroup) -> Owner:
        """Returns the same owner on every host. Each must call this."""
        owner = Owner(*crew.from_primary(lambda: list(eviction.recall_owner(self._config.cache_root, self._run_id()))))
        self._owner = owner
        crew.in_turns(lambda: self._register(owner))
        return owner

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self._owner:
            return
        if error is None:
            eviction.remember_owner(self._config.cache_root, self._owner, None)
        elif isinstance(error, Exception) and not isinstance(error, _NOT_THE_TASKS_FAULT):
            eviction.remember_owner(self._config.cache_root, self._owner._replace(attempt=eviction.new_id()), None)
            if distributed.is_primary():
                self._remove_id()

    def _register(self, owner: Owner) -> None:
        """Every host does this, since each may have a cache of its own."""
        eviction.remember_owner(self._config.cache_root, owner, self._rundir.path if self._rundir else None)
        eviction.evict_ended_runs(self._config.cache_root)

    def _run_id(self) -> str:
        rundir = self._rundir
        if not rundir:
            return eviction.new_id()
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
        return eviction.new_id()

    def _write_id(self, rundir: RunDir) -> str:
        """This comes before any preparing, so that a kill in the midst of that loses only the shards in progress."""
        run_id = eviction.new_id()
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
