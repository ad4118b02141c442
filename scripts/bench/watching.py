"""What `guard.spike` and `log.norms` cost. It needs the presets' data.

A second plain run shows how exact the race is.
"""

import os
import sys
import tempfile

from scripts.bench._race import race
from scripts.reproduce._shared import data

SIDES = {
    "guard.spike (under 1.02)": ["--config.guard.spike=6"],
    "log.norms (under 1.03)": ["--config.log.norms=true"],
    "nothing": [],
}


def report(preset: str, steps: int, *flags: str) -> None:
    keys = {"data.eval": "null", "checkpoint.every": "null", "sample": "null", "log.every": 50, "steps": 10**6}
    with tempfile.TemporaryDirectory() as folder:

        def train(*more: str) -> list[str]:
            command = [sys.executable, "train.py", f"--config={preset}", f"--workdir={tempfile.mkdtemp(dir=folder)}"]
            return [*command, *(f"--config.{key}={value}" for key, value in keys.items()), *flags, *more]

        commands = {"plain": train()} | {name: train(*more) for name, more in SIDES.items()}
        for name, ratio in race(commands, warm_up=100, steps=steps, parts=4, turn=0.1).items():
            print(f"{preset}, time of a step with {name} / without: {ratio.text(digits=3)}", flush=True)


if __name__ == "__main__":
    os.environ["JAX_PLATFORMS"] = "cpu"
    report("digits", 4000)
    report("shakespeare", 600, f"--config.data.train={data('tinyshakespeare') / 'input.txt'}")
