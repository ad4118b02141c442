"""What `guard.spike` and `log.norms` cost. It needs the presets' data.

A second plain run shows how exact the race is.
"""

import os
import tempfile

from scripts.bench._presets import train_command
from scripts.bench._race import race

SIDES = {
    "guard.spike (under 1.02)": ["--config.guard.spike=6"],
    "log.norms (under 1.03)": ["--config.log.norms=true"],
    "nothing": [],
}


def report(preset: str, steps: int) -> None:
    common = ["--config.log.every=50", f"--config.steps={10**6}"]
    with tempfile.TemporaryDirectory() as folder:
        sides = {"plain": []} | SIDES
        commands = {name: train_command(preset, folder, *common, *flags) for name, flags in sides.items()}
        for name, ratio in race(commands, warm_up=100, steps=steps, parts=4, turn=0.1).items():
            print(f"{preset}, time of a step with {name} / without: {ratio.text(digits=3)}", flush=True)


if __name__ == "__main__":
    os.environ["JAX_PLATFORMS"] = "cpu"
    report("digits", 4000)
    report("shakespeare", 600)
