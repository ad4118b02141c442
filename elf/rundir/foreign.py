"""Checkpoints of a plain Flax TrainState, as the original ELF code writes them: an Orbax folder or a msgpack file."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import serialization

from elf.errors import ConfigError, listing, suggest
from elf.rundir.faults import without_repeated_errors
from elf.storage import files, for_orbax

_TREES = {"ema": "ema_params1", "raw": "params"}


def find(path: Path, step: Any) -> Path | None:
    """Returns the checkpoint at `path` or among its `checkpoint_<step>` entries, or None if there is none."""
    names = ((re.fullmatch(r"checkpoint_(\d+)", entry.name), entry) for entry in path.glob("checkpoint_*"))
    steps = {int(match[1]): entry for match, entry in names if match}
    if steps and step is not None and step not in steps:
        raise ConfigError(f"{path} has no checkpoint_{step}. It has {listing(sorted(steps, reverse=True))}.", "step")
    if steps:
        return steps[max(steps) if step is None else step]
    is_orbax = path.is_dir() and (path / "_METADATA").exists()
    is_msgpack = not path.is_dir() and path.exists() and path.suffix in ("", ".msgpack")
    is_checkpoint = is_orbax or is_msgpack
    if is_checkpoint and step is not None:
        raise ConfigError(f"{path} is one checkpoint. Remove this key.", "step")
    return path if is_checkpoint else None


def read(path: Path, weights: str | None) -> Any:
    """Returns the parameters. By default they are those of the EMA, where there is one."""
    path = files.local_copy(path)
    try:
        if path.is_dir():
            return _from_orbax(path, weights)
        state = serialization.msgpack_restore(path.read_bytes())
        return state[_tree_name(path, state, weights)]
    except ConfigError:
        raise
    except Exception as error:  # Orbax and msgpack raise every kind.
        raise ConfigError(
            f"cannot read the checkpoint {path} ({type(error).__name__}: {error!s:.200}).", "from"
        ) from None


def _from_orbax(path: Path, weights: str | None) -> Any:
    """Reads only the chosen tree, and onto the host, since the devices that saved it are not here."""
    with without_repeated_errors(), contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
        stored = handler.metadata(for_orbax.path(path)).tree
        name = _tree_name(path, stored, weights)
        target = {name: stored[name]}
        options = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), target)
        return handler.restore(
            for_orbax.path(path), args=ocp.args.PyTreeRestore(target, options, partial_restore=True)
        )[name]


def _tree_name(path: Path, state: Mapping[str, Any], weights: str | None) -> str:
    kinds = [kind for kind, name in _TREES.items() if name in state]
    if not kinds:
        raise ConfigError(f"{path} has no `params`, only {listing(state)}.", "from")
    if weights and weights not in kinds:
        raise ConfigError(f"{path} has no weights {weights!r}. {suggest(weights, kinds)}", "weights")
    return _TREES[weights or kinds[0]]
