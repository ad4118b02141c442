"""Reading a run's weights from its directory alone."""

import os
from typing import Any

from elf import trees
from elf.checkpoint import form, store
from elf.config.paths import local_path
from elf.errors import ConfigError, listing, suggest
from elf.task import Variables


def load(workdir: str | os.PathLike[str], *, weights: str | None = None, step: int | None = None) -> Variables:
    """A run's whole variables, as nested dicts of NumPy arrays.

    `weights` is `raw`, `ema`, `ema2`, ...; by default `ema` if the run keeps one. `step` is by default the newest.
    """
    root = local_path(workdir)
    saved = store.steps(root)
    if not saved:
        raise ConfigError(f"{workdir} has no checkpoint." if root.is_dir() else f"there is no run directory {workdir}.")
    if step is not None and step not in saved:
        raise ConfigError(f"{workdir} has no checkpoint of step {step!r}. It has {listing(saved[::-1], 20)}.", "step")
    paths: dict[str, Any] = {}

    def wanted(manifest: dict[str, Any]) -> Any:
        paths.update(_stored_names(manifest, weights))
        return paths

    try:
        checkpoint = form.read(store.folder(root, saved[-1] if step is None else step), wanted)
    except form.Damaged as damage:
        raise ConfigError(f"the checkpoint is damaged: {damage}.") from None
    return trees.nest((path, checkpoint.arrays[name]) for name, path in paths.items())


def _stored_names(manifest: dict[str, Any], weights: str | None) -> dict[str, Any]:
    """Each variable's path, by the name of its array. An average keeps no copy of a frozen parameter."""
    kinds = manifest["facts"]["weights"]
    weights = weights or ("ema" if "ema" in kinds else "raw")
    if weights not in kinds:
        raise ConfigError(f"this run has no weights {weights!r}. {suggest(weights, kinds)}", "weights")
    names = {trees.name_of(path): path for path in manifest["facts"]["variables"]}
    return {
        f"{weights if f'{weights}/{name}' in manifest['arrays'] else 'raw'}/{name}": path
        for name, path in names.items()
    }
