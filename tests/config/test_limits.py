import pytest

import elf
from elf.config import layers, syntax
from elf.config.syntax import parse_yaml
from tests import runs, toys


def laughs(use):
    return "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {use(', '.join([f'*a{n}'] * 9))}\n" for n in range(30))


PAST = {
    "size": ("# " + "x" * syntax.MAX_BYTES, "larger than 1,000,000 bytes"),
    "aliases": (laughs("[{}]".format), r"yaml:6: with its aliases written out.* 50,000 keys and values"),
    "merges": (laughs("{{<<: [{}]}}".format), "50,000 keys and values"),
    "aliased text": (f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 100}]", "1,000,000 characters"),
    "brackets": ("a: " + "[" * 100_000, "yaml:1: a config may nest 32 levels"),
    "indentation": ("".join(f"{' ' * n}a:\n" for n in range(1000)), "yaml:3[23]: .* nest 32 levels"),
    "nested aliases": ("a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40)), "nest 32"),
    "a cycle": ("a: &a {b: *a}", "nest 32"),
}


@pytest.mark.parametrize("case", PAST)
def test_a_file_past_a_limit_is_refused_by_name(tmp_path, case):
    (tmp_path / "run.yaml").write_text(PAST[case][0])
    with pytest.raises(elf.ConfigError, match=PAST[case][1]):
        layers.read(tmp_path / "run.yaml")


def test_aliases_and_merges_work_within_the_limits():
    text = f"a: &a {{x: &x [1], y: 2}}\nb: {{<<: *a, y: *x}}\nc: {'[' * 30}{']' * 30}"
    assert parse_yaml(text, "")[0]["b"] == {"x": [1], "y": [1]}


def test_a_flag_has_the_same_limits():
    for flag in ((".".join("a" * 2000), "1"), ("a", "[" * 2000)):
        with pytest.raises(elf.ConfigError, match="nest 32 levels"):
            layers.read("digits").overridden([flag])


def test_a_run_does_not_start_if_its_stored_config_would_not_read_back(tmp_path, monkeypatch):
    monkeypatch.setattr(syntax, "MAX_BYTES", 10_000)  # YAML takes seconds to write a megabyte.
    config = runs.config(init={"from": "x" * syntax.MAX_BYTES})
    with pytest.raises(elf.ConfigError, match="stored, the config would be larger"):
        elf.train(config, tmp_path / "run", task=toys.Linear(), train_data=toys.blobs())
