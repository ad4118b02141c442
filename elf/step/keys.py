"""Every random key of a run. Each comes from the seed and a position in the run, never from the key before it."""

import enum
import zlib
from typing import Any

import jax


class Use(enum.IntEnum):
    """What a key is for. These numbers are part of every stored run."""

    INIT = 0
    TRAIN_CALL = 1
    TRAIN_ROW = 2
    EVAL_CALL = 3
    EVAL_ROW = 4
    EVAL_TASK = 5
    SAMPLE = 6
    ADAPTER = 7
    PHASE = 8


def derive(root: jax.Array, use: Use, *positions: Any) -> jax.Array:
    key = jax.random.fold_in(root, int(use))
    for position in positions:
        key = jax.random.fold_in(key, position)
    return key


def of_phase(root: jax.Array, phase: str | None) -> jax.Array:
    """Returns the key from which a phase derives its others."""
    return derive(root, Use.PHASE, zlib.crc32(phase.encode())) if phase else root


def for_rows(key: jax.Array, positions: jax.Array) -> jax.Array:
    return jax.vmap(jax.random.fold_in, (None, 0))(key, positions)
