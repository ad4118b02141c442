"""Whatever is typed, each of our parsers gives a value or raises ConfigError."""

import contextlib
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import elf
from elf.config import layers
from elf.config.schema import Duration, Interval, Timeline, validate
from elf.data.config import DataConfig
from elf.data.resolve import resolve
from elf.selectors import KEYS
from elf.trainer.config import Config
from scripts import config_keys

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::elf.errors.ElfWarning")
many = settings(max_examples=300)


def typed(*pieces):
    """Texts that are nearly right get further than noise does."""
    return st.lists(st.sampled_from(pieces) | st.text(max_size=1) | st.just("\udc80"), max_size=7).map("".join)


def refusing():
    return contextlib.suppress(elf.ConfigError)


NUMBERS = ("0", "1", "5", "-", ".", "e", "_", " ", "9" * 20, "9" * 5000, "٣", "²")
YAML = typed(*NUMBERS, *"[]{}:,'\"\\#&*!|>?%\n\t", ": ", "- ", "<<", "null", "true", ".nan", ".inf", "!!int ", "!!set ")
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | typed(*NUMBERS, "%", "epochs", "steps")
KNOWN = [row.split("`")[1] for name in ("The run", "Optimizer: muon") for row in config_keys.tables()[name]]
INNER = ["0", "1", "-1", "", "schedule", "base", "warmup", "value", "glob", "name", "²"]
KEY = st.builds(lambda a, b: ".".join([a, *b]), st.sampled_from(KNOWN), st.lists(st.sampled_from(INNER), max_size=2))
WORDS = st.sampled_from(["{}", "[]", "[{}]", "[[]]", "{1: 2}", "{a: 1}", "[1, a]", "muon", "sgd", "cosine", "1e400"])
DIGITS = layers.read("digits")


@many
@given(st.lists(st.tuples(KEY | st.text(max_size=5), YAML | WORDS), min_size=1, max_size=2))
@example([("seed", "0x" + "f" * 5000)])
@example([("task", "{? 0x" + "f" * 5000 + " : 1}")])
def test_overrides(flags):
    with refusing():
        config = validate(Config, DIGITS.overridden(flags).values)
        assert validate(Config, config.plain()).plain() == config.plain()


@many
@given(SCALARS | st.lists(SCALARS, max_size=1))
def test_durations(value):
    timeline = Timeline(1000, Fraction(100, 3))
    with refusing():
        assert type(timeline.steps(validate(Duration, value))) is int
        assert timeline.interval(validate(Interval, value)) >= 1


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    np.savez(folder / "a.npz", x=np.arange(10))
    (folder / "a.txt").write_text("one\ntwo\n")
    (folder / "a.jsonl").write_text('{"x": 1}\n{"x": 2}\n')
    return folder


STARTS = ["{}/a.npz", "{}/a.txt", "{}/a.jsonl", "{}/b", "python:tests.toys:blobs", "python:tests.", "tfds:digits@"]
BOUND = typed(*NUMBERS, "%")


@many
@given(st.sampled_from(STARTS), typed(*NUMBERS, *"[:%]+/\0", "test", "all") | st.builds("[{}:{}]".format, BOUND, BOUND))
@example(start="tfds:digits@", rest="all[:5]")
@example(start="python:tests.", rest="toys:cross_entropy")
def test_source_strings(folder, start, rest):
    for split in ("", "test") if start.endswith("@") else ("",):
        with refusing():
            assert resolve(start.format(folder) + split + rest, DataConfig()).raw[-1]


PATTERN = typed(*"*?[]()|!@+{}^$\\-/,", "a", "z", "head", "kernel", "(?", "[:alpha:]", "9" * 20, "flax.linen.")
SELECTOR = st.recursive(
    PATTERN | SCALARS | st.sampled_from(["bias", "matrix"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from([*KEYS, "value", 1]), inner, max_size=2)
    ),
    max_leaves=4,
)


@many
@given(SELECTOR | st.dictionaries(st.sampled_from(["glob", "regex", "module"]), PATTERN, min_size=1, max_size=1))
@example({"glob": "a|" * 2000})
@example({"glob": "@(" * 400 + ")" * 400})
@example({"regex": "(" * 2000 + ")" * 2000})
@example({"regex": "a{" + "9" * 5000 + "}"})
def test_selectors(selector):
    params = {"head": {"kernel": np.ones((2, 2)), "bias": np.ones(2)}}
    with refusing():
        assert set(elf.optim.select(selector, params, owners={"head": dict})["head"].values()) <= {True, False}
