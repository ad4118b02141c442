import itertools
import os
import re
import zlib

import jax
import pyarrow
import pytest
from jax.experimental.compilation_cache import compilation_cache

import elf
from elf.cluster import compile_cache
from tests import runs, toys
from tests.cluster import pod


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """elf's own cache, in place of the one that the tests share."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    shared = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", None)
    yield tmp_path / "elf" / "compiled"
    jax.config.update("jax_compilation_cache_dir", shared)
    compilation_cache.reset_cache()


SCHEDULED = {
    "optimizer": {"learning_rate": {"schedule": "cosine", "base": 0.1, "warmup": 1}},
    "ema": {"decay": {"schedule": "linear", "base": 0.5, "end": 0.9}},
    "guard": {"spike": 6},
}


def test_a_restart_compiles_nothing_and_the_callers_settings_come_back(tmp_path, folder):
    def programs(stop):
        jax.clear_caches()  # A new process has no programs in memory.
        task, data = toys.Linear(), toys.blobs()
        runs.train(runs.config(eval={"every": 1}, **SCHEDULED), tmp_path / "run", stop, task, data, data)
        return {path.name: path.stat().st_mtime_ns for path in folder.iterdir()}

    first, hits = programs(2), []

    def count(event, **_):
        hits.append(event.endswith("cache_hits"))

    jax.monitoring.register_event_listener(count)
    try:
        assert programs(4) == first
    finally:
        jax.monitoring.unregister_event_listener(count)
    assert sum(hits) == 2  # the step and the evaluation
    assert jax.config.jax_compilation_cache_dir is None


def train(workdir):
    return elf.train(runs.config(), workdir, task=toys.Linear(), train_data=toys.blobs())


def flip_a_bit(data):
    return data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]


@pytest.mark.filterwarnings("error:.*persistent compilation cache")
def test_a_damaged_program_is_compiled_again_and_replaced(tmp_path, folder):
    good = train(tmp_path / "first")
    programs = sorted(folder.iterdir())
    kinds = itertools.cycle([lambda data: data[: len(data) // 2], flip_a_bit])
    damaged = {path: damage(path.read_bytes()) for path, damage in zip(programs, kinds, strict=False)}
    for path, data in damaged.items():
        path.write_bytes(data)
    assert len(damaged) > 1 and runs.bits(train(tmp_path / "second").params) == runs.bits(good.params)
    assert all(path.read_bytes() != data for path, data in damaged.items())


def test_the_oldest_programs_past_two_gibibytes_are_dropped_and_other_files_stay(tmp_path, folder):
    folder.mkdir(parents=True)
    whole = pyarrow.compress(bytes(range(256)) * 9, "zstd", asbytes=True)
    contents = {
        "new": zlib.compress(b"x"),
        "zstandard": whole,
        "half": whole[:-9],
        "empty": b"",
        "huge": b"",
        "old": whole,
    }
    paths = {name: folder / f"jit_{name}-{'0' * 64}-cache" for name in contents}
    for age, (name, path) in enumerate(paths.items()):
        path.write_bytes(contents[name])
        if name == "huge":
            os.truncate(path, 2**31)  # It is a hole, and takes no room on the disk.
        os.utime(path, (1000 - age, 1000 - age))
    (folder / "notes-on-the-cache").touch()
    train(tmp_path / "run")
    assert [name for name, path in paths.items() if path.exists()] == ["new", "zstandard"]
    assert (folder / "notes-on-the-cache").exists()


def test_a_run_needs_no_cache_folder_and_leaves_a_chosen_one_alone(tmp_path, folder):
    folder.parent.write_text("a file")
    assert elf.train(runs.config(), tmp_path / "run", task=toys.Linear(), train_data=toys.blobs()).step == 4
    folder.parent.unlink()
    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "mine"))
    with compile_cache.enabled():
        assert jax.config.jax_compilation_cache_dir == str(tmp_path / "mine")
    assert not folder.exists()


@pytest.mark.slow
@pytest.mark.parametrize("difference", [None, "XLA_FLAGS"])
def test_at_a_second_start_all_hosts_find_their_programs_or_none_does(tmp_path, difference):
    """On GPUs, a host that has to compile would wait a day for one that does not."""
    env = {"JAX_COMPILATION_CACHE_DIR": "", "XDG_CACHE_HOME": str(tmp_path / "home")}
    last_env = {difference: "--xla_cpu_parallel_codegen_split_count=2"} if difference else {}
    config = runs.config(task={"name": "tests.toys:Linear"}, data={"train": "python:tests.toys:blobs"}, mesh={})
    for name in ("first", "second"):
        options = {"devices": 1, "env": env, "last_env": last_env, "program": "tests/cluster/like_gpus.py"}
        results = pod.train(tmp_path / name, config, **options)
        pod.assert_ends(results, 0, 0)
    found = [re.search("Programs found:(.*)", output)[1].split() for _, output in results]
    if difference:
        assert found == [[], []] and "is not found by host 1." in results[0][1]
    else:
        assert all("jit_span" in names for names in found)
    assert not list(tmp_path.glob("home/elf/compiled/*probe*"))
