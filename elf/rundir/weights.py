"""Reads a run's weights from its directory alone. It takes no lock and changes nothing, so the run may be live.

The weights may be a post-hoc EMA (Karras et al. 2024, "Analyzing and improving the training dynamics of diffusion
models"). A power average at step t weighs step s by s^gamma. A run tracks two, and a sum of their snapshots gives any
other.
"""

import math
import os
from collections.abc import Callable, Collection
from typing import Any, Literal, TypeVar

import numpy as np

from elf import adapters, console, trees
from elf.adapters import Adapted
from elf.errors import ConfigError, listing, suggest, warn
from elf.rundir import checkpoints
from elf.rundir.checkpoints import Damaged, read_array_manifest, read_manifest
from elf.rundir.directory import RunDir, StepDir
from elf.rundir.manifest import Manifest
from elf.rundir.saver import Scoreboard, goal_of
from elf.storage import access, paths
from elf.task import Variables

T = TypeVar("T")
Step = int | Literal["best"] | None
POSTHOC_AVERAGES = {"power1": 0.05, "power2": 0.10}
"""Each tracked average's sigma_rel: its weighting's standard deviation, over the run's length. Never change them."""
_POSTHOC_PREFIX = "posthoc:"
_WIDEST = 0.2886  # This is the sigma_rel of the plain mean, 12^-0.5, rounded down.
_ROUGH = 0.1  # A relative error above this gets a warning.


def load(workdir: str | os.PathLike[str], *, weights: str | None = None, step: Step = None) -> Variables:
    """Returns a run's variables, `params` and any other collections, as nested dicts of NumPy arrays.

    `workdir` is the run's directory. The run may be live, and neither its task nor its data is needed.

    `weights` is `"raw"`, an average such as `"ema"` or `"ema2"`, or a post-hoc average such as `"posthoc:0.07"`.
    The default is `"ema"` if the run keeps one, and otherwise `"raw"`. LoRA's adapters are merged in.

    `step` is the number of a saved step, or None for the newest. `"best"` is the one that `checkpoint.best` or `stop`
    keeps, and the default `weights` are then those that had the best score.
    """
    weights = weights or default_name(workdir, step)
    return read_step(workdir, step, lambda folder: read_variables(folder, read_manifest(folder), weights))


def default_name(workdir: paths.PathLike, step: Step) -> str | None:
    """Returns the weights that `step` implies. Only the best step implies any: those that had its score."""
    goal = read_step(workdir, None, lambda folder: goal_of(read_manifest(folder).run)) if step == "best" else None
    return goal.weights if goal else None


def resolve_name(weights: str | None, manifest: Manifest) -> str:
    """Returns the name of the weights that were asked for, once it is checked. The default is the average."""
    if weights and weights.startswith(_POSTHOC_PREFIX):
        ema = manifest.run.config["ema"]
        if not ema or not ema.get("posthoc_every"):
            raise ConfigError(f"{weights!r} needs a run that was trained with ema.posthoc_every.", "weights")
        return f"{_POSTHOC_PREFIX}{_sigma_of(weights)}"
    if weights and weights not in manifest.weights:
        hint = suggest(weights, [*manifest.weights, "posthoc:0.1"])
        raise ConfigError(f"this run has no weights {weights!r}. {hint}", "weights")
    return weights or ("ema" if "ema" in manifest.weights else "raw")


def read_step(workdir: paths.PathLike, step: Step, read: Callable[[StepDir], T]) -> T:
    """Returns what `read` gives for that step's checkpoint, or raises a ConfigError that says what the run has."""
    rundir = RunDir(paths.parse(workdir))
    with access.accessing(rundir.path):
        if not rundir.checkpoints.steps():
            raise ConfigError(_why_no_checkpoint(rundir, os.fspath(workdir)))
    if step is None:
        result, damaged = checkpoints.read_newest(rundir, read)
        for newer, cause in damaged.items():
            warn(f"{rundir.checkpoints.at(newer)} is damaged, so an earlier checkpoint is read: {cause}.")
        return result  # type: ignore[return-value]
    number = best_step(rundir) if step == "best" else step
    folder = rundir.checkpoints.at(number)
    try:
        return read(folder)
    except Damaged as damage:
        if number in rundir.checkpoints.steps():
            raise ConfigError(f"{folder} is damaged: {damage}. Choose another step.") from None
    if step == "best" and best_step(rundir) != number:  # A live run has just replaced it with a better one.
        return read_step(rundir.path, step, read)
    saved = listing(rundir.checkpoints.steps()[::-1], 20)
    raise ConfigError(f"{workdir} has no checkpoint of step {number!r}. It has {saved}.", "step")


def best_step(rundir: RunDir) -> int:
    """Returns the step with the best score, in a run that has a checkpoint."""
    manifest, _ = checkpoints.read_newest(rundir, read_manifest)
    assert manifest
    goal = goal_of(manifest.run)
    if not goal:
        problem = f"the run in {rundir} has no checkpoint.best and no stop, so no step is best. Give a number."
        raise ConfigError(problem, "step")
    step = Scoreboard(rundir, goal, manifest.run).best_step()
    count = manifest.state_dicts.get("early_stopping") or {}
    counted = count.get("best_step") if (count.get("metric"), count.get("mode")) == (goal.metric, goal.mode) else None
    if counted and counted not in rundir.checkpoints.steps() and (step or 0) <= manifest.step:
        return int(counted)  # Its checkpoint is gone, and a worse one must not pass for it.
    if step is None:
        problem = f"no saved step in {rundir} has a finite {goal.metric} on the run's present evaluation data yet."
        raise ConfigError(problem, "step")
    return step


def read_variables(folder: StepDir, manifest: Manifest, weights: str | None) -> Variables:
    """Returns the whole variables of these weights, as NumPy arrays, with any adapters merged in."""
    arrays = read_unmerged(folder, manifest, weights)
    for name, array in arrays.items():
        if isinstance(array, Adapted):
            arrays[name] = array.merged()
    kept_paths = (path for path in manifest.variables if trees.name_of(path) in arrays)
    return trees.nest(
        (trees.with_literal_keys(path, manifest.literal_keys), arrays[trees.name_of(path)]) for path in kept_paths
    )


def read_unmerged(folder: StepDir, manifest: Manifest, weights: str | None) -> dict[str, Any]:
    """Returns these weights by names such as `params/head/kernel`. One that has an adapter is an `Adapted`."""
    weights = resolve_name(weights, manifest)
    arrays: dict[str, Any] = {}
    if weights.startswith(_POSTHOC_PREFIX):
        arrays = _reconstruct_posthoc(folder, _averaged_names(manifest), _sigma_of(weights))
    # An average keeps no copy of a frozen parameter, so that comes from the raw weights.
    stored_names = {
        name: f"{weights}/{name}" if f"{weights}/{name}" in manifest.arrays else f"raw/{name}"
        for name in map(trees.name_of, manifest.variables)
        if name not in arrays
    }
    if stored_names:
        stored = checkpoints.read_arrays(folder, manifest, dict.fromkeys(stored_names.values()))
        arrays |= {name: stored[stored_name] for name, stored_name in stored_names.items()}
    lora = manifest.run.config.get("lora")
    return adapters.paired(arrays, lora["alpha"] / lora["rank"]) if lora else arrays


def posthoc_exponent(sigma: float) -> float:
    """Returns the gamma that solves sigma^2 = (gamma + 1) / ((gamma + 2)^2 (gamma + 3))."""
    return float(np.roots([1, 7, 16 - sigma**-2, 12 - sigma**-2]).real.max())


def _why_no_checkpoint(rundir: RunDir, given: str) -> str:
    if rundir.path.parent.name == rundir.checkpoints.path.name:
        run = StepDir(rundir.path).rundir
        return f"{given} is one checkpoint. Give the run's directory, {run}, and the step separately."
    if rundir.path.is_dir():
        return f"{given} has no checkpoint."
    return f"there is no run directory {given}. {rundir.suggest_neighbour(given, rundir.checkpoints.path)}".strip()


def _reconstruct_posthoc(checkpoint: StepDir, names: Collection[str], sigma: float) -> dict[str, np.ndarray]:
    """Returns these variables' average at the checkpoint's step. One snapshot is in memory at a time."""
    snapshots = checkpoint.rundir.snapshots
    folders = {step: snapshots.at(step) for step in snapshots.steps() if step < checkpoint.step}
    folders[checkpoint.step] = checkpoint
    base = _read(checkpoint, "power1", names)
    while True:
        coefficients, error = _solve_coefficients(list(folders), sigma)
        # Differences from `base` are summed. That keeps float32's precision, and leaves what never moved as it is.
        offsets = {name: np.zeros_like(array) for name, array in base.items() if trees.is_float(array)}
        steps = console.bar(list(folders), desc=f"{_POSTHOC_PREFIX}{sigma:g}")
        try:
            for step, row in zip(steps, coefficients.tolist(), strict=True):
                for average, coefficient in zip(POSTHOC_AVERAGES, row, strict=True):
                    _add(offsets, coefficient, _read(folders[step], average, offsets), base)
            break
        except Damaged as damage:
            if step == checkpoint.step:
                raise
            warn(f"the snapshot {folders.pop(step)} is damaged, so the others stand in for it: {damage}.")
    if error > _ROUGH:
        warn(
            f"{_POSTHOC_PREFIX}{sigma:g} is rough: from {len(folders)} snapshots, its weighting of the steps is "
            f"{error:.0%} off. It needs a smaller ema.posthoc_every, or a sigma_rel nearer to 0.1."
        )
    return base | {name: np.add(base[name], offset, out=offset) for name, offset in offsets.items()}


def _sigma_of(weights: str) -> float:
    """Returns the sigma_rel in a name such as `posthoc:0.07`."""
    try:
        sigma = float(weights.removeprefix(_POSTHOC_PREFIX))
    except ValueError:
        sigma = math.nan
    if not 0.001 <= sigma <= _WIDEST:
        raise ConfigError(f"{weights!r} needs a sigma_rel from 0.001 to {_WIDEST}, as in posthoc:0.07.", "weights")
    return sigma


def _averaged_names(manifest: Manifest) -> list[str]:
    """Returns the names of the variables that the run averages."""
    collections = manifest.run.config["ema"].get("collections")
    paths = (path for path in manifest.variables if collections is None or path[0] in ("params", *collections))
    return [name for name in map(trees.name_of, paths) if f"power1/{name}" in manifest.arrays]


def _solve_coefficients(steps: list[int], sigma: float) -> tuple[np.ndarray, float]:
    """Returns the sum of snapshots that is nearest to this average at the last step, and its relative error.

    The sum is given as coefficients `[steps, tracked averages]`.
    """
    times = np.append(np.repeat(steps, len(POSTHOC_AVERAGES)), steps[-1]) / steps[-1]
    tracked_exponents = np.tile([posthoc_exponent(tracked) for tracked in POSTHOC_AVERAGES.values()], len(steps))
    powers = np.append(tracked_exponents, posthoc_exponent(sigma)) + 1
    # `products` holds the integral of the product of each two weightings, up to the earlier one's end.
    earlier = np.minimum.outer(times, times)
    reach = powers * (earlier / times) ** powers
    products = reach * reach.T / (earlier * (np.add.outer(powers, powers) - 1))
    sizes = np.sqrt(products.diagonal())
    cosines = products / np.outer(sizes, sizes)
    coefficients = np.linalg.lstsq(cosines[:-1, :-1], cosines[:-1, -1], rcond=1e-12)[0] / sizes[:-1]
    coefficients /= coefficients.sum()
    residual = np.append(coefficients, -1)
    error = math.sqrt(max(residual @ products @ residual, 0) / products[-1, -1])
    return coefficients.reshape(len(steps), -1), error


def _add(
    offsets: dict[str, np.ndarray], coefficient: float, arrays: dict[str, np.ndarray], base: dict[str, np.ndarray]
) -> None:
    for name, array in arrays.items():
        difference = np.subtract(array, base[name], out=np.zeros_like(array), where=array != base[name])
        offsets[name] += coefficient * difference


def _read(folder: StepDir, average: str, names: Collection[str]) -> dict[str, np.ndarray]:
    on_host = dict.fromkeys(f"{average}/{name}" for name in names)
    arrays = checkpoints.read_arrays(folder, read_array_manifest(folder), on_host)
    return {name: arrays[f"{average}/{name}"] for name in names}
