"""The manifest of a checkpoint: every field that is stored beside the arrays, and its JSON.

docs/run-directory.md describes the format. A change that an older elf would misread needs a new FORMAT, and
upgrade.py then reads the old one.
"""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np

from elf import meters, trees
from elf.errors import ConfigError
from elf.meters import MetricAccumulator
from elf.rundir import faults, records, upgrade
from elf.rundir.directory import StepDir
from elf.rundir.faults import Damaged
from elf.task import NewRows

FORMAT = 3


class Fingerprint(TypedDict):
    """What tells one source of examples from another."""

    digest: str
    """A name for its content. An evaluation set keeps its name while it stays the same to rounding."""
    examples: int
    fields: dict[str, str]
    """A digest of each field over all examples. It is empty if they are too many to read."""
    basis: str | None
    """How those were computed, which depends on how the source is stored. Only equal ways can be compared."""
    is_whole: bool
    """Whether they cover every value."""
    sample: str
    """A digest of `sampled` examples, which does not depend on that."""
    sampled: int
    sizes: dict[str, float]
    """A sum for each field of computed numbers, which rounding hardly changes."""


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
    data: Mapping[str, Fingerprint]
    """The training sources by their names. A lone one has the empty name."""
    eval_sets: Mapping[str, Fingerprint]
    """The evaluation sets, by the prefix of their metrics."""
    offset: int = 0
    """How many more examples a fork has seen than its own batch size would give."""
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
    checks_values: bool = True
    """Whether wrong values in a field that the loss reads are refused. A run that began without that is warned."""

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
    literal_keys: Sequence[str] | None
    """See `trees.literal_keys`."""
    parameters: Mapping[str, StoredParameter]
    run: RunInfo
    accumulator: MetricAccumulator
    divergence: Mapping[str, Any]
    """The state of the detector of a diverging loss."""
    health: Mapping[str, Any] | None = None
    """The recent skipped steps, and why the run has failed, if it has."""
    probe: Sequence[float] | None = None
    """The loss and the gradient's norm of this state, on the batch of its last step. Each phase has such a pair."""
    levels: Mapping[str, Any] | None = None
    """What `guard.spike` knows of the recent steps."""
    patience: Mapping[str, Any] | None = None
    """The state of early stopping, in a run that has `stop`."""
    mixture: Mapping[str, Mapping[str, int]] | None = None
    """How far each source of a mixture has got, by its name. `data/mixture.py` describes the numbers."""
    milestone: bool = False
    """Whether `checkpoint.keep_every` keeps it for good."""
    scores: Mapping[str, float] | None = None
    """The metrics of this step, in a run that has `checkpoint.best`."""


def to_json(manifest: ArrayManifest) -> dict[str, Any]:
    content: dict[str, Any] = {
        "format": FORMAT,
        "step": manifest.step,
        "arrays": {name: array._asdict() for name, array in manifest.arrays.items()},
        "facts": _metadata_to_json(manifest) if isinstance(manifest, Manifest) else {},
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
    metadata = upgrade.facts(content["facts"], content["format"])
    return Manifest(
        step=content["step"],
        arrays=_arrays_from_json(content["arrays"]),
        frozen=_frozen_of(content),
        weights=metadata["weights"],
        variables=[tuple(path) for path in metadata["variables"]],
        literal_keys=metadata["literal_keys"],
        parameters={name: StoredParameter(p["role"], p["group"]) for name, p in metadata["parameters"].items()},
        run=_run_from_json(metadata),
        accumulator=_accumulator_from_json(metadata["tally"]),
        divergence=metadata["divergence"],
        health=metadata.get("health"),
        probe=metadata.get("probe"),
        levels=metadata.get("levels"),
        patience=metadata.get("patience"),
        mixture=metadata.get("mixture"),
        milestone=metadata["milestone"],
        scores=metadata.get("scores"),
    )


def is_manifest(text: bytes) -> bool:
    """Returns whether elf wrote this text as a manifest, whether or not it is still intact."""
    return (records.parse(text) or {}).keys() >= {"facts", "sha256"}


def _read_verified(folder: StepDir) -> dict[str, Any]:
    def parse() -> tuple[dict[str, Any], str]:
        content = json.loads(folder.manifest_file.read_bytes())
        return content, content.pop("sha256")

    content, digest = faults.reading(folder.path, "manifest", parse)
    if digest != _digest(content):
        raise Damaged("its manifest fails its checksum")
    if content["format"] > FORMAT:
        raise ConfigError(f"{folder} has format {content['format']}, and this elf reads up to {FORMAT}. Upgrade elf.")
    if str(content["step"]) != folder.path.name:
        raise Damaged(f"it holds step {content['step']}")
    return content


def _digest(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _metadata_to_json(manifest: Manifest) -> dict[str, Any]:
    run = manifest.run
    metadata = {
        "weights": manifest.weights,
        "variables": manifest.variables,
        "literal_keys": manifest.literal_keys,
        "parameters": {name: parameter._asdict() for name, parameter in manifest.parameters.items()},
        "version": run.version,
        "platform": run.platform,
        "libraries": run.libraries,
        "config": run.config,
        "class_names": dict(run.class_names),
        "data": run.data,
        "offset": run.offset,
        "eval_sets": run.eval_sets,
        "row": run.element_spec,
        "total_steps": run.total_steps,
        "described": run.described,
        "origins": run.origins,
        "new_rows": run.new_rows or None,
        "kept_steps": run.kept_steps,
        "constants": run.constants,
        "deterministic": run.is_deterministic,
        "checks_values": run.checks_values,
        "mixes_rows": run.mixes_rows,
        "tally": _accumulator_to_json(manifest.accumulator),
        "divergence": manifest.divergence,
        "health": manifest.health,
        "probe": manifest.probe,
        "levels": manifest.levels,
        "patience": manifest.patience,
        "mixture": manifest.mixture,
        "milestone": manifest.milestone,
        "scores": manifest.scores,
    }
    optional = ("probe", "levels", "patience", "mixture", "scores", "new_rows")
    return {key: value for key, value in metadata.items() if value is not None or key not in optional}


def _run_from_json(metadata: Mapping[str, Any]) -> RunInfo:
    return RunInfo(
        version=metadata["version"],
        platform=metadata["platform"],
        libraries=metadata["libraries"],
        config=metadata["config"],
        class_names={field: tuple(names) for field, names in metadata["class_names"].items() if names},
        data=metadata["data"],
        eval_sets=metadata["eval_sets"],
        offset=metadata["offset"],
        element_spec=metadata["row"],
        total_steps=metadata["total_steps"],
        constants=metadata["constants"],
        origins=metadata["origins"],
        new_rows=metadata.get("new_rows", {}),
        kept_steps=metadata["kept_steps"],
        is_deterministic=metadata["deterministic"],
        checks_values=metadata["checks_values"],
        described=metadata["described"],
        mixes_rows=metadata["mixes_rows"],
    )


def _arrays_from_json(stored: Mapping[str, Any]) -> dict[str, StoredArray]:
    return {name: StoredArray(tuple(a["shape"]), a["dtype"], a["checksum"]) for name, a in stored.items()}


def _frozen_of(content: Mapping[str, Any]) -> FrozenArrays | None:
    stored = content.get("frozen")
    return FrozenArrays(stored["step"], frozenset(stored["names"])) if stored else None


def _accumulator_to_json(accumulator: MetricAccumulator) -> dict[str, Any]:
    return {
        "step": accumulator.step,
        "window": {name: _meter_to_json(meter) for name, meter in accumulator.window.items()},
        "applied": accumulator.hyperparameters,
        "skipped": accumulator.skipped,
        "streak": accumulator.streak,
        "worst": accumulator.worst,
        "due": [_accumulator_to_json(record) for record in accumulator.pending],
    }


def _meter_to_json(meter: meters.Meter) -> dict[str, Any]:
    return {name: np.asarray(sums).tolist() for name, sums in vars(meter).items() if name != "shape"}


def _meter_from_json(sums: Mapping[str, Any]) -> meters.Meter:
    if "weight" in sums:
        return meters.Mean(**sums)
    return meters.Total(np.float64(sums["high"]), np.float64(sums["low"]), np.shape(sums["low"]))


def _accumulator_from_json(stored: Mapping[str, Any]) -> MetricAccumulator:
    return MetricAccumulator(
        step=stored["step"],
        window={name: _meter_from_json(sums) for name, sums in stored["window"].items()},
        hyperparameters=stored["applied"],
        skipped=stored["skipped"],
        streak=stored["streak"],
        worst=tuple(stored["worst"]) if stored.get("worst") else None,
        pending=tuple(_accumulator_from_json(record) for record in stored["due"]),
    )
