"""`data.max_bad_examples` masks unreadable examples and names them. One more stops the run."""

import errno
import json
import warnings
from pathlib import Path

import numpy as np
import pytest

import elf
from elf.recipes.lm.task import LanguageModel
from tests import runs, toys
from tests.data.sources import column, inputs, png, write, write_shards, write_tar

pytestmark = pytest.mark.usefixtures("in_a_fresh_folder")

BAD = (3, 4, 11)
SGD = {"name": "sgd", "learning_rate": 1, "clip": None}


class Shades(toys.Linear):
    def init(self, key, batch):
        return {"params": {"w": np.zeros(1, np.float32)}}

    def loss(self, variables, batch, context):
        shades = batch["image"].reshape(len(context.mask), -1)[:, 0]
        return elf.Output(shades * variables["params"]["w"], metrics={"shades": elf.metrics.Sum(shades)})

    def evaluate(self, variables, batches, key):
        return {"on_host": sum(int(batch["image"].reshape(len(batch["image"]), -1)[:, 0].sum()) for batch in batches)}


class Decoding(Shades):
    def transform(self, example, rng, *, train):
        return {"image": np.array([int(example["text"])])}


class Lazily(Shades):
    def prepare(self, source, *, train):
        return Python(source.__getitem__)


class Python:
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.read(index)


def failing():
    return Python(lambda index: {"image": np.array([index // (index not in BAD)])})


def write_source(kind):
    images = {f"{n:02}.png": png(n)[: 20 if n in BAD else None] for n in range(12)}
    if kind == "tar":
        write_tar("a.tar", images)
        return "a.tar", r"the image \d+.png in .*a.tar"
    if kind == "folder":
        Path("photos").mkdir()
        for name, content in images.items():
            Path("photos", name).write_bytes(content)
        return "photos", r"the image .*photos/\d+.png"
    if kind == "shards":
        lines = ["{" if n in BAD else json.dumps({"image": [n]}) for n in range(12)]
        Path("0.jsonl").write_text("\n".join(lines[:6]))
        Path("1.jsonl").write_text("\n".join(lines[6:]))
        return "*.jsonl", r"\d.jsonl:\d is not JSON"
    if kind == "texts":
        write("a.jsonl", [{"text": "?" if n in BAD else str(n)} for n in range(12)])
        return "a.jsonl", r"cannot read .*a.jsonl:\d+ \(ValueError"
    return "python:tests.data.test_bad_examples:failing", r"cannot read example \d+ \(ZeroDivisionError"


CASES = [("tar", Shades), ("folder", Shades), ("shards", Shades), ("python", Shades), ("texts", Decoding)]
CASES += [("folder", Lazily), ("python", Lazily)]


@pytest.mark.parametrize(("kind", "task"), CASES)
def test_unreadable_examples_count_in_no_loss_gradient_or_metric(kind, task):
    source, message = write_source(kind)
    good = [n for n in range(12) if n not in BAD]

    def train(limit, workdir):
        data = {"train": source, "eval": source, "max_bad_examples": limit}
        return elf.train(runs.config(data=data, steps=2, batch_size=12, optimizer=SGD), workdir, task=task())

    with warnings.catch_warnings(action="ignore"):  # The run must find out from the cache what could not be read.
        inputs(source, task(), max_bad_examples=3)
    with pytest.warns(elf.ElfWarning, match=f"{message}.* It is left out") as told:
        assert train(3, "run").params["w"] == pytest.approx(-2 * np.mean(good))
    assert len([warning for warning in told if "left out" in str(warning.message)]) == 3
    record = runs.records("run")[-1]
    assert record["train/shades"] / 2 == record["eval/raw/shades"] == record["eval/raw/on_host"] == sum(good)
    with warnings.catch_warnings(action="ignore"):
        with pytest.raises(
            elf.ConfigError, match=f"{message}.* 3 examples are unreadable, and data.max_bad_examples is 2"
        ):
            train(2, "strict")
        with pytest.raises((elf.ConfigError, ValueError, ZeroDivisionError)):
            train(0, "default")


@pytest.mark.filterwarnings("ignore:.*It is left out")
def test_classify_describes_and_resizes_around_a_broken_photo_and_resumes_exactly():
    for n in range(12):
        Path("photos", str(n % 2)).mkdir(parents=True, exist_ok=True)
        Path("photos", str(n % 2), f"{n}.png").write_bytes(png(9 * n, size=4 + n)[: 20 if n in BAD else None])
    task = {"name": "classify", "model": "mlp", "widths": [2], "image_size": 4}
    config = runs.config(task=task, data={"train": "photos", "max_bad_examples": 3}, batch_size=4, steps=6)
    runs.train(config, "run", 3)
    assert runs.bits(elf.train(config, "run")) == runs.bits(elf.train(config, "calm"))


def test_lm_skips_bad_documents_and_names_their_lines():
    glob = write_shards("a/{}.jsonl", [{"text": "ab"}] * 4, [2, 2])
    Path("a/001.jsonl").write_text('{"text": "c\n{"text": null}\n{"body": "d"}\n{"text": "ef"}\n')
    task = LanguageModel(tokenizer="bytes", context=2, packing="documents")
    for _ in ("cold", "warm"):
        with pytest.warns(elf.ElfWarning) as told:
            assert [bytes(ids) for ids in column(glob, "ids", task, max_bad_examples=3)] == [b"ab\n", b"ab\n", b"ef\n"]
        assert [str(warning.message).partition("001.jsonl:")[2][0] for warning in told] == ["1", "2", "3"]
    with pytest.raises(elf.ConfigError, match=r"001.jsonl:1 is not JSON"):
        inputs(glob, task)


def test_an_error_of_the_machine_is_never_masked():
    def read(index):
        raise OSError(errno.EIO, "Input/output error")

    with pytest.raises(OSError, match="Input/output error"):
        elf.train(runs.config(data={"max_bad_examples": 99}), "run", task=Shades(), train_data=Python(read))
