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
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from elf import console
from elf.data.cache import entries, keys, names, owners, remarks, space, values
from elf.data.cache.entries import Entry, Work
from elf.data.cache.names import Identity
from elf.data.cache.owners import Owner
from elf.data.cache.slots import Slot
from elf.data.cache.task_changes import Snapshot
from elf.data.config import DataConfig
from elf.data.located import Located
from elf.data.source import Source, as_source
from elf.errors import ConfigError, during, listing
from elf.task import Task

_SLOW_SECONDS = 2.0
_SLOW_START = (
    "The task takes a while to describe and prepare its data, and only restarts of the same run reuse the result. "
    "To share it with other runs and commands, give the task a `cache_key` method."
)
_KEEP_IT_UNCHANGED = "Return what is fitted from `describe`, and load what is only read in a functools.cached_property."


class Preparable(Protocol):
    """One file or shard, as `prepare` needs it."""

    located: Located

    @property
    def raw(self) -> Source: ...

    @property
    def raw_identity(self) -> Identity | None: ...

    def prepared_slot(self, name: str) -> Slot: ...

    def hold(self, name: str) -> None: ...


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
    _fits: list[str] = dataclasses.field(default_factory=list)
    """The names of the calls that have changed the task. What later calls give depends on those."""
    _seconds: float = 0.0

    @functools.cached_property
    def key(self) -> keys.Key:
        return keys.of_task(self.task, self.options)

    @property
    def treats_shards_alike(self) -> bool:
        """Whether `prepare` gives back either all the shards of a source or none, as those of elf's recipes do."""
        return str(getattr(self.task.prepare, "__module__", "")).startswith("elf.")

    def name_for(self, identity: Identity, *call: object) -> str:
        """Returns the name of a result that the task makes from this data."""
        if not self.key.is_declared:
            assert self.owner
            identity = self.owner.identity(identity)
        return names.name_for(identity, self.key.digest, self._fits, call)

    def prepared_names(self, identities: list[Identity | None], *, train: bool) -> list[str]:
        """Returns the name of what `prepare` makes of each. That may read `info`, which comes from other data."""
        info = names.digest(json.dumps(dict(self.task.info)))
        return [self.name_for(identity, "prepare", train, info) for identity in identities if identity]

    def describe(self, identity: Identity | None, describe: Callable[[], Any]) -> Any:
        """Returns what `describe` gives, or gave before for data with this `identity`."""
        if not identity:
            with self.timed(), self._noting_changes(owners.new_id()):
                return describe()
        name = self.name_for(identity, "describe")
        file = self.config.cache_root / f"{name}.json"
        stored = values.recall(file)
        if stored and not stored["changes"]:
            remarks.repeat(stored["warnings"])
            return stored["info"]
        if stored:
            with self._noting_changes(name, is_known=True):
                return describe()
        with self.timed(), self._noting_changes(name) as before, remarks.recording() as messages:
            info = describe()
        values.remember(file, {"info": info, "warnings": messages, "changes": before.changed()})
        return info

    def prepare(self, data: Preparable, *, train: bool) -> Source | None:
        """Returns the prepared examples of a lone source, or None if `prepare` gives its source back."""
        with during(f"preparing {data.located.name}"):
            if not data.raw_identity:
                with self.timed(), self._noting_changes(owners.new_id()):
                    return self.uncached(data, train=train)
            (name,) = self.prepared_names([data.raw_identity], train=train)
            data.hold(name)
            slot = data.prepared_slot(name)
            if changes := _changes_in(entries.find(slot.folder)):
                console.say(
                    f"`prepare` runs on {data.located.name} at every start, because it changes the task's "
                    f"{listing(changes)}. {_KEEP_IT_UNCHANGED}"
                )
                with self._noting_changes(name, is_known=True):
                    return self.uncached(data, train=train)
            if (cached := slot.read()) is not None:
                remarks.repeat(cached.entry.index["notes"]["warnings"])
                return cached
            with self.timed(), self._noting_changes(name) as before:
                return self._store(data, slot, before, train=train)

    def prepare_shard(self, data: Preparable, slot: Slot, *, train: bool) -> Entry | None:
        """Returns the new entry, or None if `prepare` gives the shard back. Its warnings are not shown."""
        with during(f"preparing {data.located.name}"), self._work(data, Snapshot(self.task), train=train) as work:
            return slot.write_shard(work) if work else None

    def uncached(self, data: Preparable, *, train: bool) -> Source | None:
        """Like `prepare`, but it keeps nothing."""
        prepared = self.task.prepare(data.raw, train=train)
        if prepared is data.raw:
            return None
        return data.prepared_slot("").without_entry(
            Work(data.located.name, _examples(prepared, data.located), data.raw)
        )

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

    @contextlib.contextmanager
    def _noting_changes(self, name: str, *, is_known: bool = False) -> Iterator[Snapshot]:
        """Wraps a call. One that `is_known` to change the task may find the task already changed by an earlier run."""
        before = Snapshot(self.task)
        yield before
        if is_known or before.changed():
            self._fits.append(name)

    def _store(self, data: Preparable, slot: Slot, before: Snapshot, *, train: bool) -> Source | None:
        with self._work(data, before, train=train) as work:
            if work is None:
                return None
            with space.making_room(self.config.cache_root, self.config.max_cache_bytes, [slot.folder.name]):
                examples = slot.write(work)
            if isinstance(work.examples, Iterator) and _changes_in(entries.find(slot.folder)):
                for _ in work.examples:  # If another run has stored them meanwhile, the change is still to be made.
                    pass
            return examples

    @contextlib.contextmanager
    def _work(self, data: Preparable, before: Snapshot, *, train: bool) -> Iterator[Work | None]:
        """Calls `prepare`, for the block to store its rows. It yields None if `prepare` gives its source back."""
        located = data.located

        def changes() -> list[str]:
            changed = before.changed()
            if not (changed and located.is_shard):
                return changed
            if self.is_resume and not self.key.is_declared:  # The run has begun like this, and no other gets its rows.
                return []
            raise ConfigError(
                f"the task's `prepare` changes its {listing(changed)}. It is called once for each shard, in any order "
                f"and in several processes, so no shard could see that change. {_KEEP_IT_UNCHANGED}"
            )

        with remarks.recording(shows=not located.is_shard) as messages:
            prepared = self.task.prepare(data.raw, train=train)
            if prepared is data.raw:
                changes()
                yield None
                return
            yield Work(
                located.name,
                _examples(prepared, located),
                data.raw,
                notes=lambda: {"warnings": messages, "changes": changes()},
                threads=0 if located.is_shard else self.config.threads,
                max_bytes=self.config.max_cache_bytes,
            )


def _changes_in(entry: Entry | None) -> list[str]:
    """Returns the task's attributes that changed while the entry was made."""
    return entry.index["notes"]["changes"] if entry else []


def _examples(prepared: Any, located: Located) -> entries.Examples:
    """Returns the result of `prepare` as a source or a stream. Only a shard may be left without examples."""
    if isinstance(prepared, Iterator):
        first = list(itertools.islice(prepared, 1))
        if first or located.is_shard:
            return itertools.chain(first, prepared)
    elif len(source := as_source(prepared)) or located.is_shard:
        return source
    raise ConfigError(f"the task's `prepare` left no examples of {located.name}.")
