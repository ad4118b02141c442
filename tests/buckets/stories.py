"""Runs in a bucket. This program plays the stories that test_buckets.py names, in a network namespace of its own."""

import concurrent.futures
import contextlib
import dataclasses
import io
import json
import os
import re
import shutil
import sys
import threading
import time
import warnings
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import elf
from elf import RunError, cache_folder
from elf.data.cache import reading
from elf.storage import files, locks, mirror, paths
from tests import runs, toys
from tests.buckets import impatient, stores
from tests.cluster import pod
from tests.data.sources import column, inputs, write_shards


@dataclasses.dataclass
class Place:
    bucket: str
    folder: Path
    proxy: stores.Proxy
    patch: pytest.MonkeyPatch

    def path(self, name):
        return paths.parse(f"{self.bucket}/{name}")

    def put(self, folder, name):
        for file in folder.rglob("*"):
            if file.is_file():
                self.path(f"{name}/{file.relative_to(folder)}").write_bytes(file.read_bytes())

    def get(self, name):
        return files.local_copy(self.path(name))

    def requested(self, *methods):
        """The URLs of the requests since the last call."""
        requests, self.proxy.requests = self.proxy.requests, []
        return [unquote(request.url) for request in requests if request.method in methods]


GIVEN = {"task": toys.Linear(), "train_data": toys.blobs()}
OTHER_RUN = "process 1 on elsewhere, 0123abcd"
# It is killed once its save of step 6 has landed, and leaves what a save of step 9 would have begun with.
VICTIM = """
import json, os, sys, time, elf
from elf.storage import paths
run = paths.parse(sys.argv[2])
with elf.iterate(json.loads(sys.argv[1]), run) as records:
    for record in records:
        while record.step == 8 and not (run / "checkpoints/6/commit_success.txt").exists():
            time.sleep(0.1)
        if record.step == 8:
            (run / "checkpoints/9/manifest/metadata").write_text("{")
            os.kill(os.getpid(), 9)
"""


def assert_same_run(place, name, calm):
    copy = place.get(name)
    assert (runs.records(copy), runs.events(copy)) == (runs.records(calm), runs.events(calm))
    assert runs.bits(elf.load(place.path(name))) == runs.bits(elf.load(calm))
    assert not (copy / ".lock").exists()


def listed(folder):
    return sorted(path.name for path in folder.iterdir())


def set_lease(place, seconds):
    place.patch.setattr(locks, "_LEASE_SECONDS", seconds)
    place.patch.setattr(locks, "_RENEW_SECONDS", 0.5)


def a_killed_run_resumes(place):
    set_lease(place, 3)
    name = "my runs/é+widths=[8,8]?#1"
    np.savez(place.folder / "blobs.npz", **toys.blobs())
    place.put(place.folder, "data")
    data = {"train": f"{place.bucket}/data/blobs.npz", "cache_dir": f"{place.bucket}/cache"}
    keys = {"steps": 12, "checkpoint": {"every": 3, "keep": 2}, "log": {"every": 2}}
    config, run = runs.config(task={"name": "tests.toys:linen_task"}, data=data, **keys), f"{place.bucket}/{name}"
    code, output = runs.finish(runs.start("-c", VICTIM, json.dumps(config), run))
    assert code == -9, output
    with pytest.warns(UserWarning, match="save of step 9 did not finish"), elf.iterate(config, run) as records:
        with pytest.raises(elf.ConfigError, match="another run is using"):
            elf.train(config, run)
        place.requested()
        assert [record.step for record in records] == [8, 10, 12]
    assert not [url for url in place.requested("PUT", "POST") if "rewriteTo" in url or "checkpoint-tmp" in url]
    elf.train(config, place.folder / "calm")
    assert_same_run(place, name, place.folder / "calm")
    assert listed(place.get(name) / "checkpoints") == ["12", "9", "9.unfinished"]

    elf.train(config | {"init": {"from": run}, "steps": 1}, place.folder / "warm")
    assert runs.command("eval", f"--workdir={run}", "--config.data.eval=" + data["train"]) == 0
    for _ in ("it is new", "it replaces its own"):
        assert runs.command("export", f"--workdir={run}", f"--out={place.bucket}/out/w.safetensors") == 0
    for out in (f"{run}/checkpoints/12/w.npz", data["train"]):
        assert runs.command("export", f"--workdir={run}", f"--out={out}") == 2
    exported = safetensors.numpy.load_file(place.get("out/w.safetensors"))
    assert runs.bits(exported["head/kernel"]) == runs.bits(elf.load(run)["params"]["head"]["kernel"])


def train_on_two_hosts(place, name, *flags, **options):
    config = pod.config(mesh={"fsdp": 2}, checkpoint={"every": 6, "keep": 2})
    elsewhere = [f"--workdir={place.bucket}/{name}"] if name != "calm" else []
    return pod.train(place.folder / name, config, *elsewhere, *flags, devices=1, program=impatient.__file__, **options)


def two_hosts_resume_after_a_kill_while_a_tenth_of_the_requests_fail(place):
    pod.assert_ends(train_on_two_hosts(place, "calm"), 0, 0)
    place.proxy.fail_at_random(0.1)
    (first, _), (second, _) = train_on_two_hosts(place, "run", last_env={"EVENT": "SIGKILL 9"})
    assert first not in (0, 2) and second == -9
    restart = ["-m", "elf.cli.restart", 1, f"--workdir={place.bucket}/run"]
    assert runs.finish(runs.start(*restart))[0] == 0
    results = train_on_two_hosts(place, "run")
    pod.assert_ends(results, 0, 0)
    assert {request.fault for request in place.proxy.requests} == {None, *stores.FAULTS}
    place.proxy.fail_at_random(0)
    assert not list(place.path("run").glob("checkpoints/*.damaged*"))
    assert runs.history(place.get("run"))[1][0] in (6, 12)
    assert_same_run(place, "run", place.folder / "calm")


def one_host_stops_and_resumes_while_a_tenth_of_the_requests_fail(place):
    config = runs.config(steps=12, checkpoint={"every": 4, "keep": 1}, log={"every": 2, "report": False})
    elf.train(config, place.folder / "calm", **GIVEN)
    place.proxy.fail_at_random(0.1)
    with warnings.catch_warnings():
        warnings.simplefilter("error", elf.ElfWarning)
        runs.train(config, place.path("run"), 4, **GIVEN)
        elf.train(config, place.path("run"), **GIVEN)
    assert {request.fault for request in place.proxy.requests} == {None, *stores.FAULTS}
    place.proxy.fail_at_random(0)
    assert [step for step, _ in runs.history(place.get("run"))] == [0, 4]
    assert_same_run(place, "run", place.folder / "calm")
    assert listed(place.get("run") / "checkpoints") == ["12"]


def a_check_leaves_a_live_run_alone(place):
    run = place.path("run")
    with elf.iterate(runs.config(log={"every": 1, "report": False}), run, **GIVEN) as records:
        next(records)
        results = train_on_two_hosts(place, "run", "--check")
        pod.assert_ends(results, 0, 0)
        assert "came back with the same bits" in results[0][1]
        assert not list(run.glob("check*"))
        assert [record.step for record in records] == [2, 3, 4]


def a_store_that_refuses_to_read_is_not_damage(place):
    config = runs.config(steps=8, checkpoint={"every": 2})
    runs.train(config, place.path("run"), 4, **GIVEN)
    before = runs.files(place.get("run"))
    for status in (400, 403):  # S3 answers an expired token with 400.
        # Only TensorStore is refused. It finds its credentials apart from the other client.
        place.proxy.fault = lambda request, status=status: status if "tensorstore" in request.agent else None
        with pytest.raises(elf.ConfigError, match="Nothing was changed"):
            elf.train(config, place.path("run"), **GIVEN)
    place.proxy.fail_at_random(0)
    assert runs.files(place.get("run")) == before


def race_for_a_lease(place, name, starts=2):
    """How many are admitted, of starts that have all read the lease before any of them writes it."""
    together, arrived = threading.Barrier(starts), []

    def hold_first_writes(request):
        if request.is_write and len(arrived) < starts:
            arrived.append(request)
            # The later write comes once the other start would have looked again, had it no condition to rely on.
            time.sleep(2.5 * together.wait() if place.proxy.keeps_conditions else together.wait() / 10)

    def start(_):
        try:
            return locks.take(place.path(f"{name}/.lock"), place.path(f"{name}/history.jsonl"))
        except elf.ConfigError as error:
            assert "another run is using" in str(error)

    place.proxy.fault = hold_first_writes
    with concurrent.futures.ThreadPoolExecutor(starts) as pool:
        admitted = list(filter(None, pool.map(start, range(starts))))
    place.proxy.fail_at_random(0)
    for lease in admitted:
        lease.close()
    return len(admitted)


def of_two_starts_that_race_one_is_admitted(place):
    set_lease(place, 3)
    assert race_for_a_lease(place, "new") == 1
    place.path("killed/.lock").write_text(OTHER_RUN)
    assert race_for_a_lease(place, "killed") == 1


def a_store_that_ignores_conditions_admits_one_run_and_resumes_it(place):
    place.proxy.keeps_conditions = False
    assert race_for_a_lease(place, "careless") == 1
    config = runs.config(steps=12, checkpoint={"every": 4, "keep": 1}, log={"every": 2, "report": False})
    elf.train(config, place.folder / "calm", **GIVEN)
    runs.train(config, place.path("run"), 4, **GIVEN)
    elf.train(config, place.path("run"), **GIVEN)
    assert [step for step, _ in runs.history(place.get("run"))] == [0, 4]
    assert_same_run(place, "run", place.folder / "calm")


def a_lease_outlasts_a_stuck_request_and_a_lost_answer(place):
    set_lease(place, 5)
    place.patch.setattr(locks, "_RENEWAL_TIMEOUT", 0.5)
    lock, landmark = place.path("run/.lock"), place.path("run/history.jsonl")
    faults = ["lost answer"]
    place.proxy.fault = lambda request: faults.pop() if faults and request.is_write else None
    lease = locks.take(lock, landmark)
    faults.append("stuck")
    with pytest.raises(elf.ConfigError, match="another run is using"):
        locks.take(lock, landmark)
    assert not faults
    lease.check()
    lease.close()


def a_run_that_has_lost_its_lease_stops_and_leaves_the_others_in_place(place):
    run = place.path("taken")
    config = runs.config(steps=12, checkpoint={"every": 3}, log={"every": 2, "report": False})
    with pytest.raises(RunError, match="taken over by another run"), elf.iterate(config, run, **GIVEN) as records:
        next(records)
        (run / ".lock").write_text(OTHER_RUN)
        list(records)
    assert (run / ".lock").read_text() == OTHER_RUN
    assert not list(run.glob("checkpoints/*"))


def long_logs_are_uploaded_in_parts_while_training_goes_on(place):
    place.patch.setattr(mirror, "_PART_BYTES", 2000)
    config = runs.config(steps=200, checkpoint={"every": 20, "keep": 1}, log={"every": 1, "report": False})
    run, log_is_held, may_upload = place.path("run"), threading.Event(), threading.Event()

    def is_log(request):
        named = request.url + str(request.body[:300])
        return request.is_write and ("metrics.jsonl" in named or "tfevents" in named)

    def hold_logs(request):
        if is_log(request):
            log_is_held.set()
            assert may_upload.wait(60)

    with elf.iterate(config, run, **GIVEN) as records:
        place.proxy.fault = hold_logs
        for record in records:
            if record.step == 30:  # The save of step 20 waits for its logs, and the training does not.
                assert log_is_held.wait(60) and not (run / "checkpoints/20/commit_success.txt").exists()
                may_upload.set()
            if record.step == 190:
                while not (run / "checkpoints/180/commit_success.txt").exists():
                    time.sleep(0.1)
                while (run / "checkpoints/160").exists():
                    time.sleep(0.1)
                sent = [len(request.body) for request in place.proxy.requests if is_log(request)]
                killed = shutil.copytree(place.get("run"), place.folder / "killed")  # as a kill would leave it
    calm = place.folder / "calm"
    elf.train(config, calm, **GIVEN)
    assert max(sent) < (calm / "metrics.jsonl").stat().st_size / 3
    assert_same_run(place, "run", calm)
    assert not (run / "metrics.jsonl.parts").exists()

    (killed / ".lock").unlink()
    assert len(runs.records(killed)) < 100 and listed(killed / "metrics.jsonl.parts")
    place.put(killed, "killed")
    elf.train(config, place.path("killed"), **GIVEN)
    assert_same_run(place, "killed", calm)
    elf.train(config, killed, **GIVEN)
    assert runs.records(killed) == runs.records(calm)


def old_checkpoints_are_found_and_removed_cheaply_and_wholly(place):
    config = runs.config(steps=8, checkpoint={"every": 2, "keep": 2})
    run = place.path("run")
    runs.train(config, run, 4, **GIVEN)
    for placeholder in ("checkpoints/2/", "checkpoints/2/arrays/"):  # as a web console or a mount makes them
        run.client.pipe_file(f"bucket/run/{placeholder}", b"")
    place.requested()
    elf.train(config, run, **GIVEN)
    assert not [
        url for url in place.requested("GET") if "prefix=run/checkpoints/&" in url + "&" and "delimiter=/" not in url
    ]
    assert {name.split("/")[3] for name in run.client.find("bucket/run/checkpoints")} == {"6", "8"}


def a_file_keeps_its_last_bytes(place):
    for content in (b"", b"a\r", b"a\n", b"a\r\n", b"\r\r", bytes(range(256))):
        place.path("file").write_bytes(content)
        assert place.path("file").read_bytes() == content


def a_removed_folder_is_gone_at_once(place):
    for name in ("6/kept", "12/arrays/d/file", "12/file"):
        place.path(f"run/{name}").write_text("")
    place.path("run/12").rename(place.path("run/12.unfinished"))
    assert listed(place.path("run")) == ["12.unfinished", "6"]
    place.path("run/12.unfinished").rmtree()
    assert listed(place.path("run")) == ["6"]
    place.path("run/18/arrays/file").write_text("")
    place.path("run/18/arrays/file").unlink()  # A removal that is killed here may leave the empty folders.
    place.path("run/18").rename(place.path("run/18.unfinished"))
    assert listed(place.path("run")) == ["6"]


def data_and_the_cache_may_be_in_the_bucket(place):
    def on_a_new_machine():
        os.environ["XDG_CACHE_HOME"] += "-2"
        place.requested()

    def downloads(word):
        return [url for url in place.requested("GET") if word in url and "prefix=" not in url]

    for name, shade in {"cat": 7, "dog": 9}.items():
        (place.folder / name).mkdir()
        Image.new("L", (2, 2), shade).save(place.folder / name / "a b.png")
    place.put(place.folder, "photos")
    place.put(place.folder / "dog", "dogs/dog")
    cached = {"cache_dir": f"{place.bucket}/decoded"}
    for is_first in (True, False):
        on_a_new_machine()
        found = inputs(f"{place.bucket}/photos", eval=f"{place.bucket}/dogs", **cached)
        assert sorted(example["image"].max() for example in found.train.source) == [7, 9]
        assert found.evals["eval"].source[0]["label"] == 1
        assert bool(downloads(".png")) == is_first

    squares = runs.ROOT / "tests/data/written_by_tensorflow/squares/1.0.0"
    for version in ("0.9.0", "1.0.0"):
        place.put(squares, f"tfds/squares/{version}")
    tfds = {"tfds_dir": f"{place.bucket}/tfds", **cached}
    assert len(column("tfds:squares@train[:2]", "label", **tfds)) == 2
    assert {url.partition("squares/")[2][:5] + url.partition("tfrecord")[2][:6] for url in downloads("tfrecord")} == {
        "1.0.0-00000"
    }
    for is_first in (True, False):
        on_a_new_machine()
        assert sorted(column("tfds:squares@train", "label", **tfds)) == [0] * 4 + [1] * 3 + [2] * 3
        assert bool(downloads("tfrecord")) == is_first

    for name, value in {"w[1]": 7, "w1": 9}.items():  # As a pattern, the first name would match the second.
        np.savez(place.folder / "rows.npz", x=[value])
        place.path(f"{name}/rows.npz").write_bytes((place.folder / "rows.npz").read_bytes())
    for _ in ("cold", "warm"):
        assert column(f"{place.bucket}/w[1]/rows.npz[:1]", "x", cache_dir=f"{place.bucket}/w[1]/cache") == [7]
    for value in range(3):  # The size stays the same, and so may the second in which it was written.
        place.path("rows.jsonl").write_text(f'{{"x": {value}}}\n')
        assert column(f"{place.bucket}/rows.jsonl", "x") == [value]
    place.path("text.txt").write_text("abcdefgh")
    assert [inputs(f"{place.bucket}/text.txt{part}").train.source[0]["text"] for part in ("[:3]", "[3:]")] == [
        "abc",
        "defgh",
    ]


def the_guide_takes_parquet_from_the_bucket_to_a_mixture_run(place):
    text = "A page about the number {}, and what it is good for. "
    pages = [{"text": text.format(n) * (1 + n % 5), "id": str(n), "date": None, "token_count": n} for n in range(2400)]
    write_shards("up/fineweb/data/CC-MAIN-2024-10/{}.parquet", pages, [100, 100])
    write_shards("up/fineweb/data/CC-MAIN-2024-18/{}.parquet", pages[200:], [100, 100])
    write_shards("up/fineweb/held-out/{}.parquet", pages[::-1], [1200, 1000])
    write_shards("up/code/train/{}.jsonl.zst", [{"text": f"print({n})\n" * 9} for n in range(40)], [20, 20])
    for folder in ("fineweb", "code"):
        place.put(Path("up", folder), folder)
    guide = (runs.ROOT / "docs/corpus.md").read_text()
    (config,) = re.findall("```yaml\n(.*?)```", guide, re.S)
    small = "task: {tokenizer: bytes, context: 32, layers: 1, heads: 1, width: 8}\nsteps: 20\nbatch_size: 30\n"
    small += "optimizer: {learning_rate: 0.01}\neval: {max_examples: 8}\nlog: {every: 4}\n"
    Path("corpus.yaml").write_text(config.replace("gs://my-bucket", place.bucket) + small)
    commands = re.findall("^elf (.*)", guide.replace("gs://my-bucket", place.bucket), re.M)
    assert [command.split()[0] for command in commands] == ["prepare", "plan", "train"]
    for number, command in enumerate(commands):
        os.environ["XDG_CACHE_HOME"] += "-2"  # Each is run on a new machine.
        place.requested()
        with contextlib.redirect_stdout(io.StringIO()) as output:
            assert runs.command(*command.split()) == 0
        assert ("Preparing" in output.getvalue()) == (number == 0)
        if number == 1:
            (shown,) = re.findall("```text\n(.*?)```", guide, re.S)
            assert shown in output.getvalue(), output.getvalue()
    assert not [url for url in place.requested("GET") if re.search(r"\d\.jsonl\.zst", url)]
    last = runs.records(place.get("runs/corpus"))[-1]
    assert {"data/web/loss", "data/code/loss", "eval_web/ema/loss"} <= last.keys()
    assert last["data/code/epoch"] == 78 / 112


def large_data_is_read_by_ranges_and_copied_only_once_that_pays(place):
    place.patch.setattr(reading, "_SMALL_REMOTE_BYTES", 0)
    rng = np.random.default_rng(0)
    write_shards("up/{}.jsonl", [{"text": rng.bytes(10_000).hex()} for _ in range(1200)], [600, 600])
    rng.integers(256, size=6_000_000).astype("<u2").tofile("up/tokens.bin")
    place.put(Path("up"), "up")
    task = {"name": "lm", "tokenizer": "bytes", "packing": "stream", "context": 64}

    def batches(folder, cache, steps, **data):
        train = [{"name": "text", "source": f"{folder}/*.jsonl"}, {"name": "bin", "source": f"{folder}/tokens.bin"}]
        config = runs.config(task=task, data={"train": train, "cache_dir": cache, **data}, steps=steps, batch_size=2)
        return runs.bits(list(runs.host_batches(config, runs.task_of(config), None, range(steps))))

    def copies():
        for thread in threading.enumerate():
            if thread.name == "elf-copy":
                thread.join()
        return sorted(path.stat().st_size // 10**6 for path in cache_folder.user_cache().glob("*.copy"))

    remote = f"{place.bucket}/up", f"{place.bucket}/cache"
    expected = batches("up", "cache", 150)
    assert batches(*remote, 1) == expected[:3]
    os.environ["XDG_CACHE_HOME"] += "-2"
    place.proxy.sent_bytes = 0
    place.proxy.fail_at_random(0.05)
    assert batches(*remote, 4) == expected[:12]
    assert place.proxy.sent_bytes < 3 * 10**6 and not [size for size in copies() if size]
    place.proxy.fault = lambda request: None
    assert batches(*remote, 150, max_cache_gb=0.001) == expected and not [size for size in copies() if size]
    assert batches(*remote, 150) == expected and 12 in copies()
    assert batches(*remote, 150, worker_kind="processes", workers=1) == expected

    os.environ["XDG_CACHE_HOME"] += "-3"
    victim = next(file for file in place.path("cache").find() if file.name == "0")
    victim.write_bytes(victim.read_bytes()[::-1])
    with pytest.raises(RunError, match=r"cached copy of .*jsonl in .* is damaged"):
        batches(*remote, 150)
    assert batches(*remote, 150) == expected

    os.environ["XDG_CACHE_HOME"] += "-4"
    tokens = inputs(f"{place.bucket}/up/tokens.bin").train.source
    place.path("up/tokens.bin").write_bytes(bytes(12_000_000))
    with pytest.raises(elf.ConfigError, match=r"tokens.bin was (changed|replaced)"):
        tokens[0]


def mistakes_are_named(place):
    with pytest.raises(elf.ConfigError, match=r"no file or folder '..://bucket/none\.npz'"):
        inputs(f"{place.bucket}/none.npz")
    with pytest.raises(elf.ConfigError, match="is not a path in a bucket"):
        inputs("tfds:squares@train", tfds_dir=f"{place.bucket}/a/..")
    mistyped = place.bucket.replace("bucket", "no-such-bucket")
    for _ in ("it is not created", "so it is still missing"):
        with pytest.raises(elf.ConfigError, match=f"cannot use {mistyped}/a") as caught:
            elf.train(runs.config(), f"{mistyped}/a", **GIVEN)
        assert not isinstance(caught.value, RunError)
    place.proxy.fault = lambda request: 403
    assert runs.command("train", "--config=digits", f"--workdir={place.bucket}/a") == 2
    place.proxy.fault = lambda request: 409  # It is not the user's doing, so a launcher should try again.
    assert runs.command("train", "--config=digits", f"--workdir={place.bucket}/a") == 1


if __name__ == "__main__":
    store, root, *stories = sys.argv[1:]
    bucket = "gs://bucket" if store == "gcs-emulator" else "s3://bucket"
    impatient.shorten_waits()
    with stores.serving(store) as proxy:
        for story in stories:
            folder, started = Path(root, story), time.monotonic()
            folder.mkdir()
            with pytest.MonkeyPatch.context() as patch:
                patch.chdir(folder)
                patch.setenv("XDG_CACHE_HOME", f"{folder}-cache")
                globals()[story](Place(bucket, folder, proxy, patch))
            proxy.reset()
            for entry in files.children(paths.parse(bucket)):
                entry.rmtree()
            print(f"{story} went well, in {time.monotonic() - started:.0f} s")
