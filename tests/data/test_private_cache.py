"""A cache is no more open than the folder that the user made for it, and private if elf makes it."""

import os
import stat
from pathlib import Path

import fsspec
import pytest

from tests.data.sources import inputs, write

pytestmark = pytest.mark.usefixtures("in_a_fresh_folder")


@pytest.fixture(autouse=True)
def with_the_usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(folder):
    return stat.S_IMODE(os.stat(folder).st_mode)


def test_the_folders_that_elf_makes_for_entries_and_downloads_are_private():
    memory = fsspec.filesystem("memory")
    memory.put_file(str(write("a.npz", [{"x": 1}])), "/private/a.npz")
    inputs("memory://private/a.npz", cache_dir="scratch/cache")
    memory.rm("/private", recursive=True)
    assert list(Path("scratch/cache").glob("*/index.json")) and list(Path("home/elf").rglob("copy"))
    assert mode("scratch/cache") == mode("home/elf") == 0o700


@pytest.mark.parametrize(
    ("cache_dir", "before", "after"),
    [(None, 0o755, 0o700), (None, 0o2775, 0o2775), (None, 0o750, 0o750), ("home/elf/shared", 0o2775, 0o2775)],
)
def test_a_default_folder_that_is_open_by_chance_is_closed_and_a_shared_one_is_not(cache_dir, before, after):
    folder = Path(cache_dir or "home/elf")
    folder.mkdir(parents=True)
    folder.chmod(before)
    inputs(write("a.jsonl", [{"x": 1}]), cache_dir=cache_dir)
    (index,) = folder.glob("*/index.json")
    assert mode(folder) == after and mode(index) & mode(index.parent) & stat.S_IRGRP
