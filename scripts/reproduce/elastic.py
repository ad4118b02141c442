"""For each kind of mesh: 2 hosts x 2 devices, then 1 x 8, then 1 x 1, against one device that is never stopped."""

import shutil
import tempfile
from pathlib import Path

import numpy as np

import elf
from elf import trees
from tests import runs
from tests.cluster import pod

MESHES = {
    "data": [{"data": 4}, {"data": 8}],
    "fsdp": [{"fsdp": 4}, {"fsdp": 8}],
    "tensor": [{"tensor": 4}, {"tensor": 8}],
}


def train(workdir: Path, mesh: dict[str, int], hosts: int, devices: int, stop: int = 24) -> None:
    flag = f"--stop_after_step={stop}"
    pod.assert_ends(pod.train(workdir, pod.config(mesh=mesh), flag, hosts=hosts, devices=devices), *[0] * hosts)


def weights(workdir: Path) -> dict[str, np.ndarray]:
    return trees.flatten({name: elf.load(workdir, weights=name) for name in ("raw", "ema")})


def main(folder: Path) -> None:
    train(folder / "calm", {}, 1, 1)
    for kind, (four, eight) in MESHES.items():
        whole, stopped, moved = (folder / f"{kind}-{name}" for name in ("whole", "stopped", "moved"))
        train(whole, four, 2, 2)
        train(stopped, four, 2, 2, stop=7)
        shutil.copytree(stopped, moved)
        train(stopped, four, 2, 2)
        assert (runs.bits(weights(stopped)), runs.records(stopped)) == (runs.bits(weights(whole)), runs.records(whole))
        train(moved, eight, 1, 8, stop=15)
        train(moved, {}, 1, 1)
        pod.assert_same_to_rounding(moved, folder / "calm")
        gap = max(np.abs(array - weights(folder / "calm")[name]).max() for name, array in weights(moved).items())
        print(
            f"{kind}: bitwise equal on the same mesh, and at most {gap:.1e} from one device after two moves.",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
