"""The cache stays within its bound, and never loses what a run is using."""

import contextlib
import os
from pathlib import Path

import numpy as np
import pytest

import elf
from tests import runs, toys
from tests.data.sources import column, entries, inputs, png, write, write_shards

pytestmark = pytest.mark.usefixtures("in_a_fresh_folder")

ROOM_FOR_TWO = {"cache_dir": "cache", "max_cache_gb": 250e-6}


def megabyte_tenth(name):
    np.savez(name, x=np.full((10, 1250), float(ord(name[0]))))
    return name


def cached():
    """The first letters of the files whose rows are in the cache."""
    return "".join(sorted(chr(int(np.fromfile(path, count=1)[0])) for path in Path("cache").glob("*/0")))


def test_a_new_photo_replaces_the_folders_entry_once_no_run_uses_it():
    os.makedirs("photos/cat")
    Path("photos/cat/0.png").write_bytes(png(0))
    with contextlib.closing(inputs("photos", cache_dir="cache")):
        Path("photos/cat/1.png").write_bytes(png(1))
        inputs("photos", cache_dir="cache").close()
        assert len(entries("cache")) == 2
    for number in (2, 3):
        Path(f"photos/cat/{number}.png").write_bytes(png(number))
        assert len(column("photos", "label", cache_dir="cache")) == number + 1
        assert len(entries("cache")) == 1


def test_a_changed_shard_replaces_only_its_own_entry():
    glob = write_shards("a/{}.jsonl", [{"x": 1}] * 3, [1, 1, 1])
    column(glob, "x", cache_dir="cache")
    before = entries("cache")
    write("a/001.jsonl", [{"x": 22}])
    assert column(glob, "x", cache_dir="cache") == [1, 22, 1]
    assert len(entries("cache")) == 3 and len(entries("cache").items() & before.items()) == 2
    assert len(list(Path("cache").glob("*.json"))) == 1


def test_what_has_gone_unused_for_longest_is_evicted_and_the_users_files_stay(capsys):
    own = {Path("0" * 32, "notes.txt"): b"mine", Path("1" * 32): b"mine", Path("2" * 32 + ".png"): b"mine"}
    own[Path("3" * 32 + ".json")] = b'{"mine": true}'
    for path, content in own.items():
        ("cache" / path).parent.mkdir(parents=True, exist_ok=True)
        ("cache" / path).write_bytes(content)
    for name in "abac":
        inputs(megabyte_tenth(f"{name}.npz"), **ROOM_FOR_TWO).close()
    assert cached() == "ac" and "Evicted 100 kB that no run is using" in capsys.readouterr().out
    assert own.items() <= runs.files(Path("cache")).items()


class Describing(toys.Linear):
    def describe(self, source):
        return {"rows": len(source)}

    def prepare(self, source, *, train):
        return [{"x": [1]}]


def test_a_run_that_has_ended_lets_go_of_the_entry_that_its_task_read():
    inputs(megabyte_tenth("a.npz"), **ROOM_FOR_TWO).close()
    ended = inputs("a.npz", Describing(), **ROOM_FOR_TWO)
    ended.close()
    for name in "bcd":
        inputs(megabyte_tenth(f"{name}.npz"), **ROOM_FOR_TWO).close()
    assert cached() == "cd"


HOLDER = """
import sys
from tests.data.sources import inputs
held = inputs("a.npz", cache_dir="cache")
print("holding", flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
def test_another_process_keeps_its_entry_until_it_is_killed():
    megabyte_tenth("a.npz")
    holder = runs.start("-c", HOLDER, stdin=-1)
    assert holder.stdout.readline() == "holding\n"
    for name in "bcd":
        inputs(megabyte_tenth(f"{name}.npz"), **ROOM_FOR_TWO).close()
    assert cached() == "ad"
    holder.kill()
    runs.finish(holder)
    inputs(megabyte_tenth("e.npz"), **ROOM_FOR_TWO).close()
    assert cached() == "de"


def test_a_run_that_needs_more_than_the_bound_gets_it_with_a_warning():
    sets = {name: megabyte_tenth(f"{name}.npz") for name in "bc"}
    with pytest.warns(elf.ElfWarning, match="need 30. kB of the cache .* data.max_cache_gb is 0.00025"):
        inputs(megabyte_tenth("a.npz"), toys.Linear(), eval=sets, **ROOM_FOR_TWO)
    assert cached() == "abc"
