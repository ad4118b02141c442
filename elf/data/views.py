"""A task's view of its prepared rows, such as windows of tokens. It is made anew at each start, and never cached."""

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np

from elf.data.source import Content, Source, as_source
from elf.errors import ConfigError, during
from elf.task import Batch, Task, hook


class ViewError(ConfigError):
    """The task's `examples` has refused rows that were prepared without any fault."""


class View(Source):
    def __init__(self, rows: Source, view: Any) -> None:
        self.rows = rows
        self.view = view
        """What `Task.examples` returned."""
        self.class_names = rows.class_names
        self.is_in_memory = rows.is_in_memory
        self.is_quick = hasattr(view, "_batch")
        self._examples = as_source(view)

    def __len__(self) -> int:
        return len(self._examples)

    def example(self, index: int) -> Batch:
        return self._examples.example(index)

    def take(self, indices: np.ndarray) -> Batch:
        if self.is_quick:  # The recipes' views fill a batch's arrays themselves, which is much faster.
            return self.view._batch(indices)
        return self._examples.take(indices)

    def contents(self, rows: range) -> list[Content] | None:
        return self.rows.contents(range(len(self.rows)))  # Any example may be made from any row.

    def where(self, index: int) -> str:
        return str(self.view.where(index)) if hasattr(self.view, "where") else super().where(index)

    def explain(self, index: int, losses: np.ndarray) -> tuple[str, str | None]:
        return self.view._explain(index, losses) if hasattr(self.view, "_explain") else super().explain(index, losses)


def viewed(task: Task, rows: Source, name: str, *, train: bool) -> Source:
    """Returns what the task's `examples` makes of the rows."""
    if not _has_view(task):
        return rows
    with during(f"making the examples of {name}"):
        try:
            view = task.examples(rows, train=train)
        except ConfigError as error:
            if type(error) is not ConfigError:
                raise
            raise ViewError(error.problem, error.key) from None
    if view is rows:
        return rows
    if isinstance(view, Iterator):
        raise ConfigError("the task's `examples` yields its rows. Return an object with __len__ and __getitem__.")
    source = View(rows, view)
    if not len(source):
        raise ConfigError(f"the task's `examples` left no examples of {name}.")
    return source


def _has_view(task: Task) -> bool:
    """Returns whether the task has the method `examples`. An older task may use that name for something else."""
    try:
        inspect.signature(hook(task, "examples")).bind(None, train=True)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return False
    return True
