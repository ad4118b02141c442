"""Plants a corrupt document and a NaN in a run on Tiny Shakespeare, and finds both from the run's logs alone."""

import json
import random
from pathlib import Path
from typing import Any

import elf
from elf.recipes.lm import LanguageModel
from scripts.reproduce import _shared

CORRUPT_LINE = 4321
NAN_STEP = 450
STEPS = 600


class Faulty(LanguageModel):
    def loss(self, variables: Any, batch: Any, context: elf.Context) -> elf.Output:
        output = super().loss(variables, batch, context)
        distance = (context.step + 1.0 - NAN_STEP) ** 2
        factor = distance / distance  # This is 0 / 0 in one step.
        return elf.Output(output.loss * factor, output.weight, metrics=output.metrics)


def write_documents(path: Path) -> None:
    """Each speech is a document. The corrupt one has the text's own characters, in no order."""
    text = (_shared.data("tinyshakespeare") / "input.txt").read_text()
    documents = text.split("\n\n")
    documents[CORRUPT_LINE - 1] = "".join(random.Random(0).choices(sorted(set(text)), k=250))
    path.write_text("".join(json.dumps({"text": document}) + "\n" for document in documents))


def replay(run: Path, step: int) -> dict[str, Any]:
    print(_shared.elf("replay", f"--workdir={run}", f"--step={step}", f"--out={run}.json"), flush=True)
    return json.loads(Path(f"{run}.json").read_text())


def main(folder: Path) -> None:
    run, documents = folder / "run", folder / "speeches.jsonl"
    write_documents(documents)
    task = {"name": "scripts.reproduce.replay:Faulty", "tokenizer": "characters", "packing": "documents"}
    task |= {"context": 256, "layers": 2, "heads": 2, "width": 64}
    keys = {"task": task, "data": {"train": str(documents)}, "steps": STEPS, "optimizer.learning_rate.base": 1e-2}
    _shared.train("shakespeare", run, keys | {"log.every": 50, "sample": None})

    records = _shared.read_lines(run / "metrics.jsonl")[2:]  # The loss falls fast in the first two.
    record = max(records, key=lambda record: record["train/loss_max"] - record["train/loss"])
    found = replay(run, record["train/loss_max_step"])
    print(f"The run logged {record['train/loss_max']!r} for that step, and the replay has {found['loss']!r}.")
    assert found["loss"] == record["train/loss_max"]
    assert found["rows"][0]["where"] == f"{documents}:{CORRUPT_LINE}"

    (skipped,) = _shared.read_lines(run / "skipped.jsonl")
    origin = replay(run, skipped["step"])["not_finite"]
    assert "This is 0 / 0" in Path(origin["file"]).read_text().splitlines()[origin["line"] - 1]


if __name__ == "__main__":
    with _shared.fresh_folder() as temporary:
        main(temporary)
