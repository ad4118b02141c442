"""Detects when a cast to a narrower type changes an array's values by more than ordinary rounding."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_MAX_ERROR = 0.5  # Beyond this, neighbouring whole numbers become equal.
_MAX_FRACTION_OF_RANGE = 0.05
_MIN_VALUES_FOR_RANGE = 8  # Fewer values may lie close together by chance.


def worst_loss(array: Any, dtype: Any, *, by_range: bool = True) -> str | None:
    """Returns words such as `999 becomes 1000` if the cast changes a value by more than ordinary rounding.

    That is so if it moves a value by more than a half, or with `by_range` by 5% of the range of all the values.
    An integer type must hold every value exactly.
    """
    if array.dtype == dtype or np.can_cast(array.dtype, dtype):
        return None
    values = _host_values(array)
    values = values[np.isfinite(values)]
    if not values.size:
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        castable = values if jnp.issubdtype(dtype, jnp.complexfloating) else values.real
        narrowed = castable.astype(dtype)
    if jnp.issubdtype(dtype, jnp.inexact):
        widened = narrowed.astype(np.result_type(values, np.float32))
        errors = np.abs(widened - values)
        limit = _MAX_ERROR
        if by_range and values.size >= _MIN_VALUES_FOR_RANGE:
            spread = np.abs(values - values[0]).max()
            if spread:
                limit = min(limit, _MAX_FRACTION_OF_RANGE * spread)
    else:
        errors = narrowed != values
        limit = 0.0
    worst = errors.argmax()
    if errors[worst] > limit:
        return f"{values[worst]!s} becomes {narrowed[worst].item()!s}"
    return None


def _host_values(array: Any) -> np.ndarray:
    """Returns the part of the array that this host holds, flattened."""
    parts = [shard.data for shard in array.addressable_shards] if isinstance(array, jax.Array) else [array]
    return np.concatenate([np.ravel(np.asarray(part)) for part in parts])
