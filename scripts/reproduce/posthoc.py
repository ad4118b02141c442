"""Trains on Fashion-MNIST at a constant rate, with 40 snapshots, and plots accuracy against sigma_rel."""

import contextlib
import io
import json
import shutil
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from playwright.sync_api import sync_playwright

import elf
from elf import trees
from elf.rundir import weights
from scripts.reproduce import _shared

SIGMAS = (0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.125, 0.15, 0.2, 0.25)
DOCS = Path(__file__).parents[2] / "docs"
CONFIG = {
    "extends": "fashion_mnist",
    "steps": 2000,
    "optimizer": {"learning_rate": 3e-3},
    "ema": {"posthoc_every": 50},
    "eval": {"every": "10%"},
    "log": {"every": 1},
}


def vector(params: object) -> np.ndarray:
    return np.concatenate([np.ravel(x) for _, x in sorted(trees.flatten(params).items())]).astype(float)


def plot(accuracies: list[float], raw: float) -> None:
    figure = Figure((5.5, 3.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.plot(SIGMAS, accuracies, "o-", label="post-hoc EMA")
    axes.axhline(raw, color="grey", linestyle="dashed", label="raw weights")
    axes.set(xlabel="sigma_rel", ylabel="test accuracy", title="Fashion-MNIST, from one run")
    axes.legend(frameon=False)
    figure.savefig(DOCS / "posthoc.png")


def photograph(run: Path) -> None:
    """The README's picture of a report."""
    if chromium := shutil.which("chromium"):
        _shared.elf("report", f"--workdir={run}")
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(
                executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
            )
            page = browser.new_page(viewport={"width": 1240, "height": 1290}, offline=True)
            page.goto((run / "report.html").as_uri())
            page.screenshot(path=DOCS / "report.png")


if __name__ == "__main__":
    with _shared.fresh_folder() as folder:
        workdir = folder / "fashion_mnist"
        direct, gamma = 0, weights.posthoc_exponent(0.15)
        with contextlib.redirect_stdout(io.StringIO()), elf.iterate(CONFIG, workdir) as run:
            for record in run:
                raw = vector(record.state.params)
                direct += (1 - (1 - 1 / record.step) ** (gamma + 1)) * (raw - direct)
        found = vector(elf.load(workdir, weights="posthoc:0.15")["params"])
        factor = np.linalg.norm(raw - direct) / np.linalg.norm(found - direct)
        print(f"From {len(list(workdir.glob('posthoc/*')))} snapshots, 0.15 is {factor:.0f} times closer than raw.")
        names = ["raw", *(f"posthoc:{sigma}" for sigma in SIGMAS)]
        print(_shared.elf("eval", f"--workdir={workdir}", f"--weights={','.join(names)}"))
        photograph(workdir)
        scores = json.loads(next(workdir.glob("evaluations/*")).read_text())
    plot([scores[f"eval/{name}/accuracy"] for name in names[1:]], scores["eval/raw/accuracy"])
    assert factor >= 50, "the target is 50"
