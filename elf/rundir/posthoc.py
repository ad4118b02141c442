"""Post-hoc EMA (Karras et al. 2024, "Analyzing and improving the training dynamics of diffusion models").

A power average at step t weighs step s by s^gamma. A run tracks two, and a sum of their snapshots gives any other.
"""

import math
from collections.abc import Collection

import numpy as np

from elf import console, trees
from elf.errors import ConfigError, warn
from elf.rundir import checkpoints, faults
from elf.rundir.directory import StepDir
from elf.rundir.manifest import Manifest, read_array_manifest

TRACKED = {"power1": 0.05, "power2": 0.10}
"""Each tracked average's sigma_rel: the deviation of its weighting, as a share of the run. Never change them."""
PREFIX = "posthoc:"
_WIDEST = 0.2886  # This is the sigma_rel of the plain mean, 12^-0.5, rounded down.
_ROUGH = 0.1


def exponent(sigma: float) -> float:
    """Returns the gamma that solves sigma^2 = (gamma + 1) / ((gamma + 2)^2 (gamma + 3))."""
    return float(np.roots([1, 7, 16 - sigma**-2, 12 - sigma**-2]).real.max())


def sigma_of(weights: str) -> float:
    """Returns the sigma_rel in a name such as `posthoc:0.07`."""
    try:
        sigma = float(weights.removeprefix(PREFIX))
    except ValueError:
        sigma = math.nan
    if not 0.001 <= sigma <= _WIDEST:
        raise ConfigError(f"{weights!r} needs a sigma_rel from 0.001 to {_WIDEST}, as in posthoc:0.07.", "weights")
    return sigma


def averaged_names(manifest: Manifest) -> list[str]:
    """Returns the names of the variables that the run averages."""
    collections = manifest.run.config["ema"].get("collections")
    paths = (path for path in manifest.variables if collections is None or path[0] in ("params", *collections))
    return [name for name in map(trees.name_of, paths) if f"power1/{name}" in manifest.arrays]


def solve_coefficients(steps: list[int], sigma: float) -> tuple[np.ndarray, float]:
    """Returns the sum of snapshots that is nearest to this average at the last step, and its relative error.

    The sum is given as coefficients `[steps, tracked averages]`.
    """
    times = np.append(np.repeat(steps, len(TRACKED)), steps[-1]) / steps[-1]
    tracked_exponents = np.tile([exponent(tracked) for tracked in TRACKED.values()], len(steps))
    powers = np.append(tracked_exponents, exponent(sigma)) + 1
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


def reconstruct(checkpoint: StepDir, names: Collection[str], sigma: float) -> dict[str, np.ndarray]:
    """Returns these variables' average at the checkpoint's step. One snapshot is in memory at a time."""
    snapshots = checkpoint.rundir.snapshots
    folders = {step: snapshots.at(step) for step in snapshots.steps() if step < checkpoint.step}
    folders[checkpoint.step] = checkpoint
    base = _read(checkpoint, "power1", names)
    while True:
        coefficients, error = solve_coefficients(list(folders), sigma)
        # Differences from `base` are summed. That keeps float32's precision, and leaves what never moved as it is.
        offsets = {name: np.zeros_like(array) for name, array in base.items() if trees.is_float(array)}
        steps = console.bar(list(folders), desc=f"{PREFIX}{sigma:g}")
        try:
            for step, row in zip(steps, coefficients.tolist(), strict=True):
                for average, coefficient in zip(TRACKED, row, strict=True):
                    _add(offsets, coefficient, _read(folders[step], average, offsets), base)
            break
        except faults.Damaged as damage:
            if step == checkpoint.step:
                raise
            warn(f"the snapshot {folders.pop(step)} is damaged, so the others stand in for it: {damage}.")
    if error > _ROUGH:
        warn(
            f"{PREFIX}{sigma:g} is rough: from {len(folders)} snapshots, its weighting of the steps is "
            f"{error:.0%} off. It needs a smaller ema.posthoc_every, or a sigma_rel nearer to 0.1."
        )
    return base | {name: np.add(base[name], offset, out=offset) for name, offset in offsets.items()}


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
