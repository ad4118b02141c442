import re
import runpy
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest

import elf
from elf.config import layers
from scripts import api_reference, config_keys
from tests import runs
from tests.data.sources import write
from tests.recipes.pretrained.models import chat, write_model


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (runs.ROOT / page).read_text(), re.S)


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


SMALL = {"eval": {"every": None}, "log": {"tensorboard": False}, "mesh": {"data": 1}, "checkpoint": {"every": None}}
DIGITS = SMALL | {"task": {"model": "mlp", "widths": [32]}, "steps": 100}
TEXT = SMALL | {"task": {"layers": 1, "heads": 1, "width": 8, "context": 8}, "steps": 2, "batch_size": 4}
TEXT |= {"data": {"train": "a.txt", "eval": None}, "optimizer": {"name": "adamw", "learning_rate": 0.01}}
PRESETS = {
    "digits": ("digits", DIGITS),
    "fashion_mnist": ("digits", DIGITS),
    "shakespeare_muon": ("shakespeare", TEXT),
    "gpt2_small": ("shakespeare", TEXT),
    "sft": ("sft", SMALL | {"task": {"pretrained": "model", "context": 64}, "steps": 2}),
}
GIVEN = {
    "debugging.md": "elf train --config=digits --workdir=runs/a",
    "using-a-model.md": """
        elf train --config=digits --workdir=runs/a --config.checkpoint.best='{metric: eval/ema/loss, mode: min}'
        elf train --config=shakespeare_muon --workdir=runs/bard""",
}
# These need a download or a bucket, or are another program's. Other tests run such commands.
SKIPPED = ("datasets.load_dataset", "kind: JobSet", "--config=flow_small", "--config=train_owt.yml", "--target=")
SKIPPED += ("://my-bucket", "--config=corpus.yaml", "--workdir=runs/photos")
FETCHED = "HuggingFaceTB/SmolLM2-135M-Instruct"  # It stands in for the base model, which `make models` leaves out.
PAGES = [runs.ROOT / "README.md", runs.ROOT / "CONTRIBUTING.md", *sorted(runs.ROOT.glob("docs/*.md"))]


def run_commands(text):
    for words in (shlex.split(line, comments=True) for line in text.replace("\\\n", "").splitlines()):
        if words[:1] == ["python"] and len(words) == 2:
            runpy.run_path(words[1])
        elif words[:1] == ["elf"] or words[1:2] == ["train.py"]:
            # This process has four devices, and the small presets use one.
            flags = [re.sub(r"(--devices=)\d+", r"\g<1>4", word).replace("fsdp=8", "fsdp=4") for word in words[1:]]
            assert runs.command(flags[0].removesuffix(".py"), *flags[1:]) == 0, words


def check_config(text):
    values = runs.parse_yaml(text.replace("pretrained: HuggingFaceTB/SmolLM2-135M,", f"pretrained: {FETCHED},"))
    whole = values if values.keys() >= {"task", "batch_size"} else {"extends": "digits"} | values
    runs.task_of(whole)


@pytest.mark.filterwarnings("ignore:posthoc.* is rough")
@pytest.mark.parametrize("page", [page for page in PAGES if "```" in page.read_text()], ids=lambda page: page.name)
@pytest.mark.slow
def test_the_snippets_run(page, tmp_path, monkeypatch):
    (tmp_path / "presets").mkdir()
    for preset in layers.PRESETS.iterdir():
        base, keys = PRESETS.get(preset.stem, (preset.stem, {}))
        (tmp_path / "presets" / preset.name).write_text(
            runs.dump_yaml(keys | {"extends": f"{layers.PRESETS / base}.yaml"})
        )
    monkeypatch.setattr(layers, "PRESETS", tmp_path / "presets")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "a.txt").write_text("ROMEO: and so on\n" * 20)
    write_model()
    write("data/chats.jsonl", [chat("Hund", "dog")] * 110)
    np.savez("other.npz", image=np.zeros((3, 8, 8, 1), np.uint8), label=[0, 1, 2])
    run_commands(GIVEN.get(page.name, ""))
    names = {"__name__": __name__}
    for language, text in re.findall(r"```(python|yaml|bash)\n(.*?)```", page.read_text(), re.S):
        if file := re.match(r"# (\w+\.\w+)\n", text):
            (tmp_path / file[1]).write_text(text)
        elif not any(part in text for part in SKIPPED):
            {"bash": run_commands, "yaml": check_config, "python": lambda text: exec(text, names)}[language](text)
    if page.name == "README.md":
        assert names["variables"]["params"]["head"]["kernel"].shape == (256, 10)
        assert runs.records("runs/mine")[-1]["eval/ema/accuracy"] > 0.9
    if page.name == "tutorial.md":
        assert (names["logits"].argmax(-1) == names["labels"]).mean() > 0.95
    if page.name == "architecture.md":
        np.testing.assert_allclose(elf.load("runs/ridge", weights="raw")["params"]["w"], [3, -1], atol=0.01)


def test_the_readmes_example_is_short():
    (example,) = blocks("README.md", "python")
    assert example.count("\n") <= 20


@pytest.mark.slow
def test_the_fine_tuning_config_does_all_that_its_page_says():
    config = runs.parse_yaml(blocks("docs/optimizers.md", "yaml")[1])
    config |= runs.config(steps=20, task=config["task"] | {"widths": [2, 2], "depth": 1})
    del config["data"]["eval"]
    elf.train(config | {"init": None, "optimizer": {}, "steps": 1}, "runs/base")
    elf.train(config | {"log": {"every": 2}}, "runs/tuned")
    base, tuned = elf.load("runs/base")["params"], elf.load("runs/tuned")["params"]
    assert {layer for layer in base if runs.bits(base[layer]) == runs.bits(tuned[layer])} == {"stem", "stem_norm"}
    first, *_, last = runs.records("runs/tuned")
    groups = sorted((first[f"group/{n}/learning_rate"], last[f"group/{n}/weight_decay"]) for n in range(6))
    rates = [1e-3 * 0.75**2, 1e-3 * 0.75, 1e-2]
    np.testing.assert_allclose(groups, [(rate, decay) for rate in rates for decay in (0, 0.382)], rtol=1e-5)


def test_each_config_on_the_coming_from_page_is_valid():
    cells = re.findall(r"^\|.*?\| `((?:\{|\w+: )[^`]*)`", (runs.ROOT / "docs/coming-from.md").read_text(), re.M)
    assert len(cells) > 20
    for cell in cells:
        keys = runs.parse_yaml(cell.replace("steps: K", "steps: 2"))
        keys = keys if keys.keys() <= runs.checked("digits").plain().keys() else {"optimizer": keys}
        runs.checked({"batch_size": 2, "epochs": 1} | keys)


@pytest.mark.parametrize("script", [config_keys, api_reference])
def test_the_pages_that_are_made_from_docstrings_are_current(script):
    assert script.PAGE.read_text() == script.page(), "run: make docs"


def test_the_api_page_has_every_public_name():
    for name in elf.__all__:
        assert f"### elf.{name}" in api_reference.PAGE.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("link", [None, "gone.md", "data.md#gone", "../examples/gone.py"])
def test_the_site_builds_unless_a_link_is_broken(tmp_path, link):
    for folder in ("docs", "examples", "scripts"):
        shutil.copytree(runs.ROOT / folder, tmp_path / folder)
    shutil.copy(runs.ROOT / "mkdocs.yml", tmp_path)
    if link:
        (tmp_path / "docs/glossary.md").write_text(f"# Glossary\n\n[A link]({link})\n")
    built = subprocess.run([sys.executable, "-m", "mkdocs", "build"], capture_output=True, text=True, check=False)
    assert (built.returncode != 0, "gone" in built.stderr) == (bool(link), bool(link)), built.stderr
    assert link or "class Generator" in re.sub("<.*?>", "", (tmp_path / "site/example-gan.html").read_text())


def test_every_link_between_pages_has_a_target():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / path if path else page).read_text(errors="replace")
            titles = re.findall(r"^#+ (.*)", text, re.M)
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles], page
