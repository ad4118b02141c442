"""Caches the results of a task's `describe` and `prepare`, and reuses them while nothing that they read has changed.

Three things guard a result. Its key covers the task's code and values. The side files that the task read are stored
with it. And where `prepare` makes its rows one at a time, a few are made again and compared.

A call may also change the task, for example by fitting a scaler. Its result is then reused only if the change is
complete once the first row is made, because a run that reuses it makes only a few rows.

Warnings about the data are stored with a result and repeated when it is reused, since their cause is still there.
"""

import contextlib
import copy
import dataclasses
import itertools
import os
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from elf import console
from elf.data import cache, dependencies, side_files
from elf.data.config import DataConfig
from elf.data.locate import Located
from elf.data.source import Source, as_example, as_source, fields
from elf.errors import ConfigError, ElfWarning, warn
from elf.storage.paths import user_cache
from elf.task import Batch, Task, hook

_COMPARED_ROWS = 4
_CHEAP_SECONDS = 1.0
_CHEAP_TEXT_BYTES = 2**24
# Floats may differ by this fraction of a field's largest value, since another machine may have prepared the entry.
_TOLERANCE = 0.01
_UNCHANGED = object()  # This stands for the result of a `prepare` that returns its source.


@dataclasses.dataclass(frozen=True)
class Preparer:
    """Runs a task's `describe` and `prepare` on one source, through the cache."""

    task: Task
    options: Mapping[str, Any] | None
    """The task's keys in the config, or None for a task that was made in Python."""
    located: Located
    config: DataConfig

    def describe(self, identity: object, describe: Callable[[], Any]) -> Any:
        """Returns what `describe` gives, or gave before for data with this `identity`."""
        if not hook(self.task, "describe"):
            return describe()
        try:
            deps = dependencies.of_task(self.task, self.options)
        except dependencies.Opaque:
            return describe()
        file = cache.folder_for(self.config.cache_root, identity, deps.digest).with_suffix(".json")
        stored = cache.recall(file)
        if stored and side_files.are_unchanged(stored["files"]):
            _repeat_warnings(stored.get("warnings", ()))
            return stored["info"]
        with self._watching(deps) as watch, _recording_warnings() as messages:
            info = describe()
        if self._current_digest(deps) == deps.digest:  # A call that changes the task must run every time.
            cache.remember(file, {"info": info, "files": watch.stamps(), "warnings": messages})
        return info

    def prepare(self, identity: object, read: Callable[[], Source], *, train: bool) -> Source | None:
        """Returns the prepared examples, or None if `prepare` gives its source back. No `identity` means no cache."""

        def prepare() -> Any:
            prepared = self.task.prepare(read(), train=train)
            return _UNCHANGED if prepared is read() else prepared

        if not identity:
            return self._uncached(prepare)
        try:
            deps = dependencies.of_task(self.task, self.options)
        except dependencies.Opaque as error:
            return self._uncached(prepare, f"uses a value that cannot be compared between runs ({error})")
        return self._cached((identity, deps.digest, train), deps, prepare)

    def _uncached(self, prepare: Callable[[], Any], obstacle: str = "") -> Source | None:
        prepared = prepare()
        if prepared is _UNCHANGED:
            return None
        if obstacle:
            console.say(
                f"The result of `prepare` for {self.located.name} is not reused, because the task {obstacle}. "
                "Keep that value inside `prepare`, or set the task's data_options."
            )
        return cache.uncached(_not_empty(prepared, self.located.name))

    def _cached(self, key: object, deps: dependencies.Dependencies, prepare: Callable[[], Any]) -> Source | None:
        """Returns the examples of the first entry for `key` that is still valid, or writes a new entry.

        A stale entry is not deleted, since a live run may be reading it. The new one gets the next version number.
        """
        for version in itertools.count():
            folder = cache.folder_for(self.config.cache_root, key, version)
            notes = cache.read_notes(folder)
            if not notes:
                break
            if not side_files.are_unchanged(notes["files"]):
                continue
            if not notes["is_reusable"]:
                return self._uncached(prepare, "has a value that `prepare` changes")
            cached = cache.read(folder)
            if cached is None:
                break
            with _recording_warnings() as messages:
                is_stale = notes["is_compared"] and _is_stale(cached, prepare)
            if not is_stale:
                _repeat_warnings(notes.get("warnings", ()), already_shown=messages)
                return cached
        examples, is_new = self._write(folder, deps, prepare)
        if examples is not None and not is_new and not notes and cache.read_notes(folder):
            # Another run wrote the entry in the meantime, so it needs the checks above.
            return self._cached(key, deps, prepare)
        return examples

    def _write(
        self, folder: Path, deps: dependencies.Dependencies, prepare: Callable[[], Any]
    ) -> tuple[Source | None, bool]:
        """Returns the examples, and whether this call stored them."""
        notes: dict[str, Any] = {}
        with self._watching(deps) as watch, _recording_warnings() as messages:
            start = time.monotonic()
            prepared = prepare()
            if prepared is _UNCHANGED:
                return None, False
            examples = _not_empty(prepared, self.located.name)
            if isinstance(examples, Source):
                examples[0]  # This makes the first row. For a stream, `_not_empty` has already made it.
            is_cheap = time.monotonic() - start < _CHEAP_SECONDS and self._is_worth_comparing
            after_first_row = self._current_digest(deps)

            def finished_notes() -> dict[str, Any]:
                is_lazy = not isinstance(prepared, list | tuple | Mapping)
                can_make_a_few = is_lazy and not watch.has_rewritten_files
                after_all_rows = self._current_digest(deps)
                changes_task = after_all_rows != deps.digest
                notes["files"] = watch.stamps()
                notes["warnings"] = messages
                notes["is_reusable"] = not changes_task or (can_make_a_few and after_all_rows == after_first_row)
                # The comparison calls `prepare`, so it also repeats the change to the task.
                notes["is_compared"] = can_make_a_few and (is_cheap or changes_task)
                return notes

            stored = cache.write(folder, examples, self.located.name, self.config.threads, finished_notes)
        return stored, bool(notes)

    def _current_digest(self, deps: dependencies.Dependencies) -> str | None:
        """Returns the task's digest now, ignoring the cached properties that were empty in `deps`, or None."""
        with contextlib.suppress(dependencies.Opaque):
            return dependencies.of_task(self.task, self.options, without=deps.empty_properties).digest
        return None

    @contextlib.contextmanager
    def _watching(self, deps: dependencies.Dependencies) -> Iterator[side_files.Watch]:
        # These caches differ from machine to machine, so their files are not side files.
        downloads = os.environ.get("HF_HOME") or user_cache().parent / "huggingface"
        caches = (user_cache(), jax.config.values["jax_compilation_cache_dir"], downloads)
        watch = side_files.Watch(deps, self.located.files, caches, self.config.cache_root)
        if self._is_recipe:
            yield watch
        else:
            with watch.listening():
                yield watch

    @property
    def _is_recipe(self) -> bool:
        """Whether the task is one of elf's own, which read only what their options name."""
        return type(self.task).__module__.startswith("elf.")

    @property
    def _is_worth_comparing(self) -> bool:
        """Whether a restart should make a few rows again and compare them with the cached ones.

        Recipes do not need that. For a large text file it is too slow, since opening one takes a full pass.
        """
        is_corpus = self.located.text_bytes > _CHEAP_TEXT_BYTES
        return not (self._is_recipe or is_corpus)


def _not_empty(prepared: Any, name: str) -> cache.Examples:
    """Returns the result of `prepare` as a source or a stream, and raises a ConfigError if it has no examples."""
    if isinstance(prepared, Iterator):
        if first := list(itertools.islice(prepared, 1)):
            return itertools.chain(first, prepared)
    elif len(source := as_source(prepared)):
        return source
    raise ConfigError(f"the task's `prepare` left no examples of {name}.")


def _is_stale(cached: Source, prepare: Callable[[], Any]) -> bool:
    """Returns whether `prepare` now gives other rows than the cached ones.

    A random `prepare`, whose rows differ at every call, does not make its entry stale.
    """
    length, rows = _some_rows(prepare(), len(cached))
    if length in (None, len(cached)):
        cached_rows = {index: cached[index] for index in rows}
        if _are_alike(rows, cached_rows):
            return False
    length_again, rows_again = _some_rows(prepare(), len(cached))
    return length == length_again and _are_alike(rows, rows_again)


def _some_rows(prepared: Any, cached_length: int) -> tuple[int | None, dict[int, Batch]]:
    """Returns the number of examples, or None if it is not known yet, and a few of them by index."""
    if prepared is _UNCHANGED:
        return 0, {}
    if not isinstance(prepared, Iterator):
        source = as_source(prepared)
        indices = np.linspace(0, len(source) - 1, min(len(source), _COMPARED_ROWS), dtype=int).tolist()
        return len(source), {index: source[index] for index in indices}
    rows = {}
    for index, row in enumerate(itertools.islice(prepared, _COMPARED_ROWS)):
        rows[index] = copy.deepcopy(as_example(row))  # A generator may fill the same buffer again.
    has_ended = len(rows) < _COMPARED_ROWS
    if has_ended or len(rows) > cached_length:
        return len(rows), rows
    return None, rows


def _are_alike(rows: Mapping[int, Batch], others: Mapping[int, Batch]) -> bool:
    values = fields(rows)  # type: ignore[arg-type]
    other_values = fields(others)  # type: ignore[arg-type]
    if values.keys() != other_values.keys():
        return False
    return all(_is_near(value, other_values[path]) for path, value in values.items())


def _is_near(value: Any, other: Any) -> bool:
    value, other = np.asarray(value), np.asarray(other)
    are_floats = value.dtype.kind in "fc" and other.dtype.kind in "fc"
    if value.shape != other.shape or not are_floats:
        return np.array_equal(value, other)
    largest = float(np.abs(value[np.isfinite(value)]).max(initial=0))
    return np.allclose(value, other, rtol=0, atol=_TOLERANCE * largest, equal_nan=True)


@contextlib.contextmanager
def _recording_warnings() -> Iterator[list[str]]:
    """Yields a list that collects the text of each ElfWarning that is shown inside the block."""
    messages: list[str] = []
    show = warnings.showwarning

    def record(message: Warning | str, category: type[Warning], *location: Any) -> None:
        if issubclass(category, ElfWarning) and str(message) not in messages:
            messages.append(str(message))
        show(message, category, *location)

    warnings.showwarning = record  # type: ignore[assignment]
    try:
        yield messages
    finally:
        warnings.showwarning = show


def _repeat_warnings(messages: Iterable[str], *, already_shown: Collection[str] = ()) -> None:
    for message in messages:
        if message not in already_shown:
            warn(message)
