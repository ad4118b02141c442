import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tests import toys
from tests.data.sources import column, inputs

EXAMPLE = st.fixed_dictionaries(
    {
        "text": st.text(),
        "blob": st.binary(),
        "label": st.integers(-5, 5),
        "inner": st.fixed_dictionaries({"ids": arrays.arrays("int16", st.tuples(st.integers(0, 3), st.just(2)))}),
    }
)


class Given(toys.Linear):
    def __init__(self, examples):
        self.given = examples

    def cache_key(self):
        return 1

    def prepare(self, source, *, train):
        return self.given


@settings(max_examples=8)
@given(examples=st.lists(EXAMPLE, min_size=1, max_size=5))
def test_the_cache_gives_back_what_went_in(tmp_path_factory, examples):
    folder = tmp_path_factory.mktemp("cache")
    np.savez(folder / "data.npz", x=[1])
    for _ in ("cold", "warm"):
        cached = inputs(folder / "data.npz", Given(examples), cache_dir=str(folder)).train.source
        np.testing.assert_equal(list(cached), examples)
    assert len(list(folder.glob("*/index.json"))) == 1


class Scaled(toys.Linear):
    def __init__(self, factor):
        self.factor = factor

    def cache_key(self):
        return self.factor

    def prepare(self, source, *, train):
        print("preparing")
        return [{"x": example["x"] * self.factor} for example in source]


@pytest.fixture
def read(tmp_path, capsys):
    """The values of a file after `prepare`, and whether that had to run."""
    np.savez(tmp_path / "data.npz", x=[1, 2])

    def values(factor, suffix=""):
        found = column(f"{tmp_path}/data.npz{suffix}", "x", Scaled(factor), cache_dir=str(tmp_path / "cache"))
        return found, "preparing" in capsys.readouterr().out

    return values


def test_prepare_runs_once_and_again_when_an_option_the_slice_or_the_file_changes(tmp_path, read):
    assert [read(2), read(2), read(3), read(2, "[1:]")] == [
        ([2, 4], True),
        ([2, 4], False),
        ([3, 6], True),
        ([4], True),
    ]
    np.savez(tmp_path / "data.npz", x=[1, 5])
    assert read(2) == ([2, 10], True)


def test_a_cache_with_any_file_cut_short_is_built_again(tmp_path, read):
    read(2)
    files = sorted(tmp_path.glob("cache/*/*"))
    assert len(files) == 2
    for file in files:
        file.write_bytes(file.read_bytes()[:8])
        assert read(2) == ([2, 4], True)


def test_a_cache_that_cannot_be_written_costs_only_a_warning(tmp_path, read):
    (tmp_path / "cache").write_text("a file is in the way")
    with pytest.warns(UserWarning, match="is not cached in"):
        assert read(2) == ([2, 4], True)


class Doubled(toys.Linear):
    def prepare(self, source, *, train):
        for example in source:
            yield from ({"x": [example["x"]] * count} for count in (1, 2))


def test_prepare_may_yield_its_examples_with_or_without_a_cache(tmp_path):
    np.savez(tmp_path / "data.npz", x=[1, 2])
    (tmp_path / "file").touch()
    assert column(tmp_path / "data.npz", "x", Doubled()) == [[1], [1, 1], [2], [2, 2]]
    with pytest.warns(UserWarning, match="is not cached in"):
        assert column(tmp_path / "data.npz", "x", Doubled(), cache_dir=str(tmp_path / "file")) == [
            [1],
            [1, 1],
            [2],
            [2, 2],
        ]
