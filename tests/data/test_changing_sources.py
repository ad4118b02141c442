"""A run never reads a file that is no longer the one that it began with, and never reuses an older version's rows."""

import contextlib
import http.server
import os
import shutil
import threading
from pathlib import Path

import fsspec
import numpy as np
import pytest

import elf
from elf.data.cache import entries
from elf.data.cache.entries import UncacheableError
from tests import runs, toys
from tests.data.sources import column, inputs, log_every, png, write, write_shards

pytestmark = pytest.mark.usefixtures("in_a_fresh_folder")

DATA = Path(__file__).parent
ROWS = [{"x": [float(number)]} for number in range(200)]
LM = {"name": "lm", "tokenizer": "bytes", "layers": 1, "heads": 1, "width": 8, "context": 8, "packing": "stream"}


@pytest.fixture
def without_room(monkeypatch):
    def refuse(*_):
        raise UncacheableError("its 9.0 GiB would take more than half of the free disk")

    monkeypatch.setattr(entries, "_BLOCK_EXAMPLES", 1)
    monkeypatch.setattr(entries, "_check_room", refuse)


def rewrite(file):
    """It keeps the size."""
    content = Path(file).read_bytes()
    Path(file).write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def test_a_token_shard_that_is_rewritten_stops_and_saves_the_run_and_a_touch_does_not():
    os.mkdir("tokens")
    for number in range(2):
        np.full(2000, 65, "u2").tofile(f"tokens/{number}.bin")
    data = {"train": "tokens", "prefetch": 0, "max_bad_examples": 1000}
    config = runs.config(task=LM, data=data, steps=300, sample=None, log=log_every(10))
    with pytest.raises(elf.ConfigError, match=r"tokens/1.bin was changed while"), elf.iterate(config, "run") as records:
        for record in records:
            if record.step == 10:
                os.utime("tokens/0.bin", (1, 1))
                os.chmod("tokens/0.bin", 0o400)
            if record.step == 30:
                before = os.stat("tokens/1.bin")
                np.full(2000, 66, "u2").tofile("tokens/1.bin")
                os.utime("tokens/1.bin", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert 30 <= runs.saved("run")[-1] < 300


@pytest.mark.filterwarnings("ignore:.*not cached")
@pytest.mark.parametrize(
    ("change", "verb"), [(rewrite, "changed"), (os.remove, "removed"), (lambda file: os.truncate(file, 9), "cut short")]
)
@pytest.mark.parametrize(
    ("source", "pattern"),
    [
        ("a.tar", "a.tar"),
        ("a.parquet", "a.parquet"),
        ("a.jsonl", "a.jsonl"),
        ("photos", "photos/cat/3.png"),
        ("pairs", "pairs/**/*.arrow"),
        ("tfds:squares@train", "tfds/**/*train.tfrecord*"),
    ],
)
def test_a_file_that_is_read_during_the_run_is_named_if_it_changes(without_room, source, pattern, change, verb):
    if source.startswith("a."):
        write(source, [row | {"text": "long " * 3000} for row in ROWS] if source == "a.jsonl" else ROWS[:20])
    os.makedirs("photos/cat")
    for number in range(5):
        Path(f"photos/cat/{number}.png").write_bytes(png(number))
    shutil.copytree(DATA / "written_by_datasets/pairs", "pairs")
    shutil.copytree(DATA / "written_by_tensorflow", "tfds")
    with pytest.MonkeyPatch.context() as patch:
        if source == "a.tar":  # Its index fits.
            patch.setattr(entries, "_check_room", lambda *_: None)
        rows = inputs(source, tfds_dir="tfds", max_bad_examples=1000).train.source
    file = min(Path().glob(pattern))
    change(file)
    with pytest.raises(elf.ConfigError, match=f"{file} was {verb} while"):
        list(rows)


class Meddling(toys.Linear):
    """While it prepares the first shard, another program writes the last."""

    def __init__(self, last):
        self.last = last

    def prepare(self, source, *, train):
        if source[0]["x"][0] == 0:
            write(self.last, ROWS[7:10])
        return list(source)


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "parquet", "npz", "tar"])
def test_a_shard_that_changes_before_its_turn_is_not_cached_as_the_old_one(suffix):
    glob = write_shards("a/{}." + suffix, ROWS, [3, 3])
    os.utime(f"a/001.{suffix}", (1, 1))
    with pytest.raises(elf.ConfigError, match=rf"001.{suffix} was (changed|cut short) while"):
        inputs(glob, Meddling(f"a/001.{suffix}"), workers=0)


@contextlib.contextmanager
def served(version_header):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            file = Path(self.path[1:])
            first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
            body = file.read_bytes()[int(first) : int(last) + 1 if last else None]
            self.send_response(206 if last else 200)
            self.send_header("Content-Length", str(len(body)))
            if version_header:
                self.send_header(version_header, self.date_time_string(file.stat().st_mtime))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


class Counted(toys.Linear):
    def cache_key(self):
        return 1

    def prepare(self, source, *, train):
        print("preparing")
        return list(source)


@pytest.mark.parametrize(
    ("header", "name"), [("ETag", "a.jsonl"), ("Last-Modified", "a.npz"), (None, "a.jsonl"), (None, "a.npz")]
)
def test_a_served_file_is_reused_only_while_its_version_is_known_to_be_the_same(header, name, capsys):
    with served(header) as address:
        for value in (1, 1, 2):
            os.utime(write(name, [{"x": value}]), (value * 10**6,) * 2)
            assert column(f"{address}/{name}", "x", Counted()) == [value]
    assert capsys.readouterr().out.count("preparing") == (2 if header else 3)


def test_a_remote_file_that_is_read_by_ranges_is_named_if_it_changes():
    rows = [row | {"text": "long " * 30_000} for row in ROWS[:20]]  # It is too large to be copied at once.
    os.utime(write("a.tar", rows), (1, 1))
    memory = fsspec.filesystem("memory")
    memory.put_file("a.tar", "/changing/a.tar")
    with served("Last-Modified") as address:
        sources = [inputs(source).train.source for source in (f"{address}/a.tar", "memory://changing")]
        assert [source[3]["x"] for source in sources] == [[3], [3]]
        memory.put_file(str(write("a.tar", rows[::-1])), "/changing/a.tar")
        for source in sources:
            with pytest.raises(elf.ConfigError, match=r"/a.tar was changed while"):
                source[3]
    memory.rm("/changing", recursive=True)


@pytest.mark.parametrize("task", [toys.Linear(), Counted()], ids=["decoded", "prepared"])
def test_shards_that_do_not_fit_the_cache_are_all_read_and_named_and_cached_once_there_is_room(task):
    glob = write_shards("a/{}.jsonl", ROWS, [10, 190])
    with pytest.warns(elf.ElfWarning) as caught:
        assert column(glob, "x", task, max_cache_gb=1e-6) == [row["x"] for row in ROWS]
    messages = [str(warning.message) for warning in caught if "not cached" in str(warning.message)]
    assert len(messages) == 1 and "1 of the 2 shards" in messages[0] and "data.max_cache_gb" in messages[0]
    inputs(glob, task)
    assert len(list(Path("home/elf").glob("*/index.json"))) == 2
