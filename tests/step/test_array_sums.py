import jax
import numpy as np
import pytest

import elf
from tests import runs, toys

DATA = toys.blobs(40)
DATA["guess"] = DATA["x"][:, :3].argmax(1)


class Confused(toys.Linear):
    def __init__(self, dtype="int32", keep_axes=2):
        super().__init__()
        self.dtype, self.keep_axes, self.seen = dtype, keep_axes, []

    def loss(self, variables, batch, context):
        cells = jax.nn.one_hot(3 * batch["label"] + batch["guess"], 9, dtype=self.dtype).reshape(-1, 1, 3, 3)
        metrics = {"confusion": elf.metrics.Sum(cells.repeat(2, 1), keep_axes=self.keep_axes)}
        return elf.Output(super().loss(variables, batch, context).loss, metrics=metrics)

    def summarize(self, means):
        self.seen.append(means["confusion"])
        return {**means, "recall": means["confusion"][0, 0] / means["confusion"][0].sum()}


@pytest.mark.parametrize(
    ("dtype", "keys"),
    [("int32", {"accumulation": {"steps": 2, "mode": "fused"}, "mesh": {"data": 4}}), ("float32", {})],
)
def test_a_confusion_matrix_reaches_summarize_across_a_stop_and_is_not_logged(tmp_path, dtype, keys):
    task = Confused(dtype)
    config = runs.config(steps=10, eval={"every": None, "weights": ["raw"], "batch_size": 12}, **keys)
    for stop in (3, None):
        runs.train(config, tmp_path, stop, task, DATA, DATA)
    expected = np.zeros((3, 3))
    np.add.at(expected, (DATA["label"], DATA["guess"]), 2)
    evaluated, trained = task.seen
    assert evaluated.tolist() == expected.tolist() and trained.tolist() == (2 * expected).tolist()
    (record,) = runs.records(tmp_path)
    assert record["train/recall"] == record["eval/raw/recall"] == expected[0, 0] / expected[0].sum()
    assert not [name for name in record if "confusion" in name]


@pytest.mark.parametrize("keep_axes", [4, -1, 1.5])
def test_axes_that_cannot_be_kept_are_refused(tmp_path, keep_axes):
    with pytest.raises(elf.ConfigError, match=r"'confusion'.* has keep_axes=.* from 0 to 3 axes"):
        elf.train(runs.config(), tmp_path, task=Confused(keep_axes=keep_axes), train_data=DATA)


def test_an_array_that_nothing_uses_gets_a_warning(tmp_path):
    class Unsummarized(Confused):
        summarize = elf.Task.summarize

    with pytest.warns(elf.ElfWarning, match="'confusion'.* is an array, which is not logged"):
        elf.train(runs.config(), tmp_path, task=Unsummarized(), train_data=DATA)
