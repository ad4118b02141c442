"""Warns of fields that other trainers use to leave tokens out of the loss, and that a recipe does not read."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import elf

_MASKS = ("loss_mask", "loss_masks", "loss_weights", "completion_mask", "assistant_masks", "attention_mask")
SKIPPED_LABEL = -100  # Hugging Face gives this label to a token that is not trained on.


def checked(source: Any, names: Sequence[str]) -> Iterator[tuple[int, Mapping[str, Any]]]:
    """Yields the rows with their indices, for a caller that reads the fields `names`.

    For each mask that is not among those, it warns of the first row in which that mask would change the loss.
    """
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
    """Returns whether a trainer that reads the row's field `name` would get another loss than one that ignores it."""
    if not is_per_token(row.get(name)):
        return False
    values = _as_array(row[name])
    if name == "labels":
        if "input_ids" in row:
            return not np.array_equal(values, row["input_ids"])
        return SKIPPED_LABEL in values
    is_masked = values != 1
    labels = _as_array(row["labels"]) if is_per_token(row.get("labels")) else None
    if labels is not None and labels.shape == values.shape:
        # The labels may leave out the same tokens already.
        matters = labels != SKIPPED_LABEL
        if name == "attention_mask":  # A token is attended to if any trained token comes at or after it.
            matters = matters[::-1].cumsum()[::-1] > 0
        is_masked &= matters
    return bool(is_masked.any())


def _as_array(value: Any) -> np.ndarray:
    return value if isinstance(value, np.ndarray) else np.array(value, object)
