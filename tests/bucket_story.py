"""Runs on gs://, against an emulator that it starts. test_buckets.py gives it a network namespace of its own."""

import shutil
import socketserver
import sys
from pathlib import Path

import numpy as np
import pytest
from gcp_storage_emulator import server
from gcp_storage_emulator.handlers import objects
from PIL import Image

import elf
from elf import RunError
from elf.storage import files, paths
from tests import runs, toys
from tests.data.sources import column, inputs

RUN = "gs://bucket/my runs/widths=[8,8]"
CONFIG = runs.config(
    task={"name": "tests.toys:linen_task"},
    data={"train": "gs://bucket/blobs.npz", "cache_dir": "gs://bucket/cache"},
    steps=12,
    checkpoint={"every": 3, "keep": 2},
    log={"every": 2},
)
# It is killed once its save of step 6 has landed, and leaves what a save of step 9 would have begun with.
VICTIM = f"""
import os, time, elf
from elf.storage import files, paths
run = paths.parse({RUN!r})
with elf.iterate({CONFIG!r}, run) as records:
    for record in records:
        while record.step == 8 and not (run / "checkpoints/6/commit_success.txt").exists():
            time.sleep(0.1)
        if record.step == 8:
            (run / "checkpoints/9/manifest/metadata").write_text("{{")
            os.kill(os.getpid(), 9)
"""


def start_emulator():
    def download(request, response, storage, *args, **kwargs):
        """The emulator leaves out a header that the real service sends and TensorStore needs."""
        plain(request, response, storage, *args, **kwargs)
        if response.status < 300:
            stored = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
            response["x-goog-generation"] = stored["generation"]

    plain, objects.download = objects.download, download
    socketserver.TCPServer.request_queue_size = 256  # or a save's many connections wait for retries
    emulator = server.create_server("127.0.0.1", 9023, in_memory=True, default_bucket="bucket")
    emulator.start()
    return emulator


def put(folder, remote):
    for path in folder.rglob("*"):
        if path.is_file():
            paths.parse(f"{remote}/{path.relative_to(folder)}").write_bytes(path.read_bytes())


def a_killed_run_resumes(folder):
    np.savez(folder / "blobs.npz", **toys.blobs())
    put(folder, "gs://bucket")
    code, output = runs.finish(runs.start("-c", VICTIM))
    assert code == -9, output
    with pytest.warns(UserWarning, match="save of step 9 did not finish"), elf.iterate(CONFIG, RUN) as records:
        with pytest.raises(elf.ConfigError, match="another run is using"):
            elf.train(CONFIG, RUN)
        assert [record.step for record in records] == [8, 10, 12]
    elf.train(CONFIG, folder / "calm")
    copy = files.local_copy(paths.parse(RUN))
    assert (runs.records(copy), runs.events(copy)) == (runs.records(folder / "calm"), runs.events(folder / "calm"))
    assert runs.bits(elf.load(RUN)) == runs.bits(elf.load(folder / "calm"))
    assert sorted(path.name for path in (copy / "checkpoints").iterdir()) == ["12", "9", "9.unfinished"]
    assert not (copy / ".lock").exists()


def a_run_that_has_lost_its_lease_stops_and_leaves_the_others_in_place(folder):
    run, other = paths.parse("gs://bucket/taken"), "process 1 on elsewhere, 0123abcd"
    given = {"task": toys.Linear(), "train_data": toys.blobs()}
    config = runs.config(steps=12, checkpoint={"every": 3}, log={"every": 2})
    with pytest.raises(RunError, match="taken over by another run"), elf.iterate(config, run, **given) as records:
        next(records)
        (run / ".lock").write_text(other)
        list(records)
    assert (run / ".lock").read_text() == other
    assert not list(run.glob("checkpoints/*"))


def data_and_the_cache_may_be_in_the_bucket(folder):
    (folder / "cat").mkdir()
    Image.new("L", (2, 2), 7).save(folder / "cat" / "a b.png")
    put(folder, "gs://bucket/photos")
    put(runs.ROOT / "tests/data/written_by_tensorflow", "gs://bucket/tfds")
    assert sorted(column("tfds:squares@train", "label", tfds_dir="gs://bucket/tfds")) == [0] * 4 + [1] * 3 + [2] * 3
    for _ in ("this machine", "another"):
        assert inputs("gs://bucket/photos", cache_dir="gs://bucket/decoded").train.source[0]["image"].max() == 7
        assert len(list(paths.parse("gs://bucket/decoded").glob("*/index.json"))) == 1
        shutil.rmtree(paths.user_cache() / "gs")
    for name, value in {"w[1]": 7, "w1": 9}.items():  # As a pattern, the first name would match the second.
        np.savez(folder / "rows.npz", x=[value])
        paths.parse(f"gs://bucket/{name}/rows.npz").write_bytes((folder / "rows.npz").read_bytes())
    for _ in ("cold", "warm"):
        assert column("gs://bucket/w[1]/rows.npz[:1]", "x", cache_dir="gs://bucket/w[1]/cache") == [7]


def mistakes_are_named(folder):
    with pytest.raises(elf.ConfigError, match=r"no file or folder 'gs://bucket/none\.npz'"):
        inputs("gs://bucket/none.npz")
    with pytest.raises(elf.ConfigError, match="is not a path in a bucket"):
        inputs("tfds:squares@train", tfds_dir="gs://bucket/a/..")
    with pytest.raises(elf.ConfigError, match="cannot use gs://no-such-bucket/a"):
        elf.train(CONFIG, "gs://no-such-bucket/a", train_data=toys.blobs())


if __name__ == "__main__":
    emulator = start_emulator()
    try:
        globals()[sys.argv[1]](Path(sys.argv[2]))
    finally:
        emulator.stop()
    print("all went well")
