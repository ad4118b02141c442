"""Reads a run's weights from its directory alone. It takes no lock and changes nothing, so the run may be live."""

import os
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from elf import adapters, trees
from elf.adapters import Adapted
from elf.errors import ConfigError, listing, suggest, warn
from elf.rundir import checkpoints, faults, posthoc
from elf.rundir.best import Scoreboard, goal_of
from elf.rundir.directory import RunDir, StepDir
from elf.rundir.manifest import Manifest, read_manifest
from elf.storage import access, paths
from elf.task import Variables

T = TypeVar("T")
Step = int | Literal["best"] | None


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
    except faults.Damaged as damage:
        if number in rundir.checkpoints.steps():
            raise ConfigError(f"{folder} is damaged: {damage}. Choose another step.") from None
    if step == "best" and best_step(rundir) != number:  # A live run has just replaced it with a better one.
        return read_step(rundir.path, step, read)
    saved = listing(rundir.checkpoints.steps()[::-1], 20)
    raise ConfigError(f"{workdir} has no checkpoint of step {number!r}. It has {saved}.", "step")


def resolve_name(weights: str | None, manifest: Manifest) -> str:
    """Returns the name of the weights that were asked for, once it is checked. The default is the average."""
    if weights and weights.startswith(posthoc.PREFIX):
        ema = manifest.run.config["ema"]
        if not ema or not ema.get("posthoc_every"):
            raise ConfigError(f"{weights!r} needs a run that was trained with ema.posthoc_every.", "weights")
        return f"{posthoc.PREFIX}{posthoc.sigma_of(weights)}"
    if weights and weights not in manifest.weights:
        hint = suggest(weights, [*manifest.weights, "posthoc:0.1"])
        raise ConfigError(f"this run has no weights {weights!r}. {hint}", "weights")
    return weights or ("ema" if "ema" in manifest.weights else "raw")


def read_variables(folder: StepDir, manifest: Manifest, weights: str | None) -> Variables:
    """Returns the whole variables of these weights, as NumPy arrays, with any adapters merged in."""
    arrays = read_unmerged(folder, manifest, weights)
    for name, array in arrays.items():
        if isinstance(array, Adapted):
            arrays[name] = array.merged()
    kept_paths = (path for path in manifest.variables if trees.name_of(path) in arrays)
    return trees.nest(
        (trees.with_literal_keys(path, _literal_keys(path, manifest)), arrays[trees.name_of(path)])
        for path in kept_paths
    )


def read_unmerged(folder: StepDir, manifest: Manifest, weights: str | None) -> dict[str, Any]:
    """Returns these weights by names such as `params/head/kernel`. One that has an adapter is an `Adapted`."""
    weights = resolve_name(weights, manifest)
    arrays: dict[str, Any] = {}
    if weights.startswith(posthoc.PREFIX):
        arrays = posthoc.reconstruct(folder, posthoc.averaged_names(manifest), posthoc.sigma_of(weights))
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


def _why_no_checkpoint(rundir: RunDir, given: str) -> str:
    if rundir.path.parent.name == rundir.checkpoints.path.name:
        run = StepDir(rundir.path).rundir
        return f"{given} is one checkpoint. Give the run's directory, {run}, and the step separately."
    if rundir.path.is_dir():
        return f"{given} has no checkpoint."
    return f"there is no run directory {given}. {rundir.suggest_neighbour(given, rundir.checkpoints.path)}".strip()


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


def _literal_keys(path: trees.Path, manifest: Manifest) -> Any:  # This belongs in upgrade.py.
    if manifest.literal_keys is not None:
        return manifest.literal_keys
    return [trees.name_of(path)] if path[0] == "batch_stats" and str(path[-1]).startswith("(") else []
