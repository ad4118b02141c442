"""Warns of fields that other trainers use to leave tokens out of the loss. The recipes train on every token."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import elf

_MASKS = ("loss_mask", "loss_masks", "loss_weights", "completion_mask", "assistant_masks", "attention_mask")
_SKIPPED_LABEL = -100  # Hugging Face gives this label to a token that is not trained on.


def checked(source: Any, names: Sequence[str]) -> Iterator[tuple[int, Mapping[str, Any]]]:
    """Yields rows with their indices, for the fields `names`. The first in which a mask matters gets a warning."""
    unreported = ["labels", *_MASKS]
    for index, row in source.numbered([*names, *unreported]):
        if row.keys().isdisjoint(unreported):
            yield index, row
            continue
        for name in [name for name in unreported if name in row and _changes_the_loss(name, row)]:
            unreported.remove(name)
            warnings.warn(
                f"{source.where(index)} has {name!r}, which is ignored: every token is trained on, prompts and padding "
                "too. Delete the field if you mean that, or else write a task whose loss uses it.",
                elf.ElfWarning,
                stacklevel=1,
            )
        yield index, row


def _changes_the_loss(name: str, row: Mapping[str, Any]) -> bool:
    value = row[name]
    if not isinstance(value, list | tuple | np.ndarray) or getattr(value, "ndim", 1) == 0:
        return False  # It is not a value for each token, but for example a document's class.
    values = value if isinstance(value, np.ndarray) else np.array(value, object)
    if name != "labels":
        return bool((values != 1).any())
    if "input_ids" in row:
        return not np.array_equal(values, row["input_ids"])
    return bool((values == _SKIPPED_LABEL).any())
