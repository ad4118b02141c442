import re

import numpy as np
import pytest

import elf
from elf.config.schema import validate
from elf.config.text import parse_yaml
from elf.run.config import Config
from scripts import config_keys
from tests import runs


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (runs.ROOT / page).read_text(), re.S)


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_readmes_example_is_short_and_learns():
    (example,) = blocks("README.md", "python")
    assert example.count("\n") <= 20
    names = {"__name__": __name__}
    exec(example, names)
    assert names["variables"]["params"]["head"]["kernel"].shape == (256, 10)
    assert runs.records("runs/mine")[-1]["eval/ema/accuracy"] > 0.9


def test_the_fine_tuning_config_does_all_that_its_page_says():
    config = parse_yaml(blocks("docs/optimizers.md", "yaml")[0], "")[0]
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
        keys = parse_yaml(cell.replace("steps: K", "steps: 2"), cell)[0]
        keys = keys if keys.keys() <= Config.model_fields.keys() else {"optimizer": keys}
        validate(Config, {"batch_size": 2, "epochs": 1} | keys)


def test_the_page_of_config_keys_is_current():
    assert config_keys.PAGE.read_text() == config_keys.page(), "run: python -m scripts.config_keys"


def test_every_link_between_pages_has_a_target():
    for page in [runs.ROOT / "README.md", *runs.ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            titles = re.findall(r"^#+ (.*)", (page.parent / path if path else page).read_text(), re.M)
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles], page
