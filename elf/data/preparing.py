"""Caches the results of a task's `describe` and `prepare`, and reuses them while nothing that they read has changed.

Three things guard a result. Its name covers the task's code and values. The side files that the task read are stored
with it. And where `prepare` makes the rows of a lone source one at a time, a few are made again and compared.

A call may also change the task, for example by fitting a scaler. Its result is then reused only if the change is
complete once the first row is made, because a run that reuses it makes only a few rows.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

import jax

from elf import console
from elf.data.cache import comparing, dependencies, entries, names, remarks, side_files, space, values
from elf.data.cache.comparing import UNCHANGED
from elf.data.cache.entries import Entry, Work
from elf.data.cache.names import Identity
from elf.data.cache.slots import Slot
from elf.data.config import DataConfig
from elf.data.located import Located
from elf.data.source import Source, as_source
from elf.errors import ConfigError, during
from elf.storage.paths import user_cache
from elf.task import Task

_CHEAP_SECONDS = 1.0
_CHEAP_TEXT_BYTES = 2**24


class Preparable(Protocol):
    """One file or shard, as `prepare` needs it."""

    located: Located

    @property
    def raw(self) -> Source: ...

    @property
    def raw_identity(self) -> Identity | None: ...

    def prepared_slot(self, name: str) -> Slot: ...

    def hold(self, name: str) -> None: ...


@dataclasses.dataclass(frozen=True)
class Preparer:
    """Runs a task's `describe` and `prepare` through the cache. It keeps the task's digest, so each use needs one."""

    task: Task
    options: Mapping[str, Any] | None
    """The task's keys in the config, or None for a task that was made in Python."""
    config: DataConfig
    empty_properties: frozenset[str]
    """The task's cached properties that were empty before its first call. Filling one must not change a key."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker finds the digest for itself.
        return type(self), (self.task, self.options, self.config, self.empty_properties)

    @functools.cached_property
    def dependencies(self) -> dependencies.Dependencies | dependencies.Opaque:
        try:
            return dependencies.of_task(self.task, self.options, without=self.empty_properties)
        except dependencies.Opaque as error:
            return error

    @property
    def digest(self) -> str | None:
        """It is None for a task whose results cannot be cached."""
        return None if isinstance(self.dependencies, dependencies.Opaque) else self.dependencies.digest

    @property
    def is_recipe(self) -> bool:
        """Whether the task is one of elf's own, which read only what their options name, and never change."""
        return type(self.task).__module__.startswith("elf.")

    def describe(self, identity: Identity | None, files: Iterable[Any], describe: Callable[[], Any]) -> Any:
        """Returns what `describe` gives, or gave before for data with this `identity`, which is made of these files."""
        if not (identity and self.digest):
            return describe()
        file = self.config.cache_root / f"{names.name_for(identity, 'describe', self.digest)}.json"
        stored = values.recall(file)
        if stored and side_files.are_unchanged(stored["files"]):
            remarks.repeat(stored["warnings"])
            return stored["info"]
        with self._watching(files) as watch, remarks.recording() as messages:
            info = describe()
        if self._current_digest() == self.digest:  # A call that changes the task must run every time.
            values.remember(file, {"info": info, "files": watch.stamps(), "warnings": messages})
        return info

    def name_for(self, data: Preparable, *, train: bool) -> str:
        assert data.raw_identity
        return names.name_for(data.raw_identity, "prepare", self.digest, train)

    def prepare(self, data: Preparable, *, train: bool) -> Source | None:
        """Returns the prepared examples of a lone source, or None if `prepare` gives its source back."""
        with during(f"preparing {data.located.name}"):
            if not data.raw_identity:
                return self.uncached(data, train=train)
            if not self.digest:
                return self.uncached(data, train=train, obstacle=self.why_opaque)
            name = self.name_for(data, train=train)
            data.hold(name)
            return self._cached(data, name, train=train)

    def find_shard(self, data: Preparable, name: str) -> tuple[Slot, Entry | None]:
        """Returns the first entry with this name whose side files are unchanged, or else the slot for a new one.

        A stale entry is not deleted, since a live run may be reading it. The new one gets the next version number.
        """
        return next(self._candidates(data, name))

    def prepare_shard(self, data: Preparable, slot: Slot, *, train: bool) -> Entry | object | None:
        """Returns the new entry, or UNCHANGED, or None if the result cannot be stored. Its warnings are not shown."""
        with during(f"preparing {data.located.name}"), self._work(data, train=train) as work:
            return UNCHANGED if work is None else slot.write_shard(work)

    @property
    def why_opaque(self) -> str:
        return f"uses a value that cannot be compared between runs ({self.dependencies})"

    def uncached(self, data: Preparable, *, train: bool, obstacle: str = "") -> Source | None:
        """Like `prepare`, but it keeps nothing. If an `obstacle` is given, a message names it as the reason."""
        prepared = self._call(data, train=train)
        if prepared is UNCHANGED:
            return None
        name = data.located.name
        if obstacle:
            console.say(
                f"The result of `prepare` for {name} is not reused, because the task {obstacle}. "
                "Keep that value inside `prepare`, or set the task's data_options."
            )
        return data.prepared_slot("").without_entry(Work(name, _examples(prepared, data.located), data.raw))

    def _call(self, data: Preparable, *, train: bool) -> Any:
        prepared = self.task.prepare(data.raw, train=train)
        return UNCHANGED if prepared is data.raw else prepared

    def _candidates(self, data: Preparable, name: str) -> Iterator[tuple[Slot, Entry | None]]:
        """Yields the slot and the entry of each version of this name, except those whose side files have changed."""
        for version in itertools.count():
            slot = data.prepared_slot(f"{name}-{version}" if version else name)
            entry = entries.find(slot.folder)
            if not entry or self._are_unchanged(tuple(entry.index["notes"]["files"].items())):
                yield slot, entry

    @functools.cached_property
    def _are_unchanged(self) -> Callable[[tuple[Any, ...]], bool]:
        """A cached `side_files.are_unchanged`. Every shard lists the same side files, which are read only once."""
        return functools.cache(lambda stamps: side_files.are_unchanged(dict(stamps)))

    def _cached(self, data: Preparable, name: str, *, train: bool) -> Source | None:
        """Like `prepare`, for a result that can be cached. It reuses an entry that is not stale, or builds one."""
        for slot, entry in self._candidates(data, name):
            if not entry:
                break
            notes = entry.index["notes"]
            if not notes["is_reusable"]:
                return self.uncached(data, train=train, obstacle="has a value that `prepare` changes")
            cached = slot.read()
            if cached is None:
                break
            with remarks.recording() as messages:
                is_stale = notes["is_compared"] and comparing.is_stale(cached, lambda: self._call(data, train=train))
            if not is_stale:
                remarks.repeat(notes["warnings"], already_shown=messages)
                return cached
        with self._work(data, train=train) as work:
            if work is None:
                return None
            take_notes = _TrackedNotes(work.notes)
            with space.making_room(self.config.cache_root, self.config.max_cache_bytes, [name]):
                examples = slot.write(work._replace(notes=take_notes))
        if not take_notes.was_called and not entry and entries.find(slot.folder):
            return self._cached(data, name, train=train)  # Another run wrote it meanwhile, so it needs the checks.
        return examples

    @contextlib.contextmanager
    def _work(self, data: Preparable, *, train: bool) -> Iterator[Work | None]:
        """Calls `prepare`, and watches what it reads while the block stores its rows. None stands for UNCHANGED."""
        located = data.located
        with remarks.recording(shows=not located.is_shard) as messages:
            source = data.raw
            with self._watching(located.files) as watch:
                start = time.monotonic()
                prepared = self._call(data, train=train)
                if prepared is UNCHANGED:
                    yield None
                    return
                examples = _examples(prepared, located)
                if isinstance(examples, Source) and len(examples):
                    examples[0]  # This makes the first row. For a stream, `_examples` has already made it.
                is_corpus = located.is_shard or (located.is_text and located.size > _CHEAP_TEXT_BYTES)
                is_cheap = time.monotonic() - start < _CHEAP_SECONDS and not (self.is_recipe or is_corpus)
                after_first_row = None if located.is_shard else self._current_digest()

                def notes() -> dict[str, Any]:
                    can_make_a_few = not isinstance(prepared, list | tuple | Mapping) and not watch.has_rewritten_files
                    after_all_rows = self._current_digest()
                    changes_task = after_all_rows != self.digest
                    if changes_task and located.is_shard:
                        raise _changes_task_error()
                    return {
                        "files": watch.stamps(),
                        "warnings": messages,
                        "is_reusable": not changes_task or (can_make_a_few and after_all_rows == after_first_row),
                        # The comparison calls `prepare`, so it also repeats the change to the task.
                        "is_compared": can_make_a_few and (is_cheap or changes_task),
                    }

                threads = 0 if located.is_shard else self.config.threads
                yield Work(located.name, examples, source, notes, threads, self.config.max_cache_bytes)

    def _current_digest(self) -> str | None:
        """Returns the task's digest as it is now, or None if it has none."""
        if self.is_recipe or isinstance(self.dependencies, dependencies.Opaque):
            return self.digest
        with contextlib.suppress(dependencies.Opaque):
            return dependencies.of_task(self.task, self.options, without=self.empty_properties).digest
        return None

    @contextlib.contextmanager
    def _watching(self, source_files: Iterable[Any]) -> Iterator[side_files.Watch]:
        if self.is_recipe:
            yield self._recipe_watch
        else:
            watch = self._new_watch(source_files)
            with watch.listening():
                yield watch

    @functools.cached_property
    def _recipe_watch(self) -> side_files.Watch:
        return self._new_watch(())

    def _new_watch(self, source_files: Iterable[Any]) -> side_files.Watch:
        assert isinstance(self.dependencies, dependencies.Dependencies)
        # These caches differ from machine to machine, so their files are not side files.
        downloads = os.environ.get("HF_HOME") or user_cache().parent / "huggingface"
        caches = (user_cache(), jax.config.values["jax_compilation_cache_dir"], downloads)
        return side_files.Watch(self.dependencies, source_files, caches, self.config.cache_root)


@dataclasses.dataclass
class _TrackedNotes:
    """Tells whether the notes were taken, which happens only in the process that builds the entry."""

    notes: Callable[[], dict[str, Any]]
    was_called: bool = False

    def __call__(self) -> dict[str, Any]:
        self.was_called = True
        return self.notes()


def _examples(prepared: Any, located: Located) -> entries.Examples:
    """Returns the result of `prepare` as a source or a stream. Only a shard may be left without examples."""
    if isinstance(prepared, Iterator):
        first = list(itertools.islice(prepared, 1))
        if first or located.is_shard:
            return itertools.chain(first, prepared)
    elif len(source := as_source(prepared)) or located.is_shard:
        return source
    raise ConfigError(f"the task's `prepare` left no examples of {located.name}.")


def _changes_task_error() -> ConfigError:
    return ConfigError(
        "the task's `prepare` changes the task or a global. It is called once for each shard, in any order and in "
        "several processes, so no shard could see that change. Compute the value in `describe`, or keep it inside "
        "`prepare`. If it does not affect the rows, set the task's data_options."
    )
