"""Turns located data into a run's examples, through the cache, the slice and the task's `prepare`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from elf.data import cache, fingerprint, json_types, labels
from elf.data.config import DataConfig
from elf.data.locate import Located
from elf.data.preparing import Preparer
from elf.data.source import ClassNames, Source
from elf.errors import during
from elf.task import Task, hook


class Dataset:
    """One source of a run. Each stage is read only if it is asked for and the cache lacks it."""

    def __init__(self, located: Located, config: DataConfig, numbering: ClassNames | None = None) -> None:
        """`numbering` is the training data's class names, for a source that is evaluated on."""
        self.name = located.name
        self.is_jsonl = located.is_jsonl
        self.config = config
        self._located = located
        self._numbering = numbering or {}
        self._folder = None if located.identity is None else cache.folder_for(config.cache_root, located.identity)

    @functools.cached_property
    def _cached(self) -> Source | None:
        return cache.read(self._folder) if self._folder and not self._located.is_text else None

    @functools.cached_property
    def _whole(self) -> Source:
        return self._located.read() if self._cached is None else self._cached

    @functools.cached_property
    def raw(self) -> Source:
        """The examples as the files hold them. They are not cached yet, since `prepare` may make them far smaller."""
        return labels.renumbered(self._located.sliced(self._whole), self._numbering)

    @property
    def class_names(self) -> ClassNames:
        return {} if self._located.is_text else self.raw.class_names

    def described(self, task: Task, options: Mapping[str, Any] | None, describe: Callable[[Source], Any]) -> Any:
        """Returns what `describe` gives. For a text file that is cached, so a restart makes no pass over a corpus."""
        located = self._located
        if not located.is_text:
            return describe(self.raw)
        preparer = Preparer(task, options, located, self.config)
        return preparer.describe((located.identity, located.bounds), lambda: describe(self.raw))

    def examples(self, task: Task, options: Mapping[str, Any] | None, *, train: bool) -> Source:
        """Returns the examples to load. `options` are the task's keys in the config, or None for a task from Python."""
        located = self._located
        if hook(task, "prepare"):
            content = located.identity or fingerprint.of_whole(self.raw)
            identity = content and (content, located.bounds, sorted(self._numbering.items()))
            with during(f"preparing {self.name}"):
                prepared = Preparer(task, options, located, self.config).prepare(
                    identity, lambda: self.raw, train=train
                )
            if prepared is not None:
                return prepared
        if not self._folder or self._cached is not None:
            return self.raw
        cached = located.sliced(cache.write(self._folder, self._whole, self.name, self.config.threads))
        return labels.renumbered(cached, self._numbering)

    def first_gaps(self, task: Task) -> dict[tuple[str, ...], int]:
        """Returns each field's first row without numbers. Call it after `examples`, since cached rows have no gaps."""
        if not (self.is_jsonl and self._folder) or hook(task, "prepare") or cache.read_notes(self._folder) is not None:
            return {}
        return json_types.find_gaps(self.raw)
