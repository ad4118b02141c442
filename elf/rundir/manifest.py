"""The manifest of a checkpoint: every field that is stored beside the arrays, and its JSON.

docs/run-directory.md describes the format. After a release, a change to it needs a new FORMAT, and upgrade.py then
reads the old one.
"""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from elf import trees
from elf.rundir import upgrade
from elf.task import NewRows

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
    """Every field of a Manifest and of its RunInfo is stored among the `facts`, under its own name."""
    facts = dict(vars(manifest))
    step, arrays, frozen = facts.pop("step"), facts.pop("arrays"), facts.pop("frozen")
    if isinstance(manifest, Manifest):
        facts |= vars(facts.pop("run"))
        facts["parameters"] = {name: parameter._asdict() for name, parameter in manifest.parameters.items()}
    arrays = {name: array._asdict() for name, array in arrays.items()}
    content = {"format": FORMAT, "step": step, "arrays": arrays, "facts": facts}
    if frozen:
        content["frozen"] = {"step": frozen.step, "names": sorted(frozen.names)}
    content = json.loads(json.dumps(content))  # The digest must be that of what is read back.
    return content | {"sha256": digest(content)}


def from_json(content: Mapping[str, Any]) -> Manifest:
    facts = {**upgrade.facts(content["facts"], content["format"], content["step"]), **vars(arrays_from_json(content))}
    facts["class_names"] = {field: tuple(names) for field, names in facts["class_names"].items() if names}
    facts["variables"] = [tuple(path) for path in facts["variables"]]
    facts["parameters"] = {name: StoredParameter(p["role"], p["group"]) for name, p in facts["parameters"].items()}
    facts["run"] = RunInfo(**{field.name: facts[field.name] for field in dataclasses.fields(RunInfo)})
    return Manifest(**{field.name: facts[field.name] for field in dataclasses.fields(Manifest)})


def arrays_from_json(content: Mapping[str, Any]) -> ArrayManifest:
    arrays = {name: StoredArray(tuple(a["shape"]), a["dtype"], a["checksum"]) for name, a in content["arrays"].items()}
    stored = content.get("frozen")
    frozen = FrozenArrays(stored["step"], frozenset(stored["names"])) if stored else None
    return ArrayManifest(step=content["step"], arrays=arrays, frozen=frozen)


def digest(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
