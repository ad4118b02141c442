"""Tells a damaged checkpoint from a machine that cannot read a good one.

Only a missing file, a parse error or a wrong checksum is damage. Any other failure is tried again, and then stops
the program with nothing changed.

The manifest of a checkpoint: every field that is stored beside the arrays, and its JSON.

docs/run-directory.md describes the format. A change that an older elf would misread needs a new FORMAT, and
upgrade.py then reads the old one.
"""

import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax

from elf import trees
from elf.errors import ConfigError, MachineError, on_all_hosts
from elf.rundir import upgrade
from elf.rundir.directory import StepDir
from elf.storage import access, paths
from elf.task import NewRows

T = TypeVar("T")
Gather = Callable[[Any], list[Any]]
"""Takes this host's value, and returns that of every host."""

_MISSING = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_UNPARSED = (ValueError, LookupError, TypeError, AttributeError, AssertionError, RecursionError)
# TensorStore raises ValueError for everything. The status at the start of its text says what happened.
_DAMAGE_STATUSES = ("NOT_FOUND", "DATA_LOSS", "OUT_OF_RANGE", "FAILED_PRECONDITION", "INVALID_ARGUMENT")
# S3 answers an expired token with 400, which TensorStore calls INVALID_ARGUMENT. Only 404 and 416 are about a file.
_REFUSED_REQUEST = re.compile(r"http_response_code='(?!404|416)[45]")


class Damaged(Exception):
    """The files of a checkpoint are not what was saved."""


def reading(folder: Path, what: str, read: Callable[[], T]) -> T:
    """Returns what `read` gives for a part of the checkpoint in `folder`, or raises Damaged once that is certain."""

    def attempt() -> T:
        try:
            return read()
        except Exception as error:
            if isinstance(error, ConfigError) or not _looks_like_damage(error):
                raise
        # Libraries report a file that they cannot look at as a missing one, so the verdict needs more evidence.
        _open_every_file(folder)
        try:
            return read()
        except Exception as error:
            if isinstance(error, ConfigError) or not _looks_like_damage(error):
                raise
            cause = access.root_cause(error)
            raise Damaged(f"its {what} cannot be read ({type(cause).__name__}: {str(cause)[:100].strip()})") from None

    return access.retrying_any_error(folder, attempt, lasting=(Damaged, jax.errors.JaxRuntimeError))


def read_on_all_hosts(folder: Path, gather: Gather, read: Callable[[], T], *, same_files: bool) -> T:
    """Runs `read` on every host, and gives all of them the same outcome.

    With `same_files`, all hosts read the same bytes, so damage that only some of them see is not in the checkpoint.
    """
    result: Any = None
    failure: Exception | None = None
    try:
        result = read()
    except (Damaged, ConfigError) as error:
        failure = error
    outcomes = gather([folder.name, type(failure).__name__, str(failure)])
    if len(outcomes) == 1 and failure:
        raise failure
    for host, (_, kind, message) in enumerate(outcomes):
        if kind in ("ConfigError", "MachineError"):
            error_class = MachineError if kind == "MachineError" else ConfigError
            raise on_all_hosts(error_class(f"on host {host}: {message}"))
    damage = [message for _, kind, message in outcomes if kind == "Damaged"]
    if len({step for step, _, _ in outcomes}) > 1 or (same_files and 0 < len(damage) < len(outcomes)):
        problem = f"the hosts see different checkpoints in {folder.parent}. Nothing was changed. Run again."
        raise on_all_hosts(MachineError(problem))
    if damage:
        raise Damaged(damage[0])
    return result


def _looks_like_damage(error: BaseException) -> bool:
    cause = access.root_cause(error)
    if isinstance(cause, OSError):
        return isinstance(cause, _MISSING)
    if _REFUSED_REQUEST.search(str(cause)):
        return False
    status = re.match(r"([A-Z_]{7,}): ", str(cause))
    return status[1] in _DAMAGE_STATUSES if status else isinstance(cause, _UNPARSED)


def _open_every_file(path: Path) -> None:
    """Raises the machine's own error, if there is one for any file below the path."""
    if paths.is_broken_link(path):
        raise OSError(f"{path} is a link to {os.readlink(path)}, which is not there")
    try:
        if path.is_dir():
            for child in path.iterdir():
                if child != path:
                    _open_every_file(child)
        else:
            with path.open("rb") as file:
                file.read(1)
    except _MISSING:
        pass


FORMAT = 3


class StoredArray(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    checksum: str | int


class FrozenArrays(NamedTuple):
    """The arrays that a checkpoint does not hold itself, since all of the run's checkpoints share them."""

    step: int
    """It names their folder."""
    names: frozenset[str]


class StoredParameter(NamedTuple):
    role: Any
    group: str | None
    """The first parameter of its optimizer group, or None if it is frozen."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunInfo:
    """The config, the data and the code of a run. A resume compares the stored one with its own."""

    version: str
    platform: dict[str, str]
    libraries: dict[str, str]
    """The version of each library that the run has imported, and the kind of processor."""
    config: dict[str, Any]
    class_names: Mapping[str, tuple[str, ...]]
    data: Mapping[str, Mapping[str, Any]]
    """Each training source's fingerprint, by its name. A lone one has the empty name. See `data/comparing.py`."""
    eval_sets: Mapping[str, Mapping[str, Any]]
    """Each evaluation set's, by the prefix of their metrics."""
    element_spec: list[Any] | None = None
    total_steps: int | None = None
    constants: str | None = None
    """A digest of the task's constants, if that is known."""
    described: str | None = None
    """A digest of what the task's `describe` gave, if that is known. The run's own `info` may be older."""
    origins: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Keys such as `task.pretrained` as they were last written. The config has the values that the run uses."""
    new_rows: NewRows = dataclasses.field(default_factory=dict)
    """The rows of pretrained tables that had never been trained when the run began."""
    kept_steps: Sequence[int] = ()
    """The checkpoints from before each accepted change, which are kept for good."""
    is_deterministic: bool = True
    """Whether the step gives the same bits each time. On a GPU it may not."""
    mixes_rows: bool | None = None
    """Whether the loss needs the whole batch, as `accumulation.mode: auto` has found. None until it has looked."""
    is_strict: bool = True
    """Whether a doubtful setting or value is refused. A run that began without those checks is only warned."""

    @property
    def examples(self) -> int:
        return sum(source["examples"] for source in self.data.values())


@dataclasses.dataclass(frozen=True, kw_only=True)
class ArrayManifest:
    """The part that checks the arrays. The manifest of a snapshot or of frozen arrays has nothing else."""

    step: int
    arrays: Mapping[str, StoredArray] = dataclasses.field(default_factory=dict)
    """The arrays, by names such as `raw/params/head/kernel`. They are filled in when the manifest is saved."""
    frozen: FrozenArrays | None = None
    """Those of the `arrays` that are stored elsewhere."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Manifest(ArrayManifest):
    weights: Sequence[str]
    """The kinds of weights: `raw`, `ema`, ..."""
    variables: Sequence[trees.Path]
    """The path of each variable, whose keys a name alone could not tell apart."""
    literal_keys: Sequence[str]
    """See `trees.literal_keys`."""
    parameters: Mapping[str, StoredParameter]
    run: RunInfo
    state_dicts: Mapping[str, Any]
    """What each stateful part of the trainer has saved, by the part's name."""
    probe: Sequence[float] | None = None
    """The loss and the gradient's norm of this state, on the batch of its last step. Each phase has such a pair."""
    milestone: bool = False
    """Whether `checkpoint.keep_every` keeps it for good."""


def to_json(manifest: ArrayManifest) -> dict[str, Any]:
    content: dict[str, Any] = {
        "format": FORMAT,
        "step": manifest.step,
        "arrays": {name: array._asdict() for name, array in manifest.arrays.items()},
        "facts": _facts_to_json(manifest) if isinstance(manifest, Manifest) else {},
    }
    if manifest.frozen:
        content["frozen"] = {"step": manifest.frozen.step, "names": sorted(manifest.frozen.names)}
    content = json.loads(json.dumps(content))  # The digest must be that of what is read back.
    return content | {"sha256": _digest(content)}


def read_array_manifest(folder: StepDir) -> ArrayManifest:
    """Returns the manifest of a snapshot or a checkpoint, as far as it is about the arrays."""
    content = _read_verified(folder)
    return ArrayManifest(step=content["step"], arrays=_arrays_from_json(content["arrays"]), frozen=_frozen_of(content))


def read_manifest(folder: StepDir) -> Manifest:
    """Returns a checkpoint's manifest, or raises Damaged."""
    content = _read_verified(folder)
    facts = upgrade.facts(content["facts"], content["format"], content["step"])
    run = {field.name: facts[field.name] for field in dataclasses.fields(RunInfo)}
    run["class_names"] = {field: tuple(names) for field, names in run["class_names"].items() if names}
    return Manifest(
        step=content["step"],
        arrays=_arrays_from_json(content["arrays"]),
        frozen=_frozen_of(content),
        weights=facts["weights"],
        variables=[tuple(path) for path in facts["variables"]],
        literal_keys=facts["literal_keys"],
        parameters={name: StoredParameter(p["role"], p["group"]) for name, p in facts["parameters"].items()},
        run=RunInfo(**run),
        state_dicts=facts["state_dicts"],
        probe=facts["probe"],
        milestone=facts["milestone"],
    )


def _read_verified(folder: StepDir) -> dict[str, Any]:
    def parse() -> tuple[dict[str, Any], str]:
        content = json.loads(folder.manifest_file.read_bytes())
        return content, content.pop("sha256")

    content, digest = reading(folder.path, "manifest", parse)
    if digest != _digest(content):
        raise Damaged("its manifest fails its checksum")
    if content["format"] > FORMAT:
        raise ConfigError(f"{folder} has format {content['format']}, and this elf reads up to {FORMAT}. Upgrade elf.")
    if str(content["step"]) != folder.path.name:
        raise Damaged(f"it holds step {content['step']}")
    return content


def _digest(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _facts_to_json(manifest: Manifest) -> dict[str, Any]:
    return {
        **vars(manifest.run),
        "weights": manifest.weights,
        "variables": manifest.variables,
        "literal_keys": manifest.literal_keys,
        "parameters": {name: parameter._asdict() for name, parameter in manifest.parameters.items()},
        "state_dicts": manifest.state_dicts,
        "probe": manifest.probe,
        "milestone": manifest.milestone,
    }


def _arrays_from_json(stored: Mapping[str, Any]) -> dict[str, StoredArray]:
    return {name: StoredArray(tuple(a["shape"]), a["dtype"], a["checksum"]) for name, a in stored.items()}


def _frozen_of(content: Mapping[str, Any]) -> FrozenArrays | None:
    stored = content.get("frozen")
    return FrozenArrays(stored["step"], frozenset(stored["names"])) if stored else None
