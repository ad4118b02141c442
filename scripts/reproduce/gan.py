"""Runs examples/gan.py, and compares its samples with Fashion-MNIST's test images. An argument keeps the run there."""

import os
import sys
from pathlib import Path

import numpy as np
import scipy.linalg
from PIL import Image
from sklearn.decomposition import PCA
from sklearn.neighbors import KNeighborsClassifier

from elf.data.config import DataConfig
from elf.data.resolve import resolve
from scripts.reproduce._shared import EXAMPLES, elf, fresh_folder, train

SIDE = 45
SAMPLES = SIDE * SIDE


def real(split: str) -> tuple[np.ndarray, np.ndarray]:
    rows = list(resolve(f"tfds:fashion_mnist@{split}", DataConfig()).raw)
    return np.stack([row["image"].ravel() / 255 for row in rows]), np.array([row["label"] for row in rows])


def drawn(workdir: Path, step: int, weights: str) -> np.ndarray:
    """Returns the images of a new grid, without their borders."""
    elf("sample", f"--workdir={workdir}", f"--weights={weights}", f"--num_samples={SAMPLES}", "--seed=1")
    grid = np.asarray(Image.open(workdir / f"samples/{step}-{weights}.png")).reshape(SIDE, 30, SIDE, 30)
    return grid.swapaxes(1, 2)[..., 1:-1, 1:-1].reshape(SAMPLES, -1) / 255


def frechet_distance(a: np.ndarray, b: np.ndarray) -> float:
    first, second = np.cov(a.T), np.cov(b.T)
    spread = np.trace(first + second - 2 * scipy.linalg.sqrtm(first @ second).real)
    return float(((a.mean(0) - b.mean(0)) ** 2).sum() + spread)


def main(workdir: Path) -> None:
    last, took = train("gan.py", workdir)
    print(f"The GAN makes {last['step']} steps in {took}.")
    images, labels = real("test")
    components = PCA(32, random_state=0).fit(images[SAMPLES:])
    reference = components.transform(images[SAMPLES:])
    classifier = KNeighborsClassifier().fit(reference, labels[SAMPLES:])
    kept = (workdir / f"samples/{last['step']}-ema.png").read_bytes()
    candidates = {name: drawn(workdir, last["step"], name) for name in ("raw", "ema")}
    (workdir / f"samples/{last['step']}-ema.png").write_bytes(kept)
    for name, candidate in (candidates | {"real images": images[:SAMPLES]}).items():
        projected = components.transform(candidate)
        shares = np.bincount(classifier.predict(projected), minlength=10) / SAMPLES
        distance = frechet_distance(projected, reference)
        print(f"  {name}: Frechet distance {distance:.2f}, and each class has {shares.min():.1%} to {shares.max():.1%}")
        assert shares.min() > 0.02, "a class is missing"


if __name__ == "__main__":
    with fresh_folder() as folder:
        run = Path(sys.argv[1]).resolve() if sys.argv[1:] else folder / "run"
        os.chdir(EXAMPLES)
        main(run)
