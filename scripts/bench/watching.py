"""What `guard.spike` and `log.norms` cost. It needs the presets' data.

Two processes of one command differ in speed by about as much as these cost, so the race is repeated with new ones.
A second plain run shows how exact the result is.
"""

import os
import tempfile

import numpy as np

from scripts.bench._presets import train_command
from scripts.bench._race import race

SIDES = {
    "guard.spike (under 1.02)": ["--config.guard.spike=6"],
    "log.norms (under 1.03)": ["--config.log.norms=true"],
    "nothing": [],
}


def one_race(preset: str, steps: int) -> dict[str, float]:
    """Returns each side's time for a step, over that of a plain run."""
    common = ["--config.log.every=50", f"--config.steps={10**6}"]
    with tempfile.TemporaryDirectory() as folder:
        sides = {"plain": []} | SIDES
        commands = {name: train_command(preset, folder, *common, *flags) for name, flags in sides.items()}
        ratios = race(commands, warm_up=100, steps=steps, parts=1, turn=0.1)
    return {name: ratio.whole for name, ratio in ratios.items()}


def report(preset: str, steps: int, races: int) -> None:
    results = [one_race(preset, steps) for _ in range(races)]
    for name in SIDES:
        ratios = np.array([result[name] for result in results])
        standard_error = ratios.std(ddof=1) / np.sqrt(races)
        print(
            f"{preset}, time of a step with {name} / without: {ratios.mean():.3f} "
            f"(standard error {standard_error:.3f}; {races} races from {ratios.min():.3f} to {ratios.max():.3f})",
            flush=True,
        )


if __name__ == "__main__":
    os.environ["JAX_PLATFORMS"] = "cpu"
    # A process that has compiled its step is a little slower than one that has loaded it, so all of them compile.
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    report("digits", steps=2000, races=12)
    report("shakespeare", steps=200, races=3)
