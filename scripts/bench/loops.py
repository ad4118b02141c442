"""elf's speed over that of hand-written loops and of Kauldron. Names of works as arguments choose among them."""

import os
import shutil
import subprocess
import sys
import tempfile
from typing import Any

from scripts.bench._loops import command
from scripts.bench._race import race

KAULDRON = os.environ.get("KAULDRON_PYTHON", ".venv-kauldron/bin/python")
RACES = {
    "mlp": ({"bare": 1.5, "Kauldron": 3.5}, {"warm_up": 2000, "steps": 50_000, "parts": 5}),
    "iterate": ({"bare": 1.5}, {"warm_up": 2000, "steps": 50_000, "parts": 5}),
    "wide": ({"bare": 0.97}, {"warm_up": 10, "steps": 200, "parts": 5}),
    "nanogpt": ({"bare": 0.98}, {"warm_up": 20, "steps": 600, "parts": 3}),
    "accumulation": ({"classic": 2.0}, {"warm_up": 2, "steps": 15, "parts": 3}),
    "devices": ({"classic": 1.25}, {"warm_up": 2, "steps": 24, "parts": 3}),
}


def kauldron(folder: str) -> list[str]:
    """Where the system allows it, with no network at all."""
    offline = ["unshare", "--net", "--map-root-user"]
    is_allowed = shutil.which("unshare") and not subprocess.call([*offline, "true"], stderr=subprocess.DEVNULL)
    return [*(offline if is_allowed else []), KAULDRON, "-m", "scripts.bench._kauldron", f"{folder}/kauldron"]


def report(work: str, targets: dict[str, float], **course: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        commands = {n: kauldron(folder) if n == "Kauldron" else command(n, work, folder) for n in ("elf", *targets)}
        if "Kauldron" in commands and not os.path.exists(KAULDRON):
            print(f"Kauldron is left out: there is no {KAULDRON}.")
            del commands["Kauldron"]
        for name, ratio in race(commands, **course).items():
            print(f"Speed on {work}, elf / {name} (at least {targets[name]}): {ratio}", flush=True)


if __name__ == "__main__":
    os.environ["JAX_PLATFORMS"] = "cpu"
    for work in sys.argv[1:] or RACES:
        report(work, RACES[work][0], **RACES[work][1])
