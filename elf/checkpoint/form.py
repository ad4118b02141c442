"""One checkpoint on disk: named arrays in Orbax's format, and a manifest that describes and checks them.

docs/checkpoints.md gives the format. Any change to it needs a new FORMAT and a way to read the old one.
"""

import dataclasses
import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from elf.checkpoint.checksums import checksums
from elf.checkpoint.noise import silence_orbax
from elf.errors import ConfigError, listing

FORMAT = 1


class Damaged(Exception):
    """The files of a checkpoint are not what was saved."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    step: int
    arrays: Mapping[str, Any]
    """By name, such as `raw/params/head/kernel`."""
    facts: Mapping[str, Any]
    """What else a resume or a reader needs, as JSON."""


def save_arguments(checkpoint: Checkpoint) -> ocp.args.Composite:
    sums = checksums(checkpoint.arrays)
    arrays = {
        name: {"shape": array.shape, "dtype": str(array.dtype), "checksum": sums[name]}
        for name, array in checkpoint.arrays.items()
    }
    content = json.loads(
        json.dumps({"format": FORMAT, "step": checkpoint.step, "arrays": arrays, "facts": checkpoint.facts})
    )
    stored = {_key(name): array for name, array in checkpoint.arrays.items() if array.size}  # Orbax refuses empty ones
    return ocp.args.Composite(
        arrays=ocp.args.PyTreeSave(stored), manifest=ocp.args.JsonSave(content | {"sha256": _digest(content)})
    )


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / "manifest" / "metadata").read_bytes())
        intact = manifest.pop("sha256") == _digest(manifest)
    except PermissionError as error:
        raise ConfigError(f"cannot read {error.filename}: {error.strerror}.") from None
    except (OSError, ValueError, KeyError, AttributeError, TypeError) as error:
        raise Damaged(f"its manifest cannot be read ({type(error).__name__})") from None
    if not intact:
        raise Damaged("its manifest fails its checksum")
    if manifest["format"] > FORMAT:
        raise ConfigError(f"{folder} has format {manifest['format']}, and this elf reads up to {FORMAT}. Upgrade elf.")
    if str(manifest["step"]) != folder.name:
        raise Damaged(f"it holds step {manifest['step']}")
    return manifest


def read(folder: Path, names: Iterable[str] | None = None, sharding: Any = None) -> Checkpoint:
    """These arrays, or all, verified. NumPy arrays, unless a sharding is given."""
    manifest = read_manifest(folder)
    entries = {name: manifest["arrays"][name] for name in names or manifest["arrays"]}
    shapes = {name: jax.ShapeDtypeStruct(e["shape"], jnp.dtype(e["dtype"])) for name, e in entries.items()}
    target = {_key(name): shape for name, shape in shapes.items() if math.prod(shape.shape)}
    how = ocp.ArrayRestoreArgs(sharding=sharding) if sharding else ocp.RestoreArgs(restore_type=np.ndarray)
    arguments = ocp.args.PyTreeRestore(target, restore_args=dict.fromkeys(target, how), partial_restore=True)
    silence_orbax()
    try:
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as reader:
            found = reader.restore(folder / "arrays", args=arguments)
    except (MemoryError, jax.errors.JaxRuntimeError):
        raise  # the machine's trouble, not the checkpoint's
    except Exception as error:  # Orbax raises every kind, bare Exception too
        raise Damaged(f"its arrays cannot be read ({type(error).__name__}: {str(error)[:100].strip()})") from None
    arrays = {
        name: found[_key(name)] if _key(name) in target else np.zeros(s.shape, s.dtype) for name, s in shapes.items()
    }
    # Orbax hands back the description of an array that it does not find, and does not notice a flipped bit.
    whole = {n: a for n, a in arrays.items() if isinstance(a, jax.Array | np.ndarray | np.generic)}
    whole = {n: a for n, a in whole.items() if (a.shape, a.dtype) == (shapes[n].shape, shapes[n].dtype)}
    sums = checksums(whole)
    if wrong := [name for name, entry in entries.items() if sums.get(name) != entry["checksum"]]:
        raise Damaged(f"the checksum is wrong for {listing(wrong, 3)}")
    return Checkpoint(manifest["step"], arrays, manifest["facts"])


def _key(name: str) -> str:
    """Orbax makes paths of names. Only these characters could give two names one path."""
    return name.replace("%", "%25").replace(".", "%2E").replace("/", ".")


def _digest(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
