"""Runs a task's `describe` and `prepare` through the cache.

With a `cache_key`, any run reuses their results. Without one, only the restarts of the run that made them do. A call
that changes the task, for example by fitting a scaler, is made at every start.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from elf import console
from elf.data.cache import entries, eviction, keys, reading, store
from elf.data.cache.building import Record
from elf.data.cache.catalog import Result, record_of
from elf.data.cache.entries import UncacheableError, Work
from elf.data.cache.eviction import Owner
from elf.data.cache.keys import Snapshot
from elf.data.cache.store import Identity
from elf.data.config import DataConfig
from elf.data.shard_rows import ShardRows, ShardStage
from elf.data.source import Source, as_source
from elf.errors import ConfigError, during, listing
from elf.task import Task

_SLOW_SECONDS = 2.0
_SLOW_START = (
    "The task takes a while to describe and prepare its data, and only restarts of the same run reuse the result. "
    "To share it with other runs and commands, give the task a `cache_key` method."
)
_KEEP_IT_UNCHANGED = "Return what is fitted from `describe`, and load what is only read in a functools.cached_property."


@dataclasses.dataclass
class Preparer:
    """One serves all the sources of a start."""

    task: Task
    options: Mapping[str, Any] | None
    """The task's keys in the config, or None for a task that was made in Python."""
    config: DataConfig
    owner: Owner | None = None
    """The run that the results belong to, if the task has no `cache_key`."""
    is_resume: bool = False
    _changing_calls: list[str] = dataclasses.field(default_factory=list)
    _seconds: float = 0.0

    @functools.cached_property
    def key(self) -> keys.Key:
        return keys.of_task(self.task, self.options)

    def name_for(self, identity: Identity, *call: object) -> str:
        """Returns the name of a result that the task makes from this data."""
        if not self.key.is_declared:
            assert self.owner
            identity = self.owner.identity(identity)
        return store.name_for(identity, self.key.digest, self._changing_calls, call)

    def prepared_names(self, shards: Sequence[ShardRows], *, train: bool) -> list[str]:
        """Returns the name of what `prepare` makes of each. That may read `info`, which comes from other data."""
        info = store.digest(json.dumps(dict(self.task.info)))
        return [self.name_for(shard.identity, "prepare", train, info) for shard in shards if shard.identity]

    def describe(self, identity: Identity | None, describe: Callable[[], Any]) -> Any:
        """Returns what `describe` gives, or gave before for data with this `identity`."""
        name = self.name_for(identity, "describe") if identity else eviction.new_id()
        file = self.config.cache_root / f"{name}.json"
        result = store.recall(file) if identity else None
        if not result or result["changes"]:
            before = Snapshot(self.task)
            with self.timed(), store.recording_warnings() as messages:
                info = describe()
            # An earlier run in this process may have made the change already.
            changes = result["changes"] if result else before.changed()
            if changes:
                self.note_change(name)
            result = {"info": info, "warnings": messages, "changes": changes}
            if identity:
                store.remember(file, result)
        store.repeat_warnings(result["warnings"])
        return result["info"]

    def prepare_uncached(self, shard: ShardRows, name: str, *, train: bool) -> Source | None:
        """Returns what `prepare` makes of a shard, or None if it gives the shard back. Nothing is stored."""
        before = Snapshot(self.task)
        with during(f"preparing {shard.name}"):
            work = self.call_prepare(shard, train=train)
            examples = reading.without_entry(work, shard.where_in_raw) if work else None
        if before.changed():
            self.note_change(name)
        return examples

    def note_change(self, name: str) -> None:
        """Notes that the call with this name has changed the task. What later calls give depends on that."""
        if name not in self._changing_calls:
            self._changing_calls.append(name)

    def call_prepare(self, shard: ShardRows, *, train: bool) -> Work | None:
        """Returns the work of storing what `prepare` gives, or None if it gives the shard back."""
        prepared = self.task.prepare(shard.raw, train=train)
        if prepared is shard.raw:
            return None
        if isinstance(prepared, Iterator):
            # A generator runs up to its first row here, so that its own errors are not taken for the cache's.
            first = list(itertools.islice(prepared, 1))
            return Work(shard.name, itertools.chain(first, prepared), shard.raw)
        return Work(shard.name, as_source(prepared), shard.raw)

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        """Wraps work that a `cache_key` would spare other runs. Once that has taken long in all, a message says so."""
        timer = threading.Timer(_SLOW_SECONDS - self._seconds, console.say, [_SLOW_START])
        if not self.key.is_declared and self._seconds < _SLOW_SECONDS:
            timer.start()
        start = time.monotonic()
        try:
            yield
        finally:
            timer.cancel()
            self._seconds += time.monotonic() - start


@dataclasses.dataclass(frozen=True)
class Preparing(ShardStage):
    """Calls `prepare` on each shard.

    A record has `unchanged` if `prepare` gave the shard back, and `changes` with the task's attributes that it set.
    """

    preparer: Preparer
    train: bool
    _called: set[str] = dataclasses.field(default_factory=set)
    """The names of the results for which this process has called `prepare`."""
    _uncached: dict[str, Source] = dataclasses.field(default_factory=dict)
    """Those of the results that the cache could not hold."""
    verb = "Preparing"

    def settings(self) -> dict[str, str]:
        return keys.user_globals()  # A worker imports the modules anew, so it lacks what the program has set since.

    def find(self, shard: ShardRows, name: str) -> Record | None:
        entry = entries.find(shard.config.cache_root / name)
        if entry and entry.index["notes"]["changes"] and not self.is_alone:
            entry.discard()  # It was made before the source had other shards.
            return None
        return record_of(entry) if entry else None

    def make(self, shard: ShardRows, name: str) -> Record:
        before = Snapshot(self.preparer.task)
        self._called.add(name)
        with during(f"preparing {shard.name}"), store.recording_warnings() as messages:

            def notes() -> Record:
                return {"warnings": messages, "changes": self._allowed(before.changed())}

            work = self.preparer.call_prepare(shard, train=self.train)
            if not work:
                return {"unchanged": True, **notes()}
            try:
                return self.write(shard, name, work._replace(notes=notes))
            except UncacheableError as error:
                self._uncached[name] = reading.without_entry(work, shard.where_in_raw)
                return {"not_cached": str(error), **notes()}

    def examples(self, shard: ShardRows, name: str, result: Result) -> Source | None:
        """Returns a shard's prepared examples, or None if `prepare` gives the shard back."""
        if changes := result.record.get("changes"):
            self.preparer.note_change(name)
            if name not in self._called:
                console.say(
                    f"`prepare` runs on {shard.name} at every start, because it changes the task's "
                    f"{listing(changes)}. {_KEEP_IT_UNCHANGED}"
                )
                return self.preparer.prepare_uncached(shard, name, train=self.train)
        if result.rows is not None or "unchanged" in result.record:
            return result.rows
        if name in self._uncached:
            return self._uncached[name]
        return self.preparer.prepare_uncached(shard, name, train=self.train)

    def _allowed(self, changes: list[str]) -> list[str]:
        """Returns the changes to the task, which `prepare` may make only if the source has one shard."""
        if not changes or self.is_alone:
            return changes
        if self.preparer.is_resume and not self.preparer.key.is_declared:
            return []  # The run has begun like this, and no other gets its rows.
        raise ConfigError(
            f"the task's `prepare` changes its {listing(changes)}. It is called once for each shard, in any order "
            f"and in several processes, so no shard could see that change. {_KEEP_IT_UNCHANGED}"
        )
