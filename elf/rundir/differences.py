"""How two descriptions of a run differ: `then`, which a checkpoint stores, and `now`, which is this process's."""

import importlib.metadata
import json
import os
import platform
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from elf.config.schema import show
from elf.rundir import upgrade
from elf.rundir.manifest import RunInfo


class Change(NamedTuple):
    """A change of the task or the data. It gets a place in the run's history, under its name."""

    name: str
    before: Any
    now: Any
    problem: str
    key: str = ""
    """The key of the config that it concerns, if there is one."""
    is_excused: bool = False
    """Whether a correction in elf since the checkpoint's release may explain it. The user then need not accept it."""


def differences(old: Any, new: Any, key: str = "") -> dict[str, list[Any]]:
    """Returns [before, now] by dotted key."""
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return {} if old == new else {key: [old, new]}
    result: dict[str, list[Any]] = {}
    for name in {**old, **new}:
        result |= differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    return result


def of_config(then: RunInfo, now: RunInfo, defaults: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Returns [before, now] by dotted key. A key that elf has gained since the checkpoint had its default then."""
    config = json.loads(json.dumps(now.config))
    stored = upgrade.config_to_compare(then.config, then.version, config)
    return differences(_with_later_keys(stored, config, json.loads(json.dumps(defaults))), config)


def has_moved(then: RunInfo, now: RunInfo) -> bool:
    """Returns whether the devices or the libraries are other ones, so that the same code may round differently."""
    is_upgraded = any(now.libraries.get(name, version) != version for name, version in then.libraries.items())
    before, after = ((run.config["mesh"], run.platform, run.version) for run in (then, now))
    return is_upgraded or before != after


def of_constants(then: RunInfo, now: RunInfo) -> list[Change]:
    """Where they may have been rounded differently, it is left to the probe."""
    may_be_rounded = has_moved(then, now) or then.config["precision"] != now.config["precision"]
    if then.constants in (None, now.constants) or may_be_rounded:
        return []
    problem = "the task's `constants` are not those that this run had before."
    return [Change("constants", then.constants, now.constants, problem)]


def of_description(then: RunInfo, now: RunInfo) -> list[Change]:
    """Compares what `describe` gave for the same data. A run keeps its first `info`, so rounding does no harm."""
    if then.described in (None, now.described) or has_moved(then, now):
        return []
    problem = "the task's `describe` gives other values than before, and a run keeps the `info` that it began with."
    return [Change("describe", then.described, now.described, problem)]


def of_eval_sets(then: RunInfo, eval_sets: Mapping[str, Mapping[str, Any]]) -> list[Change]:
    changes = []
    for prefix, new in eval_sets.items():
        old = then.eval_sets.get(prefix, new)
        if old["digest"] != new["digest"]:
            counts = old["examples"], new["examples"]
            sizes = "" if counts[0] == counts[1] else " ({} examples then, {} now)".format(*counts)
            problem = (
                f"the evaluation data of {prefix}/ is not what this run had before{sizes}, so later scores cannot be "
                "compared with earlier ones. A best checkpoint is kept for each."
            )
            changes.append(Change(f"{prefix}/examples", old["digest"], new["digest"], problem))
    return changes


def of_lora_scale(then: RunInfo, now: RunInfo) -> list[Change]:
    before, after = ((run.config.get("lora") or {}).get("alpha") for run in (then, now))
    if None in (before, after) or before == after:
        return []
    problem = f"the adapters were trained with {before:g}, and {after:g} would rescale them."
    return [Change("lora.alpha", before, after, problem, "lora.alpha")]


def of_origins(then: RunInfo, now: RunInfo, keys: Iterable[str]) -> list[Change]:
    """Compares these of the `origins`. One that has been accepted before is no change."""
    found = []
    for key in keys:
        before, after = origins(then.config).get(key), now.origins.get(key)
        if after not in (None, before, then.origins.get(key)) and not _is_same_place(before, after):
            problem = f"it is {show(after)}, but the checkpoint's weights were made with {show(before)}."
            found.append(Change(key, before, after, problem, key))
    return found


def origins(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys that name what a run's weights are made from, where the config has them."""
    keys = (("init", "from"), ("task", "pretrained"), ("task", "tokenizer"), ("task", "encoder"))
    values = {f"{section}.{name}": (config.get(section) or {}).get(name) for section, name in keys}
    return {key: value for key, value in values.items() if value is not None}


def platform_of(mesh: Mesh) -> dict[str, str]:
    versions = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax", "optax")}
    return versions | {
        "devices": f"{mesh.size} x {mesh.devices.flat[0].device_kind}",
        "hosts": str(jax.process_count()),
    }


def libraries() -> dict[str, str]:
    """Returns the version of each imported library, and the kind of processor. Any of them may change the rounding."""
    # Asking a lazy module for an attribute would import it.
    top_level = {name: module for name, module in list(sys.modules.items()) if "." not in name}
    versions = {name: getattr(module, "__dict__", {}).get("__version__") for name, module in top_level.items()}
    instructions = np.show_config(mode="dicts")["SIMD Extensions"].get("found", ())
    processor = " ".join([platform.machine(), *instructions])
    return {name: version for name, version in versions.items() if isinstance(version, str)} | {"processor": processor}


def _is_same_place(before: Any, now: Any) -> bool:
    """Returns whether both are paths of one file or folder, which may have been moved, as to a job's own disk."""
    if not (isinstance(before, str) and isinstance(now, str) and os.path.exists(now)):
        return False
    if os.path.exists(before):
        return os.path.samefile(before, now)
    return os.path.basename(os.path.normpath(before)) == os.path.basename(os.path.normpath(now))


def _with_later_keys(stored: Any, now: Any, defaults: Any) -> Any:
    """Returns a stored config with the default of each key that elf has gained since."""
    if not all(isinstance(section, Mapping) for section in (stored, now, defaults)):
        return stored
    filled = {key: _with_later_keys(value, now.get(key), defaults.get(key)) for key, value in stored.items()}
    return filled | {key: defaults[key] for key in now if key not in stored and key in defaults}
