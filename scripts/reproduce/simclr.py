"""Runs examples/simclr.py, and compares its encoder's nearest-neighbour accuracy with the untrained one's."""

import os

from scripts.reproduce._shared import EXAMPLES, elf, fresh_folder, train

if __name__ == "__main__":
    os.chdir(EXAMPLES)
    with fresh_folder() as folder:
        header, scores = (line.split() for line in elf("eval", "--config=simclr.py").splitlines()[-2:])
        before = float(scores[header.index("neighbour_accuracy")])
        last, took = train("simclr.py", folder / "run")
    after = last["eval/raw/neighbour_accuracy"]
    print(f"In {took}, SimCLR's nearest-neighbour accuracy goes from {before:.3f} to {after:.3f}.")
    assert 1 - after < 0.75 * (1 - before), "it should remove at least a quarter of the errors"
