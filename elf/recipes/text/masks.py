"""Warns of fields that other trainers use to leave tokens out of the loss, and that a recipe does not read."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import elf

_MASKS = ("loss_mask", "loss_masks", "loss_weights", "completion_mask", "assistant_masks", "attention_mask")
SKIPPED_LABEL = -100  # Hugging Face gives this label to a token that is not trained on.


def checked(source: Any, names: Sequence[str]) -> Iterator[tuple[int, Mapping[str, Any]]]:
    """Yields rows with their indices, for the fields `names`. The first in which another mask matters is named."""
    unreported = [name for name in ("labels", *_MASKS) if name not in names]
    for index, row in source.numbered([*names, *unreported]):
        if row.keys().isdisjoint(unreported):
            yield index, row
            continue
        for name in [name for name in unreported if changes_the_loss(name, row)]:
            unreported.remove(name)
            warnings.warn(
                f"{source.where(index)} has {name!r}, which is ignored: it keeps no token out of training, not even "
                "prompts or padding. Delete the field if you mean that, or else write a task whose loss uses it.",
                elf.ElfWarning,
                stacklevel=1,
            )
        yield index, row


def is_per_token(value: Any) -> bool:
    """Returns whether a value is a list, and not for example a document's class."""
    return isinstance(value, list | tuple | np.ndarray) and getattr(value, "ndim", 1) > 0


def changes_the_loss(name: str, row: Mapping[str, Any]) -> bool:
    if not is_per_token(row.get(name)):
        return False
    values = _as_array(row[name])
    if name == "labels":
        return not np.array_equal(values, row["input_ids"]) if "input_ids" in row else SKIPPED_LABEL in values
    is_masked = values != 1
    if is_per_token(row.get("labels")) and np.shape(labels := _as_array(row["labels"])) == values.shape:
        # Labels may say the same already. But they do not stop attention to padding that comes before them.
        counts = labels != SKIPPED_LABEL
        is_masked &= counts[::-1].cumsum()[::-1] > 0 if name == "attention_mask" else counts
    return bool(is_masked.any())


def _as_array(value: Any) -> np.ndarray:
    return value if isinstance(value, np.ndarray) else np.array(value, object)
