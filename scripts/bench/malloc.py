"""What elf's settings of glibc's malloc gain on a CPU, and the memory that they cost. It needs the presets' data."""

import os
import subprocess
import tempfile

from scripts.bench._presets import train_command
from scripts.bench._race import race

# This sets a tunable to its default, and so tells elf to leave malloc alone.
UNTUNED = ["env", "GLIBC_TUNABLES=glibc.malloc.perturb=0"]


def train(preset: str, folder: str) -> list[str]:
    return train_command(preset, folder, "--config.log.every=5")


def peak_memory(command: list[str]) -> int:
    process = subprocess.Popen([*command, "--stop_after_step=100"], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return usage.ru_maxrss


def report(preset: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        commands = {"tuned": train(preset, folder), "untuned": UNTUNED + train(preset, folder)}
        speed = race(commands, warm_up=30, steps=400, parts=4)["untuned"]
        memory = peak_memory(train(preset, folder)) / peak_memory(UNTUNED + train(preset, folder))
    print(f"{preset}, with elf's malloc settings / without: speed {speed}, peak memory {memory:.2f}", flush=True)


if __name__ == "__main__":
    os.environ["JAX_PLATFORMS"] = "cpu"
    report("fashion_mnist")
    report("shakespeare")
