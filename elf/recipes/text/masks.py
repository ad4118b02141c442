"""The fields by which a tokenised row keeps tokens out of the loss, as other trainers read them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_LOSS_MASKS = ("loss_mask", "loss_masks", "loss_weights", "completion_mask", "assistant_masks")
_SKIPPED_LABEL = -100  # Hugging Face gives this label to a token that is not trained on.
FIELDS = ("labels", "attention_mask", *_LOSS_MASKS)


def that_matter(row: Mapping[str, Any]) -> list[str]:
    """Returns the fields that ask for another loss than that of every token."""
    names = []
    for name in FIELDS:
        if _is_per_token(row.get(name)):
            values = np.array(row[name], object)
            if name != "labels":
                matters = (values != 1).any()
            elif row.get("input_ids") is None:  # They may be a document's classes.
                matters = _SKIPPED_LABEL in values
            else:
                matters = not np.array_equal(values, row["input_ids"])
            if matters:
                names.append(name)
    return names


def applied(row: Mapping[str, Any], ids: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the ids without their padding, and whether each is trained on, if the row says so.

    It raises a ValueError for a mask that does not fit.
    """
    given = {name: np.asarray(row[name]) for name in FIELDS if _is_per_token(row.get(name))}
    for name, values in given.items():
        if name == "labels":
            if values.shape != ids.shape or ((values != ids) & (values != _SKIPPED_LABEL)).any():
                raise ValueError(
                    "it has labels that are not its input_ids. Each label must be the id in the same place, or -100. "
                    "Do not shift them"
                )
            given[name] = values != _SKIPPED_LABEL
        elif values.shape != ids.shape or not np.isin(values, (0, 1)).all():
            raise ValueError(f"its {name} must have a 0 or a 1 for each of its {len(ids)} ids")
    is_real = given.pop("attention_mask", np.ones(len(ids))).astype(bool)
    is_trained = np.logical_and.reduce(list(given.values()))[is_real] if given else None
    return ids[is_real], is_trained


def _is_per_token(value: Any) -> bool:
    """Returns whether a value is a list, and not for example a document's class."""
    return isinstance(value, list | tuple | np.ndarray) and getattr(value, "ndim", 1) > 0
