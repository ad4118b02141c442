"""Fingerprints of a run's data and code. A checkpoint stores them, so that a resume can tell what has changed."""

import dataclasses
import hashlib
import importlib.metadata
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from jax.sharding import Mesh

from elf import trees
from elf.cluster import sharding, stalls
from elf.data import fingerprint
from elf.data.loader import DataLoader, without_marks
from elf.data.source import Columns, fields
from elf.rundir.checksums import checksums
from elf.rundir.manifest import DataFingerprint, EvalSetFingerprint, LossFingerprint, ValuesFingerprint
from elf.step.loss import Objective
from elf.step.state import TrainState
from elf.task import Batch, Task, hook

_TRAINING_EXAMPLES = 32
_TRANSFORMED_EXAMPLES = 4
_EVAL_EXAMPLES = 8
_EVAL_EXAMPLES_IN_MEMORY = 1024
_MOST_BYTES = 2**28
_CORNER = 8
# These parameters of an operation say where and how exactly it runs, or what it is called, but not what it gives.
_IRRELEVANT = re.compile("sharding|layout|mesh|^name$|precision|debug|donated|inline")


def of_platform(mesh: Mesh) -> dict[str, str]:
    versions = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax", "optax")}
    return versions | {
        "devices": f"{mesh.size} x {mesh.devices.flat[0].device_kind}",
        "hosts": str(jax.process_count()),
    }


def training_sample(loader: DataLoader, batch_size: int) -> list[Batch]:
    """Returns the examples that a run sees first. They are compared by content, so that data may move.

    It ends before an unreadable example of a later batch. The loader reports that one, and the steps before are saved.
    """
    sample: list[Batch] = []
    with stalls.waiting("the first training examples"):
        for index in loader.sampler.sample(np.arange(_TRAINING_EXAMPLES)).indices.tolist():
            try:
                sample.append(loader.readable[index])
            except Exception:
                if len(sample) < batch_size:
                    raise
                break
    return sample


def of_training_data(task: Task, loader: DataLoader, sample: list[Batch], batch_size: int) -> DataFingerprint:
    is_prepared = bool(hook(task, "prepare"))
    result = DataFingerprint(
        examples=len(loader.source),
        whole=fingerprint.of_whole(loader.source, _MOST_BYTES),
        sample=fingerprint.of_examples(sample[:batch_size]),
    )
    if rows := fingerprint.of_rows_behind(loader.source, _MOST_BYTES):
        result["rows"] = rows
    if is_prepared:
        result["rough"] = fingerprint.roughly(sample[:batch_size])
    if len(sample) == _TRAINING_EXAMPLES:
        result["wide_sample"] = fingerprint.of_examples(sample)
        if is_prepared:
            result["wide_rough"] = fingerprint.roughly(sample)
    return result


def of_mixture(task: Task, loader: DataLoader, batch_size: int) -> DataFingerprint:
    """Each source counts as it would alone, so that a run on one source can go on as a mixture."""
    sources = {
        name: of_training_data(task, single, training_sample(single, batch_size), batch_size)
        for name, single in zip(loader.names, loader.singles(), strict=True)
    }
    return DataFingerprint(examples=len(loader.source), whole=None, sample="mixture", sources=sources)


def of_eval_set(task: Task, loader: DataLoader, prefix: str) -> EvalSetFingerprint:
    """Arrays are read whole. Of any other source, a few examples are read, evenly spread."""
    source = loader.source
    is_ragged = source.is_in_memory and not (isinstance(source, Columns) and source.is_even)
    most = _EVAL_EXAMPLES_IN_MEMORY if is_ragged else _EVAL_EXAMPLES

    def spread(count: int) -> list[Batch]:
        indices = np.unique(np.linspace(0, len(source) - 1, count).astype(int))
        return [loader.readable[index] for index in indices.tolist()]

    with stalls.waiting(f"the examples of {prefix}"):
        whole = fingerprint.of_whole(source, _MOST_BYTES)
        few = spread(_EVAL_EXAMPLES)
        sample = spread(most) if is_ragged and not whole else few
    result = EvalSetFingerprint(
        digest=f"{len(source)}-{(whole or fingerprint.of_examples(sample))[:16]}",
        covered=None if whole else len(sample),
        sample=fingerprint.of_examples(few)[:16],
    )
    if hook(task, "prepare"):
        result["rough"] = fingerprint.roughly(sample[:_EVAL_EXAMPLES])
    return result


def of_transform(loader: DataLoader) -> ValuesFingerprint | None:
    """Returns a fingerprint of the first examples after the task's `transform`, if it has one."""
    if not loader.readers[0].transform:
        return None
    with stalls.waiting("the first training examples"):
        first = loader.singles()[0]
        batch = without_marks(first.read(first.sampler.sample(np.arange(_TRANSFORMED_EXAMPLES))))
    numbers = [column for _, column in sorted(fields(batch).items()) if column.dtype.kind not in "OSU"]
    return ValuesFingerprint(digest=fingerprint.of_examples([batch])[:16], sketch=_sketch(numbers))


def of_constants(constants: trees.Tree, mesh: Mesh) -> ValuesFingerprint | None:
    """The digest covers every value. The sketch covers a corner of each array."""
    arrays = trees.flatten(constants)
    if not arrays:
        return None

    def corners(arrays: dict[str, jax.Array]) -> jax.Array:
        return jnp.concatenate([array[(slice(_CORNER),) * array.ndim].real.ravel() for array in arrays.values()])

    values = jax.jit(corners, out_shardings=sharding.replicated(mesh))(arrays)
    digest = fingerprint.of_examples([checksums(arrays)])[:16]
    return ValuesFingerprint(digest=digest, sketch=_sketch([np.asarray(values)]))


def of_loss(
    objective: Objective, state: TrainState, constants: trees.Tree, batch: Batch, rows: int, precision: str
) -> LossFingerprint:
    """Returns a digest of the model and the loss, traced on the shapes of these arguments, on so many rows.

    Names, comments, dead code, the order of lines, the metrics and the run's length do not change it.
    """
    dtype = getattr(jnp, precision)
    objective = dataclasses.replace(objective, dtype=dtype, total_steps=1)

    def cast(shape: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape.shape, dtype, sharding=shape.sharding) if trees.is_float(shape) else shape

    def loss(inputs: dict[str, Any]) -> Any:
        calls = objective.trial(inputs["state"], inputs["constants"], inputs["batch"], rows)
        return [(meters["loss"], model_state) for meters, model_state in calls]

    inputs = {"state": state, "constants": jax.tree.map(cast, constants), "batch": batch}
    # Each input is known by its name, so that one which is not used does not count.
    names = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(inputs)]
    digest = _Digester().of_program(jax.make_jaxpr(loss)(inputs), names)
    return LossFingerprint(digest=digest, rows=rows, precision=precision)


def is_same_to_rounding(old: Mapping[str, Any] | None, new: Mapping[str, Any] | None) -> bool:
    """Compares two results of `fingerprint.roughly`. Equal sizes of other values are no sign of rounding."""
    if not (old and new) or old["rest"] != new["rest"] or len(old["sizes"]) != len(new["sizes"]):
        return False
    return old["sizes"] != new["sizes"] and np.allclose(old["sizes"], new["sizes"], rtol=1e-3, atol=0)


def is_sketch_near(old: ValuesFingerprint, new: ValuesFingerprint) -> bool:
    """Returns whether the values differ by less than about 1 %, as after an upgrade of an image library."""
    before, now = np.array(old["sketch"]), np.array(new["sketch"])
    return before.shape == now.shape and bool((abs(before - now) <= 0.01 * before[..., :1]).all())


def _sketch(arrays: Iterable[np.ndarray]) -> list[list[float]]:
    """Returns each array's root mean square and three projections of that size, which change if values move."""
    rows = []
    for array in arrays:
        values = np.nan_to_num(array.real.astype(np.float64).ravel(), posinf=0, neginf=0)
        positions = np.arange(values.size)
        projections = (values @ np.cos(frequency * positions) for frequency in (0.7, 1.9, 2.9))
        rows.append([float(total / np.sqrt(max(values.size, 1))) for total in (np.linalg.norm(values), *projections)])
    return rows


class _Digester:
    """Each value's digest is made from its operation and from the digests of that operation's inputs."""

    def __init__(self) -> None:
        self._inner: dict[int, str] = {}
        """The layers of a model share their inner programs, so each is read once."""

    def of_program(self, program: Any, input_names: Sequence[object]) -> str:
        jaxpr = getattr(program, "jaxpr", program)
        known = dict(zip(jaxpr.invars, map(str, input_names), strict=True))
        known |= {variable: f"constant {number}" for number, variable in enumerate(jaxpr.constvars)}
        known |= dict(zip(jaxpr.constvars, map(_of_array, getattr(program, "consts", ())), strict=False))

        def of_value(value: Any) -> str:
            return _of_array(value.val) if isinstance(value, Literal) else known[value]

        for equation in jaxpr.eqns:
            operation = _hash(
                equation.primitive.name, self._of_option(equation.params), *map(of_value, equation.invars)
            )
            for number, result in enumerate(equation.outvars):
                known[result] = f"{operation}.{number}"
        return _hash(*map(of_value, jaxpr.outvars))

    def _of_option(self, value: Any) -> str:
        if hasattr(value, "eqns"):
            if id(value) not in self._inner:
                self._inner[id(value)] = self.of_program(value, range(len(value.invars)))
            return self._inner[id(value)]
        if isinstance(value, Mapping):
            relevant = sorted(key for key in map(str, value) if not _IRRELEVANT.search(key))
            return _hash(*(f"{key}={self._of_option(value.get(key))}" for key in relevant))
        if isinstance(value, list | tuple):
            return _hash(*map(self._of_option, value))
        if isinstance(value, set | frozenset):
            return _hash(*sorted(map(self._of_option, value)))
        if isinstance(value, np.ndarray | jax.Array):
            return _of_array(value)
        if isinstance(value, str | int | float | np.generic | np.dtype | None):
            return str(value)
        # The text of any other object may hold an address or a line number.
        return type(value).__name__ if callable(value) else re.sub(r"0x[0-9a-f]+|\S+\.py:\d+", "", repr(value))


def _of_array(value: Any) -> str:
    if isinstance(value, jax.Array):
        if not value.is_fully_addressable:
            return str(value.shape)
        if trees.is_key(value):
            value = jax.random.key_data(value)
    array = np.ascontiguousarray(value)
    content = "" if array.dtype == object else hashlib.sha256(array.reshape(-1).view(np.uint8).data).hexdigest()
    return _hash(str(array.dtype), str(array.shape), content)


def _hash(*parts: str) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]
