"""One checkpoint on disk: named arrays in Orbax's format, and a manifest that describes and checks them.

docs/checkpoints.md gives the format. Any change to it needs a new FORMAT and a way to read the old one.
"""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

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


def read_outline(folder: Path) -> Checkpoint:
    """With shapes in place of the arrays."""
    return _outline(read_manifest(folder))


def read(
    folder: Path, places: Mapping[str, Any] | None = None, any_of: Callable[[Any], Any] = lambda own: own
) -> Checkpoint:
    """The arrays that `places` names, or all, verified. Each gets its sharding there, or for None is NumPy's.

    Hosts that read their parts together give `any_of`, which finds the damage that only one of them saw.
    """
    manifest = read_manifest(folder)
    outline = _outline(manifest)
    places = dict.fromkeys(outline.arrays) if places is None else places
    shapes = {name: outline.arrays[name] for name in places}
    found, trouble = {}, None
    try:
        found = _restore(folder / "arrays", shapes, places)
    except (MemoryError, jax.errors.JaxRuntimeError):
        raise  # the machine's trouble, not the checkpoint's
    except Exception as error:  # Orbax raises every kind, bare Exception too
        trouble = f"its arrays cannot be read ({type(error).__name__}: {str(error)[:100].strip()})"
    if trouble := any_of(trouble):
        raise Damaged(trouble)
    # Orbax hands back the description of an array that it does not find, and does not notice a flipped bit.
    whole = {n: a for n, a in found.items() if isinstance(a, jax.Array | np.ndarray | np.generic)}
    sums = checksums({n: a for n, a in whole.items() if (a.shape, a.dtype) == (shapes[n].shape, shapes[n].dtype)})
    if wrong := any_of([name for name in shapes if sums.get(name) != manifest["arrays"][name]["checksum"]]):
        raise Damaged(f"the checksum is wrong for {listing(wrong, 3)}")
    return dataclasses.replace(outline, arrays=found)


def _outline(manifest: Mapping[str, Any]) -> Checkpoint:
    shapes = {name: jax.ShapeDtypeStruct(e["shape"], jnp.dtype(e["dtype"])) for name, e in manifest["arrays"].items()}
    return Checkpoint(manifest["step"], shapes, manifest["facts"])


def _restore(folder: Path, shapes: Mapping[str, Any], places: Mapping[str, Any]) -> dict[str, Any]:
    """By the handler alone: a Checkpointer would wait for all hosts, and one of them may load on its own."""
    stored = {_key(name): name for name, shape in shapes.items() if shape.size}
    how = {
        key: ocp.ArrayRestoreArgs(sharding=places[name]) if places[name] else ocp.RestoreArgs(restore_type=np.ndarray)
        for key, name in stored.items()
    }
    target = {key: shapes[name] for key, name in stored.items()}
    silence_orbax()
    with contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
        found = handler.restore(epath.Path(folder), args=ocp.args.PyTreeRestore(target, how, partial_restore=True))
    return {name: found[_key(name)] if s.size else np.zeros(s.shape, s.dtype) for name, s in shapes.items()}


def _key(name: str) -> str:
    """Orbax makes paths of names. Only these characters could give two names one path."""
    return name.replace("%", "%25").replace(".", "%2E").replace("/", ".")


def _digest(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
