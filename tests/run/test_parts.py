"""A part needs only its class and its line in the table, as docs/architecture.md says."""

import dataclasses

from elf.trainer.parts import Part, Parts
from tests import runs, toys


class LowestLoss(Part):
    lowest = None

    def load_state_dict(self, state):
        self.lowest = state

    def add(self, span):
        for loss in span.losses[span.is_accepted].tolist():
            self.lowest = loss if self.lowest is None else min(self.lowest, loss)

    def metrics(self):
        return {"train/lowest_loss": self.lowest}

    def state_dict(self):
        return self.lowest


@dataclasses.dataclass(frozen=True)
class MoreParts(Parts):
    lowest_loss: LowestLoss


def test_a_new_part_is_logged_and_goes_on_across_a_stop(tmp_path, monkeypatch):
    monkeypatch.setattr("elf.trainer.start.Parts", MoreParts)
    config = runs.config(steps=6, log=runs.log(1))
    for name, stop in [("calm", None), ("stopped", 4), ("stopped", None)]:
        runs.train(config, tmp_path / name, stop, toys.Fit(), toys.line())
    records = runs.records(tmp_path / "stopped")
    assert records == runs.records(tmp_path / "calm")
    assert records[4]["train/lowest_loss"] == min(record["train/loss"] for record in records[:4])
